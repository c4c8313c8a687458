//! The cordons that operators have set, each under the id of a device or of its card.

use std::collections::BTreeMap;

use devagent_catalog::{Cordon, Device, DeviceId, Inventory};
use serde::{Deserialize, Serialize};

use crate::health::card::{card_of, covers};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Cordons(pub BTreeMap<DeviceId, Cordon>);

impl Cordons {
    /// The cordon of this device, or of its card.
    pub fn of(&self, device: &Device) -> Option<&Cordon> {
        let (_, cordon) = self.0.iter().find(|(id, _)| covers(id, device))?;
        Some(cordon)
    }

    pub fn add(&mut self, device: &Device, inventory: &Inventory, cordon: Cordon) {
        let siblings = siblings_of(device, inventory);
        if siblings.iter().any(|sibling| self.of(sibling).is_none()) {
            self.0.insert(device.id.clone(), cordon);
            return;
        }

        // With its last partition the card itself is cordoned, however it is divided later.
        self.0.remove(&device.id);
        for sibling in siblings {
            self.0.remove(&sibling.id);
        }
        self.0.insert(card_of(device), cordon);
    }

    /// The other partitions of a cordoned card stay cordoned.
    pub fn lift(&mut self, device: &Device, inventory: &Inventory) {
        if let Some(cordon) = self.0.remove(&card_of(device)) {
            for sibling in siblings_of(device, inventory) {
                self.0.insert(sibling.id.clone(), cordon.clone());
            }
        }
        self.0.remove(&device.id);
    }

    /// Drops the cordon of a device that is gone. A cordon of its card stays.
    pub fn forget(&mut self, id: &DeviceId) {
        self.0.remove(id);
    }

    /// Adds those of `other`'s cordons whose device has none yet.
    pub fn merge(&mut self, other: Self) {
        for (id, cordon) in other.0 {
            self.0.entry(id).or_insert(cordon);
        }
    }
}

/// The other partitions of a partition's card.
fn siblings_of<'a>(device: &Device, inventory: &'a Inventory) -> Vec<&'a Device> {
    if device.partition.is_none() {
        return Vec::new();
    }
    let card = device.card_id();
    inventory
        .devices
        .iter()
        .filter(|other| other.card_id() == card && other.id != device.id)
        .collect()
}
