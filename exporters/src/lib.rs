//! An inventory or a grant in the language of one consumer: a module for each, the kubelet's protocols included.
//!
//! Nothing here reads the machine.

mod container;
mod ctest;
mod flux;
mod format;
pub mod kubernetes;
mod quote;
mod settings;
mod shell;
pub mod slurm;
mod torchx;

pub use container::docker::arguments as docker_arguments;
pub use format::{Body, Format, Options, Output, RenderError, Subject};
pub use quote::shell as shell_quote;
pub use settings::{ContainerSettings, DriverFiles, Settings};

/// The domain of labels, CDI kinds and the DRA driver.
const DOMAIN: &str = "devagent.io";
