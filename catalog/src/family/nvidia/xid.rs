//! What NVIDIA's XID errors mean for the GPU's next user.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum XidClass {
    /// The application's own fault, or a notice.
    Ignore,
    /// The GPU is withdrawn until it has been quiet for a while.
    Transient,
    /// The GPU needs a reset or repair.
    Latched,
}

impl XidClass {
    /// The class of an XID, and a few words on it where it is a common one.
    pub fn of(xid: u32) -> (Self, Option<&'static str>) {
        let (class, meaning) = match xid {
            13 | 31 | 43 | 45 | 68 | 109 => (Self::Ignore, "application error"),
            48 => (Self::Latched, "double-bit ECC error"),
            63 => (Self::Transient, "memory row remapped"),
            64 => (Self::Latched, "row remapping failed"),
            74 => (Self::Latched, "NVLink error"),
            79 => (Self::Latched, "fallen off the bus"),
            92 => (Self::Transient, "high single-bit ECC error rate"),
            94 => (Self::Transient, "contained ECC error"),
            95 => (Self::Latched, "uncontained ECC error"),
            119 | 120 => (Self::Latched, "GSP error"),
            140 => (Self::Latched, "unrecovered ECC error"),
            _ => return (Self::Transient, None),
        };
        (class, Some(meaning))
    }
}
