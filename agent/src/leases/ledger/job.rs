//! The batch job that a caller, a lease or a waiter belongs to.

use serde::{Deserialize, Serialize};

use crate::protocol::leases::BatchJob;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Job {
    /// A waiter that is in no job keeps its devices from everyone.
    #[default]
    #[serde(rename = "everyone")]
    None,
    /// A job of any scheduler, by the name that the caller gives.
    #[serde(rename = "job")]
    Named(BatchJob),
    /// One user's Slurm job, which the caller is known to run in. Slurm keeps jobs apart, so the ledger need only divide
    /// a job's devices within it. A caller who lies about its devices therefore keeps nothing from another job.
    #[serde(rename = "slurm_job")]
    Slurm(SlurmJob),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SlurmJob {
    pub uid: u32,
    pub job: BatchJob,
}

/// The job that a lease was taken in. It is [`Job::Slurm`] only if Slurm has given that job some of the lease's devices.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "SavedJob", into = "SavedJob")]
pub struct TakenIn {
    pub job: Job,
    /// The lease has no process, so the job may end and leave it behind. It therefore blocks only callers in that job.
    pub is_unbound: bool,
}

impl Job {
    /// `is_under_slurm` says that the user is known to run in the job, if that is one of Slurm's.
    pub fn new(name: Option<BatchJob>, uid: u32, is_under_slurm: bool) -> Self {
        match name {
            None => Self::None,
            Some(job) if is_under_slurm && job.is_slurm() => Self::Slurm(SlurmJob { uid, job }),
            Some(job) => Self::Named(job),
        }
    }

    pub fn name(&self) -> Option<&BatchJob> {
        match self {
            Self::None => None,
            Self::Named(job) | Self::Slurm(SlurmJob { job, .. }) => Some(job),
        }
    }

    pub fn is_slurm(&self) -> bool {
        matches!(self, Self::Slurm(_))
    }

    /// The same job by its name alone.
    pub fn as_named(&self) -> Self {
        self.name().cloned().map_or(Self::None, Self::Named)
    }
}

impl TakenIn {
    /// The only job whose callers the lease blocks. `None` if it blocks everyone.
    pub fn only_blocks(&self) -> Option<&BatchJob> {
        if self.is_unbound { self.job.name() } else { None }
    }

    /// Only what matters to other requests, so that the like leases of many jobs can be counted together.
    pub fn for_claim(&self) -> Self {
        match self.job {
            Job::Slurm(_) => self.clone(),
            Job::Named(_) if self.is_unbound => self.clone(),
            Job::Named(_) | Job::None => Self::default(),
        }
    }
}

/// The keys under which the ledger's files have a lease's job.
#[derive(Serialize, Deserialize)]
struct SavedJob {
    job: Option<BatchJob>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    slurm_job: Option<SlurmJob>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    taken_in: Option<BatchJob>,
}

impl From<SavedJob> for TakenIn {
    fn from(saved: SavedJob) -> Self {
        let is_unbound = saved.job.is_some();
        let job = match saved.slurm_job {
            Some(SlurmJob { uid, job }) => Job::new(Some(job), uid, true),
            None => saved.job.or(saved.taken_in).map_or(Job::None, Job::Named),
        };
        Self { job, is_unbound }
    }
}

impl From<TakenIn> for SavedJob {
    fn from(lease: TakenIn) -> Self {
        Self {
            job: lease.only_blocks().cloned(),
            taken_in: lease.job.name().cloned(),
            slurm_job: match lease.job {
                Job::Slurm(job) => Some(job),
                Job::Named(_) | Job::None => None,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_leases_job_is_saved_under_the_released_keys() {
        let slurm_job = json!({"uid": 7, "job": "slurm:1"});
        for (saved, blocks_everyone, is_slurm) in [
            (json!({"job": null}), true, false),
            (json!({"job": null, "taken_in": "pbs:1"}), true, false),
            (json!({"job": "pbs:1", "taken_in": "pbs:1"}), false, false),
            (json!({"job": null, "slurm_job": slurm_job, "taken_in": "slurm:1"}), true, true),
            (json!({"job": "slurm:1", "slurm_job": slurm_job, "taken_in": "slurm:1"}), false, true),
        ] {
            let lease: TakenIn = serde_json::from_value(saved.clone()).unwrap();
            assert_eq!(lease.only_blocks().is_none(), blocks_everyone, "{saved}");
            assert_eq!(lease.job.is_slurm(), is_slurm, "{saved}");
            assert_eq!(json!(lease), saved);
        }
    }
}
