//! The GPUDirect paths of a node, for the commands that show them.

use devagent_catalog::gpudirect::{self, Path};
use devagent_catalog::{Inventory, read_settings};

use crate::base::failure::Result;
use crate::cli::values::open_machine;
use crate::client::backend::Backend;
use crate::config::global::Global;

/// The paths of the usable GPUs.
pub fn all(inventory: &Inventory) -> Vec<Path<'_>> {
    let usable = inventory.devices.iter().filter(|device| device.usable());
    usable
        .flat_map(|gpu| gpudirect::paths(gpu, &inventory.devices))
        .collect()
}

/// Has root read for itself what the agent could not, which lacks `CAP_SYS_ADMIN`.
pub fn complete(global: &Global, backend: &Backend, inventory: Inventory) -> Result<Inventory> {
    let can_read_more =
        matches!(backend, Backend::Agent(_)) && rustix::process::geteuid().is_root();
    if !can_read_more || all(&inventory).iter().all(|path| path.unknowns.is_empty()) {
        return Ok(inventory);
    }

    // An agent may serve a recording that this command was not given.
    let root = open_machine(global)?.root;
    if root.is_live() == inventory.node.recorded {
        return Ok(inventory);
    }
    Ok(read_settings(&root, inventory))
}
