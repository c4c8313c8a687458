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
    /// One user's Slurm job, which the caller is known to run in. Slurm keeps jobs apart, so the
    /// ledger need only divide a job's devices within it. A caller who lies about its devices
    /// therefore keeps nothing from another job.
    #[serde(rename = "slurm_job")]
    Slurm(SlurmJob),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SlurmJob {
    pub uid: u32,
    pub job: BatchJob,
}

/// The job that a lease was taken in.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "SavedJob", into = "SavedJob")]
pub struct TakenIn {
    /// This is [`Job::Slurm`] only if Slurm has given the job some of the lease's devices.
    pub job: Job,
    /// The lease has no process, so the job may end and leave it behind. The lease therefore blocks
    /// only callers in that job.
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

    /// The same job, known only by its name.
    pub fn as_named(&self) -> Self {
        match self.name() {
            Some(job) => Self::Named(job.clone()),
            None => Self::None,
        }
    }
}

impl TakenIn {
    /// The only job whose callers the lease blocks. `None` if it blocks everyone.
    pub fn only_blocks(&self) -> Option<&BatchJob> {
        if self.is_unbound {
            self.job.name()
        } else {
            None
        }
    }

    /// Keeps only what matters to other requests, so that similar leases of many jobs can be
    /// counted together.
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
    /// The only job that the lease blocks, if the lease is unbound.
    job: Option<BatchJob>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    slurm_job: Option<SlurmJob>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    taken_in: Option<BatchJob>,
}

impl From<SavedJob> for TakenIn {
    fn from(saved: SavedJob) -> Self {
        let is_unbound = saved.job.is_some();
        let job = if let Some(slurm_job) = saved.slurm_job
            && slurm_job.job.is_slurm()
        {
            Job::Slurm(slurm_job)
        } else if let Some(job) = saved.job.or(saved.taken_in) {
            Job::Named(job)
        } else {
            Job::None
        };
        Self { job, is_unbound }
    }
}

impl From<TakenIn> for SavedJob {
    fn from(taken_in: TakenIn) -> Self {
        Self {
            job: taken_in.only_blocks().cloned(),
            taken_in: taken_in.job.name().cloned(),
            slurm_job: match taken_in.job {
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
        let unbound_in_slurm =
            json!({"job": "slurm:1", "slurm_job": slurm_job, "taken_in": "slurm:1"});
        let bound_in_slurm = json!({"job": null, "slurm_job": slurm_job, "taken_in": "slurm:1"});
        for (saved, blocks_everyone, is_slurm) in [
            (json!({"job": null}), true, false),
            (json!({"job": null, "taken_in": "pbs:1"}), true, false),
            (json!({"job": "pbs:1", "taken_in": "pbs:1"}), false, false),
            (bound_in_slurm, true, true),
            (unbound_in_slurm, false, true),
        ] {
            let taken_in: TakenIn = serde_json::from_value(saved.clone()).unwrap();
            assert_eq!(taken_in.only_blocks().is_none(), blocks_everyone, "{saved}");
            assert_eq!(taken_in.job.is_slurm(), is_slurm, "{saved}");
            assert_eq!(json!(taken_in), saved);
        }
    }
}
