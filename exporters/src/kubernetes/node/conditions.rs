//! The Node's two conditions, one for its accelerators and one for its NICs.

use std::cmp::Reverse;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::kubernetes::node::problems::NodeProblem;
use crate::kubernetes::node::repair::Hardware;
use crate::settings::kubernetes::{KubernetesSettings, Polarity};

const NIC_CONDITION: &str = "NetworkAdapterProblem";
/// A condition whose reason starts with this is ours, whatever its type.
const REASON_PREFIX: &str = "Devagent";
const NO_FAULT_REASON: &str = "DevagentNoFault";
const TOLERATED_REASON: &str = "DevagentFaultTolerated";
const MAX_MESSAGE_LENGTH: usize = 1024;

/// The condition for this hardware, without its times. `None` if the config asks for none. Where
/// the config gives both the same name, that is the accelerators' and tells of the NICs too.
pub(super) fn desired(
    hardware: Hardware,
    problems: &[NodeProblem],
    settings: &KubernetesSettings,
) -> Option<NodeCondition> {
    let name = name_for(hardware, settings);
    let is_shared = name_for(Hardware::Nics, settings) == settings.condition.0;
    if name.is_empty() || (is_shared && hardware == Hardware::Nics) {
        return None;
    }

    let concerned = problems
        .iter()
        .filter(|problem| {
            problem
                .hardware
                .is_some_and(|its| is_shared || its == hardware)
        })
        .sorted_by_key(|problem| Reverse(problem.repair))
        .collect_vec();
    let mut message = concerned.iter().map(|problem| &problem.message).join("; ");
    let (state, reason) = match concerned.first().map(|worst| worst.repair) {
        Some(Some(repair)) => (Polarity::Bad, format!("{REASON_PREFIX}{repair}")),
        Some(None) => (Polarity::Good, TOLERATED_REASON.to_owned()),
        None => {
            message.push_str("no device in service has a fault");
            (Polarity::Good, NO_FAULT_REASON.to_owned())
        }
    };
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_LENGTH));

    let is_true = state == true_when(hardware, settings);
    Some(NodeCondition {
        type_: name.to_owned(),
        status: if is_true { "True" } else { "False" }.to_owned(),
        reason: Some(reason),
        message: Some(message),
        ..NodeCondition::default()
    })
}

fn name_for(hardware: Hardware, settings: &KubernetesSettings) -> &str {
    match (hardware, &settings.nic_condition) {
        (Hardware::Accelerators, _) => &settings.condition.0,
        (Hardware::Nics, Some(name)) => &name.0,
        (Hardware::Nics, None) if settings.condition.0.is_empty() => "",
        (Hardware::Nics, None) => NIC_CONDITION,
    }
}

/// The state in which a condition is `True`. Unless the config says, its name decides.
fn true_when(hardware: Hardware, settings: &KubernetesSettings) -> Polarity {
    if hardware == Hardware::Accelerators
        && let Some(polarity) = settings.condition_true_when
    {
        return polarity;
    }

    let name = name_for(hardware, settings);
    if name.ends_with("Ready") || name.ends_with("Healthy") {
        Polarity::Good
    } else {
        Polarity::Bad
    }
}

pub(super) fn all(node: &Node) -> &[NodeCondition] {
    match &node.status {
        Some(status) => status.conditions.as_deref().unwrap_or_default(),
        None => &[],
    }
}

/// The Node's condition of the same type.
pub(super) fn current<'a>(desired: &NodeCondition, node: &'a Node) -> Option<&'a NodeCondition> {
    all(node).iter().find(|it| it.type_ == desired.type_)
}

/// The condition to write, with its times. `None` if the Node has it.
pub(super) fn changed(desired: &NodeCondition, node: &Node, now: &Time) -> Option<NodeCondition> {
    let mut transition_time = now;
    if let Some(current) = current(desired, node)
        && current.status == desired.status
    {
        if current.reason == desired.reason && current.message == desired.message {
            return None;
        }
        transition_time = current.last_transition_time.as_ref().unwrap_or(now);
    }

    Some(NodeCondition {
        last_heartbeat_time: Some(now.clone()),
        last_transition_time: Some(transition_time.clone()),
        ..desired.clone()
    })
}

pub(super) fn is_own(condition: &NodeCondition) -> bool {
    let reason = condition.reason.as_deref().unwrap_or_default();
    reason.starts_with(REASON_PREFIX)
}

/// Whether this condition is bad, and the Node does not yet say so.
pub(super) fn is_unreported(desired: &NodeCondition, node: &Node) -> bool {
    is_bad(desired) && !current(desired, node).is_some_and(is_bad)
}

fn is_bad(condition: &NodeCondition) -> bool {
    let reason = condition.reason.as_deref().unwrap_or_default();
    is_own(condition) && ![NO_FAULT_REASON, TOLERATED_REASON].contains(&reason)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::node::problems::Reason;
    use crate::kubernetes::node::repair::Repair;
    use crate::settings::kubernetes::ConditionName;

    fn problem(message: &str, hardware: Hardware, repair: Option<Repair>) -> NodeProblem {
        NodeProblem {
            hardware: Some(hardware),
            repair,
            ..NodeProblem::new(Reason::DeviceFault, message)
        }
    }

    fn both(condition: &str, nic_condition: Option<&str>) -> Vec<String> {
        let settings = KubernetesSettings {
            condition: ConditionName(condition.to_owned()),
            nic_condition: nic_condition.map(|name| ConditionName(name.to_owned())),
            ..KubernetesSettings::default()
        };
        let problems = [
            problem("a", Hardware::Accelerators, None),
            problem("b", Hardware::Nics, Some(Repair::Reset)),
            problem("c", Hardware::Nics, Some(Repair::Replace)),
        ];
        [Hardware::Accelerators, Hardware::Nics]
            .into_iter()
            .filter_map(|hardware| desired(hardware, &problems, &settings))
            .map(|it| [it.type_, it.status, it.reason.unwrap(), it.message.unwrap()].join(" "))
            .collect()
    }

    #[test]
    fn the_greatest_repair_is_the_reason_of_its_own_condition() {
        assert_eq!(
            both("GpuReady", None),
            [
                "GpuReady True DevagentFaultTolerated a",
                "NetworkAdapterProblem True DevagentReplacementRequired c; b"
            ]
        );
        assert_eq!(
            both("Both", Some("Both")),
            ["Both True DevagentReplacementRequired c; b; a"]
        );
        assert_eq!(
            both("Gpu", Some("")),
            ["Gpu False DevagentFaultTolerated a"]
        );
        assert!(both("", None).is_empty());
    }
}
