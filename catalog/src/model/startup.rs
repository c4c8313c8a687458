//! How far a device has come since the boot, which only an agent knows.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Startup {
    pub stage: Stage,
    /// It was first seen in this boot, or lost its driver, less than the grace time ago.
    pub is_in_grace: bool,
    /// Its driver has yet to answer. A cordon or an older fault hides that from its health.
    pub awaits_answer: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// It has not worked since the boot.
    Starting,
    /// It has worked, then lost its driver, and has not worked since.
    Restarting,
    #[default]
    #[serde(other)]
    HasWorked,
}

impl Startup {
    /// Whether the device has yet to work, and still has time for that.
    pub fn may_yet_start(self) -> bool {
        self.is_in_grace && self.stage != Stage::HasWorked
    }
}
