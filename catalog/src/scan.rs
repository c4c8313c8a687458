//! Turns a root into an inventory, and polls its devices afterwards. What is particular to a driver
//! is in [`crate::family`].

mod pcie;
pub(crate) mod recorded_faults;
pub(crate) mod recorded_neighbours;
mod settings;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use itertools::Itertools;

use self::pcie::IdleCards;
pub use self::pcie::poll_links;
pub use self::settings::read_settings;
use crate::family::nvidia::{self, NvmlReport, switches};
use crate::family::registry::{FAMILIES, specs};
use crate::family::rules::{Rules, Scan};
use crate::kernel::pci::{Bus, Classes, Function};
use crate::kernel::recording::{Answers, Recording};
use crate::kernel::{node, vfio};
use crate::model::device::Device;
use crate::model::family::{DeviceRole, Family};
use crate::model::health::{Health, HealthState};
use crate::model::inventory::{Inventory, Node};
use crate::model::mount::Mount;
use crate::model::pci::{PciAddress, PciId};
use crate::model::problem::Problem;
use crate::model::{degradation, storage_nics};
use crate::root::Root;
use crate::root::shape::Access;
use crate::text;

/// Finds every device. `report` is the answer of a vendor's library; without one, a recording's own
/// is used.
///
/// It cannot fail: whatever cannot be read is unknown, or is the reason why its device is not
/// usable.
pub fn scan(root: &Root, report: Option<&NvmlReport>) -> Inventory {
    let (inventory, _answers) = scan_with_answers(root, report, node::read);
    inventory
}

/// As [`scan`], but the node's sockets, cores and CPUs stay unknown, which spares a read for each
/// core.
pub fn scan_devices(root: &Root, report: Option<&NvmlReport>) -> Inventory {
    let (inventory, _answers) = scan_with_answers(root, report, node::read_without_cpus);
    inventory
}

/// Scans, and also returns the answers of the drivers' ioctls. The accelerators and the node itself
/// are read on one thread, and the NICs on another.
pub(crate) fn scan_with_answers(
    root: &Root,
    report: Option<&NvmlReport>,
    read_node: fn(&Root) -> Node,
) -> (Inventory, Answers) {
    let nvml = report.cloned();
    let classes = Classes::default();
    let same_classes = classes.clone();
    let wait_for_nics =
        root.start_guarded(move |root| Findings::read(root, None, Part::Nics, &same_classes));
    let wait_for_accelerators = root.start_guarded(move |root| {
        let accelerators = Findings::read(root, nvml.as_ref(), Part::Accelerators, &classes);
        (accelerators, read_node(root))
    });
    let (accelerators, mut node) = wait_for_accelerators();
    let nics = wait_for_nics();

    let mut devices = Vec::new();
    let mut answers = Answers::default();
    for findings in [accelerators, nics] {
        devices.extend(findings.devices);
        node.driver_files.extend(findings.driver_files);
        node.notes.extend(findings.notes);
        answers.extend(findings.answers);
    }
    // Both threads have read the recording.
    node.notes = node.notes.into_iter().unique().collect();
    node.libraries_are_unrecorded = node.recorded && !nvidia::has_library_folder(root);

    name_gpus(&mut devices);
    keep_distinct(&mut devices);
    let devices = settings::read_beside_links(root, devices, node.is_virtual);

    let mut inventory = Inventory::new(node, devices);
    inventory.mark_display_adapters();
    storage_nics::mark(&mut inventory.devices);
    for device in &mut inventory.devices {
        device.add_fault_if_incomplete();
    }
    pcie::add_faults(&mut inventory.devices);
    degradation::judge(&mut inventory.devices);
    for device in &inventory.devices {
        log_found(device);
    }
    (inventory, answers)
}

/// Reads the health files of a scan's devices again. `None` means that a device has gone, a
/// missing file has come or a fault of the bus has ended, which takes a new scan. A device file that
/// goes is for the caller to notice, in [`crate::node_folders`].
pub fn poll(root: &Root, inventory: &Inventory) -> Option<Inventory> {
    let earlier = inventory.clone();
    root.guarded(move |root| {
        let mut inventory = earlier.clone();
        check_health(root, &mut inventory.devices);
        settings::follow_links(root, &mut inventory.devices, &earlier.devices);
        recorded_neighbours::replay_new_links(root, &earlier.devices, &mut inventory.devices);
        pcie::poll(root, &mut inventory)?;
        recorded_faults::restore(&mut inventory.devices);
        degradation::judge(&mut inventory.devices);

        if inventory
            .devices
            .iter()
            .any(|device| needs_rescan(root, device))
        {
            return None;
        }
        Some(inventory)
    })
}

fn needs_rescan(root: &Root, device: &Device) -> bool {
    let rules = device.family.rules();
    if let Some(directory) = &device.sysfs
        && rules.has_changed(&root.at(directory), device)
    {
        return true;
    }

    match device.health().state {
        HealthState::Incomplete => device.missing_nodes.iter().any(|node| root.exists(node)),
        HealthState::Healthy if rules.health_shows_presence() => false,
        _ => device
            .sysfs
            .as_ref()
            .is_some_and(|directory| !root.exists(directory)),
    }
}

/// The families that one thread of a scan reads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Accelerators,
    Nics,
}

impl Part {
    fn families(self) -> Vec<&'static dyn Rules> {
        FAMILIES
            .iter()
            .copied()
            .filter(|rules| self.includes(rules.spec().role))
            .collect()
    }

    fn includes(self, role: DeviceRole) -> bool {
        match self {
            Self::Accelerators => role != DeviceRole::Nic,
            Self::Nics => role == DeviceRole::Nic,
        }
    }
}

/// What one thread of a scan has found.
struct Findings {
    devices: Vec<Device>,
    driver_files: BTreeMap<Family, Vec<Mount>>,
    notes: Vec<Problem>,
    answers: Answers,
}

impl Findings {
    fn read(root: &Root, nvml: Option<&NvmlReport>, part: Part, classes: &Classes) -> Self {
        let nic_drivers = specs().flat_map(|spec| spec.nic_drivers).copied().collect();
        let scan = Scan {
            root,
            pci: Bus::new(root, nic_drivers, classes.clone()),
            recording: Recording::new(root),
            nvml,
        };

        let mut devices = discover(&scan, part);
        let mut notes = notes_on_unlisted(&scan, part, &devices);
        check_device_files(root, &mut devices);
        check_health(root, &mut devices);
        if part == Part::Accelerators {
            switches::remember(&scan.pci);
        }
        pcie::read_presence(root, &mut devices, IdleCards::Read);
        for device in &mut devices {
            read_model_and_vitals(&scan, device);
            device.vfio_group = vfio::read_group(root, &scan.pci, device);
        }
        let families = part
            .families()
            .iter()
            .map(|rules| rules.spec().family)
            .collect_vec();
        recorded_faults::replay(&scan.recording, &families, &mut devices);
        recorded_neighbours::replay(&scan.recording, &mut devices);
        notes.extend(scan.recording.damage());

        Self {
            driver_files: driver_files(root, &devices),
            devices,
            notes,
            answers: scan.recording.into_answers(),
        }
    }
}

fn discover(scan: &Scan<'_>, part: Part) -> Vec<Device> {
    let families = part.families();
    let mut devices = Vec::new();
    for rules in &families {
        devices.extend(rules.discover(scan));
    }
    for rules in &families {
        devices.extend(rules.discover_others(scan, &devices));
    }
    devices
}

/// Notes on the hardware that the node has and that is not among the `found` devices.
fn notes_on_unlisted(scan: &Scan<'_>, part: Part, found: &[Device]) -> Vec<Problem> {
    let unknown = match part {
        Part::Accelerators => unknown_accelerators(&scan.pci, found),
        Part::Nics => Vec::new(),
    };

    let mut notes = Vec::new();
    for rules in part.families() {
        if let Some(note) = rules.unlisted(scan.root, found) {
            notes.push(note);
        }
    }
    notes.extend(unknown);
    notes
}

/// A note for each model of processing accelerator that no family has listed.
fn unknown_accelerators(bus: &Bus<'_>, found: &[Device]) -> Vec<Problem> {
    let by_model = bus
        .processing_accelerators()
        .into_iter()
        .filter(|function| !is_on_listed_card(function.address, found) && !function.is_virtual())
        .into_group_map_by(Function::id);

    by_model
        .into_iter()
        .sorted_by_key(|(_, functions)| functions[0].address)
        .map(|(id, functions)| unknown_accelerator_note(bus, id, &functions))
        .collect()
}

/// Whether one of the `found` devices is a function of the card at this address.
fn is_on_listed_card(address: PciAddress, found: &[Device]) -> bool {
    found.iter().filter_map(|device| device.pci).any(|other| {
        other.domain == address.domain && other.bus == address.bus && other.slot == address.slot
    })
}

fn unknown_accelerator_note(
    bus: &Bus<'_>,
    id: Option<PciId>,
    functions: &[Function<'_>],
) -> Problem {
    let mut facts = Vec::new();
    if let Some(id) = id {
        if let Some(name) = bus.name(id) {
            facts.push(name);
        }
        facts.push(format!("[{id}]"));
    }
    if let Some(driver) = functions[0].driver() {
        facts.push(format!("under {driver}"));
    }

    let addresses = text::listed(functions.iter().map(|function| function.address), "and");
    Problem::note(
        format!(
            "devagent does not know the processing accelerator {} at {addresses}",
            facts.join(" ")
        ),
        "please attach a snapshot to a report in devagent's issue tracker: \
         `devagent snapshot --anonymise node.tar.gz`",
    )
}

/// Looks at each device file once, however many devices share it.
fn check_device_files(root: &Root, devices: &mut [Device]) {
    let mut existing = HashMap::new();
    for file in devices.iter().flat_map(Device::all_nodes).unique() {
        if let Some(access) = root.at(file).access() {
            existing.insert(file.clone(), access);
        }
    }

    for device in devices {
        record_device_files(device, &existing);
    }
}

/// Records which of a device's files are missing, and which groups may open the others.
fn record_device_files(device: &mut Device, existing: &HashMap<String, Access>) {
    let mut missing = Vec::new();
    let mut groups = BTreeSet::new();
    for file in device.all_nodes() {
        let Some(access) = existing.get(file) else {
            missing.push(file.clone());
            continue;
        };
        if let Some(group) = access.group {
            groups.insert(group);
        }
    }

    if !missing.is_empty() && device.health().state != HealthState::Incomplete {
        let verb = if missing.len() == 1 { "is" } else { "are" };
        device.set_health(Health::incomplete(
            format!("{} {verb} missing", text::listed(&missing, "and")),
            "every device file exists",
        ));
    }
    device.groups = groups.into_iter().collect();
    device.missing_nodes = missing;
}

/// Reads the health of each complete device, and the processes that the drivers list.
fn check_health(root: &Root, devices: &mut [Device]) {
    // The partitions of a card share its files, and each read may be a firmware query.
    let mut by_directory: HashMap<String, (Option<Health>, Vec<Problem>)> = HashMap::new();
    for device in devices.iter_mut() {
        if device.health().state == HealthState::Incomplete {
            continue;
        }
        let Some(directory) = device.sysfs.clone() else {
            continue;
        };

        let rules = device.family.rules();
        let (health, warnings) = by_directory
            .entry(directory)
            .or_insert_with_key(|directory| {
                let health = rules.check(&root.at(directory), device);
                (health, device.driver_warnings.clone())
            });
        if let Some(health) = health {
            device.set_health(health.clone());
            device.driver_warnings.clone_from(warnings);
        }
    }

    for rules in FAMILIES {
        rules.find_users(root, devices);
    }
}

fn read_model_and_vitals(scan: &Scan<'_>, device: &mut Device) {
    // An accelerator that has a driver takes no name from the PCI database. Its driver may yet name
    // it, and that name goes into gres.conf.
    if device.model.is_none() && (device.is_nic() || device.sysfs.is_none()) {
        device.model = device.pci_id.and_then(|id| scan.pci.name(id));
    }
    if let Some(directory) = device.sysfs.clone() {
        device
            .family
            .rules()
            .read_vitals(&scan.root.at(directory), device);
    }
}

/// The files of each family's driver, as found for the first of its devices that has a driver.
fn driver_files(root: &Root, devices: &[Device]) -> BTreeMap<Family, Vec<Mount>> {
    let first_of_each_family = devices
        .iter()
        .filter(|device| device.sysfs.is_some())
        .unique_by(|device| device.family);

    let mut files = BTreeMap::new();
    for device in first_of_each_family {
        if let Some(mounts) = device.family.rules().driver_files(root, device) {
            files.insert(device.family, mounts);
        }
    }
    files
}

/// Numbers the GPUs of all vendors together, in PCI order.
fn name_gpus(devices: &mut [Device]) {
    let gpus = devices
        .iter_mut()
        .filter(|device| device.is_numbered_gpu())
        .sorted_by_key(|gpu| {
            (
                gpu.pci,
                gpu.partition.as_ref().map(|partition| partition.index),
            )
        });
    for (number, gpu) in gpus.enumerate() {
        gpu.name = format!("gpu{number}");
    }
}

/// Garbled attributes must not make two devices one, or give one device file two owners.
fn keep_distinct(devices: &mut [Device]) {
    let mut ids = HashSet::new();
    let mut names = HashSet::new();
    let mut file_owners = HashMap::new();
    for (position, device) in devices.iter_mut().enumerate() {
        if !ids.insert(device.id.clone()) {
            device.id = device.id.numbered(position);
        }
        if !names.insert(device.name.clone()) {
            device.name = device.id.to_string();
        }
        claim_device_files(device, &mut file_owners);
    }
}

/// Enters the device's name as the owner of its files. If an earlier device owns some of them, this
/// one loses those and is incomplete.
fn claim_device_files(device: &mut Device, owners: &mut HashMap<String, String>) {
    if let Some(file) = device.nodes.iter().find(|file| owners.contains_key(*file)) {
        let reason = format!("{file} also belongs to {}", owners[file]);
        device.set_health(Health::incomplete(
            reason,
            "the driver gives it its own device file",
        ));
        device.nodes.retain(|file| !owners.contains_key(file));
    }

    for file in &device.nodes {
        owners.insert(file.clone(), device.name.clone());
    }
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
