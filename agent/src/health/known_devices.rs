//! The devices that have been seen, so that one which vanishes is listed as missing, and none
//! changes its name or id.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{Device, DeviceId, Health, Inventory, Kind, Vitals};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct KnownDevices {
    /// Each physical device that a driver has had, as it is shown when missing.
    seen: BTreeMap<DeviceId, Device>,
    /// The devices that were seen in this boot. Only for these are the numbers and nodes in `seen`
    /// still valid.
    this_boot: BTreeSet<DeviceId>,
    gpu_names: BTreeMap<DeviceId, String>,
}

impl KnownDevices {
    pub fn reboot(&mut self) {
        self.this_boot.clear();
        self.gpu_names.clear();
    }

    pub fn forget(&mut self, id: &DeviceId) {
        self.seen.remove(id);
        self.this_boot.remove(id);
    }

    /// Restores what failed probes have lost, adds the missing devices, and names the GPUs.
    pub fn complete(&mut self, inventory: &mut Inventory, is_settling: bool) {
        for device in &mut inventory.devices {
            if device.sysfs.is_none() || !device.is_physical() {
                continue;
            }
            self.restore_facts(device);
            if !is_settling || device.kind != Kind::Gpu {
                self.seen.insert(device.id.clone(), as_missing(device));
                self.this_boot.insert(device.id.clone());
            }
        }

        let missing = self.find_missing(inventory, is_settling);
        list_missing(inventory, missing);
        self.name_gpus(inventory, is_settling);
        inventory.sort();
    }

    /// Gives a device the id and the facts that it had earlier in this boot.
    fn restore_facts(&self, device: &mut Device) {
        let earlier = self.seen.values().find(|earlier| {
            self.this_boot.contains(&earlier.id) && is_same_device(earlier, device)
        });
        if let Some(earlier) = earlier {
            device.id = earlier.id.clone();
            device.fill_unknown_from(earlier);
        }
    }

    /// Returns the known devices that are gone, and forgets those that have been replaced.
    fn find_missing(&mut self, inventory: &Inventory, is_settling: bool) -> Vec<Device> {
        let mut missing = Vec::new();
        self.seen.retain(|id, earlier| {
            let Some(listed) = inventory
                .device(id)
                .or_else(|| successor_of(earlier, inventory))
            else {
                missing.push(earlier.clone());
                return true;
            };
            // A successor that has no driver may still be the same card.
            let is_replaced = listed.id != *id && listed.sysfs.is_some() && !is_settling;
            listed.is_physical() && !is_replaced
        });
        self.this_boot.retain(|id| self.seen.contains_key(id));
        missing
    }

    /// A GPU keeps its name. New ones take the lowest free numbers, in PCI order.
    fn name_gpus(&mut self, inventory: &mut Inventory, is_settling: bool) {
        let mut names = self.gpu_names.clone();
        if !is_settling {
            names.retain(|id, _| inventory.device(id).is_some_and(Device::is_numbered_gpu));
        }

        let taken: BTreeSet<String> = names.values().cloned().collect();
        let mut free_names = (0..)
            .map(|number| format!("gpu{number}"))
            .filter(|name| !taken.contains(name));

        let mut gpus = inventory
            .devices
            .iter_mut()
            .filter(|device| device.is_numbered_gpu())
            .collect_vec();
        gpus.sort_by_key(|gpu| {
            (
                gpu.pci,
                gpu.partition.as_ref().map(|partition| partition.index),
            )
        });
        for gpu in gpus {
            let name = names
                .entry(gpu.id.clone())
                .or_insert_with(|| free_names.next().unwrap_or_default());
            gpu.name.clone_from(name);
        }

        if !is_settling {
            self.gpu_names = names;
        }
    }
}

fn is_same_device(earlier: &Device, device: &Device) -> bool {
    if earlier.id == device.id {
        // The slot may have been given another card.
        return earlier.card_identity().is_same(&device.card_identity()) != Some(false);
    }
    // An id comes from the serial only while that can be read.
    let has_lost_or_found_serial = earlier.serial.is_some() != device.serial.is_some();
    has_lost_or_found_serial
        && !device.nodes.is_empty()
        && earlier.nodes == device.nodes
        && is_in_same_place(earlier, device)
}

/// The device that is listed in the place of an earlier one. A card that was replaced or divided
/// anew, or that lost its driver, is listed under another id.
fn successor_of<'a>(earlier: &Device, inventory: &'a Inventory) -> Option<&'a Device> {
    inventory.devices.iter().find(|device| {
        device.kind == earlier.kind && device.is_physical() && is_in_same_place(device, earlier)
    })
}

/// The PCI address decides, or the name where one of the two has no address.
fn is_in_same_place(a: &Device, b: &Device) -> bool {
    match (a.pci, b.pci) {
        (Some(first), Some(second)) => first == second,
        _ => a.name == b.name,
    }
}

fn list_missing(inventory: &mut Inventory, missing: Vec<Device>) {
    for mut device in missing {
        let is_name_taken = inventory
            .devices
            .iter()
            .any(|other| other.name == device.name);
        if is_name_taken {
            device.name = device.id.to_string();
        }
        device.nodes.clear();
        device.sysfs = None;
        device.set_health(Health::missing());
        inventory.devices.push(device);
    }
}

/// The device as it is shown when missing. That leaves out what changes from poll to poll, so that
/// the file is not written for nothing.
fn as_missing(device: &Device) -> Device {
    let mut record = device.clone();
    record.processes.clear();
    record.notes.clear();
    record.warnings.clear();
    record.vitals = Vitals::default();
    record.links.clear();
    record.shared_nodes.clear();
    record.missing_nodes.clear();
    if let Some(nic) = &mut record.nic {
        nic.ports.clear();
        nic.lost_link = None;
    }

    record.set_health(Health::missing());
    record
}
