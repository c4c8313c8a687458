//! What there is to tell the cluster about the devices, as a plain function of the inventory.

use std::collections::HashSet;

use devagent_catalog::{Device, DeviceId, FaultPolicy, HealthState, HolderKind, Inventory, Owner, Selector, text};
use itertools::Itertools;

use crate::shared::domain::CORDON_ANNOTATION;

/// The reasons of Events, and behind a prefix those of the condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
pub(super) enum Reason {
    DeviceFault,
    ExpectationUnmet,
    ResourceWithheld,
    CordonMatchesNothing,
    DeviceCordoned,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Trouble {
    pub reason: Reason,
    pub message: String,
    /// `namespace/name`, where it is told on a pod and not on the Node.
    pub pod: Option<String>,
}

impl Trouble {
    fn new(reason: Reason, message: &str) -> Self {
        Self { reason, message: text::printable(message), pod: None }
    }

    /// A cordon never counts, since repair controllers end a node whose condition is bad.
    pub fn trips_condition(&self) -> bool {
        self.pod.is_none() && matches!(self.reason, Reason::DeviceFault | Reason::ExpectationUnmet)
    }
}

fn pods(device: &Device) -> impl Iterator<Item = &String> {
    device
        .occupancy
        .holders
        .iter()
        .filter(|holder| holder.kind == HolderKind::Pod && holder.id.contains('/'))
        .map(|holder| &holder.id)
}

/// Many a port has no cable on purpose, so a NIC that is down counts only if it has worked, or a pod has it.
fn needs_repair(device: &Device, inventory: &Inventory, has_worked: &HashSet<DeviceId>) -> bool {
    let is_needed = has_worked.contains(&device.id) || pods(device).next().is_some();
    device.is_faulty(FaultPolicy::for_repair(is_needed))
        && device.serves(Owner::Kubernetes)
        && !device.is_passed_over(&inventory.devices)
}

fn state_of(device: &Device) -> String {
    let health = device.health();
    [format!("is {}", health.state)].into_iter().chain(health.reason.clone()).join(": ")
}

/// `cordons` are the selectors in the Node's annotation.
pub(super) fn all(inventory: &Inventory, has_worked: &HashSet<DeviceId>, cordons: &[String]) -> Vec<Trouble> {
    let folded = |reason: Reason, remark: &dyn Fn(&Device) -> Option<String>| {
        let remarks = text::by_remark(
            inventory.devices.iter().filter_map(|device| Some((remark(device)?, device.name.as_str()))),
        );
        remarks.into_iter().map(|(names, remark)| Trouble::new(reason, &format!("{names} {remark}"))).collect_vec()
    };
    let fault = |device: &Device| needs_repair(device, inventory, has_worked).then(|| state_of(device));
    let mut troubles = folded(Reason::DeviceFault, &fault);
    for pod in inventory.devices.iter().filter(|device| fault(device).is_some()).flat_map(pods).unique() {
        let own = folded(Reason::DeviceFault, &|device| fault(device).filter(|_| pods(device).contains(pod)));
        troubles.extend(own.into_iter().map(|trouble| Trouble { pod: Some(pod.clone()), ..trouble }));
    }
    let unmet = inventory.node.unmet.iter().filter(|unmet| !unmet.is_due_to_cordons);
    for unmet in unmet {
        let trouble = Trouble::new(Reason::ExpectationUnmet, &unmet.message);
        let short =
            inventory.devices.iter().filter(|device| unmet.devices.contains(&device.id)).flat_map(pods).unique();
        troubles.extend(short.map(|pod| Trouble { pod: Some(pod.clone()), ..trouble.clone() }));
        troubles.push(trouble);
    }
    troubles.extend(folded(Reason::ResourceWithheld, &|device| {
        device.occupancy.withheld.as_ref().map(|why| format!("cannot be offered: {why}"))
    }));
    troubles.extend(folded(Reason::DeviceCordoned, &|device| {
        (device.health().state == HealthState::Cordoned).then(|| state_of(device))
    }));
    let idle = cordons.iter().filter_map(|term| match Selector::parse(term, inventory) {
        Ok(selector) if inventory.devices.iter().any(|device| selector.matches(device)) => None,
        other => Some(format!(
            "{term:?} in {CORDON_ANNOTATION} matches no device{}",
            other.err().map(|why| format!(": {why}")).unwrap_or_default()
        )),
    });
    troubles.extend(idle.map(|message| Trouble::new(Reason::CordonMatchesNothing, &message)));
    troubles
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Health, Holder};

    use super::*;
    use crate::testing::inventory_of;

    #[test]
    fn a_fault_trips_the_condition_and_a_cordon_or_an_unused_port_does_not() {
        let mut inventory = inventory_of("h100");
        inventory.devices.iter_mut().for_each(|device| device.policy.owner = Owner::Kubernetes);
        inventory.devices[0].set_health(Health::new(HealthState::Cordoned, "fan", ""));
        [1, 8, 9].into_iter().for_each(|at| inventory.devices[at].set_health(Health::unhealthy("dead", "")));
        inventory.devices[1].occupancy.holders.push(Holder::new(HolderKind::Pod, "a/b".to_owned()));
        let troubles =
            all(&inventory, &[inventory.devices[9].id.clone()].into(), &["gpu0".to_owned(), "neuron".to_owned()]);
        assert_eq!(
            troubles.iter().map(|trouble| (trouble.trips_condition(), trouble.message.as_str())).collect_vec(),
            [
                (true, "gpu1, mlx5_1 is unhealthy: dead"),
                (false, "gpu1 is unhealthy: dead"),
                (false, "gpu0 is cordoned: fan"),
                (false, "\"neuron\" in devagent.io/cordon matches no device"),
            ]
        );
    }
}
