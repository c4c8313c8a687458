//! A device's health files: its unhealthy components, its last reset and its ECC counters.

use std::io::{self, ErrorKind};

use crate::family::rules::unreadable;
use crate::model::fault::{Counts, Fault, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::health::Health;
use crate::root::Entry;
use crate::text;

// Drivers of different versions keep these files in different places.
const COMPONENT_FILES: [&str; 2] = [
    "health_status/unhealthy_components",
    "stats/hardware/health_status/unhealthy_components",
];
pub(super) const RESET_FILES: [&str; 2] = ["ctrl/reset", "reset"];

// The values of a reset file.
const RESET_RUNNING: &str = "0";
pub(super) const RESET_SUCCEEDED: &str = "1";
const RESET_FAILED: &str = "2";

const UNREPAIRABLE_ERRORS: &str = "mem_ecc_uncorrected";

/// Each ECC counter's file, and what a message calls one of its errors.
const ECC_COUNTERS: [(&str, &str); 3] = [
    (UNREPAIRABLE_ERRORS, "uncorrected memory error"),
    ("mem_ecc_repairable_uncorrected", "repairable memory error"),
    ("sram_ecc_uncorrected", "uncorrected SRAM error"),
];

pub(super) fn check(directory: &Entry<'_>) -> Health {
    // A file that cannot be read makes the health unknown, unless another file shows a fault.
    let mut unknown = None;
    let mut faults = Vec::new();

    if let Some(components) = read_first(directory, &COMPONENT_FILES) {
        match components.as_deref() {
            Ok("") => {}
            Ok(list) if is_component_list(list) => {
                let reason = format!("the driver reports unhealthy: {list}");
                faults.push(Fault::new(
                    FaultCode::DriverStatus,
                    Remedy::Reset,
                    reason,
                    "the driver reports none",
                ));
            }
            _ => unknown = Some(unreadable("unhealthy_components", &components)),
        }
    }

    let mut is_resetting = false;
    if let Some(state) = read_first(directory, &RESET_FILES) {
        match state.as_deref() {
            Ok(RESET_RUNNING) => is_resetting = true,
            Ok(RESET_SUCCEEDED) => {}
            Ok(RESET_FAILED) => {
                faults.push(Fault::new(
                    FaultCode::ResetFailed,
                    Remedy::Reboot,
                    "its last reset failed",
                    "a reset succeeds",
                ));
            }
            _ => unknown = Some(unreadable("its reset state", &state)),
        }
    }

    let ecc = EccCounters::read(directory);
    if !ecc.descriptions.is_empty() {
        let reason = format!("ECC: {}", ecc.descriptions.join(", "));
        let fault = Fault::new(
            FaultCode::Ecc,
            ecc_remedy(&ecc.counts),
            reason,
            "the counters return to 0",
        );
        faults.push(fault.counted(ecc.counts));
    }

    if !faults.is_empty() {
        return Health::of_faults(faults);
    }
    if let Some(unknown) = ecc.unknown.or(unknown) {
        return unknown;
    }
    if is_resetting {
        return Health::routine("resetting");
    }
    Health::healthy_with_zeroes(ecc.zeroes)
}

/// AWS has the instance replaced after an uncorrected error in memory that it cannot repair.
fn ecc_remedy(counts: &Counts) -> Remedy {
    if counts.contains_key(UNREPAIRABLE_ERRORS) {
        Remedy::Replace
    } else {
        Remedy::Reboot
    }
}

fn is_component_list(text: &str) -> bool {
    text.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"_, ".contains(&byte))
}

#[derive(Default)]
struct EccCounters {
    /// The counters that are above 0.
    counts: Counts,
    /// A phrase for each of `counts`, such as `2 uncorrected memory errors`.
    descriptions: Vec<String>,
    /// The names of the counters that are at 0.
    zeroes: Vec<String>,
    /// The health that results from the last counter that could not be read.
    unknown: Option<Health>,
}

impl EccCounters {
    fn read(directory: &Entry<'_>) -> Self {
        let mut ecc = Self::default();
        for (file, noun) in ECC_COUNTERS {
            let path = format!("stats/hardware/{file}");
            let Some(result) = read_first(directory, &[&path]) else {
                continue;
            };

            match result.as_deref().map(str::parse::<usize>) {
                Ok(Ok(0)) => ecc.zeroes.push(file.to_owned()),
                Ok(Ok(count)) => {
                    ecc.descriptions.push(text::counted(count, noun));
                    ecc.counts.insert(file.to_owned(), count as u64);
                }
                _ => ecc.unknown = Some(unreadable(file, &result)),
            }
        }
        ecc
    }
}

/// Reads the first of these files that is available. A file that this version of the driver does
/// not have, or shows only to root, says nothing about the device's health.
fn read_first(directory: &Entry<'_>, files: &[&str]) -> Option<io::Result<String>> {
    for file in files {
        match directory.join(file).read() {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::PermissionDenied
                ) => {}
            result => return Some(result),
        }
    }
    None
}
