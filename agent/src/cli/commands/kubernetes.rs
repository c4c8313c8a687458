//! `kubernetes`: what an operator does to the cluster.

use clap::Subcommand;
use devagent_catalog::text;
use devagent_exporters::kubernetes;

use crate::base::failure::{Code, Result};
use crate::base::runtime;
use crate::cli::terminal;

#[derive(Debug, Subcommand)]
pub enum Kubernetes {
    /// Remove the labels, summary, condition and taint that agents have left on Nodes. Stop the
    /// agents first
    Clean {
        /// Only these Nodes
        #[arg(value_name = "NODE")]
        nodes: Vec<String>,
    },
}

impl Kubernetes {
    pub fn execute(self) -> Result<()> {
        let Self::Clean { nodes } = self;
        // `kubectl get nodes -o name` prints each name behind `node/`.
        let nodes = nodes
            .iter()
            .map(|name| name.strip_prefix("node/").unwrap_or(name).to_owned())
            .collect();

        let count = runtime::block_on(kubernetes::clean(nodes))?
            .map_err(|error| Code::Failed.because(format!("cannot clean the Nodes: {error}")))?;
        terminal::print(&format!("Cleaned {}.\n", text::counted(count, "Node")))
    }
}
