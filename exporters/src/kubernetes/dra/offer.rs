//! Devices as the entries of a ResourceSlice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use devagent_catalog::{
    Device, DeviceId, Fault, FaultCode, HealthState, Inventory, Occupancy, Owner, Remedy,
};
use itertools::Itertools;
use k8s_openapi::api::resource::v1::{self as resource, DeviceCapacity, DeviceTaint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use crate::kubernetes::dra::attributes;
use crate::kubernetes::kubelet::allocation::{PodAllocation, UNIT_PREFIX};
use crate::kubernetes::kubelet::dra_name::SEPARATOR;
use crate::settings::kubernetes::KubernetesSettings;
use crate::shared::domain::DOMAIN;
use crate::shared::resources::Division;

/// What the cluster's feature gates allow.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct FeatureGates {
    pub taints: bool,
}

/// All that the entries depend on.
pub(super) struct Offer<'a> {
    pub inventory: &'a Inventory,
    pub occupancy: &'a Occupancy,
    pub settings: &'a KubernetesSettings,
    pub gates: FeatureGates,
    /// What pods hold of this driver.
    pub allocations: &'a [PodAllocation],
    pub withheld: &'a [(DeviceId, String)],
    pub taken: &'a [DeviceId],
}

impl Offer<'_> {
    /// The scheduler takes the first entry that fits, so the least used devices come first, and
    /// degraded ones last.
    pub fn entries(&self) -> Vec<resource::Device> {
        let served = self
            .inventory
            .devices
            .iter()
            .filter(|device| device.serves(Owner::Kubernetes))
            .collect_vec();

        served
            .iter()
            .filter(|device| self.is_usable_or_tainted(device) && self.is_free(device))
            .filter(|device| !device.is_passed_over(served.iter().copied()))
            .sorted_by_cached_key(|device| (self.load(device), !device.warnings.is_empty()))
            .flat_map(|device| self.entries_of(device, &served))
            .collect()
    }

    /// A device that is not usable can be listed only where a taint keeps pods away from it.
    fn is_usable_or_tainted(&self, device: &Device) -> bool {
        device.usable()
            || (self.gates.taints && device.is_recognised() && !device.health().awaits_first_answer)
    }

    /// Whether the device has no holder that the scheduler is unaware of.
    fn is_free(&self, device: &Device) -> bool {
        self.occupancy.is_free_for(device, Owner::Kubernetes)
            && !self.is_held_under_other_division(device)
            && !self.withheld.iter().any(|(id, _)| *id == device.id)
            && !self.taken.contains(&device.id)
    }

    /// After a change between offering devices and offering their units, the scheduler cannot see
    /// that an old claim overlaps the new entries.
    fn is_held_under_other_division(&self, device: &Device) -> bool {
        let offers_units = matches!(self.settings.division(device), Division::Units(_));
        self.allocations
            .iter()
            .filter(|allocation| allocation.is_for(device))
            .any(|allocation| allocation.suffix().starts_with(UNIT_PREFIX) != offers_units)
    }

    /// A shared device has an entry for each slot, even where the cluster could allocate one entry
    /// many times. The scheduler would give that entry to every claim while other devices idle, and
    /// before Kubernetes 1.36 several times to one request.
    fn is_shared(&self, device: &Device) -> bool {
        matches!(self.settings.division(device), Division::Slots(2..))
    }

    fn load(&self, device: &Device) -> usize {
        if self.is_shared(device) {
            self.held_slots(device).len()
        } else {
            0
        }
    }

    /// The first slot has no suffix, and counts as 0.
    fn held_slots(&self, device: &Device) -> BTreeSet<u32> {
        self.allocations
            .iter()
            .filter(|allocation| allocation.is_for(device))
            .map(|allocation| allocation.suffix().parse().unwrap_or(0))
            .collect()
    }

    /// Only one slot is listed, so that no claim can get two. A held slot would be free to the
    /// scheduler as soon as its pod had ended, which may be before it is taken out of the slices.
    fn listed_slots(&self, device: &Device, count: u32) -> BTreeSet<u32> {
        let held = self.held_slots(device);
        let is_full = held.len() >= count as usize;
        let next = if is_full {
            held.last().copied()
        } else {
            (0..count).find(|slot| !held.contains(slot))
        };

        // A taint reaches only the pods whose slots are listed.
        if device.usable() {
            next.into_iter().collect()
        } else {
            held.into_iter().chain(next).collect()
        }
    }

    fn entries_of(&self, device: &Device, served: &[&Device]) -> Vec<resource::Device> {
        let mut entries = Vec::new();
        match self.settings.division(device) {
            Division::Units(count) => {
                for unit in 0..count {
                    let name = format!("{}{SEPARATOR}{UNIT_PREFIX}{unit}", device.id);
                    entries.push(self.entry(name, device, Some(unit), served));
                }
            }
            Division::Slots(count) if self.is_shared(device) => {
                for slot in self.listed_slots(device, count) {
                    entries.push(self.entry(slot_name(device, slot), device, None, served));
                }
            }
            Division::Slots(_) => {
                entries.push(self.entry(device.id.to_string(), device, None, served))
            }
        }
        entries
    }

    fn entry(
        &self,
        name: String,
        device: &Device,
        unit: Option<u32>,
        served: &[&Device],
    ) -> resource::Device {
        let class = self.settings.device_class(device);
        let resource = self.settings.resource(device, served);
        let mut entry = resource::Device {
            name,
            attributes: Some(attributes::of(device, unit, class, resource)),
            capacity: capacity(device, unit),
            ..resource::Device::default()
        };

        if !device.usable() {
            entry.taints = Some(vec![self.taint(device)]);
        }
        entry
    }

    fn taint(&self, device: &Device) -> DeviceTaint {
        let health = device.health();
        let effect = if is_dead(device) && self.settings.evict {
            "NoExecute"
        } else {
            "NoSchedule"
        };
        DeviceTaint {
            key: format!("{DOMAIN}/{}", health.state),
            effect: effect.to_owned(),
            time_added: health.since.and_then(in_whole_seconds),
            value: None,
        }
    }
}

/// Whether the device is an accelerator on which no pod can go on.
fn is_dead(device: &Device) -> bool {
    if device.is_nic() {
        return false;
    }
    match device.health().state {
        HealthState::Missing => true,
        HealthState::Cordoned => false,
        _ => device.faults().iter().any(is_fatal),
    }
}

/// A fault that passes by itself, or that an application can cause, only keeps new pods away. So
/// does the verdict on a card's past, since each fault in that past was judged when it came.
fn is_fatal(fault: &Fault) -> bool {
    fault.latched
        && fault.remedy != Remedy::Wait
        && !fault.code.may_be_applications()
        && fault.code != FaultCode::Repeats
}

fn slot_name(device: &Device, slot: u32) -> String {
    match slot {
        0 => device.id.to_string(),
        _ => format!("{}{SEPARATOR}{slot}", device.id),
    }
}

/// The API server stores no fraction of a second.
fn in_whole_seconds(time: SystemTime) -> Option<Time> {
    let seconds = Timestamp::try_from(time).ok()?.as_second();
    Timestamp::from_second(seconds).ok().map(Time)
}

/// A unit has an equal share of its device's memory.
fn capacity(device: &Device, unit: Option<u32>) -> Option<BTreeMap<String, DeviceCapacity>> {
    let mut bytes = device.label_memory_bytes()?;
    if unit.is_some() {
        bytes /= u64::from(device.units.unwrap_or(1).max(1));
    }

    let memory = DeviceCapacity {
        value: quantity(bytes),
        request_policy: None,
    };
    Some(BTreeMap::from([("memory".to_owned(), memory)]))
}

/// A size in the largest unit that divides it, which is how the API server stores it.
fn quantity(bytes: u64) -> Quantity {
    let mut number = bytes / 1024;
    let mut suffix = "Ki";
    for larger in ["Mi", "Gi", "Ti"] {
        if number == 0 || !number.is_multiple_of(1024) {
            break;
        }
        number /= 1024;
        suffix = larger;
    }
    Quantity(format!("{number}{suffix}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::inventory_of;

    const ID_PREFIX: &str = "gpu-0000-";

    /// The ids in `held`, and the names in the result, lack [`ID_PREFIX`].
    fn entry_names(inventory: &Inventory, held: &[&str]) -> String {
        let allocations = held
            .iter()
            .map(|id| PodAllocation {
                pod: "a/b".to_owned(),
                resource: DOMAIN.to_owned(),
                id: format!("{ID_PREFIX}{id}"),
                container: String::new(),
            })
            .collect_vec();
        let offer = Offer {
            inventory,
            occupancy: &Occupancy::default(),
            settings: &KubernetesSettings::default(),
            gates: FeatureGates::default(),
            allocations: &allocations,
            withheld: &[],
            taken: &[],
        };
        offer
            .entries()
            .iter()
            .map(|entry| &entry.name[ID_PREFIX.len()..])
            .join(" ")
    }

    #[test]
    fn one_slot_of_each_device_is_listed_and_the_least_used_comes_first() {
        let mut inventory = inventory_of("h100");
        inventory.devices.truncate(2);
        for gpu in &mut inventory.devices {
            gpu.policy.owner = Owner::Kubernetes;
            gpu.policy.slots = Some(2);
        }

        assert_eq!(entry_names(&inventory, &[]), "18-00-0 3a-00-0");
        assert_eq!(entry_names(&inventory, &["18-00-0"]), "3a-00-0 18-00-0--1");
        assert_eq!(
            entry_names(&inventory, &["18-00-0", "18-00-0::1", "3a-00-0::1"]),
            "3a-00-0 18-00-0--1"
        );
    }

    #[test]
    fn only_a_lasting_fault_of_the_card_evicts() {
        let fault = |code, remedy| Fault::new(code, remedy, "", "").latched();
        let mut gpu = inventory_of("h100").devices.remove(0);
        for harmless in [
            fault(FaultCode::Xid(109), Remedy::Reset),
            fault(FaultCode::Repeats, Remedy::Replace),
            fault(FaultCode::Resetting, Remedy::Wait),
            Fault::new(FaultCode::Xid(61), Remedy::Wait, "", ""),
        ] {
            gpu.add_fault(harmless);
            assert!(!is_dead(&gpu), "{:?}", gpu.faults());
        }

        gpu.add_fault(fault(FaultCode::Xid(79), Remedy::Reboot));
        assert!(is_dead(&gpu));
    }

    #[test]
    fn a_size_is_in_the_largest_unit_that_divides_it() {
        for (bytes, expected) in [
            (0, "0Ki"),
            (1536 << 10, "1536Ki"),
            (81_559 << 20, "81559Mi"),
            (80 << 30, "80Gi"),
            (1 << 50, "1024Ti"),
        ] {
            assert_eq!(quantity(bytes).0, expected);
        }
    }
}
