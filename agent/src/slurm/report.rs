//! Asks the controller which devices a job has on this node. Ten thousand nodes may do so at once, so the answer is
//! shared among the job's tasks, and the question is put in a way that does not fetch the table of all nodes.

use std::fs;
use std::time::{Duration, Instant};

use devagent_exporters::slurm::{indices_of_job, owner_of_job};
use serde::{Deserialize, Serialize};

use crate::base::failure::{Code, Result};
use crate::base::files::{self, Durability};
use crate::base::private_folder;
use crate::base::process::{self, Process};
use crate::slurm::node::SlurmNode;
use crate::slurm::step;

/// How long a failure stands, so that a node's tasks do not each wait for a controller that is away.
const FAILURE_LIFE: Duration = Duration::from_secs(15);

/// The gres name and the index of each device.
pub type Indices = Vec<(String, usize)>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct JobReport {
    pub indices: Indices,
    /// Its uid and its name.
    pub owner: Option<(u32, String)>,
}

/// An answer holds for as long as the step that asked lives, since a job's id comes back when it is requeued.
#[derive(Serialize, Deserialize)]
struct Cached {
    stepd: Process,
    answer: Result<JobReport>,
    /// For a failure: the uptime at which it was found, and how long the question was given.
    asked: Duration,
    timeout: Duration,
}

/// `scontrol -d show job` fetches every node to print its text, so that is the last resort.
pub fn ask(node: &SlurmNode, job: u64, timeout: Duration) -> Result<JobReport> {
    let deadline = Instant::now() + timeout;
    let run = |program: &str, arguments: &[&str]| {
        node.tools.run(program, arguments, deadline.saturating_duration_since(Instant::now()))
    };
    let id = job.to_string();
    let indices = |report: String| {
        let indices = indices_of_job(&report, job, &node.name)
            .ok_or_else(|| Code::Failed.because("Slurm's answer does not have that job"))?;
        Ok(JobReport { indices, owner: owner_of_job(&report, job) })
    };
    match run("scontrol", &["-d", "--json", "show", "job", &id]).and_then(indices) {
        Err(_) if Instant::now() < deadline => {}
        answer => return answer,
    }
    // Before 23.02 only squeue prints JSON, and for all jobs. A job that neither asks for a gres nor has its nodes to
    // itself is spared that.
    let summary = run("scontrol", &["show", "job", &id])?;
    if summary.contains("OverSubscribe=") && !summary.contains("gres") && !summary.contains("OverSubscribe=NO") {
        return Ok(JobReport::default());
    }
    run("squeue", &["--json"])
        .and_then(indices)
        .or_else(|_| run("scontrol", &["-d", "show", "job", &id]).and_then(indices))
}

/// `named` is the id in the caller's variables.
pub(super) fn job_indices(node: &SlurmNode, named: &str, timeout: Duration) -> Result<JobReport> {
    let step = step::slurm_step(std::process::id());
    let job = step
        .and_then(|step| step.job)
        .or(named.parse().ok())
        .ok_or_else(|| Code::Failed.because("that is not a job's number"))?;
    let Some((stepd, folder)) = step.and_then(|step| step.stepd).zip(private_folder::make("slurm").ok()) else {
        return ask(node, job, timeout);
    };
    let path = folder.join(format!("job-{job}"));
    let _lock = files::lock(&path.with_extension("lock"), || ())?;
    let read = |path: &std::path::Path| serde_json::from_slice::<Cached>(&fs::read(path).ok()?).ok();
    let holds = |cached: &Cached| {
        cached.answer.is_ok() || (cached.timeout >= timeout && process::uptime() < cached.asked + FAILURE_LIFE)
    };
    if let Some(cached) = read(&path).filter(|cached| cached.stepd.is_alive() && holds(cached)) {
        return cached.answer;
    }
    for old in folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        if old != path && read(&old).is_some_and(|cached| !cached.stepd.is_alive()) {
            let _ = fs::remove_file(old.with_extension("lock")).and(fs::remove_file(old)); // One that stays does no harm.
        }
    }
    let cached = Cached { stepd, answer: ask(node, job, timeout), asked: process::uptime(), timeout };
    // If this fails, the next task asks again.
    let _ = files::replace(&path, serde_json::json!(cached).to_string().as_bytes(), 0o600, Durability::Process);
    cached.answer
}
