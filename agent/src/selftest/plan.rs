//! What one `devagent test` is to do.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use devagent_catalog::{Inventory, TestLevel, TestLibrary};

use crate::config::keys::Config;

pub struct Plan<'a> {
    pub level: TestLevel,
    /// All of the node's devices, with their holders.
    pub inventory: &'a Inventory,
    pub config: &'a Config,
    /// The libraries that are to be loaded in place of the usual ones.
    pub libraries: HashMap<TestLibrary, PathBuf>,
    /// What [`super::in_pod::libcuda`] says.
    pub hosts_libcuda: Result<Option<PathBuf>, String>,
    /// Once this is set, the tests end with no result.
    pub cancel: &'a AtomicBool,
    pub progress: &'a (dyn Fn(Progress<'_>) + Sync),
}

/// How far a run has come. Each stage is one test, on all the devices that have it.
#[derive(Clone, Copy)]
pub struct Progress<'a> {
    pub test: &'a str,
    /// From 0.
    pub stage: usize,
    pub stages: usize,
    /// How much of the stage is done, from 0 to 1.
    pub share: f64,
}
