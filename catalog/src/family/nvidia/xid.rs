//! What NVIDIA's XID errors mean for the GPU's next user. The classes follow the immediate action in NVIDIA's XID
//! catalogue of October 2025.

use serde::{Deserialize, Serialize};

use crate::model::device::Numbering;
use crate::model::fault::{Fault, FaultCode, Remedy};
use crate::model::pci::PciAddress;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum XidClass {
    /// The application's own fault, or a notice.
    Ignore,
    /// The GPU is withdrawn until it has been quiet for a while.
    Transient,
    /// The GPU needs a reset or repair.
    Latched,
}

/// The fault that an XID stands for. `gpu_instance` is set where only one MIG instance is affected.
pub(super) fn fault(xid: u32, pci: PciAddress, gpu_instance: Option<u32>) -> Fault {
    let (class, meaning) = XidClass::of(xid);
    let reason = match meaning {
        Some(meaning) => format!("XID {xid}: {meaning}"),
        None => format!("XID {xid}"),
    };
    Fault {
        code: FaultCode::Xid(xid),
        pci,
        partition: gpu_instance.map(|instance| (Numbering::GpuInstance, instance)),
        reason,
        remedy: class.remedy(),
    }
}

impl XidClass {
    pub fn remedy(self) -> Option<Remedy> {
        match self {
            Self::Ignore => None,
            Self::Transient => Some(Remedy::Wait),
            Self::Latched => Some(Remedy::Reboot),
        }
    }

    /// The class of an XID, and a few words on it where it is a common one.
    pub fn of(xid: u32) -> (Self, Option<&'static str>) {
        let (class, meaning) = match xid {
            // If one of these three leaves damage, the memory checks or the recovery action show it.
            63 => (Self::Ignore, "memory row remapped"),
            92 => (Self::Ignore, "high single-bit ECC error rate"),
            94 => (Self::Ignore, "contained ECC error"),
            // The action itself is polled. This also announces that none is needed any more.
            154 => (Self::Ignore, "recovery action changed"),
            8 | 11 | 13 | 25 | 31 | 32 | 39..=41 | 43 | 45 | 60 | 68..=72 | 75..=77 | 80 | 82..=86 | 88 | 89 => {
                (Self::Ignore, "application error")
            }
            96..=105 | 126..=135 | 139 => (Self::Ignore, "application error"),
            14 | 37 | 38 | 44 | 66 | 67 | 78 | 93 | 106..=108 | 121 | 137 | 141 | 152 | 153 | 157 | 160..=165 => {
                (Self::Ignore, "notice")
            }
            46 | 158 => (Self::Latched, "stopped processing"),
            48 => (Self::Latched, "double-bit ECC error"),
            54 => (Self::Latched, "auxiliary power is not connected"),
            62 => (Self::Latched, "micro-controller halted"),
            64 => (Self::Latched, "row remapping failed"),
            74 | 136 | 155 => (Self::Latched, "NVLink error"),
            79 => (Self::Latched, "fallen off the bus"),
            95 => (Self::Latched, "uncontained ECC error"),
            109 => (Self::Latched, "context switch timed out"),
            110 => (Self::Latched, "security fault"),
            119 | 120 => (Self::Latched, "GSP error"),
            140 => (Self::Latched, "unrecovered ECC error"),
            143 => (Self::Latched, "initialisation failed"),
            151 => (Self::Latched, "key rotation failed"),
            156 => (Self::Latched, "resource retired"),
            // The number does not tell a fatal one from a harmless one. A fatal one also sets the recovery action.
            144..=150 => (Self::Transient, "NVLink error"),
            _ => return (Self::Transient, None),
        };
        (class, Some(meaning))
    }
}

#[cfg(test)]
mod tests {
    use super::XidClass;

    #[test]
    fn classes_follow_the_catalogue() {
        let of_class = |class| (1..200).filter(|&xid| XidClass::of(xid).0 == class).collect::<Vec<u32>>();
        assert_eq!(
            of_class(XidClass::Latched),
            [46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158]
        );
        let ignored = of_class(XidClass::Ignore);
        let transient = of_class(XidClass::Transient);
        assert!([8, 11, 13, 25, 31, 32, 43, 45, 63, 69, 94, 121, 137, 154].iter().all(|xid| ignored.contains(xid)));
        assert!([61, 144, 149, 199].iter().all(|xid| transient.contains(xid)));
    }
}
