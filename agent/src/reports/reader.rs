//! What the search for one job and the sum over all have in common: a report that cannot be read
//! costs only itself, and is counted and named.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use devagent_catalog::text;
use serde::Serialize;

use crate::base::process;
use crate::reports::file::Report;
use crate::reports::folder::{Entry, Folder};
use crate::reports::layout::{self, PRIVATE};

/// Beyond this many, the files that cannot be read are only counted.
const MAX_NAMED: usize = 1000;
/// A warning names this many.
const MAX_WARNINGS: usize = 20;
/// The user whom root usually becomes with `root_squash`.
const NOBODY: u32 = 65_534;

/// What a reader has left out.
#[derive(Debug, Default, Serialize)]
pub struct Omissions {
    pub unreadable_count: usize,
    pub unreadable: Vec<Unreadable>,
    /// The site keeps other users' reports from this one.
    pub own_only: bool,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Unreadable {
    pub path: String,
    pub reason: String,
}

impl Omissions {
    pub(super) fn add(&mut self, path: &Path, reason: impl Display) {
        self.unreadable_count += 1;
        if self.unreadable.len() < MAX_NAMED {
            self.unreadable.push(Unreadable {
                path: path.display().to_string(),
                reason: reason.to_string(),
            });
        }
    }

    /// What has gone was removed meanwhile, and so is not missed.
    fn add_error(&mut self, path: PathBuf, error: &io::Error) {
        if error.kind() != ErrorKind::NotFound {
            self.add(&path, error);
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.unreadable_count += other.unreadable_count;
        self.unreadable.extend(other.unreadable);
        self.unreadable.sort();
        self.unreadable.truncate(MAX_NAMED);
        self.own_only |= other.own_only;
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for Unreadable { path, reason } in self.unreadable.iter().take(MAX_WARNINGS) {
            warnings.push(format!("cannot read {path}: {reason}"));
        }
        if self.unreadable_count > 0 {
            let reports = text::counted(self.unreadable_count, "report");
            warnings.push(format!("{reports} could not be read and went uncounted"));
        }
        warnings
    }

    pub(super) fn enter(&mut self, parent: &Folder, name: &str) -> Option<Folder> {
        match parent.child(name) {
            Ok(folder) => Some(folder),
            Err(error) => {
                self.add_error(parent.path.join(name), &error);
                None
            }
        }
    }

    pub(super) fn list(&mut self, folder: &Folder) -> Vec<Entry> {
        folder.list().unwrap_or_else(|error| {
            self.add_error(folder.path.clone(), &error);
            Vec::new()
        })
    }

    /// Lists the folder that the reader was given. If everyone may write there, what other users
    /// have put into it is left out.
    pub(super) fn list_top(&mut self, top: &Folder) -> io::Result<Vec<Entry>> {
        let status = top.status()?;
        let mut entries = top.list()?;
        if status.st_mode & 0o002 == 0 {
            return Ok(entries);
        }

        let trusted = [0, NOBODY, status.st_uid, process::own_uid()];
        entries.retain(|entry| match top.status_of(&entry.name) {
            Ok(found) if !trusted.contains(&found.st_uid) => {
                let reason = format!("uid {} has put it there", found.st_uid);
                self.add(&top.path.join(&entry.name), reason);
                false
            }
            _ => true,
        });
        Ok(entries)
    }

    /// One user's private reports, if there are any.
    pub(super) fn enter_users_tree(&mut self, private: &Folder, uid: u32) -> Option<Folder> {
        let [group, user] = layout::of_user(uid);
        let group = self.enter(private, &group)?;
        self.enter(&group, &user)
    }

    pub(super) fn read<'a>(
        &mut self,
        folder: &Folder,
        entry: &Entry,
        buffer: &'a mut Vec<u8>,
    ) -> Option<Report<'a>> {
        let name = &entry.name;
        if !entry.is_file() {
            self.add(&folder.path.join(name), "it is not a plain file");
            return None;
        }
        if let Err(error) = folder.read(name, buffer) {
            self.add_error(folder.path.join(name), &error);
            return None;
        }

        match Report::verify(buffer) {
            Ok(report) => Some(report),
            Err(defect) => {
                self.add(&folder.path.join(name), defect);
                None
            }
        }
    }
}

pub fn is_private_folder(entry: &Entry) -> bool {
    entry.is_folder() && entry.name == PRIVATE
}

/// Only root can list the folders that have the private reports.
pub fn is_closed(folder: &Folder) -> bool {
    folder
        .reopen()
        .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}
