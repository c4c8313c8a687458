//! What the caller's container runtime would do by itself: its options, its config and the
//! variables that it obeys.

pub mod apptainer;
mod apptainer_conf;
mod apptainer_folders;
pub mod options;
pub mod vendor_runtime;
