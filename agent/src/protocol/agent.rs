//! The routes about the agent itself.

use std::path::PathBuf;

use devagent_catalog::{Problem, ProblemsAs};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PauseRequest {
    /// Without it, until the pause is deleted or the agent restarts.
    pub seconds: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    /// The built-in machine that the agent serves in place of the real one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub demo: Option<String>,
    /// What keeps the agent from part of its work.
    #[serde(with = "ProblemsAs::<ProblemJson>")]
    #[schema(value_type = Vec<ProblemJson>)]
    pub problems: Vec<Problem>,
    /// What this agent can do that some release could not. Later releases add to it.
    #[serde(default)]
    pub features: Vec<String>,
    /// The same as the feature `usage`.
    #[serde(default)]
    pub takes_readings: bool,
    /// What must yet happen before pods can get devices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub awaits: Vec<String>,
    /// The agent's `DEVAGENT_INSTANCE`, by which a pod tells its own agent from another on the
    /// node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    /// `None` from an agent of the first release.
    pub slurm: Option<SlurmPolicy>,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::AsRefStr, strum::EnumIter)]
#[strum(serialize_all = "kebab-case")]
pub enum Feature {
    Usage,
    History,
    HistoryType,
    HandOver,
    RankCpus,
    Recover,
    Tests,
    Repair,
    Ranks,
    CallerLimits,
    Jobs,
    FlushReports,
}

impl Status {
    pub fn has(&self, feature: Feature) -> bool {
        if self.features.is_empty() {
            // An agent before 0.3.0 sends no list. If it takes readings, it has all the features
            // that came in the same release.
            return self.takes_readings
                && matches!(
                    feature,
                    Feature::Usage | Feature::History | Feature::HandOver | Feature::RankCpus
                );
        }
        self.features.iter().any(|name| name == feature.as_ref())
    }
}

/// What the config says to Slurm's hooks, which follow the running agent's.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct SlurmPolicy {
    #[schema(value_type = Option<String>)]
    pub gres_conf: Option<PathBuf>,
    /// Later entries win.
    pub requirements: Vec<Requirement>,
}

/// Whether a fault of the devices that a selector matches drains the node.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Requirement {
    pub selector: String,
    pub required: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Problem)]
struct ProblemJson {
    message: String,
    next_step: String,
}

impl From<Problem> for ProblemJson {
    fn from(problem: Problem) -> Self {
        Self {
            message: problem.message,
            next_step: problem.next_step,
        }
    }
}

impl From<ProblemJson> for Problem {
    fn from(problem: ProblemJson) -> Self {
        Self::of_agent(problem.message, problem.next_step)
    }
}

#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
#[schema(as = Event)]
pub struct ChangeNotice {
    #[serde(rename = "type")]
    pub kind: ChangeKind,
    /// Grows with each change, for as long as the agent runs.
    pub generation: u64,
}

#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = EventKind)]
pub enum ChangeKind {
    Devices,
    Leases,
}

pub fn own_instance() -> Option<String> {
    std::env::var("DEVAGENT_INSTANCE").ok()
}
