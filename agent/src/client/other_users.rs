//! The leases that other users hold without an agent, as their public files show them.
//!
//! No lock is common to all users, since any one of them could keep it. Each writes its own file
//! and then reads the others' again, so of two that have chosen one device, at least one sees the
//! other and gives way.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::base::{digest, private_folder};
use crate::leases::ledger::state::Ledger;
use crate::leases::store;
use crate::machine::host::Machine;

pub(super) struct OtherUsers {
    /// Each user's uid and public file.
    files: Vec<(u32, PathBuf)>,
    boot: String,
}

/// When a file was last changed.
#[derive(PartialEq)]
pub(super) struct ChangeTime {
    seconds: i64,
    nanoseconds: i64,
}

impl OtherUsers {
    pub fn find(machine: &Machine) -> Self {
        Self {
            files: private_folder::public_files_of_others(&digest::of(&machine.key)),
            boot: machine.boot(),
        }
    }

    /// Each user's uid and ledger.
    pub fn ledgers(&self) -> impl Iterator<Item = (u32, Ledger)> {
        self.files
            .iter()
            .filter_map(|(uid, path)| Some((*uid, self.read(*uid, path)?)))
    }

    /// A file that cannot be read is passed over, or one user's damage would stop all the others.
    fn read(&self, uid: u32, path: &Path) -> Option<Ledger> {
        match store::read_users_ledger(None, path, uid, &self.boot) {
            Ok(ledger) => ledger,
            Err(failure) => {
                tracing::debug!("passed over the leases of uid {uid}: {:?}", failure.message);
                None
            }
        }
    }

    /// A value that differs once one of these users has written.
    pub fn stamp(&self) -> Vec<Option<ChangeTime>> {
        self.files
            .iter()
            .map(|(_, path)| change_time(path))
            .collect()
    }
}

/// `None` if the file has gone.
fn change_time(path: &Path) -> Option<ChangeTime> {
    let file = path.symlink_metadata().ok()?;
    Some(ChangeTime {
        seconds: file.ctime(),
        nanoseconds: file.ctime_nsec(),
    })
}
