//! Slurm's formats, and readers for its files and reports.
//!
//! `gres`, `slurm-node` and `slurm-dynamic` come from one [`model`], and so always agree.

mod affinity;
pub mod cluster;
pub(crate) mod conf;
pub(crate) mod definition;
mod earlier;
mod entries;
pub(crate) mod extra;
pub(crate) mod form;
mod gres;
mod harm;
pub(crate) mod hostlist;
pub(crate) mod isolation;
pub(crate) mod job;
pub(crate) mod job_label;
mod model;
mod node;
mod place;
pub(crate) mod syntax;
mod types;

pub(crate) use gres::gres_conf;
pub(crate) use node::{dynamic_conf, node_lines};
