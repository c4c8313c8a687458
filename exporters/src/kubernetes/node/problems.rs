//! The problems that are reported to the cluster, as a plain function of the inventory.

use devagent_catalog::{Device, HealthState, HolderKind, Inventory, Selector, Stage, text};
use itertools::Itertools;

use crate::kubernetes::node::repair::{self, Hardware, Repair, Shortfall, WaitLimit};
use crate::shared::domain::CORDON_ANNOTATION;

/// The `reason` of an Event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
pub(super) enum Reason {
    DeviceFault,
    DeviceStarting,
    ExpectationUnmet,
    ResourceWithheld,
    CordonMatchesNothing,
    DeviceCordoned,
    ForgetRefused,
    DeviceUse,
}

/// A problem in the sense of Kubernetes' node problem detector. Each one becomes an Event, and some
/// also show in one of the Node's conditions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct NodeProblem {
    pub reason: Reason,
    pub message: String,
    /// The pod that gets the Event, as `namespace/name`. With `None`, the Node gets it.
    pub pod: Option<String>,
    /// Whose condition tells of it.
    pub hardware: Option<Hardware>,
    /// With `None`, it leaves that condition good.
    pub repair: Option<Repair>,
}

impl NodeProblem {
    pub fn new(reason: Reason, message: &str) -> Self {
        Self {
            reason,
            message: text::printable(message),
            pod: None,
            hardware: None,
            repair: None,
        }
    }

    fn for_pod(&self, pod: &str) -> Self {
        Self {
            pod: Some(pod.to_owned()),
            ..Self::new(self.reason, &self.message)
        }
    }

    fn in_condition(self, hardware: Hardware, repair: Option<Repair>) -> Self {
        Self {
            hardware: Some(hardware),
            repair,
            ..self
        }
    }
}

/// `cordons` are the selectors in the Node's annotation.
pub(super) fn detect(
    inventory: &Inventory,
    cordons: &[String],
    limit: WaitLimit,
) -> Vec<NodeProblem> {
    let mut problems = device_faults(inventory, limit);
    problems.extend(unmet_expectations(inventory, limit));
    problems.extend(withheld_devices(inventory));
    problems.extend(cordoned_devices(inventory));
    problems.extend(unmatched_cordons(inventory, cordons));
    problems
}

/// The Node gets all of the faults, and each pod gets those of its own devices.
fn device_faults(inventory: &Inventory, limit: WaitLimit) -> Vec<NodeProblem> {
    let faulty = inventory
        .devices
        .iter()
        .filter(|device| repair::is_faulty(device, inventory))
        .collect_vec();

    let mut problems = Vec::new();
    for verdict in faulty.iter().map(|device| judge(device, limit)).unique() {
        let (reason, hardware, repair) = verdict;
        let alike = faulty
            .iter()
            .copied()
            .filter(|device| judge(device, limit) == verdict);
        for problem in group_by_health(reason, alike) {
            problems.push(problem.in_condition(hardware, repair));
        }
    }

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

/// Every new node waits for its drivers, so that is no warning.
fn judge(device: &Device, limit: WaitLimit) -> (Reason, Hardware, Option<Repair>) {
    let repair = repair::of_device(device, limit);
    let is_starting = device.startup.stage == Stage::Starting && device.startup.is_in_grace;
    let reason = if is_starting && repair.is_none() {
        Reason::DeviceStarting
    } else {
        Reason::DeviceFault
    };
    (reason, Hardware::of(device), repair)
}

fn unmet_expectations(inventory: &Inventory, limit: WaitLimit) -> Vec<NodeProblem> {
    let mut problems = Vec::new();
    for unmet in &inventory.node.unmet {
        if unmet.is_due_to_cordons {
            continue;
        }

        let (hardware, shortfall) = repair::of_expectation(unmet, inventory, limit);
        let (reason, repair) = match shortfall {
            Shortfall::Starting => (Reason::DeviceStarting, None),
            Shortfall::Tolerated => (Reason::ExpectationUnmet, None),
            Shortfall::Lasting => (Reason::ExpectationUnmet, Some(Repair::ExpectationUnmet)),
        };
        let problem = NodeProblem::new(reason, &unmet.message);
        let affected = inventory
            .devices
            .iter()
            .filter(|device| unmet.devices.contains(&device.id));
        for pod in affected.flat_map(pods_of).unique() {
            problems.push(problem.for_pod(pod));
        }
        problems.push(problem.in_condition(hardware, repair));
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
        if inventory.node.cordon_terms.contains(term) {
            continue;
        }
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
    use devagent_catalog::{Cordon, Fault, FaultCode, Health, Holder, LostLink, Owner, Remedy};

    use super::*;
    use crate::testing::inventory_of;

    fn detect(inventory: &Inventory, cordons: &[String]) -> Vec<NodeProblem> {
        let limit = WaitLimit::starting_now(std::time::Duration::MAX);
        super::detect(inventory, cordons, limit)
    }

    #[test]
    fn a_fault_under_a_cordon_needs_no_repair() {
        let mut inventory = inventory_of("h100");
        let gpu = &mut inventory.devices[0];
        gpu.policy.owner = Owner::Kubernetes;
        gpu.add_fault(Fault::new(FaultCode::Xid(79), Remedy::Reboot, "lost", ""));
        assert_eq!(detect(&inventory, &[])[0].repair, Some(Repair::Reboot));

        let cordon = Cordon {
            reason: "ticket 7".to_owned(),
            by: None,
            since: None,
        };
        inventory.devices[0].set_cordon(cordon, "");

        assert_eq!(inventory.devices[0].faults().len(), 1);
        let problems = detect(&inventory, &[]);
        assert_eq!(problems.iter().map(|it| it.hardware).collect_vec(), [None]);
    }

    #[test]
    fn a_fault_needs_repair_and_a_cordon_or_an_unused_port_does_not() {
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
        inventory.devices[8].startup.stage = Stage::Starting;
        inventory.devices[9].nic.as_mut().unwrap().lost_link = Some(LostLink::new(None));
        inventory.node.cordon_terms = vec!["gpu77".to_owned()];
        let cordons = ["gpu0", "gpu77", "neuron"].map(str::to_owned);

        let problems = detect(&inventory, &cordons);
        assert_eq!(
            problems
                .iter()
                .map(|problem| (
                    problem.repair.and(problem.hardware),
                    problem.message.as_str()
                ))
                .collect_vec(),
            [
                (Some(Hardware::Accelerators), "gpu1 is unhealthy: dead"),
                (Some(Hardware::Nics), "mlx5_1 is unhealthy: dead"),
                (None, "gpu1 is unhealthy: dead"),
                (None, "gpu0 is cordoned: fan"),
                (None, "\"neuron\" in devagent.io/cordon matches no device"),
            ]
        );
    }
}
