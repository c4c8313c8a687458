//! NVIDIA's driver makes no nodes and raises no events, so user space has to do both jobs.

use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use devagent_catalog::{Inventory, Root, nvidia};
use rustix::fs::{major, minor};

use crate::failure::{Failure, cannot};

const DEADLINE: Duration = Duration::from_secs(5);

/// Has the host's `nvidia-modprobe` make missing nodes, as CUDA would. Returns whether any call succeeded.
pub fn create(root: &Root, calls: &[Vec<String>]) -> bool {
    let is_needed = root.is_live() && !calls.is_empty();
    let Some((program, folder)) = is_needed.then(|| nvidia::modprobe_path(root).zip(root.folder())).flatten() else {
        return false;
    };
    let deadline = Instant::now() + DEADLINE;
    let run = |arguments: &&Vec<String>| {
        let mut command = Command::new(if root.is_host() { program.as_str() } else { "/proc/self/exe" });
        if !root.is_host() {
            command.arg("internal-chroot").arg(folder).arg("--").arg(&program);
        }
        let Ok(mut child) = command.args(*arguments).stdin(Stdio::null()).stdout(Stdio::null()).spawn() else {
            return false;
        };
        while Instant::now() < deadline {
            match child.try_wait() {
                Ok(None) => thread::sleep(Duration::from_millis(2)),
                status => return status.is_ok_and(|status| status.is_some_and(|status| status.success())),
            }
        }
        thread::spawn(move || child.kill().and_then(|()| child.wait()));
        false
    };
    calls.iter().filter(run).count() > 0
}

/// Becomes a program of the host, whose files are at `root`.
pub fn exec_in(root: &Path, program: &Path, arguments: &[String]) -> Failure {
    let entered = rustix::process::chroot(root).and_then(|()| rustix::process::chdir("/"));
    entered
        .map_or_else(cannot("enter", root), |()| cannot("run", program)(Command::new(program).args(arguments).exec()))
}

/// Without a link in `/dev/char`, a systemd reload takes a node away from running containers.
pub fn link(root: &Root, inventory: &Inventory) -> io::Result<()> {
    let Some(folder) = root.locate("/dev/char").filter(|_| root.is_live()) else { return Ok(()) };
    for node in nvidia::unannounced_nodes(inventory) {
        let Some(found) =
            root.locate(node).and_then(|path| path.metadata().ok()).filter(|found| found.file_type().is_char_device())
        else {
            continue;
        };
        let (link, target) =
            (folder.join(format!("{}:{}", major(found.rdev()), minor(found.rdev()))), node.replacen("/dev", "..", 1));
        if fs::read_link(&link).ok().is_none_or(|old| old != Path::new(&target)) {
            fs::create_dir_all(&folder)?;
            fs::remove_file(&link).unwrap_or_default();
            symlink(target, link)?;
        }
    }
    Ok(())
}
