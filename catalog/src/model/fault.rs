//! What is wrong with a device, and what brings it back.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::fault_code::FaultCode;

/// Error counters, by the driver's own names for them.
pub type Counts = BTreeMap<String, u64>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = DeviceFault)]
pub struct Fault {
    /// Such as `xid-79` or `link-down`.
    #[schema(value_type = String)]
    pub code: FaultCode,
    pub source: FaultSource,
    pub reason: String,
    /// Known only to an agent, which watches the device over time.
    #[schema(value_type = Option<String>, format = DateTime)]
    #[serde(default, with = "humantime_serde")]
    pub since: Option<SystemTime>,
    pub remedy: Remedy,
    /// What ends the fault, worded to follow "clears when".
    #[serde(default)]
    pub clears: String,
    /// The fault records a past event, so an operator may acknowledge it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub latched: bool,
    /// The counters behind a latched fault. An acknowledgement holds until one of them changes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = BTreeMap<String, u64>)]
    pub counts: Counts,
    /// The check that found the fault, where that is one that can be blind by itself.
    #[serde(default, skip_serializing_if = "Check::is_general")]
    #[schema(inline)]
    pub(crate) check: Check,
}

/// Where the evidence of a fault came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum FaultSource {
    /// The kernel's log or its uevents.
    Kernel,
    Nvml,
    Sysfs,
    /// What the agent remembers of the device.
    Agent,
    /// `devagent test`.
    Test,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

/// What brings a faulty device back, from the least effort to the most.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Remedy {
    /// The fault clears by itself.
    Wait,
    Reset,
    Reboot,
    /// A person must look at a cable, the power or a driver.
    Inspect,
    Replace,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

/// The checks that can be blind while the others answer. Only the check that found a fault can
/// clear it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::EnumIter, ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Check {
    Memory,
    Links,
    /// The PCI bus. It is asked whether or not a driver answers, so it is left out of all lists.
    #[strum(disabled)]
    Bus,
    #[default]
    #[serde(other)]
    General,
}

impl Check {
    fn is_general(&self) -> bool {
        *self == Self::General
    }
}

impl Fault {
    /// A fault that sysfs shows.
    pub fn new(
        code: FaultCode,
        remedy: Remedy,
        reason: impl Into<String>,
        clears: impl Into<String>,
    ) -> Self {
        Self {
            code,
            source: FaultSource::Sysfs,
            reason: reason.into(),
            since: None,
            remedy,
            clears: clears.into(),
            latched: false,
            counts: Counts::new(),
            check: Check::General,
        }
    }

    pub fn with_source(self, source: FaultSource) -> Self {
        Self { source, ..self }
    }

    /// Makes it a fault that records a past event.
    pub fn latched(self) -> Self {
        Self {
            clears: format!("{}, or `devagent forget` acknowledges it", self.clears),
            latched: true,
            ..self
        }
    }

    /// Makes it a latched fault that these counters show.
    pub fn counted(self, counts: Counts) -> Self {
        Self {
            counts,
            ..self.latched()
        }
    }

    pub(crate) fn found_by(self, check: Check) -> Self {
        Self { check, ..self }
    }
}

impl Remedy {
    /// Whether the remedy is a reset or a reboot, after which a bad card looks well again.
    pub fn is_restart(self) -> bool {
        matches!(self, Self::Reset | Self::Reboot)
    }

    /// What an operator should do.
    pub fn next_step(self) -> &'static str {
        match self {
            Self::Wait => "wait, since it clears by itself",
            Self::Reset => "end its jobs and reset it, or reboot the node",
            Self::Reboot => "end the node's jobs, and reboot it",
            Self::Inspect => "check its cables, its power and its driver",
            Self::Replace => "have the card replaced",
            Self::Unrecognised => "read `devagent show` of the agent's own release",
        }
    }
}

/// An operator's order to keep a device out of service. It says nothing of the device's faults.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = DeviceCordon)]
pub struct Cordon {
    pub reason: String,
    /// The user who set it. `None` for a cordon that a Kubernetes Node has set.
    #[serde(default)]
    pub by: Option<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    #[serde(default, with = "humantime_serde")]
    pub since: Option<SystemTime>,
}
