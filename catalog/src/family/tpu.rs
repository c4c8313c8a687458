//! Google TPUs. Up to v4 a driver of Google's makes `/dev/accelN`; later chips are driven from user
//! space, through vfio.
//!
//! Nothing here opens a device file, since that resets the chip.

use itertools::Itertools;

use crate::family::environment::{Environment, Inherited, View, Visibility, pick};
use crate::family::rules::{Rules, SampleSource, Sampling, Scan, first_function};
use crate::kernel::pci::{self, Function};
use crate::model::device::{Device, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Grouping, Kind, Tenancy, Vendor};
use crate::model::health::Health;
use crate::model::sample::Sample;
use crate::root::Entry;

const VENDOR: u16 = 0x1ae0;
const VFIO: &str = "vfio-pci";
const VISIBLE: &str = "TPU_VISIBLE_CHIPS";
/// libtpu reads the shape of a job under two sets of names. A host of a larger slice has them
/// preset.
const BOUNDS: [&str; 4] = [
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_HOST_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_PROCESS_BOUNDS",
];
const ONE_CHIP: &str = "1,1,1";
/// The vendor fact that says how many chips the node has.
const CHIP_COUNT: &str = "chips";
/// The vendor fact that gives a chip's place among the node's chips.
const PLACE: &str = "place";

const SPEC: FamilySpec = FamilySpec {
    node_folders: &["/dev/vfio"],
    udev_subsystems: &["accel", "vfio"],
    locks_memory: true,
    dra_driver: Some("tpu.google.com"),
    ..FamilySpec::new(
        Family::Tpu,
        Kind::Tpu,
        Some(Vendor::Google),
        DeviceRole::Npu,
    )
};

/// How a process reaches a chip.
#[derive(Clone, Copy, PartialEq)]
enum Interface {
    /// Google's driver makes `/dev/accelN`.
    Accel,
    Vfio,
}

#[derive(Clone, Copy)]
struct Generation {
    name: &'static str,
    memory_gib: u64,
    interface: Interface,
}

impl Generation {
    const fn new(name: &'static str, memory_gib: u64, interface: Interface) -> Self {
        Self {
            name,
            memory_gib,
            interface,
        }
    }

    /// Returns `None` for Google's disks and NICs, which have the same vendor id.
    fn of(function: &Function<'_>) -> Option<Self> {
        let generation = match function.id()?.device {
            0x0027 => match function.directory.join("subsystem_device").hex::<u16>()? {
                0x004e => Self::new("v2", 16, Interface::Accel),
                0x004f => Self::new("v3", 32, Interface::Accel),
                _ => return None,
            },
            0x005e => Self::new("v4", 32, Interface::Accel),
            0x0062 => Self::new("v5p", 95, Interface::Vfio),
            0x0063 => Self::new("v5e", 16, Interface::Vfio),
            0x006f => Self::new("v6e", 32, Interface::Vfio),
            0x0076 => Self::new("7x", 192, Interface::Vfio),
            _ => return None,
        };
        Some(generation)
    }
}

/// The device file of one of a chip's functions.
struct DeviceFile {
    /// The number of the accel device, or of the IOMMU group.
    number: u32,
    path: String,
}

pub(super) struct Tpu;

impl Rules for Tpu {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let functions = scan
            .pci
            .find(VENDOR, &[], |function| Generation::of(function).is_some());
        let mut chips = functions
            .chunk_by(is_same_chip)
            .filter_map(|functions| describe(scan, functions))
            .collect_vec();

        // A chip with no device file has no index, and comes last.
        chips.sort_by_key(|chip| {
            let index = chip.number(Numbering::Index);
            (index.is_none(), index)
        });

        let count = chips.len();
        for (place, chip) in chips.iter_mut().enumerate() {
            chip.name = format!("tpu{place}");
            chip.set_vendor_fact(CHIP_COUNT, Some(count));
            chip.set_vendor_fact(PLACE, Some(place));
        }
        chips
    }

    /// No file says how a chip is used, so a sample has only the processes that have it open.
    fn sample(
        &self,
        sampling: &Sampling<'_>,
        _directory: &Entry<'_>,
        devices: &[&Device],
    ) -> Vec<Sample> {
        devices
            .iter()
            .map(|chip| Sample {
                processes: sampling.open_files.users(&chip.nodes, None),
                ..Sample::default()
            })
            .collect()
    }

    fn sample_source(&self) -> SampleSource {
        SampleSource::OpenFiles
    }

    fn resource_name(&self, _device: &Device) -> String {
        "google.com/tpu".to_owned()
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Single("one process at a time can open a chip")
    }

    /// A job takes one chip, or all of them. Google does not publish which other sets have links to
    /// each other.
    fn grouping(&self, device: &Device) -> Grouping {
        let chip_count = device
            .vendor_fact(CHIP_COUNT)
            .and_then(|count| count.parse().ok());
        Grouping::Aligned(match chip_count {
            Some(2) => &[1, 2],
            Some(4) => &[1, 4],
            Some(8) => &[1, 8],
            Some(16) => &[1, 16],
            _ => &[1],
        })
    }

    fn position(&self, device: &Device) -> Option<u32> {
        device.vendor_fact(PLACE)?.parse().ok()
    }

    fn runtime_key(&self, device: &Device) -> Option<u64> {
        self.position(device).map(u64::from)
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        environment.set_list(VISIBLE, view.devices().filter_map(|chip| view.index(chip)));

        if let Ok(chip) = view.devices().exactly_one()
            && chip.vendor_fact(CHIP_COUNT).as_deref() != Some("1")
        {
            for name in BOUNDS {
                environment.set(name, ONE_CHIP);
            }
        }
    }

    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        let list = inherited.variable(VISIBLE)?;
        let chips = pick(&list, &inherited.accessible);
        Some(chips.into_iter().map(Visibility::whole).collect())
    }
}

/// A 7x chip has two PCI functions.
fn is_same_chip(a: &Function<'_>, b: &Function<'_>) -> bool {
    first_function(a.address) == first_function(b.address)
}

/// Describes the chip that has these functions.
fn describe(scan: &Scan<'_>, functions: &[Function<'_>]) -> Option<Device> {
    let first = functions.first()?;
    let generation = Generation::of(first)?;

    let mut chip = scan.pci.device(&SPEC, first);
    chip.model = Some(format!("TPU {}", generation.name));
    chip.architecture = Some(generation.name.to_owned());
    chip.memory_bytes = Some(generation.memory_gib << 30);

    let Some(files) = device_files(scan, functions, generation.interface) else {
        chip.set_health(health_without_files(&chip, generation));
        return Some(chip);
    };

    if let Some(file) = files.first() {
        chip.numbers.insert(Numbering::Index, file.number);
    }
    chip.nodes = files.into_iter().map(|file| file.path).unique().collect();
    if generation.interface == Interface::Vfio {
        chip.shared_nodes.push("/dev/vfio/vfio".to_owned());
    }
    chip.sysfs = Some(first.directory.path().to_owned());
    Some(chip)
}

fn health_without_files(chip: &Device, generation: Generation) -> Health {
    if generation.interface == Interface::Accel {
        let driver = format!("tpu{}", generation.name);
        return pci::health_without_driver(chip, &[&driver]);
    }
    if chip.driver.as_deref() != Some(VFIO) {
        return pci::health_without_driver(chip, &[VFIO]);
    }
    Health::incomplete(
        format!("not all of it is under {VFIO} in an IOMMU group"),
        "it is",
    )
}

/// The device file of each function, or `None` if one of them has none.
fn device_files(
    scan: &Scan<'_>,
    functions: &[Function<'_>],
    interface: Interface,
) -> Option<Vec<DeviceFile>> {
    functions
        .iter()
        .map(|function| match interface {
            Interface::Accel => accel_file(scan, function),
            Interface::Vfio => vfio_file(scan, function),
        })
        .collect()
}

/// The device file of a function's IOMMU group.
fn vfio_file(scan: &Scan<'_>, function: &Function<'_>) -> Option<DeviceFile> {
    let group_link = function.directory.join("iommu_group").link()?;
    if function.driver().as_deref() != Some(VFIO) {
        return None;
    }
    let number = group_link.rsplit('/').next()?.parse().ok()?;

    let without_iommu = scan.root.dev(format_args!("vfio/noiommu-{number}"));
    let path = if without_iommu.exists() {
        without_iommu.into_path()
    } else {
        format!("/dev/vfio/{number}")
    };
    Some(DeviceFile { number, path })
}

/// Google's class has the same name as the kernel's own `accel`, but its device files are not in a
/// folder.
fn accel_file(scan: &Scan<'_>, function: &Function<'_>) -> Option<DeviceFile> {
    for (number, entry) in scan.root.sys("class/accel").numbered("accel") {
        if let Some(parent) = scan.pci.above(&entry)
            && parent.address == function.address
        {
            return Some(DeviceFile {
                number,
                path: format!("/dev/accel{number}"),
            });
        }
    }
    None
}
