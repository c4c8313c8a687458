//! What NVIDIA's XID errors mean for the GPU's next user. The verdicts follow the immediate action
//! in NVIDIA's XID catalogue of October 2025.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::model::announcement::{Announcement, Subject, Verdict};
use crate::model::device::Numbering;
use crate::model::fault::{FaultSource, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::pci::PciAddress;
use crate::model::problem::ProblemCode;

/// The NVLink errors whose number does not tell a fatal one from a harmless one.
const LINK_ERRORS: RangeInclusive<u32> = 144..=150;
const RECOVERY_ACTION: u32 = 154;

const NOTICE: Verdict = Verdict::Notice;
const WAIT: Verdict = Verdict::Fault(Remedy::Wait);
const RESET: Verdict = Verdict::Fault(Remedy::Reset);
const REBOOT: Verdict = Verdict::Fault(Remedy::Reboot);

/// The driver's names for its recovery actions. The two warnings stop only some jobs.
const ACTIONS: [(&str, Verdict); 6] = [
    ("None", Verdict::Recovered),
    ("GPU Reset Required", RESET),
    ("Drain and Reset", RESET),
    ("Node Reboot Required", REBOOT),
    ("Drain P2P", Verdict::Warning(ProblemCode::PeerLinks)),
    ("Recover IMEX Domain", Verdict::Warning(ProblemCode::Fabric)),
];

/// A site's own judgement of an XID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum XidClass {
    /// The error is the application's own fault, or only a notice.
    Ignore,
    /// The GPU is withdrawn until it has been quiet for a while.
    Transient,
    /// The GPU needs a reset or repair.
    Latched,
}

impl XidClass {
    /// The verdict that replaces devagent's own.
    pub fn apply(self, own: Verdict) -> Verdict {
        match (self, own) {
            (_, Verdict::Recovered) => own,
            (Self::Ignore, _) => NOTICE,
            (Self::Transient, _) => WAIT,
            (Self::Latched, Verdict::Fault(remedy)) if remedy != Remedy::Wait => own,
            (Self::Latched, _) => RESET,
        }
    }
}

/// What an XID from NVML stands for. `gpu_instance` is set where only one MIG instance is affected.
pub(super) fn announcement(xid: u32, pci: PciAddress, gpu_instance: Option<u32>) -> Announcement {
    let (verdict, reason) = match look_up(xid) {
        Some((verdict, meaning)) => (verdict, format!("XID {xid}: {meaning}")),
        None => (WAIT, format!("XID {xid}")),
    };

    Announcement {
        subject: match gpu_instance {
            Some(instance) => Subject::Partition(pci, Numbering::GpuInstance, instance),
            None => Subject::Card(pci),
        },
        code: FaultCode::Xid(xid),
        source: FaultSource::Nvml,
        reason,
        verdict,
    }
}

/// What an XID in the kernel's log stands for. `details` are the driver's own words on it.
pub(super) fn logged(
    xid: u32,
    pci: PciAddress,
    gpu_instance: Option<u32>,
    details: &str,
) -> Announcement {
    let mut announcement = announcement(xid, pci, gpu_instance);
    announcement.source = FaultSource::Kernel;

    let judgement = if LINK_ERRORS.contains(&xid) {
        severity(details)
    } else if xid == RECOVERY_ACTION {
        action(details)
    } else {
        None
    };
    if let Some((words, verdict)) = judgement {
        announcement.reason = format!("{} ({words})", announcement.reason);
        announcement.verdict = verdict;
    }
    announcement
}

/// Whether this is an XID whose severity only the kernel's log gives.
pub fn is_judged_by_log(announcement: &Announcement) -> bool {
    let xid = announcement.code.xid();
    xid.is_some_and(|xid| LINK_ERRORS.contains(&xid))
}

/// `UNIT Nonfatal XC0 i0 Link 03 (0x… 0x…)`
fn severity(details: &str) -> Option<(&'static str, Verdict)> {
    details.split(' ').find_map(|word| match word {
        "Fatal" => Some(("fatal", RESET)),
        "Nonfatal" => Some(("non-fatal", NOTICE)),
        _ => None,
    })
}

/// `GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)`
fn action(details: &str) -> Option<(&'static str, Verdict)> {
    let (_, last) = details.rsplit_once('(')?;
    let (name, _) = last.split_once(')')?;
    ACTIONS.into_iter().find(|(known, _)| *known == name)
}

/// The verdict on an XID that is known only by its number, and a few words on it.
fn look_up(xid: u32) -> Option<(Verdict, &'static str)> {
    let row = match xid {
        // If one of these three leaves damage, the memory checks or the recovery action show it.
        63 => (NOTICE, "memory row remapped"),
        92 => (NOTICE, "high single-bit ECC error rate"),
        94 => (NOTICE, "contained ECC error"),
        // The action is polled too. This XID is also raised when no action is needed any more.
        RECOVERY_ACTION => (NOTICE, "recovery action changed"),
        8 | 11 | 13 | 25 | 31 | 32 | 39..=41 => (NOTICE, "application error"),
        43 | 45 | 60 | 68..=72 | 75..=77 | 80 => (NOTICE, "application error"),
        82..=86 | 88 | 89 => (NOTICE, "application error"),
        96..=105 | 126..=135 | 139 => (NOTICE, "application error"),
        14 | 37 | 38 | 44 | 66 | 67 | 78 | 93 | 106..=108 => (NOTICE, "notice"),
        121 | 137 | 141 | 152 | 153 | 157 | 160..=165 => (NOTICE, "notice"),
        109 => (Verdict::Suspect(Remedy::Reset), "context switch timed out"),
        46 | 158 => (RESET, "stopped processing"),
        48 => (RESET, "double-bit ECC error"),
        62 => (RESET, "micro-controller halted"),
        64 => (RESET, "row remapping failed"),
        74 | 136 | 155 => (RESET, "NVLink error"),
        95 => (RESET, "uncontained ECC error"),
        110 => (RESET, "security fault"),
        119 | 120 => (RESET, "GSP error"),
        140 => (RESET, "unrecovered ECC error"),
        143 => (RESET, "initialisation failed"),
        156 => (RESET, "resource retired"),
        79 => (REBOOT, "fallen off the bus"),
        151 => (REBOOT, "key rotation failed"),
        54 => (
            Verdict::Fault(Remedy::Inspect),
            "auxiliary power is not connected",
        ),
        // A fatal one also sets the recovery action.
        _ if LINK_ERRORS.contains(&xid) => (WAIT, "NVLink error"),
        _ => return None,
    };
    Some(row)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict_of(xid: u32) -> Verdict {
        announcement(xid, "0000:3b:00.0".parse().unwrap(), None).verdict
    }

    fn xids_of(verdict: Verdict) -> Vec<u32> {
        (1..200).filter(|&xid| verdict_of(xid) == verdict).collect()
    }

    #[test]
    fn verdicts_follow_the_catalogue() {
        assert_eq!(
            xids_of(RESET),
            [
                46, 48, 62, 64, 74, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158
            ]
        );
        assert_eq!(xids_of(REBOOT), [79, 151]);
        assert_eq!(xids_of(Verdict::Fault(Remedy::Inspect)), [54]);
        assert_eq!(xids_of(Verdict::Suspect(Remedy::Reset)), [109]);

        for xid in [8, 11, 13, 25, 31, 32, 43, 45, 63, 69, 94, 121, 137, 154] {
            assert_eq!(verdict_of(xid), NOTICE, "{xid}");
        }
        for xid in [61, 144, 149, 199] {
            assert_eq!(verdict_of(xid), WAIT, "{xid}");
        }
    }

    #[test]
    fn a_latched_class_keeps_a_known_remedy() {
        for (xid, verdict) in [(79, REBOOT), (94, RESET), (109, RESET), (145, RESET)] {
            assert_eq!(XidClass::Latched.apply(verdict_of(xid)), verdict, "{xid}");
        }
        assert_eq!(
            XidClass::Latched.apply(Verdict::Recovered),
            Verdict::Recovered
        );
    }
}
