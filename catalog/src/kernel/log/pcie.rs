//! The lines of the PCI core: AER, DPC and pciehp.
//!
//! An error is logged on the function that found it, and its recovery on the bridge above that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::kernel::log::line::{Line, Meaning, after, begins, without};
use crate::kernel::log::record::full_address;
use crate::model::announcement::{Announcement, Subject, Verdict};
use crate::model::fault::Remedy;
use crate::model::fault_code::FaultCode;
use crate::model::pci::PciAddress;
use crate::model::problem::ProblemCode;

/// Healthy links have a corrected error now and then, so only this many in one window are worth a
/// warning. The kernel may print no more than 10 in 5 s.
const CORRECTED_LIMIT: u32 = 10;
const CORRECTED_WINDOW: Duration = Duration::from_secs(600);
/// Far more than a node has.
const FUNCTION_LIMIT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Severity {
    Correctable,
    NonFatal,
    Fatal,
}

#[derive(Debug, Default)]
pub(crate) struct PcieLog {
    /// The severity of the last error whose recovery has not ended.
    last_severity: Option<Severity>,
    /// The bridges whose links have been taken down for a recovery that has not ended.
    frozen: BTreeSet<PciAddress>,
    corrected: BTreeMap<PciAddress, Window>,
}

#[derive(Debug)]
struct Window {
    start: Duration,
    errors: u32,
}

impl PcieLog {
    pub fn read(&mut self, line: &Line<'_>, uptime: Duration) -> Option<Announcement> {
        let pci = line.pci?;
        let message = without(line.message, &["AER: ", "DPC: ", "pciehp: "]);
        if self.frozen.len() + self.corrected.len() > FUNCTION_LIMIT {
            *self = Self::default();
        }

        // A root port names the source even if that can no longer be asked for the details.
        if let Some((severity, source)) = received_error(message) {
            return Some(
                self.uncorrected(severity, source)?
                    .about(Subject::Path(source)),
            );
        }

        let meaning = if let Some(rest) = message.strip_prefix("PCIe Bus Error: severity=") {
            match severity_of(rest)?.0 {
                Severity::Correctable => self.corrected(pci, uptime),
                severity => self.uncorrected(severity, pci)?,
            }
        } else if let Some(rest) = message.strip_prefix("Slot(") {
            slot_event(rest.split_once("): ")?.1, pci)?
        } else {
            self.recovery(message, pci)?
        };
        Some(meaning.about(Subject::Path(pci)))
    }

    fn corrected(&mut self, pci: PciAddress, uptime: Duration) -> Meaning {
        let new = Window {
            start: uptime,
            errors: 0,
        };
        let window = self.corrected.entry(pci).or_insert(new);
        if uptime.abs_diff(window.start) > CORRECTED_WINDOW {
            window.start = uptime;
            window.errors = 0;
        }
        window.errors = window.errors.saturating_add(1);

        if window.errors < CORRECTED_LIMIT {
            let reason = format!("a correctable PCIe error at {pci}");
            return Meaning::new(FaultCode::PcieError, Verdict::Notice, reason);
        }
        warning(format!("repeated correctable PCIe errors at {pci}"))
    }

    fn uncorrected(&mut self, severity: Severity, pci: PciAddress) -> Option<Meaning> {
        let meaning = match severity {
            Severity::Correctable => return None,
            Severity::NonFatal => warning(format!("a non-fatal PCIe error at {pci}")),
            Severity::Fatal => fatal(format!("a fatal PCIe error at {pci}")),
        };
        self.last_severity = Some(severity);
        Some(meaning)
    }

    fn recovery(&mut self, message: &str, bridge: PciAddress) -> Option<Meaning> {
        // DPC takes the link down whatever the error's severity. AER resets it only for a fatal one.
        if begins(message, &["containment event", "DPC containment event"]) {
            self.frozen.insert(bridge);
            return Some(fatal(format!(
                "the PCIe port {bridge} took its link down to contain an error"
            )));
        }
        let resets = [
            "* Port link has been reset",
            "subordinate device reset failed",
        ];
        if begins(message, &resets) {
            self.frozen.insert(bridge);
            return Some(fatal(format!("a fatal PCIe error at or below {bridge}")));
        }

        let outcome = after("* recovery ", message)?;
        if !begins(message, &["device ", "Device "]) {
            return None;
        }
        let severity = self.last_severity.take();
        let was_frozen = self.frozen.remove(&bridge);

        // A recovery from a non-fatal error resets nothing, so it mends no earlier fault. It fails
        // for any driver that has no handler.
        if outcome == "successful" && (was_frozen || severity == Some(Severity::Fatal)) {
            let reason = format!("the devices below {bridge} have recovered from a PCIe error");
            return Some(Meaning::new(
                FaultCode::PcieFatal,
                Verdict::Recovered,
                reason,
            ));
        }
        if outcome == "failed" && !was_frozen && severity.is_none() {
            return Some(warning(format!(
                "a PCIe error of unknown severity at or below {bridge}"
            )));
        }
        None
    }
}

fn warning(reason: String) -> Meaning {
    let verdict = Verdict::Warning(ProblemCode::Errors);
    Meaning::new(FaultCode::PcieError, verdict, reason)
}

fn fatal(reason: String) -> Meaning {
    Meaning::fault(FaultCode::PcieFatal, Remedy::Reboot, reason)
}

/// The severity that `text` begins with, and the rest. Older kernels say `Corrected`.
fn severity_of(text: &str) -> Option<(Severity, &str)> {
    const WORDS: [(&str, Severity); 6] = [
        ("Correctable", Severity::Correctable),
        ("Corrected", Severity::Correctable),
        ("Uncorrectable (Non-Fatal)", Severity::NonFatal),
        ("Uncorrected (Non-Fatal)", Severity::NonFatal),
        ("Uncorrectable (Fatal)", Severity::Fatal),
        ("Uncorrected (Fatal)", Severity::Fatal),
    ];
    for (words, severity) in WORDS {
        if let Some(rest) = text.strip_prefix(words) {
            return Some((severity, rest));
        }
    }
    None
}

/// `Multiple Uncorrected (Fatal) error received: 0000:3b:00.0`
fn received_error(message: &str) -> Option<(Severity, PciAddress)> {
    let (severity, rest) = severity_of(without(message, &["Multiple "]))?;
    let source = after(" error message received from ", rest)
        .or_else(|| after(" error received: ", rest))?;
    Some((severity, full_address(source.split(' ').next()?)?))
}

fn slot_event(event: &str, port: PciAddress) -> Option<Meaning> {
    let lost = Verdict::Fault(Remedy::Inspect);
    let (verdict, what) = match event {
        "Link Down" => (lost, "has lost its link"),
        "Card not present" => (lost, "has lost its card"),
        "Power fault" => (lost, "has a power fault"),
        // If a slot has a power switch, only the card is announced.
        "Link Up" | "Card present" => (Verdict::Recovered, "has its card again"),
        _ => return None,
    };
    let reason = format!("the PCIe slot at {port} {what}");
    Some(Meaning::new(FaultCode::PcieLinkDown, verdict, reason))
}
