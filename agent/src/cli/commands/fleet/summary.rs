//! The fleet as text. Nodes that have the same remark share a line.

use std::collections::HashMap;

use devagent_catalog::fleet::{Group, VersionGroup};
use devagent_catalog::text;
use devagent_exporters::slurm::fold_hostlist;
use itertools::Itertools;

use crate::cli::commands::fleet::leaves;
use crate::cli::commands::fleet::overview::Overview;
use crate::cli::commands::fleet::remarks::{self, Remark, Remarks, Trouble};
use crate::cli::terminal::{self, BOLD};

/// How many skipped lines, or unreadable nodes, get a warning of their own.
const MAX_WARNINGS: usize = 8;

/// One remark, with all nodes that have it.
struct Line<'a> {
    trouble: Trouble,
    remark: &'a str,
    nodes: Vec<&'a str>,
}

pub(super) fn render(overview: &Overview) -> String {
    let remarks = remarks::by_node(overview);
    let mut output = String::new();

    for group in &overview.comparison.groups {
        output += &render_group(group);
    }
    output += &leaves::render(overview);
    for section in lines(&remarks).chunk_by(|a, b| a.trouble == b.trouble) {
        output += &render_section(section[0].trouble, section);
    }

    let mut last_line = remarks::headline(overview, &remarks);
    if overview.skipped_count > 0 {
        last_line += &format!("; {}", passed_over(overview));
    }
    output += "\n";
    output += &terminal::wrapped("", 2, &last_line);
    output
}

fn render_group(group: &Group) -> String {
    let count = text::counted(group.nodes.len(), "node");
    let mut title = format!("{count} with {}", group.summary);
    if let Some(product) = &group.product {
        title += &format!(" ({product})");
    }
    let title = terminal::wrapped("", 2, &title);

    let hostlist = fold_hostlist(group.nodes.iter().map(String::as_str));
    let nodes = terminal::wrapped("  ", 2, &hostlist);
    let versions: String = group.versions.iter().map(render_versions).collect();
    format!("{BOLD}{}{BOLD:#}\n{nodes}{versions}", title.trim_end())
}

/// `40 with kernel 6.8.0: n[01-40]`
fn render_versions(group: &VersionGroup) -> String {
    let versions = group
        .versions
        .iter()
        .map(|(name, version)| format!("{name} {version}"))
        .join(", ");
    let hostlist = fold_hostlist(group.nodes.iter().map(String::as_str));
    terminal::wrapped(
        "  ",
        4,
        &format!("{} with {versions}: {hostlist}", group.nodes.len()),
    )
}

/// The lines are sorted by their trouble, then by their first node, and then by their remark.
fn lines<'a>(remarks: &'a Remarks<'a>) -> Vec<Line<'a>> {
    let mut nodes_by_remark = HashMap::<&Remark, Vec<&str>>::new();
    for (node, of_node) in remarks {
        for remark in of_node {
            nodes_by_remark.entry(remark).or_default().push(node);
        }
    }

    let mut lines = nodes_by_remark
        .into_iter()
        .map(|(remark, nodes)| Line {
            trouble: remark.trouble,
            remark: &remark.text,
            nodes,
        })
        .collect_vec();
    lines.sort_by(|a, b| {
        a.trouble
            .cmp(&b.trouble)
            .then_with(|| text::natural(a.nodes[0], b.nodes[0]))
            .then_with(|| text::natural(a.remark, b.remark))
    });
    lines
}

fn render_section(trouble: Trouble, lines: &[Line<'_>]) -> String {
    let style = match trouble {
        Trouble::Faulty | Trouble::Down | Trouble::Unreadable | Trouble::Silent => terminal::BAD,
        Trouble::Straggling | Trouble::Odd | Trouble::Degraded | Trouble::Cordoned => {
            terminal::DOUBTFUL
        }
    };

    let mut output = format!("\n{style}{trouble}{style:#}\n");
    for line in lines {
        let hostlist = fold_hostlist(line.nodes.iter().copied());
        output += &terminal::wrapped("  ", 4, &format!("{hostlist}  {}", line.remark));
    }
    output
}

/// The warnings that stand in for the list of unreadable nodes when there is nothing to compare. A
/// reason that a skipped line has too is not repeated.
pub(super) fn unreadable_warnings(overview: &Overview) -> Vec<String> {
    overview
        .unreadable
        .iter()
        .filter(|entry| {
            overview
                .skipped
                .iter()
                .all(|skipped| skipped.reason != entry.reason)
        })
        .take(MAX_WARNINGS)
        .map(|entry| format!("{}: {}", entry.node, entry.reason))
        .collect()
}

/// The warnings about the lines that were skipped.
pub(super) fn skipped_warnings(overview: &Overview) -> Vec<String> {
    let mut warnings = Vec::new();
    for skipped in overview.skipped.iter().take(MAX_WARNINGS) {
        warnings.push(format!("{}: {}", skipped.source, skipped.reason));
    }

    if overview.skipped_count > MAX_WARNINGS {
        warnings.push(format!(
            "{}; --json names more of them",
            passed_over(overview)
        ));
    } else if overview.skipped_count > 0 {
        warnings.push(passed_over(overview));
    }
    warnings
}

fn passed_over(overview: &Overview) -> String {
    format!(
        "passed over {}",
        text::counted(overview.skipped_count, "line")
    )
}
