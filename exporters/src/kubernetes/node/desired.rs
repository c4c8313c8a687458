//! The desired state of the agent's Node, and the patches that lead to it.

use std::collections::BTreeMap;

use devagent_catalog::Inventory;
use devagent_catalog::fleet::Report;
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Node, NodeCondition, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::kubernetes::node::problems::NodeProblem;
use crate::quote;
use crate::settings::kubernetes::{KubernetesSettings, Polarity};
use crate::shared::domain::{LABELS_ANNOTATION, SUMMARY_ANNOTATION};
use crate::shared::labels::{self, INSTANCE_TYPE};
use crate::shared::summary;

/// A taint with this value is ours, whatever its key.
const TAINT_VALUE: &str = "devagent";
/// A condition whose reason starts with this is ours, whatever its type.
const REASON_PREFIX: &str = "Devagent";
const NO_FAULT_REASON: &str = "DevagentNoFault";
const MAX_MESSAGE_LENGTH: usize = 1024;

/// Labels or annotations in a merge patch, where `None` removes a key.
type Changes = BTreeMap<String, Option<String>>;

/// The default removes everything of devagent's except its labels.
#[derive(Clone, Default, PartialEq)]
pub(super) struct DesiredState {
    /// `None` leaves the Node's labels alone.
    labels: Option<BTreeMap<String, String>>,
    instance_type: Option<String>,
    summary: Option<String>,
    taint: Option<Taint>,
    /// The condition's times are filled in when it is written.
    condition: Option<NodeCondition>,
}

impl DesiredState {
    pub fn new(
        inventory: &Inventory,
        settings: &KubernetesSettings,
        problems: &[NodeProblem],
    ) -> Self {
        let mut desired = Self::default();
        if settings.labels {
            let devices = inventory.devices.iter().collect_vec();
            desired.labels = Some(labels::all(inventory, &devices, settings));
            desired.instance_type = inventory.node.instance_type.as_deref().map(quote::label);
        }
        if settings.summary {
            desired.summary = Some(summary::encode(&Report::of(inventory)));
        }

        let faults = problems
            .iter()
            .filter(|problem| problem.sets_condition())
            .collect_vec();
        if let Some(rule) = &settings.taint
            && !faults.is_empty()
        {
            desired.taint = Some(Taint {
                key: rule.key.clone(),
                effect: rule.effect.clone(),
                value: Some(TAINT_VALUE.to_owned()),
                time_added: None,
            });
        }
        if !settings.condition.0.is_empty() {
            desired.condition = Some(condition_for(&faults, settings));
        }
        desired
    }

    /// Leaves as they are the Node's labels that its pods may require.
    pub fn keeping_stable_labels(mut self, node: &Node, inventory: &Inventory) -> Self {
        if let Some(desired) = &mut self.labels {
            let managed = managed_vendor_labels(node);
            labels::keep_stable(desired, node.labels(), &managed, inventory);
        }
        self
    }

    /// A Node with nothing of devagent's at all.
    pub fn cleaned() -> Self {
        Self {
            labels: Some(BTreeMap::new()),
            ..Self::default()
        }
    }

    /// Whether there is a fault, and the Node does not yet show any.
    pub fn has_unreported_fault(&self, node: &Node) -> bool {
        self.condition.as_ref().is_some_and(reports_fault)
            && !conditions(node).iter().any(reports_fault)
    }

    /// A merge patch of the labels, the annotations and the taints, or `None` if they are right.
    /// The API server refuses it if the Node has changed meanwhile. It is plain JSON, because the
    /// types of `k8s-openapi` cannot hold the null that removes a key.
    pub fn patch(&self, node: &Node) -> Option<Value> {
        let labels = self.label_changes(node);
        let annotations = self.annotation_changes(node);
        let taints = self.changed_taints(node);
        if labels.is_empty() && annotations.is_empty() && taints.is_none() {
            return None;
        }

        let metadata = json!({
            "resourceVersion": node.resource_version(),
            "labels": labels,
            "annotations": annotations,
        });
        let spec = match taints {
            Some(taints) => json!({"taints": taints}),
            None => json!({}),
        };
        Some(json!({"metadata": metadata, "spec": spec}))
    }

    fn label_changes(&self, node: &Node) -> Changes {
        let mut changes = Changes::new();
        if let Some(desired) = &self.labels {
            let managed = managed_vendor_labels(node);
            for key in node.labels().keys() {
                if labels::is_own(key) || managed.contains(&key.as_str()) {
                    changes.insert(key.clone(), None);
                }
            }
            for (key, value) in desired {
                changes.insert(key.clone(), Some(value.clone()));
            }
        }
        if self.instance_type.is_some() && !node.labels().contains_key(INSTANCE_TYPE) {
            changes.insert(INSTANCE_TYPE.to_owned(), self.instance_type.clone());
        }

        changes.retain(|key, value| node.labels().get(key) != value.as_ref());
        changes
    }

    fn annotation_changes(&self, node: &Node) -> Changes {
        let mut changes = Changes::from([(SUMMARY_ANNOTATION.to_owned(), self.summary.clone())]);
        if let Some(desired) = &self.labels {
            changes.insert(
                LABELS_ANNOTATION.to_owned(),
                labels_annotation(desired, node),
            );
        }

        changes.retain(|key, value| node.annotations().get(key) != value.as_ref());
        changes
    }

    /// The Node's whole new list of taints, or `None` if ours is already right.
    fn changed_taints<'a>(&'a self, node: &'a Node) -> Option<Vec<&'a Taint>> {
        let (own, mut others): (Vec<&Taint>, Vec<&Taint>) = taints(node)
            .iter()
            .partition(|taint| taint.value.as_deref() == Some(TAINT_VALUE));
        let is_right = match (own.as_slice(), &self.taint) {
            ([], None) => true,
            ([current], Some(desired)) => {
                current.key == desired.key && current.effect == desired.effect
            }
            _ => false,
        };
        if is_right {
            return None;
        }

        if let Some(desired) = &self.taint {
            others.push(desired);
        }
        Some(others)
    }

    /// A strategic merge patch of the status, which leaves the other conditions alone. `None` if
    /// our condition is already right.
    pub fn status_patch(&self, node: &Node, now: &Time) -> Option<Value> {
        let desired_type = self.condition.as_ref().map(|desired| &desired.type_);
        let mut changes = Vec::new();
        for current in conditions(node) {
            if is_own(current) && Some(&current.type_) != desired_type {
                changes.push(json!({"type": current.type_, "$patch": "delete"}));
            }
        }
        if let Some(condition) = self.changed_condition(node, now) {
            changes.push(json!(condition));
        }

        if changes.is_empty() {
            return None;
        }
        Some(json!({"status": {"conditions": changes}}))
    }

    /// The condition to write, with its times. `None` if none is desired, or the Node has it.
    fn changed_condition(&self, node: &Node, now: &Time) -> Option<NodeCondition> {
        let desired = self.condition.as_ref()?;
        let current = conditions(node)
            .iter()
            .find(|current| current.type_ == desired.type_);

        let mut transition_time = now;
        if let Some(current) = current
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
}

pub(super) fn conditions(node: &Node) -> &[NodeCondition] {
    match &node.status {
        Some(status) => status.conditions.as_deref().unwrap_or_default(),
        None => &[],
    }
}

fn taints(node: &Node) -> &[Taint] {
    match &node.spec {
        Some(spec) => spec.taints.as_deref().unwrap_or_default(),
        None => &[],
    }
}

/// The keys of the vendors' labels that an agent has written, which an annotation lists.
fn managed_vendor_labels(node: &Node) -> Vec<&str> {
    match node.annotations().get(LABELS_ANNOTATION) {
        Some(keys) => keys.split(',').collect(),
        None => Vec::new(),
    }
}

/// The new value of the annotation that [`managed_vendor_labels`] reads. A label that another
/// program has already set to the desired value stays that program's.
fn labels_annotation(desired: &BTreeMap<String, String>, node: &Node) -> Option<String> {
    let managed = managed_vendor_labels(node);
    let mut keys = Vec::new();
    for (key, value) in desired {
        let is_ours = managed.contains(&key.as_str()) || node.labels().get(key) != Some(value);
        if is_ours && !labels::is_own(key) {
            keys.push(key.as_str());
        }
    }

    if keys.is_empty() {
        return None;
    }
    Some(keys.join(","))
}

fn is_own(condition: &NodeCondition) -> bool {
    condition
        .reason
        .as_ref()
        .is_some_and(|reason| reason.starts_with(REASON_PREFIX))
}

fn reports_fault(condition: &NodeCondition) -> bool {
    is_own(condition) && condition.reason.as_deref() != Some(NO_FAULT_REASON)
}

fn condition_for(faults: &[&NodeProblem], settings: &KubernetesSettings) -> NodeCondition {
    let (state, reason, mut message) = match faults.first() {
        Some(first) => (
            Polarity::Bad,
            format!("{REASON_PREFIX}{}", first.reason),
            faults.iter().map(|fault| &fault.message).join("; "),
        ),
        None => (
            Polarity::Good,
            NO_FAULT_REASON.to_owned(),
            "no device in service has a fault".to_owned(),
        ),
    };
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_LENGTH));

    let status = if state == true_when(settings) {
        "True"
    } else {
        "False"
    };
    NodeCondition {
        type_: settings.condition.0.clone(),
        status: status.to_owned(),
        reason: Some(reason),
        message: Some(message),
        ..NodeCondition::default()
    }
}

/// The state in which the condition is `True`. Unless the config says, its name decides.
fn true_when(settings: &KubernetesSettings) -> Polarity {
    if let Some(polarity) = settings.condition_true_when {
        return polarity;
    }

    let name = &settings.condition.0;
    if name.ends_with("Ready") || name.ends_with("Healthy") {
        Polarity::Good
    } else {
        Polarity::Bad
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn true_labels(keys: &[&str]) -> BTreeMap<String, String> {
        keys.iter()
            .map(|&key| (key.to_owned(), "true".to_owned()))
            .collect()
    }

    #[test]
    fn a_vendors_label_that_was_already_there_is_not_claimed() {
        let mut node = Node::default();
        node.metadata.labels = Some(true_labels(&["nvidia.com/gpu.present"]));
        let desired = DesiredState {
            labels: Some(true_labels(&[
                "nvidia.com/gpu.present",
                "nvidia.com/mig.capable",
            ])),
            ..DesiredState::default()
        };

        let annotations = desired.annotation_changes(&node);
        assert_eq!(
            annotations[LABELS_ANNOTATION].as_deref(),
            Some("nvidia.com/mig.capable")
        );
    }
}
