//! Slurm's files for a whole cluster, from its nodes' reports.

mod members;
mod nodes;
#[cfg(test)]
mod tests;
mod topology;

pub use members::{ClusterFile, LeftOut};
pub use nodes::{gres_conf, node_lines};
pub use topology::{topology_conf, topology_yaml, tree_conf};
