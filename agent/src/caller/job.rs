//! The batch job and the CPUs that a process runs under.

use std::fs;

use devagent_catalog::CpuList;

use crate::base::process::{self, Variables};
use crate::caller::htcondor;
use crate::protocol::leases::BatchJob;
use crate::slurm::step::{SLURM_JOB_ID, slurm_step};

/// Each scheduler, with the variable that has the id of its job. The first that is set counts.
const JOB_VARIABLES: [(&str, &str); 4] = [
    (BatchJob::SLURM, SLURM_JOB_ID),
    ("pbs", "PBS_JOBID"),
    ("lsf", "LSB_JOBID"),
    ("flux", "FLUX_JOB_ID"),
];
const ID_LIMIT: usize = 128;

/// The batch job that another process runs in.
pub fn of_process(pid: u32) -> Option<BatchJob> {
    named_by(pid).or_else(|| slurm_job(pid))
}

/// Whether a process or one of its ancestors runs in this job.
pub fn is_in(pid: u32, job: &BatchJob) -> bool {
    let is_named = process::lineage(pid)
        .filter_map(named_by)
        .any(|named| named == *job);
    is_named || slurm_job(pid).as_ref() == Some(job)
}

/// The job that a process's variables name.
fn named_by(pid: u32) -> Option<BatchJob> {
    batch_job(&process::environment(pid)?)
}

/// The job into which Slurm has started or adopted a process, whatever its variables say.
fn slurm_job(pid: u32) -> Option<BatchJob> {
    let id = slurm_step(pid)?.job?;
    Some(BatchJob::new(BatchJob::SLURM, &id.to_string()))
}

/// The batch job that a process with these variables runs in, as in `slurm:1234`.
pub fn batch_job(variables: &Variables) -> Option<BatchJob> {
    for (scheduler, name) in JOB_VARIABLES {
        if let Some(id) = variables.get(name)
            && !id.is_empty()
            && id.len() <= ID_LIMIT
        {
            return Some(BatchJob::new(scheduler, id));
        }
    }
    Some(BatchJob::new("htcondor", htcondor::job_id(variables)?))
}

/// The CPUs of a process, if it is bound to fewer than all.
pub fn bound_cpus(pid: u32) -> Option<CpuList> {
    let online = online_cpus()?;
    let cpus = process::affinity(pid)?;
    if cpus.intersection(&online) == online {
        return None;
    }
    Some(cpus)
}

fn online_cpus() -> Option<CpuList> {
    match fs::read_to_string("/sys/devices/system/cpu/online") {
        Ok(list) => list.trim().parse().ok(),
        Err(error) => {
            tracing::debug!("cannot read which CPUs are online: {error}");
            None
        }
    }
}
