//! Reads from a Node's labels whether NVIDIA's GPU Operator needs the driver unused.

use std::collections::BTreeMap;

/// Before the operator's managers unload the driver or change a GPU's mode, they stop its clients
/// by changing these labels from `true` to a value such as `paused-for-mig-change`. The driver's
/// manager keeps any other value, and adds its own behind a `_`.
const DEPLOY_PREFIX: &str = "nvidia.com/gpu.deploy.";
const PAUSED: &str = "paused-for-";
const MIG_STATE: &str = "nvidia.com/mig.config.state";
/// The earlier states of an upgrade wait for jobs, whose GPUs must still be watched.
const UPGRADE_STATE: &str = "nvidia.com/gpu-driver-upgrade-state";

/// The first label that asks the driver's clients to let go, as `KEY=VALUE`.
pub(super) fn request(labels: &BTreeMap<String, String>) -> Option<String> {
    let (key, value) = labels.iter().find(|(key, value)| asks(key, value))?;
    Some(format!("{key}={value}"))
}

fn asks(key: &str, value: &str) -> bool {
    match key {
        MIG_STATE => matches!(value, "pending" | "rebooting"),
        UPGRADE_STATE => value == "pod-restart-required",
        _ => key.starts_with(DEPLOY_PREFIX) && value.contains(PAUSED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_labels_of_work_in_progress_ask() {
        let client = "nvidia.com/gpu.deploy.client";
        for (key, value, is_request) in [
            (client, "paused-for-driver-upgrade", true),
            (client, "mine_paused-for-driver-upgrade", true),
            (client, "paused-for-mig-change", true),
            (client, "true", false),
            (client, "false", false),
            ("nvidia.com/gpu.deploy.driver", "pre-installed", false),
            ("example.com/state", "paused-for-lunch", false),
            (MIG_STATE, "pending", true),
            (MIG_STATE, "rebooting", true),
            (MIG_STATE, "failed", false),
            (UPGRADE_STATE, "wait-for-jobs-required", false),
            (UPGRADE_STATE, "pod-restart-required", true),
            (UPGRADE_STATE, "validation-required", false),
            (UPGRADE_STATE, "upgrade-failed", false),
        ] {
            let labels = BTreeMap::from([(key.to_owned(), value.to_owned())]);
            assert_eq!(request(&labels).is_some(), is_request, "{key}={value}");
        }
    }
}
