//! Finds the Slurm jobs on this node by their slurmstepd processes, and their devices by their
//! tasks' variables. The controller is asked only where those do not tell, and once for each job.

mod job;
mod label;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::Inventory;
use devagent_exporters::slurm::JobLabel;

use self::job::{Job, Query};
use crate::base::failure::Result;
use crate::base::process::{Process, Variables};
use crate::occupancy::slurm_report::JobHold;
use crate::slurm::gres::GPU;
use crate::slurm::host::Host;
use crate::slurm::node::SlurmNode;
use crate::slurm::report::JobReport;
use crate::slurm::slurmd::is_slurmd;
use crate::slurm::step::{SLURM_JOB_ID, StepKind, StepTitle, is_stepd};

/// For this long, a new process may yet turn into a slurmstepd, and a new step may yet start its
/// tasks.
const START_UP_TIME: Duration = Duration::from_secs(3);

pub(super) struct JobWatch {
    host: Arc<dyn Host>,
    /// The uptime at which each process was first seen.
    first_seen: HashMap<u32, Duration>,
    newest_pid: Option<u32>,
    slurmd: Option<Process>,
    /// By the pid of their slurmstepd.
    steps: HashMap<u32, Step>,
    jobs: BTreeMap<u64, Job>,
    /// The jobs that the controller has put on this node, whether or not they run a step.
    allocated: Vec<u64>,
}

struct Step {
    stepd: Process,
    job: u64,
    kind: StepKind,
    /// The variables of one of its tasks have been read, or need not be.
    is_read: bool,
}

impl JobWatch {
    /// Goes on with the jobs that an earlier agent knew, if they still run.
    pub fn resume(host: Arc<dyn Host>, holds: &[JobHold]) -> Self {
        let mut jobs = BTreeMap::new();
        for hold in holds {
            let Some(id) = hold.number() else {
                continue;
            };
            if hold.is_complete && hold.stepd.is_some_and(|stepd| host.is_alive(stepd)) {
                jobs.insert(id, Job::of_hold(hold, host.now()));
            }
        }

        Self {
            host,
            first_seen: HashMap::new(),
            newest_pid: None,
            slurmd: None,
            steps: HashMap::new(),
            jobs,
            allocated: Vec::new(),
        }
    }

    pub fn slurmd(&self) -> Option<Process> {
        self.slurmd
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Whether the controller has named a job that runs no step here. Only the controller can tell
    /// of such a job's end.
    pub fn has_idle_allocation(&self) -> bool {
        self.allocated
            .iter()
            .any(|id| self.steps.values().all(|step| step.job != *id))
    }

    /// Brings the jobs up to date with the host's processes.
    pub fn look(&mut self) {
        self.steps.retain(|_, step| self.host.is_alive(step.stepd));
        self.slurmd.take_if(|slurmd| !self.host.is_alive(*slurmd));
        self.find_daemons();

        self.jobs.retain(|id, _| {
            self.allocated.contains(id) || self.steps.values().any(|step| step.job == *id)
        });
        self.read_tasks();
    }

    /// Each job, with its devices.
    pub fn holds(&mut self, inventory: &Inventory, node: &SlurmNode) -> Vec<JobHold> {
        let is_unsettled = self.jobs.values().any(|job| !job.is_settled());
        let variables_tell_all = is_unsettled && has_only_gpus(node, inventory);

        let mut holds = Vec::new();
        for (&id, job) in &mut self.jobs {
            if variables_tell_all && job.has_all_gpus {
                job.query = Query::Settled;
            }
            job.resolve_indices(inventory, node);

            let stepds = self
                .steps
                .values()
                .filter(|step| step.job == id)
                .map(|step| step.stepd);
            let oldest = stepds.min_by_key(|stepd| (stepd.start, stepd.pid));
            holds.push(job.hold(id, oldest));
        }
        holds
    }

    /// The jobs that the controller is to be asked about now. A job is not returned again until
    /// [`Self::take_answer`] has been given a failure for it.
    pub fn take_questions(&mut self, inventory: &Inventory, node: &SlurmNode) -> Vec<u64> {
        let now = self.host.now().uptime;
        let mut due = Vec::new();
        for (&id, job) in &mut self.jobs {
            let Query::Due { uptime, failures } = job.query else {
                continue;
            };
            if now < uptime {
                continue;
            }
            // The batch script may be about to start, and its variables would spare the question.
            if now < job.found + START_UP_TIME && has_only_gpus(node, inventory) {
                continue;
            }
            job.query = Query::Asked { failures };
            due.push(id);
        }
        due
    }

    pub fn take_answer(&mut self, id: u64, answer: Result<JobReport>) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        let Query::Asked { failures } = job.query else {
            return;
        };
        match answer {
            Ok(report) => job.take_report(report),
            Err(failure) => {
                tracing::warn!("the devices of Slurm job {id} are unknown, because {failure}");
                job.query = Query::retry(self.host.now().uptime, failures);
            }
        }
    }

    /// The jobs whose devices are known, and whose ids only the controller can confirm. Each is
    /// returned once.
    pub fn take_label_questions(&mut self) -> Vec<u64> {
        let mut due = Vec::new();
        for (&id, job) in &mut self.jobs {
            if job.is_settled() && mem::take(&mut job.has_doubtful_label) {
                due.push(id);
            }
        }
        due
    }

    /// Without an answer, the job's variables are believed.
    pub fn take_label(&mut self, id: u64, answer: Result<JobLabel>) {
        match (self.jobs.get_mut(&id), answer) {
            (Some(job), Ok(label)) => job.label = label,
            (None, Ok(_)) => {}
            (_, Err(failure)) => {
                tracing::debug!("cannot confirm the id of Slurm job {id}: {failure}")
            }
        }
    }

    /// Takes the controller's list of the jobs on this node. Since the controller has answered, the
    /// questions that it has failed are put again at once.
    pub fn take_allocated(&mut self, ids: Vec<u64>) {
        let now = self.host.now();
        for &id in &ids {
            let job = self
                .jobs
                .entry(id)
                .or_insert_with(|| Job::new(now.time, now.uptime));
            if let Query::Due { uptime, .. } = &mut job.query {
                *uptime = now.uptime;
            }
        }
        self.allocated = ids;
    }

    /// The processes that were first seen within [`START_UP_TIME`].
    fn young_pids(&self) -> Vec<u32> {
        let now = self.host.now().uptime;
        let young = self
            .first_seen
            .iter()
            .filter(|(_, seen)| now < **seen + START_UP_TIME);
        young.map(|(pid, _)| *pid).collect()
    }

    /// Looks for slurmd and for slurmstepds, among the young processes only.
    fn find_daemons(&mut self) {
        let newest_pid = self.host.newest_pid();
        let is_unchanged = newest_pid.is_some() && newest_pid == self.newest_pid;
        self.newest_pid = newest_pid;
        if is_unchanged && self.young_pids().is_empty() {
            return;
        }

        let Some(pids) = self.host.pids() else { return };
        let now = self.host.now().uptime;
        self.first_seen = pids
            .map(|pid| (pid, self.first_seen.get(&pid).copied().unwrap_or(now)))
            .collect();

        for pid in self.young_pids() {
            if self.steps.contains_key(&pid) {
                continue;
            }
            match self.host.name(pid).as_deref() {
                Some("slurmd") if self.is_original(pid, is_slurmd) => {
                    self.slurmd = self.host.process(pid)
                }
                Some("slurmstepd") if self.is_original(pid, is_stepd) => self.add_step(pid),
                _ => {}
            }
        }
    }

    /// A daemon's forks of itself do not count, since they are about to become something else.
    fn is_original(&self, pid: u32, is_daemon: fn(&dyn Host, u32) -> bool) -> bool {
        let host = &*self.host;
        is_daemon(host, pid)
            && !host
                .parent(pid)
                .is_some_and(|parent| is_daemon(host, parent))
    }

    fn add_step(&mut self, pid: u32) {
        let Some(stepd) = self.host.process(pid) else {
            return;
        };
        let Some(title) = StepTitle::read(&*self.host, pid) else {
            return;
        };

        let started = self.host.started(stepd);
        let job = self
            .jobs
            .entry(title.job)
            .or_insert_with(|| Job::new(started, self.host.now().uptime));
        // A start time is worked out from two clocks, so a small difference must not move the
        // job's.
        job.since = job.since.min(started + Duration::from_secs(1));

        let is_read = title.kind == StepKind::Extern || job.is_settled();
        self.steps.insert(
            pid,
            Step {
                stepd,
                job: title.job,
                kind: title.kind,
                is_read,
            },
        );
    }

    /// Reads the variables of one task of each new step.
    fn read_tasks(&mut self) {
        if self.steps.values().all(|step| step.is_read) {
            return;
        }

        for pid in self.young_pids() {
            let Some(parent) = self.host.parent(pid) else {
                continue;
            };
            let Some(step) = self.steps.get_mut(&parent) else {
                continue;
            };
            if step.is_read {
                continue;
            }
            let Some(variables) = self.host.environment(pid).filter(are_of_task) else {
                continue;
            };
            let Some(job) = self.jobs.get_mut(&step.job) else {
                continue;
            };

            step.is_read = true;
            job.take_task(step.job, step.kind, self.host.real_uid(pid), &variables);
        }
    }
}

/// A slurmstepd has other children than its tasks, and a task has no variables until it has
/// started.
fn are_of_task(variables: &Variables) -> bool {
    variables.contains_key(SLURM_JOB_ID) && variables.contains_key("SLURM_TASK_PID")
}

/// Whether a job's variables can tell all of its devices.
fn has_only_gpus(node: &SlurmNode, inventory: &Inventory) -> bool {
    let all = node.gres(inventory, &Variables::new());
    all.iter()
        .all(|gres| gres.device.is_none() || gres.name == GPU)
}
