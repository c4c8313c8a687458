//! The lines that mlx5 and EFA write to the kernel's log.

use crate::family::verbs::spec::SPEC;
use crate::kernel::log::line::{Line, Meaning, after, begins, without};
use crate::model::announcement::{Announcement, Verdict};
use crate::model::fault::Remedy;
use crate::model::fault_code::FaultCode;
use crate::model::problem::ProblemCode;

const RECOVERY_FAILURES: [&str; 3] = [
    "health recovery failed",
    "health recovery flow aborted",
    "Driver is in error state. Unloading",
];
const HARDWARE_ERRORS: [&str; 2] = [
    "synd * unrecoverable hardware error",
    "Health issue observed, unrecoverable hardware error",
];
const COMMAND_TIMEOUTS: [&str; 2] = [
    "* timeout. Will cause a leak of a command resource",
    "* Async, timeout. Will cause a leak of a command resource",
];
const QUEUE_TIMEOUTS: [&str; 2] = ["TX timeout detected", "RX timeout on channel"];

const EFA_SILENCES: [&str; 2] = [
    "The device didn't send any completion for admin cmd",
    "Wait for completion (polling) timeout",
];
const EFA_CLOSURES: [&str; 2] = [
    "The device sent a completion but the driver didn't receive any MSI-X interrupt",
    "Admin queue is closed",
];

pub(super) fn read(line: &Line<'_>) -> Vec<Announcement> {
    let meanings = match (line.driver, line.device_name) {
        ("mlx5_core", None) => mlx5_meanings(without_origin(line.message)),
        ("efa", None) => Vec::from_iter(efa_meaning(line.message)),
        _ => return Vec::new(),
    };
    meanings
        .into_iter()
        .filter_map(|meaning| meaning.about_card(line.pci, SPEC.family))
        .collect()
}

/// Most of mlx5's messages begin with where they come from: `poll_health:825:(pid 0): `.
fn without_origin(message: &str) -> &str {
    let after_function = message.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
    let rest = after(":#:", after_function).unwrap_or(message);
    without(rest, &["(pid #):", "INFO: ", "cmd[#]: "])
}

fn mlx5_meanings(message: &str) -> Vec<Meaning> {
    if begins(message, &["health recovery succeeded"]) {
        let reason = "the driver has recovered it";
        return vec![
            Meaning::new(FaultCode::Resetting, Verdict::Recovered, reason),
            Meaning::new(FaultCode::Firmware, Verdict::Recovered, reason),
            Meaning::new(FaultCode::ResetFailed, Verdict::Recovered, reason),
        ];
    }
    Vec::from_iter(mlx5_meaning(message))
}

fn mlx5_meaning(message: &str) -> Option<Meaning> {
    let meaning = if begins(message, &["Fatal error # detected"]) {
        let reason = "its firmware has had a fatal error, and the driver is recovering it";
        Meaning::new(FaultCode::Resetting, Verdict::Recovering, reason)
    } else if begins(message, &["device's health compromised"]) {
        // The driver only reports this. It starts no recovery unless a fatal error follows.
        let reason = "its firmware's heartbeat has stopped";
        Meaning::fault(FaultCode::Firmware, Remedy::Reset, reason)
    } else if begins(message, &HARDWARE_ERRORS) {
        let reason = "its firmware reports an unrecoverable hardware error";
        Meaning::fault(FaultCode::Firmware, Remedy::Reset, reason)
    } else if begins(message, &COMMAND_TIMEOUTS) {
        let reason = "its firmware has not answered a command";
        Meaning::fault(FaultCode::Firmware, Remedy::Reset, reason)
    } else if begins(message, &RECOVERY_FAILURES) {
        let reason = "the driver could not recover it";
        Meaning::fault(FaultCode::ResetFailed, Remedy::Reboot, reason)
    } else if begins(message, &["Port module event[error]"]) {
        // If the link is lost too, the port's state shows it.
        let verdict = Verdict::Warning(ProblemCode::LinkRate);
        Meaning::new(FaultCode::Cable, verdict, "its cable reports an error")
    } else if begins(message, &["High temperature on sensors"]) {
        let verdict = Verdict::Warning(ProblemCode::Slowdown);
        Meaning::new(FaultCode::Overheated, verdict, "it is too hot")
    } else if begins(message, &["Detected insufficient power on the PCIe slot"]) {
        // Many sound servers advertise less power than their slots give.
        let reason = "its slot advertises too little power";
        Meaning::new(FaultCode::DriverStatus, Verdict::Notice, reason)
    } else if begins(message, &QUEUE_TIMEOUTS) {
        let reason = "a queue of its network interface timed out";
        Meaning::new(FaultCode::DriverStatus, Verdict::Notice, reason)
    } else {
        return None;
    };
    Some(meaning)
}

/// After any of these, the driver sends the device no more commands.
fn efa_meaning(message: &str) -> Option<Meaning> {
    let (remedy, reason) = if begins(message, &EFA_SILENCES) {
        (Remedy::Replace, "it has not answered a command")
    } else if begins(message, &EFA_CLOSURES) {
        (Remedy::Reboot, "the driver has closed its command queue")
    } else {
        return None;
    };
    Some(Meaning::fault(FaultCode::Firmware, remedy, reason))
}
