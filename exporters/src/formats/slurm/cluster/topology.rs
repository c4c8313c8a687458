//! topology.conf and topology.yaml: a tree of the groups of leaves, and a block for each NVLink
//! domain.

use std::collections::{HashMap, HashSet};

use devagent_catalog::fleet::{Fact, Network, Report};
use itertools::Itertools;
use serde::Serialize;

use crate::formats::slurm::cluster::members::{ClusterFile, Member, fold};
use crate::formats::slurm::place::{DEFAULT_TOPOLOGY, TOP_SWITCH, block_name};
use crate::quote;

/// The names in topology.yaml of the topology that is not the default.
const TREE_TOPOLOGY: &str = "leaves";
const BLOCK_TOPOLOGY: &str = "nvlink";

const NO_LEAVES: &str =
    "none of its switches is known; its report needs lldpd or network.ask_switches";
const NO_DOMAIN: &str = "it is in no NVLink domain, and other nodes are";

/// A leaf switch or a block.
struct Unit<'a> {
    name: String,
    /// The switches that a leaf stands for.
    labels: Vec<&'a str>,
    nodes: Vec<Member<'a>>,
}

/// The leaves or the blocks, with the nodes that are in none of them.
struct Layout<'a> {
    units: Vec<Unit<'a>>,
    /// Nodes of a design that the units have. They should be in one.
    lost: Vec<Member<'a>>,
    /// Nodes of other designs.
    foreign: Vec<Member<'a>>,
}

/// topology.conf has one topology. That is the blocks, unless some kind of node has only leaves.
pub fn topology_conf(reports: &[Report], network: &Network) -> ClusterFile {
    let mut file = ClusterFile::default();
    let members = file.members(reports);
    let blocks = Layout::of_domains(&members, network);

    if blocks.is_default() {
        blocks.leave_out_unplaced(&mut file, NO_DOMAIN);
        let size = blocks.block_size(&mut file);
        file.text = "# For TopologyPlugin=topology/block, from Slurm 23.11\n".to_owned();
        for block in &blocks.units {
            file.text += &format!("BlockName={} Nodes={}\n", block.name, block.hostlist());
        }
        file.text += &format!("BlockSizes={size}\n");
        return file;
    }

    if !blocks.units.is_empty() {
        let warning = "only some nodes have NVLink domains, so this file is the tree of leaves; \
                       slurm-topology-yaml has the blocks too";
        file.warnings.push(warning.to_owned());
    }
    write_tree(&Layout::of_leaves(&members, network), &mut file);
    file
}

/// topology.conf as a tree, even for nodes that have NVLink domains.
pub fn tree_conf(reports: &[Report], network: &Network) -> ClusterFile {
    let mut file = ClusterFile::default();
    let members = file.members(reports);
    write_tree(&Layout::of_leaves(&members, network), &mut file);
    file
}

fn write_tree(tree: &Layout<'_>, file: &mut ClusterFile) {
    tree.leave_out_unplaced(file, NO_LEAVES);
    if tree.units.is_empty() {
        return;
    }

    file.warnings.extend(tree.islands());
    file.text = "# For TopologyPlugin=topology/tree\n".to_owned();
    for leaf in &tree.units {
        let labels = leaf
            .labels
            .iter()
            .map(|label| quote::label(label))
            .join(" ");
        file.text += &format!(
            "# {labels}\nSwitchName={} Nodes={}\n",
            leaf.name,
            leaf.hostlist()
        );
    }
    file.text += &format!("SwitchName={TOP_SWITCH} Switches={}\n", tree.names());
}

/// The default topology is the one that topology.conf would have, and has the same name, so a
/// dynamic node need not know which of the two files its controller reads.
pub fn topology_yaml(reports: &[Report], network: &Network) -> ClusterFile {
    let mut file = ClusterFile::default();
    let members = file.members(reports);
    let tree = Layout::of_leaves(&members, network);
    let blocks = Layout::of_domains(&members, network);

    file.warnings.extend(tree.islands());

    let mut topologies = Vec::new();
    if blocks.is_default() {
        blocks.leave_out_unplaced(&mut file, NO_DOMAIN);
        topologies.push(Topology::of_blocks(DEFAULT_TOPOLOGY, &blocks, &mut file));
        if !tree.units.is_empty() {
            tree.leave_out_unplaced(&mut file, NO_LEAVES);
            topologies.push(Topology::of_tree(TREE_TOPOLOGY, &tree));
        }
    } else {
        tree.leave_out_unplaced(&mut file, NO_LEAVES);
        if !tree.units.is_empty() {
            topologies.push(Topology::of_tree(DEFAULT_TOPOLOGY, &tree));
        }
        if !blocks.units.is_empty() {
            for &member in &blocks.lost {
                file.leave_out(member, NO_DOMAIN);
            }
            topologies.push(Topology::of_blocks(BLOCK_TOPOLOGY, &blocks, &mut file));
        }
    }

    if !topologies.is_empty() {
        // This cannot fail, since YAML can hold every list, text and number.
        file.text = serde_saphyr::to_string(&topologies).unwrap_or_default();
    }
    file
}

impl Unit<'_> {
    fn hostlist(&self) -> String {
        fold(self.nodes.iter().map(|member| member.name))
    }

    fn subnets(&self) -> HashSet<&String> {
        let devices = self.nodes.iter().flat_map(|member| &member.report.devices);
        devices
            .filter_map(|device| device.facts.get(Fact::Subnet.name()))
            .collect()
    }
}

impl<'a> Layout<'a> {
    fn of_leaves(members: &[Member<'a>], network: &'a Network) -> Self {
        let groups = network.leaves.iter().map(|group| {
            let labels = group.switches.iter().map(|leaf| leaf.label.as_str());
            (group.name.clone(), labels.collect(), &group.nodes[..])
        });
        Self::new(members, groups)
    }

    fn of_domains(members: &[Member<'a>], network: &'a Network) -> Self {
        let domains = network.nvlink_domains.iter();
        let groups = domains.map(|group| (block_name(&group.domain), Vec::new(), &group.nodes[..]));
        Self::new(members, groups)
    }

    /// Each of `groups` is a unit's name, its labels and the full names of its nodes.
    fn new(
        members: &[Member<'a>],
        groups: impl Iterator<Item = (String, Vec<&'a str>, &'a [String])>,
    ) -> Self {
        let mut unplaced: HashMap<&str, Member<'a>> = members
            .iter()
            .map(|&member| (member.full_name, member))
            .collect();
        let mut units = Vec::new();
        for (name, labels, names) in groups {
            let nodes = names
                .iter()
                .filter_map(|name| unplaced.remove(name.as_str()))
                .collect_vec();
            if !nodes.is_empty() {
                units.push(Unit {
                    name,
                    labels,
                    nodes,
                });
            }
        }

        let placed = units.iter().flat_map(|unit| &unit.nodes);
        let designs: HashSet<_> = placed.map(|member| design(member.report)).collect();
        let (lost, foreign) = members
            .iter()
            .filter(|member| unplaced.contains_key(member.full_name))
            .partition(|member| designs.contains(&design(member.report)));
        Self {
            units,
            lost,
            foreign,
        }
    }

    /// Whether these blocks are the default topology. They are not if that would leave out a kind
    /// of node that a tree could have.
    fn is_default(&self) -> bool {
        let needs_tree = self
            .foreign
            .iter()
            .any(|member| !member.report.cabling.cables.is_empty());
        !self.units.is_empty() && !needs_tree
    }

    fn leave_out_unplaced(&self, file: &mut ClusterFile, reason: &str) {
        for &member in self.lost.iter().chain(&self.foreign) {
            file.leave_out(member, reason);
        }
    }

    /// Names two groups of leaves that share no InfiniBand subnet. Only the site knows whether a
    /// router joins them.
    fn islands(&self) -> Option<String> {
        let mut known = self
            .units
            .iter()
            .map(|unit| (unit, unit.subnets()))
            .filter(|(_, subnets)| !subnets.is_empty());
        let (first, subnets) = known.next()?;
        let (other, _) = known.find(|(_, others)| others.is_disjoint(&subnets))?;
        Some(format!(
            "{} and {} share no InfiniBand subnet, and the tree lets a job span them; unless a \
             router joins them, keep them in separate partitions",
            first.hostlist(),
            other.hostlist()
        ))
    }

    fn names(&self) -> String {
        self.units.iter().map(|unit| &unit.name).join(",")
    }

    /// Before 25.05, no block may be smaller than the base size. There is no larger size, since no
    /// node knows which domains are near each other.
    fn block_size(&self, file: &mut ClusterFile) -> usize {
        let Some(smallest) = self.units.iter().min_by_key(|block| block.nodes.len()) else {
            return 0;
        };
        let size = smallest.nodes.len();
        if self.units.iter().any(|block| block.nodes.len() > size) {
            file.warnings.push(format!(
                "the NVLink domains differ in size, so the block size is {size}, that of {}",
                smallest.hostlist()
            ));
        }
        size
    }
}

/// The product, and the design of the first card. A node that has lost a card is
/// still like its fellows in these.
fn design(report: &Report) -> (Option<&str>, Option<&str>) {
    let first_card = report.devices.first().map(|device| device.design.as_str());
    (report.machine.product.as_deref(), first_card)
}

/// Slurm wants the name first.
#[derive(Serialize)]
struct Topology {
    topology: &'static str,
    cluster_default: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    tree: Option<Tree>,
    #[serde(skip_serializing_if = "Option::is_none")]
    block: Option<Blocks>,
}

#[derive(Serialize)]
struct Tree {
    switches: Vec<Switch>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Switch {
    Top {
        switch: &'static str,
        children: String,
    },
    Leaf {
        switch: String,
        nodes: String,
    },
}

#[derive(Serialize)]
struct Blocks {
    block_sizes: Vec<usize>,
    blocks: Vec<Block>,
}

#[derive(Serialize)]
struct Block {
    block: String,
    nodes: String,
}

impl Topology {
    fn named(name: &'static str) -> Self {
        Self {
            topology: name,
            cluster_default: name == DEFAULT_TOPOLOGY,
            tree: None,
            block: None,
        }
    }

    fn of_tree(name: &'static str, layout: &Layout<'_>) -> Self {
        let mut switches = vec![Switch::Top {
            switch: TOP_SWITCH,
            children: layout.names(),
        }];
        for leaf in &layout.units {
            switches.push(Switch::Leaf {
                switch: leaf.name.clone(),
                nodes: leaf.hostlist(),
            });
        }
        Self {
            tree: Some(Tree { switches }),
            ..Self::named(name)
        }
    }

    fn of_blocks(name: &'static str, layout: &Layout<'_>, file: &mut ClusterFile) -> Self {
        let blocks = layout.units.iter().map(|unit| Block {
            block: unit.name.clone(),
            nodes: unit.hostlist(),
        });
        let blocks = Blocks {
            block_sizes: vec![layout.block_size(file)],
            blocks: blocks.collect(),
        };
        Self {
            block: Some(blocks),
            ..Self::named(name)
        }
    }
}
