//! `fleet --export`: one of Slurm's files for the whole cluster.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use clap::ValueEnum;
use devagent_catalog::fleet::{FaultState, Network, Report};
use devagent_catalog::{HealthState, text};
use devagent_exporters::slurm::cluster::{self, ClusterFile};
use devagent_exporters::slurm::fold_hostlist;

use crate::base::failure::{Code, Result};
use crate::cli::commands::fleet::overview::Overview;
use crate::cli::terminal;
use crate::client::fleet::roll_call::RollCall;

/// How many reasons for leaving nodes out get a warning of their own.
const MAX_REASONS: usize = 20;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(super) enum ClusterFormat {
    /// The NodeName= lines of slurm.conf
    SlurmNodes,
    /// gres.conf
    Gres,
    /// topology.conf: blocks if the nodes have NVLink domains, and otherwise a tree
    SlurmTopology,
    /// topology.conf as a tree, for any release
    SlurmTopologyTree,
    /// topology.yaml, with the tree and the blocks
    SlurmTopologyYaml,
}

impl ClusterFormat {
    /// Prints the file. If that would lack a node, it prints nothing unless `is_partial`.
    pub fn print(self, roll: RollCall, is_partial: bool) -> Result<()> {
        let file = self.render(&roll.reports);
        let overview = Overview::new(roll);

        let left_out = left_out(&file, &overview);
        for (reason, nodes) in left_out.iter().take(MAX_REASONS) {
            let nodes = fold_hostlist(nodes.iter().copied());
            terminal::warn(format_args!("{nodes}: {reason}"));
        }

        let lacking: BTreeSet<&str> = left_out.into_values().flatten().collect();
        let count = text::counted(lacking.len(), "node");
        let hostlist = text::printable(&fold_hostlist(lacking.iter().copied()));
        if !lacking.is_empty() && !is_partial {
            return Err(Code::Failed.because(format!(
                "the file would lack {count}: {hostlist}; to write it anyway, add --partial"
            )));
        }
        let has_node = overview
            .comparison
            .groups
            .iter()
            .flat_map(|group| &group.nodes)
            .any(|node| !lacking.contains(node.as_str()));
        if !has_node {
            return Err(Code::Failed.because(
                "there is no node to write; try `clush -a devagent export report | devagent fleet`",
            ));
        }

        for warning in file.warnings.iter().chain(&self.caution(&overview)) {
            terminal::warn(warning);
        }
        if lacking.is_empty() {
            return terminal::print(&file.text);
        }
        // The full stop keeps a backslash in a name from joining the next line to the comment.
        terminal::print(&format!("# This file lacks {hostlist}.\n{}", file.text))
    }

    fn render(self, reports: &[Report]) -> ClusterFile {
        match self {
            Self::SlurmNodes => cluster::node_lines(reports),
            Self::Gres => cluster::gres_conf(reports),
            Self::SlurmTopology => cluster::topology_conf(reports, &Network::of(reports)),
            Self::SlurmTopologyTree => cluster::tree_conf(reports, &Network::of(reports)),
            Self::SlurmTopologyYaml => cluster::topology_yaml(reports, &Network::of(reports)),
        }
    }

    /// Names the nodes whose present trouble bears on the file.
    fn caution(self, overview: &Overview) -> Option<String> {
        let (nodes, caution) = match self {
            Self::SlurmNodes | Self::Gres => (
                with_odd_cards(overview),
                "a device is absent or extra, and the file has the node as it is now",
            ),
            Self::SlurmTopology | Self::SlurmTopologyTree | Self::SlurmTopologyYaml => (
                overview
                    .network
                    .miscabled
                    .iter()
                    .map(|odd| odd.node.as_str())
                    .collect(),
                "miscabled; `fleet` without --export names the cables",
            ),
        };
        if nodes.is_empty() {
            return None;
        }
        Some(format!("{}: {caution}", fold_hostlist(nodes)))
    }
}

/// The nodes that the file lacks, by the reason.
fn left_out<'a>(file: &'a ClusterFile, overview: &'a Overview) -> BTreeMap<&'a str, Vec<&'a str>> {
    let mut by_reason = BTreeMap::<&str, Vec<&str>>::new();
    for entry in &file.left_out {
        by_reason
            .entry(&entry.reason)
            .or_default()
            .push(&entry.node);
    }
    for entry in &overview.unreadable {
        by_reason
            .entry(&entry.reason)
            .or_default()
            .push(&entry.node);
    }
    let unreadable: HashSet<&String> = overview
        .unreadable
        .iter()
        .map(|entry| &entry.node)
        .collect();
    for node in overview
        .silent
        .iter()
        .filter(|node| !unreadable.contains(node))
    {
        by_reason.entry("it gave no report").or_default().push(node);
    }
    by_reason
}

fn with_odd_cards(overview: &Overview) -> BTreeSet<&str> {
    let mut nodes = BTreeSet::new();
    for difference in &overview.comparison.differences {
        if difference.fact == "count" {
            nodes.insert(difference.node.as_str());
        }
    }
    for fault in &overview.comparison.faults {
        if let FaultState::Health(HealthState::Missing | HealthState::Incomplete) = fault.state {
            nodes.insert(fault.node.as_str());
        }
    }
    nodes
}
