//! Finds a vendor's program for a reset. A pod's image has none, so there it is the host's.

use std::env;
use std::process::Command;

use devagent_catalog::Root;

use crate::base::executable;
use crate::machine::host_program;

/// Where a vendor's program may be that is not on the `PATH`.
const VENDORS_FOLDERS: &str = "/opt/rocm/bin";
/// The root that a host's program needs, and its folder under that root. The GPU Operator's driver
/// container is a root of its own.
const HOSTS_FOLDERS: [(&str, &str); 5] = [
    ("", "/usr/bin"),
    ("", "/usr/local/bin"),
    ("", "/opt/rocm/bin"),
    ("", "/home/kubernetes/bin/nvidia/bin"),
    ("/run/nvidia/driver", "/usr/bin"),
];

/// `None` if the node has no such program.
pub(super) fn command(name: &str, root: &Root) -> Option<Command> {
    let mut folders = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    folders.push(format!(":{VENDORS_FOLDERS}"));
    if let Ok(path) = executable::find(name.as_ref(), Some(&folders)) {
        return Some(Command::new(path));
    }
    if root.is_host() {
        return None;
    }

    for (its_root, folder) in HOSTS_FOLDERS {
        let program = format!("{folder}/{name}");
        if root.exists(&format!("{its_root}{program}")) {
            return Some(host_program::command_in(&root.locate(its_root)?, &program));
        }
    }
    None
}
