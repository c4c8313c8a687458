//! A second copy of a ledger. It stands in for the first when that is damaged, and shows other
//! users what is held.

use std::path::{Path, PathBuf};

use crate::base::failure::{Code, Result};
use crate::base::files;
use crate::base::journal::{Edits, Journal, journal_path, raw};
use crate::leases::format;

const AGENTS_FILE: &str = "ledger.copy.json";

pub struct LedgerCopy {
    path: PathBuf,
    kind: Kind,
}

enum Kind {
    Whole(WholeCopy),
    Public(PublicCopy),
}

/// The agent's copy. It has every change, at the same small cost as the ledger itself.
struct WholeCopy {
    /// `None` until the copy has been written in full.
    journal: Option<Journal>,
    mode: u32,
}

/// A user's copy. It has only the leases and the standing, in one file that anyone may read.
struct PublicCopy {
    is_current: bool,
}

impl LedgerCopy {
    pub fn of_agent(state_dir: &Path) -> Self {
        Self {
            path: state_dir.join(AGENTS_FILE),
            kind: Kind::Whole(WholeCopy {
                journal: None,
                mode: 0o600,
            }),
        }
    }

    pub fn of_user(path: PathBuf) -> Self {
        let is_current = path.exists();
        Self {
            path,
            kind: Kind::Public(PublicCopy { is_current }),
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether anyone could have made a file of the copy's name.
    pub(super) fn is_in_shared_folder(&self) -> bool {
        matches!(self.kind, Kind::Public(_))
    }

    pub(super) fn set_mode(&mut self, mode: u32) -> Result<()> {
        match &mut self.kind {
            Kind::Whole(copy) => copy.set_mode(mode),
            Kind::Public(_) => Ok(()),
        }
    }

    /// Makes the next [`Self::update`] write the copy in full.
    pub(super) fn invalidate(&mut self) {
        match &mut self.kind {
            Kind::Whole(copy) => copy.journal = None,
            Kind::Public(copy) => copy.is_current = false,
        }
    }

    /// Applies the edits that `original` has just saved.
    pub(super) fn update(&mut self, original: &Journal, edits: &Edits) -> Result<()> {
        match &mut self.kind {
            Kind::Whole(copy) => copy.update(&self.path, original, edits),
            Kind::Public(copy) => copy.update(&self.path, original, edits),
        }
    }
}

impl WholeCopy {
    fn set_mode(&mut self, mode: u32) -> Result<()> {
        if let Some(journal) = &mut self.journal
            && self.mode != mode
        {
            journal.set_mode(mode)?;
        }
        self.mode = mode;
        Ok(())
    }

    fn update(&mut self, path: &Path, original: &Journal, edits: &Edits) -> Result<()> {
        let result = match &mut self.journal {
            Some(journal) => journal.write(edits),
            None => self.write_in_full(path, original),
        };
        if result.is_err() {
            // A copy that is behind must not be trusted. Without its journal, no reader accepts it.
            self.journal = None;
            files::remove(&journal_path(path))?;
        }
        result
    }

    fn write_in_full(&mut self, path: &Path, original: &Journal) -> Result<()> {
        let mut journal = Journal::new(path.to_owned(), original.entries().clone());
        journal.set_mode(self.mode)?;
        journal.write(&Edits::new())?;
        self.journal = Some(journal);
        Ok(())
    }
}

impl PublicCopy {
    fn update(&mut self, path: &Path, original: &Journal, edits: &Edits) -> Result<()> {
        if self.is_current && !format::has_public_edit(edits) {
            return Ok(());
        }
        let result = write_public(path, original);
        self.is_current = result.is_ok();
        result
    }
}

fn write_public(path: &Path, original: &Journal) -> Result<()> {
    let public =
        format::public_part(original.entries()).map_err(|error| Code::Failed.because(error))?;
    match public {
        Some(entries) => {
            files::replace_in_shared_folder(path, raw(&entries).get().as_bytes(), 0o644)
        }
        None => files::remove(path),
    }
}
