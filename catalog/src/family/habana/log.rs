//! The lines that habanalabs writes to the kernel's log. Only a hard reset is logged.

use crate::kernel::log::line::{Line, Meaning, begins};
use crate::kernel::log::record::full_address;
use crate::model::announcement::{Announcement, Subject, Verdict};
use crate::model::device::Numbering;
use crate::model::family::Family;
use crate::model::fault::Remedy;
use crate::model::fault_code::FaultCode;
use crate::text;

const RESET_FAILURES: [&str; 4] = [
    "Failed to reset! Device is NOT usable",
    "Consecutive fatal errors",
    "Consecutive FW fatal errors",
    "Failed to kill all open processes, stopping hard reset",
];

pub(super) fn read(line: &Line<'_>) -> Vec<Announcement> {
    let Some(subject) = subject_of(line) else {
        return Vec::new();
    };

    // Some messages repeat the card's address.
    let message = match line.message.split_once(' ') {
        Some((first, rest)) if full_address(first).is_some() => rest,
        _ => line.message,
    };
    let meanings = meanings_of(message).into_iter();
    meanings.map(|meaning| meaning.about(subject)).collect()
}

/// Older drivers speak for the class device, and not for the PCI function.
fn subject_of(line: &Line<'_>) -> Option<Subject> {
    let name = match (line.driver, line.device_name) {
        ("habanalabs", None) => return Some(Subject::Card(line.pci?)),
        ("habanalabs" | "accel", Some(name)) => name,
        _ => return None,
    };
    let number = text::number_after("hl", name).or_else(|| text::number_after("accel", name))?;
    Some(Subject::Numbered(Family::Habana, Numbering::Index, number))
}

fn meanings_of(message: &str) -> Vec<Meaning> {
    if begins(message, &["Successfully finished resetting"]) {
        let reason = "the driver has reset it";
        return vec![
            Meaning::new(FaultCode::Resetting, Verdict::Recovered, reason),
            Meaning::new(FaultCode::ResetFailed, Verdict::Recovered, reason),
        ];
    }

    let meaning = if begins(message, &["Going to reset device"]) {
        let reason = "the driver is resetting it";
        Meaning::new(FaultCode::Resetting, Verdict::Recovering, reason)
    } else if begins(message, &["Device heartbeat failed"]) {
        let reason = "its heartbeat has stopped, and the driver is resetting it";
        Meaning::new(FaultCode::Resetting, Verdict::Recovering, reason)
    } else if begins(message, &RESET_FAILURES) {
        let reason = "the driver could not reset it";
        Meaning::fault(FaultCode::ResetFailed, Remedy::Reboot, reason)
    } else {
        return Vec::new();
    };
    vec![meaning]
}
