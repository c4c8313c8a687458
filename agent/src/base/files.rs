//! Reads, replaces and locks files, with errors that name them.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use devagent_exporters::atomic_file;
pub use devagent_exporters::atomic_file::Durability;
use rustix::fs::{Mode, OFlags};

use crate::base::failure::{Result, cannot};

/// Replaces a file atomically, keeping its mode and owner. A new file gets `mode`. A link is followed.
pub fn replace(path: &Path, content: &[u8], mode: u32, durability: Durability) -> Result<()> {
    atomic_file::replace(path, content, mode, durability).map_err(cannot("write", path))
}

/// Replaces a file in a folder such as `/tmp`, where another user could have put a link or a file of that name.
pub fn replace_in_shared_folder(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    atomic_file::replace_in_shared_folder(path, content, mode).map_err(cannot("write", path))
}

/// A file's content, or `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(cannot("read", path)),
    }
}

/// As [`read`], for a path that another user controls. It must be a plain file of that user, of at most `limit` bytes.
pub fn read_users_file(path: &Path, uid: u32, limit: u64) -> Result<Option<Vec<u8>>> {
    let read = || -> io::Result<Vec<u8>> {
        let file =
            File::from(rustix::fs::open(path, OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
        let found = file.metadata()?;
        if !found.is_file() || found.uid() != uid || found.len() > limit {
            return Err(io::Error::other(format!(
                "it is not a plain file of uid {uid} with at most {} MiB",
                limit >> 20
            )));
        }
        let mut bytes = Vec::new();
        file.take(limit).read_to_end(&mut bytes).map(|_| bytes)
    };
    match read() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(cannot("read", path)),
    }
}

/// Sets the mode of a file, if there is one.
pub fn set_mode(path: &Path, mode: u32) -> Result<()> {
    match fs::set_permissions(path, Permissions::from_mode(mode)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.map_err(cannot("set the mode of", path)),
    }
}

/// Removes a file, if there is one.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.map_err(cannot("remove", path)),
    }
}

/// Takes an exclusive lock that lasts as long as the file is open. `waiting` is called if another process has it.
pub fn lock(path: &Path, waiting: impl FnOnce()) -> Result<File> {
    let file = File::options().create(true).append(true).mode(0o600).open(path).map_err(cannot("open", path))?;
    if file.try_lock().is_err() {
        waiting();
        file.lock().map_err(cannot("lock", path))?;
    }
    Ok(file)
}
