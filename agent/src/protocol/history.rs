//! `/v1/history`: what has happened.

use std::time::SystemTime;

use devagent_catalog::{DeviceId, FaultCode, FaultSource, Holder, Remedy, text};
use serde::{Deserialize, Serialize, Serializer};
use strum::IntoEnumIterator;
use utoipa::{IntoParams, ToSchema};

use crate::base::failure::{Code, Result};
pub use crate::base::time::stamp;
use crate::protocol::job_report::JobPart;
use crate::protocol::repairs::RepairProgress;
use crate::protocol::selftest::TestResult;

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    /// Selectors, separated by commas. They may name devices that are gone.
    pub select: Option<String>,
    /// A date, or a time back from now.
    pub since: Option<String>,
    pub until: Option<String>,
    /// A name or a uid.
    pub user: Option<String>,
    /// A job's id, or a pod as `namespace/name`.
    pub job: Option<String>,
    /// Types of events, separated by commas.
    #[serde(rename = "type")]
    pub types: Option<String>,
    /// How many of the newest events to give.
    pub limit: Option<usize>,
}

impl HistoryQuery {
    /// The kinds that the query names, each once. The list is empty if it names none.
    pub fn kinds(&self) -> Result<Vec<RecordKind>> {
        let Some(types) = &self.types else {
            return Ok(Vec::new());
        };

        let mut kinds = Vec::new();
        for word in types.split(',') {
            let kind = RecordKind::parse(word)?;
            if !kinds.contains(&kind) {
                kinds.push(kind);
            }
        }
        Ok(kinds)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct HistoryList {
    pub schema: u32,
    /// Oldest first.
    pub events: Vec<Record>,
    /// Older events match too.
    pub truncated: bool,
    /// The time of the newest event that matches and is left out. It is the `until` that reaches
    /// the rest.
    #[schema(value_type = Option<String>, format = DateTime)]
    #[serde(default, with = "humantime_serde")]
    pub omitted_until: Option<SystemTime>,
    /// What could not be read, and what has not been written.
    pub warnings: Vec<String>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumIter,
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum RecordKind {
    Held,
    Released,
    Fault,
    Recovered,
    Cordoned,
    Uncordoned,
    /// An operator has acknowledged a fault or a missing device.
    Forgotten,
    Tested,
    Notice,
    Trespass,
    /// A held device has done nothing for the config's time.
    Idle,
    Added,
    Removed,
    /// A reset or a reboot begins, or a repair ends.
    Repair,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

impl RecordKind {
    pub fn parse(word: &str) -> Result<Self> {
        let word = word.trim().to_ascii_lowercase();
        let mut names = Vec::new();
        for kind in Self::iter().filter(|&kind| kind != Self::Unrecognised) {
            let name = kind.to_string();
            if name == word {
                return Ok(kind);
            }
            names.push(name);
        }

        let problem = text::unknown("type", &word, names.iter().map(String::as_str));
        let names = names.join(", ");
        Err(Code::Usage.because(format!("{problem} (the types are {names})")))
    }
}

/// Why a lease has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum EndCause {
    Released,
    Expired,
    #[strum(to_string = "process exited")]
    Exited,
    /// The kubelet no longer lists the pod. It does not say whether the pod finished, or was
    /// deleted or evicted.
    #[strum(to_string = "pod ended")]
    Ended,
    /// It made room for a newer lease of a user who is at the limit.
    Evicted,
    Rebooted,
    /// It was a reservation for a rank, and the rank's gang has ended.
    Unclaimed,
    /// Its client went away without reading the grant.
    Undelivered,
    /// The agent was killed before it had recorded the cause.
    #[strum(to_string = "ended unseen")]
    Unseen,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

/// One event, as it is stored and as it is given out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Record {
    /// It comes first and has one width, so that a search need not parse a line to know its time.
    #[schema(value_type = String, format = DateTime)]
    #[serde(
        serialize_with = "with_milliseconds",
        deserialize_with = "humantime_serde::deserialize"
    )]
    pub time: SystemTime,
    #[serde(rename = "type")]
    pub kind: RecordKind,
    pub devices: Vec<DeviceId>,
    /// The devices' names at the time, in the same order.
    pub names: Vec<String>,
    pub holders: Vec<Holder>,
    pub reason: Option<String>,
    pub cause: Option<EndCause>,
    pub usage: Option<HoldUsage>,
    /// Who cordoned, uncordoned, forgot or tested the device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<Actor>,
    /// The code of a fault, or of the error behind a notice.
    #[schema(value_type = Option<String>)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<FaultCode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<FaultSource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<Remedy>,
    /// The serial of the card that has failed or recovered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    /// What a device's tests have found.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<TestResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repair: Option<RepairProgress>,
    /// The report of a hold that has ended. It is stored in the record's line, and is not given out
    /// with it.
    #[serde(skip)]
    pub part: Option<Box<JobPart>>,
}

/// A hold's share of what its accelerators did. What they cannot tell is `null`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HoldUsage {
    pub seconds: f64,
    pub mean_busy: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    pub energy_joules: Option<f64>,
    /// The job or the lease around this lease counts the same time and energy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nested: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Actor {
    pub uid: u32,
    pub user: Option<String>,
    /// Who had logged in, where that is someone else, as under `sudo`.
    pub login: Option<String>,
}

impl Actor {
    /// The person: who had logged in, or else the user.
    pub fn name(&self) -> String {
        match self.login.as_ref().or(self.user.as_ref()) {
            Some(name) => name.clone(),
            None => format!("uid {}", self.uid),
        }
    }
}

fn with_milliseconds<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&stamp(*time))
}
