//! Findings about NVIDIA's driver.

use devagent_catalog::{Inventory, Owner, ProblemCode, nvidia};

use crate::base::failure::Result;
use crate::cli::commands::doctor::finding::{Finding, Level};
use crate::config::keys::Config;
use crate::machine::host::Machine;
use crate::machine::scanner::{self, Purpose};

/// An older driver may work. Each answer that it fails to give is a warning of its own.
pub(super) fn check_driver_version(inventory: &Inventory) -> Option<Finding> {
    let mut devices = inventory.devices.iter();
    let card = devices.find(|device| nvidia::has_unsupported_driver(device))?;
    let version = card.driver_version.as_ref()?;
    let oldest = nvidia::OLDEST_DRIVER;
    Some(Level::Note.finding(
        format!("NVIDIA driver {version} is older than {oldest}, the oldest that is supported"),
        format!("update the driver to {oldest} or newer"),
    ))
}

/// Points to the key without which pods cannot use the NVLink that joins this node to others.
pub(super) fn check_imex(config: &Config, inventory: &Inventory) -> Option<Finding> {
    let mut devices = inventory.devices.iter();
    let is_joined = devices.any(|gpu| gpu.serves(Owner::Kubernetes) && gpu.clique().is_some());
    if !is_joined || config.settings().kubernetes.imex_channels {
        return None;
    }
    Some(Level::Note.finding(
        "NVLink joins this node to others, and devagent gives pods no IMEX channel to use it",
        "have pods claim a channel of an NVIDIA ComputeDomain, or set `kubernetes.imex_channels = \
         true` if all pods may share one",
    ))
}

/// Asks the driver for the SRAM threshold, which it has refused to tell the agent.
pub(super) fn check_as_root(
    machine: &Machine,
    config: &Config,
    inventory: &Inventory,
) -> Result<Vec<Finding>> {
    let mut devices = inventory.devices.iter();
    let was_refused = devices.any(|device| device.vitals.has_root_only_facts);
    if !was_refused || !rustix::process::geteuid().is_root() {
        return Ok(Vec::new());
    }

    let (own, _report) = scanner::scan_once(machine, config, Purpose::List)?;
    let mut findings = Vec::new();
    for device in own.devices {
        for warning in device.warnings {
            if warning.code == ProblemCode::SramThreshold {
                let mut finding = Level::Warning.of(warning);
                finding.devices.push(device.name.clone());
                findings.push(finding);
            }
        }
    }
    Ok(findings)
}
