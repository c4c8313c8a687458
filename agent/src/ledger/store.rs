//! `ledger.json`. It is replaced before a lease is acknowledged, so it survives any kill. It is not synced to the disk,
//! because no lease outlives the boot.

use std::fs;
use std::path::{Path, PathBuf};

use super::Ledger;
use crate::failure::{Code, Result, cannot};
use crate::files::{self, Durability};
use crate::{process, versioned};

const VERSION: u32 = 1;

pub struct Store {
    path: PathBuf,
    boot: String,
    /// What the file holds.
    saved: Vec<u8>,
    may_write: bool,
}

impl Store {
    pub fn new(folder: &Path, boot: String) -> Self {
        Self { path: folder.join("ledger.json"), boot, saved: Vec::new(), may_write: true }
    }

    /// The file is replaced in one step, so looking needs no lock.
    pub fn read_only(folder: &Path, boot: String) -> Self {
        Self { may_write: false, ..Self::new(folder, boot) }
    }

    /// A damaged file stays where it is and stops all leasing, since it may list devices that are in use.
    pub fn load(&mut self) -> Result<Ledger> {
        let empty = Ledger { boot: self.boot.clone(), ..Ledger::default() };
        let Some(bytes) = files::read(&self.path)? else { return Ok(empty) };
        match versioned::decode::<Ledger>(&bytes, VERSION) {
            Ok(ledger) if ledger.boot == self.boot => {
                self.saved = bytes;
                Ok(ledger)
            }
            Ok(_) => Ok(empty),
            // A loss of power can cut the file short, and ends its leases too.
            Err(_) if self.is_older_than_boot() => {
                if self.may_write { fs::rename(&self.path, versioned::spare_name(&self.path)).map_err(cannot("set aside", &self.path))?; }
                Ok(empty)
            }
            Err(problem) => Err(Code::Failed.because(format!(
                "cannot use the ledger {}: {problem}. Nothing is leased until it is moved away, which ends the leases in it",
                self.path.display()
            ))),
        }
    }

    fn is_older_than_boot(&self) -> bool {
        let age =
            self.path.metadata().and_then(|file| file.modified()).ok().and_then(|modified| modified.elapsed().ok());
        age.is_some_and(|age| age > process::uptime())
    }

    pub fn save(&mut self, ledger: &mut Ledger) -> Result<()> {
        let queue = std::mem::take(&mut ledger.queue);
        ledger.queue = queue.iter().filter(|waiter| waiter.process.is_some()).cloned().collect();
        let bytes = versioned::encode(ledger, VERSION);
        ledger.queue = queue;
        if self.may_write && bytes != self.saved {
            files::replace(&self.path, &bytes, 0o600, Durability::Process)?;
            self.saved = bytes;
        }
        Ok(())
    }
}
