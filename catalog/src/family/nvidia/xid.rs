//! What NVIDIA's XID errors mean for the GPU's next user. The classes follow the immediate action
//! in NVIDIA's XID catalogue of October 2025.

use serde::{Deserialize, Serialize};

use crate::model::announcement::{Announcement, Subject, Verdict};
use crate::model::device::Numbering;
use crate::model::fault::{FaultSource, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::pci::PciAddress;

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

struct Classification {
    class: XidClass,
    /// A few words on the XID, where it is a common one.
    meaning: Option<&'static str>,
}

/// What an XID stands for. `gpu_instance` is set where only one MIG instance is affected.
pub(super) fn announcement(xid: u32, pci: PciAddress, gpu_instance: Option<u32>) -> Announcement {
    let Classification { class, meaning } = classify(xid);
    let reason = match meaning {
        Some(meaning) => format!("XID {xid}: {meaning}"),
        None => format!("XID {xid}"),
    };

    Announcement {
        subject: match gpu_instance {
            Some(instance) => Subject::Partition(pci, Numbering::GpuInstance, instance),
            None => Subject::Card(pci),
        },
        code: FaultCode::Xid(xid),
        source: FaultSource::Nvml,
        reason,
        verdict: class.verdict(),
    }
}

impl XidClass {
    pub fn verdict(self) -> Verdict {
        match self {
            Self::Ignore => Verdict::Notice,
            Self::Transient => Verdict::Fault(Remedy::Wait),
            Self::Latched => Verdict::Fault(Remedy::Reboot),
        }
    }
}

fn classify(xid: u32) -> Classification {
    let (class, meaning) = match xid {
        // If one of these three leaves damage, the memory checks or the recovery action show it.
        63 => (XidClass::Ignore, "memory row remapped"),
        92 => (XidClass::Ignore, "high single-bit ECC error rate"),
        94 => (XidClass::Ignore, "contained ECC error"),
        // The action itself is polled. This XID is also raised when no action is needed any more.
        154 => (XidClass::Ignore, "recovery action changed"),
        8 | 11 | 13 | 25 | 31 | 32 | 39..=41 => (XidClass::Ignore, "application error"),
        43 | 45 | 60 | 68..=72 | 75..=77 | 80 => (XidClass::Ignore, "application error"),
        82..=86 | 88 | 89 => (XidClass::Ignore, "application error"),
        96..=105 | 126..=135 | 139 => (XidClass::Ignore, "application error"),
        14 | 37 | 38 | 44 | 66 | 67 | 78 | 93 | 106..=108 => (XidClass::Ignore, "notice"),
        121 | 137 | 141 | 152 | 153 | 157 | 160..=165 => (XidClass::Ignore, "notice"),
        46 | 158 => (XidClass::Latched, "stopped processing"),
        48 => (XidClass::Latched, "double-bit ECC error"),
        54 => (XidClass::Latched, "auxiliary power is not connected"),
        62 => (XidClass::Latched, "micro-controller halted"),
        64 => (XidClass::Latched, "row remapping failed"),
        74 | 136 | 155 => (XidClass::Latched, "NVLink error"),
        79 => (XidClass::Latched, "fallen off the bus"),
        95 => (XidClass::Latched, "uncontained ECC error"),
        109 => (XidClass::Latched, "context switch timed out"),
        110 => (XidClass::Latched, "security fault"),
        119 | 120 => (XidClass::Latched, "GSP error"),
        140 => (XidClass::Latched, "unrecovered ECC error"),
        143 => (XidClass::Latched, "initialisation failed"),
        151 => (XidClass::Latched, "key rotation failed"),
        156 => (XidClass::Latched, "resource retired"),
        // The number does not tell a fatal error from a harmless one. A fatal error also sets
        // the recovery action.
        144..=150 => (XidClass::Transient, "NVLink error"),
        _ => {
            return Classification {
                class: XidClass::Transient,
                meaning: None,
            };
        }
    };

    Classification {
        class,
        meaning: Some(meaning),
    }
}

#[cfg(test)]
mod tests {
    use super::{XidClass, classify};

    fn xids_of(class: XidClass) -> Vec<u32> {
        (1..200)
            .filter(|&xid| classify(xid).class == class)
            .collect()
    }

    #[test]
    fn classes_follow_the_catalogue() {
        assert_eq!(
            xids_of(XidClass::Latched),
            [
                46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156,
                158
            ]
        );

        let ignored = xids_of(XidClass::Ignore);
        for xid in [8, 11, 13, 25, 31, 32, 43, 45, 63, 69, 94, 121, 137, 154] {
            assert!(ignored.contains(&xid), "{xid}");
        }

        let transient = xids_of(XidClass::Transient);
        for xid in [61, 144, 149, 199] {
            assert!(transient.contains(&xid), "{xid}");
        }
    }
}
