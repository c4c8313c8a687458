//! Finds the host's `libcuda` for the DaemonSet's container, whose image has none.

use std::env;
use std::path::{Path, PathBuf};

use devagent_catalog::{Device, Family, Inventory};

/// The container's memory limit in MiB, which the chart sets.
const LIMIT_VARIABLE: &str = "DEVAGENT_MEMORY_LIMIT";
/// What the agent may take of it, and what the test of each GPU may.
const SHARE_MIB: usize = 512;

/// `None` leaves the search to the loader. It fails where the tests of these devices could pass the
/// memory limit, at which the kernel ends the agent too.
pub fn libcuda(
    root: Option<&Path>,
    inventory: &Inventory,
    devices: &[&Device],
) -> Result<Option<PathBuf>, String> {
    let (Some(root), Ok(limit)) = (root, env::var(LIMIT_VARIABLE)) else {
        return Ok(None);
    };
    let files = inventory.node.driver_files.get(&Family::Nvidia);
    let mut files = files.into_iter().flatten();
    let Some(library) = files.find(|file| file.container.ends_with("/libcuda.so.1")) else {
        return Ok(None);
    };

    let gpus = devices.iter().filter(|it| it.family == Family::Nvidia);
    let needed = SHARE_MIB * (gpus.count() + 1);
    if !limit.parse().is_ok_and(|limit: usize| limit >= needed) {
        return Err(format!(
            "the pod's memory limit is {limit} MiB, and the tests need {needed}"
        ));
    }
    Ok(Some(root.join(library.host.trim_start_matches('/'))))
}
