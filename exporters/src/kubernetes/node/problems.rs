//! The problems that are reported to the cluster, as a plain function of the inventory.

use std::collections::HashSet;

use devagent_catalog::{
    Device, DeviceId, FaultPolicy, HealthState, HolderKind, Inventory, Owner, Selector, text,
};
use itertools::Itertools;

use crate::shared::domain::CORDON_ANNOTATION;

/// The `reason` of an Event. The condition's `reason` is the same word behind a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
pub(super) enum Reason {
    DeviceFault,
    ExpectationUnmet,
    ResourceWithheld,
    CordonMatchesNothing,
    DeviceCordoned,
}

/// A problem in the sense of Kubernetes' node problem detector. Each one becomes an Event, and some
/// also set the Node's condition.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct NodeProblem {
    pub reason: Reason,
    pub message: String,
    /// The pod that gets the Event, as `namespace/name`. With `None`, the Node gets it.
    pub pod: Option<String>,
}

impl NodeProblem {
    fn new(reason: Reason, message: &str) -> Self {
        Self {
            reason,
            message: text::printable(message),
            pod: None,
        }
    }

    fn for_pod(&self, pod: &str) -> Self {
        Self {
            pod: Some(pod.to_owned()),
            ..self.clone()
        }
    }

    /// A cordon never sets the condition, since repair controllers terminate a node whose condition
    /// is bad.
    pub fn sets_condition(&self) -> bool {
        self.pod.is_none() && matches!(self.reason, Reason::DeviceFault | Reason::ExpectationUnmet)
    }
}

/// `ever_usable` are the devices that the agent has seen working, and `cordons` are the selectors
/// in the Node's annotation.
pub(super) fn detect(
    inventory: &Inventory,
    ever_usable: &HashSet<DeviceId>,
    cordons: &[String],
) -> Vec<NodeProblem> {
    let mut problems = device_faults(inventory, ever_usable);
    problems.extend(unmet_expectations(inventory));
    problems.extend(withheld_devices(inventory));
    problems.extend(cordoned_devices(inventory));
    problems.extend(unmatched_cordons(inventory, cordons));
    problems
}

/// The Node gets all of the faults, and each pod gets those of its own devices.
fn device_faults(inventory: &Inventory, ever_usable: &HashSet<DeviceId>) -> Vec<NodeProblem> {
    let faulty = inventory
        .devices
        .iter()
        .filter(|device| needs_repair(device, inventory, ever_usable))
        .collect_vec();
    let mut problems = group_by_health(Reason::DeviceFault, faulty.iter().copied());

    for pod in faulty.iter().copied().flat_map(pods_of).unique() {
        let held = faulty
            .iter()
            .copied()
            .filter(|device| pods_of(device).contains(pod));
        for problem in group_by_health(Reason::DeviceFault, held) {
            problems.push(problem.for_pod(pod));
        }
    }
    problems
}

/// Many ports have no cable on purpose, so a NIC that is down counts only if it has worked before,
/// or if a pod has it.
fn needs_repair(device: &Device, inventory: &Inventory, ever_usable: &HashSet<DeviceId>) -> bool {
    let is_needed = ever_usable.contains(&device.id) || pods_of(device).next().is_some();
    device.is_faulty(FaultPolicy::for_repair(is_needed))
        && device.serves(Owner::Kubernetes)
        && !device.is_passed_over(&inventory.devices)
}

fn unmet_expectations(inventory: &Inventory) -> Vec<NodeProblem> {
    let mut problems = Vec::new();
    for unmet in &inventory.node.unmet {
        if unmet.is_due_to_cordons {
            continue;
        }

        let problem = NodeProblem::new(Reason::ExpectationUnmet, &unmet.message);
        let affected = inventory
            .devices
            .iter()
            .filter(|device| unmet.devices.contains(&device.id));
        for pod in affected.flat_map(pods_of).unique() {
            problems.push(problem.for_pod(pod));
        }
        problems.push(problem);
    }
    problems
}

fn withheld_devices(inventory: &Inventory) -> Vec<NodeProblem> {
    let mut remarks = Vec::new();
    for device in &inventory.devices {
        if let Some(why) = &device.occupancy.withheld {
            remarks.push((format!("cannot be offered: {why}"), device.name.as_str()));
        }
    }
    group_by_remark(Reason::ResourceWithheld, remarks.into_iter())
}

fn cordoned_devices(inventory: &Inventory) -> Vec<NodeProblem> {
    let cordoned = inventory
        .devices
        .iter()
        .filter(|device| device.health().state == HealthState::Cordoned);
    group_by_health(Reason::DeviceCordoned, cordoned)
}

fn unmatched_cordons(inventory: &Inventory, cordons: &[String]) -> Vec<NodeProblem> {
    let mut problems = Vec::new();
    for term in cordons {
        let detail = match Selector::parse(term, inventory) {
            Ok(selector) => {
                if inventory
                    .devices
                    .iter()
                    .any(|device| selector.matches(device))
                {
                    continue;
                }
                String::new()
            }
            Err(error) => format!(": {error}"),
        };
        let message = format!("{term:?} in {CORDON_ANNOTATION} matches no device{detail}");
        problems.push(NodeProblem::new(Reason::CordonMatchesNothing, &message));
    }
    problems
}

/// The pods that hold a device, as `namespace/name`. A pod that is still starting has no such name
/// yet, and is left out.
fn pods_of(device: &Device) -> impl Iterator<Item = &String> {
    device
        .occupancy
        .holders
        .iter()
        .filter(|holder| holder.kind == HolderKind::Pod && holder.id.contains('/'))
        .map(|holder| &holder.id)
}

/// One problem for each set of devices that are in the same state for the same reason.
fn group_by_health<'a>(
    reason: Reason,
    devices: impl Iterator<Item = &'a Device>,
) -> Vec<NodeProblem> {
    let remarks = devices.map(|device| (describe_health(device), device.name.as_str()));
    group_by_remark(reason, remarks)
}

/// Takes pairs of a remark and a device's name, and gives one problem for each distinct remark.
fn group_by_remark<'a>(
    reason: Reason,
    remarks: impl Iterator<Item = (String, &'a str)>,
) -> Vec<NodeProblem> {
    text::by_remark(remarks)
        .into_iter()
        .map(|(names, remark)| NodeProblem::new(reason, &format!("{names} {remark}")))
        .collect()
}

fn describe_health(device: &Device) -> String {
    let health = device.health();
    match &health.reason {
        Some(reason) => format!("is {}: {reason}", health.state),
        None => format!("is {}", health.state),
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Cordon, Fault, FaultCode, Health, Holder, Remedy};

    use super::*;
    use crate::testing::inventory_of;

    #[test]
    fn a_fault_under_a_cordon_sets_no_condition() {
        let mut inventory = inventory_of("h100");
        let gpu = &mut inventory.devices[0];
        gpu.policy.owner = Owner::Kubernetes;
        gpu.add_fault(Fault::new(FaultCode::Xid(79), Remedy::Reboot, "lost", ""));
        assert!(detect(&inventory, &HashSet::new(), &[])[0].sets_condition());

        let cordon = Cordon {
            reason: "ticket 7".to_owned(),
            by: None,
            since: None,
        };
        inventory.devices[0].set_cordon(cordon, "");

        assert_eq!(inventory.devices[0].faults().len(), 1);
        let problems = detect(&inventory, &HashSet::new(), &[]);
        assert!(!problems.is_empty());
        assert!(
            !problems.iter().any(NodeProblem::sets_condition),
            "{problems:?}"
        );
    }

    #[test]
    fn a_fault_sets_the_condition_and_a_cordon_or_an_unused_port_does_not() {
        let mut inventory = inventory_of("h100");
        for device in &mut inventory.devices {
            device.policy.owner = Owner::Kubernetes;
        }
        inventory.devices[0].set_health(Health::new(HealthState::Cordoned, "fan", ""));
        for index in [1, 8, 9] {
            inventory.devices[index].set_health(Health::unhealthy("dead", ""));
        }
        let pod = Holder::new(HolderKind::Pod, "a/b".to_owned());
        inventory.devices[1].occupancy.holders.push(pod);
        let ever_usable = HashSet::from([inventory.devices[9].id.clone()]);
        let cordons = ["gpu0".to_owned(), "neuron".to_owned()];

        let problems = detect(&inventory, &ever_usable, &cordons);
        assert_eq!(
            problems
                .iter()
                .map(|problem| (problem.sets_condition(), problem.message.as_str()))
                .collect_vec(),
            [
                (true, "gpu1, mlx5_1 is unhealthy: dead"),
                (false, "gpu1 is unhealthy: dead"),
                (false, "gpu0 is cordoned: fan"),
                (false, "\"neuron\" in devagent.io/cordon matches no device"),
            ]
        );
    }
}
