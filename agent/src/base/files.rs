//! Reads, replaces and locks files, with errors that name them.

use std::fs::{self, DirEntry, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use devagent_exporters::atomic_file;
pub use devagent_exporters::atomic_file::Durability;
use rustix::fs::{Mode, OFlags};

use crate::base::failure::{Result, cannot};

/// Replaces a file atomically, keeping its mode and owner. A new file gets `mode`. A link is
/// followed.
pub fn replace(path: &Path, content: &[u8], mode: u32, durability: Durability) -> Result<()> {
    atomic_file::replace(path, content, mode, durability).map_err(cannot("write", path))
}

/// Replaces a file in a folder such as `/tmp`, where another user could have put a link or a file
/// of that name.
pub fn replace_in_shared_folder(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    atomic_file::replace_in_shared_folder(path, content, mode).map_err(cannot("write", path))
}

/// A file's content, or `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(cannot("read", path)(error)),
    }
}

/// Like [`read`], for a path that another user controls. The path must name a plain file of that
/// user, of at most `limit` bytes.
pub fn read_users_file(path: &Path, uid: u32, limit: u64) -> Result<Option<Vec<u8>>> {
    match read_plain_file(path, uid, limit) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(cannot("read", path)(error)),
    }
}

fn read_plain_file(path: &Path, uid: u32, limit: u64) -> io::Result<Vec<u8>> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);

    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.uid() != uid || metadata.len() > limit {
        return Err(io::Error::other(format!(
            "it is not a plain file of uid {uid} with at most {} MiB",
            limit >> 20
        )));
    }

    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A folder's entries, as far as they can be read. What cannot be read is logged.
pub fn list_folder(folder: &Path) -> impl Iterator<Item = DirEntry> {
    let listing = fs::read_dir(folder)
        .inspect_err(|error| tracing::debug!("cannot list {folder:?}: {error}"));
    listing.into_iter().flatten().filter_map(move |entry| {
        entry
            .inspect_err(|error| tracing::debug!("cannot list all of {folder:?}: {error}"))
            .ok()
    })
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

/// Takes an exclusive lock that lasts as long as the file is open. `on_wait` is called first if
/// another process has the lock.
pub fn lock(path: &Path, on_wait: impl FnOnce()) -> Result<File> {
    let file = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
        .map_err(cannot("open", path))?;
    if file.try_lock().is_err() {
        on_wait();
        file.lock().map_err(cannot("lock", path))?;
    }
    Ok(file)
}
