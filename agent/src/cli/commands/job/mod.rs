//! `job`: what one job did with each of its devices.

pub(super) mod shared_folder;
pub(super) mod view;

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;

use crate::base::failure::{Code, Result};
use crate::base::process;
use crate::caller;
use crate::cli::terminal;
use crate::client::job_parts;
use crate::config::global::Global;
use crate::history::report::{self, Report};
use crate::protocol::job_report::{JobPart, PartsQuery};
use crate::protocol::leases::{BatchJob, LEASE_VARIABLE};

/// No job's id is longer: a pod's namespace and name together have up to 317 characters.
const MAX_ID_BYTES: usize = 320;
/// How long the agent may take to find a Slurm job that has just started.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(5);
const DISCOVERY_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, Args)]
pub struct Job {
    /// A job as its scheduler shows it, a pod as NAMESPACE/NAME, or a lease [default: the caller's]
    #[arg(value_parser = parse_id)]
    id: Option<String>,
    /// Read this state folder, and ask no agent
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn parse_id(text: &str) -> Result<String> {
    let id = text.trim().trim_start_matches("slurm:");
    if id.is_empty() || id.len() > MAX_ID_BYTES {
        return Err(Code::Usage.because(format!("an id has 1 to {MAX_ID_BYTES} characters")));
    }
    Ok(id.to_owned())
}

impl Job {
    pub fn execute(self, global: &Global) -> Result<()> {
        let report = match &self.id {
            Some(id) => self.report(global, id)?,
            None => self.own_report(global)?,
        };

        if self.json {
            terminal::print_json(&report)
        } else {
            terminal::print_styled(&view::render(&report))
        }
    }

    /// The report of the caller's job, or else of its lease.
    fn own_report(&self, global: &Global) -> Result<Report> {
        let Some(job) = caller::job::of_process(std::process::id()) else {
            let Ok(lease) = std::env::var(LEASE_VARIABLE) else {
                return Err(Code::Usage.because(
                    "this process runs in no job and under no lease; name one, as in: devagent job 4711",
                ));
            };
            return self.report(global, &parse_id(&lease)?);
        };

        if job.is_slurm() && self.state_dir.is_none() {
            wait_until_found(global, &job);
        }
        let mut parts = self.fetch(global, job.id())?;
        // The number of an array's last task is also that of the whole array.
        parts.retain(|part| {
            part.number.as_ref().is_none_or(|number| number == job.id()) || part.job.contains('+')
        });
        join(job.id(), parts)
    }

    fn report(&self, global: &Global, id: &str) -> Result<Report> {
        join(id, self.fetch(global, id)?)
    }

    /// The parts of a job or a lease, from wherever they are kept.
    fn fetch(&self, global: &Global, id: &str) -> Result<Vec<JobPart>> {
        let local = self.fetch_from_node(global, id);
        if self.state_dir.is_some() {
            return Ok(shared_folder::of_one_job(local?));
        }
        shared_folder::complete(global, id, local)
    }

    fn fetch_from_node(&self, global: &Global, id: &str) -> Result<Vec<JobPart>> {
        let mut parts = Vec::new();
        let state_dir = self.state_dir.as_deref();
        let gaps = job_parts::each(global, state_dir, &query(id), &mut |part| parts.push(part))?;
        for warning in gaps.warnings {
            terminal::warn(warning);
        }
        Ok(parts)
    }
}

fn query(id: &str) -> PartsQuery {
    PartsQuery {
        job: Some(id.to_owned()),
        ..PartsQuery::default()
    }
}

/// The report of a lease, or with `None` of the caller's own job.
pub(super) fn report_of(global: &Global, lease: Option<&str>) -> Result<Report> {
    let command = Job {
        id: None,
        state_dir: None,
        json: false,
    };
    match lease {
        Some(lease) => command.report(global, lease),
        None => command.own_report(global),
    }
}

fn join(id: &str, parts: Vec<JobPart>) -> Result<Report> {
    report::join(id, parts, Some(process::own_uid())).ok_or_else(|| {
        Code::Unknown.because(format!(
            "there is no report of {id:?}: it had no device here, is too old, or is hidden from you"
        ))
    })
}

/// Gives the agent time to find a job whose script has only just begun.
fn wait_until_found(global: &Global, job: &BatchJob) {
    let query = PartsQuery {
        since: Some("1s".to_owned()),
        ..query(job.id())
    };
    let start = Instant::now();
    while start.elapsed() < DISCOVERY_TIMEOUT {
        let mut is_found = false;
        let result = job_parts::each(global, None, &query, &mut |_| is_found = true);
        // The request that follows reports any failure.
        if is_found || !result.is_ok_and(|gaps| gaps.warnings.is_empty()) {
            return;
        }
        thread::sleep(DISCOVERY_INTERVAL);
    }
}
