//! Adds a job's parts from the shared folder to those that this node has.

use std::path::PathBuf;
use std::time::Duration;

use crate::base::failure::{Code, Result};
use crate::base::{process, sync};
use crate::cli::terminal;
use crate::cli::values::open_machine;
use crate::client::{backend, job_parts};
use crate::config::global::Global;
use crate::config::keys::Config;
use crate::protocol::job_report::JobPart;
use crate::reports::find::{self, Found};
use crate::reports::reuse;
use crate::site_rules;

/// How long the folder may take if this node has something to show, as at the end of a job's script.
const SHORT_TIMEOUT: Duration = Duration::from_secs(2);
const LONG_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn complete(
    global: &Global,
    id: &str,
    local: Result<Vec<JobPart>>,
) -> Result<Vec<JobPart>> {
    Ok(of_one_job(gather(global, id, local)?))
}

/// Several jobs may have had the id.
pub(super) fn of_one_job(parts: Vec<JobPart>) -> Vec<JobPart> {
    let choice = reuse::latest_job(parts, process::own_uid());
    if let Some(end) = choice.other_job_ended {
        let day = terminal::local_time(end, "%Y-%m-%d %H:%M");
        terminal::note(format_args!(
            "another job with this id, which ended on {day}, is left out"
        ));
    }
    choice.parts
}

fn gather(global: &Global, id: &str, local: Result<Vec<JobPart>>) -> Result<Vec<JobPart>> {
    let has_parts = local.as_ref().is_ok_and(|parts| !parts.is_empty());
    let timeout = if has_parts {
        SHORT_TIMEOUT
    } else {
        LONG_TIMEOUT
    };
    let found = match search_if_configured(global, id, timeout) {
        Ok(Some(found)) => found,
        Ok(None) => return local,
        Err(failure) if has_parts => {
            terminal::warn(format_args!("only this node's part is shown: {failure}"));
            return local;
        }
        Err(failure) => return Err(failure),
    };
    for warning in found.omissions.warnings() {
        terminal::warn(warning);
    }

    let mut parts = match local {
        Ok(parts) => parts,
        Err(failure) if has_history(global)? => {
            terminal::warn(failure);
            Vec::new()
        }
        // A login node needs no agent.
        Err(_) => Vec::new(),
    };
    parts.extend(found.parts);

    if parts.is_empty() && found.omissions.unreadable_count > 0 {
        return Err(Code::Failed.because(format!("no report of {id:?} can be read")));
    }
    if parts.is_empty() {
        let whose = if found.omissions.own_only {
            " among your own"
        } else {
            ""
        };
        return Err(Code::Unknown.because(format!(
            "there is no report of {id:?}{whose}; the shared folder gets one when a job that had \
             a device ends"
        )));
    }
    Ok(parts)
}

/// Whether this node has an agent, or the history of one.
pub fn has_history(global: &Global) -> Result<bool> {
    Ok(backend::find_agent(global)?.is_some() || job_parts::agent_state_dir(global).is_some())
}

fn search_if_configured(global: &Global, id: &str, timeout: Duration) -> Result<Option<Found>> {
    let config = global.config_file().load()?;
    match config.jobs.reports.clone() {
        Some(folder) => search(global, &config, folder, id.to_owned(), timeout).map(Some),
        None => Ok(None),
    }
}

/// Works on another thread, since a file server can hang.
fn search(
    global: &Global,
    config: &Config,
    folder: PathBuf,
    id: String,
    timeout: Duration,
) -> Result<Found> {
    let viewer = site_rules::own_viewer(&open_machine(global)?.root, config);
    let late = format!("{} does not answer", folder.display());
    sync::within(timeout, &late, move || find::job(&folder, &id, viewer))
}
