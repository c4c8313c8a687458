//! Puts into words what is wrong with each node.

use std::collections::{BTreeMap, HashSet};

use devagent_catalog::fleet::{Comparison, Difference, Fact, Fault, FaultState, NodeWarning};
use devagent_catalog::{HealthState, text};
use itertools::Itertools;
use serde::{Serialize, Serializer};

use crate::cli::commands::fleet::overview::Overview;
use crate::cli::commands::fleet::stragglers;
use crate::cli::words;

/// The ways in which a node can need a look, starting with the most serious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(super) enum Trouble {
    Faulty,
    Down,
    Unreadable,
    Silent,
    Straggling,
    Odd,
    Degraded,
    Cordoned,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Remark {
    pub trouble: Trouble,
    pub text: String,
}

/// For each node that needs a look, its remarks, starting with the most serious.
pub(super) type Remarks<'a> = BTreeMap<&'a str, Vec<Remark>>;

/// A remark about one device, whose text does not name the device yet.
struct DeviceRemark<'a> {
    node: &'a str,
    device: &'a str,
    trouble: Trouble,
    text: String,
}

/// The page's script expects a pair.
impl Serialize for Remark {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.trouble, &self.text).serialize(serializer)
    }
}

pub(super) fn by_node(overview: &Overview) -> Remarks<'_> {
    let mut remarks = fold_devices(device_remarks(&overview.comparison));

    for node in &overview.down {
        add(
            &mut remarks,
            node,
            Trouble::Down,
            "its scheduler cannot reach it",
        );
    }

    let mut unreadable = HashSet::new();
    for entry in &overview.unreadable {
        add(
            &mut remarks,
            &entry.node,
            Trouble::Unreadable,
            &entry.reason,
        );
        unreadable.insert(&entry.node);
    }
    for node in &overview.silent {
        if !unreadable.contains(node) {
            add(&mut remarks, node, Trouble::Silent, "it gave no report");
        }
    }

    for of_node in remarks.values_mut() {
        of_node.sort_by_key(|remark| remark.trouble);
    }
    remarks
}

/// `203 nodes in 1 group: 1 faulty, 3 odd`
pub(super) fn headline(overview: &Overview, remarks: &Remarks<'_>) -> String {
    let mut node_counts = BTreeMap::<Trouble, usize>::new();
    for of_node in remarks.values() {
        for trouble in of_node.iter().map(|remark| remark.trouble).dedup() {
            *node_counts.entry(trouble).or_default() += 1;
        }
    }
    let verdict = if node_counts.is_empty() {
        "no differences and no faults".to_owned()
    } else {
        node_counts
            .iter()
            .map(|(trouble, count)| format!("{count} {trouble}"))
            .join(", ")
    };

    let groups = &overview.comparison.groups;
    let nodes = groups.iter().map(|group| group.nodes.len()).sum();
    format!(
        "{} in {}: {verdict}",
        text::counted(nodes, "node"),
        text::counted(groups.len(), "group")
    )
}

fn add<'a>(remarks: &mut Remarks<'a>, node: &'a str, trouble: Trouble, text: impl Into<String>) {
    let text = text.into();
    remarks
        .entry(node)
        .or_default()
        .push(Remark { trouble, text });
}

/// Makes one remark for all devices of a node that have the same trouble and the same text.
fn fold_devices(device_remarks: Vec<DeviceRemark<'_>>) -> Remarks<'_> {
    let groups = device_remarks
        .into_iter()
        .into_group_map_by(|remark| (remark.node, remark.trouble));

    let mut remarks = Remarks::new();
    for ((node, trouble), group) in groups {
        let pairs = group.into_iter().map(|remark| (remark.text, remark.device));
        for (devices, text) in text::by_remark(pairs) {
            add(&mut remarks, node, trouble, format!("{devices} {text}"));
        }
    }
    remarks
}

fn device_remarks(comparison: &Comparison) -> Vec<DeviceRemark<'_>> {
    let mut remarks = Vec::new();
    let mut differing_facts = HashSet::new();
    for difference in &comparison.differences {
        remarks.push(DeviceRemark::of_difference(difference));
        differing_facts.insert((
            &difference.node,
            &difference.device,
            difference.fact.as_str(),
        ));
    }

    for fault in &comparison.faults {
        remarks.push(DeviceRemark::of_fault(fault));
    }

    for straggler in &comparison.stragglers {
        remarks.push(DeviceRemark {
            node: &straggler.node,
            device: &straggler.device,
            trouble: Trouble::Straggling,
            text: stragglers::describe(straggler),
        });
    }

    for warning in &comparison.warnings {
        // A warning that only repeats a difference is left out.
        if let Some(fact) = Fact::of_warning(warning.code)
            && differing_facts.contains(&(&warning.node, &warning.device, fact.name()))
        {
            continue;
        }
        remarks.push(DeviceRemark::of_warning(warning));
    }
    remarks
}

impl<'a> DeviceRemark<'a> {
    fn of_difference(difference: &'a Difference) -> Self {
        let Difference {
            node,
            device,
            fact,
            value,
            usual,
            detail,
        } = difference;
        let mut text = format!("{fact} {value}, usually {usual}");
        if let Some(detail) = detail {
            text += &format!(" ({detail})");
        }

        Self {
            node,
            device,
            trouble: Trouble::Odd,
            text,
        }
    }

    fn of_fault(fault: &'a Fault) -> Self {
        let trouble = match fault.state {
            FaultState::Health(HealthState::Cordoned) => Trouble::Cordoned,
            FaultState::Health(_) | FaultState::Unmet => Trouble::Faulty,
        };
        let mut text = match &fault.reason {
            Some(reason) => format!("{}: {reason}", fault.state),
            None => fault.state.to_string(),
        };
        if let (Some(code), Some(remedy)) = (&fault.code, fault.remedy) {
            text += &format!(" {}", words::code_and_remedy(code, remedy));
        }

        Self {
            node: &fault.node,
            device: &fault.device,
            trouble,
            text,
        }
    }

    fn of_warning(warning: &'a NodeWarning) -> Self {
        Self {
            node: &warning.node,
            device: &warning.device,
            trouble: Trouble::Degraded,
            text: warning.message.clone(),
        }
    }
}
