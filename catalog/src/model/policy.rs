//! What the config says of a device.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::mount::Extras;
use crate::model::owner::Owner;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DevicePolicy {
    pub owner: Owner,
    /// The owner that the config names, while the device is still in use under `owner`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_owner: Option<Owner>,
    /// Holders at once, where the config caps them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<u32>,
    /// Its owner is the only consumer that it serves. False only for a NIC whose owner is not
    /// configured.
    pub dedicated: bool,
    #[serde(default, skip_serializing_if = "Extras::is_empty")]
    pub extras: Extras,
}

impl DevicePolicy {
    /// The policy of a device of which the config says nothing.
    pub(crate) fn new(dedicated: bool) -> Self {
        Self {
            owner: Owner::Local,
            next_owner: None,
            slots: None,
            dedicated,
            extras: Extras::default(),
        }
    }
}
