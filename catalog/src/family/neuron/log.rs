//! The hardware errors that Neuron's runtime writes to the kernel's log.
//!
//! It does so through an ioctl that prints any text for whoever can open a device. Such a line is
//! therefore only a reason to look at sysfs.

use crate::kernel::log::line::{Meaning, leading_number};
use crate::model::announcement::{Announcement, Subject, Verdict};
use crate::model::device::Numbering;
use crate::model::family::Family;
use crate::model::fault::Remedy;
use crate::model::fault_code::FaultCode;

/// `NEURON_HW_ERR=KIND instance-id=… nd-id=0 nc-id=0 serial-num=… action=TERMINATE_INSTANCE`
pub(super) fn read(text: &str) -> Option<Announcement> {
    let mut words = text.strip_prefix("NEURON_HW_ERR=")?.split(' ');
    let (code, reason) = match words.next()? {
        "SRAM_UNCORRECTABLE_ERROR" => (FaultCode::Ecc, "an uncorrectable SRAM error"),
        "HBM_UNCORRECTABLE_ERROR" => (FaultCode::Ecc, "an uncorrectable memory error"),
        "NC_UNCORRECTABLE_ERROR" => (FaultCode::Ecc, "an uncorrectable error of a core"),
        "DMA_ERROR" => (FaultCode::DriverStatus, "a DMA error"),
        _ => (FaultCode::DriverStatus, "a hardware error"),
    };

    let mut number = None;
    let mut remedy = Remedy::Reboot;
    for word in words {
        if let Some(id) = word.strip_prefix("nd-id=") {
            number = leading_number(id).map(|(number, _)| number);
        } else if word == "action=TERMINATE_INSTANCE" {
            remedy = Remedy::Replace;
        }
    }

    let reason = format!("the runtime reports {reason}");
    let Some(number) = number else {
        return Meaning::fault(code, remedy, reason).about_card(None, Family::Neuron);
    };
    let subject = Subject::Numbered(Family::Neuron, Numbering::Index, number);
    Some(Meaning::new(code, Verdict::IfConfirmed(remedy), reason).about(subject))
}
