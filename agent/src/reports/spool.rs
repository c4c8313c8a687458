//! The reports that wait on the node's own disk for the shared folder.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::base::failure::{Code, Result, cannot};
use crate::base::files::{self, Durability};
use crate::protocol::job_report::JobPart;
use crate::reports::file;
use crate::reports::layout::{self, EXTENSION};

/// Keeps a shared folder that is gone for good from filling the node's disk.
const MAX_REPORTS: usize = 50_000;

pub struct Spool {
    pub folder: PathBuf,
    /// How many more reports surely fit. The folder is counted only when this is 0.
    room: usize,
}

impl Spool {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            folder: state_dir.join("reports"),
            room: 0,
        }
    }

    pub fn add(&mut self, part: &JobPart) -> Result<()> {
        if self.room == 0 {
            self.room = MAX_REPORTS.saturating_sub(self.count());
        }
        if self.room == 0 {
            let folder = self.folder.display();
            return Err(Code::Limit.because(format!("{MAX_REPORTS} already wait in {folder}")));
        }

        make_folder(&self.folder)?;
        let content = file::encode(part).map_err(|error| Code::Failed.because(error))?;
        let path = self.folder.join(layout::report(part));
        files::replace(&path, content.as_bytes(), 0o600, Durability::Process)?;
        self.room -= 1;
        Ok(())
    }

    fn count(&self) -> usize {
        files::list_folder(&self.folder)
            .filter(|entry| entry.file_name().to_string_lossy().ends_with(EXTENSION))
            .count()
    }
}

pub(super) fn make_folder(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .map_err(cannot("create", path))
}
