//! One node's place in the cluster's topologies, as `Topology=` gives it.

use devagent_catalog::fleet::Cabling;
use devagent_catalog::{Digest, Inventory};

use crate::formats::slurm::isolation::is_at_least;
use crate::quote;
use crate::render::{Body, Output};
use crate::settings::slurm::TopologyNames;

/// Slurm's own name for the topology in topology.conf.
pub(super) const DEFAULT_TOPOLOGY: &str = "default";
/// Slurm lets no job span two leaves that have no switch above them.
pub(super) const TOP_SWITCH: &str = "top";

/// The first release in which a dynamic node can join a topology.
const FIRST_RELEASE: (u32, u32) = (25, 5);

/// A domain that is not the usual UUID and number goes by its digest.
pub(super) fn block_name(domain: &str) -> String {
    let name = format!("nvl-{domain}");
    if quote::label(&name) == name {
        return name;
    }
    format!("nvl-{}", Digest::new(domain.as_bytes()))
}

/// The value of `Topology=`. Unless the config names the topologies, it is for the default one that
/// `fleet --export` writes for such nodes.
pub(super) fn of(inventory: &Inventory, names: Option<&TopologyNames>) -> Option<String> {
    let domain = Cabling::of(inventory).nvlink_domain;
    let (tree, block) = match names {
        Some(TopologyNames { tree, block }) => (
            tree.as_ref().map(|name| name.0.as_str()),
            block.as_ref().map(|name| name.0.as_str()),
        ),
        None if domain.is_some() => (None, Some(DEFAULT_TOPOLOGY)),
        None => (Some(DEFAULT_TOPOLOGY), None),
    };

    let mut places = Vec::new();
    if let (Some(tree), Some(leaf)) = (tree, Cabling::leaf_group_of(inventory)) {
        places.push(format!("{tree}:{TOP_SWITCH}:{leaf}"));
    }
    if let (Some(block), Some(domain)) = (block, domain) {
        places.push(format!("{block}:{}", block_name(&domain)));
    }

    if places.is_empty() {
        return None;
    }
    Some(places.join(","))
}

impl Output {
    /// Adds the node's `Topology=` if this Slurm takes it. An older slurmd would not start with it.
    /// `version` is as `slurmd -V` prints it.
    pub fn add_topology(&mut self, version: &str) {
        if let (Some(topology), Body::Text(text)) = (self.topology.take(), &mut self.body)
            && is_at_least(version, FIRST_RELEASE) == Some(true)
        {
            *text = format!("{} Topology={topology}\n", text.trim_end());
        }
    }
}
