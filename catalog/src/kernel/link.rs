//! How the PCIe links between a device and the root have trained.

use std::collections::HashMap;

use crate::kernel::pci::{function_directory, path_to_root};
use crate::model::device::Device;
use crate::model::family::{Kind, Vendor};
use crate::model::pci::PciAddress;
use crate::model::vitals::PcieHop;
use crate::root::{Entry, Root};

/// The trained and the best speed and width of a PCIe link, as the function at one end reports
/// them. An unknown speed is 0.
#[derive(Clone, Copy, Debug, PartialEq)]
struct LinkEnd {
    width: u32,
    max_width: u32,
    speed_gts: f64,
    max_speed_gts: f64,
}

impl LinkEnd {
    fn read(function: &Entry<'_>) -> Option<Self> {
        Some(Self {
            width: read_width(&function.join("current_link_width"))?,
            max_width: read_width(&function.join("max_link_width"))?,
            speed_gts: read_speed(&function.join("current_link_speed")).unwrap_or(0.0),
            max_speed_gts: read_speed(&function.join("max_link_speed")).unwrap_or(0.0),
        })
    }
}

/// A virtual function has the width 0, which counts as unknown.
fn read_width(file: &Entry<'_>) -> Option<u32> {
    file.parse().filter(|width| (1..=32).contains(width))
}

/// Reads a speed such as `16.0 GT/s PCIe`. A virtual function has `Unknown`.
fn read_speed(file: &Entry<'_>) -> Option<f64> {
    let text = file.text()?;
    let speed: f64 = text.split(' ').next()?.parse().ok()?;
    if speed.is_finite() { Some(speed) } else { None }
}

/// Reads each function once, since partitions share a card and cards share switches.
pub(crate) struct LinkReader<'r> {
    root: &'r Root,
    ends: HashMap<PciAddress, Option<LinkEnd>>,
    asleep: HashMap<PciAddress, bool>,
}

impl<'r> LinkReader<'r> {
    pub fn new(root: &'r Root) -> Self {
        Self {
            root,
            ends: HashMap::new(),
            asleep: HashMap::new(),
        }
    }

    /// Fills in the device's links, unless that would wake it.
    pub fn read(&mut self, device: &mut Device) {
        let Some(address) = device.pci else {
            return;
        };
        if !device.is_physical() || device.sysfs.is_none() {
            return;
        }

        device.vitals.pcie.clear();
        if self.is_asleep(address) {
            return;
        }

        // On the way up, a link's two ends follow each other: the device and its port, then a
        // switch and its port. Only the device's own link counts if it has no known upper end.
        let path = path_to_root(address, device.pci_path.as_deref());
        for (level, functions) in path.chunks(2).enumerate() {
            if level > 0 && functions.len() < 2 {
                break;
            }
            if let Some(hop) = self.read_hop(device, level, functions) {
                device.vitals.pcie.push(hop);
            }
        }
    }

    fn is_asleep(&mut self, address: PciAddress) -> bool {
        *self
            .asleep
            .entry(address)
            .or_insert_with(|| is_asleep(&function_directory(self.root, address)))
    }

    fn end(&mut self, address: PciAddress) -> Option<LinkEnd> {
        *self
            .ends
            .entry(address)
            .or_insert_with(|| LinkEnd::read(&function_directory(self.root, address)))
    }

    /// The link between `functions`, which is `level` hops above the device. `None` if it is
    /// unknown, or if what it reports is misleading.
    fn read_hop(
        &mut self,
        device: &mut Device,
        level: usize,
        functions: &[PciAddress],
    ) -> Option<PcieHop> {
        let from = functions[0];
        let ends: Vec<LinkEnd> = functions
            .iter()
            .filter_map(|&address| self.end(address))
            .collect();
        let mut hop = join_ends(from, &ends)?;

        // AMD's and Intel's cards have bridges of their own, whose links idle with the chip.
        let is_gpus_own =
            device.kind == Kind::Gpu && (level == 0 || self.has_same_vendor(from, device));
        if is_gpus_own {
            if has_misleading_width(device, &ends[0]) || self.is_placeholder(device, functions) {
                return None;
            }
            if level == 0
                && let Some(busy) = &mut device.vitals.busy_speed
                && let Some(best) = hop.best_speed_gts
            {
                busy.best_speed_gts = busy.best_speed_gts.min(best);
            }
            hop.speed_gts = None;
            hop.best_speed_gts = None;
        }
        Some(hop)
    }

    /// A GPU that is part of the CPU claims a link that carries none of its data. The port above it
    /// then tells of no link at all.
    fn is_placeholder(&mut self, gpu: &Device, functions: &[PciAddress]) -> bool {
        if gpu.vitals.shares_host_memory {
            return true;
        }
        match functions.get(1) {
            Some(&port) if self.end(port).is_none() => {
                let width = function_directory(self.root, port).join("current_link_width");
                width.parse() == Some(0_u32)
            }
            _ => false,
        }
    }

    fn has_same_vendor(&self, bridge: PciAddress, device: &Device) -> bool {
        let directory = function_directory(self.root, bridge);
        match (directory.join("vendor").hex::<u16>(), device.pci_id) {
            (Some(vendor), Some(id)) => vendor == id.vendor,
            _ => false,
        }
    }
}

/// Intel's chips claim one lane inside the card, and an idle Radeon gives up lanes too.
fn has_misleading_width(gpu: &Device, end: &LinkEnd) -> bool {
    let is_radeon = gpu.drives_screens && gpu.vendor == Some(Vendor::Amd);
    let is_idle = end.speed_gts < end.max_speed_gts;
    end.max_width == 1 || (is_radeon && is_idle)
}

/// Whether a function is suspended. Reading this file does not wake it, as nearly any other would.
pub(crate) fn is_asleep(function: &Entry<'_>) -> bool {
    let Some(status) = function.join("power/runtime_status").text() else {
        return false;
    };
    status != "active" && status != "unsupported"
}

/// A link is as narrow and as slow as the worse of its ends. `None` if no end is known.
fn join_ends(from: PciAddress, ends: &[LinkEnd]) -> Option<PcieHop> {
    Some(PcieHop {
        from,
        width: ends.iter().map(|end| end.width).min()?,
        best_width: ends.iter().map(|end| end.max_width).min()?,
        speed_gts: slowest_known(ends.iter().map(|end| end.speed_gts)),
        best_speed_gts: slowest_known(ends.iter().map(|end| end.max_speed_gts)),
    })
}

fn slowest_known(speeds: impl Iterator<Item = f64>) -> Option<f64> {
    speeds.filter(|&speed| speed > 0.0).reduce(f64::min)
}
