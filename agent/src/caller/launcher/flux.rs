//! Flux has no variable for the number of ranks on a node, so the `flux` command is asked.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::base::process::Variables;
use crate::base::{files, program};
use crate::config::launcher::Launcher;

const NAME: &str = "flux";
const TIMEOUT: Duration = Duration::from_secs(5);

/// How many ranks run on this node, if the launcher is Flux.
pub(super) fn local_size(launcher: &Launcher, variables: &Variables) -> Option<u32> {
    if launcher.name != NAME {
        return None;
    }
    let job = launcher.job(variables)?;
    let rank = launcher.rank.number(variables)?;

    match variables.get("FLUX_JOB_TMPDIR") {
        Some(folder) => cached_local_size(Path::new(folder), &job, rank),
        None => query_local_size(&job, rank),
    }
}

/// The first rank on a node asks Flux, and leaves the answer in the job's folder there. A failed
/// query is cached too, so that all ranks act alike.
fn cached_local_size(folder: &Path, job: &str, rank: u32) -> Option<u32> {
    let lock = files::lock(&folder.join("devagent.lock"), || ());
    if let Err(failure) = &lock {
        tracing::debug!("going on without a lock: {:?}", failure.message);
    }

    let cache = folder.join("devagent-local-size");
    if let Ok(text) = fs::read_to_string(&cache) {
        return text.parse().ok();
    }

    let size = query_local_size(job, rank);
    let text = size.map(|size| size.to_string()).unwrap_or_default();
    if let Err(error) = fs::write(&cache, text) {
        tracing::debug!("cannot write {cache:?}, so the next rank will ask again: {error}");
    }
    size
}

fn query_local_size(job: &str, rank: u32) -> Option<u32> {
    let node = query_task_map(&format!("--nodeid={rank}"), job)?;
    query_task_map(&format!("--ntasks={node}"), job)
}

fn query_task_map(option: &str, job: &str) -> Option<u32> {
    let mut command = Command::new(NAME);
    command.args(["job", "taskmap", option, job]);
    let output = match program::run(&mut command, TIMEOUT) {
        Ok(output) => output,
        Err(error) => {
            tracing::debug!("cannot ask Flux for its task map: {error}");
            return None;
        }
    };
    if !output.status.success() {
        return None;
    }
    String::from_utf8_lossy(&output.stdout).trim().parse().ok()
}
