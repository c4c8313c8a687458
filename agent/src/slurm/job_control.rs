//! Asks the controller for a job's state, and tells, requeues or cancels the job.
//!
//! The answer that decides which job is acted on has no text of a user's, such as a job's name,
//! since Slurm escapes nothing.

use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::slurm::node::SlurmNode;
use crate::slurm::tools::TIMEOUT;

const FIELDS: &str =
    "JobID:20,State:30,BatchFlag:9,Requeue:9,RestartCnt:9,HetJobID:20,ArrayJobID:20,ArrayTaskID:20";

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub(super) enum JobState {
    #[strum(
        serialize = "RUNNING",
        serialize = "CONFIGURING",
        serialize = "SUSPENDED"
    )]
    Running,
    /// Slurm does not yet show how the job has ended.
    Completing,
    Completed,
    Failed,
    /// Such as pending, cancelled or out of time.
    Other,
}

#[derive(Debug, PartialEq)]
pub(super) struct JobStatus {
    pub state: JobState,
    pub is_batch: bool,
    /// Neither `--no-requeue` nor `JobRequeue=0` forbids it, and it is a batch job.
    pub can_be_requeued: bool,
    pub restarts: u32,
    /// The job whose output the user reads. That is the first part of a heterogeneous job.
    pub leader: u64,
    /// What names this job and no other to Slurm's programs. One task of an array has the array's
    /// own number, which would name all of its tasks.
    pub name: String,
}

impl JobStatus {
    /// This fetches only the one job, or its array.
    pub fn ask(node: &SlurmNode, job: u64) -> Result<Self> {
        let id = job.to_string();
        let arguments = [
            "--noheader",
            "--states",
            "all",
            "--jobs",
            &id,
            "--Format",
            FIELDS,
        ];
        let report = node.tools.run("squeue", &arguments, TIMEOUT)?;
        report
            .lines()
            .find_map(|line| Self::parse(line, job))
            .ok_or_else(|| Code::Failed.because(format!("squeue does not list job {job}")))
    }

    /// `None` for another job's line. A field that does not apply is `N/A`.
    fn parse(line: &str, job: u64) -> Option<Self> {
        let (id, state, batch, requeue, restarts, leader, array, task) =
            line.split_whitespace().collect_tuple()?;
        if id.parse() != Ok(job) {
            return None;
        }

        let leader = match leader.parse() {
            Ok(0) | Err(_) => job,
            Ok(leader) => leader,
        };
        let name = match (array.parse::<u64>(), task.parse::<u64>()) {
            (Ok(array), Ok(task)) => format!("{array}_{task}"),
            _ => leader.to_string(),
        };
        let is_batch = batch != "0";
        Some(Self {
            state: state.parse().unwrap_or(JobState::Other),
            is_batch,
            can_be_requeued: is_batch && requeue != "0",
            restarts: restarts.parse().ok()?,
            leader,
            name,
        })
    }

    /// Slurm also requeues a job that has ended or was cancelled, so look at its state first.
    pub fn requeue(&self, node: &SlurmNode) -> Result<()> {
        node.tools
            .run("scontrol", &["requeue", &self.name], TIMEOUT)?;
        Ok(())
    }

    pub fn cancel(&self, node: &SlurmNode) -> Result<()> {
        node.tools.run("scancel", &[&self.name], TIMEOUT)?;
        Ok(())
    }
}

/// Has srun or salloc print a line, or else puts it into the output of a running batch script. The
/// controller answers before it has passed the line on.
pub(super) fn notify(node: &SlurmNode, job: u64, message: &str) -> Result<()> {
    node.tools
        .run("scontrol", &["notify", &job.to_string(), message], TIMEOUT)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::testing::{ASK_STATUS, Bench};

    fn status(report: &str) -> JobStatus {
        let bench = Bench::gpus();
        bench.host.answer(ASK_STATUS, report);
        JobStatus::ask(&bench.node(), 12).unwrap()
    }

    #[test]
    fn the_task_that_has_its_arrays_number_is_named_alone() {
        let task = status("13 FAILED 1 1 0 N/A 12 0\n12 RUNNING 1 1 2 N/A 12 7\n");
        assert_eq!(task.name, "12_7");
        assert_eq!((task.state, task.restarts), (JobState::Running, 2));
    }

    #[test]
    fn a_part_of_a_heterogeneous_job_is_named_by_the_first_part() {
        let part = status("12 RUNNING 1 1 0 11 12 N/A");
        assert_eq!((part.name.as_str(), part.leader), ("11", 11));
    }

    #[test]
    fn only_a_batch_job_that_allows_it_can_be_requeued() {
        for (flags, can_be_requeued) in [("1 1", true), ("1 0", false), ("0 1", false)] {
            let job = status(&format!("12 TIMEOUT {flags} 0 N/A 12 N/A"));
            assert_eq!(job.can_be_requeued, can_be_requeued, "{flags}");
            assert_eq!((job.name.as_str(), job.state), ("12", JobState::Other));
        }
    }
}
