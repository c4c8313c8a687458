//! What a device's faults mean for a job that has the device, and how the job's user is told.

use devagent_catalog::{Device, Fault, FaultCode, Remedy, text};
use itertools::Itertools;

/// What a fault does to a job that is already running on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    /// The job may run to its end, though the device takes no new one.
    Possible,
    /// The job's work on the device is lost.
    Certain,
}

impl Harm {
    fn of(fault: &Fault) -> Self {
        if fault.remedy == Remedy::Wait {
            return Self::Possible;
        }
        match fault.code {
            FaultCode::Xid(_)
            | FaultCode::Sxid(_)
            | FaultCode::Missing
            | FaultCode::OffBus
            | FaultCode::Lost
            | FaultCode::PcieFatal
            | FaultCode::PcieLinkDown
            | FaultCode::Ecc
            | FaultCode::ResetFailed
            | FaultCode::Firmware
            | FaultCode::DriverStatus
            | FaultCode::NvswitchLost => Self::Certain,
            _ => Self::Possible,
        }
    }
}

/// A device, with the fault that matters most to its job.
#[derive(Clone, Copy)]
pub(super) struct FaultyDevice<'a> {
    pub device: &'a Device,
    pub harm: Harm,
    reason: &'a str,
}

impl<'a> FaultyDevice<'a> {
    /// `None` for a device with no fault. Neither a cordon nor a warning is one.
    pub fn of(device: &'a Device) -> Option<Self> {
        if device.health().awaits_first_answer {
            return None;
        }

        let faults = device.faults();
        let fault = faults
            .iter()
            .find_or_first(|fault| Harm::of(fault) == Harm::Certain)?;
        Some(Self {
            device,
            harm: Harm::of(fault),
            reason: &fault.reason,
        })
    }
}

/// Says what is wrong, as in `gpu0-1: it has fallen off the bus`.
pub(super) fn describe(faulty: &[FaultyDevice<'_>]) -> String {
    let remarks = faulty
        .iter()
        .map(|faulty| (faulty.reason.to_owned(), faulty.device.name.as_str()));
    text::by_remark(remarks)
        .into_iter()
        .map(|(names, reason)| format!("{names}: {reason}"))
        .join("; ")
}

/// The line for a job's output. `advice` says whether to run the job again.
pub(super) fn message(node: &str, faults: &str, advice: &str) -> String {
    text::printable(&format!(
        "devagent: hardware fault on {node}, {faults}. This is not an error in your job. {advice}"
    ))
}
