//! The job and the step that a process runs in.

use crate::base::process::{Process, Variables};
use crate::slurm::host::{Host, RealHost};

pub const SLURM_JOB_ID: &str = "SLURM_JOB_ID";

/// Where a process runs under Slurm, by signs that the process can neither forge nor drop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlurmStep {
    /// For a part of a heterogeneous job, this is the part's own id, while the variable has the
    /// first part's.
    pub job: Option<u64>,
    /// `None` for a process that was adopted into the job, as an ssh login is.
    pub stepd: Option<Process>,
}

/// What the title of a slurmstepd says. It is like `slurmstepd: [12.batch]`.
pub(super) struct StepTitle {
    pub job: u64,
    pub kind: StepKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum StepKind {
    /// The batch script or the interactive shell, whose variables cover the whole job.
    Script,
    /// The step that adopts processes from outside. It starts no task.
    Extern,
    /// A step that srun has started.
    Numbered,
}

impl StepTitle {
    pub fn read(host: &dyn Host, stepd: u32) -> Option<Self> {
        let title = host.arguments(stepd).concat();
        let (_, id) = title.split_once('[')?;
        let (job, step) = id.split_once('.')?;
        let kind = match step.split([']', ' ']).next()? {
            "batch" | "interactive" => StepKind::Script,
            "extern" => StepKind::Extern,
            _ => StepKind::Numbered,
        };
        Some(Self {
            job: job.parse().ok()?,
            kind,
        })
    }
}

/// Any user can give a process that name, so only root's counts.
pub(super) fn is_stepd(host: &dyn Host, pid: u32) -> bool {
    host.name(pid).as_deref() == Some("slurmstepd") && host.real_uid(pid) == Some(0)
}

/// `None` for a process that Slurm neither started nor adopted.
pub fn slurm_step(pid: u32) -> Option<SlurmStep> {
    find(&RealHost, pid)
}

/// The same as [`slurm_step`], on any host.
pub(super) fn find(host: &dyn Host, pid: u32) -> Option<SlurmStep> {
    let stepd = host
        .lineage(pid)
        .find(|&pid| is_stepd(host, pid))
        .and_then(|pid| host.process(pid));
    let title = stepd.and_then(|stepd| StepTitle::read(host, stepd.pid));
    let cgroup = host
        .cgroups(pid)
        .into_iter()
        .find(|path| is_step_cgroup(path));
    if stepd.is_none() && cgroup.is_none() {
        return None;
    }

    let job = match title {
        Some(title) => Some(title.job),
        None => cgroup.and_then(|path| job_of_cgroup(host, &path)),
    };
    Some(SlurmStep { job, stepd })
}

/// A user can make cgroups of any name below `user@UID.service`, so those do not count.
fn is_step_cgroup(path: &str) -> bool {
    path.contains("slurm") && path.contains("/step_") && !path.contains("/user@")
}

fn job_of_cgroup(host: &dyn Host, path: &str) -> Option<u64> {
    let in_path = path
        .split('/')
        .find_map(|part| part.strip_prefix("job_")?.parse().ok());
    in_path.or_else(|| job_of_neighbouring_stepd(host, job_cgroup(path)?))
}

/// The cgroup of the job that a step's cgroup is part of.
fn job_cgroup(step_cgroup: &str) -> Option<&str> {
    let (job, _) = step_cgroup.split_once("/step_")?;
    Some(job)
}

/// From Slurm 26.05, a job's cgroup is named after its SLUID, which does not tell its id. Each of
/// its slurmstepd processes is in that cgroup too, and has the id in its title.
fn job_of_neighbouring_stepd(host: &dyn Host, cgroup: &str) -> Option<u64> {
    for pid in host.pids()?.filter(|&pid| is_stepd(host, pid)) {
        let paths = host.cgroups(pid);
        if paths.iter().any(|path| job_cgroup(path) == Some(cgroup))
            && let Some(title) = StepTitle::read(host, pid)
        {
            return Some(title.job);
        }
    }
    None
}

/// The id of the job that these variables name.
pub(super) fn named_job(variables: &Variables) -> Option<&str> {
    variables
        .get(SLURM_JOB_ID)
        .map(String::as_str)
        .filter(|job| !job.is_empty())
}

/// Puts back this process's Slurm variables where Flux, `env -i` or an ssh login has dropped them.
pub fn with_slurm_variables(host: &dyn Host, variables: &Variables) -> Variables {
    with_slurm_variables_of(host, host.own_pid(), variables)
}

/// The same for any process.
pub fn with_slurm_variables_of(host: &dyn Host, pid: u32, variables: &Variables) -> Variables {
    let mut variables = variables.clone();
    if named_job(&variables).is_some() {
        return variables;
    }
    let Some(step) = find(host, pid) else {
        return variables;
    };

    if let Some(job) = step.job {
        variables.insert(SLURM_JOB_ID.to_owned(), job.to_string());
    }
    let mut of_ancestors = host.lineage(pid).filter_map(|pid| host.environment(pid));
    if let Some(inherited) = of_ancestors.find(|variables| named_job(variables).is_some()) {
        variables.extend(
            inherited
                .into_iter()
                .filter(|(name, _)| name.starts_with("SLURM")),
        );
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::testing::{MadeUpHost, MadeUpProcess, OWN_PID, STEPD, USER, variables};

    #[test]
    fn only_a_cgroup_that_slurm_made_counts() {
        assert!(is_step_cgroup("/slurm/uid_1000/job_12/step_extern"));
        assert!(is_step_cgroup(
            "/system.slice/slurmstepd.scope/job_12/step_0/user/task_0"
        ));
        assert!(!is_step_cgroup("/system.slice/slurmd.service"));
        assert!(!is_step_cgroup(
            "/user.slice/user-1000.slice/user@1000.service/slurm/job_12/step_0"
        ));
    }

    #[test]
    fn a_title_gives_the_job_and_the_kind_of_step() {
        let host = MadeUpHost::new();
        for (step, kind) in [
            ("12.batch", StepKind::Script),
            ("12.interactive", StepKind::Script),
            ("12.extern", StepKind::Extern),
            ("12.3", StepKind::Numbered),
        ] {
            host.start(STEPD, MadeUpProcess::stepd(step));
            let title = StepTitle::read(&*host, STEPD).unwrap();
            assert_eq!((title.job, title.kind), (12, kind));
        }
    }

    #[test]
    fn a_step_is_found_by_an_ancestor_that_is_roots_slurmstepd() {
        let host = MadeUpHost::new();
        host.start(STEPD, MadeUpProcess::stepd("12.0"));
        host.start(300, MadeUpProcess::of_user(STEPD, "SLURM_JOB_ID=11"));
        host.start(301, MadeUpProcess::of_user(300, ""));
        let stepd = Some(Process::made_up(STEPD));
        assert_eq!(
            find(&*host, 301),
            Some(SlurmStep {
                job: Some(12),
                stepd
            })
        );

        host.start(
            STEPD,
            MadeUpProcess {
                uid: USER,
                ..MadeUpProcess::stepd("12.0")
            },
        );
        assert_eq!(find(&*host, 301), None);
    }

    #[test]
    fn an_adopted_login_is_found_by_its_cgroup() {
        let host = MadeUpHost::new();
        let cgroups = vec![
            "/".to_owned(),
            "/slurm/uid_1000/job_12/step_extern".to_owned(),
        ];
        host.start(
            OWN_PID,
            MadeUpProcess {
                cgroups,
                ..MadeUpProcess::of_user(1, "")
            },
        );
        assert_eq!(
            find(&*host, OWN_PID),
            Some(SlurmStep {
                job: Some(12),
                stepd: None
            })
        );
        assert_eq!(
            with_slurm_variables(&*host, &variables("A=1")),
            variables("A=1 SLURM_JOB_ID=12")
        );
    }

    #[test]
    fn a_cgroup_with_a_sluid_belongs_to_the_job_of_the_slurmstepd_in_it() {
        let host = MadeUpHost::new();
        let scope = "/system.slice/slurmstepd.scope";
        for (pid, step, sluid, uid) in [
            (290, "10.extern", "sB2", USER),
            (291, "11.extern", "sB22", 0),
            (292, "12.extern", "sB2", 0),
        ] {
            let cgroups = vec![format!("{scope}/{sluid}/step_extern/slurm")];
            host.start(
                pid,
                MadeUpProcess {
                    cgroups,
                    uid,
                    ..MadeUpProcess::stepd(step)
                },
            );
        }

        for (sluid, job) in [("sB2", Some(12)), ("sC3", None)] {
            let cgroups = vec![format!("{scope}/{sluid}/step_extern/user/task_special")];
            host.start(
                OWN_PID,
                MadeUpProcess {
                    cgroups,
                    ..MadeUpProcess::of_user(1, "")
                },
            );
            assert_eq!(find(&*host, OWN_PID), Some(SlurmStep { job, stepd: None }));
        }
    }

    #[test]
    fn dropped_variables_come_back_from_the_nearest_ancestor_that_has_them() {
        let host = MadeUpHost::new();
        host.start(STEPD, MadeUpProcess::stepd("12.0"));
        host.start(
            300,
            MadeUpProcess::of_user(STEPD, "SLURM_JOB_ID=12 SLURM_STEP_GPUS=3 HOME=/h"),
        );
        host.start(301, MadeUpProcess::of_user(300, "SLURM_JOB_ID="));
        host.start(OWN_PID, MadeUpProcess::of_user(301, ""));
        assert_eq!(
            with_slurm_variables(&*host, &variables("A=1")),
            variables("A=1 SLURM_JOB_ID=12 SLURM_STEP_GPUS=3")
        );

        let own = variables("SLURM_JOB_ID=12");
        assert_eq!(with_slurm_variables(&*host, &own), own);
    }

    #[test]
    fn a_process_outside_slurm_inherits_no_job() {
        let host = MadeUpHost::new();
        host.start(300, MadeUpProcess::of_user(1, "SLURM_JOB_ID=12"));
        host.start(OWN_PID, MadeUpProcess::of_user(300, ""));
        assert_eq!(
            with_slurm_variables(&*host, &Variables::new()),
            Variables::new()
        );
    }
}
