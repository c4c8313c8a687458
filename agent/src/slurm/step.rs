//! The job and the step that a process runs in.

use crate::base::process::{self, Process, Variables};

pub const SLURM_JOB_ID: &str = "SLURM_JOB_ID";

/// Where a process runs under Slurm, by signs that it cannot forge or drop.
#[derive(Clone, Copy)]
pub struct SlurmStep {
    /// For a part of a heterogeneous job, this is the part's own id, while the variable has the first part's.
    pub job: Option<u64>,
    /// `None` for a process that was adopted into the job, as an ssh login is.
    pub stepd: Option<Process>,
}

pub fn is_stepd(pid: u32) -> bool {
    process::name(pid).as_deref() == Some("slurmstepd") && process::uids(pid).first() == Some(&0)
}

/// The job and the step in a slurmstepd's title, which is like `slurmstepd: [12.batch]`.
pub fn step_of(stepd: u32) -> Option<(u64, String)> {
    let title = process::arguments(stepd).concat();
    let (job, step) = title.split_once('[')?.1.split_once('.')?;
    Some((job.parse().ok()?, step.split([']', ' ']).next()?.to_owned()))
}

/// `None` for a process that Slurm neither started nor adopted.
pub fn slurm_step(pid: u32) -> Option<SlurmStep> {
    let stepd = process::lineage(pid).find(|&pid| is_stepd(pid)).and_then(Process::of);
    let in_title = stepd.and_then(|stepd| step_of(stepd.pid)).map(|(job, _)| job);
    let cgroup = process::cgroups(pid).into_iter().find(|path| is_steps_cgroup(path));
    let in_cgroup =
        cgroup.as_ref().and_then(|path| path.split('/').find_map(|part| part.strip_prefix("job_")?.parse().ok()));
    (stepd.is_some() || cgroup.is_some()).then_some(SlurmStep { job: in_title.or(in_cgroup), stepd })
}

/// A user can make cgroups of any name below `user@UID.service`.
fn is_steps_cgroup(path: &str) -> bool {
    path.contains("slurm") && path.contains("/step_") && !path.contains("/user@")
}

/// Puts back Slurm's variables where Flux, `env -i` or an ssh login has dropped them.
pub fn with_slurm_variables(variables: &Variables) -> Variables {
    let mut variables = variables.clone();
    let own = std::process::id();
    let has_job = |variables: &Variables| variables.get(SLURM_JOB_ID).is_some_and(|job| !job.is_empty());
    if let Some(step) = (!has_job(&variables)).then(|| slurm_step(own)).flatten() {
        variables.extend(step.job.map(|job| (SLURM_JOB_ID.to_owned(), job.to_string())));
        let inherited = process::lineage(own).skip(1).filter_map(process::environment).find(has_job);
        variables.extend(inherited.into_iter().flatten().filter(|(name, _)| name.starts_with("SLURM")));
    }
    variables
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_cgroup_that_slurm_made_counts() {
        assert!(super::is_steps_cgroup("/slurm/uid_1000/job_12/step_extern"));
        assert!(super::is_steps_cgroup("/system.slice/slurmstepd.scope/job_12/step_0/user/task_0"));
        assert!(!super::is_steps_cgroup("/system.slice/slurmd.service"));
        assert!(!super::is_steps_cgroup("/user.slice/user-1000.slice/user@1000.service/slurm/job_12/step_0"));
    }
}
