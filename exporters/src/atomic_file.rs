//! Replaces a file so that a reader, a crash or a full disk never leaves half of one.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{CWD, RenameFlags, renameat_with};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Durability {
    /// Survives the process.
    Process,
    /// Survives a loss of power.
    Power,
}

/// Keeps the file's mode and owner. A new file gets `mode`. A link is followed, and a device or a pipe is written to.
pub fn replace(path: &Path, content: &[u8], mode: u32, durability: Durability) -> io::Result<()> {
    match path.metadata() {
        Ok(old) if !old.is_file() => fs::write(path, content),
        Ok(old) => write_and_rename(&path.canonicalize()?, content, old.mode(), Some(&old), durability),
        // If there is more to it than an absent file, writing fails for the same cause.
        Err(_) => write_and_rename(&std::path::absolute(path)?, content, mode, None, durability),
    }
}

/// For a folder such as `/tmp`, where another user could have put a link or a file of that name. It follows no link.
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
    // The readers of CDI and NFD folders pass over a name like this.
    let mut file = tempfile::Builder::new().prefix(".devagent-").suffix(".tmp").tempfile_in(folder)?;
    if let Some(old) = old {
        // Only root may give a file away. Anyone else who may replace it becomes its owner.
        let _ = fchown(file.as_file(), Some(old.uid()), Some(old.gid()));
    }
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.as_file_mut().write_all(content)?;

    if durability == Durability::Power {
        file.as_file().sync_all()?;
        file.persist(path)?;
        return File::open(folder)?.sync_all();
    }
    // ext4 writes a file out when a plain rename replaces another, which would add a millisecond to every lease.
    if renameat_with(CWD, file.path(), CWD, path, RenameFlags::EXCHANGE).is_err() {
        file.persist(path)?;
    }
    Ok(())
}
