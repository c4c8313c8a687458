//! Whether this process may open a device file.

use std::path::Path;

use rustix::fs::{Access, access};
use rustix::io::Errno;

/// What keeps this process from opening a device file for reading and writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// A device cgroup, or a BPF program on one.
    Cgroup,
    /// The file's owner and mode.
    Permission,
    Absent,
}

impl Barrier {
    /// Finds the barrier, if there is one. This asks with `access`, which never enters the driver,
    /// and which a device cgroup answers with `EPERM`.
    pub fn of(file: &Path) -> Option<Self> {
        match access(file, Access::READ_OK | Access::WRITE_OK) {
            Ok(()) => None,
            Err(Errno::PERM) => Some(Self::Cgroup),
            Err(Errno::ACCESS) => Some(Self::Permission),
            Err(Errno::NOENT) => Some(Self::Absent),
            Err(error) => {
                tracing::debug!(?file, "cannot tell whether it may be opened: {error}");
                None
            }
        }
    }

    /// Like [`Self::of`], for an absolute path of the machine whose files are under `root`.
    pub fn under(root: &Path, file: &str) -> Option<Self> {
        Self::of(&root.join(file.trim_start_matches('/')))
    }
}
