//! AWS Inferentia and Trainium: `/sys/class/neuron_device/neuronN`.
//!
//! The class devices are virtual. Only an ioctl says which PCI function each one is.

mod chips;
mod health;
pub(crate) mod ioctl;
mod log;
mod readings;
mod variables;

use itertools::Itertools;

use self::chips::Chip;
use self::variables::{LOGICAL_CORES, can_pair_cores};
use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::reset::{ResetMethod, ResetScope};
use crate::family::rules::{Rules, SampleSource, Sampling, Scan};
use crate::kernel::pci::{self, Function};
use crate::model::announcement::Announcement;
use crate::model::device::{Device, Link, LinkKind, Numbering, Peer};
use crate::model::family::{DeviceRole, Family, FamilySpec, Grouping, Kind, Tenancy, Vendor};
use crate::model::health::Health;
use crate::model::problem::Problem;
use crate::model::sample::Sample;
use crate::root::{Entry, Root};
use crate::text;

const VENDOR: u16 = 0x1d0f;
const DRIVER: &str = "neuron-driver";
const MODULE: &str = "neuron";

const SPEC: FamilySpec = FamilySpec {
    unit_word: Some("neuroncore"),
    udev_subsystems: &["neuron_device"],
    dra_driver: Some("neuron.aws.com"),
    ..FamilySpec::new(
        Family::Neuron,
        Kind::Neuron,
        Some(Vendor::Aws),
        DeviceRole::Npu,
    )
};

pub(super) struct Neuron;

impl Rules for Neuron {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let functions = scan
            .pci
            .find(VENDOR, &[DRIVER], |function| Chip::of(function).is_some());

        let mut devices = discover_driven(scan, &functions);
        set_units(scan.root, &mut devices);
        add_undriven(scan, &functions, &mut devices);
        devices
    }

    fn check(&self, directory: &Entry<'_>, _device: &mut Device) -> Option<Health> {
        Some(health::check(directory))
    }

    fn sample(
        &self,
        sampling: &Sampling<'_>,
        directory: &Entry<'_>,
        devices: &[&Device],
    ) -> Vec<Sample> {
        devices
            .iter()
            .map(|device| readings::sample(sampling, directory, device))
            .collect()
    }

    fn sample_source(&self) -> SampleSource {
        SampleSource::OpenFiles
    }

    fn lets_users_log(&self, root: &Root) -> bool {
        root.sys("class/neuron_device").exists()
    }

    fn read_users_log(&self, text: &str) -> Option<Announcement> {
        log::read(text)
    }

    fn vendor_report(&self, _device: &Device) -> Option<&'static [&'static str]> {
        Some(&["neuron-ls", "--wide"])
    }

    fn reset_methods(&self, device: &Device, _scope: &ResetScope) -> Vec<ResetMethod> {
        let Some(folder) = &device.sysfs else {
            return Vec::new();
        };
        let files = health::RESET_FILES.map(|name| format!("{folder}/{name}"));
        let methods = files.map(|file| ResetMethod::Write {
            ready: Some((file.clone(), health::RESET_SUCCEEDED)),
            file,
        });
        methods.to_vec()
    }

    fn resource_name(&self, _device: &Device) -> String {
        "aws.amazon.com/neuron".to_owned()
    }

    fn unit_resource_name(&self) -> Option<&'static str> {
        Some("aws.amazon.com/neuroncore")
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Single("a NeuronCore belongs to one process")
    }

    fn grouping(&self, device: &Device) -> Grouping {
        match device
            .architecture
            .as_deref()
            .and_then(Chip::by_architecture)
        {
            Some(chip) => chip.grouping,
            None => Grouping::Consecutive,
        }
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

fn is_bound(function: &Function<'_>) -> bool {
    function.driver().as_deref() == Some(DRIVER)
}

/// What the PCI bus says about every class device, for use where a device's own answer is missing.
struct Fallback<'a> {
    /// The node's only bound function, if the node also has only one class device.
    function: Option<&'a Function<'a>>,
    /// The chip of the first bound function.
    chip: Option<&'static Chip>,
}

fn discover_driven(scan: &Scan<'_>, functions: &[Function<'_>]) -> Vec<Device> {
    let bound = functions
        .iter()
        .filter(|function| is_bound(function))
        .collect_vec();
    let entries = scan.root.sys("class/neuron_device").numbered("neuron");
    let fallback = Fallback {
        function: match bound[..] {
            [function] if entries.len() == 1 => Some(function),
            _ => None,
        },
        chip: bound.first().and_then(|function| Chip::of(function)),
    };

    entries
        .iter()
        .map(|(number, entry)| describe_driven(scan, *number, entry, &fallback))
        .collect()
}

fn describe_driven(
    scan: &Scan<'_>,
    number: u32,
    entry: &Entry<'_>,
    fallback: &Fallback<'_>,
) -> Device {
    let serial = entry
        .join("info/serial_number")
        .text()
        .filter(|serial| is_valid_serial(serial));
    let mut device = match &serial {
        Some(serial) => Device::new(&SPEC, serial),
        None => Device::new(&SPEC, number),
    };

    let node = scan.root.dev(entry.name());
    let driver_version = scan.pci.version(MODULE);
    let index = ioctl_index(number, driver_version.as_deref());
    locate(scan, &node, index, fallback, &mut device);

    describe_chip(entry, fallback, &mut device);
    // trn3 is switched, though its first drivers still print trn2's torus.
    if device.architecture.as_deref() != Some("trn3") {
        device.links = read_links(entry);
    }

    device.name = entry.name().to_owned();
    device.serial = serial;
    device.driver = Some(DRIVER.to_owned());
    device.driver_version = driver_version;
    device.sysfs = Some(entry.path().to_owned());
    device.numbers.insert(Numbering::Index, number);
    device.nodes.push(node.into_path());
    device
}

fn is_valid_serial(serial: &str) -> bool {
    serial.len() == 16 && serial.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The index by which the ioctl knows device `number`. Since driver 2.15.9, it counts from the node
/// that was opened.
fn ioctl_index(number: u32, driver_version: Option<&str>) -> u32 {
    match driver_version {
        Some(version) if text::natural(version, "2.15.9").is_lt() => number,
        _ => 0,
    }
}

/// Finds the PCI function behind a device file, and fills in what that function says.
fn locate(
    scan: &Scan<'_>,
    node: &Entry<'_>,
    ioctl_index: u32,
    fallback: &Fallback<'_>,
    device: &mut Device,
) {
    let answer = scan.recording.ask(ioctl::SECTION, node.name(), node, || {
        ioctl::read_facts(scan.root, node, ioctl_index)
    });

    match (answer, fallback.function) {
        (Ok(facts), _) => scan.pci.locate(device, &scan.pci.function(facts.pci)),
        (Err(_), Some(function)) => scan.pci.locate(device, function),
        (Err(error), None) => device.notes.push(Problem::note(
            format!("PCI address and NUMA node are unknown: {error}"),
            "run as a user who may write to /dev/neuron*, or ask an agent that does",
        )),
    }
}

/// Fills in the chip's facts. The driver's own files take precedence over the table of chips.
fn describe_chip(entry: &Entry<'_>, fallback: &Fallback<'_>, device: &mut Device) {
    let architecture = entry.join("info/architecture/instance_type").text();
    let stated_chip = architecture.as_deref().and_then(Chip::by_architecture);
    if let Some(chip) = stated_chip.or(fallback.chip) {
        chip.describe(device);
    }

    if let Some(model) = entry.join("info/architecture/device_name").text() {
        device.model = Some(model);
    }
    if let Some(cores @ 1..=64) = entry.join("core_count").parse::<u32>() {
        device.cores = Some(cores);
    }
}

fn read_links(entry: &Entry<'_>) -> Vec<Link> {
    let files = ["connected_devices", "info/connected_devices"];
    let Some(list) = files.iter().find_map(|file| entry.join(file).text()) else {
        return Vec::new();
    };

    list.split(',')
        .filter_map(|peer| peer.trim().parse::<u32>().ok())
        .unique()
        .map(|peer| Link {
            kind: LinkKind::NeuronLink,
            to: Peer::Name(format!("neuron{peer}")),
            count: 1,
        })
        .collect()
}

/// Sets how many logical cores each device has. The node's setting is read only if a device can
/// pair its cores.
fn set_units(root: &Root, devices: &mut [Device]) {
    let cores_per_unit = if devices.iter().any(can_pair_cores) {
        read_cores_per_unit(root)
    } else {
        1
    };

    for device in devices {
        if can_pair_cores(device) {
            device.units = device.cores.map(|cores| cores.div_ceil(cores_per_unit));
        } else {
            device.units = device.cores;
        }
    }
}

fn read_cores_per_unit(root: &Root) -> u32 {
    let setting = root
        .at("/opt/aws/neuron/logical_nc_config")
        .text()
        .unwrap_or_default();
    match text::field(&setting, '=', LOGICAL_CORES) {
        Some("1") => 1,
        _ => 2,
    }
}

/// Adds the functions for which the driver has made no class device.
fn add_undriven(scan: &Scan<'_>, functions: &[Function<'_>], devices: &mut Vec<Device>) {
    let has_unknown_address = devices.iter().any(|device| device.pci.is_none());

    for function in functions {
        if devices
            .iter()
            .any(|device| device.pci == Some(function.address))
        {
            continue;
        }
        // A bound function may belong to a device whose address is unknown.
        if has_unknown_address && is_bound(function) {
            continue;
        }

        let mut device = scan.pci.device(&SPEC, function);
        device.name = function.address.to_string();
        if let Some(chip) = Chip::of(function) {
            chip.describe(&mut device);
        }
        device.set_health(pci::health_without_driver(&device, &[MODULE]));
        devices.push(device);
    }
}
