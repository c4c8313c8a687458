//! What is asked of the controller for a job whose device has a fault.

use devagent_catalog::text;

use crate::base::failure::Result;
use crate::slurm::harm::{self, Harm};
use crate::slurm::job_control::{self, JobState, JobStatus};
use crate::slurm::node::SlurmNode;

#[derive(Debug)]
pub enum VictimRequest {
    Tell {
        /// Names the devices, and says what has happened to them.
        faults: String,
        harm: Harm,
        /// The config asks for such jobs to be requeued.
        may_requeue: bool,
    },
    Requeue {
        harm: Harm,
        /// The job took a message of a fault that it cannot have survived. Its exit status then
        /// proves nothing, since a script may go on after its program has crashed.
        was_running: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VictimAnswer {
    Told,
    /// Slurm takes no message for the job.
    Unreachable,
    /// The job has been requeued, or is not to be.
    Settled,
    /// It is not yet known how the job has ended.
    Undecided,
}

impl VictimRequest {
    /// Fails only where another try may do better.
    pub fn send(&self, node: &SlurmNode, job: u64) -> Result<VictimAnswer> {
        match *self {
            Self::Tell {
                ref faults,
                harm,
                may_requeue,
            } => {
                let will_requeue = may_requeue && is_first_run(&JobStatus::ask(node, job)?);
                let message = harm::message(&node.name, faults, advice(harm, will_requeue));
                tell(node, job, &message)
            }
            Self::Requeue { harm, was_running } => requeue(node, job, harm, was_running),
        }
    }
}

/// Whether a job can be requeued, and never has been. Slurm keeps that count, so it holds for all
/// of the job's nodes and for every agent.
fn is_first_run(status: &JobStatus) -> bool {
    status.can_be_requeued && status.restarts == 0
}

fn advice(harm: Harm, will_requeue: bool) -> &'static str {
    match (harm, will_requeue) {
        (Harm::Certain, true) => "The job is being requeued, so you need not run it again.",
        (Harm::Certain, false) => "Its work on that device is lost. Run it again.",
        (Harm::Possible, true) => "The job may go on. If this makes it fail, it is requeued.",
        (Harm::Possible, false) => "The job may go on. If it fails, run it again.",
    }
}

/// The message goes first, since the job may be about to end.
fn tell(node: &SlurmNode, job: u64, message: &str) -> Result<VictimAnswer> {
    let mut sent = job_control::notify(node, job, message);
    match JobStatus::ask(node, job) {
        Ok(status) if status.leader != job => {
            sent = job_control::notify(node, status.leader, message);
        }
        Err(failure) if sent.is_err() => return Err(failure),
        _ => {}
    }

    match sent {
        Ok(()) => {
            tracing::info!("told Slurm job {job} of the fault");
            Ok(VictimAnswer::Told)
        }
        Err(failure) => {
            let why = text::printable(&failure.message);
            tracing::info!("Slurm job {job} cannot be told of the fault: {why}");
            Ok(VictimAnswer::Unreachable)
        }
    }
}

fn requeue(node: &SlurmNode, job: u64, harm: Harm, was_running: bool) -> Result<VictimAnswer> {
    let status = JobStatus::ask(node, job)?;
    if !is_first_run(&status) {
        return Ok(VictimAnswer::Settled);
    }

    let is_harmed = match status.state {
        JobState::Running if harm == Harm::Certain => true,
        JobState::Running | JobState::Completing => return Ok(VictimAnswer::Undecided),
        JobState::Failed => true,
        JobState::Completed => was_running,
        JobState::Other => false,
    };
    if is_harmed {
        status.requeue(node)?;
        tracing::warn!("requeued Slurm job {job}, whose device has a fault");
    }
    Ok(VictimAnswer::Settled)
}
