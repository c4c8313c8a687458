//! The devices that have been seen, so that one that vanishes is missed and none changes its name or id.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{Device, DeviceId, Health, HealthState, Inventory, Kind, Vitals};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct KnownDevices {
    /// Each physical device that a driver has had, as it is shown when missing.
    seen: BTreeMap<DeviceId, Device>,
    /// The devices of this boot. Only theirs are the numbers and nodes in `seen`.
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
        for device in inventory.devices.iter_mut().filter(|device| device.sysfs.is_some() && device.is_physical()) {
            // An id comes from the serial only while that can be read.
            let is_same = |earlier: &&Device| {
                let lost_or_found_serial =
                    earlier.serial.is_some() != device.serial.is_some() && earlier.nodes == device.nodes;
                self.this_boot.contains(&earlier.id)
                    && (earlier.id == device.id || (lost_or_found_serial && !device.nodes.is_empty()))
            };
            if let Some(earlier) = self.seen.values().find(is_same) {
                device.id = earlier.id.clone();
                device.recall(earlier);
            }
            if !is_settling || device.kind != Kind::Gpu {
                self.seen.insert(device.id.clone(), as_missing(device));
                self.this_boot.insert(device.id.clone());
            }
        }

        let mut missing = Vec::new();
        self.seen.retain(|id, earlier| {
            // A card that was replaced or divided anew, or that lost its driver, is listed under another id.
            let took_its_place = |device: &&Device| {
                let is_unplaced_namesake =
                    (device.pci.is_none() || earlier.pci.is_none()) && device.name == earlier.name;
                device.kind == earlier.kind
                    && device.is_physical()
                    && ((device.pci.is_some() && device.pci == earlier.pci) || is_unplaced_namesake)
            };
            match inventory.device(id).or_else(|| inventory.devices.iter().find(took_its_place)) {
                Some(device) if !device.is_physical() => false,
                Some(device) => device.id == *id || device.sysfs.is_none() || is_settling,
                None => {
                    missing.push(earlier.clone());
                    true
                }
            }
        });
        self.this_boot.retain(|id| self.seen.contains_key(id));
        for mut device in missing {
            if inventory.devices.iter().any(|other| other.name == device.name) {
                device.name = device.id.to_string();
            }
            device.nodes.clear();
            device.sysfs = None;
            inventory.devices.push(device);
        }
        self.name_gpus(inventory, is_settling);
        inventory.sort();
    }

    /// A GPU keeps its name. New ones take the lowest free numbers, in PCI order.
    fn name_gpus(&mut self, inventory: &mut Inventory, is_settling: bool) {
        let mut names = self.gpu_names.clone();
        if !is_settling {
            names.retain(|id, _| inventory.device(id).is_some_and(Device::is_numbered_gpu));
        }
        let taken: BTreeSet<String> = names.values().cloned().collect();
        let mut free = (0..).map(|number| format!("gpu{number}")).filter(|name| !taken.contains(name));
        let gpus = inventory.devices.iter_mut().filter(|device| device.is_numbered_gpu());
        for gpu in gpus.sorted_by_key(|gpu| (gpu.pci, gpu.partition.as_ref().map(|partition| partition.index))) {
            gpu.name.clone_from(names.entry(gpu.id.clone()).or_insert_with(|| free.next().unwrap_or_default()));
        }
        if !is_settling {
            self.gpu_names = names;
        }
    }
}

/// Without what changes from poll to poll, so that the file is not written for nothing.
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
    record.set_health(Health::new(
        HealthState::Missing,
        "it was here, and is gone",
        "it returns, or `devagent forget` acknowledges it",
    ));
    record
}
