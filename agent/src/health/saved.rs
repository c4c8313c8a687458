//! What the tracker knows that must outlive the agent.

use std::collections::{BTreeMap, VecDeque};

use devagent_catalog::{Device, DeviceId, Health};
use serde::{Deserialize, Serialize};

use crate::health::card::card_of;
use crate::health::cordons::Cordons;
use crate::health::known_devices::KnownDevices;
use crate::health::links::KnownLinks;
use crate::health::record::Record;
use crate::protocol::events::HealthChange;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedHealth {
    pub(super) boot: String,
    #[serde(rename = "roster")]
    pub(super) known: KnownDevices,
    #[serde(default, skip_serializing_if = "KnownLinks::is_empty")]
    pub(super) links: KnownLinks,
    pub(super) cordons: Cordons,
    /// The selectors in the Node's annotation, as last seen. They hold until the API server answers
    /// again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) node_cordons: Vec<String>,
    /// The faults of this boot. A card's record is under the id that the card has while it is
    /// whole, so that the record outlives the card's partitions.
    pub(super) records: BTreeMap<DeviceId, Record>,
    pub(super) history: History,
}

impl SavedHealth {
    /// The faults that stand for a device or its card, the latched ones first. A cordon does not
    /// hide them.
    pub fn faults_of(&self, device: &Device) -> Vec<&Health> {
        let records = [
            self.records.get(&card_of(device)),
            self.records.get(&device.id),
        ];
        let records = records.into_iter().flatten();
        let latched = records.clone().filter_map(|record| record.latched.as_ref());
        let others = records.filter_map(|record| record.fault.as_ref());
        latched.chain(others).collect()
    }
}

/// Each device's last changes of health, oldest first.
pub type History = BTreeMap<DeviceId, VecDeque<HealthChange>>;
