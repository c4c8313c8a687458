//! `doctor`: what is wrong with the set-up, and the next step for each finding.

mod devices;
mod expect;
mod finding;
mod set_up;
mod slurm;

use std::process::ExitCode;

use clap::Args;
use devagent_catalog::{Versions, text};
use itertools::Itertools;

use self::finding::{Finding, Level, describe};
use crate::base::failure::Result;
use crate::cli::values::open_machine;
use crate::cli::{terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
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
        let (backend, inventory) = Backend::for_reading(global, Purpose::Look, terminal::notify)?;
        if self.expect {
            let versions = if self.pin_versions { Versions::Pinned } else { Versions::Any };
            return expect::print(&inventory, versions).map(|()| ExitCode::SUCCESS);
        }
        let machine = open_machine(global)?;
        let config = global.config_file().load();
        let mut all = set_up::agent(global);
        all.extend(inventory.devices.iter().flat_map(|device| devices::check(global, &inventory, device)));
        all.extend(devices::of_node(&inventory));
        match &config {
            Ok(config) => all.extend(
                [
                    set_up::rules(config, &inventory),
                    set_up::enforcement(config, &backend),
                    set_up::exports(config, &backend),
                    expect::unknowns(config, &inventory),
                ]
                .concat(),
            ),
            Err(failure) => {
                all.push(Level::Error.finding(failure, "mend the file; the last good config stays in force"))
            }
        }
        all.extend(slurm::check(global, &machine.root, &backend, &inventory));

        let mut findings: Vec<Finding> = Vec::new();
        for finding in all.into_iter().sorted_by_key(|finding| finding.level) {
            match findings.iter_mut().find(|other| other.problem == finding.problem) {
                Some(same) => same.devices.extend(finding.devices),
                None => findings.push(finding),
            }
        }
        let count = |level: Level| findings.iter().filter(|finding| finding.level == level).count();
        if self.json {
            terminal::print_json(&serde_json::json!({"schema": 1, "findings": findings}))?;
        } else {
            let devices =
                if inventory.devices.is_empty() { "no devices".to_owned() } else { words::device_counts(&inventory.devices) };
            let agent = if matches!(backend, Backend::Agent(_)) { "through the agent" } else { "with no agent" };
            let tally = format!(
                "{}, {}",
                text::counted(count(Level::Error), "error"),
                text::counted(count(Level::Warning), "warning")
            );
            let summary = terminal::wrapped("", 2, &format!("Checked {devices}, {agent}: {tally}."));
            terminal::print_styled(&(findings.iter().map(describe).join("") + &summary))?;
        }
        Ok(if count(Level::Error) > 0 || (self.strict && !findings.is_empty()) {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        })
    }
}
