//! The job, the lease and the CPUs that a process runs under.

use devagent_catalog::CpuList;

use crate::base::process::{self, Variables};
use crate::caller::htcondor;
use crate::protocol::leases::BatchJob;
use crate::slurm::step::{SLURM_JOB_ID, slurm_step};

/// The batch job that another process runs in.
pub fn of_process(pid: u32) -> Option<BatchJob> {
    let named = process::environment(pid).and_then(|variables| batch_job(&variables));
    named.or_else(|| Some(BatchJob::new(BatchJob::SLURM, &slurm_step(pid)?.job?.to_string())))
}

/// Whether a process or one of its ancestors runs in this job.
pub fn is_in(pid: u32, job: &BatchJob) -> bool {
    let mut named =
        process::lineage(pid).filter_map(process::environment).filter_map(|variables| batch_job(&variables));
    named.any(|other| other == *job)
        || slurm_step(pid)
            .and_then(|step| step.job)
            .is_some_and(|id| BatchJob::new(BatchJob::SLURM, &id.to_string()) == *job)
}

/// The batch job that a process with these variables runs in, as in `slurm:1234`.
pub fn batch_job(variables: &Variables) -> Option<BatchJob> {
    let schedulers =
        [(BatchJob::SLURM, SLURM_JOB_ID), ("pbs", "PBS_JOBID"), ("lsf", "LSB_JOBID"), ("flux", "FLUX_JOB_ID")];
    let id = |name: &str| variables.get(name).filter(|id| !id.is_empty() && id.len() <= 128);
    let named = schedulers.into_iter().find_map(|(scheduler, name)| Some(BatchJob::new(scheduler, id(name)?)));
    named.or_else(|| Some(BatchJob::new("htcondor", htcondor::job_id(variables)?)))
}

/// The CPUs of a process, if it is bound to fewer than all.
pub fn bound_cpus(pid: u32) -> Option<CpuList> {
    let online: CpuList = std::fs::read_to_string("/sys/devices/system/cpu/online").ok()?.trim().parse().ok()?;
    process::affinity(pid).filter(|cpus| cpus.intersection(&online) != online)
}
