//! Who uses each device, and the one rule for whether it is free.

use std::collections::HashMap;
use std::fmt;

use crate::model::device::{Device, DeviceId};
use crate::model::holder::{Holder, HolderKind};
use crate::model::inventory::Inventory;
use crate::model::owner::Owner;

/// All that is known, and not known, of who uses the devices of one inventory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Occupancy {
    holders: HashMap<DeviceId, Vec<Holder>>,
    doubts: HashMap<DeviceId, Vec<Doubt>>,
}

/// Why a device may have a holder that is not listed.
#[derive(Clone, Debug, PartialEq)]
pub struct Doubt {
    /// The owner who may have handed the device out. That owner alone may still hand it out. With
    /// `None`, nobody may.
    pub owner: Option<Owner>,
    pub reason: String,
}

/// What keeps an owner from handing a device out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle<'a> {
    Holder(&'a Holder),
    Doubt(&'a Doubt),
}

impl Obstacle<'_> {
    /// The owner under whom the device is, or may be, in use.
    pub fn owner(self) -> Option<Owner> {
        match self {
            Self::Holder(holder) => holder.owner,
            Self::Doubt(doubt) => doubt.owner,
        }
    }
}

impl fmt::Display for Obstacle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Holder(holder) => write!(f, "held by {} {}", holder.kind, holder.id),
            Self::Doubt(doubt) => write!(f, "withheld: {}", doubt.reason),
        }
    }
}

impl Occupancy {
    /// Reads an occupancy back from the inventory that it was [joined](Self::join) with.
    pub fn from_inventory(inventory: &Inventory) -> Self {
        let mut occupancy = Self::default();
        for device in &inventory.devices {
            for holder in &device.occupancy.holders {
                occupancy.add_holder(&device.id, holder.clone());
            }
            if let Some(reason) = device.occupancy.withheld.clone() {
                // While the owner is changing, the doubt is about the old owner.
                let is_changing_owner = device.policy.next_owner.is_some();
                let owner = if is_changing_owner {
                    Some(device.policy.owner)
                } else {
                    None
                };
                occupancy.add_doubt(&device.id, Doubt { owner, reason });
            }
        }
        occupancy
    }

    pub fn add_holder(&mut self, device: &DeviceId, holder: Holder) {
        self.holders.entry(device.clone()).or_default().push(holder);
    }

    pub fn add_doubt(&mut self, device: &DeviceId, doubt: Doubt) {
        self.doubts.entry(device.clone()).or_default().push(doubt);
    }

    pub fn holders(&self, device: &DeviceId) -> &[Holder] {
        match self.holders.get(device) {
            Some(holders) => holders,
            None => &[],
        }
    }

    fn doubts(&self, device: &DeviceId) -> &[Doubt] {
        match self.doubts.get(device) {
            Some(doubts) => doubts,
            None => &[],
        }
    }

    /// The processes that use a device, and that no lease, job or pod accounts for.
    pub fn processes<'a>(
        &'a self,
        device: &DeviceId,
    ) -> impl Iterator<Item = &'a Holder> + use<'a> {
        self.holders(device)
            .iter()
            .filter(|holder| holder.kind == HolderKind::Process)
    }

    /// What keeps `owner` from handing a device out: the holders that had it from another owner,
    /// and the doubts. Each owner keeps its own holders apart by itself. A NIC that has no owner of
    /// its own serves them all at once.
    pub fn obstacles(&self, device: &Device, owner: Owner) -> Vec<Obstacle<'_>> {
        let dedicated = device.policy.dedicated;
        let mut obstacles = Vec::new();

        for holder in self.holders(&device.id) {
            if dedicated && holder.owner.is_some_and(|other| other != owner) {
                obstacles.push(Obstacle::Holder(holder));
            }
        }

        for doubt in self.doubts(&device.id) {
            let applies = match doubt.owner {
                Some(other) => dedicated && other != owner,
                None => true,
            };
            if applies {
                obstacles.push(Obstacle::Doubt(doubt));
            }
        }

        obstacles
    }

    pub fn is_free_for(&self, device: &Device, owner: Owner) -> bool {
        self.obstacles(device, owner).is_empty()
    }

    /// Whether a device has, or may have, a user other than a caller who takes no lease. A device
    /// that the caller already holds counts as having no other user.
    pub fn has_other_user(&self, device: &Device, is_callers: impl Fn(&Holder) -> bool) -> bool {
        let holders = self.holders(&device.id);
        if !device.policy.dedicated || holders.iter().any(is_callers) {
            return false;
        }

        let is_in_use = holders
            .iter()
            .any(|holder| holder.owner.is_some() || holder.kind == HolderKind::Process);
        is_in_use || !self.doubts(&device.id).is_empty()
    }

    /// Whether a device is, or may be, in use under `owner`.
    pub fn is_in_use_under(&self, device: &DeviceId, owner: Owner) -> bool {
        self.holders(device)
            .iter()
            .any(|holder| holder.owner == Some(owner))
            || self
                .doubts(device)
                .iter()
                .any(|doubt| doubt.owner == Some(owner))
    }

    /// Writes the holders into the devices, with the doubts that stop every owner. Each device
    /// keeps the owner that the config gives it.
    pub fn mark(&self, inventory: &mut Inventory) {
        for device in &mut inventory.devices {
            device.occupancy.holders = self.holders(&device.id).to_vec();

            let doubts = self.doubts(&device.id);
            if let Some(doubt) = doubts.iter().find(|doubt| doubt.owner.is_none()) {
                device.occupancy.withheld = Some(doubt.reason.clone());
            }
        }
    }

    /// Makes the inventory that users see. A device whose owner has changed keeps the old one until
    /// it is free.
    pub fn join(&self, inventory: &mut Inventory) {
        self.mark(inventory);
        for device in &mut inventory.devices {
            self.keep_old_owner(device);
        }
    }

    /// If a device is, or may be, in use under another owner than the config's, this makes that one
    /// its owner, and the config's its next.
    fn keep_old_owner(&self, device: &mut Device) {
        for obstacle in self.obstacles(device, device.policy.owner) {
            let Some(old_owner) = obstacle.owner() else {
                continue;
            };

            if let Obstacle::Doubt(doubt) = obstacle
                && device.occupancy.withheld.is_none()
            {
                device.occupancy.withheld = Some(doubt.reason.clone());
            }
            device.policy.next_owner = Some(device.policy.owner);
            device.policy.owner = old_owner;
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::family::{DeviceRole, Family, FamilySpec, Kind};
    use crate::model::inventory::Node;

    fn gpu_and_nic() -> Inventory {
        let gpu = Device::new(
            &FamilySpec::new(Family::Amd, Kind::Gpu, None, DeviceRole::Gpu),
            0,
        );
        let nic = Device::new(
            &FamilySpec::new(Family::Verbs, Kind::Rdma, None, DeviceRole::Nic),
            1,
        );
        Inventory::new(Node::default(), vec![gpu, nic])
    }

    fn free_for(occupancy: &Occupancy, device: &Device) -> [bool; 3] {
        [Owner::Local, Owner::Slurm, Owner::Kubernetes]
            .map(|owner| occupancy.is_free_for(device, owner))
    }

    #[test]
    fn a_holder_keeps_a_device_from_the_other_owners_but_not_a_nic() {
        let mut inventory = gpu_and_nic();
        let mut occupancy = Occupancy::default();
        for device in &inventory.devices {
            occupancy.add_holder(&device.id, Holder::new(HolderKind::Job, "7".to_owned()));
        }
        assert_eq!(
            free_for(&occupancy, &inventory.devices[0]),
            [false, true, false]
        );
        assert_eq!(free_for(&occupancy, &inventory.devices[1]), [true; 3]);

        occupancy.join(&mut inventory);
        let gpu = &inventory.devices[0];
        assert_eq!(
            (gpu.policy.owner, gpu.policy.next_owner),
            (Owner::Slurm, Some(Owner::Local))
        );
        assert_eq!(Occupancy::from_inventory(&inventory), occupancy);
    }

    #[test]
    fn a_doubt_counts_as_a_holder() {
        let inventory = gpu_and_nic();
        let cases = [
            (Some(Owner::Kubernetes), [false, false, true], [true; 3]),
            (None, [false; 3], [false; 3]),
        ];
        for (owner, gpu, nic) in cases {
            let mut occupancy = Occupancy::default();
            for device in &inventory.devices {
                occupancy.add_doubt(
                    &device.id,
                    Doubt {
                        owner,
                        reason: "nobody answers".to_owned(),
                    },
                );
            }
            assert_eq!(free_for(&occupancy, &inventory.devices[0]), gpu);
            assert_eq!(free_for(&occupancy, &inventory.devices[1]), nic);
        }
    }
}
