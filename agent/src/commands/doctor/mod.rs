//! `doctor`: what is wrong with the set-up, and the next step for each finding.

mod devices;
mod set_up;

use std::process::ExitCode;

use clap::Args;
use devagent_catalog::text;
use itertools::Itertools;
use serde::Serialize;

use super::words;
use crate::cli::Global;
use crate::door::Door;
use crate::failure::Result;
use crate::machine::Machine;
use crate::terminal;

#[derive(Debug, Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Level {
    /// Something does not work. The exit status is then 1.
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
struct Finding {
    level: Level,
    devices: Vec<String>,
    problem: String,
    next_step: String,
}

impl Level {
    fn finding(self, problem: impl ToString, next_step: impl ToString) -> Finding {
        Finding { level: self, devices: Vec::new(), problem: problem.to_string(), next_step: next_step.to_string() }
    }
}

impl Doctor {
    pub fn execute(self, global: &Global) -> Result<ExitCode> {
        let (door, inventory) = Door::look(global)?;
        let (machine, config) = (Machine::open(global)?, global.config_file().load());
        let mut all = set_up::agent(global);
        all.extend(
            inventory.devices.iter().flat_map(|device| devices::check(global, &machine.root, &inventory, device)),
        );
        all.extend(devices::of_node(&inventory));
        match &config {
            Ok(config) => all.extend([set_up::rules(config, &inventory), set_up::exports(config, &door)].concat()),
            Err(failure) => {
                all.push(Level::Error.finding(failure, "mend the file; the last good config stays in force"))
            }
        }
        all.extend(set_up::slurm(global, &machine.root, &door, &inventory));

        let mut findings: Vec<Finding> = Vec::new();
        for finding in all.into_iter().sorted_by_key(|finding| finding.level) {
            match findings
                .iter_mut()
                .find(|other| (&other.problem, &other.next_step) == (&finding.problem, &finding.next_step))
            {
                Some(same) => same.devices.extend(finding.devices),
                None => findings.push(finding),
            }
        }
        let count = |level: Level| findings.iter().filter(|finding| finding.level == level).count();
        if self.json {
            terminal::print_json(&serde_json::json!({"schema": 1, "findings": findings}))?;
        } else {
            let devices =
                if inventory.devices.is_empty() { "no devices".to_owned() } else { words::census(&inventory.devices) };
            let agent = if matches!(door, Door::Agent(_)) { "through the agent" } else { "with no agent" };
            let tally = format!(
                "{}, {}",
                text::counted(count(Level::Error), "error"),
                text::counted(count(Level::Warning), "warning")
            );
            let summary = terminal::wrapped("", 2, &format!("Checked {devices}, {agent}: {tally}."));
            terminal::print_styled(&(findings.iter().map(describe).join("") + &summary))?;
        }
        Ok(if count(Level::Error) > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

/// The lines after a next step's first are config to paste, and keep their breaks.
fn describe(finding: &Finding) -> String {
    let style = if finding.level == Level::Error { terminal::BAD } else { terminal::DOUBTFUL };
    let subject = Some(terminal::names(finding.devices.iter().map(String::as_str))).filter(|names| !names.is_empty());
    let level = finding.level.to_string();
    let problem =
        terminal::wrapped(&format!("{level:9}"), 9, &subject.into_iter().chain([finding.problem.clone()]).join(": "));
    let steps = finding
        .next_step
        .lines()
        .enumerate()
        .map(|(at, line)| terminal::wrapped(if at == 0 { "  next:  " } else { "           " }, 9, line));
    format!("{style}{level}{style:#}{}{}\n", &problem[level.len()..], steps.format(""))
}
