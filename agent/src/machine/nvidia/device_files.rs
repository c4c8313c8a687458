//! NVIDIA's driver makes no device files and raises no events, so user space has to do both jobs.

use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io};

use devagent_catalog::{Inventory, Root, nvidia};
use rustix::fs::{major, minor};

use crate::base::failure::{Failure, cannot};
use crate::base::program;

/// The time that all calls of `nvidia-modprobe` may take together.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Has the host's `nvidia-modprobe` make missing nodes, as CUDA would. Returns whether any call
/// succeeded.
pub fn create(root: &Root, calls: &[Vec<String>]) -> bool {
    if !root.is_live() || calls.is_empty() {
        return false;
    }
    let (Some(modprobe), Some(folder)) = (nvidia::modprobe_path(root), root.folder()) else {
        return false;
    };

    let deadline = Instant::now() + TIMEOUT;
    let mut any_succeeded = false;
    for arguments in calls {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            break;
        }

        let mut command = if root.is_host() {
            Command::new(&modprobe)
        } else {
            chroot_command(folder, &modprobe)
        };
        // What a failed call did not make is listed as missing, with the call that an operator can
        // try.
        match program::run(command.args(arguments), left) {
            Ok(output) if output.status.success() => any_succeeded = true,
            Ok(_) => {}
            Err(error) => tracing::debug!("{modprobe:?} has failed: {error}"),
        }
    }
    any_succeeded
}

/// A command that runs a program of the host through [`exec_in`].
pub fn chroot_command(root: &Path, program: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg("internal-chroot")
        .arg(root)
        .arg("--")
        .arg(program);
    command
}

/// Becomes a program of the host, whose files are at `root`. It returns only if that fails.
pub fn exec_in(root: &Path, program: &Path, arguments: &[String]) -> Failure {
    if let Err(error) = enter(root) {
        return cannot("enter", root)(error);
    }
    let error = Command::new(program).args(arguments).exec();
    cannot("run", program)(error)
}

fn enter(root: &Path) -> rustix::io::Result<()> {
    rustix::process::chroot(root)?;
    rustix::process::chdir("/")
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
