//! Devices as the entries of a ResourceSlice.

use std::collections::BTreeSet;

use devagent_catalog::{Device, DeviceId, HealthState, Inventory, Occupancy, Owner};
use itertools::Itertools;
use k8s_openapi::api::resource::v1::{self as resource, DeviceCapacity, DeviceTaint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use crate::kubernetes::dra::attributes;
use crate::kubernetes::kubelet::allocation::{DRA_SLOT, PodAllocation};
use crate::settings::kubernetes::KubernetesSettings;
use crate::shared::domain::DOMAIN;
use crate::shared::resources::Division;

/// What the cluster's feature gates allow.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Gates {
    pub taints: bool,
    pub multiple_allocations: bool,
}

pub(super) struct Offering<'a> {
    pub inventory: &'a Inventory,
    pub occupancy: &'a Occupancy,
    pub settings: &'a KubernetesSettings,
    pub gates: Gates,
    /// What pods hold of this driver.
    pub held: &'a [PodAllocation],
    pub withheld: &'a [(DeviceId, String)],
}

impl Offering<'_> {
    /// The scheduler takes the first entry that fits, so the least used devices come first, and degraded ones last.
    pub fn entries(&self) -> Vec<resource::Device> {
        let served = self.inventory.devices.iter().filter(|device| device.serves(Owner::Kubernetes)).collect_vec();
        let is_listed = |device: &&Device| {
            device.usable() || (self.gates.taints && device.is_recognised() && !device.health().awaits_first_answer)
        };
        let is_free = |device: &&Device| {
            self.occupancy.is_free_for(device, Owner::Kubernetes)
                && !self.is_held_otherwise(device)
                && self.withheld.iter().all(|(id, _)| *id != device.id)
        };
        let offered = served
            .iter()
            .copied()
            .filter(is_listed)
            .filter(is_free)
            .filter(|device| !device.is_passed_over(served.iter().copied()));
        let load = |device: &Device| if self.has_slots(device) { self.held_slots(device).len() } else { 0 };
        offered
            .sorted_by_cached_key(|device| (load(device), !device.warnings.is_empty()))
            .flat_map(|device| self.of_device(device, &served))
            .collect()
    }

    /// Whether one entry serves any number of claims.
    fn is_open_to_all(&self, device: &Device) -> bool {
        self.gates.multiple_allocations
            && device.policy.slots.is_none()
            && matches!(self.settings.division(device), Division::Slots(2..))
    }

    fn has_slots(&self, device: &Device) -> bool {
        matches!(self.settings.division(device), Division::Slots(2..)) && !self.is_open_to_all(device)
    }

    /// After a change between devices and their units, the scheduler cannot see that an old claim overlaps the new entries.
    fn is_held_otherwise(&self, device: &Device) -> bool {
        let offers_units = matches!(self.settings.division(device), Division::Units(_));
        self.held.iter().any(|claim| claim.is_for(device) && claim.parts().1.starts_with("core") != offers_units)
    }

    fn held_slots(&self, device: &Device) -> BTreeSet<u32> {
        self.held
            .iter()
            .filter(|claim| claim.is_for(device))
            .map(|claim| claim.parts().1.parse().unwrap_or(0))
            .collect()
    }

    /// A device with slots has an entry for each one that is held, and for only one that is free. So no claim can get two.
    fn of_device(&self, device: &Device, served: &[&Device]) -> Vec<resource::Device> {
        let entry = |suffix: Option<String>, unit: Option<u32>| {
            let memory = device.memory_bytes.map(|bytes| bytes / u64::from(unit.and(device.units).unwrap_or(1).max(1)));
            let capacity = |bytes: u64| {
                ("memory".to_owned(), DeviceCapacity { value: Quantity(quantity(bytes)), request_policy: None })
            };
            resource::Device {
                name: [device.id.to_string()].into_iter().chain(suffix).join(DRA_SLOT),
                attributes: Some(attributes::of(
                    device,
                    unit,
                    self.settings.device_class(device),
                    self.settings.resource(device, served),
                )),
                capacity: memory.map(|bytes| [capacity(bytes)].into()),
                taints: self.taint(device).map(|taint| vec![taint]),
                allow_multiple_allocations: self.is_open_to_all(device).then_some(true),
                ..resource::Device::default()
            }
        };
        match self.settings.division(device) {
            Division::Units(units) => (0..units).map(|unit| entry(Some(format!("core{unit}")), Some(unit))).collect(),
            Division::Slots(count) if self.has_slots(device) => {
                let mut slots = self.held_slots(device);
                let spare = (0..count).find(|slot| !slots.contains(slot)).filter(|_| slots.len() < count as usize);
                slots.extend(spare);
                slots.into_iter().map(|slot| entry((slot > 0).then(|| slot.to_string()), None)).collect()
            }
            Division::Slots(_) => vec![entry(None, None)],
        }
    }

    /// Only an accelerator that will not come back by itself evicts its pods.
    fn taint(&self, device: &Device) -> Option<DeviceTaint> {
        let health = device.health();
        let is_dead = !device.is_nic() && (health.latched || health.state == HealthState::Missing);
        let since =
            health.since.and_then(|since| Timestamp::from_second(Timestamp::try_from(since).ok()?.as_second()).ok());
        (!device.usable()).then(|| DeviceTaint {
            key: format!("{DOMAIN}/{}", health.state),
            effect: if is_dead && self.settings.evict { "NoExecute" } else { "NoSchedule" }.to_owned(),
            time_added: since.map(Time),
            value: None,
        })
    }
}

/// In the largest unit that divides it, which is how the API server stores it.
fn quantity(bytes: u64) -> String {
    let kib = bytes >> 10;
    let power = if kib == 0 { 0 } else { (kib.trailing_zeros() / 10).min(3) };
    format!("{}{}", kib >> (10 * power), ["Ki", "Mi", "Gi", "Ti"][power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::inventory_of;

    #[test]
    fn one_slot_of_each_device_is_free_and_the_least_used_comes_first() {
        let mut inventory = inventory_of("h100");
        inventory.devices.truncate(2);
        for gpu in &mut inventory.devices {
            gpu.policy.owner = Owner::Kubernetes;
            gpu.policy.slots = Some(2);
        }
        let names = |held: &[&str]| {
            let claim = |id: &&str| PodAllocation {
                pod: "a/b".to_owned(),
                resource: DOMAIN.to_owned(),
                id: format!("gpu-0000-{id}"),
                container: String::new(),
            };
            let held = held.iter().map(claim).collect_vec();
            let offering = Offering {
                inventory: &inventory,
                occupancy: &Occupancy::default(),
                settings: &KubernetesSettings::default(),
                gates: Gates::default(),
                held: &held,
                withheld: &[],
            };
            offering.entries().iter().map(|entry| &entry.name["gpu-0000-".len()..]).join(" ")
        };
        assert_eq!(names(&[]), "18-00-0 3a-00-0");
        assert_eq!(names(&["18-00-0"]), "3a-00-0 18-00-0 18-00-0--1");
        assert_eq!(names(&["18-00-0", "18-00-0::1", "3a-00-0::1"]), "3a-00-0 3a-00-0--1 18-00-0 18-00-0--1");
    }
}
