//! The config's `[[expect]]` entries: those that cannot be checked, and those of a good node.

use devagent_catalog::{Device, Expectation, Inventory, Versions, text};
use itertools::Itertools;
use serde::Serialize;

use crate::base::failure::{Code, Result};
use crate::cli::commands::doctor::finding::{Finding, Level};
use crate::cli::terminal;
use crate::config::keys::Config;

/// The part of a config that `doctor --expect` prints.
#[derive(Serialize)]
struct Entries {
    expect: Vec<Expectation>,
}

/// Finds the keys that cannot be checked, because a device does not tell their values.
pub(super) fn check(config: &Config, inventory: &Inventory) -> Vec<Finding> {
    let mut findings = Vec::new();
    for entry in &config.expect {
        for (key, device) in entry.unknowns(inventory) {
            let mut finding = Level::Warning.finding(
                format!("its {key} is unknown, so that part of [[expect]] is not checked"),
                "remove the key, or narrow the entry's match",
            );
            finding.devices.push(device.name.clone());
            findings.push(finding);
        }
    }
    findings
}

/// Prints the entries that describe the node as it is now.
pub(super) fn print(inventory: &Inventory, versions: Versions) -> Result<()> {
    let doubtful = inventory
        .devices
        .iter()
        .filter(|device| is_doubtful(device));
    let names = text::folded(doubtful.map(|device| device.name.as_str()));
    if !names.is_empty() {
        terminal::warn(format_args!(
            "this may not be a good node to copy; see what `devagent ls` says of {names}"
        ));
    }

    let expect = Expectation::of(inventory, versions);
    if expect.is_empty() {
        return Err(Code::Failed.because("this node has no usable device"));
    }
    for selector in expect.iter().map(|entry| &entry.selector).duplicates() {
        terminal::warn(format_args!(
            "the devices of {selector} differ, so they get several entries; check that each is \
             meant"
        ));
    }

    let toml = toml::to_string(&Entries { expect }).map_err(|error| Code::Failed.because(error))?;
    terminal::print(&toml)
}

/// Whether a device that is meant for jobs is unusable or degraded.
fn is_doubtful(device: &Device) -> bool {
    !device.is_set_aside() && (!device.usable() || !device.warnings.is_empty())
}
