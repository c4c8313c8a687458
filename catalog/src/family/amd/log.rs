//! The lines that amdgpu writes to the kernel's log.

use crate::kernel::log::counts::PrintedCounts;
use crate::kernel::log::line::{Line, Meaning, after, begins, leading_number, without};
use crate::model::announcement::{Announcement, Verdict};
use crate::model::family::Family;
use crate::model::fault::Remedy;
use crate::model::fault_code::FaultCode;
use crate::model::pci::PciAddress;

const RESET_FAILURES: [&str; 5] = [
    "GPU reset(#) failed",
    "GPU reset failed",
    "GPU reset end with ret = -",
    "GPU Recovery Failed",
    "ASIC reset failed with error",
];
const MEMORY_ERRORS: [&str; 3] = [
    "uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected",
    "poison is consumed by client",
    "GPU reset for * RAS poison consumption is issued",
];
const BAD_PAGE_LIMITS: [&str; 2] = [
    "RAS records:# exceed threshold",
    "Saved bad pages # reaches threshold",
];
const SCHEDULER_HANGS: [&str; 3] = [
    "qcm fence wait loop timeout expired",
    "The cp might be in an unrecoverable state",
    "MES might be in unrecoverable state",
];
const PAGE_FAULTS: [&str; 2] = ["[* page fault (", "[* * page fault ("];

pub(super) fn read(line: &Line<'_>, counts: &mut PrintedCounts) -> Vec<Announcement> {
    if line.driver != "amdgpu" || line.device_name.is_some() {
        return Vec::new();
    }

    // `{#}` is the number of a RAS event.
    let message = without(line.message, &["amdgpu: ", "[drm] ", "{#}"]);
    let mut meanings = Vec::new();
    if begins(message, &["GPU reset(#) succeeded"]) {
        for code in [FaultCode::Resetting, FaultCode::ResetFailed] {
            let reason = "the driver has reset it";
            meanings.push(Meaning::new(code, Verdict::Recovered, reason));
        }
    } else if let Some(meaning) = meaning_of(message) {
        meanings.push(meaning);
    } else if has_new_errors(message, line.pci, counts) {
        meanings.push(uncorrectable_error());
    }

    meanings
        .into_iter()
        .filter_map(|meaning| meaning.about_card(line.pci, Family::Amd))
        .collect()
}

fn meaning_of(message: &str) -> Option<Meaning> {
    let meaning = if begins(message, &["GPU reset begin"]) {
        let reason = "the driver is resetting it";
        Meaning::new(FaultCode::Resetting, Verdict::Recovering, reason)
    } else if begins(message, &RESET_FAILURES) {
        let reason = "the driver could not reset it";
        Meaning::fault(FaultCode::ResetFailed, Remedy::Reboot, reason)
    } else if begins(message, &["device lost from bus"]) {
        let reason = "it has fallen off the bus";
        Meaning::fault(FaultCode::OffBus, Remedy::Reboot, reason)
    } else if begins(message, &["Fatal error during GPU init"]) {
        let reason = "the driver could not start it";
        Meaning::fault(FaultCode::InitFailed, Remedy::Reboot, reason)
    } else if begins(message, &MEMORY_ERRORS) {
        uncorrectable_error()
    } else if begins(message, &BAD_PAGE_LIMITS) {
        let reason = "it has more bad pages than the driver allows";
        Meaning::fault(FaultCode::BadPages, Remedy::Replace, reason)
    } else if begins(message, &SCHEDULER_HANGS) {
        // The driver may go on to reset only a queue, and would then announce no end.
        let reason = "its scheduler does not answer";
        Meaning::fault(FaultCode::Firmware, Remedy::Wait, reason)
    } else if begins(message, &["ring * timeout"]) {
        // If the whole card has to be reset, another line says so.
        let reason = "a program's work timed out";
        Meaning::new(FaultCode::ApplicationError, Verdict::Notice, reason)
    } else if begins(message, &PAGE_FAULTS) {
        let reason = "a program's page fault";
        Meaning::new(FaultCode::ApplicationError, Verdict::Notice, reason)
    } else {
        return None;
    };
    Some(meaning)
}

fn uncorrectable_error() -> Meaning {
    let reason = "an uncorrectable hardware error";
    Meaning::fault(FaultCode::Ecc, Remedy::Reset, reason)
}

/// `socket: 1, die: 0, 2 new uncorrectable hardware errors detected in umc block`. With no `new`,
/// the number is a total, which the driver prints each time that its counter is read.
fn has_new_errors(message: &str, card: Option<PciAddress>, counts: &mut PrintedCounts) -> bool {
    let counted = without(message, &["socket: #,", "die: #", ","]);
    let Some((count, rest)) = leading_number(counted) else {
        return false;
    };
    if begins(rest, &[" new uncorrectable hardware errors detected"]) {
        return count > 0;
    }

    let (Some(block), Some(card)) = (after(" uncorrectable hardware errors ", rest), card) else {
        return false;
    };
    let die = &message[..message.len() - counted.len()];
    counts.has_grown(card, format!("{die}{block}"), count)
}
