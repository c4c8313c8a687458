//! Asks the controller which devices a job has on this node.
//!
//! Ten thousand nodes may do so at once. The answer is therefore shared among the job's tasks, and
//! the question is put in a way that does not fetch the table of all nodes.

use std::fs;
use std::path::Path;
use std::time::Duration;

use devagent_exporters::slurm::{JobLabel, gres_of_job, label_of_job, owner_of_job};
use serde::{Deserialize, Serialize};

use crate::base::failure::{Code, Result};
use crate::base::files::{self, Durability};
use crate::base::process::Process;
use crate::slurm::host::Host;
use crate::slurm::node::SlurmNode;
use crate::slurm::step;

/// How long a failure is remembered, so that a node's tasks do not each wait for a controller that
/// is away.
const FAILURE_LIFETIME: Duration = Duration::from_secs(15);

/// The gres name and the index of each device.
pub(super) type Indices = Vec<(String, usize)>;

/// Those of the indices that count within one gres name.
pub(super) fn indices_named(indices: &Indices, name: &str) -> Vec<usize> {
    indices
        .iter()
        .filter(|(other, _)| other == name)
        .map(|(_, index)| *index)
        .collect()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobReport {
    pub indices: Indices,
    /// The uid of the job's user, and the job's name.
    pub owner: Option<(u32, String)>,
    /// The types of `gpu` that the job's request names. `None` if that is unknown, as it is in an
    /// answer that an earlier release has cached.
    pub gpu_types: Option<Vec<String>>,
    pub label: Option<JobLabel>,
}

/// One question about a job. It may take several programs, which share one deadline.
struct Query<'a> {
    node: &'a SlurmNode,
    job: u64,
    /// An uptime.
    deadline: Duration,
}

impl Query<'_> {
    fn time_left(&self) -> Duration {
        self.deadline.saturating_sub(self.node.host().now().uptime)
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        self.node.tools.run(program, arguments, self.time_left())
    }

    fn report(&self, program: &str, arguments: &[&str]) -> Result<JobReport> {
        let text = self.run(program, arguments)?;
        let Some(gres) = gres_of_job(&text, self.job, &self.node.name) else {
            return Err(Code::Failed.because("Slurm's answer does not have that job"));
        };
        Ok(JobReport {
            indices: gres.indices,
            owner: owner_of_job(&text, self.job),
            gpu_types: Some(gres.gpu_types),
            label: label_of_job(&text, self.job),
        })
    }
}

/// Tries the ways to ask, from the one that costs the controller least.
pub(super) fn ask(node: &SlurmNode, job: u64, timeout: Duration) -> Result<JobReport> {
    let query = Query {
        node,
        job,
        deadline: node.host().now().uptime + timeout,
    };
    let id = job.to_string();

    let answer = query.report("scontrol", &["-d", "--json", "show", "job", &id]);
    if answer.is_ok() || query.time_left().is_zero() {
        return answer;
    }

    // Before 23.02 only squeue prints JSON, and only for all jobs at once. A job that cannot have a
    // device is spared that.
    let summary = query.run("scontrol", &["show", "job", &id])?;
    if cannot_have_devices(&summary) {
        return Ok(JobReport::default());
    }
    if let Ok(report) = query.report("squeue", &["--json"]) {
        return Ok(report);
    }

    // To print this text, scontrol fetches every node.
    query.report("scontrol", &["-d", "show", "job", &id])
}

/// Asks only what a job is called, which costs the controller less than its devices do.
pub(super) fn ask_label(node: &SlurmNode, job: u64, timeout: Duration) -> Result<JobLabel> {
    let text = node
        .tools
        .run("scontrol", &["show", "job", &job.to_string()], timeout)?;
    label_of_job(&text, job)
        .ok_or_else(|| Code::Failed.because("Slurm's answer does not have that job"))
}

/// Whether `scontrol show job` tells of a job that neither asks for a gres nor has its nodes to
/// itself.
fn cannot_have_devices(summary: &str) -> bool {
    let shares_nodes = summary.contains("OverSubscribe=") && !summary.contains("OverSubscribe=NO");
    shares_nodes && !summary.contains("gres")
}

/// Asks about the job that a process runs in, unless another of its tasks on this node has done
/// so. `named` is the id in the process's variables.
pub(super) fn of_own_job(
    node: &SlurmNode,
    pid: u32,
    named: &str,
    timeout: Duration,
) -> Result<JobReport> {
    let host = node.host();
    let step = step::find(host, pid);
    let Some(job) = step.and_then(|step| step.job).or(named.parse().ok()) else {
        return Err(Code::Failed.because("that is not a job's number"));
    };
    let Some(stepd) = step.and_then(|step| step.stepd) else {
        return ask(node, job, timeout);
    };
    let folder = match host.cache_folder() {
        Ok(folder) => folder,
        Err(failure) => {
            tracing::debug!("cannot share the controller's answer: {failure}");
            return ask(node, job, timeout);
        }
    };

    let path = folder.join(format!("job-{job}"));
    let _lock = files::lock(&path.with_extension("lock"), || ())?;
    if let Some(cached) = Cached::read(&path)
        && cached.is_valid(host, timeout)
    {
        return cached.answer;
    }
    remove_ended_jobs(host, &folder, &path);

    let answer = ask(node, job, timeout);
    let cached = Cached {
        stepd,
        answer,
        asked: host.now().uptime,
        timeout,
    };
    cached.write(&path);
    cached.answer
}

/// The file in which a job's tasks share an answer.
#[derive(Serialize, Deserialize)]
struct Cached {
    /// The answer counts only while the step that asked lives, since a job's id comes back when the
    /// job is requeued.
    stepd: Process,
    answer: Result<JobReport>,
    /// The uptime at which the answer, or the failure, came.
    asked: Duration,
    /// How long the question was given.
    timeout: Duration,
}

impl Cached {
    /// `None` for a file that is absent or holds no answer.
    fn read(path: &Path) -> Option<Self> {
        let bytes = fs::read(path).ok()?;
        serde_json::from_slice(&bytes).ok()
    }

    /// If this fails, the next task asks again.
    fn write(&self, path: &Path) {
        let json = serde_json::json!(self).to_string();
        if let Err(failure) = files::replace(path, json.as_bytes(), 0o600, Durability::Process) {
            tracing::debug!("cannot share the controller's answer: {failure}");
        }
    }

    /// A failure does not count for a caller that would wait longer than the one that failed.
    fn is_valid(&self, host: &dyn Host, timeout: Duration) -> bool {
        if !host.is_alive(self.stepd) {
            return false;
        }
        self.answer.is_ok()
            || (self.timeout >= timeout && host.now().uptime < self.asked + FAILURE_LIFETIME)
    }
}

/// Removes the answers whose steps have ended, other than `own`. One that stays does no harm.
fn remove_ended_jobs(host: &dyn Host, folder: &Path, own: &Path) {
    let Ok(entries) = folder.read_dir() else {
        return;
    };
    for path in entries.flatten().map(|entry| entry.path()) {
        if path == own || Cached::read(&path).is_none_or(|cached| host.is_alive(cached.stepd)) {
            continue;
        }
        for file in [path.with_extension("lock"), path] {
            if let Err(failure) = files::remove(&file) {
                tracing::debug!("{failure}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::testing::{
        ASK_JOB, Bench, MadeUpProcess, NO_COMMANDS, OWN_PID, Reply, STEPD, USER, job_json,
    };

    const ASK_SUMMARY: &str = "scontrol show job 12";
    const ASK_ALL_JOBS: &str = "squeue --json";
    const ASK_TEXT: &str = "scontrol -d show job 12";
    const TIMEOUT: Duration = Duration::from_secs(3);

    fn npus(answer: Result<JobReport>) -> Vec<usize> {
        indices_named(&answer.unwrap().indices, "npu")
    }

    #[test]
    fn a_new_slurm_is_asked_one_question() {
        let bench = Bench::npus();
        bench.host.answer(ASK_JOB, job_json("npu:2(IDX:4-5)"));
        let answer = ask(&bench.node(), 12, TIMEOUT);
        assert_eq!(
            answer.as_ref().unwrap().owner,
            Some((USER, "train".to_owned()))
        );
        assert_eq!(npus(answer), [4, 5]);
        assert_eq!(bench.host.take_commands(), [ASK_JOB]);
    }

    #[test]
    fn an_old_slurm_lists_all_jobs_only_for_one_that_may_have_a_device() {
        let bench = Bench::npus();
        bench.host.answer(ASK_ALL_JOBS, job_json("npu:1(IDX:3)"));

        bench.host.answer(ASK_SUMMARY, "JobId=12 OverSubscribe=OK");
        assert!(npus(ask(&bench.node(), 12, TIMEOUT)).is_empty());
        assert_eq!(bench.host.take_commands(), [ASK_JOB, ASK_SUMMARY]);

        for summary in [
            "OverSubscribe=OK TresPerNode=gres:npu:1",
            "OverSubscribe=NO",
            "",
        ] {
            bench.host.answer(ASK_SUMMARY, summary);
            assert_eq!(npus(ask(&bench.node(), 12, TIMEOUT)), [3]);
            assert_eq!(
                bench.host.take_commands(),
                [ASK_JOB, ASK_SUMMARY, ASK_ALL_JOBS]
            );
        }
    }

    #[test]
    fn the_text_that_fetches_all_nodes_is_the_last_resort() {
        let bench = Bench::npus();
        bench.host.answer(ASK_SUMMARY, "JobId=12 OverSubscribe=NO");
        bench.host.answer(
            ASK_TEXT,
            "JobId=12 JobName=my job\n UserId=ann(1000)\n Nodes=n1 GRES=npu:1(IDX:6)",
        );

        let answer = ask(&bench.node(), 12, TIMEOUT);
        assert_eq!(
            answer.as_ref().unwrap().owner,
            Some((USER, "my job".to_owned()))
        );
        assert_eq!(npus(answer), [6]);
        assert_eq!(
            bench.host.take_commands(),
            [ASK_JOB, ASK_SUMMARY, ASK_ALL_JOBS, ASK_TEXT]
        );
    }

    #[test]
    fn a_controller_that_hangs_or_refuses_is_not_pressed() {
        let bench = Bench::npus();
        bench.host.reply("scontrol", Reply::Hangs);
        assert!(ask(&bench.node(), 12, TIMEOUT).is_err());
        assert_eq!(bench.host.take_commands(), [ASK_JOB]);

        bench
            .host
            .reply("scontrol", Reply::Fails("Invalid job id\nmore"));
        let failure = ask(&bench.node(), 12, TIMEOUT).unwrap_err();
        assert_eq!(failure.message, "scontrol failed: Invalid job id");
        assert_eq!(bench.host.take_commands(), [ASK_JOB, ASK_SUMMARY]);
    }

    #[test]
    fn a_jobs_tasks_share_one_answer_until_the_job_is_requeued() {
        let bench = Bench::npus();
        bench.host.enter_step("12.0");
        bench.host.answer(ASK_JOB, job_json("npu:1(IDX:3)"));
        // The variable of a heterogeneous job names its first part.
        assert_eq!(npus(of_own_job(&bench.node(), OWN_PID, "11", TIMEOUT)), [3]);
        bench.host.wait(86_400);
        assert_eq!(npus(of_own_job(&bench.node(), OWN_PID, "11", TIMEOUT)), [3]);
        assert_eq!(bench.host.take_commands(), [ASK_JOB]);

        bench.host.end(STEPD);
        bench.host.start(STEPD + 1, MadeUpProcess::stepd("12.0"));
        bench
            .host
            .start(OWN_PID, MadeUpProcess::of_user(STEPD + 1, ""));
        bench.host.answer(ASK_JOB, job_json("npu:1(IDX:7)"));
        assert_eq!(npus(of_own_job(&bench.node(), OWN_PID, "11", TIMEOUT)), [7]);
    }

    #[test]
    fn a_failure_is_shared_briefly_and_not_with_a_caller_that_would_wait_longer() {
        let bench = Bench::npus();
        let node = bench.node();
        bench.host.enter_step("12.0");
        bench.host.reply("scontrol", Reply::Hangs);

        for (seconds, timeout, commands) in [
            (0, TIMEOUT, &[ASK_JOB][..]),
            (14, TIMEOUT, &NO_COMMANDS),
            (1, TIMEOUT, &[ASK_JOB]),
            (0, TIMEOUT * 2, &[ASK_JOB]),
        ] {
            bench.host.wait(seconds);
            assert!(of_own_job(&node, OWN_PID, "12", timeout).is_err());
            assert_eq!(bench.host.take_commands(), commands);
        }
    }

    #[test]
    fn the_answers_of_ended_jobs_are_removed() {
        let bench = Bench::npus();
        let folder = bench.host.cache_folder().unwrap();
        bench.host.enter_step("12.0");
        bench.host.answer(ASK_JOB, job_json(""));
        of_own_job(&bench.node(), OWN_PID, "12", TIMEOUT).unwrap();
        assert!(folder.join("job-12").exists());

        bench.host.end(STEPD);
        bench.host.start(STEPD + 1, MadeUpProcess::stepd("13.0"));
        bench
            .host
            .start(OWN_PID, MadeUpProcess::of_user(STEPD + 1, ""));
        of_own_job(&bench.node(), OWN_PID, "13", TIMEOUT).unwrap_err();
        assert!(!folder.join("job-12").exists() && !folder.join("job-12.lock").exists());
    }
}
