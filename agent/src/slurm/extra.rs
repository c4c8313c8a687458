//! Reads and writes nodes' `Extra` at the controller.

use devagent_exporters::slurm;

use crate::base::failure::{Code, Result};
use crate::slurm::tools::{DEADLINE, Tools};

/// Ends the field, since the text may have any other character in it.
const END: char = '\x1f';

pub struct NodeExtra {
    pub name: String,
    pub is_down: bool,
    pub extra: String,
}

/// One call for all nodes. It is not made with sinfo, whose time grows with the square of the nodes that it lists.
pub fn of_all_nodes(tools: &Tools) -> Result<Vec<NodeExtra>> {
    Ok(parse_nodes(&tools.run("scontrol", &["--all", "show", "nodes"], DEADLINE)?))
}

/// Each node starts at the margin, and its state and its `Extra` each start a line of their own.
fn parse_nodes(report: &str) -> Vec<NodeExtra> {
    let first_word = |text: &str| text.split(' ').next().unwrap_or_default().to_owned();
    let mut nodes = Vec::<NodeExtra>::new();
    for line in report.lines() {
        match (line.split_once('='), nodes.last_mut()) {
            (Some(("NodeName", rest)), _) => {
                nodes.push(NodeExtra { name: first_word(rest), is_down: false, extra: String::new() });
            }
            (Some(("   State", rest)), Some(node)) => node.is_down = is_down(&first_word(rest)),
            (Some(("   Extra", rest)), Some(node)) => rest.clone_into(&mut node.extra),
            _ => {}
        }
    }
    nodes
}

fn is_down(state: &str) -> bool {
    state.contains('*') || state.split('+').any(|flag| ["DOWN", "NOT_RESPONDING", "UNKNOWN"].contains(&flag))
}

/// For one node, sinfo fetches only that one. It lists the node once for each of its partitions.
fn of_node(tools: &Tools, node: &str) -> Result<String> {
    let arguments = ["--noheader", "--all", "--Node", "--nodes", node, "--Format", &format!("Extra:{END}")];
    match tools.run("sinfo", &arguments, DEADLINE)?.split_once(END) {
        Some(("(null)", _)) => Ok(String::new()),
        Some((extra, _)) => Ok(extra.to_owned()),
        None => Err(Code::Failed.because(format!("Slurm has no node {node} in any partition"))),
    }
}

/// Puts the summary into the node's `Extra`, unless it is there. Returns whether it wrote.
pub fn keep_summary(tools: &Tools, node: &str, summary: &str) -> Result<bool> {
    let found = of_node(tools, node)?;
    if slurm::summary_in_extra(&found).as_deref() == Some(summary) {
        return Ok(false);
    }
    let extra = slurm::extra_with_summary(&found, summary);
    tools.run("scontrol", &["update", &format!("nodename={node}"), &format!("extra={extra}")], DEADLINE).map(|_| true)
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_node_has_its_state_and_its_whole_extra() {
        let report = "NodeName=a Arch=x86_64\n   State=IDLE+DRAIN ThreadsPerCore=1\n   Extra={\"k\": \"State=DOWN x\"}\n\n\
                      NodeName=b CoresPerSocket=1\n   State=IDLE+NOT_RESPONDING ThreadsPerCore=1\n";
        let nodes: Vec<_> =
            super::parse_nodes(report).into_iter().map(|node| (node.name, node.is_down, node.extra)).collect();
        assert_eq!(nodes, [("a".into(), false, r#"{"k": "State=DOWN x"}"#.into()), ("b".into(), true, String::new())]);
    }
}
