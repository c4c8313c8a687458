//! Finds the Slurm jobs on this node by their slurmstepd processes, and their devices by their tasks' variables. Only where
//! those do not tell is the controller asked, once for each job.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant, SystemTime};

use devagent_catalog::{DeviceId, Holder, HolderKind, Inventory, Owner};
use itertools::Itertools;

use crate::base::failure::Result;
use crate::base::process::{self, Process, Variables};
use crate::base::users;
use crate::occupancy::slurm_report::JobHold;
use crate::slurm::node::{GPU, SlurmNode, is_slurmd};
use crate::slurm::report::{Indices, JobReport};
use crate::slurm::share::{in_runtime_order, numbers};
use crate::slurm::step::{self, SLURM_JOB_ID};

/// A new process may yet turn into a slurmstepd, and a new step may yet start its tasks.
const YOUTH: Duration = Duration::from_secs(3);
/// The waits before each further question to a controller that has not answered. The last one is repeated.
const RETRIES: [Duration; 3] = [Duration::from_secs(20), Duration::from_secs(120), Duration::from_secs(900)];

/// Whether any device is Slurm's to give out.
pub fn has_slurm(inventory: &Inventory) -> bool {
    inventory.devices.iter().any(|device| device.policy.dedicated && device.policy.owner == Owner::Slurm)
}

#[derive(Default)]
pub struct JobWatch {
    /// When each process was first seen.
    seen: HashMap<u32, Instant>,
    newest_process: Option<u32>,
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
    /// The batch script's step, whose variables cover the whole job.
    is_script: bool,
    /// One of its tasks has been read, or it has none to read.
    is_read: bool,
}

struct Job {
    since: SystemTime,
    found: Instant,
    owner: Option<(u32, String)>,
    /// Slurm's numbers of its devices, until they have been translated.
    indices: Indices,
    /// They stay its own whatever gres.conf says later.
    devices: Vec<DeviceId>,
    has_all_gpus: bool,
    question: Question,
}

/// Whether the controller is to be asked for a job's devices.
#[derive(Clone, Copy, PartialEq)]
enum Question {
    Due { time: Instant, failures: usize },
    Asked { failures: usize },
    Settled,
}

impl JobWatch {
    /// Goes on with the jobs that an earlier agent knew, if they still run.
    pub fn resume(holds: &[JobHold]) -> Self {
        let mut watch = Self::default();
        for hold in holds.iter().filter(|hold| hold.is_complete) {
            let (Some(stepd), Ok(id)) = (hold.stepd, hold.holder.id.parse()) else { continue };
            if stepd.is_alive() {
                let mut job = Job::new(hold.holder.since.unwrap_or_else(SystemTime::now));
                job.owner = hold.holder.uid.map(|uid| (uid, hold.holder.command.clone().unwrap_or_default()));
                job.devices.clone_from(&hold.devices);
                job.question = Question::Settled;
                watch.jobs.insert(id, job);
            }
        }
        watch
    }

    pub fn slurmd(&self) -> Option<Process> {
        self.slurmd
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Whether the controller has named a job that runs no step here, so that only the controller can tell of its end.
    pub fn has_idle_allocation(&self) -> bool {
        self.allocated.iter().any(|id| self.steps.values().all(|step| step.job != *id))
    }

    /// Reads `/proc`.
    pub fn look(&mut self) {
        self.steps.retain(|_, step| step.stepd.is_alive());
        self.slurmd.take_if(|slurmd| !slurmd.is_alive());
        self.find_daemons();
        self.jobs.retain(|id, _| self.allocated.contains(id) || self.steps.values().any(|step| step.job == *id));
        self.read_tasks();
    }

    /// Each job's devices.
    pub fn holds(&mut self, inventory: &Inventory, node: &SlurmNode) -> Vec<JobHold> {
        let is_unsettled = self.jobs.values().any(|job| job.question != Question::Settled);
        let has_only_gpus = is_unsettled && has_only_gpus(node, inventory);
        let mut holds = Vec::new();
        for (id, job) in &mut self.jobs {
            if has_only_gpus && job.has_all_gpus {
                job.question = Question::Settled;
            }
            job.translate(inventory, node);

            let mut holder = Holder::new(HolderKind::Job, id.to_string());
            holder.since = Some(job.since);
            holder.uid = job.owner.as_ref().map(|(uid, _)| *uid);
            holder.command = job.owner.as_ref().map(|(_, name)| name.chars().take(64).collect());
            holder.user = holder.uid.and_then(users::name);
            let stepds = self.steps.values().filter(|step| step.job == *id).map(|step| step.stepd);
            holds.push(JobHold {
                holder,
                devices: job.devices.clone(),
                stepd: stepds.min_by_key(|stepd| (stepd.start, stepd.pid)),
                is_complete: job.question == Question::Settled,
            });
        }
        holds
    }

    /// The jobs that the controller is to be asked about now. Each is given once, until [`Self::take_answer`].
    pub fn take_questions(&mut self, inventory: &Inventory, node: &SlurmNode) -> Vec<u64> {
        let mut due = Vec::new();
        for (id, job) in &mut self.jobs {
            let Question::Due { time, failures } = job.question else { continue };
            // The batch script may be about to start, and would spare the question.
            if time <= Instant::now() && (job.found.elapsed() >= YOUTH || !has_only_gpus(node, inventory)) {
                job.question = Question::Asked { failures };
                due.push(*id);
            }
        }
        due
    }

    pub fn take_answer(&mut self, id: u64, answer: Result<JobReport>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Question::Asked { failures } = job.question else { return };
        match answer {
            Ok(report) => {
                job.indices.extend(report.indices);
                job.owner = report.owner.or(job.owner.take());
                job.question = Question::Settled;
            }
            Err(failure) => {
                tracing::warn!("the devices of Slurm job {id} are unknown, because {failure}");
                let wait = RETRIES[failures.min(RETRIES.len() - 1)].mul_f64(1.0 + fastrand::f64());
                job.question = Question::Due { time: Instant::now() + wait, failures: failures + 1 };
            }
        }
    }

    /// Takes the controller's list of the jobs on this node. Since it has answered, open questions are put again at once.
    pub fn take_allocated(&mut self, ids: Vec<u64>) {
        for id in &ids {
            let job = self.jobs.entry(*id).or_insert_with(|| Job::new(SystemTime::now()));
            if let Question::Due { time, .. } = &mut job.question {
                *time = Instant::now();
            }
        }
        self.allocated = ids;
    }

    /// Looks only at the processes that are new.
    fn find_daemons(&mut self) {
        let newest = process::newest();
        let has_young = self.seen.values().any(|seen| seen.elapsed() < YOUTH);
        if std::mem::replace(&mut self.newest_process, newest) == newest && newest.is_some() && !has_young {
            return;
        }
        let Some(all) = process::all() else { return };
        self.seen = all.map(|pid| (pid, self.seen.get(&pid).copied().unwrap_or_else(Instant::now))).collect();
        let young = self.seen.iter().filter(|(pid, seen)| seen.elapsed() < YOUTH && !self.steps.contains_key(pid));
        for pid in young.map(|(pid, _)| *pid).collect_vec() {
            match process::name(pid).as_deref() {
                // Each daemon's copies of itself are about to become something else.
                Some("slurmd") if is_slurmd(pid) && !process::parent(pid).is_some_and(is_slurmd) => {
                    self.slurmd = Process::of(pid);
                }
                Some("slurmstepd") if step::is_stepd(pid) && !process::parent(pid).is_some_and(step::is_stepd) => {
                    self.add_step(pid);
                }
                _ => {}
            }
        }
    }

    fn add_step(&mut self, pid: u32) {
        let (Some(stepd), Some((id, name))) = (Process::of(pid), step::step_of(pid)) else { return };
        let job = self.jobs.entry(id).or_insert_with(|| Job::new(stepd.started()));
        job.since = job.since.min(stepd.started() + Duration::from_secs(1));
        let is_read = name == "extern" || job.question == Question::Settled;
        let is_script = ["batch", "interactive"].contains(&name.as_str());
        self.steps.insert(pid, Step { stepd, job: id, is_script, is_read });
    }

    fn read_tasks(&mut self) {
        if self.steps.values().all(|step| step.is_read) {
            return;
        }
        for (&pid, _) in self.seen.iter().filter(|(_, seen)| seen.elapsed() < YOUTH) {
            let Some(step) =
                process::parent(pid).and_then(|parent| self.steps.get_mut(&parent)).filter(|step| !step.is_read)
            else {
                continue;
            };
            let variables = process::environment(pid)
                .filter(|variables| variables.contains_key(SLURM_JOB_ID) && variables.contains_key("SLURM_TASK_PID"));
            if let Some((variables, job)) = variables.zip(self.jobs.get_mut(&step.job)) {
                step.is_read = true;
                job.learn(pid, &variables, step.is_script);
            }
        }
    }
}

impl Job {
    fn new(since: SystemTime) -> Self {
        let found = Instant::now();
        Self {
            since,
            found,
            owner: None,
            indices: Vec::new(),
            devices: Vec::new(),
            has_all_gpus: false,
            question: Question::Due { time: found, failures: 0 },
        }
    }

    /// A step on another node inherits the job's variable from the first node, so only its own counts.
    fn learn(&mut self, task: u32, variables: &Variables, is_script: bool) {
        let name = variables.get("SLURM_JOB_NAME").cloned().unwrap_or_default();
        self.owner = self.owner.take().or(process::uids(task).first().map(|uid| (*uid, name)));
        let gpus =
            variables.get(if is_script { "SLURM_JOB_GPUS" } else { "SLURM_STEP_GPUS" }).and_then(|list| numbers(list));
        self.indices.extend(gpus.into_iter().flatten().map(|index| (GPU.to_owned(), index)));
        self.has_all_gpus |= is_script;
    }

    /// Turns its indices into devices, once the node's devices are known.
    fn translate(&mut self, inventory: &Inventory, node: &SlurmNode) {
        if self.indices.is_empty() || inventory.devices.iter().any(|device| device.health().awaits_first_answer) {
            return;
        }
        let devices = devices_at(node, inventory, &self.indices);
        if devices.len() == self.indices.len() {
            self.indices.clear();
        }
        self.devices = self.devices.drain(..).chain(devices).unique().collect();
    }
}

/// Whether a job's variables can tell all of its devices.
fn has_only_gpus(node: &SlurmNode, inventory: &Inventory) -> bool {
    node.gres(inventory, &Variables::new()).iter().all(|gres| gres.device.is_none() || gres.name == GPU)
}

/// The devices that a job with these indices uses. Without a cgroup, that is the GPU which its runtime takes the index for.
fn devices_at(node: &SlurmNode, inventory: &Inventory, indices: &Indices) -> Vec<DeviceId> {
    let all = node.gres(inventory, &Variables::new());
    let of_name = |name: &String| {
        let named = all.iter().filter(|gres| gres.name == *name).collect_vec();
        let follows_index = named.iter().all(|gres| gres.has_index_variable) && !node.constrains_devices();
        let ordered = follows_index.then(|| in_runtime_order(inventory, &named)).flatten();
        let devices = ordered.map_or_else(
            || named.iter().map(|gres| gres.device).collect_vec(),
            |ordered| ordered.into_iter().map(Some).collect(),
        );
        let own = indices.iter().filter(|(other, _)| other == name);
        own.filter_map(|(_, index)| Some((*devices.get(*index)?)?.id.clone())).collect_vec()
    };
    indices.iter().map(|(name, _)| name).unique().flat_map(of_name).collect()
}
