//! Intel GPUs, under i915 or xe: the PCI function's `drm/` directory.

mod products;
mod readings;

use crate::family::environment::{Environment, Inherited, Site, View, Visibility};
use crate::family::intel::products::{is_discrete_card, product_name};
use crate::family::rules::{Rules, SampleSource, Sampling, Scan};
use crate::kernel::{drm, pci};
use crate::model::device::{Device, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Tenancy, Vendor};
use crate::model::form::DeviceForm;
use crate::model::mount::Mount;
use crate::model::pci::{PciAddress, PciId};
use crate::model::sample::Sample;
use crate::root::Entry;

const VENDOR: u16 = 0x8086;
const DRIVERS: [&str; 2] = ["i915", "xe"];
/// The PCI classes of a VGA controller and of any other display controller.
const PCI_CLASSES: [u32; 2] = [0x0300, 0x0380];
const MASK: &str = "ZE_AFFINITY_MASK";
const HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";
const PCI_ORDER: &str = "ZE_ENABLE_PCI_ID_DEVICE_ORDER";
const INTEGRATED_ADDRESS: PciAddress = PciAddress {
    domain: 0,
    bus: 0,
    slot: 2,
    function: 0,
};

const SPEC: FamilySpec = FamilySpec {
    selector_words: &["intel"],
    node_folders: &["/dev/dri"],
    udev_subsystems: &["drm"],
    slurm_env_flag: Some("intel_gpu_env"),
    dra_driver: Some("gpu.intel.com"),
    ..FamilySpec::new(
        Family::Intel,
        Kind::Gpu,
        Some(Vendor::Intel),
        DeviceRole::Gpu,
    )
};

pub(super) struct Intel;

impl Rules for Intel {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let functions = scan.pci.find(VENDOR, &DRIVERS, has_gpu_class);
        functions
            .iter()
            .map(|function| describe(scan, function))
            .collect()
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

    fn resource_name(&self, device: &Device) -> String {
        match device.driver.as_deref() {
            Some("xe") => "gpu.intel.com/xe".to_owned(),
            _ => "gpu.intel.com/i915".to_owned(),
        }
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
        let counts_tiles = inherited.variable(HIERARCHY).as_deref() != Some("COMPOSITE");

        // Unless PCI order is asked for, the runtime counts a CPU's graphics after the cards.
        let mut cards = inherited.accessible.clone();
        if inherited.variable(PCI_ORDER).as_deref() != Some("1") {
            cards.sort_by_key(|card| is_integrated(card));
        }

        let mut visible = Vec::new();
        let mut first_tile = 0;
        for (index, card) in cards.into_iter().enumerate() {
            let tiles = card.cores.unwrap_or(1);
            let has_every_tile = (0..tiles).all(|tile| {
                let number = if counts_tiles {
                    (first_tile + tile).to_string()
                } else {
                    index.to_string()
                };
                has_entry(&mask, &number) || has_entry(&mask, &format!("{index}.{tile}"))
            });
            if has_every_tile {
                visible.push(Visibility::whole(card));
            }
            first_tile += tiles;
        }
        Some(visible)
    }
}

fn has_entry(mask: &str, wanted: &str) -> bool {
    mask.split(',').any(|entry| entry.trim() == wanted)
}

fn has_gpu_class(function: &pci::Function<'_>) -> bool {
    function
        .class()
        .is_some_and(|class| PCI_CLASSES.contains(&class))
}

/// A CPU's graphics is always at the same address. In a virtual machine a card can be at that
/// address too.
fn is_integrated(device: &Device) -> bool {
    let is_card = device.pci_id.is_some_and(|id| is_discrete_card(id.device));
    device.pci == Some(INTEGRATED_ADDRESS) && !is_card
}

fn describe(scan: &Scan<'_>, function: &pci::Function<'_>) -> Device {
    let mut device = scan.pci.gpu(&SPEC, function);
    device.model = device.pci_id.map(|id| model(scan, id));
    if !device.is_set_aside() && is_integrated(&device) {
        device.form = Some(DeviceForm::Integrated);
    }

    // Level Zero counts a virtual function that is under the host's driver, so such a function is
    // described too, although it is set aside.
    let has_driver = device
        .driver
        .as_deref()
        .is_some_and(|driver| DRIVERS.contains(&driver));
    if has_driver && drm::attach(scan.root, &mut device, &function.directory.join("drm")) {
        describe_driven(scan, function, &mut device);
    } else if !device.is_set_aside() {
        device.set_health(pci::health_without_driver(&device, &DRIVERS));
    }
    device
}

fn describe_driven(scan: &Scan<'_>, function: &pci::Function<'_>, device: &mut Device) {
    let directory = &function.directory;
    let card = device
        .number(Numbering::Card)
        .map(|number| directory.join(format_args!("drm/card{number}")));

    let mut tiles = count_tiles(directory, card.as_ref());
    // From Meteor Lake on, i915 lists a CPU's media unit beside its one tile.
    if is_integrated(device) {
        tiles = tiles.min(1);
    }
    if tiles > 0 {
        device.cores = u32::try_from(tiles).ok();
    }
    device.memory_bytes = card.and_then(|card| card.join("lmem_total_bytes").parse());
    device.sysfs = Some(directory.path().to_owned());

    // oneCCL opens every link in this folder, so a container must have only those of its own GPUs.
    for kind in ["card", "render"] {
        let link = scan
            .root
            .dev(format_args!("dri/by-path/pci-{}-{kind}", function.address));
        if link.exists() {
            device
                .policy
                .extras
                .mounts
                .push(Mount::in_place(link.path()));
        }
    }

    // A card gives its memory to its virtual functions. A CPU's graphics goes on serving the host.
    if !is_integrated(device) && function.has_virtual_functions() {
        device.set_aside(
            DeviceForm::VirtualHost,
            "it is divided into virtual functions",
        );
    }
}

/// i915 lists a GPU's tiles under its DRM card, and xe under its PCI function.
fn count_tiles(function: &Entry<'_>, card: Option<&Entry<'_>>) -> usize {
    let under_i915 = match card {
        Some(card) => card.join("gt").numbered("gt").len(),
        None => 0,
    };
    let under_xe = function.numbered("tile").len();
    under_i915.max(under_xe)
}

fn model(scan: &Scan<'_>, id: PciId) -> String {
    if let Some(name) = product_name(id.device) {
        return name.to_owned();
    }
    scan.pci
        .name(id)
        .unwrap_or_else(|| format!("Intel GPU {:04x}", id.device))
}
