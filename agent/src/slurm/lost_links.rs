//! The NICs that drain the node though the config does not require them: those that jobs are
//! granted, and whose link has been down for a while.

use std::time::{Duration, SystemTime};

use devagent_catalog::{Device, DeviceId, Inventory, place};

use crate::base::digest;
use crate::slurm::node::SlurmNode;

/// A link may be down for this long, as it is while it retrains.
const GRACE: Duration = Duration::from_secs(30);
/// A switch's reboot hits all of its nodes at once, and they must not call the controller together.
const MAX_JITTER_MILLIS: u64 = 15_000;

pub(super) fn overdue(inventory: &Inventory, node: &SlurmNode) -> Vec<DeviceId> {
    let now = node.host().now().time;
    let grace = grace_of(&node.name);
    let mut down = Vec::new();
    for device in &inventory.devices {
        if time_down(device, now).is_some_and(|time| time >= grace) {
            down.push(device.id.clone());
        }
    }

    if !down.is_empty() {
        let usual = place::usual_nics(&inventory.devices);
        down.retain(|id| usual.contains(id));
    }
    down
}

/// `None` for a link that is up, that never was, or that an operator has forgotten.
fn time_down(device: &Device, now: SystemTime) -> Option<Duration> {
    let since = device.nic.as_ref()?.lost_link?.since?;
    Some(now.duration_since(since).unwrap_or_default())
}

/// This follows from the node's name, so that the agent and the hooks agree on it.
fn grace_of(node: &str) -> Duration {
    let hash = u64::from_str_radix(&digest::of(node), 16).unwrap_or_default();
    GRACE + Duration::from_millis(hash % MAX_JITTER_MILLIS)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn the_nodes_of_one_switch_spread_their_drains() {
        let seconds = (1..=32)
            .map(|number| grace_of(&format!("node{number:03}")).as_secs())
            .collect_vec();
        assert!(seconds.iter().all(|seconds| (30..45).contains(seconds)));
        assert!(seconds.iter().unique().count() >= 10, "{seconds:?}");
    }
}
