//! Intel GPUs, under i915 or xe: the PCI function's `drm/` directory.

use itertools::Itertools;

use super::{Rules, Tenancy};
use crate::discover::{Scan, drm, pci};
use crate::environment::{Environment, Inherited, Site, View, Visibility};
use crate::{Device, Family, Health, Kind, Numbering, Vendor};

const VENDOR: u16 = 0x8086;
const DRIVERS: [&str; 2] = ["i915", "xe"];
const MASK: &str = "ZE_AFFINITY_MASK";
const HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";

pub(super) struct Intel;

impl Rules for Intel {
    fn kind(&self) -> Kind {
        Kind::Gpu
    }

    fn vendor(&self) -> Option<Vendor> {
        Some(Vendor::Intel)
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let functions = scan.pci.find(VENDOR, &DRIVERS, |function| matches!(function.class(), Some(0x0300 | 0x0380)));
        functions.iter().map(|function| describe(scan, function)).collect()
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
        &[(HIERARCHY, "COMPOSITE"), ("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1")]
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        if let Site::Host { .. } = view.site {
            environment.set_list(MASK, view.devices().filter_map(|device| view.index(device)));
            self.order_variables().iter().for_each(|(name, value)| environment.set(name, value));
        }
    }

    /// A card is visible only with all its tiles, since a grant is a whole card.
    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        // To Level Zero an empty mask is no mask.
        let mask = inherited.variable(MASK).filter(|mask| !mask.is_empty())?;
        let has = |item: String| mask.split(',').any(|entry| entry.trim() == item);
        let counts_tiles = inherited.variable(HIERARCHY).is_some_and(|mode| mode != "COMPOSITE");
        let mut first_tile = 0;
        let visible = inherited.accessible.iter().enumerate().filter(|(card, device)| {
            let mut tiles = 0..device.cores.unwrap_or(1);
            let first = first_tile;
            first_tile += tiles.end;
            if counts_tiles {
                tiles.all(|tile| has((first + tile).to_string()))
            } else {
                has(card.to_string()) || tiles.all(|tile| has(format!("{card}.{tile}")))
            }
        });
        Some(visible.map(|(_, device)| Visibility::whole(device)).collect_vec())
    }
}

fn describe(scan: &Scan<'_>, function: &pci::Function<'_>) -> Device {
    let mut device = scan.pci.device(Family::Intel, function);
    let directory = &function.directory;
    device.model = device.pci_id.map(|id| product(id.device));
    let driven = device.driver.as_deref().is_some_and(|driver| DRIVERS.contains(&driver));
    if !driven || !drm::attach(scan.root, &mut device, &directory.join("drm")) {
        device.set_health(pci::unclaimed(&device, "i915 or xe"));
        return device;
    }
    let card = device.number(Numbering::Card).map(|card| directory.join(format_args!("drm/card{card}")));
    let tiles =
        card.as_ref().map_or(0, |card| card.join("gt").numbered("gt").len()).max(directory.numbered("tile").len());
    device.cores = u32::try_from(tiles).ok().filter(|&tiles| tiles > 0);
    device.memory_bytes = card.and_then(|card| card.join("lmem_total_bytes").parse());
    device.sysfs = Some(directory.path().to_owned());
    if directory.join("sriov_numvfs").parse::<u32>().is_some_and(|count| count > 0) {
        device.set_health(Health::incomplete("it is divided into virtual functions", "sriov_numvfs is 0"));
    }
    device
}

/// The driver gives no name, so an unlisted product goes by its PCI device id.
fn product(id: u16) -> String {
    match id {
        0x0bd5 | 0x0bd6 => "Data Center GPU Max 1550",
        0x0bda => "Data Center GPU Max 1100",
        0x56a0 => "Arc A770",
        0x56c0 => "Data Center GPU Flex 170",
        0x56c1 => "Data Center GPU Flex 140",
        0xe20b => "Arc B580",
        _ => return format!("Intel GPU {id:04x}"),
    }
    .to_owned()
}
