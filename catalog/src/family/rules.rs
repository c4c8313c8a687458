//! What a family must provide, and the helpers that families share.

use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::nvidia::report::NvmlReport;
use crate::kernel::open_files::OpenFiles;
use crate::kernel::pci;
use crate::kernel::recording::Recording;
use crate::model::device::Device;
use crate::model::family::{FamilySpec, Grouping, Tenancy};
use crate::model::health::Health;
use crate::model::holder::{Holder, HolderKind};
use crate::model::inventory::Node;
use crate::model::mount::Mount;
use crate::model::problem::Problem;
use crate::model::sample::{Effort, ProbedSample, Sample};
use crate::root::{Entry, Root};
use crate::text;

/// What a family's discovery reads from.
pub(crate) struct Scan<'r> {
    pub root: &'r Root,
    pub pci: pci::Bus<'r>,
    pub recording: Recording<'r>,
    /// What the scan's caller has heard from NVML, which counts before a recording's own answer.
    pub nvml: Option<&'r NvmlReport>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SampleSource {
    Files,
    /// Its driver does not list its users, so they are found by the device files that they have open.
    OpenFiles,
    Library,
}

/// What a family's samples are read from.
pub(crate) struct Sampling<'r> {
    pub root: &'r Root,
    pub effort: Effort,
    /// What the process that loads a vendor's library has read in this round.
    pub probed: &'r [ProbedSample],
    pub open_files: &'r OpenFiles,
}

/// What a family's labels are made from.
pub(crate) struct Labelling<'a> {
    pub node: &'a Node,
    /// The family's devices that have a driver. There is at least one.
    pub devices: Vec<&'a Device>,
    /// Its partitions are offered under the name of a whole card.
    pub counts_partitions_as_cards: bool,
}

/// Keys and values. A label whose value is unknown is left out.
pub(crate) type Labels = Vec<(String, Option<String>)>;

/// All that is particular to a family. Only the methods without a body are required.
pub(crate) trait Rules: Sync {
    fn spec(&self) -> &'static FamilySpec;

    /// Lists the family's devices, also those that have no driver. It reads only through `scan`.
    fn discover(&self, scan: &Scan<'_>) -> Vec<Device>;

    /// Lists devices of a class that several families share, once those have `found` theirs.
    fn discover_others(&self, _scan: &Scan<'_>, _found: &[Device]) -> Vec<Device> {
        Vec::new()
    }

    /// Tells of this family's hardware that discovery cannot list. `found` is what it did list.
    fn unlisted(&self, _root: &Root, _found: &[Device]) -> Option<Problem> {
        None
    }

    /// Reads the health files in the device's `sysfs` directory. `None` leaves what discovery found.
    fn check(&self, _directory: &Entry<'_>, _device: &mut Device) -> Option<Health> {
        None
    }

    /// Reads the versions and error counters in the device's `sysfs` directory, at each scan.
    fn read_vitals(&self, _directory: &Entry<'_>, _device: &mut Device) {}

    /// Whether a poll finds the device so changed that it must be discovered again.
    fn has_changed(&self, _directory: &Entry<'_>, _device: &Device) -> bool {
        false
    }

    /// Sets the holders of this family's devices to the processes that its files name.
    fn find_users(&self, _root: &Root, _devices: &mut [Device]) {}

    /// Reads what a card is doing, and gives a sample for each of `devices`, which are the card or its partitions.
    /// `directory` is their `sysfs`. It is not called for a card that is suspended.
    fn sample(&self, _sampling: &Sampling<'_>, _directory: &Entry<'_>, _devices: &[&Device]) -> Vec<Sample> {
        Vec::new()
    }

    /// Where the samples of this family's devices come from, beside its files.
    fn sample_source(&self) -> SampleSource {
        SampleSource::Files
    }

    /// Whether [`Self::check`] finds a device healthy only if it has answered, so that a poll need not look for it too.
    fn health_shows_presence(&self) -> bool {
        false
    }

    /// What an operator can do about an incomplete device, where the family knows better than to load its driver.
    fn repair_advice(&self, _device: &Device) -> Option<String> {
        None
    }

    /// The text of a file that discovery reads, without what identifies the machine. `None` leaves the file as it is.
    /// `alias` gives each distinct secret a number.
    fn anonymise(&self, _file_name: &str, _text: &str, _alias: &mut dyn FnMut(&str) -> usize) -> Option<String> {
        None
    }

    /// The vendor's own `domain/name` for such a device.
    fn class(&self, device: &Device) -> String;

    /// The vendor's own `domain/name` for one of a device's units.
    fn unit_class(&self) -> Option<&'static str> {
        None
    }

    /// The labels that the vendor's own labeller would give the node.
    fn vendor_labels(&self, _labelling: &Labelling<'_>) -> Labels {
        Vec::new()
    }

    /// The name of the group of devices, on this node and others, that direct links join it to.
    fn clique(&self, _device: &Device) -> Option<String> {
        None
    }

    /// What the vendor's own tools call the device, where that is known.
    fn vendor_id(&self, _device: &Device) -> Option<String> {
        None
    }

    /// The host's files that a container needs beside the nodes. `None` where an image brings its own.
    fn driver_files(&self, _root: &Root, _device: &Device) -> Option<Vec<Mount>> {
        None
    }

    /// The variables that lead programs to those files.
    fn driver_file_variables(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// The variable and value that keep the vendor's container runtime from adding devices.
    fn runtime_switch(&self) -> Option<(&'static str, &'static str)> {
        None
    }

    /// Whether the family's collectives need each rank to see all of the job's devices.
    fn ranks_see_job(&self) -> bool {
        false
    }

    /// How many holders one device can serve.
    fn tenancy(&self) -> Tenancy;

    /// Which sets of the family's devices work together.
    fn grouping(&self, _device: &Device) -> Grouping {
        Grouping::Any
    }

    /// Where the device stands in a grouping.
    fn position(&self, _device: &Device) -> Option<u32> {
        None
    }

    /// The key by which the family's runtime orders devices, where that is not list order.
    fn runtime_key(&self, _device: &Device) -> Option<u64> {
        None
    }

    /// The variable that selects devices by their place in the runtime's order.
    fn index_variable(&self) -> Option<&'static str> {
        None
    }

    /// The variables that make the runtime count in that order.
    fn order_variables(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// Adds what must stand beside an index variable that a scheduler has set.
    fn complete_indices(&self, _inherited: &Inherited<'_>, environment: &mut Environment) {
        environment.set_all(self.order_variables());
    }

    /// Those of a caller's variables that change what [`Self::expose`] writes.
    fn preferences(&self, _inherited: &Inherited<'_>) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Makes the held devices the only ones that the family's runtime uses.
    fn expose(&self, view: &View<'_>, environment: &mut Environment);

    /// What the variables that a caller inherited leave visible. `None` is no limit.
    fn inherit(&self, _inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        None
    }

    /// Why the inherited variables could mean other devices than [`Self::inherit`] takes them for, and the remedy.
    fn ambiguity(&self, _inherited: &Inherited<'_>) -> Option<String> {
        None
    }
}

pub(super) fn process_holder(root: &Root, pid: u32) -> Holder {
    let status = root.proc(format_args!("{pid}/status")).contents().unwrap_or_default();
    let uid = text::field(&status, ':', "Uid").and_then(|ids| ids.split_whitespace().next()?.parse().ok());
    let command = text::field(&status, ':', "Name").map(str::to_owned);
    Holder { uid, pid: Some(pid), command, ..Holder::new(HolderKind::Process, pid.to_string()) }
}

/// The health of a device whose health file gave an error, or nothing that the driver would write.
pub(super) fn unreadable(what: &str, result: &std::io::Result<String>) -> Health {
    Health::unknown(match result {
        Ok(_) => format!("{what} is garbled"),
        Err(error) => format!("cannot read {what}: {error}"),
    })
}
