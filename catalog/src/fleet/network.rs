//! Which nodes share leaves or an NVLink domain, and which cables are not where their fellows are.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use serde::Serialize;

use crate::fleet::cabling::{Cable, leaf_group_name};
use crate::fleet::comparison::Difference;
use crate::fleet::leaves::{Leaves, by_leaves};
use crate::fleet::report::Report;
use crate::text;

/// Each list is in the order of its nodes' names.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Network {
    pub leaves: Vec<LeafGroup>,
    pub nvlink_domains: Vec<NvlinkDomain>,
    pub miscabled: Vec<Miscabling>,
}

/// The nodes that are cabled to the same leaves.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LeafGroup {
    /// What the group is called in Slurm's files and in Kubernetes' labels.
    pub name: String,
    pub switches: Vec<Leaf>,
    pub nodes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Leaf {
    pub switch: String,
    /// Its name, with its id if another switch has that name too.
    pub label: String,
    /// The nodes of the group that have no known cable to it.
    pub without_cable: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NvlinkDomain {
    pub domain: String,
    pub nodes: Vec<String>,
}

/// A cable that leads to another switch than those from the same slot of most of its group.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Miscabling {
    pub node: String,
    #[serde(flatten)]
    pub cable: Cable,
    /// The label of the switch that it leads to.
    pub label: String,
    pub usual_switch: String,
    pub usual_label: String,
    /// How many nodes have this cable on the usual switch.
    pub fellows: usize,
}

/// The same port of like nodes.
#[derive(PartialEq, Eq, Hash)]
struct Rail<'a> {
    product: Option<&'a str>,
    slot: &'a str,
    port: u32,
}

/// What people call each switch, by its id.
struct Labels<'a>(HashMap<&'a str, String>);

impl Network {
    pub fn of(reports: &[Report]) -> Self {
        let labels = Labels::of(reports);
        let mut network = Self {
            nvlink_domains: nvlink_domains(reports),
            ..Self::default()
        };
        for mut leaves in by_leaves(reports) {
            leaves
                .nodes
                .sort_by(|a, b| text::natural(a.name(), b.name()));
            network.leaves.push(leaf_group(&leaves, &labels));
            network.miscabled.extend(miscabled(&leaves, &labels));
        }

        network
            .leaves
            .sort_by(|a, b| text::natural(&a.nodes[0], &b.nodes[0]));
        network.miscabled.sort_by(|a, b| {
            text::natural(&a.node, &b.node)
                .then_with(|| text::natural(&a.cable.device, &b.cable.device))
                .then_with(|| a.cable.port.cmp(&b.cable.port))
        });
        network
    }
}

impl Miscabling {
    pub fn difference(&self) -> Difference {
        let Cable {
            device,
            slot,
            port,
            neighbour,
        } = &self.cable;
        let value = match &neighbour.port {
            Some(port) => format!("{} port {port}", self.label),
            None => self.label.clone(),
        };
        let slot = slot.as_ref().unwrap_or(device);
        let fellows = text::counted(self.fellows, "node");

        let mut difference = Difference::new(device, "neighbour", value, &self.usual_label);
        difference.detail = Some(format!(
            "miscabled: {fellows} have port {port} of {slot} there"
        ));
        difference.on(&self.node)
    }
}

impl<'a> Labels<'a> {
    fn of(reports: &'a [Report]) -> Self {
        // A node may remember a switch's earlier name, so the name that most cables give counts.
        let cables = reports.iter().flat_map(|report| &report.cabling.cables);
        let votes = cables
            .map(|cable| (cable.switch(), cable.neighbour.name.as_deref()))
            .counts();
        let weakest_first = votes
            .into_iter()
            .sorted_by_key(|&((_, name), count)| (name.is_some(), count, name));
        let names: HashMap<&str, Option<&str>> = weakest_first.map(|(vote, _)| vote).collect();

        let uses = names.values().copied().flatten().counts();
        let mut labels = HashMap::new();
        for (switch, name) in names {
            let label = match name {
                Some(name) if uses[name] == 1 => name.to_owned(),
                Some(name) => format!("{name} ({switch})"),
                None => switch.to_owned(),
            };
            labels.insert(switch, label);
        }
        Self(labels)
    }

    fn get(&self, switch: &str) -> String {
        self.0[switch].clone()
    }
}

fn leaf_group(leaves: &Leaves<'_>, labels: &Labels<'_>) -> LeafGroup {
    let mut switches = Vec::new();
    for &switch in leaves.switches.iter().dedup() {
        switches.push(Leaf {
            switch: switch.to_owned(),
            label: labels.get(switch),
            without_cable: Vec::new(),
        });
    }
    switches.sort_by(|a, b| text::natural(&a.label, &b.label));

    for node in &leaves.nodes {
        let reached: HashSet<&str> = node.cabling.cables.iter().map(Cable::switch).collect();
        for leaf in &mut switches {
            if !reached.contains(leaf.switch.as_str()) {
                leaf.without_cable.push(node.name().to_owned());
            }
        }
    }

    LeafGroup {
        name: leaf_group_name(leaves.switches.iter().copied()),
        switches,
        nodes: leaves
            .nodes
            .iter()
            .map(|node| node.name().to_owned())
            .collect(),
    }
}

/// A rail has a usual switch only if more than half of its cables lead there.
fn miscabled(leaves: &Leaves<'_>, labels: &Labels<'_>) -> Vec<Miscabling> {
    let mut rails = HashMap::<Rail<'_>, Vec<(&Report, &Cable)>>::new();
    for &node in &leaves.nodes {
        for cable in &node.cabling.cables {
            let rail = Rail {
                product: node.machine.product.as_deref(),
                slot: cable.slot.as_ref().unwrap_or(&cable.device),
                port: cable.port,
            };
            rails.entry(rail).or_default().push((node, cable));
        }
    }

    let mut found = Vec::new();
    for cables in rails.values() {
        let counts = cables.iter().counts_by(|(_, cable)| cable.switch());
        let majority = counts
            .into_iter()
            .find(|&(_, count)| 2 * count > cables.len());
        let Some((usual, fellows)) = majority else {
            continue;
        };

        for &(node, cable) in cables {
            if cable.switch() != usual {
                found.push(Miscabling {
                    node: node.name().to_owned(),
                    cable: cable.clone(),
                    label: labels.get(cable.switch()),
                    usual_switch: usual.to_owned(),
                    usual_label: labels.get(usual),
                    fellows,
                });
            }
        }
    }
    found
}

fn nvlink_domains(reports: &[Report]) -> Vec<NvlinkDomain> {
    let mut by_domain = HashMap::<&str, Vec<String>>::new();
    for report in reports {
        if let Some(domain) = &report.cabling.nvlink_domain {
            by_domain
                .entry(domain)
                .or_default()
                .push(report.name().to_owned());
        }
    }

    let mut domains = Vec::new();
    for (domain, mut nodes) in by_domain {
        nodes.sort_by(|a, b| text::natural(a, b));
        let domain = domain.to_owned();
        domains.push(NvlinkDomain { domain, nodes });
    }
    domains.sort_by(|a, b| text::natural(&a.nodes[0], &b.nodes[0]));
    domains
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::fleet::cabling::Cabling;
    use crate::fleet::report::Machine;
    use crate::model::neighbour::Neighbour;

    /// Each word is a node, and each letter the switch of its next NIC. A dot is an unknown one.
    fn network(nodes: &str) -> Network {
        let mut reports = Vec::new();
        for (number, switches) in nodes.split(' ').enumerate() {
            let mut cabling = Cabling::default();
            for (slot, switch) in switches.char_indices().filter(|&(_, switch)| switch != '.') {
                cabling.cables.push(Cable {
                    device: format!("nic{slot}"),
                    slot: Some(slot.to_string()),
                    port: 1,
                    neighbour: Neighbour::new(&switch.to_string(), Some("leaf"), None).unwrap(),
                });
            }
            let mut report = Report::new(Some(number.to_string()), Machine::default(), Vec::new());
            report.cabling = Arc::new(cabling);
            reports.push(report);
        }

        let network = Network::of(&reports);
        reports.reverse();
        assert_eq!(network, Network::of(&reports));
        network
    }

    #[test]
    fn nodes_are_grouped_by_most_of_their_cables_and_judged_within_their_group() {
        // The nodes, their groups, and each odd cable as NODE:FOUND>USUAL.
        for (nodes, groups, odd) in [
            ("ab ab cd cd ef", "01 23 4", ""),
            ("ab ab ba cd", "012 3", "2:b>a 2:a>b"),
            ("ab ba", "01", ""),
            ("abcd abcd abcg efgh efgh efdh", "012 345", "2:g>d 5:d>g"),
            ("ab ab ad cd cd", "012 34", "2:d>b"),
            ("aaaa aaaa aaab bbbb bbbb", "012 34", "2:b>a"),
            ("abcd a... a... ....", "012", ""),
            ("abs abs cds cds", "01 23", ""),
            ("as as as bs bs", "012 34", ""),
            ("abs abs abt abt", "0123", ""),
        ] {
            let found = network(nodes);
            let mut members = found.leaves.iter().map(|group| group.nodes.concat());
            assert_eq!(members.join(" "), groups, "{nodes}");

            let mut cables = found
                .miscabled
                .iter()
                .map(|odd| format!("{}:{}>{}", odd.node, odd.cable.switch(), odd.usual_switch));
            assert_eq!(cables.join(" "), odd, "{nodes}");
        }
    }

    #[test]
    fn a_stray_cable_does_not_rename_its_group_and_like_names_get_their_ids() {
        let found = network("abc abc abz");
        assert_eq!(found.leaves[0].name, network("cab").leaves[0].name);
        assert_eq!(found.leaves[0].switches[2].without_cable, ["2"]);
        assert_eq!(found.miscabled[0].difference().usual, "leaf (c)");
    }
}
