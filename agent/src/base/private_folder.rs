//! A user's own folder on this node, for what commands keep where there is no agent.

use std::fmt::Display;
use std::fs::{DirBuilder, DirEntry};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::base::failure::{Code, Failure, Result, cannot};
use crate::base::{digest, files, process};

const PREFIX: &str = "devagent-";

/// The folder that holds all users' folders. It is not `$TMPDIR` or `$XDG_RUNTIME_DIR`, because
/// those differ between one user's jobs, and go away at logout.
pub fn parent() -> PathBuf {
    match std::env::var_os("DEVAGENT_LOCAL_DIR") {
        Some(folder) if !folder.is_empty() => PathBuf::from(folder),
        _ => PathBuf::from("/tmp"),
    }
}

/// Every user's folder of this name below `parent`, with the user's uid.
pub fn of_all_users(parent: &Path, name: &str) -> Vec<(u32, PathBuf)> {
    let mut folders = Vec::new();
    for entry in files::list_folder(parent) {
        let Some(uid) = uid_in_name(&entry, "") else {
            continue;
        };
        if entry
            .metadata()
            .is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == uid)
        {
            folders.push((uid, entry.path().join(with_boot_id(name))));
        }
    }
    folders
}

/// The file beside a user's folder in which the other users see what that user holds on the machine
/// of this name.
pub fn public_file(parent: &Path, uid: u32, name: &str) -> PathBuf {
    parent.join(format!("{PREFIX}{uid}{}", public_suffix(name)))
}

/// The [`public_file`] of every other user, with the uid that the file's name gives.
pub fn public_files_of_others(name: &str) -> Vec<(u32, PathBuf)> {
    let suffix = public_suffix(name);
    let mut found = Vec::new();
    for entry in files::list_folder(&parent()) {
        if let Some(uid) = uid_in_name(&entry, &suffix)
            && uid != process::own_uid()
        {
            found.push((uid, entry.path()));
        }
    }
    found.sort();
    found
}

/// The user's folder of this name, if it has been made.
pub fn find(name: &str) -> Result<Option<PathBuf>> {
    let path = path(name);
    if !path.exists() {
        return Ok(None);
    }
    check_private(&base())?;
    Ok(Some(path))
}

/// Makes the folder that holds the user's named folders. Its path is short enough for a socket.
pub fn make_base() -> Result<PathBuf> {
    create(base())
}

pub fn make(name: &str) -> Result<PathBuf> {
    make_base()?;
    create(path(name))
}

fn base() -> PathBuf {
    parent().join(format!("{PREFIX}{}", process::own_uid()))
}

fn path(name: &str) -> PathBuf {
    base().join(with_boot_id(name))
}

/// The boot's id is part of a name, so that nodes which share `/tmp` stay apart.
fn with_boot_id(name: &str) -> String {
    format!("{}-{name}", process::boot_id())
}

fn public_suffix(name: &str) -> String {
    format!("-{}.held", digest::of(&with_boot_id(name)))
}

/// The uid in a name that consists of the prefix, a uid and this suffix.
fn uid_in_name(entry: &DirEntry, suffix: &str) -> Option<u32> {
    let name = entry.file_name();
    let uid = name.to_str()?.strip_prefix(PREFIX)?.strip_suffix(suffix)?;
    uid.parse().ok()
}

fn create(folder: PathBuf) -> Result<PathBuf> {
    if let Err(error) = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)
        && error.kind() != ErrorKind::AlreadyExists
    {
        return Err(unusable(&folder, error));
    }
    check_private(&folder)?;
    Ok(folder)
}

fn check_private(folder: &Path) -> Result<()> {
    let metadata = folder.symlink_metadata().map_err(cannot("read", folder))?;
    if !metadata.is_dir() {
        return Err(unusable(folder, "it is not a folder"));
    }

    let owner = metadata.uid();
    if owner != process::own_uid() {
        return Err(unusable(folder, format!("it belongs to uid {owner}")));
    }

    let mode = metadata.mode() & 0o777;
    if mode & 0o077 != 0 {
        return Err(unusable(folder, format!("its mode is {mode:o}, not 700")));
    }
    Ok(())
}

fn unusable(folder: &Path, problem: impl Display) -> Failure {
    Code::Failed.because(format!(
        "cannot keep leases in {}: {problem}; DEVAGENT_LOCAL_DIR can name another parent folder",
        folder.display()
    ))
}
