//! Whether a device can be handed out, and if not, why.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;
use utoipa::ToSchema;

/// Error counters, by the driver's own names for them.
pub type Counts = BTreeMap<String, u64>;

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

/// The checks that can be blind while the others answer. Only the check that found a fault can
/// clear it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::EnumIter, ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Check {
    Memory,
    Links,
    #[default]
    #[serde(other)]
    General,
}

impl Check {
    fn is_general(&self) -> bool {
        *self == Self::General
    }
}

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
    /// The XID that caused the fault, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub xid: Option<u32>,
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
    /// The check that found the fault, where that is one that can be blind by itself.
    #[serde(default, skip_serializing_if = "Check::is_general")]
    #[schema(inline)]
    check: Check,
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
            xid: None,
            latched: false,
            counts: Counts::new(),
            awaits_first_answer: false,
            check: Check::General,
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

    pub fn unhealthy(reason: impl Into<String>, clears: impl Into<String>) -> Self {
        Self::new(HealthState::Unhealthy, reason, clears)
    }

    pub fn latched(reason: impl Into<String>, clears: &str) -> Self {
        let clears = format!("{clears}, or `devagent forget` acknowledges it");
        Self {
            latched: true,
            ..Self::unhealthy(reason, clears)
        }
    }

    pub(crate) fn incomplete(reason: impl Into<String>, clears: impl Into<String>) -> Self {
        Self::new(HealthState::Incomplete, reason, clears)
    }

    /// A latched fault that these counters show.
    pub(crate) fn counted(reason: impl Into<String>, clears: &str, counts: Counts) -> Self {
        Self {
            counts,
            ..Self::latched(reason, clears)
        }
    }

    pub(crate) fn found_by(self, check: Check) -> Self {
        Self { check, ..self }
    }

    /// Whether this reading shows that an earlier fault has gone. A reading that lacks the fault's
    /// check, or one of its counters, does not.
    pub fn disproves(&self, fault: &Self) -> bool {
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
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Healthy | Self::Unknown)
    }
}

impl fmt::Display for HealthState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
