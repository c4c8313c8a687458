//! Follows which of the kubelet's calls are for one container, since no call names it.
//!
//! The kubelet admits one container at a time, and allocates each of its resources once. After the
//! last of them, it replaces its checkpoint file. Only that file's metadata is read here.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use devagent_catalog::DeviceId;
use tokio::time::Instant;

const CHECKPOINT_FILE: &str = "kubelet_internal_checkpoint";
/// An admission that fails half way writes no checkpoint, so it is forgotten after this long.
const TIMEOUT: Duration = Duration::from_secs(5);

/// What tells one checkpoint from the next.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Checkpoint {
    inode: u64,
    length: u64,
    modified: SystemTime,
}

/// When one of the kubelet's calls came.
#[derive(Clone, Copy)]
pub(super) struct Call {
    time: Instant,
    /// `None` if it cannot be read. A container then ends only when a resource is repeated, or by
    /// the timeout.
    checkpoint: Option<Checkpoint>,
}

impl Call {
    pub async fn now(plugin_folder: &Path) -> Self {
        let checkpoint = match read_checkpoint(&plugin_folder.join(CHECKPOINT_FILE)).await {
            Ok(checkpoint) => Some(checkpoint),
            Err(error) => {
                tracing::debug!("cannot look at the kubelet's checkpoint: {error}");
                None
            }
        };
        Self {
            time: Instant::now(),
            checkpoint,
        }
    }
}

async fn read_checkpoint(path: &Path) -> std::io::Result<Checkpoint> {
    let metadata = tokio::fs::metadata(path).await?;
    Ok(Checkpoint {
        inode: metadata.ino(),
        length: metadata.len(),
        modified: metadata.modified()?,
    })
}

/// What the last container has been allocated.
#[derive(Default)]
pub(super) struct Admission {
    last_call: Option<Call>,
    resources: Vec<String>,
    devices: Vec<DeviceId>,
}

impl Admission {
    /// The devices that the container which now asks for `resource` already has.
    pub fn devices(&self, resource: &str, call: Call) -> &[DeviceId] {
        if self.is_same_container(resource, call) {
            &self.devices
        } else {
            &[]
        }
    }

    pub fn add(&mut self, resource: &str, devices: Vec<DeviceId>, call: Call) {
        if !self.is_same_container(resource, call) {
            *self = Self::default();
        }
        self.last_call = Some(call);
        self.resources.push(resource.to_owned());
        self.devices.extend(devices);
    }

    fn is_same_container(&self, resource: &str, call: Call) -> bool {
        let Some(last) = self.last_call else {
            return false;
        };
        last.checkpoint == call.checkpoint
            && call.time.duration_since(last.time) < TIMEOUT
            && !self.resources.iter().any(|other| other == resource)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::inventory_of;

    #[test]
    fn a_container_ends_with_a_checkpoint_a_repeated_resource_or_a_pause() {
        let start = Instant::now();
        let call = |inode: u64, seconds: u64| Call {
            time: start + Duration::from_secs(seconds),
            checkpoint: Some(Checkpoint {
                inode,
                length: 100,
                modified: SystemTime::UNIX_EPOCH,
            }),
        };
        let gpus = vec![inventory_of("h100").devices.remove(0).id];

        let mut admission = Admission::default();
        admission.add("gpu", gpus.clone(), call(1, 0));
        admission.add("group", Vec::new(), call(1, 0));
        assert_eq!(admission.devices("nic", call(1, 0)), gpus);
        assert_eq!(admission.devices("nic", call(2, 0)), []);
        assert_eq!(admission.devices("gpu", call(1, 0)), []);
        assert_eq!(admission.devices("nic", call(1, 5)), []);

        admission.add("pool", Vec::new(), call(2, 0));
        assert_eq!(admission.devices("nic", call(2, 0)), []);
    }
}
