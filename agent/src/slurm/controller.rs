//! The agent's requests to the controller. They are values, so that another thread can wait for
//! their answers.

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::text;
use devagent_exporters::slurm::JobLabel;

use crate::base::failure::{Failure, Result};
use crate::slurm::drain::{self, Action, NodeState};
use crate::slurm::node::SlurmNode;
use crate::slurm::quiet_memo::QuietMemo;
use crate::slurm::report::{self, JobReport};
use crate::slurm::victims::request::{VictimAnswer, VictimRequest};

const JOB_TIMEOUT: Duration = Duration::from_secs(5);

pub enum Request {
    /// Find out which devices this job has on the node.
    Job(Arc<SlurmNode>, u64),
    /// Find out what `squeue` calls this job.
    Label(Arc<SlurmNode>, u64),
    /// Drain or resume the node, unless it is in that state.
    State(Arc<SlurmNode>, WantedState),
    /// Tell or requeue this job, whose device has a fault.
    Victim(Arc<SlurmNode>, u64, VictimRequest),
}

pub enum Answer {
    Job(u64, Result<JobReport>),
    Label(u64, Result<JobLabel>),
    State(WantedState, Result<ReachedState, UnreachedState>),
    Victim(u64, Result<VictimAnswer>),
}

/// The state that the node is to be in.
#[derive(Clone, PartialEq)]
pub struct WantedState {
    /// The generation of owners that calls for this state.
    pub generation: u64,
    /// `None` for a node in service.
    pub drain_reason: Option<String>,
    /// Another owner waits for the drain, and so must know the jobs that are still on the node.
    pub lists_jobs: bool,
}

pub struct ReachedState {
    /// A drain of devagent's is in force.
    pub has_own_drain: bool,
    /// The jobs that are still on a drained node.
    pub jobs: Vec<u64>,
}

pub struct UnreachedState {
    pub failure: Failure,
    /// A drain of devagent's may be in force all the same.
    pub may_have_own_drain: bool,
}

impl Request {
    /// Waits for the controller.
    pub fn send(self) -> Answer {
        match self {
            Self::Job(node, id) => Answer::Job(id, report::ask(&node, id, JOB_TIMEOUT)),
            Self::Label(node, id) => Answer::Label(id, report::ask_label(&node, id, JOB_TIMEOUT)),
            Self::State(node, wanted) => {
                let reached = set_state(&node, &wanted);
                Answer::State(wanted, reached)
            }
            Self::Victim(node, id, request) => Answer::Victim(id, request.send(&node, id)),
        }
    }
}

fn set_state(node: &SlurmNode, wanted: &WantedState) -> Result<ReachedState, UnreachedState> {
    let state = NodeState::ask(node).map_err(|failure| UnreachedState {
        failure,
        may_have_own_drain: false,
    })?;

    let action = state.action(wanted.drain_reason.clone());
    carry_out(node, &action, wanted).map_err(|failure| UnreachedState {
        failure,
        may_have_own_drain: action.leaves_own_drain(),
    })
}

fn carry_out(node: &SlurmNode, action: &Action, wanted: &WantedState) -> Result<ReachedState> {
    let applied = action.apply(node);
    if action.leaves_own_drain() {
        QuietMemo::discard(node);
    }
    applied?;

    let name = text::printable(&node.name);
    match action {
        Action::Drain(reason) => tracing::warn!("drained the Slurm node {name}: {reason}"),
        Action::Resume => tracing::info!("resumed the Slurm node {name}"),
        _ => {}
    }

    let jobs = if wanted.lists_jobs {
        drain::jobs_on(node)?
    } else {
        Vec::new()
    };
    Ok(ReachedState {
        has_own_drain: action.leaves_own_drain(),
        jobs,
    })
}
