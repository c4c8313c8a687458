//! AWS Inferentia and Trainium: `/sys/class/neuron_device/neuronN`.
//!
//! The class devices are virtual. Only an ioctl tells which PCI function each one is.

mod health;
pub(crate) mod ioctl;
mod readings;
mod variables;

use std::ops::RangeInclusive;

use itertools::Itertools;

use self::ioctl::NeuronFacts;
use self::variables::{LOGICAL_CORES, pairs_cores};
use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::rules::{Rules, SampleSource, Sampling, Scan};
use crate::kernel::pci;
use crate::model::device::{Device, Link, LinkKind, Numbering, Peer};
use crate::model::family::{DeviceRole, Family, FamilySpec, Grouping, Kind, Tenancy, Vendor};
use crate::model::health::Health;
use crate::model::problem::Problem;
use crate::model::sample::Sample;
use crate::root::{Entry, Root};
use crate::text;

const VENDOR: u16 = 0x1d0f;
const DRIVER: &str = "neuron-driver";

/// What the driver compiles in and sysfs does not show, or shows only to root.
struct Chip {
    ids: RangeInclusive<u16>,
    architecture: &'static str,
    model: &'static str,
    cores: u32,
    gib: u64,
    grouping: Grouping,
}

const TORUS: Grouping = Grouping::Aligned(&[1, 4, 8, 16]);
static CHIPS: [Chip; 5] = [
    Chip {
        ids: 0x7064..=0x7067,
        architecture: "inf1",
        model: "Inferentia",
        cores: 4,
        gib: 8,
        grouping: Grouping::Consecutive,
    },
    Chip { ids: 0x7164..=0x7164, architecture: "trn1", model: "Trainium1", cores: 2, gib: 32, grouping: TORUS },
    Chip {
        ids: 0x7264..=0x7264,
        architecture: "inf2",
        model: "Inferentia2",
        cores: 2,
        gib: 32,
        grouping: Grouping::Consecutive,
    },
    Chip { ids: 0x7364..=0x7364, architecture: "trn2", model: "Trainium2", cores: 8, gib: 96, grouping: TORUS },
    Chip {
        ids: 0x7564..=0x7565,
        architecture: "trn3",
        model: "Trainium3",
        cores: 8,
        gib: 144,
        grouping: Grouping::Consecutive,
    },
];

fn chip_of(function: &pci::Function<'_>) -> Option<&'static Chip> {
    let id = function.id()?.device;
    CHIPS.iter().find(|chip| chip.ids.contains(&id))
}

fn chip_called(architecture: &str) -> Option<&'static Chip> {
    CHIPS.iter().find(|chip| chip.architecture.eq_ignore_ascii_case(architecture))
}

const SPEC: FamilySpec = FamilySpec {
    unit_word: Some("neuroncore"),
    udev_subsystems: &["neuron_device"],
    dra_driver: Some("neuron.aws.com"),
    ..FamilySpec::new(Family::Neuron, Kind::Neuron, Some(Vendor::Aws), DeviceRole::Npu)
};

pub(super) struct Neuron;

impl Rules for Neuron {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let functions = scan.pci.find(VENDOR, &[DRIVER], |function| chip_of(function).is_some());
        let bound = functions.iter().filter(|function| function.driver().as_deref() == Some(DRIVER)).collect_vec();
        let entries = scan.root.sys("class/neuron_device").numbered("neuron");
        let only_function = if let ([function], [_]) = (&bound[..], &entries[..]) { Some(*function) } else { None };
        let node_chip = bound.first().and_then(|function| chip_of(function));
        let mut devices =
            entries.iter().map(|(n, entry)| driven(scan, *n, entry, only_function, node_chip)).collect_vec();
        let pairing = if devices.iter().any(pairs_cores) { cores_per_unit(scan.root) } else { 1 };
        for device in &mut devices {
            device.units = device.cores.map(|cores| if pairs_cores(device) { cores.div_ceil(pairing) } else { cores });
        }

        // While any address is unknown, a bound function may be that device's.
        let all_placed = devices.iter().all(|device| device.pci.is_some());
        for function in &functions {
            let is_bound = bound.iter().any(|other| other.address == function.address);
            if devices.iter().all(|device| device.pci != Some(function.address)) && (all_placed || !is_bound) {
                let mut device = scan.pci.device(&SPEC, function);
                device.name = function.address.to_string();
                describe_chip(&mut device, chip_of(function));
                device.set_health(pci::unclaimed(&device, &["neuron"]));
                devices.push(device);
            }
        }
        devices
    }

    fn check(&self, directory: &Entry<'_>, _device: &mut Device) -> Option<Health> {
        Some(health::check(directory))
    }

    fn anonymise(&self, file_name: &str, text: &str, alias: &mut dyn FnMut(&str) -> usize) -> Option<String> {
        (file_name == "serial_number" && !text.trim().is_empty()).then(|| format!("{:016x}\n", alias(text)))
    }

    fn sample(&self, sampling: &Sampling<'_>, directory: &Entry<'_>, devices: &[&Device]) -> Vec<Sample> {
        readings::take(sampling, directory, devices)
    }

    fn sample_source(&self) -> SampleSource {
        SampleSource::OpenFiles
    }

    fn class(&self, _device: &Device) -> String {
        "aws.amazon.com/neuron".to_owned()
    }

    fn unit_class(&self) -> Option<&'static str> {
        Some("aws.amazon.com/neuroncore")
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Single("a NeuronCore belongs to one process")
    }

    fn grouping(&self, device: &Device) -> Grouping {
        device.architecture.as_deref().and_then(chip_called).map_or(Grouping::Consecutive, |chip| chip.grouping)
    }

    fn position(&self, device: &Device) -> Option<u32> {
        device.number(Numbering::Index)
    }

    fn runtime_key(&self, device: &Device) -> Option<u64> {
        self.position(device).map(u64::from)
    }

    fn preferences(&self, inherited: &Inherited<'_>) -> Vec<(&'static str, String)> {
        variables::preferences(inherited)
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        variables::expose(view, environment);
    }

    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        variables::inherit(inherited)
    }
}

fn driven(
    scan: &Scan<'_>,
    number: u32,
    entry: &Entry<'_>,
    only_function: Option<&pci::Function<'_>>,
    node_chip: Option<&'static Chip>,
) -> Device {
    let is_serial = |serial: &String| serial.len() == 16 && serial.bytes().all(|b| b.is_ascii_hexdigit());
    let serial = entry.join("info/serial_number").text().filter(is_serial);
    let mut device = Device::new(&SPEC, serial.clone().unwrap_or_else(|| number.to_string()));
    let node = scan.root.dev(entry.name());
    let version = scan.pci.version("neuron");
    let index = if ioctl_index_is_absolute(version.as_deref()) { number } else { 0 };
    let ask = || ioctl::neuron_address(scan.root, &node, index).map(|pci| NeuronFacts { pci });
    let address = scan.recording.ask(ioctl::SECTION, node.name(), &node, ask);
    match (address, only_function) {
        (Ok(facts), _) => scan.pci.locate(&mut device, &scan.pci.function(facts.pci)),
        (Err(_), Some(function)) => scan.pci.locate(&mut device, function),
        (Err(why), None) => device.notes.push(Problem::note(
            format!("PCI address and NUMA node are unknown: {why}"),
            "run as a user who may write to /dev/neuron*, or ask an agent that does",
        )),
    }
    describe_chip(
        &mut device,
        entry.join("info/architecture/instance_type").text().and_then(|name| chip_called(&name)).or(node_chip),
    );
    device.model = entry.join("info/architecture/device_name").text().or(device.model);
    device.cores = entry.join("core_count").parse().filter(|cores| (1..=64).contains(cores)).or(device.cores);
    // trn3 is switched, though its first drivers still print trn2's torus.
    if device.architecture.as_deref() != Some("trn3") {
        let peers = entry.join("connected_devices").text().or_else(|| entry.join("info/connected_devices").text());
        let link = |peer: u32| Link { kind: LinkKind::NeuronLink, to: Peer::Name(format!("neuron{peer}")), count: 1 };
        device.links = peers
            .unwrap_or_default()
            .split(',')
            .filter_map(|peer| peer.trim().parse().ok())
            .unique()
            .map(link)
            .collect();
    }
    entry.name().clone_into(&mut device.name);
    device.serial = serial;
    device.driver = Some(DRIVER.to_owned());
    device.driver_version = version;
    device.sysfs = Some(entry.path().to_owned());
    device.numbers.insert(Numbering::Index, number);
    device.nodes.push(node.into_path());
    device
}

fn describe_chip(device: &mut Device, chip: Option<&Chip>) {
    device.architecture = chip.map(|chip| chip.architecture.to_owned());
    device.model = chip.map(|chip| chip.model.to_owned());
    device.cores = chip.map(|chip| chip.cores);
    device.memory_bytes = chip.map(|chip| chip.gib << 30);
}

/// Since 2.15.9 the ioctl counts from the opened node.
fn ioctl_index_is_absolute(version: Option<&str>) -> bool {
    version.is_some_and(|version| text::natural(version, "2.15.9").is_lt())
}

fn cores_per_unit(root: &Root) -> u32 {
    let setting = root.at("/opt/aws/neuron/logical_nc_config").text().unwrap_or_default();
    if text::field(&setting, '=', LOGICAL_CORES) == Some("1") { 1 } else { 2 }
}
