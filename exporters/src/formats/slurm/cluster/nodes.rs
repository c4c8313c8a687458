//! The cluster's `NodeName=` lines and its gres.conf. Like nodes share their lines.

use std::hash::Hash;

use devagent_catalog::fleet::{Definition, Report};
use devagent_catalog::text;
use itertools::Itertools;

use crate::formats::slurm::cluster::members::{ClusterFile, fold};
use crate::formats::slurm::entries::{GPU, NPU, SHARD, SLICE};

/// A report comes from another machine, and these files are the controller's. So a line may have
/// only the keys that a node's own exports write.
const NODE_KEYS: [&str; 5] = [
    "Sockets",
    "CoresPerSocket",
    "ThreadsPerCore",
    "Feature",
    "Gres",
];
const DEVICE_KEYS: [&str; 8] = [
    "Name",
    "Type",
    "File",
    "MultipleFiles",
    "Cores",
    "Links",
    "Flags",
    "Count",
];

const UNDEFINED: &str = "its report has no lines for Slurm, as with a summary or an older release";
const MALFORMED: &str = "its report has a line for Slurm that devagent does not write";

struct DefinedNode<'a> {
    name: &'a str,
    line: &'a str,
    devices: &'a [String],
}

pub fn node_lines(reports: &[Report]) -> ClusterFile {
    let mut file = ClusterFile::default();
    let nodes = defined_nodes(reports, &mut file);

    let gres_types = [GPU, NPU, SLICE, SHARD]
        .into_iter()
        .chain(nodes.iter().flat_map(|node| gres_names(node.line)))
        .unique()
        .join(",");
    file.text = format!("GresTypes={gres_types}\n");
    for (line, names) in alike(&nodes, |node| node.line) {
        file.text += format!("NodeName={names} {line}").trim_end();
        file.text.push('\n');
    }
    file
}

pub fn gres_conf(reports: &[Report]) -> ClusterFile {
    let mut file = ClusterFile::default();
    let nodes = defined_nodes(reports, &mut file);

    // The order of a node's lines gives its devices their indices, so only whole files are shared.
    for (lines, names) in alike(&nodes, |node| node.devices) {
        for line in lines {
            file.text += &format!("NodeName={names} {line}\n");
        }
    }
    file
}

fn defined_nodes<'a>(reports: &'a [Report], file: &mut ClusterFile) -> Vec<DefinedNode<'a>> {
    let mut nodes = Vec::new();
    for member in file.members(reports) {
        match member.report.slurm.as_deref() {
            None => file.leave_out(member, UNDEFINED),
            Some(Definition::Error(reason)) => file.leave_out(member, reason),
            Some(Definition::Lines { node, devices }) => {
                let is_well_formed = (node.is_empty() || has_only(&NODE_KEYS, node))
                    && devices.iter().all(|line| has_only(&DEVICE_KEYS, line));
                if is_well_formed {
                    nodes.push(DefinedNode {
                        name: member.name,
                        line: node,
                        devices,
                    });
                } else {
                    file.leave_out(member, MALFORMED);
                }
            }
        }
    }
    nodes
}

fn has_only(keys: &[&str], line: &str) -> bool {
    line.split(' ').all(|field| {
        field
            .split_once('=')
            .is_some_and(|(key, value)| keys.contains(&key) && is_plain(value))
    })
}

fn is_plain(value: &str) -> bool {
    !value.is_empty()
        && value
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.,:/+".contains(&byte))
}

/// `gpu` and `shard` for a line with `Gres=gpu:h100:8,shard:16`.
fn gres_names(line: &str) -> impl Iterator<Item = &str> {
    line.split(' ')
        .filter_map(|field| field.strip_prefix("Gres="))
        .flat_map(|list| list.split(','))
        .filter_map(|gres| gres.split(':').next())
}

/// Each distinct value with the hostlist of the nodes that have it, in the order of their first.
fn alike<'a, T: Eq + Hash>(
    nodes: &[DefinedNode<'a>],
    value: impl Fn(&DefinedNode<'a>) -> T,
) -> Vec<(T, String)> {
    nodes
        .iter()
        .map(|node| (value(node), node.name))
        .into_group_map()
        .into_iter()
        .sorted_by(|(_, a), (_, b)| text::natural(a[0], b[0]))
        .map(|(value, names)| (value, fold(names)))
        .collect()
}
