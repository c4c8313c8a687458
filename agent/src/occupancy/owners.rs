//! Each device's owner, and the earlier ones that have yet to let go of it.
//!
//! An owner may hand a device out until it has heard of a change. So changes are counted in generations, and each owner's
//! report says of which generation it knew. Only a report from after the change shows all of its holders.

use std::collections::BTreeMap;

use devagent_catalog::{DeviceId, Inventory, Occupancy, Owner};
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
    /// The first generation in which it was no longer the owner.
    #[serde(skip, default = "first_generation")]
    pub generation: u64,
    /// The processes that were on the device then.
    pub pids: Vec<u32>,
}

/// A report that an earlier agent has saved is of generation 0, and so proves nothing.
fn first_generation() -> u64 {
    1
}

impl Default for Owners {
    fn default() -> Self {
        Self { generation: first_generation(), current: BTreeMap::new(), former: Vec::new() }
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
        self.former.iter().any(|former| former.device == *device && former.owner == owner)
    }

    /// Whether `owner` has yet to let go of some device.
    pub fn awaits(&self, owner: Owner) -> bool {
        self.former.iter().any(|former| former.owner == owner)
    }

    /// Whether `owner` has some device, or has yet to let go of one.
    pub fn has(&self, owner: Owner) -> bool {
        self.awaits(owner) || self.current.values().contains(&owner)
    }

    /// Takes the owners that the config now gives. `suspects` may have had a device that is seen for the first time.
    pub fn follow(&mut self, inventory: &Inventory, suspects: &[Owner]) {
        let generation = self.generation + 1;
        for device in inventory.devices.iter().filter(|device| device.policy.dedicated) {
            let (earlier, pids) = match self.current.insert(device.id.clone(), device.policy.owner) {
                Some(owner) if owner == device.policy.owner => continue,
                Some(owner) => {
                    let processes = device.processes.iter();
                    (vec![owner], processes.filter_map(|process| process.pid).collect())
                }
                None => (suspects.to_vec(), Vec::new()),
            };
            self.generation = generation;
            self.former.retain(|former| former.device != device.id || former.owner != device.policy.owner);
            for owner in earlier {
                if owner != device.policy.owner && owner != Owner::None {
                    self.former.push(FormerOwner { device: device.id.clone(), owner, generation, pids: pids.clone() });
                }
            }
        }
    }

    /// Forgets the earlier owners that have no holder left. `occupancy` must have the leases, and be of this generation.
    pub fn settle(&mut self, occupancy: &Occupancy) {
        self.former.retain(|former| occupancy.is_in_use_under(&former.device, former.owner));
    }

    /// Takes root's word that `owner` has no holder left.
    pub fn dismiss(&mut self, owner: Owner) {
        self.former.retain(|former| former.owner != owner);
    }
}
