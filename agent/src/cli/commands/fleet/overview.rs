//! All that `fleet` has found, in the form that `--json` prints.

use std::collections::HashSet;

use devagent_catalog::fleet::{Comparison, Miscabling, Network, compare};
use devagent_catalog::text;
use itertools::Itertools;
use serde::Serialize;

use crate::client::fleet::gathered::Skipped;
use crate::client::fleet::roll_call::{RollCall, UnreadableNode};

#[derive(Serialize)]
pub(super) struct Overview {
    schema: u32,
    #[serde(flatten)]
    pub comparison: Comparison,
    #[serde(flatten)]
    pub network: Network,
    pub unreadable: Vec<UnreadableNode>,
    pub silent: Vec<String>,
    pub down: Vec<String>,
    pub skipped: Vec<Skipped>,
    pub skipped_count: usize,
}

impl Overview {
    pub fn new(roll: RollCall) -> Self {
        let network = Network::of(&roll.reports);
        let mut comparison = compare(&roll.reports);
        let differences = &mut comparison.differences;
        differences.extend(network.miscabled.iter().map(Miscabling::difference));
        differences.sort_by(|a, b| text::natural(&a.node, &b.node));

        Self {
            schema: 1,
            comparison,
            network,
            unreadable: roll.unreadable,
            silent: roll.silent,
            down: roll.down,
            skipped: roll.skipped,
            skipped_count: roll.skipped_count,
        }
    }

    /// The nodes that are in no group.
    pub fn without_report(&self) -> Vec<&String> {
        let groups = &self.comparison.groups;
        let compared: HashSet<&String> = groups.iter().flat_map(|group| &group.nodes).collect();

        self.unreadable
            .iter()
            .map(|unreadable| &unreadable.node)
            .chain(&self.silent)
            .filter(|name| !compared.contains(name))
            .unique()
            .collect()
    }

    /// Whether `--check` succeeds. A warning alone does not make it fail.
    pub fn passes_check(&self) -> bool {
        self.comparison.differences.is_empty()
            && self.comparison.faults.is_empty()
            && self.comparison.stragglers.is_empty()
            && self.unreadable.is_empty()
            && self.silent.is_empty()
            && self.down.is_empty()
    }
}
