//! The NICs for which a driver has made an RDMA device.

use std::collections::HashMap;

use itertools::Itertools;

use crate::family::rules::Scan;
use crate::family::serial;
use crate::family::verbs::ports::has_had_link;
use crate::family::verbs::products::{self, AMAZON};
use crate::family::verbs::spec::SPEC;
use crate::kernel::pci::Function;
use crate::model::device::{Device, Numbering};
use crate::model::family::Vendor;
use crate::model::health::Health;
use crate::model::nic::{Fabric, Nic, NicForm, Port};
use crate::model::pci::PciId;
use crate::model::settings::PortSettings;
use crate::root::Entry;
use crate::text;

/// What comes before the unit number in the kernel's name for an Omni-Path card.
pub(super) const OMNI_PATH_PREFIX: &str = "hfi1_";

pub(super) fn discover(scan: &Scan<'_>) -> Vec<Device> {
    let uverbs_numbers = read_uverbs_numbers(scan);
    let entries = scan.root.sys("class/infiniband").list();
    // These links are read before any NIC is described, since they spare the scan's other thread
    // some of its reads.
    let functions = entries
        .iter()
        .map(|entry| scan.pci.above(entry))
        .collect_vec();
    let connection_manager = scan.root.dev("infiniband/rdma_cm");
    let has_connection_manager = connection_manager.exists();

    let mut devices = Vec::new();
    for (entry, function) in entries.iter().zip(functions) {
        let Some(mut device) = describe(scan, entry, function) else {
            continue;
        };

        add_nodes(
            scan,
            entry,
            uverbs_numbers.get(entry.name()).copied(),
            &mut device,
        );
        if has_connection_manager && device.fabric() != Some(Fabric::Efa) {
            device
                .shared_nodes
                .push(connection_manager.path().to_owned());
        }
        devices.push(device);
    }
    devices
}

/// The uverbs number of each RDMA device, by the device's name. Names and uverbs numbers come from
/// separate counters.
fn read_uverbs_numbers(scan: &Scan<'_>) -> HashMap<String, u32> {
    let mut numbers = HashMap::new();
    for (number, entry) in scan.root.sys("class/infiniband_verbs").numbered("uverbs") {
        if let Some(name) = entry.join("ibdev").text() {
            numbers.insert(name, number);
        }
    }
    numbers
}

/// What provides an RDMA device.
enum Provider<'r> {
    /// A node has up to 32 EFAs, and all are alike: whole functions of one vendor, with one port.
    /// None of that needs to be read.
    Efa(Function<'r>),
    Card(Function<'r>),
    /// A driver such as Soft-RoCE or Soft-iWARP, and the netdev that it runs on.
    Software {
        netdev: Option<String>,
    },
}

impl<'r> Provider<'r> {
    fn of(entry: &Entry<'_>, function: Option<Function<'r>>) -> Self {
        if let Some(function) = &function
            && function.driver().as_deref() == Some("efa")
        {
            return Self::Efa(function.clone());
        }

        // Soft-RoCE and Soft-iWARP name their netdev in `parent`. On older kernels their `device`
        // leads to that netdev's card, so a function does not prove that this is hardware.
        let netdev = entry.join("parent").text();
        match function {
            Some(function) if netdev.is_none() => Self::Card(function),
            _ => Self::Software { netdev },
        }
    }

    /// Makes the device, with its identity and what its PCI function says.
    fn new_device(&self, scan: &Scan<'_>, entry: &Entry<'_>) -> (Device, NicForm) {
        match self {
            Self::Efa(function) => {
                function.assume_vendor(AMAZON);
                (scan.pci.device(&SPEC, function), NicForm::Physical)
            }
            Self::Card(function) => new_device_on_card(scan, entry, function),
            Self::Software { netdev } => {
                let device = match netdev {
                    Some(netdev) => Device::new(&SPEC, format!("on {netdev}")),
                    None => Device::new(&SPEC, entry.name()),
                };
                (device, NicForm::Software)
            }
        }
    }
}

fn new_device_on_card(
    scan: &Scan<'_>,
    entry: &Entry<'_>,
    function: &Function<'_>,
) -> (Device, NicForm) {
    if let Some(number) = entry.join("device/sfnum").parse::<u32>() {
        let mut device = Device::new(&SPEC, format!("{} sf{number}", function.address));
        scan.pci.locate(&mut device, function);
        return (device, NicForm::Sf);
    }

    let form = if function.is_virtual() {
        NicForm::Vf
    } else {
        NicForm::Physical
    };
    (scan.pci.device(&SPEC, function), form)
}

/// Returns `None` for a Gaudi's RDMA device, which is part of the accelerator.
fn describe(scan: &Scan<'_>, entry: &Entry<'_>, function: Option<Function<'_>>) -> Option<Device> {
    let provider = Provider::of(entry, function);
    let (mut device, form) = provider.new_device(scan, entry);
    if device.vendor == Some(Vendor::Habana) {
        return None;
    }

    let port_entries = match provider {
        Provider::Efa(_) => vec![PortEntry {
            number: 1,
            directory: entry.join("ports/1"),
        }],
        _ => ports_of_one_fabric(entry),
    };
    let fabric = read_fabric(&device, entry, port_entries.first());

    device.model = model(&device, entry, form, fabric);
    // The maker's serial is in `vpd`, which is slow to read and is root's alone. The GUID of a
    // virtual NIC or of an EFA does not belong to a card.
    if form == NicForm::Physical
        && fabric != Some(Fabric::Efa)
        && let Some(guid) = entry.join("node_guid").text()
    {
        device.serial = serial::parse(&guid);
    }
    if fabric == Some(Fabric::OmniPath)
        && let Some(unit) = omni_path_unit(entry.name())
    {
        device.numbers.insert(Numbering::Index, unit);
    }

    let ports = port_entries.iter().map(|port| Port {
        number: port.number,
        active: None,
        rate_gbps: None,
        netdev: find_netdev(entry, &provider, port, fabric),
        settings: PortSettings::default(),
        neighbour: None,
    });
    device.nic = Some(Nic::new(fabric, form, ports.collect()));
    device.name = entry.name().to_owned();
    device.sysfs = Some(entry.path().to_owned());
    Some(device)
}

/// An entry of an RDMA device's `ports` directory.
struct PortEntry<'r> {
    number: u32,
    directory: Entry<'r>,
}

impl PortEntry<'_> {
    fn link_layer(&self) -> Option<String> {
        self.directory.join("link_layer").text()
    }

    fn is_up(&self) -> bool {
        let state = self.directory.join("state").text();
        state.is_some_and(|state| state.contains("ACTIVE"))
    }
}

/// An older card can have an InfiniBand and an Ethernet port in one RDMA device. The Ethernet port
/// then counts only if it is up, and the other has never had a link.
fn ports_of_one_fabric<'r>(entry: &Entry<'r>) -> Vec<PortEntry<'r>> {
    let mut ports = Vec::new();
    for (number, directory) in entry.join("ports").numbered("") {
        ports.push(PortEntry { number, directory });
    }
    if ports.len() < 2 {
        return ports;
    }

    let (ethernet, others): (Vec<_>, Vec<_>) = ports
        .into_iter()
        .partition(|port| port.link_layer().as_deref() == Some("Ethernet"));
    if others.is_empty() {
        return ethernet;
    }

    let only_ethernet_is_cabled = ethernet.iter().any(PortEntry::is_up)
        && !others.iter().any(|port| has_had_link(&port.directory));
    if only_ethernet_is_cabled {
        ethernet
    } else {
        others
    }
}

fn read_fabric(
    device: &Device,
    entry: &Entry<'_>,
    first_port: Option<&PortEntry<'_>>,
) -> Option<Fabric> {
    let driver = device.driver.as_deref();
    let has_efa_id = matches!(
        device.pci_id,
        Some(PciId {
            vendor: AMAZON,
            device: 0xefa0..=0xefaf
        })
    );
    if driver == Some("efa") || has_efa_id {
        return Some(Fabric::Efa);
    }
    // An Omni-Path card's ports claim to be InfiniBand.
    if driver == Some("hfi1") {
        return Some(Fabric::OmniPath);
    }

    match first_port?.link_layer()?.as_str() {
        "InfiniBand" => Some(Fabric::InfiniBand),
        "Ethernet" => match entry.join("node_type").text().as_deref() {
            Some("4: RNIC") => Some(Fabric::Iwarp),
            _ => Some(Fabric::Roce),
        },
        _ => None,
    }
}

fn model(
    device: &Device,
    entry: &Entry<'_>,
    form: NicForm,
    fabric: Option<Fabric>,
) -> Option<String> {
    if form == NicForm::Software
        && let Some(fabric @ (Fabric::Roce | Fabric::Iwarp)) = fabric
    {
        return Some(format!("Soft-{fabric}"));
    }
    if let Some(name) = device.pci_id.and_then(products::name) {
        return Some(name.to_owned());
    }
    entry.join("hca_type").text()
}

fn find_netdev(
    entry: &Entry<'_>,
    provider: &Provider<'_>,
    port: &PortEntry<'_>,
    fabric: Option<Fabric>,
) -> Option<String> {
    if fabric == Some(Fabric::Efa) {
        return None;
    }
    if let Provider::Software {
        netdev: Some(netdev),
    } = provider
    {
        return Some(netdev.clone());
    }
    if fabric == Some(Fabric::Roce)
        && let Some(netdev) = port.directory.join("gid_attrs/ndevs/0").text()
    {
        return Some(netdev);
    }

    // A netdev counts its card's ports from 0, and an RDMA device from 1.
    for netdev in entry.join("device/net").list() {
        let dev_port: u32 = netdev.join("dev_port").parse().unwrap_or(0);
        if port.number.checked_sub(1) == Some(dev_port) {
            return Some(netdev.name().to_owned());
        }
    }
    None
}

/// Adds the device files that belong to this NIC alone.
fn add_nodes(scan: &Scan<'_>, entry: &Entry<'_>, uverbs_number: Option<u32>, device: &mut Device) {
    if let Some(number) = uverbs_number {
        let node = scan.root.dev(format_args!("infiniband/uverbs{number}"));
        device.numbers.insert(Numbering::Uverbs, number);
        device.nodes.push(node.into_path());
    } else {
        device.set_health(Health::incomplete(
            "it has no uverbs node",
            "the ib_uverbs module is loaded",
        ));
    }

    if device.fabric() == Some(Fabric::OmniPath)
        && let Some(unit) = find_omni_path_unit(scan, entry)
    {
        let node = scan.root.dev(format_args!("{OMNI_PATH_PREFIX}{unit}"));
        device.nodes.push(node.into_path());
    }
}

/// Finds the number of an Omni-Path card's own device file. That file has no link to its card.
/// After udev has renamed the RDMA device, only `node_desc`, which ends in the kernel's name, ties
/// the two together.
fn find_omni_path_unit(scan: &Scan<'_>, entry: &Entry<'_>) -> Option<u32> {
    let description = entry.join("node_desc").text().unwrap_or_default();
    if let Some(unit) = omni_path_unit(entry.name()) {
        return Some(unit);
    }
    if let Some(unit) = description.split(' ').find_map(omni_path_unit) {
        return Some(unit);
    }

    // If the node has only one such file, it must be this card's.
    let units = scan.root.sys("class/hfi1_user").numbered(OMNI_PATH_PREFIX);
    match units[..] {
        [(unit, _)] => Some(unit),
        _ => None,
    }
}

/// The N of `hfi1_N`.
fn omni_path_unit(name: &str) -> Option<u32> {
    text::number_after(OMNI_PATH_PREFIX, name)
}
