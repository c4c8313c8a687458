//! Each device's owner, and the former owners that have yet to let go of the device.
//!
//! An owner may hand a device out until it has learnt of a change. Changes are therefore counted in
//! generations, and each owner's report says which generation it knew. Only a report from after the
//! change shows all of that owner's holders.

use std::collections::BTreeMap;

use devagent_catalog::{Device, DeviceId, Inventory, Occupancy, Owner};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Owners {
    #[serde(skip, default = "first_generation")]
    generation: u64,
    current: BTreeMap<DeviceId, Owner>,
    former: Vec<FormerOwner>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormerOwner {
    pub device: DeviceId,
    pub owner: Owner,
    /// The first generation in which `owner` was no longer the owner.
    #[serde(skip, default = "first_generation")]
    pub generation: u64,
    /// The processes that were on the device when its owner changed.
    pub pids: Vec<u32>,
}

/// Generations start at 1. A report that an earlier agent has saved is read as generation 0, and so
/// proves nothing.
fn first_generation() -> u64 {
    1
}

impl Default for Owners {
    fn default() -> Self {
        Self {
            generation: first_generation(),
            current: BTreeMap::new(),
            former: Vec::new(),
        }
    }
}

impl Owners {
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn former(&self) -> &[FormerOwner] {
        &self.former
    }

    pub fn was_owner(&self, device: &DeviceId, owner: Owner) -> bool {
        self.former
            .iter()
            .any(|former| former.device == *device && former.owner == owner)
    }

    /// Whether `owner` has yet to let go of some device.
    pub fn awaits(&self, owner: Owner) -> bool {
        self.former.iter().any(|former| former.owner == owner)
    }

    /// Whether `owner` has some device, or has yet to let go of one.
    pub fn has(&self, owner: Owner) -> bool {
        self.awaits(owner) || self.current.values().contains(&owner)
    }

    /// Updates the owners to those that the config now gives. If a device is seen for the first
    /// time, any of the `suspects` may have had it.
    pub fn follow(&mut self, inventory: &Inventory, suspects: &[Owner]) {
        let next_generation = self.generation + 1;
        for device in inventory
            .devices
            .iter()
            .filter(|device| device.policy.dedicated)
        {
            let previous = self.current.insert(device.id.clone(), device.policy.owner);
            if previous == Some(device.policy.owner) {
                continue;
            }

            self.generation = next_generation;
            self.former
                .retain(|former| former.device != device.id || former.owner != device.policy.owner);
            if let Some(previous) = previous {
                let pids = device.processes.iter().filter_map(|process| process.pid);
                self.add_former(device, previous, pids.collect());
            } else {
                for &suspect in suspects {
                    self.add_former(device, suspect, Vec::new());
                }
            }
        }
    }

    /// Records that `owner` has yet to let go of a device, unless there is nobody to wait for.
    fn add_former(&mut self, device: &Device, owner: Owner, pids: Vec<u32>) {
        if owner == device.policy.owner || owner == Owner::None {
            return;
        }
        self.former.push(FormerOwner {
            device: device.id.clone(),
            owner,
            generation: self.generation,
            pids,
        });
    }

    /// Forgets the former owners that have no holder left. `occupancy` must include the leases, and
    /// be of this generation.
    pub fn settle(&mut self, occupancy: &Occupancy) {
        self.former
            .retain(|former| occupancy.is_in_use_under(&former.device, former.owner));
    }

    /// Forgets `owner` as a former owner, on root's word that it has no holder left.
    pub fn dismiss(&mut self, owner: Owner) {
        self.former.retain(|former| former.owner != owner);
    }
}
