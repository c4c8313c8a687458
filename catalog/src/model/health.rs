//! Whether a device can be handed out, and if not, why.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;
use utoipa::ToSchema;

use crate::model::fault::{Check, Counts, Fault, FaultSource, Remedy};
use crate::model::fault_code::FaultCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumIter, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum HealthState {
    Healthy,
    /// A probe failed. The device stays usable.
    Unknown,
    Unhealthy,
    /// Its driver or a node is missing.
    Incomplete,
    /// It was here, and is gone.
    Missing,
    Cordoned,
    /// One that only a newer release knows.
    #[serde(other)]
    #[strum(disabled)]
    Unrecognised,
}

/// The summary of a device's faults and cordon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Health {
    pub state: HealthState,
    pub reason: Option<String>,
    /// Known only to an agent, which watches the device over time.
    #[schema(value_type = Option<String>, format = DateTime)]
    #[serde(default, with = "humantime_serde")]
    pub since: Option<SystemTime>,
    /// What ends this state, worded to follow "clears when".
    pub clears: Option<String>,
    /// What an operator should do, where the device's family knows something particular.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_step: Option<String>,
    /// The fault records a past event, so an operator may acknowledge it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub latched: bool,
    /// The counters behind a latched fault. An acknowledgement holds until one of them changes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = BTreeMap<String, u64>)]
    pub counts: Counts,
    /// The device is unusable only until a probe's first answer says what it is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_first_answer: bool,
    /// The faults that it sums up. [`crate::Device::set_health`] moves them to the device.
    #[serde(skip)]
    pub faults: Vec<Fault>,
    /// The checks that this reading could not make.
    #[serde(skip)]
    unchecked: Vec<Check>,
    /// The counters that this reading found at 0, where each is a file that can be absent.
    #[serde(skip)]
    zeroes: Option<Vec<String>>,
}

impl Health {
    pub fn healthy() -> Self {
        Self::healthy_without_checks([])
    }

    /// Healthy as far as is known, though these checks were not made.
    pub(crate) fn healthy_without_checks(unchecked: impl IntoIterator<Item = Check>) -> Self {
        Self {
            state: HealthState::Healthy,
            reason: None,
            since: None,
            clears: None,
            next_step: None,
            latched: false,
            counts: Counts::new(),
            awaits_first_answer: false,
            faults: Vec::new(),
            unchecked: unchecked.into_iter().collect(),
            zeroes: None,
        }
    }

    /// Healthy, with these counters at 0. The reading says nothing of any other counter.
    pub(crate) fn healthy_with_zeroes(counters: Vec<String>) -> Self {
        Self {
            zeroes: Some(counters),
            ..Self::healthy()
        }
    }

    /// Nothing has failed, but nothing could be checked either.
    pub(crate) fn unchecked() -> Self {
        Self::healthy_without_checks(Check::iter())
    }

    pub fn new(state: HealthState, reason: impl Into<String>, clears: impl Into<String>) -> Self {
        Self {
            state,
            reason: Some(reason.into()),
            clears: Some(clears.into()),
            ..Self::healthy()
        }
    }

    /// Healthy, in a passing state that deserves a remark, and in which its counters tell nothing.
    pub(crate) fn routine(reason: impl Into<String>) -> Self {
        Self {
            reason: Some(reason.into()),
            ..Self::unchecked()
        }
    }

    pub(crate) fn unknown(reason: impl Into<String>) -> Self {
        Self::new(HealthState::Unknown, reason, "the probe answers again")
    }

    pub fn faulty(fault: Fault) -> Self {
        Self::of_faults(vec![fault])
    }

    /// The first fault gives the reason. With no fault, the device is healthy.
    pub fn of_faults(faults: Vec<Fault>) -> Self {
        let Some(first) = faults.first() else {
            return Self::healthy();
        };
        Self {
            since: first.since,
            latched: first.latched,
            counts: first.counts.clone(),
            ..Self::new(HealthState::Unhealthy, &first.reason, &first.clears)
        }
        .with_faults(faults)
    }

    /// The summary of other faults, for a reading that has made the same checks as this one.
    pub fn with_only(&self, faults: Vec<Fault>) -> Self {
        let unchecked = match self.state {
            HealthState::Unknown => Check::iter().collect(),
            _ => self.unchecked.clone(),
        };
        Self {
            unchecked,
            zeroes: self.zeroes.clone(),
            ..Self::of_faults(faults)
        }
    }

    pub fn with_faults(self, faults: Vec<Fault>) -> Self {
        Self { faults, ..self }
    }

    /// Unhealthy, with a fault of which only these words are known.
    pub fn unhealthy(reason: impl Into<String>, clears: impl Into<String>) -> Self {
        Self::faulty(Fault::new(
            FaultCode::Uncoded,
            Remedy::Inspect,
            reason,
            clears,
        ))
    }

    pub fn missing() -> Self {
        let fault = Fault::new(
            FaultCode::Missing,
            Remedy::Inspect,
            "it was here, and is gone",
            "it returns, or `devagent forget` acknowledges it",
        );
        Self {
            state: HealthState::Missing,
            ..Self::faulty(fault.with_source(FaultSource::Agent))
        }
    }

    pub(crate) fn incomplete(reason: impl Into<String>, clears: impl Into<String>) -> Self {
        Self::new(HealthState::Incomplete, reason, clears)
    }

    /// Whether this reading has made its general checks, and found nothing.
    pub fn is_proven_well(&self) -> bool {
        self.state == HealthState::Healthy && !self.unchecked.contains(&Check::General)
    }

    /// Whether this reading shows that an earlier fault has gone. A reading that lacks the fault's
    /// check, or one of its counters, does not.
    pub fn disproves(&self, fault: &Fault) -> bool {
        // No check has found what only the kernel has said, so none is needed to end it.
        if fault.source == FaultSource::Kernel {
            return self.state == HealthState::Healthy;
        }
        if self.state != HealthState::Healthy || self.unchecked.contains(&fault.check) {
            return false;
        }

        match &self.zeroes {
            Some(zeroes) => fault.counts.keys().all(|counter| zeroes.contains(counter)),
            None => true,
        }
    }

    pub fn is_usable(&self) -> bool {
        self.state.is_usable()
    }
}

impl HealthState {
    /// The state of a device that has only a fault with this code.
    pub fn of_fault(code: &FaultCode) -> Self {
        match code {
            FaultCode::Missing => Self::Missing,
            FaultCode::Incomplete => Self::Incomplete,
            _ => Self::Unhealthy,
        }
    }

    pub fn is_usable(self) -> bool {
        matches!(self, Self::Healthy | Self::Unknown)
    }
}

impl fmt::Display for HealthState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
