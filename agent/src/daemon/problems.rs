//! What keeps the agent from part of its work. `doctor`, `/v1/status` and the metrics show these.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use devagent_catalog::{Problem, text};
use devagent_exporters::kubernetes::Part;

use crate::base::sync::lock;

/// The parts of the agent that can be in trouble, each by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Topic {
    Config,
    State,
    Holders,
    Ledger,
    Enforcement,
    History,
    ReportSpool,
    ReportFolder,
    ReportRemoval,
    Scan,
    Readings,
    XidEvents,
    Socket,
    /// One export, known by the number of its thread.
    Export(u64),
    Events,
    KernelLog,
    Links,
    Metrics,
    Summary,
    Drain,
    Repair,
    Kubernetes(Part),
}

#[derive(Default)]
pub(super) struct Problems(Mutex<BTreeMap<Topic, Vec<Problem>>>);

impl Problems {
    /// Replaces a topic's problems with some that have the same next step.
    pub fn set(&self, topic: Topic, next_step: &str, messages: impl IntoIterator<Item = String>) {
        let problems = messages
            .into_iter()
            .map(|message| Problem::of_agent(message, next_step));
        self.replace(topic, problems.collect());
    }

    /// Replaces a topic's problems, and logs those that are new.
    pub fn replace(&self, topic: Topic, problems: Vec<Problem>) {
        if problems.is_empty() {
            return self.clear(topic);
        }

        let known = lock(&self.0)
            .insert(topic, problems.clone())
            .unwrap_or_default();
        for problem in problems.iter().filter(|problem| !known.contains(problem)) {
            tracing::warn!(
                "{}; {}",
                text::printable(&problem.message),
                problem.next_step
            );
        }
    }

    pub fn clear(&self, topic: Topic) {
        lock(&self.0).remove(&topic);
    }

    /// The names of the topics that have a problem.
    pub fn topics(&self) -> BTreeSet<&'static str> {
        lock(&self.0).keys().map(<&str>::from).collect()
    }

    pub fn all(&self) -> Vec<Problem> {
        lock(&self.0).values().flatten().cloned().collect()
    }
}
