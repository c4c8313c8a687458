//! The decisions of the `Prolog`: it keeps a job from starting on a device with a known fault.
//!
//! When a prolog fails, Slurm drains the node as `Prolog error` and requeues the job held. It
//! does neither to a node that is already drained and to a job that is already pending. So the
//! prolog first drains the node and requeues the job, and only then fails. That failure is still
//! needed, because slurmd may launch the job before it has heard of the requeue.

#[cfg(test)]
mod tests;

use std::time::Duration;

use devagent_catalog::Inventory;
use itertools::Itertools;

use crate::base::failure::Result;
use crate::base::process::Variables;
use crate::protocol::agent::SlurmPolicy;
use crate::slurm::drain::{self, Action, NodeState};
use crate::slurm::gres::{self, GPU, Gres, SLURM_JOB_GPUS};
use crate::slurm::harm::{self, FaultyDevice};
use crate::slurm::job_control::{self, JobState, JobStatus};
use crate::slurm::node::SlurmNode;
use crate::slurm::quiet_memo::QuietMemo;
use crate::slurm::tools::TIMEOUT;
use crate::slurm::{faults, job_output, report};

pub(super) const REQUEUED: &str = "The job has not started, and goes back to the queue.";
pub(super) const STOPPED: &str = "The job has not started, and cannot be requeued. Run it again.";
/// The time for a message to reach srun or salloc before the job's end does.
const DELIVERY_TIME: Duration = Duration::from_millis(200);

pub struct Prolog<'a> {
    pub node: &'a SlurmNode,
    pub policy: &'a SlurmPolicy,
    pub variables: &'a Variables,
    pub job: u64,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// The prolog is to succeed.
    Pass,
    /// The prolog is to fail, for this reason.
    Stop(String),
}

/// Whether any job could be stopped. If not, Slurm's files need not be read.
pub fn has_faults(inventory: &Inventory) -> bool {
    !faults::is_settling(inventory)
        && inventory
            .devices
            .iter()
            .any(|device| FaultyDevice::of(device).is_some())
}

impl Prolog<'_> {
    /// `fetch_again` gives the inventory anew. It is called only after a drain.
    pub fn run(
        &self,
        inventory: &Inventory,
        fetch_again: impl FnOnce() -> Result<Inventory>,
    ) -> Result<Outcome> {
        let faults = self.faults_of_job(inventory)?;
        if faults.is_empty() {
            return Ok(Outcome::Pass);
        }

        let drained = self.drain(inventory, fetch_again);
        if drained == Ok(false) {
            return Ok(Outcome::Pass);
        }

        // Another node's prolog may have requeued the job, or its user may have cancelled it.
        let status = JobStatus::ask(self.node, self.job)?;
        if status.state != JobState::Running {
            return Ok(Outcome::Pass);
        }

        let message = if status.can_be_requeued {
            status.requeue(self.node)?;
            harm::message(&self.node.name, &faults, REQUEUED)
        } else {
            let message = harm::message(&self.node.name, &faults, STOPPED);
            self.end_job(&status, &message)?;
            message
        };

        // Without the drain, a failure would leave the node with a drain that nobody undoes.
        drained?;
        Ok(Outcome::Stop(message))
    }

    /// Describes the faults of the job's devices. The text is empty if they have none.
    fn faults_of_job(&self, inventory: &Inventory) -> Result<String> {
        let all = self.node.gres(inventory, self.variables);
        let lost = faults::lost(inventory, self.node, &all);
        let suspects = all
            .iter()
            .filter(|gres| gres.device.and_then(FaultyDevice::of).is_some())
            .chain(lost.iter().copied());

        let mut descriptions = Vec::new();
        for name in suspects.map(|gres| &gres.name).unique() {
            let named = all.iter().filter(|gres| gres.name == *name).collect_vec();
            let indices = self.indices(name)?;

            let faulty = gres::devices_at(inventory, self.node, &named, &indices)
                .into_iter()
                .filter_map(FaultyDevice::of)
                .collect_vec();
            if !faulty.is_empty() {
                descriptions.push(harm::describe(&faulty));
            }

            for gres in indices.iter().filter_map(|&index| named.get(index)) {
                if is_among(gres, &lost) {
                    descriptions.push(faults::describe_lost(gres, inventory));
                }
            }
        }
        Ok(descriptions.join("; "))
    }

    /// The indices of the job's gres of one name. The variable also has the GPUs of its shards.
    fn indices(&self, name: &str) -> Result<Vec<usize>> {
        if name == GPU {
            let list = self.variables.get(SLURM_JOB_GPUS);
            return Ok(list
                .and_then(|list| gres::parse_indices(list))
                .unwrap_or_default());
        }
        let report = report::ask(self.node, self.job, TIMEOUT)?;
        Ok(report::indices_named(&report.indices, name))
    }

    /// Drains the node, unless it is out of service. Returns `false` if the node has turned out to
    /// be well, and stays in service.
    fn drain(
        &self,
        inventory: &Inventory,
        fetch_again: impl FnOnce() -> Result<Inventory>,
    ) -> Result<bool> {
        let Some(reason) = self.drain_reason(inventory) else {
            return Ok(false);
        };
        if NodeState::ask(self.node)?.is_out() {
            return Ok(true);
        }

        QuietMemo::discard(self.node);
        Action::Drain(reason).apply(self.node)?;

        // If the agent has just resumed the node, it would never undo this drain.
        if self.drain_reason(&fetch_again()?).is_none() {
            Action::Resume.apply(self.node)?;
            return Ok(false);
        }
        Ok(true)
    }

    fn drain_reason(&self, inventory: &Inventory) -> Option<String> {
        let faults = faults::all(inventory, self.node, self.policy, &Variables::new());
        drain::reason(&faults)
    }

    /// Tells a job that cannot be requeued why it stops, and cancels it.
    fn end_job(&self, status: &JobStatus, message: &str) -> Result<()> {
        // A batch script may already run on another of the job's nodes.
        if let Err(failure) = job_control::notify(self.node, status.leader, message) {
            tracing::debug!("the job is not notified: {failure}");
        }
        if status.is_batch {
            self.leave_message(status, message);
        } else {
            self.node.host().sleep(DELIVERY_TIME);
        }

        if !self.site_forces_requeue() || !status.is_batch {
            status.cancel(self.node)?;
        }
        Ok(())
    }

    /// Puts the message into a batch job's output, or else into its `AdminComment`.
    fn leave_message(&self, status: &JobStatus, message: &str) {
        let Err(failure) = job_output::append(self.node, status, self.variables, message) else {
            return;
        };
        tracing::debug!("cannot write to the job's output: {failure}");

        let job = format!("jobid={}", status.name);
        let comment = format!("admincomment={message}");
        let arguments = ["update", &job, &comment];
        if let Err(failure) = self.node.tools.run("scontrol", &arguments, TIMEOUT) {
            tracing::debug!("cannot set the job's AdminComment: {failure}");
        }
    }

    /// Whether Slurm requeues even a `--no-requeue` job when its prolog fails.
    fn site_forces_requeue(&self) -> bool {
        self.node
            .setting("slurm.conf", "PrologFlags")
            .is_some_and(|flags| flags.to_ascii_lowercase().contains("forcerequeueonfail"))
    }
}

fn is_among(gres: &Gres<'_>, others: &[&Gres<'_>]) -> bool {
    others.iter().any(|other| other.files == gres.files)
}
