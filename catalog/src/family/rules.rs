//! What a family must provide, and the helpers that families share.

use std::io;
use std::path::Path;

use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::nvidia::report::NvmlReport;
use crate::family::reset::{ResetMethod, ResetScope};
use crate::family::selftest::Tester;
use crate::kernel::log::counts::PrintedCounts;
use crate::kernel::log::line::Line;
use crate::kernel::open_files::OpenFiles;
use crate::kernel::pci;
use crate::kernel::recording::Recording;
use crate::model::announcement::Announcement;
use crate::model::device::Device;
use crate::model::family::{FamilySpec, Grouping, Tenancy};
use crate::model::health::Health;
use crate::model::holder::{Holder, HolderKind};
use crate::model::inventory::{Inventory, Node};
use crate::model::mount::Mount;
use crate::model::pci::PciAddress;
use crate::model::problem::Problem;
use crate::model::sample::{Effort, ProbedSample, Sample};
use crate::model::selftest::{TestError, TestSuite, Tested};
use crate::root::{Entry, Root};
use crate::text;

/// What a family's discovery reads from.
pub(crate) struct Scan<'r> {
    pub root: &'r Root,
    pub pci: pci::Bus<'r>,
    pub recording: Recording<'r>,
    /// The NVML report that the scan's caller has. It takes precedence over a recording's own.
    pub nvml: Option<&'r NvmlReport>,
}

/// What a family's samples need beside its sysfs files.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SampleSource {
    /// The driver's files give everything.
    Files,
    /// The driver does not list a device's users, so they are found by the device files that they
    /// have open.
    OpenFiles,
    /// The samples come from the vendor's library.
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
    /// Whether the family's partitions are offered under the name of a whole card.
    pub counts_partitions_as_cards: bool,
    /// Whether the config asks for that, whatever the devices are.
    pub has_single_strategy: bool,
}

/// Keys and values. A label whose value is unknown is left out.
pub(crate) type Labels = Vec<(String, Option<String>)>;

/// All that is particular to a family. Only the methods without a body are required.
pub(crate) trait Rules: Sync {
    fn spec(&self) -> &'static FamilySpec;

    /// Lists the family's devices, including those that have no driver. It reads only through
    /// `scan`.
    fn discover(&self, scan: &Scan<'_>) -> Vec<Device>;

    /// Lists the remaining devices of a class that several families share. `found` has the devices
    /// that those families have already listed.
    fn discover_others(&self, _scan: &Scan<'_>, _found: &[Device]) -> Vec<Device> {
        Vec::new()
    }

    /// Reports hardware of this family that discovery cannot list. `found` is what it did list.
    fn unlisted(&self, _root: &Root, _found: &[Device]) -> Option<Problem> {
        None
    }

    /// Reads the health files in the device's `sysfs` directory. `None` leaves what discovery
    /// found.
    fn check(&self, _directory: &Entry<'_>, _device: &mut Device) -> Option<Health> {
        None
    }

    /// Reads the versions and error counters in the device's `sysfs` directory, at each scan.
    fn read_vitals(&self, _directory: &Entry<'_>, _device: &mut Device) {}

    /// Reads how the host has set the device up, at each scan and when a NIC's link has changed.
    /// `directory` is its `sysfs`. It wakes no card.
    fn read_settings(&self, _root: &Root, _directory: &Entry<'_>, _device: &mut Device) {}

    /// Whether the device has changed so much since the scan that it must be discovered again.
    fn has_changed(&self, _directory: &Entry<'_>, _device: &Device) -> bool {
        false
    }

    /// What a line of the kernel's log announces, if one of this family's drivers has written it.
    fn read_log(&self, _line: &Line<'_>, _counts: &mut PrintedCounts) -> Vec<Announcement> {
        Vec::new()
    }

    /// Whether a driver is loaded that lets users print any text to the log as the kernel's.
    fn lets_users_log(&self, _root: &Root) -> bool {
        false
    }

    /// What the family's runtime announces in that way. It must be no fault by itself.
    fn read_users_log(&self, _text: &str) -> Option<Announcement> {
        None
    }

    /// Fills in the `processes` of this family's devices from the driver's files.
    fn find_users(&self, _root: &Root, _devices: &mut [Device]) {}

    /// Reads what a card is doing, and gives a sample for each of `devices`, which are the card or
    /// its partitions. `directory` is their `sysfs`. It is not called for a card that is suspended.
    fn sample(
        &self,
        _sampling: &Sampling<'_>,
        _directory: &Entry<'_>,
        _devices: &[&Device],
    ) -> Vec<Sample> {
        Vec::new()
    }

    /// Where the samples of this family's devices come from, beside its files.
    fn sample_source(&self) -> SampleSource {
        SampleSource::Files
    }

    /// Whether [`Self::check`] calls a device healthy only if the device has answered. A poll then
    /// needs no separate check that the device is present.
    fn health_shows_presence(&self) -> bool {
        false
    }

    /// What an operator can do about an incomplete device, where the family has better advice than
    /// to load the driver.
    fn repair_advice(&self, _device: &Device) -> Option<String> {
        None
    }

    /// The self-tests that [`Self::open_for_tests`] can run on a device.
    fn test_suite(&self, _device: &Device) -> Option<TestSuite> {
        None
    }

    /// Opens devices through the family's library, or through `library` in its place.
    fn open_for_tests(
        &self,
        _devices: &[Device],
        _library: Option<&Path>,
    ) -> Tested<Box<dyn Tester>> {
        Err(TestError::Skipped("it has no built-in test".to_owned()))
    }

    /// The vendor's own command for a report on its devices. It prints the report, or writes it
    /// into the folder in which it runs.
    fn vendor_report(&self, _device: &Device) -> Option<&'static [&'static str]> {
        None
    }

    /// The ways to reset the device's card, the best first. With none, it takes a reboot.
    fn reset_methods(&self, _device: &Device, _scope: &ResetScope) -> Vec<ResetMethod> {
        Vec::new()
    }

    /// Adds the other cards that a reset of the device's card hits.
    fn widen_reset(&self, _device: &Device, _inventory: &Inventory, _scope: &mut ResetScope) {}

    /// The vendor's daemons that keep a device open while no job uses it.
    fn vendor_daemons(&self) -> &'static [&'static str] {
        &[]
    }

    /// Removes what identifies the machine from the text of a file that discovery reads. `None`
    /// leaves the file as it is. `alias` gives each distinct secret a number.
    fn anonymise(
        &self,
        _file_name: &str,
        _text: &str,
        _alias: &mut dyn FnMut(&str) -> usize,
    ) -> Option<String> {
        None
    }

    /// The vendor's own resource name for such a device, as `domain/name`.
    fn resource_name(&self, device: &Device) -> String;

    /// The vendor's own resource name for one of a device's units, as `domain/name`.
    fn unit_resource_name(&self) -> Option<&'static str> {
        None
    }

    /// The labels that the vendor's own labeller would give the node.
    fn vendor_labels(&self, _labelling: &Labelling<'_>) -> Labels {
        Vec::new()
    }

    /// The name of the group of devices, on this node and others, to which direct links join this
    /// device.
    fn clique(&self, _device: &Device) -> Option<String> {
        None
    }

    /// What the vendor's own tools call the device, where that is known.
    fn vendor_id(&self, _device: &Device) -> Option<String> {
        None
    }

    /// The host's files that a container needs beside the device files. `None` where an image
    /// brings its own.
    fn driver_files(&self, _root: &Root, _device: &Device) -> Option<Vec<Mount>> {
        None
    }

    /// The variables that lead programs to the files of [`Self::driver_files`].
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

    /// The variables that make the runtime count in the order that [`Self::index_variable`] relies
    /// on.
    fn order_variables(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// Adds the variables that must accompany an index variable which a scheduler has set.
    fn complete_indices(&self, _inherited: &Inherited<'_>, environment: &mut Environment) {
        environment.set_all(self.order_variables());
    }

    /// Those of a caller's variables that change what [`Self::expose`] writes.
    fn preferences(&self, _inherited: &Inherited<'_>) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Makes the held devices the only ones that the family's runtime uses.
    fn expose(&self, view: &View<'_>, environment: &mut Environment);

    /// The devices that a caller's inherited variables leave visible. `None` means no limit.
    fn inherit(&self, _inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        None
    }

    /// Why the inherited variables could mean other devices than [`Self::inherit`] takes them for,
    /// and the remedy.
    fn ambiguity(&self, _inherited: &Inherited<'_>) -> Option<String> {
        None
    }
}

/// Describes a process that has a device open. One that has gone has no user and no command.
pub(super) fn process_holder(root: &Root, pid: u32) -> Holder {
    let status_file = root.proc(format_args!("{pid}/status"));
    let status = status_file.contents().unwrap_or_default();

    Holder {
        uid: real_uid(&status),
        pid: Some(pid),
        command: text::field(&status, ':', "Name").map(str::to_owned),
        ..Holder::new(HolderKind::Process, pid.to_string())
    }
}

/// The first of the four user ids in the text of `/proc/PID/status`.
fn real_uid(status: &str) -> Option<u32> {
    let uids = text::field(status, ':', "Uid")?;
    uids.split_whitespace().next()?.parse().ok()
}

/// The health of a device whose health file could not be read, or held a value that the driver
/// would not write.
pub(super) fn unreadable(what: &str, result: &io::Result<String>) -> Health {
    match result {
        Ok(_) => Health::unknown(format!("{what} is garbled")),
        Err(error) => Health::unknown(format!("cannot read {what}: {error}")),
    }
}

/// The address of function 0 in the same slot. All the functions of a card have the same one.
pub(super) fn first_function(address: PciAddress) -> PciAddress {
    PciAddress {
        function: 0,
        ..address
    }
}

/// Adds up the counters of a device's parts. There is no sum if there are no parts, or if one
/// part's counter is unknown, because the sum would then be too small.
pub(super) fn complete_sum(counters: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    let counters: Vec<u64> = counters.into_iter().collect::<Option<_>>()?;
    counters.into_iter().reduce(u64::saturating_add)
}
