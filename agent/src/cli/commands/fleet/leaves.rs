//! The leaves and the NVLink domains, as text.

use std::collections::HashSet;

use devagent_catalog::text;
use devagent_exporters::slurm::fold_hostlist;

use crate::cli::commands::fleet::overview::Overview;
use crate::cli::terminal::{self, BOLD};

/// A large cluster's list would push its faults off the screen.
const MAX_LINES: usize = 12;

/// Nothing, if no node knows its place.
pub(super) fn render(overview: &Overview) -> String {
    let network = &overview.network;
    let mut output = String::new();

    if !network.leaves.is_empty() {
        let lines = network.leaves.iter().map(|group| {
            let labels = group.switches.iter().map(|leaf| leaf.label.as_str());
            line(&group.nodes, &text::folded(labels))
        });
        output += &section("leaves", lines);

        let unplaced = without_leaves(overview);
        if !unplaced.is_empty() {
            output += &line(&unplaced, "no switch is known");
        }
    }

    if !network.nvlink_domains.is_empty() {
        let domains = network.nvlink_domains.iter();
        output += &section(
            "NVLink domains",
            domains.map(|group| line(&group.nodes, &group.domain)),
        );
    }
    output
}

fn section(title: &str, lines: impl ExactSizeIterator<Item = String>) -> String {
    let unlisted = lines.len().saturating_sub(MAX_LINES);
    let mut output = format!("\n{BOLD}{title}{BOLD:#}\n");
    output.extend(lines.take(MAX_LINES));
    if unlisted > 0 {
        output += &format!("  and {unlisted} more, which --json and the page have\n");
    }
    output
}

fn line(nodes: &[String], remark: &str) -> String {
    let hostlist = fold_hostlist(nodes.iter().map(String::as_str));
    terminal::wrapped("  ", 4, &format!("{hostlist}  {remark}"))
}

fn without_leaves(overview: &Overview) -> Vec<String> {
    let leaves = &overview.network.leaves;
    let placed: HashSet<&String> = leaves.iter().flat_map(|group| &group.nodes).collect();
    let compared = overview
        .comparison
        .groups
        .iter()
        .flat_map(|group| &group.nodes);
    compared
        .filter(|node| !placed.contains(node))
        .cloned()
        .collect()
}
