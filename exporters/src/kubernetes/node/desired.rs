//! The desired state of the agent's Node, and the patches that lead to it.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::fleet::Report;
use devagent_catalog::{Inventory, Owner};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Node, NodeCondition, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::kubernetes::node::problems::{NodeProblem, Reason};
use crate::kubernetes::node::repair::{self, Hardware, Repair};
use crate::kubernetes::node::{conditions, reboot};
use crate::quote;
use crate::settings::kubernetes::KubernetesSettings;
use crate::shared::domain::{
    DOMAIN, LABELS_ANNOTATION, OFFERS_ANNOTATION, REBOOT_ANNOTATION, REPAIR_TAINT,
    SUMMARY_ANNOTATION,
};
use crate::shared::labels::{self, INSTANCE_TYPE};
use crate::shared::summary;

/// A taint with this value is ours, whatever its key.
pub(crate) const TAINT_VALUE: &str = "devagent";

/// Labels or annotations in a merge patch, where `None` removes a key.
type Changes = BTreeMap<String, Option<String>>;

/// The default removes everything of devagent's except its labels.
#[derive(Clone, Default, PartialEq)]
pub(super) struct DesiredState {
    /// `None` leaves the Node's labels alone.
    labels: Option<BTreeMap<String, String>>,
    instance_type: Option<String>,
    summary: Option<String>,
    offers: Option<String>,
    taint: Option<Taint>,
    /// A repair sets and lifts its own taint. That too must give way to a driver's installer.
    keeps_repair_taint: bool,
    /// The conditions' times are filled in when they are written.
    accelerator_condition: Option<NodeCondition>,
    nic_condition: Option<NodeCondition>,
    reboot_condition: Option<NodeCondition>,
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
            desired.offers = offers(inventory, settings);
        }

        let needs_repair = problems.iter().any(|problem| {
            problem.hardware == Some(Hardware::Accelerators) && problem.repair.is_some()
        });
        let needs_installer = repair::needs_installer(inventory);
        desired.keeps_repair_taint = !needs_installer;
        if let Some(rule) = &settings.taint
            && needs_repair
            && !needs_installer
        {
            desired.taint = Some(Taint {
                key: rule.key.clone(),
                effect: rule.effect.clone(),
                value: Some(TAINT_VALUE.to_owned()),
                time_added: None,
            });
        }
        desired.accelerator_condition =
            conditions::desired(Hardware::Accelerators, problems, settings);
        desired.nic_condition = conditions::desired(Hardware::Nics, problems, settings);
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

    /// Has the conditions ask for a reboot for just as long as a repair does.
    pub fn with_reboot_request(mut self, node: &Node, settings: &KubernetesSettings) -> Self {
        if !reboot::is_requested(node) {
            self.accelerator_condition
                .take_if(|it| reboot::is_request(it));
            return self;
        }

        let condition = reboot::condition();
        let message = condition.message.as_deref().unwrap_or_default();
        let request = NodeProblem {
            hardware: Some(Hardware::Accelerators),
            repair: Some(Repair::RebootRequested),
            ..NodeProblem::new(Reason::DeviceFault, message)
        };
        self.accelerator_condition =
            conditions::desired(Hardware::Accelerators, &[request], settings);
        self.reboot_condition = Some(condition);
        self
    }

    /// A Node with nothing of devagent's at all.
    pub fn cleaned() -> Self {
        Self {
            labels: Some(BTreeMap::new()),
            ..Self::default()
        }
    }

    /// The state for a node whose accelerators' driver is being worked on. What describes them
    /// stays as it is, and there is no taint to keep the driver's installer away. A fault that shows
    /// without the driver's answer is reported, since that work may now never end.
    pub fn without_driver(mut self, node: &Node, inventory: &Inventory) -> Self {
        if !repair::has_latched_fault(inventory) {
            self.accelerator_condition = self
                .accelerator_condition
                .and_then(|desired| conditions::current(&desired, node).cloned());
        }
        Self {
            labels: None,
            summary: node.annotations().get(SUMMARY_ANNOTATION).cloned(),
            taint: None,
            keeps_repair_taint: false,
            ..self
        }
    }

    /// A state that changes no condition but those that have just turned bad, if there are any.
    /// Two devices that flap in turn could otherwise clear each other's with no limit.
    pub fn first_report(&self, node: &Node) -> Option<Self> {
        let mut state = self.clone();
        let mut has_news = false;
        for slot in [&mut state.accelerator_condition, &mut state.nic_condition] {
            let Some(desired) = slot.as_ref() else {
                continue;
            };
            if conditions::is_unreported(desired, node) {
                has_news = true;
            } else {
                *slot = conditions::current(desired, node).cloned();
            }
        }
        has_news.then_some(state)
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
        let mut changes = Changes::from([
            (SUMMARY_ANNOTATION.to_owned(), self.summary.clone()),
            (OFFERS_ANNOTATION.to_owned(), self.offers.clone()),
        ]);
        if self.reboot_condition.is_none() {
            changes.insert(REBOOT_ANNOTATION.to_owned(), None);
        }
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
        let (own, mut others): (Vec<&Taint>, Vec<&Taint>) =
            taints(node).iter().partition(|taint| {
                is_own(taint) && !(self.keeps_repair_taint && is_repair_taint(taint))
            });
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
    /// ours are already right.
    pub fn status_patch(&self, node: &Node, now: &Time) -> Option<Value> {
        let desired = [
            &self.accelerator_condition,
            &self.nic_condition,
            &self.reboot_condition,
        ];
        let desired = desired.into_iter().flatten().collect_vec();

        let mut changes = Vec::new();
        for current in conditions::all(node) {
            if conditions::is_own(current) && desired.iter().all(|it| it.type_ != current.type_) {
                changes.push(json!({"type": current.type_, "$patch": "delete"}));
            }
        }
        for condition in desired {
            changes.extend(conditions::changed(condition, node, now).map(|it| json!(it)));
        }

        if changes.is_empty() {
            return None;
        }
        Some(json!({"status": {"conditions": changes}}))
    }
}

/// What the Node has for as long as this agent runs, so that others can tell when it is gone
/// without a heartbeat. `None` if the agent has nothing to offer.
fn offers(inventory: &Inventory, settings: &KubernetesSettings) -> Option<String> {
    let served = inventory
        .devices
        .iter()
        .filter(|device| device.serves(Owner::Kubernetes))
        .collect_vec();

    let mut names = BTreeSet::new();
    for device in &served {
        let is_offered = device.usable()
            && device.occupancy.withheld.is_none()
            && !device.is_passed_over(&inventory.devices);
        if !is_offered {
            continue;
        }
        names.insert(match settings.pool_of(device, inventory) {
            _ if settings.is_dra => DOMAIN.to_owned(),
            Some(pool) => pool.name.0.clone(),
            None => settings.resource(device, &served),
        });
    }
    (!names.is_empty()).then(|| names.iter().join(","))
}

fn is_own(taint: &Taint) -> bool {
    taint.value.as_deref() == Some(TAINT_VALUE)
}

pub(crate) fn is_repair_taint(taint: &Taint) -> bool {
    is_own(taint) && taint.key == REPAIR_TAINT
}

pub(crate) fn taints(node: &Node) -> &[Taint] {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn true_labels(keys: &[&str]) -> BTreeMap<String, String> {
        keys.iter()
            .map(|&key| (key.to_owned(), "true".to_owned()))
            .collect()
    }

    fn condition(name: &str, status: &str, reason: &str) -> NodeCondition {
        NodeCondition {
            type_: name.to_owned(),
            status: status.to_owned(),
            reason: Some(reason.to_owned()),
            ..NodeCondition::default()
        }
    }

    /// A node whose accelerators have recovered and whose NIC has failed, and its Node from before.
    fn after_two_changes() -> (DesiredState, Node) {
        let node = json!({"status": {"conditions": [
            condition("Gpu", "True", "DevagentRebootRequired"),
            condition("Nic", "False", "DevagentNoFault"),
        ]}});
        let desired = DesiredState {
            accelerator_condition: Some(condition("Gpu", "False", "DevagentNoFault")),
            nic_condition: Some(condition("Nic", "True", "DevagentInspectionRequired")),
            ..DesiredState::default()
        };
        (desired, serde_json::from_value(node).unwrap())
    }

    fn written_conditions(desired: &DesiredState, node: &Node) -> Vec<Value> {
        let now = Time(k8s_openapi::jiff::Timestamp::UNIX_EPOCH);
        let patch = desired.status_patch(node, &now).unwrap();
        let written = patch["status"]["conditions"].as_array().unwrap();
        written.iter().map(|it| it["type"].clone()).collect()
    }

    #[test]
    fn a_first_report_clears_no_other_condition() {
        let (desired, node) = after_two_changes();
        assert_eq!(written_conditions(&desired, &node), ["Gpu", "Nic"]);
        let first = desired.first_report(&node).unwrap();
        assert_eq!(written_conditions(&first, &node), ["Nic"]);
    }

    #[test]
    fn work_on_the_driver_lifts_the_taint_and_leaves_the_accelerators_condition() {
        let (mut desired, mut node) = after_two_changes();
        let taint = json!({"key": "a/b", "value": TAINT_VALUE, "effect": "NoSchedule"});
        node.spec = serde_json::from_value(json!({"taints": [taint]})).unwrap();
        desired.taint = serde_json::from_value(taint).unwrap();
        assert_eq!(desired.patch(&node), None);

        let desired = desired.without_driver(&node, &crate::testing::inventory_of("h100"));
        assert_eq!(desired.patch(&node).unwrap()["spec"]["taints"], json!([]));
        assert_eq!(written_conditions(&desired, &node), ["Nic"]);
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
