//! Tenstorrent cards: `/sys/class/tenstorrent` (tt-kmd's `docs/sysfs-attributes.md`).
//!
//! Nothing here opens a device file, since that powers the chip up and waits for an exclusive holder.

use itertools::Itertools;

use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::rules::{Rules, Sampling, Scan, process_holder, unreadable};
use crate::kernel::hwmon::Hwmon;
use crate::kernel::pci;
use crate::model::device::{Device, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Tenancy, Vendor};
use crate::model::health::{Counts, Health};
use crate::model::mount::Mount;
use crate::model::sample::{ProcessUse, Sample};
use crate::root::pulse::Beat;
use crate::root::{Entry, Root};

const VENDOR: u16 = 0x1e52;
const DRIVER: &str = "tenstorrent";
/// The kernel writes the slash of `/dev/tenstorrent/N` so in a directory's name.
const STEM: &str = "tenstorrent!";
const VISIBLE: &str = "TT_VISIBLE_DEVICES";
/// The runtime needs these pages where there is no IOMMU.
const HUGE_PAGES: &str = "/dev/hugepages-1G";
const THERMAL_TRIPS: &str = "thermal_trips";

const SPEC: FamilySpec = FamilySpec {
    node_folders: &["/dev/tenstorrent"],
    udev_subsystems: &["tenstorrent"],
    ..FamilySpec::new(Family::Tenstorrent, Kind::Tenstorrent, Some(Vendor::Tenstorrent), DeviceRole::Npu)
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
        let entries = scan.root.sys("class/tenstorrent").numbered(STEM);
        let entries = entries
            .into_iter()
            .filter_map(|(number, entry)| Some((scan.pci.above(&entry)?.address, (number, entry))))
            .into_group_map();
        let describe = |function: &pci::Function<'_>| {
            let mut device = scan.pci.device(&SPEC, function);
            device.architecture = device.pci_id.and_then(|id| architecture(id.device)).map(str::to_owned);
            match entries.get(&function.address).and_then(|entries| entries.first()) {
                Some((number, entry)) => attach(scan.root, &mut device, *number, entry),
                None => {
                    device.name = function.address.to_string();
                    device.set_health(pci::unclaimed(&device, &[DRIVER]));
                }
            }
            device
        };
        functions.iter().map(describe).collect()
    }

    fn check(&self, directory: &Entry<'_>, _device: &mut Device) -> Option<Health> {
        if let Some(trips) = thermal_trips(directory).filter(|&trips| trips > 0) {
            let reason = format!("heat has shut the chip down {trips} times since it was powered on");
            return Some(Health::counted(
                reason,
                "it is powered off and on",
                Counts::from([(THERMAL_TRIPS.to_owned(), trips)]),
            ));
        }
        let heartbeat = directory.join("tt_heartbeat");
        if !heartbeat.exists() {
            return Some(Health::healthy());
        }
        let text = heartbeat.read();
        let dead = |reason: &str| Health::unhealthy(reason, "its heartbeat moves again, as after a reset");
        Some(match text.as_deref().ok().and_then(|text| text.parse::<u32>().ok()) {
            None => unreadable("its heartbeat", &text),
            // What PCIe gives for a read that nothing answers.
            Some(u32::MAX) => dead("the chip does not answer"),
            Some(count) => match heartbeat.beat(count.into()) {
                Beat::Moving | Beat::Recorded => Health::healthy(),
                Beat::Stopped => dead("its firmware's heartbeat has stopped"),
                Beat::Undecided => Health::unchecked(),
            },
        })
    }

    fn read_vitals(&self, directory: &Entry<'_>, device: &mut Device) {
        device.vitals.firmware_version = directory.join("tt_fw_bundle_ver").text();
    }

    fn find_users(&self, root: &Root, devices: &mut [Device]) {
        for device in devices.iter_mut().filter(|device| device.family == SPEC.family) {
            device.processes = users(root, device).into_iter().flatten().map(|pid| process_holder(root, pid)).collect();
        }
    }

    fn sample(&self, sampling: &Sampling<'_>, directory: &Entry<'_>, devices: &[&Device]) -> Vec<Sample> {
        let sample = |device: &&Device| {
            let hwmon = device.pci.map(|pci| Hwmon::of(&sampling.root.sys(format_args!("bus/pci/devices/{pci}"))));
            let process = |pid: u32| ProcessUse { pid, memory_bytes: None };
            Sample {
                power_watts: hwmon.as_ref().and_then(Hwmon::watts),
                temperature_celsius: hwmon.and_then(|hwmon| hwmon.celsius(&[])),
                clock_mhz: directory.join("tt_aiclk").parse().filter(|&mhz| mhz != u32::MAX),
                errors: thermal_trips(directory).map(|trips| (THERMAL_TRIPS.to_owned(), trips)).into_iter().collect(),
                processes: users(sampling.root, device).map(|pids| pids.into_iter().map(process).collect()),
                ..Sample::default()
            }
        };
        devices.iter().map(sample).collect()
    }

    fn anonymise(&self, file_name: &str, text: &str, alias: &mut dyn FnMut(&str) -> usize) -> Option<String> {
        (file_name == "tt_serial").then(|| format!("{:016X}\n", alias(text.trim())))
    }

    fn class(&self, _device: &Device) -> String {
        "tenstorrent.com/device".to_owned()
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Single("the runtime takes a whole chip for one process")
    }

    fn runtime_key(&self, device: &Device) -> Option<u64> {
        device.number(Numbering::Index).map(u64::from)
    }

    /// A reset can change a card's number, but not its address.
    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        let entry = |device: &Device| match view.preferences.indices {
            true => view.index(device).map(|index| index.to_string()),
            false => device.pci.map(|pci| pci.to_string()),
        };
        environment.set(VISIBLE, view.devices().filter_map(entry).join(","));
    }

    /// An entry is a place among the device files, or any part of an address.
    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        let list = inherited.variable(VISIBLE)?.to_ascii_lowercase();
        let is_listed = |&(index, device): &(usize, &&Device)| {
            list.split(',').map(str::trim).any(|entry| match entry.contains([':', '.']) {
                true => device.pci.is_some_and(|pci| pci.to_string().contains(entry)),
                false => entry.parse() == Ok(index),
            })
        };
        Some(
            inherited
                .accessible
                .iter()
                .enumerate()
                .filter(is_listed)
                .map(|(_, device)| Visibility::whole(device))
                .collect(),
        )
    }
}

fn architecture(id: u16) -> Option<&'static str> {
    Some(match id {
        0x401e => "wormhole",
        0xb140 => "blackhole",
        0xfaca => "grayskull",
        _ => return None,
    })
}

fn attach(root: &Root, device: &mut Device, number: u32, entry: &Entry<'_>) {
    device.name = format!("{DRIVER}{number}");
    device.numbers.insert(Numbering::Index, number);
    device.nodes.push(format!("/dev/tenstorrent/{number}"));
    device.sysfs = Some(entry.path().to_owned());
    device.serial = entry.join("tt_serial").text();
    device.model = entry.join("tt_card_type").text().filter(|card| card != "unknown").or(device.architecture.clone());
    device
        .policy
        .extras
        .mounts
        .extend(root.exists(HUGE_PAGES).then(|| Mount { writable: true, ..Mount::in_place(HUGE_PAGES) }));
}

fn thermal_trips(directory: &Entry<'_>) -> Option<u64> {
    directory.join("tt_therm_trip_count").parse::<u32>().filter(|&trips| trips != u32::MAX).map(u64::from)
}

/// The driver writes a line for each descriptor, and 0 for a process of another PID namespace.
fn users(root: &Root, device: &Device) -> Option<Vec<u32>> {
    let list =
        root.proc(format_args!("driver/tenstorrent/{}/pids", device.number(Numbering::Index)?)).contents().ok()?;
    Some(list.lines().filter_map(|pid| pid.trim().parse().ok()).filter(|&pid| pid != 0).unique().collect())
}
