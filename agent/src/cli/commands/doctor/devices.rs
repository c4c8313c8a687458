//! Findings about the devices, and about the caller's right to use them.

use std::path::Path;

use devagent_catalog::{
    Barrier, Condition, Device, Fabric, FaultPolicy, Grade, HealthState, Inventory, Node, Obstacle,
    Occupancy, Owner, Problem, ProblemCode,
};
use itertools::Itertools;
use rustix::process::{Resource, getrlimit};

use crate::cli::commands::doctor::finding::{Finding, Level};
use crate::cli::{direct_paths, words};
use crate::config::global::Global;
use crate::protocol::events::trespass;

/// Below this, collective libraries fail to register their buffers.
const ENOUGH_MEMLOCK: u64 = 1 << 30;
const CORDON_ADVICE: &str = "finish the work on it";

pub(super) fn check(global: &Global, inventory: &Inventory, device: &Device) -> Vec<Finding> {
    if device.condition() == Condition::SetAside {
        return Vec::new();
    }

    let mut findings = check_health(device);
    for note in &device.notes {
        // The finding about the device's health already gives the health's next step.
        let repeats_health =
            note.code == ProblemCode::Health && device.health().next_step.is_some();
        if !repeats_health && !words::is_advice_on_a_fault(note, device) {
            findings.push(Level::Warning.of(note.clone()));
        }
    }
    findings.extend(check_occupancy(device));
    for warning in &device.warnings {
        // Each obstacle on a path has a finding of its own, with what to change.
        if warning.code != ProblemCode::Gpudirect {
            findings.push(Level::Warning.of(warning.clone()));
        }
    }
    if let Some(finding) = check_permission(global, inventory, device) {
        findings.push(finding);
    }

    for finding in &mut findings {
        finding.devices.push(device.name.clone());
    }
    findings
}

/// A finding for each fault, for the cordon, and for a poor state that is neither.
fn check_health(device: &Device) -> Vec<Finding> {
    let level = if is_serious(device) {
        Level::Error
    } else {
        Level::Warning
    };

    let mut findings = Vec::new();
    for fault in device.faults() {
        let next_step = with_end(&words::advice(device, fault), &fault.clears);
        let problem = Problem::new(ProblemCode::Health, words::fault(fault), next_step);
        findings.push(level.of_fault(problem, fault));
    }

    // The summary of a cordoned device says how its cordon is lifted.
    let health = device.health();
    let is_cordoned = health.state == HealthState::Cordoned;
    let is_as_meant =
        health.state == HealthState::Incomplete && device.occupancy.vfio_resource.is_some();
    if health.state != HealthState::Healthy
        && !is_as_meant
        && (is_cordoned || !words::is_summary_redundant(device))
        && let (Some(reason), Some(clears)) = (&health.reason, &health.clears)
    {
        let message = format!("{}: {reason}", health.state);
        let next_step = with_end(&advice(device), clears);
        findings.push(level.of(Problem::new(ProblemCode::Health, message, next_step)));
    }
    if !is_cordoned && let Some(cordon) = &device.cordon {
        let message = format!("{}: {}", HealthState::Cordoned, cordon.reason);
        findings.push(Level::Warning.of(Problem::new(ProblemCode::Health, message, CORDON_ADVICE)));
    }
    findings
}

fn with_end(advice: &str, clears: &str) -> String {
    if clears.is_empty() {
        return advice.to_owned();
    }
    format!("{advice}; it clears when {clears}")
}

/// Whether the device's poor health is an error, as opposed to a warning.
fn is_serious(device: &Device) -> bool {
    if device.is_passed_through() || device.grade() == Some(Grade::Lesser) {
        return false;
    }
    match device.condition() {
        Condition::UndrivenNic => {
            let is_ethernet = device.fabric() == Some(Fabric::Roce);
            !is_ethernet || device.sysfs.is_some()
        }
        Condition::Unprepared => true,
        _ => device.is_faulty(FaultPolicy::for_repair(false)),
    }
}

/// The most specific advice that there is for a state that no fault explains.
fn advice(device: &Device) -> String {
    let health = device.health();
    if let Some(next_step) = &health.next_step {
        return next_step.clone();
    }
    match health.state {
        HealthState::Incomplete => words::advice_if_incomplete(device),
        HealthState::Cordoned => CORDON_ADVICE.to_owned(),
        _ => "read `dmesg` and `devagent show`".to_owned(),
    }
}

fn check_occupancy(device: &Device) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(reason) = &device.occupancy.withheld {
        let next_step = "it is offered again as soon as that no longer holds";
        findings.push(Level::Error.finding(reason, next_step));
    }
    if let Some(finding) = check_change_of_owner(device) {
        findings.push(finding);
    }
    for problem in device.occupancy.holders.iter().filter_map(trespass) {
        let next_step = "ask that user to end the process, and to start it with `devagent run`";
        findings.push(Level::Warning.finding(problem, next_step));
    }
    findings
}

/// Finds a device that has holders from two owners at once, or that waits for its old owner's
/// holders to go.
fn check_change_of_owner(device: &Device) -> Option<Finding> {
    let next_owner = device.policy.next_owner?;
    let occupancy =
        Occupancy::from_inventory(&Inventory::new(Node::default(), vec![device.clone()]));
    let old = blocking_holder(&occupancy, device, next_owner)?;

    let finding = match blocking_holder(&occupancy, device, device.policy.owner) {
        Some(other) => Level::Error.finding(
            format!("it is {old}, and also {other}"),
            "end one of the two",
        ),
        None => Level::Warning.finding(
            format!("it is still {old}"),
            format!("wait for that to end; it then goes to {next_owner}"),
        ),
    };
    Some(finding)
}

/// The first holder that keeps `owner` from handing the device out.
fn blocking_holder<'a>(
    occupancy: &'a Occupancy,
    device: &Device,
    owner: Owner,
) -> Option<Obstacle<'a>> {
    occupancy
        .obstacles(device, owner)
        .into_iter()
        .find(|obstacle| matches!(obstacle, Obstacle::Holder(_)))
}

fn check_permission(global: &Global, inventory: &Inventory, device: &Device) -> Option<Finding> {
    let root = match &global.root {
        Some(root) => root.as_path(),
        None if inventory.node.recorded => return None,
        None => Path::new("/"),
    };
    let is_denied = device
        .all_nodes()
        .any(|node| Barrier::under(root, node) == Some(Barrier::Permission));
    if !is_denied {
        return None;
    }

    let next_step = if device.groups.is_empty() {
        "add a udev rule that gives a group of users read and write permission".to_owned()
    } else {
        let groups = device.groups.iter().join(" and ");
        format!("add the user to group {groups}, and log in again")
    };
    let problem = "this user has no permission to open its device files";
    Some(Level::Error.finding(problem, next_step))
}

/// The findings that are about no single device.
pub(super) fn check_node(inventory: &Inventory) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(finding) = check_memlock(inventory) {
        findings.push(finding);
    }
    for unmet in &inventory.node.unmet {
        let next_step = "repair the node, or change its [[expect]] entry";
        findings.push(Level::Error.finding(&unmet.message, next_step));
    }
    findings.extend(check_driver_libraries(inventory));
    for note in &inventory.node.notes {
        findings.push(Level::Warning.of(note.clone()));
    }
    findings
}

fn check_memlock(inventory: &Inventory) -> Option<Finding> {
    // `None` stands for no limit.
    let limit = getrlimit(Resource::Memlock).current?;
    if limit >= ENOUGH_MEMLOCK || !inventory.devices.iter().any(offers_rdma) {
        return None;
    }

    let kibibytes = limit / 1024;
    // The limit is this process's, and says nothing of a recorded machine's paths.
    let code = if inventory.node.recorded || direct_paths::all(inventory).is_empty() {
        ProblemCode::SetUp
    } else {
        ProblemCode::Gpudirect
    };
    Some(Level::Warning.of(Problem::new(
        code,
        format!("the memlock limit here is {kibibytes} KiB, and RDMA needs to lock more"),
        "set memlock to unlimited in /etc/security/limits.conf, and LimitMEMLOCK=infinity in \
         slurmd's and the container engine's units",
    )))
}

fn offers_rdma(device: &Device) -> bool {
    (device.is_nic() && !device.is_set_aside()) || device.rdma_device.is_some()
}

/// Finds the drivers whose libraries a container needs, and which the host does not have.
fn check_driver_libraries(inventory: &Inventory) -> Vec<Finding> {
    let mut drivers = Vec::new();
    for device in &inventory.devices {
        let files = inventory.node.driver_files.get(&device.family);
        if files.is_some_and(Vec::is_empty)
            && let Some(vendor) = device.vendor
            && let Some(version) = &device.driver_version
        {
            drivers.push(format!("{vendor} driver {version}"));
        }
    }

    let mut findings = Vec::new();
    for driver in drivers.iter().unique() {
        findings.push(Level::Warning.finding(
            format!(
                "the libraries of {driver} were not found, so `run` refuses a container unless \
                 the vendor's own tools supply them"
            ),
            "install the user-space package of exactly that version, or reboot into the new driver",
        ));
    }
    findings
}
