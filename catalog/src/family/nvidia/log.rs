//! The lines that NVIDIA's GPU and NVSwitch drivers write to the kernel's log.

use crate::family::nvidia::xid;
use crate::kernel::log::line::{Line, Meaning, after, begins, leading_number, without};
use crate::kernel::log::record::full_address;
use crate::model::announcement::{Announcement, Subject, Verdict};
use crate::model::family::Family;
use crate::model::fault::Remedy;
use crate::model::fault_code::FaultCode;
use crate::model::pci::PciAddress;

const XID_OFF_BUS: u32 = 79;
const XID_GSP_TIMEOUT: u32 = 119;
/// The statuses for no memory and for a signal. A program can make a sound GPU's start end so.
const CALLERS_FAILURES: [&str; 2] = ["0x51", "0x64"];

pub(super) fn read(line: &Line<'_>) -> Option<Announcement> {
    if line.device_name.is_some() {
        return None;
    }
    if after("nvidia-nvswitch#", line.driver) == Some("") {
        return read_sxid(line.message);
    }
    if line.driver != "NVRM" {
        return None;
    }

    let message = line.message;
    if let Some(rest) = message.strip_prefix("Xid (") {
        return read_xid(rest);
    }
    if let Some(rest) = message.strip_prefix("GPU ") {
        return read_gpu_message(rest);
    }
    if let Some(rest) = message.strip_prefix("The NVIDIA GPU ") {
        // Of the messages that begin so, only the one about a GPU that has fallen off the bus ends
        // its first line after the address.
        let pci = full_address(rest.split("\\x0a").next()?)?;
        return Some(as_xid(XID_OFF_BUS, pci));
    }
    if let Some(rest) = message.strip_prefix("Rate limiting GSP RPC error prints for GPU at ") {
        return Some(as_xid(XID_GSP_TIMEOUT, address(rest.split(' ').next()?)?));
    }

    let link_failures = [
        "knvlinkDiscoverPostRxDetLinks* Getting peer#'s postRxDetLinkMask failed",
        "knvlinkUpdatePostRxDetectLinkMask* Failed to update Rx Detect Link mask",
    ];
    if begins(without(message, &["GPU# "]), &link_failures) {
        let reason = "the driver cannot train a GPU's NVLinks";
        return Meaning::fault(FaultCode::PeerLinks, Remedy::Reboot, reason)
            .about_card(None, Family::Nvidia);
    }
    None
}

fn as_xid(xid: u32, pci: PciAddress) -> Announcement {
    xid::logged(xid, pci, None, "")
}

/// The driver may put `PCI:` before an address, and may leave its function out.
fn address(text: &str) -> Option<PciAddress> {
    let text = without(text, &["PCI:"]);
    full_address(text).or_else(|| full_address(&format!("{text}.0")))
}

/// `PCI:0000:3b:00 GPU-I:05): 94, pid=7, name=python, details`
fn read_xid(text: &str) -> Option<Announcement> {
    let (place, rest) = text.split_once("): ")?;
    let mut parts = place.split(' ');
    let pci = address(parts.next()?)?;
    let gpu_instance = match parts.next() {
        Some(part) => Some(leading_number(part.strip_prefix("GPU-I:")?)?.0),
        None => None,
    };
    let (number, rest) = leading_number(rest)?;

    // A comma follows the process's name, so all after the last comma is the driver's own.
    let (_, details) = rest.rsplit_once(',')?;
    Some(xid::logged(number, pci, gpu_instance, details.trim_start()))
}

/// `0000:3b:00.0: RmInitAdapter failed! (0x23:0x65:1438)`
fn read_gpu_message(text: &str) -> Option<Announcement> {
    let (place, message) = without(text, &["at "]).split_once(' ')?;
    let pci = address(place.trim_end_matches(':'))?;
    if begins(without(message, &["GPU "]), &["has fallen off the bus"]) {
        return Some(as_xid(XID_OFF_BUS, pci));
    }

    let statuses = message.strip_prefix("RmInitAdapter failed!")?;
    let verdict = match statuses.split(':').nth(1) {
        Some(status) if CALLERS_FAILURES.contains(&status) => Verdict::Notice,
        _ => Verdict::Fault(Remedy::Reboot),
    };
    let reason = "the driver could not start it (RmInitAdapter)";
    Some(Meaning::new(FaultCode::InitFailed, verdict, reason).about(Subject::Card(pci)))
}

/// `SXid (PCI:0000:05:00.0): 20034, Fatal, details`. The lines after it have no severity.
fn read_sxid(message: &str) -> Option<Announcement> {
    let (place, rest) = message.strip_prefix("SXid (")?.split_once("): ")?;
    let switch = address(place)?;
    let (sxid, rest) = leading_number(rest)?;

    let (verdict, severity) = if begins(rest, &[", Fatal"]) {
        let remedy = match sxid {
            10003 | 12020 | 22003 | 22011 | 23001..=23017 => Remedy::Reboot,
            _ => Remedy::Reset,
        };
        (Verdict::Fault(remedy), "fatal")
    } else if begins(rest, &[", Non-fatal", ", Correctable"]) {
        (Verdict::Notice, "non-fatal")
    } else {
        return None;
    };

    let reason = format!("SXID {sxid}: a {severity} error of the NVSwitch {switch}");
    Some(Meaning::new(FaultCode::Sxid(sxid), verdict, reason).about(Subject::SwitchedGpus))
}
