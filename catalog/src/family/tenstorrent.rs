//! Tenstorrent cards: `/sys/class/tenstorrent` (tt-kmd's `docs/sysfs-attributes.md`).
//!
//! Nothing here opens a device file, since that powers the chip up and waits for an exclusive
//! holder.

use std::collections::HashMap;

use itertools::Itertools;

use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::reset::{ResetMethod, ResetScope};
use crate::family::rules::{Rules, Sampling, Scan, process_holder, unreadable};
use crate::kernel::hwmon::Hwmon;
use crate::kernel::pci;
use crate::model::device::{Device, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Tenancy, Vendor};
use crate::model::fault::{Counts, Fault, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::health::Health;
use crate::model::mount::Mount;
use crate::model::pci::PciAddress;
use crate::model::sample::{ProcessUse, Sample};
use crate::root::pulse::Heartbeat;
use crate::root::{Entry, Root};

const VENDOR: u16 = 0x1e52;
const DRIVER: &str = "tenstorrent";
/// In a class device's name, the kernel writes the slash of `/dev/tenstorrent/N` as `!`.
const CLASS_DEVICE_PREFIX: &str = "tenstorrent!";
const VISIBLE: &str = "TT_VISIBLE_DEVICES";
/// The runtime needs these pages where there is no IOMMU.
const HUGE_PAGES: &str = "/dev/hugepages-1G";
const THERMAL_TRIPS: &str = "thermal_trips";
/// The value that PCIe gives for a read that nothing answers.
const NO_ANSWER: u32 = u32::MAX;

const SPEC: FamilySpec = FamilySpec {
    node_folders: &["/dev/tenstorrent"],
    udev_subsystems: &["tenstorrent"],
    ..FamilySpec::new(
        Family::Tenstorrent,
        Kind::Tenstorrent,
        Some(Vendor::Tenstorrent),
        DeviceRole::Npu,
    )
};

pub(super) struct Tenstorrent;

impl Rules for Tenstorrent {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let functions = scan.pci.find(VENDOR, &[DRIVER], |_| true);
        if functions.is_empty() {
            return Vec::new();
        }

        let class_devices = class_devices(scan);
        let mut devices = Vec::new();
        for function in &functions {
            let mut device = scan.pci.device(&SPEC, function);
            device.architecture = device
                .pci_id
                .and_then(|id| architecture(id.device))
                .map(str::to_owned);
            if let Some(class_device) = class_devices.get(&function.address) {
                class_device.describe(scan.root, &mut device);
            } else {
                device.name = function.address.to_string();
                device.set_health(pci::health_without_driver(&device, &[DRIVER]));
            }
            devices.push(device);
        }
        devices
    }

    fn check(&self, directory: &Entry<'_>, _device: &mut Device) -> Option<Health> {
        if let Some(trips) = thermal_trips(directory)
            && trips > 0
        {
            let reason =
                format!("heat has shut the chip down {trips} times since it was powered on");
            let counts = Counts::from([(THERMAL_TRIPS.to_owned(), trips)]);
            let clears = "it is powered off and on";
            let fault = Fault::new(FaultCode::Overheated, Remedy::Inspect, reason, clears);
            return Some(Health::faulty(fault.counted(counts)));
        }
        Some(check_heartbeat(&directory.join("tt_heartbeat")))
    }

    fn read_vitals(&self, directory: &Entry<'_>, device: &mut Device) {
        device.vitals.firmware_version = directory.join("tt_fw_bundle_ver").text();
    }

    fn find_users(&self, root: &Root, devices: &mut [Device]) {
        for device in devices {
            if device.family != SPEC.family {
                continue;
            }
            let pids = user_pids(root, device).unwrap_or_default();
            device.processes = pids
                .into_iter()
                .map(|pid| process_holder(root, pid))
                .collect();
        }
    }

    fn sample(
        &self,
        sampling: &Sampling<'_>,
        directory: &Entry<'_>,
        devices: &[&Device],
    ) -> Vec<Sample> {
        devices
            .iter()
            .map(|device| sample(sampling.root, directory, device))
            .collect()
    }

    fn anonymise(
        &self,
        file_name: &str,
        text: &str,
        alias: &mut dyn FnMut(&str) -> usize,
    ) -> Option<String> {
        if file_name != "tt_serial" {
            return None;
        }
        Some(format!("{:016X}\n", alias(text.trim())))
    }

    /// A plain number means another chip to each release of the program, so this gives the address.
    fn reset_methods(&self, _device: &Device, scope: &ResetScope) -> Vec<ResetMethod> {
        vec![ResetMethod::Program {
            name: "tt-smi",
            arguments: vec!["-r".to_owned(), scope.card.to_string()],
        }]
    }

    fn resource_name(&self, _device: &Device) -> String {
        "tenstorrent.com/device".to_owned()
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Single("the runtime takes a whole chip for one process")
    }

    fn runtime_key(&self, device: &Device) -> Option<u64> {
        device.number(Numbering::Index).map(u64::from)
    }

    /// Cards are listed by address unless the caller asks for indices, because a reset can change a
    /// card's number.
    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        let list = if view.preferences.indices {
            view.devices()
                .filter_map(|device| view.index(device))
                .join(",")
        } else {
            view.devices().filter_map(|device| device.pci).join(",")
        };
        environment.set(VISIBLE, list);
    }

    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        let list = inherited.variable(VISIBLE)?.to_ascii_lowercase();

        let mut visible = Vec::new();
        for (index, device) in inherited.accessible.iter().enumerate() {
            if list
                .split(',')
                .any(|entry| selects(entry.trim(), index, device))
            {
                visible.push(Visibility::whole(device));
            }
        }
        Some(visible)
    }
}

/// Whether an entry of `TT_VISIBLE_DEVICES` selects the device. An entry is an index among the
/// device files, or any part of an address.
fn selects(entry: &str, index: usize, device: &Device) -> bool {
    if entry.contains([':', '.']) {
        device
            .pci
            .is_some_and(|pci| pci.to_string().contains(entry))
    } else {
        entry.parse() == Ok(index)
    }
}

fn architecture(product: u16) -> Option<&'static str> {
    Some(match product {
        0x401e => "wormhole",
        0xb140 => "blackhole",
        0xfaca => "grayskull",
        _ => return None,
    })
}

/// An entry of `/sys/class/tenstorrent`.
struct ClassDevice<'r> {
    number: u32,
    directory: Entry<'r>,
}

impl ClassDevice<'_> {
    fn describe(&self, root: &Root, device: &mut Device) {
        let Self { number, directory } = self;
        device.name = format!("{DRIVER}{number}");
        device.numbers.insert(Numbering::Index, *number);
        device.nodes.push(format!("/dev/tenstorrent/{number}"));
        device.sysfs = Some(directory.path().to_owned());
        device.serial = directory.join("tt_serial").text();
        device.model = match directory.join("tt_card_type").text() {
            Some(card_type) if card_type != "unknown" => Some(card_type),
            _ => device.architecture.clone(),
        };

        if root.exists(HUGE_PAGES) {
            device.policy.extras.mounts.push(Mount {
                writable: true,
                ..Mount::in_place(HUGE_PAGES)
            });
        }
    }
}

/// The first class device of each PCI function.
fn class_devices<'r>(scan: &Scan<'r>) -> HashMap<PciAddress, ClassDevice<'r>> {
    let class = scan.root.sys("class/tenstorrent");

    let mut by_address = HashMap::new();
    for (number, directory) in class.numbered(CLASS_DEVICE_PREFIX) {
        if let Some(function) = scan.pci.above(&directory) {
            by_address
                .entry(function.address)
                .or_insert(ClassDevice { number, directory });
        }
    }
    by_address
}

fn check_heartbeat(heartbeat: &Entry<'_>) -> Health {
    const CLEARS: &str = "its heartbeat moves again, as after a reset";

    if !heartbeat.exists() {
        return Health::healthy();
    }

    let text = heartbeat.read();
    let Ok(Ok(count)) = text.as_deref().map(str::parse::<u32>) else {
        return unreadable("its heartbeat", &text);
    };
    if count == NO_ANSWER {
        let reason = "the chip does not answer";
        return Health::faulty(Fault::new(FaultCode::Lost, Remedy::Reset, reason, CLEARS));
    }

    match heartbeat.beat(count.into()) {
        Heartbeat::Moving | Heartbeat::Recorded => Health::healthy(),
        Heartbeat::Stopped => Health::faulty(Fault::new(
            FaultCode::Firmware,
            Remedy::Reset,
            "its firmware's heartbeat has stopped",
            CLEARS,
        )),
        Heartbeat::Undecided => Health::unchecked(),
    }
}

fn sample(root: &Root, directory: &Entry<'_>, device: &Device) -> Sample {
    let mut sample = Sample::default();
    if let Some(pci) = device.pci {
        let hwmon = Hwmon::of(&root.sys(format_args!("bus/pci/devices/{pci}")));
        sample.power_watts = hwmon.watts();
        sample.temperature_celsius = hwmon.celsius(&[]);
    }

    sample.clock_mhz = read_telemetry(directory, "tt_aiclk");
    if let Some(trips) = thermal_trips(directory) {
        sample.errors.insert(THERMAL_TRIPS.to_owned(), trips);
    }

    if let Some(pids) = user_pids(root, device) {
        let processes = pids.into_iter().map(|pid| ProcessUse {
            pid,
            memory_bytes: None,
        });
        sample.processes = Some(processes.collect());
    }
    sample
}

fn thermal_trips(directory: &Entry<'_>) -> Option<u64> {
    read_telemetry(directory, "tt_therm_trip_count").map(u64::from)
}

/// Reads a value that the driver fetches from the chip. There is none if the chip does not answer.
fn read_telemetry(directory: &Entry<'_>, file: &str) -> Option<u32> {
    directory
        .join(file)
        .parse()
        .filter(|&value| value != NO_ANSWER)
}

/// The processes that have the device open. The driver writes a line for each descriptor, and 0 for
/// a process of another PID namespace.
fn user_pids(root: &Root, device: &Device) -> Option<Vec<u32>> {
    let number = device.number(Numbering::Index)?;
    let file = root.proc(format_args!("driver/tenstorrent/{number}/pids"));
    let list = file.contents().ok()?;

    let pids = list.lines().filter_map(|line| line.trim().parse().ok());
    Some(pids.filter(|&pid| pid != 0).unique().collect())
}
