//! Findings about the agent, the config and the exported files.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use devagent_catalog::{Inventory, Tenancy};

use crate::cli::commands::doctor::finding::{Finding, Level};
use crate::client::backend::{self, Backend};
use crate::config::global::Global;
use crate::config::keys::{Config, DeviceRule, ExportRule};
use crate::export_files::Change;
use crate::protocol::agent::Status;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) fn check_agent(global: &Global) -> Vec<Finding> {
    let agent = match backend::find_agent(global) {
        Ok(Some(agent)) => agent,
        Ok(None) => return Vec::new(),
        Err(failure) => {
            tracing::debug!("cannot look for the agent: {:?}", failure.message);
            return Vec::new();
        }
    };
    let status: Status = match agent.impatient().get("/v1/status") {
        Ok(status) => status,
        Err(failure) => {
            let next_step =
                "start it (`systemctl start devagent`); to work without one, remove the socket";
            return vec![Level::Error.finding(failure, next_step)];
        }
    };

    let mut findings = Vec::new();
    for problem in status.problems {
        findings.push(Level::Error.of(problem));
    }
    if status.version != VERSION {
        let problem = format!(
            "the agent is version {}, and this command is {VERSION}",
            status.version
        );
        findings.push(Level::Warning.finding(problem, "restart the agent"));
    }
    findings
}

/// Finds only that no agent runs, since a running agent reports its own trouble with enforcement.
pub(super) fn check_enforcement(config: &Config, backend: &Backend) -> Option<Finding> {
    if !config.leases.enforce || matches!(backend, Backend::Agent(_)) {
        return None;
    }
    Some(Level::Error.finding(
        "leases are not enforced: leases.enforce is on, but no agent is running",
        "run `systemctl enable --now devagent`",
    ))
}

/// Finds the hooks that are bound to fail, before an event shows that.
pub(super) fn check_hooks(config: &Config, backend: &Backend) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !config.hooks.is_empty() && !matches!(backend, Backend::Agent(_)) {
        findings.push(Level::Warning.finding(
            "the config has hooks, but no agent is running them",
            "run `systemctl enable --now devagent`",
        ));
    }

    for (index, hook) in config.hooks.iter().enumerate() {
        if let Some(defect) = defect_of_program(&hook.run.program) {
            findings.push(Level::Warning.finding(
                format!("the program of {} {defect}", hook.name(index)),
                "install it as an executable file, or mend the entry's `run`",
            ));
        }
    }
    findings
}

/// The agent may run what this user may not, so a lack of permission is no defect.
fn defect_of_program(program: &Path) -> Option<String> {
    match program.metadata() {
        Ok(file) if file.is_file() && file.permissions().mode() & 0o111 != 0 => None,
        Ok(_) => Some("is not executable".to_owned()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
        Err(error) => Some(format!("cannot be found: {error}")),
    }
}

pub(super) fn check_device_rule(rule: &DeviceRule, inventory: &Inventory) -> Vec<Finding> {
    let term = &rule.selector.0;
    let devices = rule.selector.matches(inventory);
    if devices.is_empty() {
        return vec![Level::Warning.finding(
            format!("the config's match = {term:?} matches no device"),
            "compare it with `devagent ls --wide`",
        )];
    }

    let mut findings = Vec::new();
    if let Some(device) = devices.iter().find(|device| device.name == *term) {
        findings.push(Level::Warning.finding(
            format!("the config matches {term} by its name, which can move between boots"),
            format!("write match = \"{}\"", device.id),
        ));
    }
    if rule.slots.is_some_and(|slots| slots > 1) {
        for device in &devices {
            if let Tenancy::Single(reason) = device.tenancy() {
                let problem = format!("the config's slots for {term:?} have no effect: {reason}");
                findings.push(Level::Warning.finding(problem, "remove them"));
                break;
            }
            if device.vitals.admits_one_process {
                findings.push(Level::Warning.finding(
                    format!(
                        "the config's slots share {term:?}, which is in Exclusive_Process mode \
                         with no MPS server"
                    ),
                    "start MPS, or set the mode with `nvidia-smi -c DEFAULT`",
                ));
                break;
            }
        }
    }
    findings
}

pub(super) fn check_export(rule: &ExportRule, backend: &Backend) -> Option<Finding> {
    let format = rule.format;
    let path = rule.path.display();
    let changes = backend
        .export(format, rule.query())
        .and_then(|output| Change::all(&rule.path, format, output));

    match changes {
        Ok(changes) if changes.is_empty() => None,
        Ok(_) => Some(Level::Error.finding(
            format!("{path} is stale"),
            format!(
                "run the agent, or `devagent export {format} -o {path}`; --check shows the \
                 difference"
            ),
        )),
        Err(failure) => Some(Level::Error.finding(
            format!("the {format} export to {path} cannot be checked: {failure}"),
            "mend that, or remove the [[export]]",
        )),
    }
}
