//! The devices under `/sys/class/accel` that no other family has
//! (`Documentation/accel/introduction.rst`).

use itertools::Itertools;

use crate::family::environment::{Environment, Site, View};
use crate::family::rules::{Rules, SampleSource, Sampling, Scan};
use crate::kernel::hwmon::Hwmon;
use crate::kernel::pci::{self, Function};
use crate::model::device::{Device, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Tenancy};
use crate::model::form::DeviceForm;
use crate::model::sample::{Effort, Sample};
use crate::root::Entry;

/// A driver whose devices are known by name, and so are listed even before it is loaded.
struct Driver {
    name: &'static str,
    vendor: u16,
    /// The name for each PCI device id.
    models: &'static [(u16, &'static str)],
    resource: &'static str,
    /// Whether its devices are part of a CPU.
    is_integrated: bool,
}

const DRIVERS: [Driver; 3] = [
    Driver {
        name: "qaic",
        vendor: 0x17cb,
        models: &[
            (0xa080, "Cloud AI 80"),
            (0xa100, "Cloud AI 100"),
            (0xa110, "Cloud AI 200"),
        ],
        resource: "qualcomm.com/qaic",
        is_integrated: false,
    },
    Driver {
        name: "intel_vpu",
        vendor: 0x8086,
        models: &[
            (0x7d1d, "Meteor Lake NPU"),
            (0xad1d, "Arrow Lake NPU"),
            (0x643e, "Lunar Lake NPU"),
            (0xb03e, "Panther Lake NPU"),
            (0xfd3e, "Wildcat Lake NPU"),
            (0xd71d, "Nova Lake NPU"),
        ],
        resource: "npu.intel.com/accel",
        is_integrated: true,
    },
    Driver {
        name: "amdxdna",
        vendor: 0x1022,
        models: &[(0x1502, "XDNA NPU"), (0x17f0, "XDNA2 NPU")],
        resource: "amd.com/npu",
        is_integrated: true,
    },
];

/// The PCI classes that the known drivers' devices have. A server has hundreds of other functions
/// of the same vendors.
const PCI_CLASSES: [u32; 3] = [0x0b40, 0x1180, 0x1200];

const SPEC: FamilySpec = FamilySpec {
    node_folders: &["/dev/accel"],
    udev_subsystems: &["accel"],
    ..FamilySpec::new(Family::Accel, Kind::Accel, None, DeviceRole::Npu)
};

impl Driver {
    /// The driver that is bound to a device, or that knows the device's PCI id.
    fn of(device: &Device) -> Option<&'static Self> {
        DRIVERS.iter().find(|driver| {
            device.driver.as_deref() == Some(driver.name) || driver.model_of(device).is_some()
        })
    }

    fn model_of(&self, device: &Device) -> Option<&'static str> {
        let id = device.pci_id?;
        if id.vendor != self.vendor {
            return None;
        }
        self.model_name(id.device)
    }

    fn model_name(&self, product: u16) -> Option<&'static str> {
        let (_, name) = self.models.iter().find(|(id, _)| *id == product)?;
        Some(name)
    }

    fn supports(&self, function: &Function<'_>) -> bool {
        function
            .class()
            .is_some_and(|class| PCI_CLASSES.contains(&class))
            && function
                .id()
                .is_some_and(|id| self.model_name(id.device).is_some())
    }
}

pub(super) struct Accel;

impl Rules for Accel {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, _scan: &Scan<'_>) -> Vec<Device> {
        Vec::new()
    }

    fn discover_others(&self, scan: &Scan<'_>, found: &[Device]) -> Vec<Device> {
        let mut devices = discover_driven(scan, found);
        add_undriven(scan, &mut devices);

        for device in &mut devices {
            device.model = model(scan, device);
            if is_integrated(device) {
                device.form = Some(DeviceForm::Integrated);
            }
        }
        devices
    }

    fn sample(
        &self,
        sampling: &Sampling<'_>,
        directory: &Entry<'_>,
        devices: &[&Device],
    ) -> Vec<Sample> {
        devices
            .iter()
            .map(|device| sample(sampling, directory, device))
            .collect()
    }

    fn sample_source(&self) -> SampleSource {
        SampleSource::OpenFiles
    }

    fn resource_name(&self, device: &Device) -> String {
        match Driver::of(device) {
            Some(driver) => driver.resource.to_owned(),
            None => "devagent.io/accel".to_owned(),
        }
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Shareable
    }

    /// None of these runtimes has a variable whose numbering is published.
    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        if matches!(view.site, Site::Host { .. }) && can_open_others(view) {
            let files = view.devices().flat_map(|device| &device.nodes).join(", ");
            environment.warn(format!(
                "no variable keeps a program to {files}; have it open only that, or use a container"
            ));
        }
    }
}

/// Whether the holder can open a device that was not granted, and that has the same driver as one
/// that was.
fn can_open_others(view: &View<'_>) -> bool {
    view.accessible.iter().any(|other| {
        let is_granted = view.devices().any(|held| held.id == other.id);
        !is_granted && view.devices().any(|held| held.driver == other.driver)
    })
}

/// The class's devices, without those that other families have `found`.
fn discover_driven(scan: &Scan<'_>, found: &[Device]) -> Vec<Device> {
    let mut devices = Vec::new();
    for (number, entry) in scan.root.sys("class/accel").numbered("accel") {
        let node = node_path(number);
        if found.iter().any(|other| other.nodes.contains(&node)) {
            continue;
        }
        let Some(device) = describe_driven(scan, number, &entry) else {
            continue;
        };
        if device.pci.is_some() && found.iter().any(|other| other.pci == device.pci) {
            continue;
        }
        devices.push(device);
    }
    devices
}

/// Returns `None` for an entry that has no parent, and so nothing that would identify it after a
/// reboot.
fn describe_driven(scan: &Scan<'_>, number: u32, entry: &Entry<'_>) -> Option<Device> {
    let mut device = match scan.pci.above(entry) {
        Some(function) => scan.pci.device(&SPEC, &function),
        None => {
            let parent = link_target_name(&entry.join("device"))?;
            let mut device = Device::new(&SPEC, parent);
            device.driver = link_target_name(&entry.join("device/driver"));
            device
        }
    };

    device.name = format!("accel{number}");
    device.numbers.insert(Numbering::Index, number);
    device.nodes.push(node_path(number));
    device.sysfs = Some(entry.path().to_owned());
    Some(device)
}

fn node_path(number: u32) -> String {
    format!("/dev/accel/accel{number}")
}

fn link_target_name(link: &Entry<'_>) -> Option<String> {
    let target = link.link()?;
    target.rsplit('/').next().map(str::to_owned)
}

/// Adds the known PCI functions for which no driver has made a class device.
fn add_undriven(scan: &Scan<'_>, devices: &mut Vec<Device>) {
    for driver in &DRIVERS {
        for function in scan
            .pci
            .find(driver.vendor, &[], |function| driver.supports(function))
        {
            if devices
                .iter()
                .any(|device| device.pci == Some(function.address))
            {
                continue;
            }
            let mut device = scan.pci.device(&SPEC, &function);
            device.name = function.address.to_string();
            device.set_health(pci::health_without_driver(&device, &[driver.name]));
            devices.push(device);
        }
    }
}

/// The name in [`DRIVERS`], or else in the system's list of PCI ids, or else the driver's name.
fn model(scan: &Scan<'_>, device: &Device) -> Option<String> {
    if let Some(driver) = Driver::of(device)
        && let Some(name) = driver.model_of(device)
    {
        return Some(name.to_owned());
    }
    if let Some(id) = device.pci_id
        && let Some(name) = scan.pci.name(id)
    {
        return Some(name);
    }
    device.driver.clone()
}

fn is_integrated(device: &Device) -> bool {
    match Driver::of(device) {
        Some(driver) => driver.is_integrated,
        // A device that is not on PCI is on the CPU's own chip.
        None => device.pci.is_none(),
    }
}

/// Reads the files that `intel_vpu` provides.
fn sample(sampling: &Sampling<'_>, directory: &Entry<'_>, device: &Device) -> Sample {
    let parent = directory.join("device");
    let hwmon = Hwmon::of(&parent);
    let mut sample = Sample::default();

    // Reading the busy time takes a lock that jobs need, so a device that nobody holds or watches
    // is left alone.
    if sampling.effort >= Effort::Held
        && let Some(microseconds) = parent.join("npu_busy_time_us").parse::<u64>()
    {
        sample.busy_seconds = Some(microseconds as f64 / 1e6);
    }

    sample.memory_used_bytes = parent.join("npu_memory_utilization").parse();
    sample.clock_mhz = parent.join("npu_current_frequency_mhz").parse();
    sample.power_watts = hwmon.watts();
    sample.temperature_celsius = hwmon.celsius(&[]);
    sample.processes = sampling
        .open_files
        .users(&device.nodes, sample.memory_used_bytes);
    sample
}
