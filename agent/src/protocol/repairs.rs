//! `/v1/repairs`: the repairs that are under way, and each card's last one.

use devagent_catalog::DeviceId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RepairRequest {
    /// The ids of the devices.
    pub devices: Vec<DeviceId>,
    /// Allows a reboot on a node with no scheduler, though `repair.allow` does not.
    pub reboot: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RepairList {
    pub schema: u32,
    pub repairs: Vec<RepairEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RepairEntry {
    /// The device's name.
    pub device: String,
    /// The id that the device's card has while it is whole.
    pub card: DeviceId,
    #[serde(flatten)]
    #[schema(inline)]
    pub progress: RepairProgress,
    /// What the repair waits for, or why it has ended as it has.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RepairProgress {
    /// Those that have begun, or in a dry run those that would.
    pub steps: Vec<Step>,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[schema(as = RepairStep)]
pub enum Step {
    Reset,
    Reboot,
    Test,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[schema(as = RepairOutcome)]
pub enum Outcome {
    /// It is a dry run.
    Planned,
    Waiting,
    Resetting,
    Rebooting,
    Testing,
    /// The device has passed its tests, and is back in service.
    Repaired,
    /// The device is back in service, but no test could run.
    Untested,
    /// The device stays out, and needs a person.
    Failed,
    /// devagent cannot or may not apply the remedy, and has done nothing.
    Refused,
    /// The fault has ended in another way, or the device has been cordoned or removed.
    Withdrawn,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

impl RepairEntry {
    /// What has happened, to follow the device's name, as in `is repaired (reset, test)`.
    pub fn describe(&self) -> String {
        let RepairProgress { steps, outcome } = &self.progress;
        let mut line = match outcome {
            Outcome::Planned => "would be repaired",
            Outcome::Waiting => "waits",
            Outcome::Resetting => "is being reset",
            Outcome::Rebooting => "is being rebooted with its node",
            Outcome::Testing => "is being tested",
            Outcome::Repaired => "is repaired",
            Outcome::Untested => "came back untested",
            Outcome::Failed => "is not cured, and stays out; a person is needed",
            Outcome::Refused => "is not repaired",
            Outcome::Withdrawn => "is no longer to be repaired",
            Outcome::Unrecognised => "is in a state that only a newer release knows",
        }
        .to_owned();

        if !steps.is_empty() && !outcome.is_under_way() {
            line += &format!(" ({})", itertools::join(steps, ", "));
        }
        if let Some(reason) = &self.reason {
            line += &format!(": {reason}");
        }
        line
    }
}

impl Outcome {
    pub fn is_under_way(self) -> bool {
        matches!(
            self,
            Self::Waiting | Self::Resetting | Self::Rebooting | Self::Testing
        )
    }
}
