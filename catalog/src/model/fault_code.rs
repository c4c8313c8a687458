//! The codes of faults, which programs can match on.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What kind of fault a device has. Each has a row in the manual's page on faults.
#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
    strum::EnumString,
)]
#[serde(from = "String", into = "String")]
#[strum(serialize_all = "kebab-case")]
pub enum FaultCode {
    /// An error of NVIDIA's GPU driver.
    #[strum(to_string = "xid-{0}")]
    Xid(u32),
    /// An error of an NVSwitch.
    #[strum(to_string = "sxid-{0}")]
    Sxid(u32),
    /// The card has had too many faults that need a reset or a reboot.
    Repeats,
    /// devagent has tried what it may to cure the card, and has given up.
    RepairFailed,
    /// It was here, and is gone.
    Missing,
    /// It is listed, but its PCI function does not answer.
    OffBus,
    /// Its driver or the driver's library cannot reach it.
    Lost,
    /// Its driver or a device file is missing.
    Incomplete,
    DriverMismatch,
    InitFailed,
    PcieFatal,
    /// A correctable or non-fatal error. It is only ever a notice or a warning.
    PcieError,
    PcieLinkDown,
    Ecc,
    BadPages,
    RemapPending,
    RemapFailed,
    RepairPending,
    RetirementPending,
    Unrepairable,
    RecoveryAction,
    Resetting,
    ResetFailed,
    Firmware,
    /// The driver reports a fault that has no code of its own.
    DriverStatus,
    Overheated,
    ComputeMode,
    Fabric,
    PeerLinks,
    NvswitchLost,
    LinkDown,
    FabricAddress,
    /// A self-test, or one of the site's own, has failed.
    TestFailed,
    /// It is only ever a warning.
    Cable,
    /// A program's own error. It is only ever a notice.
    ApplicationError,
    /// A fault that was saved by a release that had no codes.
    Uncoded,
    /// One that only a newer release knows.
    #[strum(default)]
    Unrecognised(String),
}

impl FaultCode {
    /// Whether an application can cause this fault on a sound device, as a kernel that never yields
    /// does.
    pub fn may_be_applications(&self) -> bool {
        *self == Self::Xid(109)
    }

    pub fn xid(&self) -> Option<u32> {
        match self {
            Self::Xid(xid) => Some(*xid),
            _ => None,
        }
    }

    /// Whether it is the driver's installer that mends the fault, or that causes it while at work.
    pub fn concerns_installer(&self) -> bool {
        matches!(self, Self::Incomplete | Self::DriverMismatch)
    }
}

impl From<String> for FaultCode {
    fn from(code: String) -> Self {
        if let Some((prefix, number)) = code.split_once('-')
            && let Ok(number) = number.parse()
        {
            match prefix {
                "xid" => return Self::Xid(number),
                "sxid" => return Self::Sxid(number),
                _ => {}
            }
        }
        Self::from_str(&code).unwrap_or(Self::Unrecognised(code))
    }
}

impl From<FaultCode> for String {
    fn from(code: FaultCode) -> Self {
        code.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_read_back_as_it_was_written() {
        let codes = [
            (FaultCode::Xid(79), "xid-79"),
            (FaultCode::Sxid(20034), "sxid-20034"),
            (FaultCode::OffBus, "off-bus"),
            (FaultCode::Unrecognised("melted-2".to_owned()), "melted-2"),
        ];
        for (code, text) in codes {
            assert_eq!(code.to_string(), text);
            assert_eq!(FaultCode::from(text.to_owned()), code);
        }
    }
}
