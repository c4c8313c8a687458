//! From a root to an inventory. What is particular to a driver is in [`crate::family`].

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

use crate::family::nvidia::report::NvmlReport;
use crate::family::registry::{FAMILIES, specs};
use crate::family::rules::Scan;
use crate::kernel::link::LinkReader;
use crate::kernel::node;
use crate::kernel::pci::{Bus, Function};
use crate::kernel::recording::{Answers, Recording};
use crate::model::degradation;
use crate::model::device::Device;
use crate::model::family::{DeviceRole, Family};
use crate::model::health::{Health, HealthState};
use crate::model::inventory::{Inventory, Node};
use crate::model::mount::Mount;
use crate::model::pci::{PciAddress, PciId};
use crate::model::problem::Problem;
use crate::root::Root;
use crate::root::shape::Access;
use crate::text;

/// Finds every device. `report` is the answer of a vendor's library; without one, a recording's own is used.
///
/// It cannot fail: whatever cannot be read is unknown, or is the reason why its device is not usable.
pub fn scan(root: &Root, report: Option<&NvmlReport>) -> Inventory {
    scan_with_answers(root, report, node::read).0
}

/// As [`scan`], but the node's sockets, cores and CPUs stay unknown, which spares a read for each core.
pub fn scan_devices(root: &Root, report: Option<&NvmlReport>) -> Inventory {
    scan_with_answers(root, report, node::read_without_cpus).0
}

/// Reads the accelerators and the node itself on one thread, and the NICs on another.
pub(crate) fn scan_with_answers(
    root: &Root,
    report: Option<&NvmlReport>,
    read_node: fn(&Root) -> Node,
) -> (Inventory, Answers) {
    let nvml = report.cloned();
    let nics = root.start_guarded(|root| Findings::read(root, None, |role| role == DeviceRole::Nic));
    let rest = root.start_guarded(move |root| {
        (Findings::read(root, nvml.as_ref(), |role| role != DeviceRole::Nic), read_node(root))
    });
    let (accelerators, mut node) = rest();
    let nics = nics();

    let mut devices = Vec::new();
    let mut answers = Answers::default();
    for findings in [accelerators, nics] {
        devices.extend(findings.devices);
        node.driver_files.extend(findings.driver_files);
        node.notes.extend(findings.notes);
        answers.extend(findings.answers);
    }
    name_gpus(&mut devices);
    keep_distinct(&mut devices);
    if !node.is_virtual && !devices.is_empty() {
        devices = root.guarded(move |root| with_links(root, devices.clone()));
    }
    let mut inventory = Inventory::new(node, devices);
    inventory.mark_display_adapters();
    degradation::judge(&mut inventory.devices);
    for device in &inventory.devices {
        log_found(device);
    }
    (inventory, answers)
}

fn log_found(device: &Device) {
    let health = device.health();
    tracing::debug!(
        id = device.id.as_str(),
        sysfs = device.sysfs,
        driver = device.driver,
        files = ?device.nodes,
        reason = health.reason,
        "found {}, which is {}",
        text::printable(&device.name),
        health.state
    );
}

fn with_links(root: &Root, mut devices: Vec<Device>) -> Vec<Device> {
    let mut reader = LinkReader::new(root);
    devices.iter_mut().for_each(|device| reader.read(device));
    devices
}

/// What one thread of a scan has found.
struct Findings {
    devices: Vec<Device>,
    driver_files: BTreeMap<Family, Vec<Mount>>,
    notes: Vec<Problem>,
    answers: Answers,
}

impl Findings {
    fn read(root: &Root, nvml: Option<&NvmlReport>, has_role: fn(DeviceRole) -> bool) -> Self {
        let nic_drivers = specs().flat_map(|spec| spec.nic_drivers).copied().collect();
        let scan = Scan { root, pci: Bus::new(root, nic_drivers), recording: Recording::new(root), nvml };
        let families = FAMILIES.iter().filter(|rules| has_role(rules.spec().role));
        let mut devices = families.clone().flat_map(|rules| rules.discover(&scan)).collect_vec();
        for rules in families.clone() {
            devices.extend(rules.discover_others(&scan, &devices));
        }
        let unknown = if has_role(DeviceRole::Npu) { unknown_accelerators(&scan.pci, &devices) } else { Vec::new() };
        let notes = families
            .filter_map(|rules| rules.unlisted(root, &devices))
            .chain(unknown)
            .chain(scan.recording.damage())
            .collect();
        inspect_nodes(root, &mut devices);
        check(root, &mut devices);
        for device in &mut devices {
            // An accelerator's driver may yet name it, and that name goes into gres.conf.
            if device.model.is_none() && (device.is_nic() || device.sysfs.is_none()) {
                device.model = device.pci_id.and_then(|id| scan.pci.name(id));
            }
            if let Some(directory) = device.sysfs.clone() {
                device.family.rules().read_vitals(&root.at(directory), device);
            }
        }
        let samples = devices.iter().filter(|device| device.sysfs.is_some()).unique_by(|device| device.family);
        let driver_files = samples
            .filter_map(|device| Some((device.family, device.family.rules().driver_files(root, device)?)))
            .collect();
        Self { devices, driver_files, notes, answers: scan.recording.into_answers() }
    }
}

/// A note for each model of processing accelerator that no family has listed.
fn unknown_accelerators(bus: &Bus<'_>, found: &[Device]) -> Vec<Problem> {
    let is_on_listed_card = |address: PciAddress| {
        found
            .iter()
            .filter_map(|device| device.pci)
            .any(|other| PciAddress { function: address.function, ..other } == address)
    };
    let unknown = bus
        .processing_accelerators()
        .into_iter()
        .filter(|function| !is_on_listed_card(function.address) && !function.is_virtual());
    let note = |(id, functions): (Option<PciId>, Vec<Function<'_>>)| {
        let facts = [
            id.and_then(|id| bus.name(id)),
            id.map(|id| format!("[{id}]")),
            functions[0].driver().map(|driver| format!("under {driver}")),
        ];
        Problem::note(
            format!(
                "devagent does not know the processing accelerator {} at {}",
                facts.into_iter().flatten().join(" "),
                text::listed(functions.iter().map(|function| function.address), "and")
            ),
            "please attach a snapshot to a report in devagent's issue tracker: `devagent snapshot --anonymise node.tar.gz`",
        )
    };
    let models = unknown.into_group_map_by(Function::id);
    models.into_iter().sorted_by_key(|(_, functions)| functions[0].address).map(note).collect()
}

/// Reads the health files of a scan's devices again. `None` means that a device has gone or a missing file has come,
/// which takes a new scan. A device file that goes is for the caller to notice, in [`crate::node_folders`].
pub fn poll(root: &Root, inventory: &Inventory) -> Option<Inventory> {
    let inventory = inventory.clone();
    root.guarded(move |root| {
        let mut inventory = inventory.clone();
        check(root, &mut inventory.devices);
        degradation::judge(&mut inventory.devices);
        let has_changed = |device: &Device| {
            device.sysfs.as_ref().is_some_and(|path| device.family.rules().has_changed(&root.at(path), device))
        };
        let unchanged = |device: &Device| match device.health().state {
            _ if has_changed(device) => false,
            HealthState::Incomplete => !device.missing_nodes.iter().any(|node| root.exists(node)),
            HealthState::Healthy if device.family.rules().health_shows_presence() => true,
            _ => device.sysfs.iter().all(|path| root.exists(path)),
        };
        inventory.devices.iter().all(unchanged).then_some(inventory)
    })
}

/// Reads the PCIe links of a scan's devices again. That goes to the hardware, so it is kept apart from a poll.
pub fn poll_links(root: &Root, inventory: Inventory) -> Inventory {
    if inventory.node.is_virtual {
        return inventory;
    }
    root.guarded(move |root| {
        let mut inventory = inventory.clone();
        let mut reader = LinkReader::new(root);
        // Each read would put off a graphics card's going to sleep.
        inventory.devices.iter_mut().filter(|device| !device.drives_screens).for_each(|device| reader.read(device));
        degradation::judge(&mut inventory.devices);
        inventory
    })
}

fn inspect_nodes(root: &Root, devices: &mut [Device]) {
    let nodes = devices.iter().flat_map(Device::all_nodes).unique();
    let found: HashMap<String, Access> =
        nodes.filter_map(|node| Some((node.clone(), root.at(node).access()?))).collect();
    devices.iter_mut().for_each(|device| note_nodes(device, &found));
}

fn note_nodes(device: &mut Device, found: &HashMap<String, Access>) {
    let access = |node: &String| found.get(node).ok_or_else(|| node.clone());
    let (present, missing): (Vec<&Access>, Vec<_>) = device.all_nodes().map(access).partition_result();
    if !missing.is_empty() && device.health().state != HealthState::Incomplete {
        let verb = if missing.len() == 1 { "is" } else { "are" };
        device.set_health(Health::incomplete(
            format!("{} {verb} missing", text::listed(&missing, "and")),
            "every device file exists",
        ));
    }
    device.groups = present.into_iter().filter_map(|access| access.group).sorted().dedup().collect();
    device.missing_nodes = missing;
}

fn check(root: &Root, devices: &mut [Device]) {
    // The partitions of a card share its files, and each read may be a firmware query.
    let mut by_directory: HashMap<String, Option<Health>> = HashMap::new();
    for device in devices.iter_mut().filter(|device| device.health().state != HealthState::Incomplete) {
        let Some(directory) = device.sysfs.clone() else { continue };
        let read = |directory: &String| device.family.rules().check(&root.at(directory), device);
        if let Some(health) = by_directory.entry(directory).or_insert_with_key(read).clone() {
            device.set_health(health);
        }
    }
    for rules in FAMILIES {
        rules.find_users(root, devices);
    }
}

fn name_gpus(devices: &mut [Device]) {
    let gpus = devices.iter_mut().filter(|device| device.is_numbered_gpu());
    let in_pci_order = gpus.sorted_by_key(|gpu| (gpu.pci, gpu.partition.as_ref().map(|partition| partition.index)));
    for (number, gpu) in in_pci_order.enumerate() {
        gpu.name = format!("gpu{number}");
    }
}

/// Garbled attributes must not make two devices one, or give one device file two owners.
fn keep_distinct(devices: &mut [Device]) {
    let mut ids = HashSet::new();
    let mut names = HashSet::new();
    let mut owners = HashMap::new();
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
                "the driver gives it its own device file",
            ));
            device.nodes.retain(|node| !owners.contains_key(node));
        }
        owners.extend(device.nodes.iter().map(|node| (node.clone(), device.name.clone())));
    }
}
