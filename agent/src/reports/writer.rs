//! Writes reports into the shared folder, and only into folders that no user can have chosen.

use std::cell::OnceCell;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::base::id::new_id;
use crate::base::process;
use crate::protocol::job_report::JobPart;
use crate::reports::acl;
use crate::reports::folder::Folder;
use crate::reports::layout::{self, INDEX, MAX_FILES, PRIVATE};

const OPEN: u32 = 0o755;
/// Everyone may pass through, but not see who has reports.
const UNLISTED: u32 = 0o711;
const CLOSED: u32 = 0o700;

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error("cannot write into {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} belongs to uid {uid}, so no report is written there", path.display())]
    Foreign { path: PathBuf, uid: u32 },
    #[error("{} has mode {mode:o}, so no report is written there", path.display())]
    TooOpen { path: PathBuf, mode: u32 },
    /// The report has been written even so.
    #[error("users cannot read their private reports, because no ACL can be set: {0}")]
    NoAcl(io::Error),
}

type Result<T> = std::result::Result<T, WriteError>;

pub fn failed_in(path: &Path) -> impl FnOnce(io::Error) -> WriteError {
    |cause| WriteError::Io {
        path: path.to_owned(),
        cause,
    }
}

pub struct Writer {
    pub top: Folder,
    /// Whose the files are that this process makes. With `root_squash`, they are not root's.
    owner_of_new_files: OnceCell<u32>,
}

impl Writer {
    /// The folder is never made, because its file system may just not be mounted yet.
    pub fn open(path: &Path) -> Result<Self> {
        let writer = Self {
            top: Folder::open_by_trusted_links(path).map_err(failed_in(path))?,
            owner_of_new_files: OnceCell::new(),
        };
        let status = writer.top.status().map_err(failed_in(path))?;
        writer.check_owner(&writer.top, status.st_uid)?;
        Ok(writer)
    }

    /// Makes a file and removes it again. Returns its owner.
    pub fn probe(&self) -> Result<u32> {
        if let Some(uid) = self.owner_of_new_files.get() {
            return Ok(*uid);
        }

        let name = format!(".probe-{}", new_id());
        let status = self.top.create(&name).and_then(|file| file.metadata());
        let removal = self.top.remove(&name);
        let uid = status.map_err(failed_in(&self.top.path))?.uid();
        removal.map_err(failed_in(&self.top.path))?;
        Ok(*self.owner_of_new_files.get_or_init(|| uid))
    }

    /// Tries what a private report needs.
    pub fn probe_acl(&self) -> Result<()> {
        self.users_folder(process::own_uid())
            .and_then(|folder| admit(&folder, process::own_uid()))
    }

    fn check_owner(&self, folder: &Folder, uid: u32) -> Result<()> {
        if uid == 0 || uid == process::own_uid() || uid == self.probe()? {
            return Ok(());
        }
        Err(WriteError::Foreign {
            path: folder.path.clone(),
            uid,
        })
    }

    /// Refuses a folder that a user has made, or may write into.
    pub fn check(&self, folder: &Folder) -> Result<()> {
        self.check_mode(folder, 0o022)
    }

    fn check_mode(&self, folder: &Folder, forbidden: u32) -> Result<()> {
        let status = folder.status().map_err(failed_in(&folder.path))?;
        self.check_owner(folder, status.st_uid)?;
        if status.st_mode & forbidden != 0 {
            return Err(WriteError::TooOpen {
                path: folder.path.clone(),
                mode: status.st_mode & 0o7777,
            });
        }
        Ok(())
    }

    fn enter(&self, parent: &Folder, name: &str, mode: u32) -> Result<Folder> {
        let folder = parent.make_child(name, mode).map_err(|cause| {
            // A link or a file is in the way.
            let is_taken = cause.kind() == ErrorKind::NotADirectory;
            let path = parent.path.join(name);
            failed_in(if is_taken { &path } else { &parent.path })(cause)
        })?;
        self.check_mode(&folder, if mode == CLOSED { 0o027 } else { 0o022 })?;
        Ok(folder)
    }

    /// Writing a part again changes nothing. `content` is its file.
    pub fn write(&self, part: &JobPart, content: &[u8], is_private: bool) -> Result<()> {
        if !is_private {
            return self.write_below(&self.top, part, content);
        }

        // A pod has no user, so only root reads its report.
        let uid = part.uid.unwrap_or(0);
        let private = self.enter(&self.top, PRIVATE, UNLISTED)?;
        let index = self.enter(&private, INDEX, CLOSED)?;
        let month = layout::month_of(part.end);
        let job = layout::job_word(&part.job);
        for id in [Some(job), layout::other_id(part)].into_iter().flatten() {
            self.place(&index, &month, &layout::owner(&id, uid), b"")?;
        }

        let folder = self.users_folder(uid)?;
        self.write_below(&folder, part, content)?;
        admit(&folder, uid)
    }

    fn users_folder(&self, uid: u32) -> Result<Folder> {
        let [group, user] = layout::of_user(uid);
        let private = self.enter(&self.top, PRIVATE, UNLISTED)?;
        let group = self.enter(&private, &group, UNLISTED)?;
        self.enter(&group, &user, CLOSED)
    }

    fn write_below(&self, tree: &Folder, part: &JobPart, content: &[u8]) -> Result<()> {
        let month = layout::month_of(part.end);
        if let Some(number) = layout::other_id(part) {
            let alias = layout::alias(&number, &layout::job_word(&part.job));
            self.place(tree, &month, &alias, b"")?;
        }
        self.place(tree, &month, &layout::report(part), content)
    }

    /// Puts a file into the first folder on its way that has room.
    fn place(&self, tree: &Folder, month: &str, name: &str, content: &[u8]) -> Result<()> {
        let mut folder = self.enter(tree, month, OPEN)?;
        for next in layout::overflow(name) {
            let entries = folder.list().map_err(failed_in(&folder.path))?;
            if entries.iter().any(|entry| entry.name == name) {
                return Ok(());
            }
            if entries.iter().filter(|entry| !entry.is_folder()).count() < MAX_FILES {
                break;
            }
            folder = self.enter(&folder, &next, OPEN)?;
        }
        put(&folder, name, content).map_err(failed_in(&folder.path))
    }
}

fn admit(folder: &Folder, uid: u32) -> Result<()> {
    let descriptor = folder.reopen().map_err(failed_in(&folder.path))?;
    acl::let_read(&descriptor, uid).map_err(WriteError::NoAcl)
}

/// No reader sees half of the file.
fn put(folder: &Folder, name: &str, content: &[u8]) -> io::Result<()> {
    // Many nodes may write the same empty file at once.
    if content.is_empty() {
        return match folder.create(name) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        };
    }

    // Only this node writes this report, so a draft that is there is from an earlier try.
    let draft = format!(".{name}.tmp");
    folder.remove(&draft)?;
    let mut file = folder.create(&draft)?;
    if let Err(error) = file.write_all(content).and_then(|()| file.sync_all()) {
        drop(file);
        folder.remove(&draft)?;
        return Err(error);
    }
    folder.rename(&draft, name)
}
