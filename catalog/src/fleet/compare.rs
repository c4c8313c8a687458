//! Finds where each node departs from most of its group.
//!
//! Devices are compared as sets of like ones, so neither their names nor their addresses need agree.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;

use crate::fleet::design::{Census, Design, Sort, designs, sort_of};
use crate::fleet::report::{DeviceReport, Report};
use crate::model::family::Kind;
use crate::model::problem::ProblemCode;
use crate::text;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Comparison {
    pub groups: Vec<Group>,
    pub differences: Vec<Difference>,
    pub faults: Vec<Fault>,
    pub warnings: Vec<NodeWarning>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Group {
    pub summary: String,
    pub product: Option<String>,
    pub nodes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Difference {
    pub node: String,
    /// A device's name, its kind where no one device is meant, or `node`.
    pub device: String,
    pub fact: String,
    pub value: String,
    pub usual: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fault {
    pub node: String,
    /// For an `[[expect]]` entry, its selector.
    pub device: String,
    /// A health state, or `unmet`.
    pub state: String,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NodeWarning {
    pub node: String,
    pub device: String,
    pub code: ProblemCode,
    pub message: String,
}

/// One fact of one sort of device.
type Topic<'a> = (Sort<'a>, &'a str);
/// For each topic, the devices that know it, in the order of their values.
type Values<'a> = BTreeMap<Topic<'a>, Vec<(&'a str, &'a DeviceReport)>>;

fn name(report: &Report) -> String {
    report.node.clone().unwrap_or_default()
}

pub fn compare(reports: &[Report]) -> Comparison {
    let mut comparison = Comparison::default();
    for design in designs(reports) {
        let nodes = design.nodes.iter().copied().map(name).sorted_by(|a, b| text::natural(a, b)).collect();
        comparison.groups.push(Group {
            summary: summary(&design),
            product: design.nodes[0].machine.product.clone(),
            nodes,
        });
        comparison.differences.extend(differences(&design));
    }
    comparison.differences.sort_by(|a, b| text::natural(&a.node, &b.node));
    for report in reports
        .iter()
        .sorted_by(|a, b| text::natural(a.node.as_deref().unwrap_or_default(), b.node.as_deref().unwrap_or_default()))
    {
        let fault = |device: &str, state: String, reason: Option<String>| Fault {
            node: name(report),
            device: device.to_owned(),
            state,
            reason,
        };
        for device in &report.devices {
            comparison.faults.extend(
                device.is_faulty().then(|| fault(&device.name, device.state.to_string(), device.reason.clone())),
            );
            let warnings = device.warnings.iter().map(|warning| NodeWarning {
                node: name(report),
                device: device.name.clone(),
                code: warning.code,
                message: warning.message.clone(),
            });
            comparison.warnings.extend(warnings);
        }
        comparison.faults.extend(
            report.unmet.iter().map(|unmet| fault(&unmet.selector, "unmet".to_owned(), Some(unmet.message.clone()))),
        );
    }
    comparison
}

/// What people call a sort, by the first of these nodes whose driver has named it.
fn label(nodes: &[&Report], sort: Sort<'_>) -> String {
    let mut devices = nodes.iter().take(16).flat_map(|report| &report.devices).filter(|device| sort_of(device) == sort);
    let label = devices.clone().filter(|device| !device.is_faulty()).find_map(|device| device.label.clone());
    label
        .or_else(|| devices.find_map(|device| device.label.clone()))
        .unwrap_or_else(|| format!("{} {}", sort.0, sort.1))
}

fn summary(design: &Design<'_>) -> String {
    let parts = design.census.0.iter().sorted_by_key(|((kind, _), _)| *kind == Kind::Rdma.to_string());
    let summary = parts.map(|(&sort, count)| format!("{count} {}", label(&design.nodes, sort))).join(", ");
    if summary.is_empty() { "no devices".to_owned() } else { summary }
}

/// The vote with the most weight. Of two with as much, the one with the greater merit.
fn winner<T: Eq + Hash, M: Ord, V>(
    votes: impl Iterator<Item = (T, usize, V)>,
    merit: impl Fn(&T, &V) -> M,
) -> Option<(T, V)> {
    let mut tally = HashMap::<T, (usize, V)>::new();
    for (choice, weight, voter) in votes {
        tally.entry(choice).or_insert((0, voter)).0 += weight;
    }
    tally
        .into_iter()
        .max_by_key(|(choice, (weight, voter))| (*weight, merit(choice, voter)))
        .map(|(choice, (_, voter))| (choice, voter))
}

fn values(report: &Report) -> Values<'_> {
    let mut values = Values::new();
    for device in report.devices.iter().filter(|device| device.counts()) {
        device
            .facts
            .iter()
            .for_each(|(fact, value)| values.entry((sort_of(device), fact)).or_default().push((value, device)));
    }
    values.values_mut().for_each(|list| list.sort_by_key(|(value, _)| *value));
    values
}

fn differences<'a>(design: &Design<'a>) -> Vec<Difference> {
    // A reader gives equal devices one allocation, so the nodes that are alike are worked out once.
    let alike =
        design.nodes.iter().copied().into_group_map_by(|report| report.devices.iter().map(Arc::as_ptr).collect_vec());
    let alike = alike.into_values().sorted_by(|a, b| a[0].node.cmp(&b[0].node)).collect_vec();
    let mut votes = HashMap::<Topic<'_>, HashMap<Vec<&str>, (usize, &Report)>>::new();
    for nodes in &alike {
        for (topic, list) in values(nodes[0]) {
            votes
                .entry(topic)
                .or_default()
                .entry(list.iter().map(|(value, _)| *value).collect())
                .or_insert((0, nodes[0]))
                .0 += nodes.len();
        }
    }
    // Between two that are as common, the one with no warning, and else the higher, is likelier to be right.
    let merit = |list: &Vec<&str>, report: &&Report| {
        let sizes = list.iter().map(|value| (value.len(), (*value).to_owned())).sorted().collect_vec();
        (report.devices.iter().all(|device| device.warnings.is_empty()), list.len(), sizes)
    };
    let usual_of = |(topic, tally): (Topic<'a>, HashMap<Vec<&'a str>, (usize, &'a Report)>)| {
        let (_, report) = winner(tally.into_iter().map(|(list, (weight, report))| (list, weight, report)), merit)?;
        values(report).remove_entry(&topic)
    };
    let usual: Values<'_> = votes.into_iter().filter_map(usual_of).collect();
    let mut all = machine_differences(&design.nodes);
    for nodes in &alike {
        let own = values(nodes[0]);
        let of_facts =
            own.iter().filter_map(|(topic, list)| Some(fact_differences(topic.1, list, usual.get(topic)?))).flatten();
        let found = count_differences(design, nodes[0]).into_iter().chain(of_facts).unique().collect_vec();
        all.extend(
            nodes.iter().flat_map(|report| {
                found.iter().map(|difference| Difference { node: name(report), ..difference.clone() })
            }),
        );
    }
    all
}

fn difference(device: &str, fact: &str, value: impl ToString, usual: impl ToString) -> Difference {
    Difference {
        node: String::new(),
        device: device.to_owned(),
        fact: fact.to_owned(),
        value: value.to_string(),
        usual: usual.to_string(),
        detail: None,
    }
}

fn machine_differences(nodes: &[&Report]) -> Vec<Difference> {
    type Amount = fn(&Report) -> Option<u64>;
    let facts: [(&str, &str, Amount); 2] = [
        ("cpus", "", |report| report.machine.cpus.map(u64::from)),
        ("memory", " GiB", |report| report.machine.memory_gib),
    ];
    let mut differences = Vec::new();
    for (fact, unit, amount) in facts {
        let Some((usual, ())) =
            winner(nodes.iter().filter_map(|report| Some((amount(report)?, 1, ()))), |amount, ()| *amount)
        else {
            continue;
        };
        // Kernels and firmware keep a little more or less memory for themselves.
        let slack = if unit.is_empty() { 0 } else { 1 + usual / 100 };
        let odd =
            nodes.iter().filter_map(|report| Some((report, amount(report).filter(|own| own.abs_diff(usual) > slack)?)));
        differences.extend(odd.map(|(report, own)| Difference {
            node: name(report),
            ..difference("node", fact, format!("{own}{unit}"), format!("{usual}{unit}"))
        }));
    }
    differences
}

fn count_differences(design: &Design<'_>, report: &Report) -> Vec<Difference> {
    let own = Census::of(report, DeviceReport::counts);
    let of_sort = |sort: &Sort<'_>| {
        let [count, usual] = [&own, &design.census].map(|census| census.0.get(sort).copied().unwrap_or(0));
        if count == usual {
            return None;
        }
        let cards = |report: &Report| {
            report.devices.iter().filter(|device| device.counts() && sort_of(device) == *sort).cloned().collect_vec()
        };
        let (more, fewer, word) =
            if count < usual { (design.nodes[0], report, "none") } else { (report, design.nodes[0], "one more") };
        let fewer = cards(fewer);
        let odd = cards(more)
            .into_iter()
            .filter(|card| card.slot.is_some() && fewer.iter().all(|other| other.slot != card.slot))
            .collect_vec();
        // The addresses tell which cards those are, unless they differ anyway.
        let odd = if odd.len() == count.abs_diff(usual) { &odd[..] } else { &[] };
        let places = (!odd.is_empty())
            .then(|| format!("{word} at {}", odd.iter().filter_map(|card| card.slot.as_ref()).join(", ")));
        let detail = [label(&[more], *sort)].into_iter().chain(places).join("; ");
        Some(Difference {
            detail: Some(detail),
            ..difference(if let [card] = odd { &card.name } else { sort.0 }, "count", count, usual)
        })
    };
    own.0.keys().merge(design.census.0.keys()).dedup().filter_map(of_sort).collect()
}

/// Takes from both lists the values that they share, first of the devices at the same address. What is left differs.
fn fact_differences(fact: &str, own: &[(&str, &DeviceReport)], usual: &[(&str, &DeviceReport)]) -> Vec<Difference> {
    if own.iter().map(|(value, _)| value).eq(usual.iter().map(|(value, _)| value)) {
        return Vec::new();
    }
    let at_slot: HashMap<_, _> = usual.iter().map(|(value, device)| (&device.slot, *value)).collect();
    let mut unmatched = usual.iter().map(|(value, _)| *value).counts();
    let mut odd = Vec::new();
    for &(value, device) in own
        .iter()
        .sorted_by_key(|(value, device)| (at_slot.get(&device.slot) != Some(value), !device.warnings.is_empty()))
    {
        match unmatched.get_mut(value) {
            Some(count @ 1..) => *count -= 1,
            _ => odd.push((value, device)),
        }
    }
    odd.sort_by(|a, b| text::natural(&a.1.name, &b.1.name));
    let mut lacking = unmatched.iter().sorted().flat_map(|(value, count)| std::iter::repeat_n(*value, *count));
    let describe = |(value, device): (&str, &DeviceReport)| {
        // A further card with a usual value is only a difference of the count.
        let usual = lacking
            .next()
            .or_else(|| usual.first().map(|(value, _)| *value).filter(|_| !unmatched.contains_key(value)))?;
        Some(difference(&device.name, fact, value, usual))
    };
    odd.into_iter().filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::inventory::Inventory;
    use crate::tests::inventory_of;

    /// Compares `count` H100 nodes, each after a change that is given its number.
    fn compared(count: usize, change: impl Fn(usize, &mut Inventory)) -> (Vec<usize>, Vec<String>) {
        let usual = inventory_of("h100");
        let report = |number: usize| {
            let mut inventory = usual.clone();
            change(number, &mut inventory);
            inventory.node.hostname = Some(format!("n{number}"));
            Report::of(&inventory)
        };
        let comparison = compare(&(0..count).map(report).collect_vec());
        let differences = comparison
            .differences
            .iter()
            .map(|one| [&one.node, &one.device, &one.fact, &one.value, &one.usual].into_iter().join(" "));
        (comparison.groups.iter().map(|group| group.nodes.len()).collect(), differences.collect())
    }

    #[test]
    fn a_node_that_has_lost_devices_stays_in_its_group() {
        for count in [2, 3, 30] {
            let (groups, differences) =
                compared(count, |number, node| node.devices.retain(|device| number != 1 || device.name != "gpu3"));
            assert_eq!((groups, differences), (vec![count], vec!["n1 gpu3 count 7 8".to_owned()]));
        }
        assert_eq!(
            compared(30, |number, node| node.devices.retain(|device| number != 1 || device.is_nic())).1,
            ["n1 gpu count 0 8"]
        );
        assert_eq!(compared(4, |number, node| node.devices.retain(|device| number != 1 || device.is_nic())).0, [4]);
        assert_eq!(compared(20, |number, node| node.devices.retain(|device| number > 1 || device.is_nic())).0, [20]);
        let nameless = |number: usize, node: &mut Inventory| {
            node.node.product.take_if(|_| number == 1);
        };
        assert_eq!(compared(3, nameless), (vec![3], Vec::new()));
    }

    #[test]
    fn another_design_is_another_group() {
        let (groups, differences) =
            compared(5, |number, node| drop(node.devices.drain(..if number < 2 { 4 } else { 0 })));
        assert_eq!((groups, differences.len()), (vec![3, 2], 0));
        assert_eq!(
            compared(20, |number, node| node.devices =
                if number == 1 { inventory_of("mi300x").devices } else { node.devices.clone() })
            .0,
            [19, 1]
        );
    }

    #[test]
    fn names_addresses_and_unknown_facts_are_no_difference() {
        let shuffle = |number: usize, node: &mut Inventory| {
            node.devices[8].nic.as_mut().unwrap().ports[0].rate_gbps = Some(200.0);
            node.devices[8..].rotate_left(number);
            node.devices[number].memory_bytes = None;
            node.node.memory_bytes = node.node.memory_bytes.map(|bytes| bytes - number as u64 * (700 << 20));
            for (at, device) in node.devices.iter_mut().enumerate() {
                device.name = format!("d{at}");
                device.pci = format!("{number:04x}:{at:02x}:00.0").parse().ok();
            }
        };
        assert_eq!(compared(4, shuffle), (vec![4], Vec::new()));
    }

    #[test]
    fn the_odd_device_is_named_among_those_that_differ_by_design() {
        let change = |number: usize, node: &mut Inventory| {
            for at in if number == 2 { vec![9, 12] } else { vec![12] } {
                node.devices[at].nic.as_mut().unwrap().ports[0].rate_gbps = Some(200.0);
            }
            node.devices[3].vitals.pcie[1].width = if number == 0 { 4 } else { 16 };
        };
        assert_eq!(compared(3, change).1, ["n0 gpu3 pcie_link x4 x16", "n2 mlx5_1 link_rate 200 Gb/s 400 Gb/s"]);
        assert_eq!(compared(2, change).1, ["n0 gpu3 pcie_link x4 x16"]);
    }
}
