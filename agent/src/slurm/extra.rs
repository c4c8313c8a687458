//! Reads and writes nodes' `Extra` at the controller.

use devagent_exporters::slurm;

use crate::base::failure::{Code, Result};
use crate::slurm::tools::{TIMEOUT, Tools};

/// sinfo is told to end the field with this, since the text may have any other character in it.
const END: char = '\x1f';

#[derive(Debug, PartialEq)]
pub struct NodeExtra {
    pub name: String,
    pub is_down: bool,
    pub extra: String,
}

/// What [`keep_summary`] has done.
#[derive(Debug, PartialEq)]
pub enum Kept {
    AlreadyThere,
    Written,
}

/// Asks about all nodes in one call. It does not use sinfo, whose time grows with the square of the
/// number of nodes that it lists.
pub fn of_all_nodes(tools: &Tools) -> Result<Vec<NodeExtra>> {
    let report = tools.run("scontrol", &["--all", "show", "nodes"], TIMEOUT)?;
    Ok(parse_nodes(&report))
}

/// Each node starts at the margin, and its state and its `Extra` each start a line of their own.
fn parse_nodes(report: &str) -> Vec<NodeExtra> {
    let mut nodes = Vec::new();
    for line in report.lines() {
        if let Some(rest) = line.strip_prefix("NodeName=") {
            nodes.push(NodeExtra {
                name: first_word(rest).to_owned(),
                is_down: false,
                extra: String::new(),
            });
            continue;
        }

        let Some(node) = nodes.last_mut() else {
            continue;
        };
        if let Some(rest) = line.strip_prefix("   State=") {
            node.is_down = is_down(first_word(rest));
        } else if let Some(rest) = line.strip_prefix("   Extra=") {
            node.extra = rest.to_owned();
        }
    }
    nodes
}

fn first_word(text: &str) -> &str {
    text.split(' ').next().unwrap_or_default()
}

fn is_down(state: &str) -> bool {
    state.contains('*')
        || state
            .split('+')
            .any(|flag| matches!(flag, "DOWN" | "NOT_RESPONDING" | "UNKNOWN"))
}

fn of_node(tools: &Tools, node: &str) -> Result<String> {
    let report = tools.node_info(node, &format!("Extra:{END}"))?;
    match report.split_once(END) {
        Some(("(null)", _)) => Ok(String::new()),
        Some((extra, _)) => Ok(extra.to_owned()),
        None => Err(Code::Failed.because(format!("Slurm has no node {node} in any partition"))),
    }
}

/// Puts the summary into the node's `Extra`, unless it is there.
pub fn keep_summary(tools: &Tools, node: &str, summary: &str) -> Result<Kept> {
    let found = of_node(tools, node)?;
    if slurm::summary_in_extra(&found).as_deref() == Some(summary) {
        return Ok(Kept::AlreadyThere);
    }

    let extra = slurm::extra_with_summary(&found, summary);
    tools.update_node(node, &[&format!("extra={extra}")])?;
    Ok(Kept::Written)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::testing::{Bench, UPDATE};

    #[test]
    fn each_node_has_its_state_and_its_whole_extra() {
        let report = "NodeName=a Arch=x86_64\n   State=IDLE+DRAIN ThreadsPerCore=1\n   \
                      Extra={\"k\": \"State=DOWN x\"}\n\n\
                      NodeName=b CoresPerSocket=1\n   State=IDLE+NOT_RESPONDING ThreadsPerCore=1\n";
        let a = NodeExtra {
            name: "a".into(),
            is_down: false,
            extra: r#"{"k": "State=DOWN x"}"#.into(),
        };
        let b = NodeExtra {
            name: "b".into(),
            is_down: true,
            extra: String::new(),
        };
        assert_eq!(parse_nodes(report), [a, b]);
    }

    #[test]
    fn a_summary_is_written_only_if_it_is_not_there() {
        let bench = Bench::gpus();
        let tools = bench.node().tools;
        bench.host.answer(UPDATE, "");

        bench.host.answer("sinfo", format!("(null){END}\n"));
        assert_eq!(keep_summary(&tools, "n1", "s"), Ok(Kept::Written));
        assert_eq!(
            bench.host.take_commands()[1],
            format!(r#"{UPDATE} extra={{"devagent":"s"}}"#)
        );

        bench
            .host
            .answer("sinfo", format!("rack=7 devagent=s{END}\n"));
        assert_eq!(keep_summary(&tools, "n1", "s"), Ok(Kept::AlreadyThere));
        assert_eq!(bench.host.take_commands().len(), 1);
    }
}
