//! Reads the summaries that agents keep in Slurm and in Kubernetes.

use std::collections::HashMap;

use devagent_catalog::fleet::Report;
use devagent_exporters::summary::{self, SummaryError};
use devagent_exporters::{kubernetes, slurm};

use crate::base::failure::{Code, Result};
use crate::base::runtime;
use crate::client::fleet::gathered::{Answer, Gathered};
use crate::slurm::extra;
use crate::slurm::tools::Tools;

const ABSENT: &str = "its agent is gone or serves nothing, so its summary is out of date";

/// A node as its scheduler lists it.
struct ListedNode {
    name: String,
    is_down: bool,
    summary: Option<String>,
}

pub fn read_slurm(gathered: &mut Gathered) -> Result<()> {
    let nodes = extra::of_all_nodes(&Tools::default())?;

    let nodes = nodes.into_iter().map(|node| ListedNode {
        name: node.name,
        is_down: node.is_down,
        summary: slurm::summary_in_extra(&node.extra),
    });
    add_nodes(gathered, nodes);
    Ok(())
}

pub fn read_kubernetes(gathered: &mut Gathered) -> Result<()> {
    let census = runtime::block_on(kubernetes::census())?
        .map_err(|error| Code::Failed.because(format!("cannot list the Nodes: {error}")))?;
    for gap in census.gaps {
        gathered.warn("the search for agents that are gone", gap);
    }

    let mut nodes = census.nodes;
    for node in &mut nodes {
        if census.without_agent.contains(&node.name) {
            node.summary = None;
            gathered.warn(&node.name, ABSENT);
        }
    }

    let nodes = nodes.into_iter().map(|node| ListedNode {
        name: node.name,
        is_down: !node.is_ready,
        summary: node.summary,
    });
    add_nodes(gathered, nodes);
    Ok(())
}

fn add_nodes(gathered: &mut Gathered, nodes: impl Iterator<Item = ListedNode>) {
    // Like nodes have equal summaries, so each distinct summary is decoded only once.
    let mut decoded = HashMap::<String, Result<Report, SummaryError>>::new();

    for node in nodes {
        if node.is_down {
            gathered.down.push(node.name.clone());
        }
        let Some(text) = node.summary else {
            gathered.without_summary.push(node.name);
            continue;
        };

        match decoded
            .entry(text)
            .or_insert_with_key(|text| summary::decode(text))
        {
            Ok(report) => {
                let mut report = report.clone();
                report.node = Some(node.name.clone());
                gathered.answers.push(Answer {
                    report,
                    label: None,
                    source: node.name,
                    is_summary: true,
                });
            }
            Err(error) => {
                gathered.skip(&node.name, error);
                gathered.without_summary.push(node.name);
            }
        }
    }
}
