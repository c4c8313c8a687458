//! Which faults the PCI bus shows, whatever a device's driver says.

use crate::model::fault::{Check, Counts, Fault, FaultSource, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::pci::PciAddress;
use crate::model::vitals::{AER_FATAL, Vitals};
use crate::text;

const CLEARS_ON_ANSWER: &str = "it answers again";

/// What a function's config space says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Answering,
    /// It sleeps, or the read has failed.
    Unknown,
    /// It has stopped answering so recently that it may be in a reset.
    JustSilent,
    OffBus,
}

/// What has become of an NVSwitch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(crate) enum SwitchLoss {
    #[strum(to_string = "is gone")]
    Gone,
    #[strum(to_string = "has fallen off the PCIe bus")]
    OffBus,
    #[strum(to_string = "has no driver, though the others have")]
    Unbound,
}

fn bus_fault(code: FaultCode, remedy: Remedy, reason: impl Into<String>, clears: &str) -> Fault {
    Fault::new(code, remedy, reason, clears).found_by(Check::Bus)
}

pub(crate) fn of_presence(presence: Presence) -> Option<Fault> {
    match presence {
        Presence::Answering | Presence::Unknown => None,
        Presence::JustSilent => Some(bus_fault(
            FaultCode::Resetting,
            Remedy::Wait,
            "it has just stopped answering on the PCIe bus, and may be in a reset",
            CLEARS_ON_ANSWER,
        )),
        Presence::OffBus => Some(bus_fault(
            FaultCode::OffBus,
            Remedy::Reboot,
            "it has fallen off the PCIe bus: its config space reads as all ones",
            CLEARS_ON_ANSWER,
        )),
    }
}

/// The kernel answers a fatal error by resetting the link, and with it all that is below.
pub(crate) fn of_errors(vitals: &Vitals) -> Option<Fault> {
    let mut counts = Counts::new();
    let mut places = Vec::new();
    if let Some(&count) = vitals.errors.get(AER_FATAL) {
        counts.insert(AER_FATAL.to_owned(), count);
        places.push(format!("its PCIe link has had {}", fatal_errors(count)));
    }
    for (bridge, errors) in &vitals.bridge_errors {
        if let Some(&count) = errors.get(AER_FATAL) {
            counts.insert(format!("{AER_FATAL} at {bridge}"), count);
            places.push(format!(
                "the PCIe bridge {bridge} above it has had {}",
                fatal_errors(count)
            ));
        }
    }

    if counts.is_empty() {
        return None;
    }
    let reason = places.join("; ");
    let fault = bus_fault(
        FaultCode::PcieFatal,
        Remedy::Reboot,
        reason,
        "the node reboots",
    );
    Some(fault.counted(counts))
}

fn fatal_errors(count: u64) -> String {
    text::counted(usize::try_from(count).unwrap_or(usize::MAX), "fatal error")
}

/// The fault of each GPU that depends on these switches. An operator can accept their loss.
pub(crate) fn of_switches(lost: &[(PciAddress, SwitchLoss)]) -> Option<Fault> {
    if lost.is_empty() {
        return None;
    }

    let mut counts = Counts::new();
    let mut reasons = Vec::new();
    for (address, loss) in lost {
        counts.insert(format!("lost at {address}"), 1);
        reasons.push(format!("the NVSwitch {address} {loss}"));
    }
    let reason = reasons.join("; ");
    let fault = bus_fault(
        FaultCode::NvswitchLost,
        Remedy::Reboot,
        reason,
        "the switch returns",
    );

    // No file shows that a switch has gone, so a snapshot must record the fault itself.
    if lost.iter().any(|&(_, loss)| loss == SwitchLoss::Gone) {
        return Some(fault.with_source(FaultSource::Agent).counted(counts));
    }
    Some(fault.counted(counts))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::vitals::{AER_FATAL_BELOW, AER_NONFATAL};

    fn counters_behind_fault(own: &str, above: &str) -> Option<Vec<String>> {
        let bridge = "0000:00:01.0".parse().unwrap();
        let vitals = Vitals {
            errors: [(own.to_owned(), 1)].into(),
            bridge_errors: [(bridge, [(above.to_owned(), 2)].into())].into(),
            ..Vitals::default()
        };
        of_errors(&vitals).map(|fault| fault.counts.into_keys().collect())
    }

    #[test]
    fn only_a_fatal_error_on_the_devices_own_path_is_a_fault() {
        assert_eq!(counters_behind_fault(AER_NONFATAL, AER_NONFATAL), None);
        assert_eq!(counters_behind_fault(AER_NONFATAL, AER_FATAL_BELOW), None);
        assert_eq!(
            counters_behind_fault(AER_FATAL, AER_FATAL).unwrap(),
            ["aer_fatal", "aer_fatal at 0000:00:01.0"]
        );
    }

    #[test]
    fn a_card_that_may_be_in_a_reset_calls_for_no_reboot() {
        let remedy = |presence| of_presence(presence).map(|fault| fault.remedy);
        assert_eq!(remedy(Presence::Unknown), None);
        assert_eq!(remedy(Presence::JustSilent), Some(Remedy::Wait));
        assert_eq!(remedy(Presence::OffBus), Some(Remedy::Reboot));
    }
}
