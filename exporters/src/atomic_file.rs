//! Replaces a file so that a reader, a crash or a full disk never leaves half of one.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{CWD, RenameFlags, renameat_with};

/// What the new content must survive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Durability {
    /// The end of the process that wrote it.
    Process,
    /// A loss of power.
    Power,
}

/// Replaces a file, and keeps its mode and owner. A new file gets `mode`. A link is followed, and a
/// device or a pipe is written to in place.
pub fn replace(path: &Path, content: &[u8], mode: u32, durability: Durability) -> io::Result<()> {
    let Ok(old) = path.metadata() else {
        // The file is probably absent. If the error had another cause, the write reports it.
        return write_and_rename(&std::path::absolute(path)?, content, mode, None, durability);
    };
    if !old.is_file() {
        return fs::write(path, content);
    }
    // The file may have been removed just now.
    let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    write_and_rename(&target, content, old.mode(), Some(&old), durability)
}

/// Replaces a file without following a link. This is for a folder such as `/tmp`, where another
/// user could have put a link or a file of that name.
pub fn replace_in_shared_folder(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    write_and_rename(path, content, mode, None, Durability::Process)
}

fn write_and_rename(
    path: &Path,
    content: &[u8],
    mode: u32,
    old: Option<&Metadata>,
    durability: Durability,
) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    // The error for a missing folder would otherwise name the temporary file.
    folder.metadata()?;

    // The readers of CDI and NFD folders ignore a file with a name like this.
    let mut file = tempfile::Builder::new()
        .prefix(".devagent-")
        .suffix(".tmp")
        .tempfile_in(folder)?;
    if let Some(old) = old
        && let Err(error) = fchown(file.as_file(), Some(old.uid()), Some(old.gid()))
    {
        // Only root may give a file away. Anyone else who may replace it becomes its owner.
        tracing::debug!("cannot keep the owner of {path:?}: {error}");
    }
    file.as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    file.as_file_mut().write_all(content)?;

    if durability == Durability::Power {
        file.as_file().sync_all()?;
        file.persist(path)?;
        return File::open(folder)?.sync_all();
    }

    // ext4 writes a file out when a plain rename replaces another, which would add a millisecond to
    // every lease. An exchange avoids that, but fails if there is no old file or the file system
    // does not support it.
    if renameat_with(CWD, file.path(), CWD, path, RenameFlags::EXCHANGE).is_err() {
        file.persist(path)?;
    }
    Ok(())
}
