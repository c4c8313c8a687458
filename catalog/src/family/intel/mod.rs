//! Intel GPUs, under i915 or xe: the PCI function's `drm/` directory.

mod readings;

use crate::family::environment::{Environment, Inherited, Site, View, Visibility};
use crate::family::rules::{Rules, SampleSource, Sampling, Scan};
use crate::kernel::{drm, pci};
use crate::model::device::{Device, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Tenancy, Vendor};
use crate::model::form::DeviceForm;
use crate::model::mount::Mount;
use crate::model::pci::PciAddress;
use crate::model::sample::Sample;
use crate::root::Entry;

const VENDOR: u16 = 0x8086;
const DRIVERS: [&str; 2] = ["i915", "xe"];
const MASK: &str = "ZE_AFFINITY_MASK";
const HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";
const PCI_ORDER: &str = "ZE_ENABLE_PCI_ID_DEVICE_ORDER";
const INTEGRATED_ADDRESS: PciAddress = PciAddress { domain: 0, bus: 0, slot: 2, function: 0 };

const SPEC: FamilySpec = FamilySpec {
    selector_words: &["intel"],
    node_folders: &["/dev/dri"],
    udev_subsystems: &["drm"],
    slurm_env_flag: Some("intel_gpu_env"),
    dra_driver: Some("gpu.intel.com"),
    ..FamilySpec::new(Family::Intel, Kind::Gpu, Some(Vendor::Intel), DeviceRole::Gpu)
};

pub(super) struct Intel;

impl Rules for Intel {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let functions = scan.pci.find(VENDOR, &DRIVERS, |function| matches!(function.class(), Some(0x0300 | 0x0380)));
        functions.iter().map(|function| describe(scan, function)).collect()
    }

    fn sample(&self, sampling: &Sampling<'_>, directory: &Entry<'_>, devices: &[&Device]) -> Vec<Sample> {
        readings::take(sampling, directory, devices)
    }

    fn sample_source(&self) -> SampleSource {
        SampleSource::OpenFiles
    }

    fn class(&self, device: &Device) -> String {
        format!("gpu.intel.com/{}", if device.driver.as_deref() == Some("xe") { "xe" } else { "i915" })
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Shareable
    }

    fn index_variable(&self) -> Option<&'static str> {
        Some(MASK)
    }

    /// The mask counts cards in PCI order only in this mode. Newer runtimes count tiles by default.
    fn order_variables(&self) -> &'static [(&'static str, &'static str)] {
        &[(HIERARCHY, "COMPOSITE"), (PCI_ORDER, "1")]
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        if let Site::Host { .. } = view.site {
            environment.set_list(MASK, view.devices().filter_map(|device| view.index(device)));
            environment.set_all(self.order_variables());
        }
    }

    /// A card is visible only with all its tiles, since a grant is a whole card.
    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        // To Level Zero an empty mask is no mask.
        let mask = inherited.variable(MASK).filter(|mask| !mask.is_empty())?;
        let has = |item: String| mask.split(',').any(|entry| entry.trim() == item);
        let counts_tiles = inherited.variable(HIERARCHY).as_deref() != Some("COMPOSITE");
        let mut cards = inherited.accessible.clone();
        if inherited.variable(PCI_ORDER).as_deref() != Some("1") {
            cards.sort_by_key(|card| is_integrated(card));
        }
        let mut visible = Vec::new();
        let mut first_tile = 0;
        for (index, card) in cards.into_iter().enumerate() {
            let tiles = card.cores.unwrap_or(1);
            let has_tile = |tile: u32| {
                let number = if counts_tiles { (first_tile + tile).to_string() } else { index.to_string() };
                has(number) || has(format!("{index}.{tile}"))
            };
            if (0..tiles).all(has_tile) {
                visible.push(Visibility::whole(card));
            }
            first_tile += tiles;
        }
        Some(visible)
    }
}

/// A CPU's graphics always has one address. In a virtual machine a card can have it too.
fn is_integrated(device: &Device) -> bool {
    let is_card =
        |id: u16| matches!(id, 0x0b69 | 0x0b6e | 0x0bd0..=0x0bdb | 0x4905..=0x4909 | 0x5690..=0x56c2 | 0xe200..=0xe2ff);
    device.pci == Some(INTEGRATED_ADDRESS) && !device.pci_id.is_some_and(|id| is_card(id.device))
}

fn describe(scan: &Scan<'_>, function: &pci::Function<'_>) -> Device {
    let mut device = scan.pci.gpu(&SPEC, function);
    let directory = &function.directory;
    device.model = device.pci_id.map(|id| {
        product(id.device)
            .map(str::to_owned)
            .or_else(|| scan.pci.name(id))
            .unwrap_or_else(|| format!("Intel GPU {:04x}", id.device))
    });
    if !device.is_set_aside() && is_integrated(&device) {
        device.form = Some(DeviceForm::Integrated);
    }
    // Level Zero counts a virtual function that is under the host's driver, so that one is described too.
    let driven = device.driver.as_deref().is_some_and(|driver| DRIVERS.contains(&driver));
    if !driven || !drm::attach(scan.root, &mut device, &directory.join("drm")) {
        if !device.is_set_aside() {
            device.set_health(pci::unclaimed(&device, &DRIVERS));
        }
        return device;
    }
    let card = device.number(Numbering::Card).map(|card| directory.join(format_args!("drm/card{card}")));
    let tiles =
        card.as_ref().map_or(0, |card| card.join("gt").numbered("gt").len()).max(directory.numbered("tile").len());
    // From Meteor Lake on, i915 lists a CPU's media unit beside its one tile.
    let tiles = if is_integrated(&device) { tiles.min(1) } else { tiles };
    device.cores = u32::try_from(tiles).ok().filter(|&tiles| tiles > 0);
    device.memory_bytes = card.and_then(|card| card.join("lmem_total_bytes").parse());
    device.sysfs = Some(directory.path().to_owned());
    // oneCCL opens every link in this folder, so a container must have only those of its own GPUs.
    let links =
        ["card", "render"].map(|file| scan.root.dev(format_args!("dri/by-path/pci-{}-{file}", function.address)));
    device
        .policy
        .extras
        .mounts
        .extend(links.iter().filter(|link| link.exists()).map(|link| Mount::in_place(link.path())));
    // A card gives its memory to its virtual functions. A CPU's graphics goes on serving the host.
    if !is_integrated(&device) && function.has_virtual_functions() {
        device.set_aside(DeviceForm::VirtualHost, "it is divided into virtual functions");
    }
    device
}

/// The driver gives no name.
fn product(id: u16) -> Option<&'static str> {
    Some(match id {
        0x0bd5 | 0x0bd6 => "Data Center GPU Max 1550",
        0x0b69 => "Data Center GPU Max 1450",
        0x0bd7 | 0x0bd8 => "Data Center GPU Max 1350",
        0x0bd9..=0x0bdb => "Data Center GPU Max 1100",
        0x56a5 => "Arc A380",
        0x56a6 => "Arc A310",
        0x56a0 => "Arc A770",
        0x56c0 => "Data Center GPU Flex 170",
        0x56c1 => "Data Center GPU Flex 140",
        0xe20b => "Arc B580",
        0xe20c => "Arc B570",
        0xe211 => "Arc Pro B60",
        0xe212 => "Arc Pro B50",
        _ => return None,
    })
}
