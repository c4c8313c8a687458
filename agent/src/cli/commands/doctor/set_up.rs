//! Findings about the agent, the config and the exported files.

use devagent_catalog::{Inventory, Tenancy};

use crate::cli::commands::doctor::finding::{Finding, Level};
use crate::client::backend::{self, Backend};
use crate::config::global::Global;
use crate::config::keys::{Config, DeviceRule, ExportRule};
use crate::export_files::Change;
use crate::protocol::agent::Status;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) fn agent(global: &Global) -> Vec<Finding> {
    let status = backend::find_agent(global).ok().flatten().map(|agent| agent.impatient().get::<Status>("/v1/status"));
    match status {
        None => Vec::new(),
        Some(Err(failure)) => vec![
            Level::Error
                .finding(failure, "start it (`systemctl start devagent`); to work without one, remove the socket"),
        ],
        Some(Ok(status)) => {
            let other = (status.version != VERSION).then(|| {
                Level::Warning.finding(
                    format!("the agent is version {}, and this command is {VERSION}", status.version),
                    "restart the agent",
                )
            });
            status.problems.iter().map(|problem| Level::Error.of(problem.clone())).chain(other).collect()
        }
    }
}

/// A running agent reports its own trouble with enforcement.
pub(super) fn enforcement(config: &Config, backend: &Backend) -> Vec<Finding> {
    let lacks_agent = config.leases.enforce && matches!(backend, Backend::Local(_));
    let finding = || {
        Level::Error.finding(
            "leases are not enforced: leases.enforce is on, but no agent is running",
            "run `systemctl enable --now devagent`",
        )
    };
    Vec::from_iter(lacks_agent.then(finding))
}

pub(super) fn rules(config: &Config, inventory: &Inventory) -> Vec<Finding> {
    let check = |rule: &DeviceRule| {
        let term = &rule.selector.0;
        let devices = rule.selector.matches(inventory);
        let named = devices.iter().find(|device| device.name == *term).map(|device| {
            Level::Warning.finding(
                format!("the config matches {term} by its name, which can move between boots"),
                format!("write match = \"{}\"", device.id),
            )
        });
        let idle = devices.is_empty().then(|| {
            Level::Warning.finding(
                format!("the config's match = {term:?} matches no device"),
                "compare it with `devagent ls --wide`",
            )
        });
        let unshareable = devices.iter().filter(|_| rule.slots.is_some_and(|slots| slots > 1)).find_map(|device| {
            match device.tenancy() {
                Tenancy::Single(why) => Some(
                    Level::Warning
                        .finding(format!("the config's slots for {term:?} have no effect: {why}"), "remove them"),
                ),
                _ => None,
            }
        });
        [named, idle, unshareable]
    };
    config.devices.iter().flat_map(check).flatten().collect()
}

pub(super) fn exports(config: &Config, backend: &Backend) -> Vec<Finding> {
    let check = |rule: &ExportRule| {
        let format = rule.format;
        let path = rule.path.display();
        match backend.export(format, rule.query()).and_then(|output| Change::all(&rule.path, format, output)) {
            Ok(changes) if changes.is_empty() => None,
            Ok(_) => Some(Level::Error.finding(
                format!("{path} is stale"),
                format!("run the agent, or `devagent export {format} -o {path}`; --check shows the difference"),
            )),
            Err(failure) => Some(Level::Error.finding(
                format!("the {format} export to {path} cannot be checked: {failure}"),
                "mend that, or remove the [[export]]",
            )),
        }
    };
    config.exports().iter().filter_map(check).collect()
}
