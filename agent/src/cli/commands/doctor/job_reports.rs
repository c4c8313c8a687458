//! Findings about the folder that `jobs.reports` names.

use std::time::Duration;

use devagent_catalog::Inventory;

use crate::base::process;
use crate::cli::commands::doctor::finding::{Finding, Level};
use crate::client::backend::Backend;
use crate::config::keys::Config;
use crate::reports::worker::{Order, Task};

const TIMEOUT: Duration = Duration::from_secs(3);

pub(super) fn check(config: &Config, backend: &Backend, inventory: &Inventory) -> Vec<Finding> {
    let Some(folder) = config.jobs.reports.clone() else {
        return Vec::new();
    };
    let path = folder.display().to_string();

    // A login node writes nothing, and may have the folder mounted only for reading.
    let has_accelerators = inventory.devices.iter().any(|device| !device.is_nic());
    let with_write = has_accelerators && process::own_uid() == 0;
    let task = Task::Inspect { with_write };
    let outcome = Order { folder, task }.send(TIMEOUT);

    let mut findings = Vec::new();
    if let Some(trouble) = outcome.trouble {
        findings.push(Level::Error.of(trouble.into()));
    }
    if let Some(mode) = outcome.mode {
        findings.extend(check_mode(&path, mode));
    }
    if has_accelerators && !matches!(backend, Backend::Agent(_)) {
        findings.push(Level::Warning.finding(
            "jobs.reports is set, but no agent is running to write the reports",
            format!(
                "run `systemctl enable --now devagent`; with root_squash, {path} must belong to \
                 the user whom root becomes"
            ),
        ));
    }
    findings
}

fn check_mode(path: &str, mode: u32) -> Option<Finding> {
    let problem = if mode & 0o002 != 0 {
        format!("every user may write into {path}, and so keep reports from being written")
    } else if mode & 0o005 != 0o005 && mode & 0o050 != 0o050 {
        format!("users cannot read their job reports, because {path} is closed to them")
    } else {
        return None;
    };
    let next_step = format!(
        "run `chmod 755 {path}`; with root_squash, also give it to the user whom root becomes"
    );
    Some(Level::Warning.finding(problem, next_step))
}
