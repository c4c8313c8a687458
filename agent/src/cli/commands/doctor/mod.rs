//! `doctor`: what is wrong with the set-up, and the next step for each finding.

mod devices;
mod expect;
mod finding;
mod gpudirect;
mod job_reports;
mod nvidia;
mod set_up;
mod slurm;

use std::process::ExitCode;

use clap::Args;
use devagent_catalog::{Inventory, Versions, text};

use self::finding::{Finding, Level};
use crate::base::failure::Result;
use crate::cli::values::open_machine;
use crate::cli::{direct_paths, terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::config::keys::Config;
use crate::machine::scanner::Purpose;

#[derive(Debug, Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Fail on a warning too
    #[arg(long)]
    strict: bool,
    /// Print [[expect]] entries for the config that describe this node as it is now
    #[arg(long, conflicts_with_all = ["json", "strict"])]
    expect: bool,
    /// With --expect, also pin the versions of drivers and firmware
    #[arg(long, requires = "expect")]
    pin_versions: bool,
}

impl Doctor {
    pub fn execute(self, global: &Global) -> Result<ExitCode> {
        let (backend, inventory) =
            Backend::for_reading(global, Purpose::Inspect, terminal::notify)?;
        if self.expect {
            let versions = if self.pin_versions {
                Versions::Pinned
            } else {
                Versions::Any
            };
            expect::print(&inventory, versions)?;
            return Ok(ExitCode::SUCCESS);
        }

        let inventory = direct_paths::complete(global, &backend, inventory)?;
        let pairs = gpudirect::pairs(&inventory);
        let findings = merge(run_checks(global, &backend, &inventory)?);
        if self.json {
            terminal::print_json(
                &serde_json::json!({"schema": 1, "findings": findings, "paths": pairs}),
            )?;
        } else {
            let mut report: String = findings.iter().map(Finding::describe).collect();
            report += &gpudirect::describe(&pairs);
            terminal::print_styled(&(report + &summary(&findings, &backend, &inventory)))?;
        }

        let fails = count(&findings, Level::Error) > 0
            || (self.strict && count(&findings, Level::Warning) > 0);
        Ok(if fails {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        })
    }
}

fn run_checks(global: &Global, backend: &Backend, inventory: &Inventory) -> Result<Vec<Finding>> {
    let machine = open_machine(global)?;
    let config = global.config_file().load();

    let mut findings = set_up::check_agent(global);
    for device in &inventory.devices {
        findings.extend(devices::check(global, inventory, device));
    }
    findings.extend(gpudirect::check(inventory));
    findings.extend(devices::check_node(inventory));
    findings.extend(nvidia::check_driver_version(inventory));
    if let (Backend::Agent(_), Ok(config)) = (backend, &config) {
        findings.extend(nvidia::check_as_root(&machine, config, inventory)?);
    }

    match &config {
        Ok(config) => findings.extend(check_config(config, backend, inventory)),
        Err(failure) => {
            let next_step = "mend the file; the last good config stays in force";
            findings.push(Level::Error.finding(failure, next_step));
        }
    }

    findings.extend(slurm::check(global, &machine.root, backend, inventory));
    Ok(findings)
}

fn check_config(config: &Config, backend: &Backend, inventory: &Inventory) -> Vec<Finding> {
    let mut findings = Vec::new();
    for rule in &config.devices {
        findings.extend(set_up::check_device_rule(rule, inventory));
    }
    if let Some(finding) = set_up::check_enforcement(config, backend) {
        findings.push(finding);
    }
    for rule in config.exports() {
        if let Some(finding) = set_up::check_export(&rule, backend) {
            findings.push(finding);
        }
    }
    findings.extend(set_up::check_hooks(config, backend));
    findings.extend(job_reports::check(config, backend, inventory));
    findings.extend(nvidia::check_imex(config, inventory));
    findings.extend(expect::check(config, inventory));
    findings
}

/// Puts the errors first, and makes one finding of all that have the same problem.
fn merge(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by_key(|finding| finding.level);

    let mut merged: Vec<Finding> = Vec::new();
    for finding in findings {
        match merged
            .iter_mut()
            .find(|other| other.problem == finding.problem)
        {
            Some(same) => same.devices.extend(finding.devices),
            None => merged.push(finding),
        }
    }
    merged
}

fn count(findings: &[Finding], level: Level) -> usize {
    findings
        .iter()
        .filter(|finding| finding.level == level)
        .count()
}

/// `Checked 8 GPUs, with no agent: 0 errors, 1 warning.`
fn summary(findings: &[Finding], backend: &Backend, inventory: &Inventory) -> String {
    let devices = words::device_counts(&inventory.devices);
    let source = match backend {
        Backend::Agent(_) => "through the agent",
        Backend::Local(_) => "with no agent",
    };
    let errors = text::counted(count(findings, Level::Error), "error");
    let warnings = text::counted(count(findings, Level::Warning), "warning");

    let line = format!("Checked {devices}, {source}: {errors}, {warnings}.");
    terminal::wrapped("", 2, &line)
}
