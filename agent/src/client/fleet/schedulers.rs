//! Reads the summaries that agents keep in Slurm and in Kubernetes.

use std::collections::HashMap;

use devagent_catalog::fleet::Report;
use devagent_exporters::{kubernetes, slurm, summary};

use crate::base::failure::{Code, Result};
use crate::base::runtime;
use crate::client::fleet::gathered::{Answer, Gathered};
use crate::slurm::extra;
use crate::slurm::tools::Tools;

pub fn read_slurm(gathered: &mut Gathered) -> Result<()> {
    let nodes = extra::of_all_nodes(&Tools::default())?;
    add(gathered, nodes.into_iter().map(|node| (node.name, node.is_down, slurm::summary_in_extra(&node.extra))));
    Ok(())
}

pub fn read_kubernetes(gathered: &mut Gathered) -> Result<()> {
    let nodes = runtime::block_on(kubernetes::summaries())?
        .map_err(|error| Code::Failed.because(format!("cannot list the Nodes: {error}")))?;
    add(gathered, nodes.into_iter().map(|node| (node.name, !node.is_ready, node.summary)));
    Ok(())
}

/// Each node has its name, whether it is down, and its summary.
fn add(gathered: &mut Gathered, nodes: impl Iterator<Item = (String, bool, Option<String>)>) {
    let mut decoded = HashMap::<String, Result<Report, summary::SummaryError>>::new();
    for (name, is_down, text) in nodes {
        gathered.down.extend(is_down.then(|| name.clone()));
        match text.map(|text| &*decoded.entry(text).or_insert_with_key(|text| summary::decode(text))) {
            Some(Ok(report)) => {
                let mut report = report.clone();
                report.node = Some(name.clone());
                gathered.answers.push(Answer { report, label: None, source: name, is_summary: true });
            }
            other => {
                other.and_then(|result| result.as_ref().err()).into_iter().for_each(|why| gathered.skip(&name, why));
                gathered.without_summary.push(name);
            }
        }
    }
}
