//! Findings about the devices, and about the caller's right to use them.

use std::path::Path;

use devagent_catalog::{
    Barrier, Condition, Device, Fabric, FaultPolicy, Grade, HealthState, Inventory, Node, Obstacle, Occupancy, Problem,
    ProblemCode,
};
use itertools::Itertools;
use rustix::process::{Resource, getrlimit};

use crate::cli::commands::doctor::finding::{Finding, Level};
use crate::config::global::Global;
use crate::protocol::events::trespass;

/// Below this, collective libraries fail to register their buffers.
const ENOUGH_MEMLOCK: u64 = 1 << 30;

pub(super) fn check(global: &Global, inventory: &Inventory, device: &Device) -> Vec<Finding> {
    let occupancy = &Occupancy::of_joined(&Inventory::new(Node::default(), vec![device.clone()]));
    if device.condition() == Condition::SetAside {
        return Vec::new();
    }
    let has_advice = device.health().next_step.is_some();
    let notes = device.notes.iter().filter(|note| note.code != ProblemCode::Health || !has_advice);
    let notes = notes.map(|note| Level::Warning.of(note.clone()));
    let withheld = device
        .occupancy
        .withheld
        .iter()
        .map(|why| Level::Error.finding(why, "it is offered again as soon as that no longer holds"));
    let trespasses = device.occupancy.holders.iter().filter_map(trespass).map(|what| {
        Level::Warning.finding(what, "ask that user to end the process, and to start it with `devagent run`")
    });
    let findings = health(device)
        .into_iter()
        .chain(notes)
        .chain(withheld)
        .chain(rival_holders(occupancy, device))
        .chain(trespasses)
        .chain(device.warnings.iter().map(|warning| Level::Warning.of(warning.clone())))
        .chain(permission(global, inventory, device));
    findings.map(|finding| Finding { devices: vec![device.name.clone()], ..finding }).collect()
}

/// A device that has holders from two owners at once, or that waits for its old owner's to go.
fn rival_holders(occupancy: &Occupancy, device: &Device) -> Option<Finding> {
    let is_holder = |obstacle: &Obstacle<'_>| matches!(obstacle, Obstacle::Holder(_));
    let next_owner = device.policy.next_owner?;
    let old = occupancy.obstacles(device, next_owner).into_iter().find(is_holder)?;
    Some(match occupancy.obstacles(device, device.policy.owner).into_iter().find(is_holder) {
        Some(other) => Level::Error.finding(format!("it is {old}, and also {other}"), "end one of the two"),
        None => Level::Warning
            .finding(format!("it is still {old}"), format!("wait for that to end; it then goes to {next_owner}")),
    })
}

fn health(device: &Device) -> Option<Finding> {
    let health = device.health();
    if health.state == HealthState::Healthy {
        return None;
    }
    let message = format!("{}: {}", health.state, health.reason.as_ref()?);
    let next_step = format!("{}; it clears when {}", advice(device), health.clears.as_ref()?);
    let level = if is_serious(device) { Level::Error } else { Level::Warning };
    Some(level.of(Problem::new(ProblemCode::Health, message, next_step)))
}

fn is_serious(device: &Device) -> bool {
    if device.is_passed_through() || device.grade() == Some(Grade::Lesser) {
        return false;
    }
    match device.condition() {
        Condition::UndrivenNic => {
            let is_ethernet = device.nic.as_ref().is_some_and(|nic| nic.fabric == Some(Fabric::Roce));
            !is_ethernet || device.sysfs.is_some()
        }
        Condition::Unprepared => true,
        _ => device.is_faulty(FaultPolicy::for_repair(false)),
    }
}

fn advice(device: &Device) -> String {
    if let Some(advice) = device.health().next_step.clone().or_else(|| device.repair_advice()) {
        return advice;
    }
    let advice = match device.health().state {
        _ if device.is_passed_through() => "nothing, if a virtual machine is to have it",
        HealthState::Incomplete if !device.missing_nodes.is_empty() => {
            "load the driver's modules and check its udev rules"
        }
        HealthState::Incomplete => "install and load the driver, and read `dmesg` if it does not bind",
        HealthState::Unhealthy if device.is_nic() => "check the cable, the switch and the subnet manager",
        HealthState::Cordoned => "finish the work on it",
        _ => "read `dmesg` and `devagent show`",
    };
    advice.to_owned()
}

fn permission(global: &Global, inventory: &Inventory, device: &Device) -> Option<Finding> {
    let root = global.root.as_deref().or((!inventory.node.recorded).then_some(Path::new("/")))?;
    let is_closed = |node: &String| Barrier::under(root, node) == Some(Barrier::Permission);
    let next_step = match &device.groups[..] {
        [] => "add a udev rule that gives a group of users read and write permission".to_owned(),
        groups => format!("add the user to group {}, and log in again", groups.iter().join(" and ")),
    };
    device
        .all_nodes()
        .any(is_closed)
        .then(|| Level::Error.finding("this user has no permission to open its device files", next_step))
}

pub(super) fn of_node(inventory: &Inventory) -> Vec<Finding> {
    let has_rdma = inventory
        .devices
        .iter()
        .any(|device| (device.is_nic() && !device.is_set_aside()) || device.rdma_device.is_some());
    let memlock = getrlimit(Resource::Memlock).current.filter(|&limit| has_rdma && limit < ENOUGH_MEMLOCK).map(|limit| {
        let next_step = "set memlock to unlimited in /etc/security/limits.conf, and LimitMEMLOCK=infinity in slurmd's and the container engine's units";
        Level::Warning.finding(format!("the memlock limit here is {} KiB, and RDMA needs to lock more", limit >> 10), next_step)
    });
    let bare = inventory
        .devices
        .iter()
        .filter(|device| inventory.node.driver_files.get(&device.family).is_some_and(Vec::is_empty));
    let libraries = bare.filter_map(|device| Some((device.vendor?, device.driver_version.as_ref()?))).unique().map(
        |(vendor, version)| {
            let problem =
                format!("the libraries of {vendor} driver {version} were not found, so `run` refuses a container unless the vendor's own tools supply them");
            Level::Warning.finding(
                problem,
                "install the user-space package of exactly that version, or reboot into the new driver",
            )
        },
    );
    let notes = inventory.node.notes.iter().map(|note| Level::Warning.of(note.clone()));
    let unmet = inventory
        .node
        .unmet
        .iter()
        .map(|unmet| Level::Error.finding(&unmet.message, "repair the node, or change its [[expect]] entry"));
    memlock.into_iter().chain(unmet).chain(libraries).chain(notes).collect()
}
