//! From a root to an inventory. What is particular to a driver is in [`crate::family`].

pub(crate) mod drm;
mod node;
pub(crate) mod pci;

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use strum::IntoEnumIterator;

pub use self::pci::{PcieLink, pcie_link};
use crate::probes::nvml::NvmlReport;
use crate::probes::{Answers, Probes};
use crate::{Device, Family, Health, HealthState, Inventory, Kind, Root, text};

/// What a family's discovery reads from.
pub(crate) struct Scan<'r> {
    pub root: &'r Root,
    pub pci: pci::Bus<'r>,
    pub probes: Probes<'r>,
}

/// Finds every device. `nvml` is the library's answer; without one, a recording's own is used.
///
/// It cannot fail: whatever cannot be read is unknown, or is the reason why its device is not usable.
pub fn scan(root: &Root, nvml: Option<&NvmlReport>) -> Inventory {
    scan_with_answers(root, nvml).0
}

pub(crate) fn scan_with_answers(root: &Root, nvml: Option<&NvmlReport>) -> (Inventory, Answers) {
    let nvml = nvml.cloned();
    root.guarded(move |root| {
        let scan = Scan { root, pci: pci::Bus::read(root), probes: Probes::new(root, nvml.clone()) };
        let mut devices = Family::iter().flat_map(|family| family.rules().discover(&scan)).collect_vec();
        name_gpus(&mut devices);
        keep_distinct(&mut devices);
        let mut node = node::read(root);
        for device in &mut devices {
            inspect_nodes(root, device);
            if device.sysfs.is_some()
                && !node.driver_files.contains_key(&device.family)
                && let Some(files) = device.family.rules().driver_files(root, device)
            {
                node.driver_files.insert(device.family, files);
            }
        }
        check(root, &mut devices);
        (Inventory::new(node, devices), scan.probes.into_answers())
    })
}

/// Reads the health files of a scan's devices again, and nothing else. `None` means that a device or a node has come or
/// gone, which takes a new scan.
pub fn poll(root: &Root, inventory: &Inventory) -> Option<Inventory> {
    let inventory = inventory.clone();
    root.guarded(move |root| {
        let unchanged = |device: &Device| match device.health().state {
            HealthState::Incomplete => !device.missing_nodes.iter().any(|node| root.exists(node)),
            _ => device.sysfs.iter().chain(&device.nodes).all(|path| root.exists(path)),
        };
        let shared = inventory.devices.iter().filter(|device| device.usable()).flat_map(|device| &device.shared_nodes);
        if !inventory.devices.iter().all(unchanged) || !shared.unique().all(|node| root.exists(node)) {
            return None;
        }
        let mut inventory = inventory.clone();
        check(root, &mut inventory.devices);
        Some(inventory)
    })
}

fn inspect_nodes(root: &Root, device: &mut Device) {
    let access = |node: &String| root.at(node).access().ok_or_else(|| node.clone());
    let (present, missing): (Vec<_>, Vec<_>) = device.all_nodes().map(access).partition_result();
    if !missing.is_empty() && device.health().state != HealthState::Incomplete {
        let verb = if missing.len() == 1 { "is" } else { "are" };
        device.set_health(Health::incomplete(
            format!("{} {verb} missing", text::listed(&missing, "and")),
            "every node exists",
        ));
    }
    device.groups = present.into_iter().filter_map(|access| access.group).sorted().dedup().collect();
    device.missing_nodes = missing;
}

fn check(root: &Root, devices: &mut [Device]) {
    for device in devices.iter_mut().filter(|device| device.health().state != HealthState::Incomplete) {
        if let Some(directory) = device.sysfs.clone()
            && let Some(health) = device.family.rules().check(&root.at(directory), device)
        {
            device.set_health(health);
        }
    }
    for family in Family::iter() {
        family.rules().find_users(root, devices);
    }
}

fn name_gpus(devices: &mut [Device]) {
    let gpus = devices.iter_mut().filter(|device| device.kind == Kind::Gpu);
    let in_pci_order = gpus.sorted_by_key(|gpu| (gpu.pci, gpu.partition.as_ref().map(|partition| partition.index)));
    for (number, gpu) in in_pci_order.enumerate() {
        gpu.name = format!("gpu{number}");
    }
}

/// Garbled attributes must not make two devices one, or give one node two owners.
fn keep_distinct(devices: &mut [Device]) {
    let (mut ids, mut names, mut owners) = (HashSet::new(), HashSet::new(), HashMap::new());
    for (position, device) in devices.iter_mut().enumerate() {
        if !ids.insert(device.id.clone()) {
            device.id = device.id.numbered(position);
        }
        if !names.insert(device.name.clone()) {
            device.name = device.id.to_string();
        }
        if let Some((node, owner)) = device.nodes.iter().find_map(|node| Some((node, owners.get(node)?))) {
            device.set_health(Health::incomplete(
                format!("{node} also belongs to {owner}"),
                "the driver gives it its own node",
            ));
            device.nodes.retain(|node| !owners.contains_key(node));
        }
        owners.extend(device.nodes.iter().map(|node| (node.clone(), device.name.clone())));
    }
}
