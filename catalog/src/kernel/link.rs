//! How the PCIe links between a device and the root have trained, and their errors.

use std::collections::HashMap;

use crate::kernel::pci::function_directory;
use crate::model::device::Device;
use crate::model::family::{Kind, Vendor};
use crate::model::fault::Counts;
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
    /// `None` for a function that sleeps.
    errors: HashMap<PciAddress, Option<Counts>>,
}

impl<'r> LinkReader<'r> {
    pub fn new(root: &'r Root) -> Self {
        Self {
            root,
            ends: HashMap::new(),
            errors: HashMap::new(),
        }
    }

    /// Fills in the device's links and their error counters, unless that would wake it.
    pub fn read(&mut self, device: &mut Device) {
        let Some(address) = device.pci else {
            return;
        };
        if !device.is_physical() || device.sysfs.is_none() {
            return;
        }

        device.vitals.pcie.clear();
        let Some(errors) = self.errors_if_awake(address) else {
            return;
        };
        device
            .vitals
            .errors
            .retain(|name, _| !name.starts_with("aer_"));
        device.vitals.errors.extend(errors);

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

    fn errors_if_awake(&mut self, address: PciAddress) -> Option<Counts> {
        let errors = self.errors.entry(address).or_insert_with(|| {
            let directory = function_directory(self.root, address);
            if is_asleep(&directory) {
                return None;
            }
            Some(read_errors(&directory))
        });
        errors.clone()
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

/// The function at `address`, and then the bridges above it.
fn path_to_root(address: PciAddress, pci_path: Option<&str>) -> Vec<PciAddress> {
    let mut path = vec![address];
    if let Some(pci_path) = pci_path {
        for part in pci_path.rsplit('/').skip(1) {
            let Ok(bridge) = part.parse() else {
                break;
            };
            path.push(bridge);
        }
    }
    path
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

/// The function's AER counters that are not 0.
fn read_errors(function: &Entry<'_>) -> Counts {
    let mut errors = Counts::new();
    for severity in ["fatal", "nonfatal", "correctable"] {
        let file = function.join(format_args!("aer_dev_{severity}"));
        if let Some(count) = read_hardware_errors(&file)
            && count > 0
        {
            errors.insert(format!("aer_{severity}"), count);
        }
    }
    errors
}

/// An AER file has a line for each kind of error, and one for their total. Unsupported requests are
/// left out, since software causes them.
fn read_hardware_errors(file: &Entry<'_>) -> Option<u64> {
    let text = file.text()?;
    let total = aer_count(&text, "TOTAL_ERR")?;
    let unsupported = aer_count(&text, "UnsupReq").unwrap_or(0);
    Some(total.saturating_sub(unsupported))
}

/// The number at the end of the first line that starts with `prefix`.
fn aer_count(text: &str, prefix: &str) -> Option<u64> {
    let line = text.lines().find(|line| line.starts_with(prefix))?;
    line.rsplit(' ').next()?.parse().ok()
}
