//! NVIDIA's driver makes no device files and raises no events, so user space has to do both jobs.

use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use devagent_catalog::{Inventory, Root, nvidia};
use rustix::fs::{major, minor};

use crate::base::program;
use crate::machine::host_program;

/// The time that all calls of `nvidia-modprobe` may take together.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Has the host's `nvidia-modprobe` make missing nodes, as CUDA would. Returns whether any call
/// succeeded.
pub fn create(root: &Root, calls: &[Vec<String>]) -> bool {
    if !root.is_live() || calls.is_empty() {
        return false;
    }
    let Some(modprobe) = nvidia::modprobe_path(root) else {
        return false;
    };

    let deadline = Instant::now() + TIMEOUT;
    let mut any_succeeded = false;
    for arguments in calls {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            break;
        }

        let Some(mut command) = host_program::command(root, &modprobe) else {
            break;
        };
        // What a failed call did not make is listed as missing, with the call that an operator can
        // try.
        match program::stdout_of(command.args(arguments), left) {
            Ok(_) => any_succeeded = true,
            Err(error) => tracing::debug!("{modprobe:?} has failed: {error}"),
        }
    }
    any_succeeded
}

/// Gives each node a link in `/dev/char`. Without one, a systemd reload takes the node away from
/// running containers.
pub fn link(root: &Root, inventory: &Inventory) -> io::Result<()> {
    if !root.is_live() {
        return Ok(());
    }
    let Some(folder) = root.locate("/dev/char") else {
        return Ok(());
    };

    for node in nvidia::unannounced_nodes(inventory) {
        let Some(number) = char_device_number(root, node) else {
            continue;
        };
        let link = folder.join(format!("{}:{}", major(number), minor(number)));
        let target = node.replacen("/dev", "..", 1);
        if fs::read_link(&link).is_ok_and(|old| old == Path::new(&target)) {
            continue;
        }

        fs::create_dir_all(&folder)?;
        // Usually there is no old link, and `symlink` reports any other trouble.
        let _ = fs::remove_file(&link);
        symlink(target, link)?;
    }
    Ok(())
}

/// `None` if the node is missing, or is no character device.
fn char_device_number(root: &Root, node: &str) -> Option<u64> {
    let metadata = root.locate(node)?.metadata().ok()?;
    if !metadata.file_type().is_char_device() {
        return None;
    }
    Some(metadata.rdev())
}
