//! The uevents that the kernel sends while it recovers from an uncorrected PCIe error
//! (`drivers/pci/pcie/err.c`). They do not say whether the error was fatal. The counters do, since
//! the kernel counts an error before it starts to recover.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::kernel::pci::aer;
use crate::kernel::pci::function::function_directory;
use crate::model::announcement::{Announcement, Subject, Verdict};
use crate::model::fault::{FaultSource, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::pci::PciAddress;
use crate::model::problem::ProblemCode;
use crate::root::Root;

/// One error brings a uevent for each function below its link. They come within this time of each
/// other.
const BURST_GAP: Duration = Duration::from_secs(30);

/// The value of a uevent's `ERROR_EVENT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
pub enum RecoveryStep {
    #[strum(serialize = "BEGIN_RECOVERY")]
    Begun,
    #[strum(serialize = "SUCCESSFUL_RECOVERY")]
    Succeeded,
    #[strum(serialize = "FAILED_RECOVERY")]
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Severity {
    Fatal,
    NonFatal,
}

/// A function's uncorrected errors. A root port's include those that it has been told of.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    fatal: u64,
    nonfatal: u64,
}

/// Turns those uevents into announcements.
#[derive(Debug)]
pub struct RecoveryWatch {
    root: Root,
    /// As they were at the last uevent below the same root port.
    tallies: HashMap<PciAddress, Tally>,
    /// The last error below each root port, and when its last uevent came.
    last_errors: HashMap<PciAddress, (Severity, Instant)>,
    /// The functions whose recovery has begun and not ended.
    recovering: HashMap<PciAddress, Severity>,
}

impl RecoveryWatch {
    /// Reads the counters, so that earlier errors are not taken for the next one.
    pub fn new(root: Root) -> Self {
        let mut tallies = HashMap::new();
        for function in root.sys("bus/pci/devices").list_unsorted() {
            if let Ok(address) = function.name().parse() {
                tallies.insert(address, read_tally(&root, address));
            }
        }
        Self {
            root,
            tallies,
            last_errors: HashMap::new(),
            recovering: HashMap::new(),
        }
    }

    /// `devpath` is the function's path in sysfs, as the uevent gives it.
    pub fn judge(
        &mut self,
        devpath: &str,
        step: RecoveryStep,
        now: Instant,
    ) -> Option<Announcement> {
        let path: Vec<PciAddress> = devpath
            .rsplit('/')
            .map_while(|part| part.parse().ok())
            .collect();
        let (&function, &root_port) = (path.first()?, path.last()?);

        let severity = self.severity(function, root_port, step, now);
        self.last_errors.insert(root_port, (severity, now));
        if step == RecoveryStep::Begun {
            self.recovering.insert(function, severity);
        }
        announce(function, step, severity)
    }

    fn severity(
        &mut self,
        function: PciAddress,
        root_port: PciAddress,
        step: RecoveryStep,
        now: Instant,
    ) -> Severity {
        // Newer counts are left for the uevents of their own error.
        if let Some(severity) = self.recovering.remove(&function)
            && step != RecoveryStep::Begun
        {
            return severity;
        }
        if let Some(severity) = self.new_errors_below(root_port) {
            return severity;
        }
        match self.last_errors.get(&root_port) {
            Some(&(severity, time)) if now.saturating_duration_since(time) < BURST_GAP => severity,
            // An error that a port has contained is counted nowhere, and has cut the link.
            _ => Severity::Fatal,
        }
    }

    /// The worst of the errors that have been counted since the last call.
    fn new_errors_below(&mut self, root_port: PciAddress) -> Option<Severity> {
        let mut worst = None;
        for address in aer::subtree(&self.root, root_port) {
            let tally = read_tally(&self.root, address);
            let earlier = self.tallies.insert(address, tally).unwrap_or_default();
            if tally.fatal > earlier.fatal {
                worst = Some(Severity::Fatal);
            } else if tally.nonfatal > earlier.nonfatal {
                worst.get_or_insert(Severity::NonFatal);
            }
        }
        worst
    }
}

fn read_tally(root: &Root, address: PciAddress) -> Tally {
    let function = function_directory(root, address);
    let count = |severity| {
        aer::total(&function, severity).saturating_add(aer::messages(&function, severity))
    };
    Tally {
        fatal: count("fatal"),
        nonfatal: count("nonfatal"),
    }
}

fn announce(function: PciAddress, step: RecoveryStep, severity: Severity) -> Option<Announcement> {
    let (verdict, reason) = match (severity, step) {
        (Severity::Fatal, RecoveryStep::Begun) => (
            Verdict::Recovering,
            "the kernel is recovering it from a fatal PCIe error",
        ),
        (Severity::Fatal, RecoveryStep::Succeeded) => (
            Verdict::Recovered,
            "the kernel has recovered it from a fatal PCIe error",
        ),
        (Severity::Fatal, RecoveryStep::Failed) => (
            Verdict::Fault(Remedy::Reboot),
            "the kernel could not recover it from a fatal PCIe error",
        ),
        // The link was not reset. Such a recovery fails for any driver that has no error handler.
        (Severity::NonFatal, RecoveryStep::Failed) => (
            Verdict::Warning(ProblemCode::Errors),
            "its PCIe path has had a non-fatal error",
        ),
        (Severity::NonFatal, RecoveryStep::Begun | RecoveryStep::Succeeded) => return None,
    };
    Some(Announcement {
        subject: Subject::Path(function),
        code: FaultCode::PcieFatal,
        source: FaultSource::Kernel,
        reason: reason.to_owned(),
        verdict,
    })
}

#[cfg(test)]
mod tests {
    use super::RecoveryStep::*;
    use super::*;
    use crate::demo;
    use crate::root::tree::{Item, Tree};
    use crate::scan::scan;

    const FAULT: Option<Verdict> = Some(Verdict::Fault(Remedy::Reboot));
    const WARNING: Option<Verdict> = Some(Verdict::Warning(ProblemCode::Errors));

    /// A GPU behind a switch, whose root port has been told of one fatal error long ago.
    struct Bed {
        tree: Tree,
        devpath: String,
        watch: RecoveryWatch,
        now: Instant,
    }

    impl Bed {
        fn new() -> Self {
            let tree = demo::tree("h100").unwrap();
            let gpu = &scan(&tree.clone().into(), None).devices[0];
            let mut bed = Self {
                devpath: format!("/devices/{}", gpu.pci_path.as_ref().unwrap()),
                watch: RecoveryWatch::new(tree.clone().into()),
                tree,
                now: Instant::now(),
            };
            bed.count_at_root_port("fatal", 1);
            bed.watch = RecoveryWatch::new(bed.tree.clone().into());
            bed
        }

        fn write(&mut self, path: &str, text: &str) {
            self.tree.insert(path, Item::File(text.into()));
            self.watch.root = self.tree.clone().into();
        }

        fn count_at_root_port(&mut self, severity: &str, count: u64) {
            let port: Vec<&str> = self.devpath.split('/').take(4).collect();
            let path = format!("/sys{}/aer_rootport_total_err_{severity}", port.join("/"));
            self.write(&path, &count.to_string());
        }

        fn verdict_after(&mut self, seconds: u64, step: RecoveryStep) -> Option<Verdict> {
            self.now += Duration::from_secs(seconds);
            let announcement = self.watch.judge(&self.devpath, step, self.now)?;
            Some(announcement.verdict)
        }
    }

    #[test]
    fn a_failed_recovery_is_judged_by_the_error_that_is_new() {
        let mut bed = Bed::new();
        bed.count_at_root_port("nonfatal", 1);
        assert_eq!(bed.verdict_after(0, Failed), WARNING);
        assert_eq!(bed.verdict_after(1, Failed), WARNING);

        bed.count_at_root_port("fatal", 2);
        assert_eq!(bed.verdict_after(1, Failed), FAULT);

        let file = format!("/sys{}/aer_dev_nonfatal", bed.devpath);
        bed.write(&file, "UnsupReq 1\nTOTAL_ERR_NONFATAL 1\n");
        assert_eq!(bed.verdict_after(1, Failed), WARNING);
        assert_eq!(bed.verdict_after(3600, Failed), FAULT);
    }

    #[test]
    fn a_recovery_ends_as_the_error_that_began_it() {
        let mut bed = Bed::new();
        bed.count_at_root_port("fatal", 2);
        assert_eq!(bed.verdict_after(0, Begun), Some(Verdict::Recovering));
        assert_eq!(bed.verdict_after(1, Succeeded), Some(Verdict::Recovered));

        bed.count_at_root_port("nonfatal", 1);
        assert_eq!(bed.verdict_after(1, Begun), None);
        assert_eq!(bed.verdict_after(3600, Failed), WARNING);
    }
}
