//! Something that is wrong or unknown, and what to do about it.
//!
//! A device's notes, its warnings, the agent's own troubles and `doctor`'s findings are all of this
//! one type. Each has its own keys in the JSON, which [`ProblemsAs`] gives it.

use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub code: ProblemCode,
    pub message: String,
    pub next_step: String,
}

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
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schema(as = WarningCode)]
pub enum ProblemCode {
    PcieLink,
    LinkRate,
    PeerLinks,
    Errors,
    Slowdown,
    Memory,
    SramThreshold,
    LeakedMemory,
    Fabric,
    Unlicensed,
    /// A self-test has found it slow.
    Slow,
    /// Data cannot go straight between a GPU and its nearest NIC, or not at full speed.
    Gpudirect,
    /// Why a device is not healthy.
    #[serde(skip)]
    Health,
    /// A fact that is unknown, or a remark that leaves the device as it is.
    #[serde(skip)]
    Note,
    /// The agent cannot do part of its work.
    #[serde(skip)]
    Agent,
    /// The config, the host or a scheduler is not set up as it should be.
    #[serde(skip)]
    SetUp,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

impl ProblemCode {
    /// Whether a device's warning can have this code. The others have no name in the JSON.
    pub fn is_of_warning(self) -> bool {
        !matches!(self, Self::Health | Self::Note | Self::Agent | Self::SetUp)
    }
}

impl Problem {
    pub fn new(
        code: ProblemCode,
        message: impl Into<String>,
        next_step: impl Into<String>,
    ) -> Self {
        Self {
            code,
            message: message.into(),
            next_step: next_step.into(),
        }
    }

    pub fn note(message: impl Into<String>, next_step: impl Into<String>) -> Self {
        Self::new(ProblemCode::Note, message, next_step)
    }

    pub fn of_agent(message: impl Into<String>, next_step: impl Into<String>) -> Self {
        Self::new(ProblemCode::Agent, message, next_step)
    }

    /// Something that slows jobs down, and leaves the device usable. Its code decides the next
    /// step.
    pub fn warning(code: ProblemCode, message: impl Into<String>) -> Self {
        let next_step = match code {
            ProblemCode::PcieLink => {
                "see whether the slot can do more; if so, reseat the card and its riser"
            }
            ProblemCode::LinkRate => "check the cable and the switch's port",
            ProblemCode::PeerLinks => {
                "check the card's bridge or baseboard, and read the vendor's tool's link status"
            }
            ProblemCode::Errors => {
                "reseat the card or replace the cable; this stays until the counters are reset"
            }
            ProblemCode::Slowdown => "check the node's cooling and power supplies",
            ProblemCode::Memory => "watch whether the count grows; if it does, replace the card",
            ProblemCode::SramThreshold => "run nvidia-bug-report.sh, and have the card replaced",
            ProblemCode::LeakedMemory => {
                "end the processes that have its device file open; if there are none, reset it"
            }
            ProblemCode::Fabric => "read Fabric Manager's log, and check the NVLink switches",
            ProblemCode::Unlicensed => "check nvidia-gridd, its token and the licence server",
            ProblemCode::Slow => {
                "check its link, its cooling and its power limit, and run `devagent test` again"
            }
            ProblemCode::Gpudirect => "run `devagent doctor` as root, which says what to change",
            ProblemCode::Health
            | ProblemCode::Note
            | ProblemCode::Agent
            | ProblemCode::SetUp
            | ProblemCode::Unrecognised => "read `devagent show`",
        };
        Self::new(code, message, next_step)
    }
}

/// The JSON of a list of problems, for `#[serde(with)]`. `J` is the JSON form of one problem.
#[derive(Debug)]
pub struct ProblemsAs<J>(PhantomData<J>);

impl<J> ProblemsAs<J>
where
    J: From<Problem> + Into<Problem> + Serialize + DeserializeOwned,
{
    pub fn serialize<S: Serializer>(
        problems: &[Problem],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(problems.iter().cloned().map(J::from))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<Problem>, D::Error> {
        let problems = Vec::<J>::deserialize(deserializer)?;
        Ok(problems.into_iter().map(J::into).collect())
    }
}

/// Why a fact is unknown, and what would make it known.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Note)]
pub(crate) struct NoteJson {
    problem: String,
    next_step: String,
    /// It repeats the reason and the next step of the health that the scan found.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_about_health: bool,
}

impl From<Problem> for NoteJson {
    fn from(problem: Problem) -> Self {
        Self {
            is_about_health: problem.code == ProblemCode::Health,
            problem: problem.message,
            next_step: problem.next_step,
        }
    }
}

impl From<NoteJson> for Problem {
    fn from(note: NoteJson) -> Self {
        let code = if note.is_about_health {
            ProblemCode::Health
        } else {
            ProblemCode::Note
        };
        Self::new(code, note.problem, note.next_step)
    }
}

/// Something that slows jobs down, and leaves the device usable.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Warning)]
pub(crate) struct WarningJson {
    code: ProblemCode,
    message: String,
}

impl From<Problem> for WarningJson {
    fn from(problem: Problem) -> Self {
        Self {
            code: problem.code,
            message: problem.message,
        }
    }
}

impl From<WarningJson> for Problem {
    fn from(warning: WarningJson) -> Self {
        Self::warning(warning.code, warning.message)
    }
}
