//! Writes an inventory or a grant in the language of one consumer. There is a module for each
//! consumer, and the kubelet's protocols are among them.
//!
//! Nothing here reads the machine.

pub mod atomic_file;
mod format;
mod formats;
pub mod kubernetes;
mod quote;
mod render;
mod settings;
mod shared;
#[cfg(test)]
mod testing;

pub use format::Format;
pub use formats::container::docker::arguments as docker_arguments;
pub use formats::container::hpc::{HpcLaunch, HpcRuntime};
pub use formats::htcondor::{RESOURCES as HTCONDOR_RESOURCES, resource_id as htcondor_id};
pub use quote::shell as shell_quote;
pub use render::{Body, EarlierTypes, Options, Output, RenderError, Subject};
pub use settings::Settings;
pub use settings::containers::{ContainerSettings, DriverFiles};
pub use shared::resources::device_classes;
pub use shared::turns;

/// Slurm's settings, and readers for its files and reports.
pub mod slurm {
    pub use crate::formats::slurm::cluster;
    pub use crate::formats::slurm::conf::{GresConf, GresDevice, comments};
    pub use crate::formats::slurm::definition::of as definition;
    pub use crate::formats::slurm::extra::{extra_with_summary, summary_in_extra};
    pub use crate::formats::slurm::form::nearest_form;
    pub use crate::formats::slurm::hostlist::{expand as expand_hostlist, fold as fold_hostlist};
    pub use crate::formats::slurm::isolation::{IsolationGap, confines_every_name};
    pub use crate::formats::slurm::job::{JobGres, gres_of_job, owner_of_job};
    pub use crate::formats::slurm::job_label::{JobLabel, label_of_job};
    pub use crate::formats::slurm::syntax::{node_of_host, setting};
    pub use crate::settings::slurm::{GresOverride, GresWord, SlurmSettings};
}

/// A node's report in a few hundred bytes, for a scheduler to keep.
pub mod summary {
    pub use crate::shared::summary::{LIMIT, SummaryError, decode, encode};
}
