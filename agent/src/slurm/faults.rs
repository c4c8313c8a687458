//! Why Slurm should start no job on this node.

use std::path::Path;

use devagent_catalog::text::{self, by_remark};
use devagent_catalog::{Device, FaultPolicy, HealthState, Inventory, Obstacle, Occupancy, Owner};

use crate::base::process::Variables;
use crate::config::keys::Pattern;
use crate::protocol::agent::{Requirement, SlurmPolicy};
use crate::slurm::node::{Gres, SlurmNode};

/// `inventory` is as users see it, with its holders.
pub fn all(inventory: &Inventory, node: &SlurmNode, policy: &SlurmPolicy, variables: &Variables) -> Vec<String> {
    let mut faults = of_devices(inventory, &node.gres(inventory, variables), policy);
    faults.extend(of_owners(inventory, node));
    faults
}

/// The accelerators that gres.conf lists though the config, or `--kubernetes`, gives them to another owner.
pub fn given_away<'a>(inventory: &'a Inventory, node: &SlurmNode) -> Vec<&'a Device> {
    let mut devices = node.accelerators(inventory);
    devices.retain(|device| device.configured_owner() != Owner::Slurm);
    devices
}

/// Whether Slurm could start a job on a device that has, or may get, a holder from another owner.
pub fn has_contest(inventory: &Inventory, node: &SlurmNode) -> bool {
    let occupancy = Occupancy::of_joined(inventory);
    let is_held = |device: &Device| {
        occupancy.obstacles(device, Owner::Slurm).iter().any(|obstacle| matches!(obstacle, Obstacle::Holder(_)))
    };
    !given_away(inventory, node).is_empty() || node.accelerators(inventory).into_iter().any(is_held)
}

fn of_owners(inventory: &Inventory, node: &SlurmNode) -> Vec<String> {
    let occupancy = Occupancy::of_joined(inventory);
    let mut remarks = Vec::new();
    for device in node.accelerators(inventory) {
        let owner = device.configured_owner();
        // Every user can read a drain's reason, so it names no holder.
        let remark = match occupancy.obstacles(device, Owner::Slurm).first().map(|obstacle| obstacle.owner()) {
            _ if owner != Owner::Slurm => format!("in gres.conf, but the owner is {owner}"),
            Some(Some(former)) => format!("still in use under the last owner, {former}"),
            Some(None) => "withheld, because the state of the agent cannot be read; see devagent doctor".to_owned(),
            None => continue,
        };
        remarks.push((remark, device.name.as_str()));
    }
    by_remark(remarks.into_iter()).into_iter().map(|(names, remark)| format!("{names} {remark}")).collect()
}

/// What is wrong with the devices that the node's jobs need.
fn of_devices(inventory: &Inventory, gres: &[Gres<'_>], policy: &SlurmPolicy) -> Vec<String> {
    let matches = |rule: &Requirement| Pattern(rule.selector.clone()).matches(inventory);
    let is_required = |device: &Device| {
        policy
            .requirements
            .iter()
            .rev()
            .find(|rule| matches(rule).iter().any(|other| other.id == device.id))
            .map(|rule| rule.required)
    };
    let is_listed = |device: &Device| gres.iter().any(|gres| gres.device.is_some_and(|other| other.id == device.id));
    let sick = inventory.devices.iter().filter(|device| {
        let is_needed = is_listed(device) || (is_required(device) == Some(true) && !device.is_set_aside());
        is_needed && device.is_faulty(FaultPolicy::MUST_BE_USABLE)
    });
    let fault = |device: &Device| {
        format!("{}: {}", device.health().state, device.health().reason.as_deref().unwrap_or_default())
    };
    let sick = by_remark(sick.map(|device| (fault(device), device.name.as_str()))).into_iter();
    // A gres may be anything. One without a device is lost if its files are gone, or if others of its name are devices.
    let has_nameless = inventory.devices.iter().any(|device| {
        !device.is_nic() && !device.is_set_aside() && device.nodes.is_empty() && device.policy.owner == Owner::Slurm
    });
    let is_ours = |name: &String| {
        gres.iter().any(|other| other.name == *name && other.device.is_some())
            || (has_nameless && gres.iter().all(|other| other.device.is_none()))
    };
    let lost = gres.iter().filter(|gres| {
        gres.device.is_none() && (is_ours(&gres.name) || gres.files.iter().any(|file| !Path::new(file).exists()))
    });
    let absent = policy.requirements.iter().filter(|rule| rule.required && matches(rule).is_empty());
    let missing = inventory
        .devices
        .iter()
        .filter(|device| device.health().state == HealthState::Missing)
        .map(|device| device.name.as_str());
    let missing = Some(text::folded(missing))
        .filter(|names| !names.is_empty())
        .map(|names| format!(" (missing: {names})"))
        .unwrap_or_default();
    let lost = lost.map(|gres| format!("no device has {}{missing}", gres.files.join(",")));
    sick.map(|(names, fault)| format!("{names} {fault}"))
        .chain(lost)
        .chain(inventory.node.unmet.iter().map(|unmet| unmet.message.clone()))
        .chain(absent.map(|rule| format!("no device matches the required {}", rule.selector)))
        .collect()
}
