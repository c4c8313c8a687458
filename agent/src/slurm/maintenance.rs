//! What a repair asks of the controller about this node. Nothing here clears or replaces an
//! administrator's drain or reason.

use devagent_catalog::{DeviceId, Inventory, Root};
use itertools::Itertools;

use crate::base::failure::Result;
use crate::base::process::Variables;
use crate::config::keys::Config;
use crate::slurm::drain::{self, NodeState};
use crate::slurm::node::SlurmNode;
use crate::slurm::tools::TIMEOUT;
use crate::slurm::{gres, host, report, slurmd};

const NOT_DRAINED: &str = "the Slurm node is not drained";
/// The gres that give out parts of a GPU.
const SHARES: [&str; 2] = ["shard", "mps"];

/// Whether Slurm may start jobs on this machine, now or once slurmd has started.
pub fn is_slurm_node(root: &Root, config: &Config, inventory: &Inventory) -> bool {
    if root.is_replay() {
        return false;
    }
    config.has_slurm(root)
        || gres::slurm_owns_devices(inventory)
        || (root.is_live() && slurmd::find(&*host::real()).is_some())
}

/// Why Slurm has, or may yet give, a job one of these devices. A job that has no process on the node
/// is known only to the controller.
pub fn why_in_use(
    node: &SlurmNode,
    devices: &[DeviceId],
    inventory: &Inventory,
) -> Result<Option<String>> {
    let all = node.gres(inventory, &Variables::new());
    let mut listed = all.iter().filter_map(|gres| gres.device);
    if !listed.any(|device| devices.contains(&device.id)) {
        return Ok(None);
    }

    let state = NodeState::ask(node)?;
    if !state.is_out() {
        return Ok(Some(NOT_DRAINED.to_owned()));
    }

    // A suspended job leaves the node idle.
    for job in drain::jobs_on(node)? {
        let indices = report::ask(node, job, TIMEOUT)?.indices;
        for name in indices.iter().map(|(name, _)| name).unique() {
            let named = all.iter().filter(|gres| gres.name == *name).collect_vec();
            let indices = report::indices_named(&indices, name);
            let held = gres::devices_at(inventory, node, &named, &indices);
            if SHARES.contains(&name.as_str()) || held.iter().any(|it| devices.contains(&it.id)) {
                return Ok(Some(format!("job {job} has a device that this would hit")));
            }
        }
    }
    Ok(None)
}

/// An administrator who has drained the node may be at work on it, so only a person reboots it.
pub fn why_no_reboot(node: &SlurmNode, is_asked: bool) -> Result<Option<String>> {
    let state = NodeState::ask(node)?;
    let reason = if slurmd::find(node.host()).is_none() {
        "slurmd is not running"
    } else if !state.is_drained() {
        NOT_DRAINED
    } else if !state.has_own_reason() && !is_asked {
        "an administrator has drained the Slurm node"
    } else if state.has_jobs() || !drain::jobs_on(node)?.is_empty() {
        // A suspended job leaves the node idle.
        "the Slurm node still has jobs"
    } else {
        return Ok(None);
    };
    Ok(Some(reason.to_owned()))
}

/// With `ASAP` or `nextstate`, Slurm would lift the drain before any test, and with `reason` it
/// would replace an administrator's.
pub fn reboot(node: &SlurmNode) -> Result<()> {
    if !NodeState::ask(node)?.is_rebooting() {
        node.tools
            .run("scontrol", &["reboot", &node.name], TIMEOUT)?;
    }
    Ok(())
}

/// Slurm marks a node down that takes longer than `ResumeTimeout` to reboot, and the end of the drain
/// leaves it so. Returns false while it is too early to mend that.
pub fn resume_after_reboot(node: &SlurmNode) -> Result<bool> {
    let state = NodeState::ask(node)?;
    if !state.is_out() || !state.has_own_reason() {
        return Ok(true);
    }
    // A node that is resumed before slurmd has registered counts as rebooted unexpectedly.
    let is_back =
        !state.is_silent() && !state.is_rebooting() && slurmd::find(node.host()).is_some();
    if state.awaits_reboot() {
        // The repair has given its reboot up, and the node no longer has its turn.
        node.tools
            .run("scontrol", &["cancel_reboot", &node.name], TIMEOUT)?;
    }
    if state.is_drained() || !is_back {
        return Ok(false);
    }
    node.tools.update_node(&node.name, &["state=resume"])?;
    Ok(true)
}
