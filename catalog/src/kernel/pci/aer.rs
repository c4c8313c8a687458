//! The kernel's counts of PCIe errors (`Documentation/ABI/testing/sysfs-bus-pci-devices-aer`). They
//! are in the kernel's memory, so reading them wakes no card.

use std::collections::{BTreeMap, HashMap};

use crate::kernel::pci::function::{Classes, Function, function_directory, path_to_root};
use crate::model::device::Device;
use crate::model::fault::Counts;
use crate::model::pci::PciAddress;
use crate::model::vitals::{AER_CORRECTABLE, AER_FATAL, AER_FATAL_BELOW, AER_NONFATAL};
use crate::root::{Entry, Root};

/// Reads each function once, since partitions share a card and cards share bridges.
pub(crate) struct ErrorReader<'r> {
    root: &'r Root,
    counts: HashMap<PciAddress, Counts>,
    unplaced: HashMap<PciAddress, Option<Unplaced>>,
}

/// Fatal errors that a root port has been told of, and that no function has counted. Many kernels
/// count none for an endpoint, since they read no registers across a link that has failed.
struct Unplaced {
    count: u64,
    /// The root port, and the physical functions below it.
    functions: Vec<PciAddress>,
}

impl<'r> ErrorReader<'r> {
    pub fn new(root: &'r Root) -> Self {
        Self {
            root,
            counts: HashMap::new(),
            unplaced: HashMap::new(),
        }
    }

    /// Fills in the counters of the device, and those of the bridges above it.
    pub fn read(&mut self, device: &mut Device) {
        let (Some(address), Some(_)) = (device.pci, &device.sysfs) else {
            return;
        };
        let path = path_to_root(address, device.pci_path.as_deref());

        let mut own = Counts::new();
        if device.is_physical() {
            own = self.counts_of(address);
        }
        let mut bridges = BTreeMap::new();
        for &bridge in &path[1..] {
            bridges.insert(bridge, self.counts_of(bridge));
        }

        if let [_, .., root_port] = path[..]
            && let Some(unplaced) = self.unplaced_below(root_port)
        {
            // A card that is alone there was hit, whichever function has sent the error. An empty
            // port beside it may have had the sender.
            let is_alone = unplaced
                .functions
                .iter()
                .all(|other| path.contains(other) || is_same_card(*other, address));
            let (counts, name) = if is_alone {
                (&mut own, AER_FATAL)
            } else {
                (bridges.entry(root_port).or_default(), AER_FATAL_BELOW)
            };
            let count = counts.entry(name.to_owned()).or_default();
            *count = count.saturating_add(unplaced.count);
        }

        bridges.retain(|_, counts| !counts.is_empty());
        let vitals = &mut device.vitals;
        vitals.bridge_errors = bridges;
        vitals.errors.retain(|name, _| !name.starts_with("aer_"));
        vitals.errors.extend(own);
    }

    fn counts_of(&mut self, address: PciAddress) -> Counts {
        self.counts
            .entry(address)
            .or_insert_with(|| read_counts(&function_directory(self.root, address)))
            .clone()
    }

    fn unplaced_below(&mut self, root_port: PciAddress) -> Option<&Unplaced> {
        self.unplaced
            .entry(root_port)
            .or_insert_with(|| read_unplaced(self.root, root_port))
            .as_ref()
    }
}

/// PCIe gives each card a bus of its own.
fn is_same_card(a: PciAddress, b: PciAddress) -> bool {
    a.domain == b.domain && a.bus == b.bus
}

fn read_unplaced(root: &Root, root_port: PciAddress) -> Option<Unplaced> {
    let directory = function_directory(root, root_port);
    let mut count = messages(&directory, "fatal");
    if count == 0 {
        return None;
    }

    let mut functions = Vec::new();
    for address in subtree(root, root_port) {
        let function = Function::new(root, address, Classes::default());
        count = count.saturating_sub(total(&function.directory, "fatal"));
        if !function.is_virtual() {
            functions.push(address);
        }
    }
    if count == 0 {
        return None;
    }
    Some(Unplaced { count, functions })
}

/// A bridge and all the functions below it.
pub(crate) fn subtree(root: &Root, bridge: PciAddress) -> Vec<PciAddress> {
    let mut found = vec![bridge];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        for entry in function_directory(root, parent).list() {
            if let Ok(child) = entry.name().parse()
                && !found.contains(&child)
            {
                found.push(child);
            }
        }
        next += 1;
    }
    found
}

/// The function's counters that are not 0.
fn read_counts(function: &Entry<'_>) -> Counts {
    let counts = [
        (AER_FATAL, total(function, "fatal")),
        (AER_NONFATAL, nonfatal_hardware_errors(function)),
        (AER_CORRECTABLE, total(function, "correctable")),
    ];
    counts
        .into_iter()
        .filter(|&(_, count)| count > 0)
        .map(|(name, count)| (name.to_owned(), count))
        .collect()
}

/// How many errors of this severity the function has counted. The file has a line for each kind of
/// error, and then one such as `TOTAL_ERR_FATAL 1`.
pub(crate) fn total(function: &Entry<'_>, severity: &str) -> u64 {
    let file = function.join(format_args!("aer_dev_{severity}"));
    count_in(&file.text().unwrap_or_default(), "TOTAL_ERR")
}

/// How many errors of this severity a root port has been told of, by itself or from below.
pub(crate) fn messages(root_port: &Entry<'_>, severity: &str) -> u64 {
    let file = root_port.join(format_args!("aer_rootport_total_err_{severity}"));
    file.parse().unwrap_or(0)
}

/// Unsupported requests are left out, since software causes them.
fn nonfatal_hardware_errors(function: &Entry<'_>) -> u64 {
    let text = function.join("aer_dev_nonfatal").text().unwrap_or_default();
    count_in(&text, "TOTAL_ERR").saturating_sub(count_in(&text, "UnsupReq"))
}

/// The number at the end of the first line that starts with `prefix`, or else 0.
fn count_in(text: &str, prefix: &str) -> u64 {
    let Some(line) = text.lines().find(|line| line.starts_with(prefix)) else {
        return 0;
    };
    let number = line.rsplit(' ').next().unwrap_or_default();
    number.parse().unwrap_or(0)
}
