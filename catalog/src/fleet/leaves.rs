//! Sorts nodes by the leaf switches that they are cabled to. A node with a few stray or unknown
//! cables stays with the nodes that share its other leaves.

use std::cmp::Reverse;
use std::collections::HashMap;

use itertools::Itertools;

use crate::fleet::cabling::Cable;
use crate::fleet::report::Report;

/// A switch is looked up in at most this many groups, so that the work grows only in proportion to
/// the number of nodes even if all of them share one switch.
const MAX_GROUPS_PER_SWITCH: usize = 16;

/// The nodes under one set of leaves.
pub(super) struct Leaves<'a> {
    /// The switch of each cable of the group's usual node, sorted.
    pub switches: Vec<&'a str>,
    pub nodes: Vec<&'a Report>,
}

#[derive(Default)]
struct Groups<'a> {
    all: Vec<Leaves<'a>>,
    /// Indices into `all`.
    by_switch: HashMap<&'a str, Vec<usize>>,
}

/// A node with no known cable is in no group.
pub(super) fn by_leaves(reports: &[Report]) -> Vec<Leaves<'_>> {
    let mut groups = Groups::default();
    for leaves in exact_groups(reports) {
        groups.add(leaves);
    }
    groups.all
}

/// One group for each distinct list of switches. Those that are likeliest to be as planned come
/// first: the most common, then the most complete, then the least scattered.
fn exact_groups(reports: &[Report]) -> Vec<Leaves<'_>> {
    let by_switches = reports
        .iter()
        .filter(|report| !report.cabling.cables.is_empty())
        .into_group_map_by(|report| {
            let cables = report.cabling.cables.iter();
            cables.map(Cable::switch).sorted().collect_vec()
        });

    let mut groups = by_switches
        .into_iter()
        .map(|(switches, nodes)| Leaves { switches, nodes })
        .collect_vec();
    groups.sort_by_cached_key(|Leaves { switches, nodes }| {
        let distinct = switches.iter().dedup().count();
        (
            Reverse((nodes.len(), switches.len())),
            distinct,
            switches.clone(),
        )
    });
    groups
}

impl<'a> Groups<'a> {
    fn add(&mut self, leaves: Leaves<'a>) {
        if let Some(index) = self.home_of(&leaves) {
            self.all[index].nodes.extend(leaves.nodes);
            return;
        }

        for switch in leaves.switches.iter().dedup() {
            let indices = self.by_switch.entry(switch).or_default();
            if indices.len() < MAX_GROUPS_PER_SWITCH {
                indices.push(self.all.len());
            }
        }
        self.all.push(leaves);
    }

    /// The group to whose leaves most of these nodes' cables lead.
    fn home_of(&self, leaves: &Leaves<'_>) -> Option<usize> {
        let shared_cables = leaves
            .switches
            .iter()
            .filter_map(|switch| self.by_switch.get(switch))
            .flatten()
            .copied()
            .counts();
        let (index, shared) = shared_cables
            .into_iter()
            .max_by_key(|&(index, shared)| (shared, Reverse(index)))?;

        let group = &self.all[index];
        let cables = leaves.switches.len().min(group.switches.len());
        // A few nodes that share half of their leaves with many have stray cables. More such nodes
        // are built that way.
        let are_few = match leaves.nodes.len() {
            1 => group.nodes.len() > 1,
            count => 4 * count <= group.nodes.len(),
        };
        if 2 * shared > cables || (2 * shared == cables && are_few) {
            Some(index)
        } else {
            None
        }
    }
}
