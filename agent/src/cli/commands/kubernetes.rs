//! `kubernetes`: what an operator does to the cluster.

use clap::Subcommand;
use devagent_catalog::text;
use devagent_exporters::kubernetes;

use crate::base::failure::{Code, Failure, Result};
use crate::base::runtime;
use crate::cli::terminal;

#[derive(Debug, Subcommand)]
pub enum Kubernetes {
    /// Remove the labels, summary, conditions and taints that agents have left on Nodes, and their
    /// repairs' Leases. Stop the agents first
    Clean {
        /// Only these Nodes
        #[arg(value_name = "NODE")]
        nodes: Vec<String>,
        /// Wait for the agents of this Helm release to end, and leave out the Nodes of any other
        #[arg(long, value_name = "RELEASE", conflicts_with = "nodes")]
        after: Option<String>,
    },
    /// Fail if any pod has a claim on devagent's devices. Such a pod cannot end once its node's
    /// agent is gone
    CheckClaims,
}

impl Kubernetes {
    pub fn execute(self) -> Result<()> {
        match self {
            Self::Clean { nodes, after } => clean(&nodes, after.as_deref()),
            Self::CheckClaims => check_claims(),
        }
    }
}

fn check_claims() -> Result<()> {
    let pods = runtime::block_on(kubernetes::pods_with_claims())?
        .map_err(|error| Code::Failed.because(format!("cannot list the claims: {error}")))?;
    if pods.is_empty() {
        return terminal::print("No pod has a claim on devagent's devices.\n");
    }

    for pod in &pods {
        terminal::print(&format!("{}\n", text::printable(pod)))?;
    }
    Err(Code::Failed.because(format!(
        "{} could not end without devagent; delete the pods that have claims first",
        text::counted(pods.len(), "pod")
    )))
}

fn clean(nodes: &[String], release: Option<&str>) -> Result<()> {
    // `kubectl get nodes -o name` prints each name behind `node/`.
    let nodes = nodes
        .iter()
        .map(|name| name.strip_prefix("node/").unwrap_or(name).to_owned())
        .collect();

    let count = match release {
        Some(release) => runtime::block_on(kubernetes::clean_after(release))?.map_err(cannot_clean),
        None => runtime::block_on(kubernetes::clean(nodes))?.map_err(cannot_clean),
    }?;
    terminal::print(&format!("Cleaned {}.\n", text::counted(count, "Node")))
}

fn cannot_clean(error: impl std::error::Error) -> Failure {
    Code::Failed.because(format!("cannot clean the Nodes: {error}"))
}
