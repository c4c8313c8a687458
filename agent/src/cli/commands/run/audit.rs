//! `run --report` with no request: the devices and CPUs that a launcher has given its ranks.

use std::time::Duration;

use devagent_catalog::{Device, Inventory, text};
use itertools::Itertools;

use crate::base::failure::Result;
use crate::caller::job::bound_cpus;
use crate::caller::launcher::DetectedLauncher;
use crate::caller::roll_call::RollCall;
use crate::caller::scope::{Leased, Scope};
use crate::cli::request::Requester;

/// The devices that the caller is limited to. If nothing limits its accelerators or its NICs, none
/// of that sort is listed.
pub(super) fn inherited_devices(
    requester: &Requester<'_>,
    inventory: &Inventory,
) -> Result<Vec<Device>> {
    let scope = Scope::of(
        requester.global,
        inventory,
        requester.variables,
        requester.user,
        Leased::Busy,
    );
    scope.require_unambiguous(inventory, |_| true)?;

    let mut devices = Vec::new();
    for device in &inventory.devices {
        if is_in_scope(device, &scope) && is_limited(device, &scope, inventory) {
            devices.push(device.clone());
        }
    }
    Ok(devices)
}

fn is_in_scope(device: &Device, scope: &Scope) -> bool {
    scope
        .within
        .iter()
        .any(|visible| visible.device == device.id)
}

/// Whether a variable limits the devices of this one's family, or some device of its sort is out of
/// scope.
fn is_limited(device: &Device, scope: &Scope, inventory: &Inventory) -> bool {
    if let Some(variable) = device.index_variable()
        && scope.obeyed.iter().any(|obeyed| obeyed == variable)
    {
        return true;
    }
    inventory
        .devices
        .iter()
        .any(|other| other.is_nic() == device.is_nic() && !is_in_scope(other, scope))
}

/// Warnings of the CPUs and accelerators that this rank shares with too many others. There are none
/// unless all of the node's ranks report within `timeout`.
pub(super) fn overlap_warnings(
    launcher: &DetectedLauncher<'_>,
    devices: &[Device],
    timeout: Duration,
) -> Vec<String> {
    let cpus = bound_cpus(std::process::id());
    let accelerators = devices
        .iter()
        .filter(|device| !device.is_nic())
        .map(|device| device.name.as_str())
        .collect_vec();

    // Each rank publishes its CPUs in a first line, and its accelerators in a second.
    let own_cpus = cpus.as_ref().map(ToString::to_string).unwrap_or_default();
    let own_accelerators = accelerators.join(" ");
    let reports = exchange(
        launcher,
        &format!("{own_cpus}\n{own_accelerators}"),
        timeout,
    );
    let with_same_cpus = count_with_line(&reports, 0, &own_cpus);
    let with_same_accelerators = count_with_line(&reports, 1, &own_accelerators);

    let mut warnings = Vec::new();
    if let Some(cpus) = cpus
        && with_same_cpus > cpus.len() as usize
    {
        warnings.push(format!(
            "its CPUs overlap: {with_same_cpus} ranks are bound to {cpus}"
        ));
    }
    if !accelerators.is_empty() && with_same_accelerators > accelerators.len() {
        let names = text::folded(accelerators);
        warnings.push(format!(
            "{names} overlaps: {with_same_accelerators} ranks are limited to it"
        ));
    }
    warnings
}

/// How many of the reports have this line at this index.
fn count_with_line(reports: &[String], index: usize, line: &str) -> usize {
    reports
        .iter()
        .filter(|report| report.split('\n').nth(index) == Some(line))
        .count()
}

/// Publishes this rank's report, and returns the reports of all of the node's ranks, or none if a
/// rank is late.
pub(super) fn exchange(
    launcher: &DetectedLauncher<'_>,
    report: &str,
    timeout: Duration,
) -> Vec<String> {
    let Some(launch) = launcher.launch() else {
        return Vec::new();
    };
    let Some(starter) = launcher.starter() else {
        return Vec::new();
    };
    let roll_call = RollCall {
        starter,
        subject: format!("report {}", launch.key),
        rank: launch.rank,
        size: launch.size,
    };

    // Only a launcher's daemon is sure to start the other ranks now.
    let timeout = if launcher.daemon().is_some() {
        timeout
    } else {
        Duration::ZERO
    };
    let reports = roll_call.exchange(report, timeout).unwrap_or_default();
    reports.into_values().collect()
}
