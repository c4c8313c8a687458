//! The ledger that a user keeps in a private folder while there is no agent.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::base::failure::Result;
use crate::base::{digest, files, private_folder, process};
use crate::client::agent::Client;
use crate::client::notice::{Notice, Notify};
use crate::config::global::Global;
use crate::leases::copy::LedgerCopy;
use crate::leases::exits::{Depth, ExitWatch};
use crate::leases::published::PublishedInventory;
use crate::leases::service::LeaseService;
use crate::leases::store::Store;
use crate::machine::host::Machine;
use crate::protocol::leases::HandOver;
use crate::protocol::recovery;

/// After this wait for the lock, the user is told what the command is waiting for.
const SLOW_LOCK: Duration = Duration::from_secs(5);
/// How many leases one request hands over, so that it stays below the agent's limit on size.
const LEASES_AT_ONCE: usize = 8;

/// The folder of the ledger for the machine with this key, if it has been made.
pub(super) fn find_folder(key: &str) -> Result<Option<PathBuf>> {
    private_folder::find(&digest::of(key))
}

pub(super) fn make_folder(key: &str) -> Result<PathBuf> {
    private_folder::make(&digest::of(key))
}

/// The files of this user's ledger for a machine. `folder` need not exist yet.
pub(super) fn store(folder: &Path, machine: &Machine) -> Store {
    let name = digest::of(&machine.key);
    let copy = private_folder::public_file(&private_folder::parent(), process::own_uid(), &name);
    Store::new(folder, LedgerCopy::of_user(copy), machine.boot())
}

/// Takes the ledger's lock, and tells the user if it is slow to come.
pub(super) fn lock(folder: &Path, notify: Notify) -> Result<File> {
    let path = folder.join("lock");
    // The sender is dropped when this function returns, which calls the reminder off.
    let (_sender, cancelled) = mpsc::channel();
    files::lock(&path, || start_reminder(&path, cancelled, notify))
}

fn start_reminder(lock: &Path, cancelled: Receiver<()>, notify: Notify) {
    let note = format!(
        "waiting for another command of yours, which may be stopped, to unlock {}",
        lock.display()
    );
    let started = thread::Builder::new().spawn(move || {
        if cancelled.recv_timeout(SLOW_LOCK) == Err(RecvTimeoutError::Timeout) {
            notify(Notice::Note(note));
        }
    });
    if let Err(error) = started {
        tracing::debug!("cannot start the thread that reports a slow lock: {error}");
    }
}

/// A service for the ledger in `folder`, which knows of no device.
fn open(global: &Global, folder: &Path) -> Result<LeaseService> {
    let store = store(folder, &Machine::open(global)?);
    Ok(LeaseService::new(
        PublishedInventory::empty(),
        store,
        ExitWatch::default(),
    ))
}

/// Gives up this user's own ledger, if it cannot be read. Returns a line that says so.
pub fn recover(global: &Global, notify: Notify) -> Result<Option<String>> {
    let Some(folder) = find_folder(&Machine::key_of(global))? else {
        return Ok(None);
    };
    let _lock = lock(&folder, notify)?;

    let kept = open(global, &folder)?.recover()?;
    if kept.is_empty() {
        return Ok(None);
    }
    Ok(Some(recovery::of_ledger(&kept)))
}

/// Gives the agent the leases that this user took before it started. The agent may have found them
/// by itself, but it cannot see into a job's private `/tmp`.
pub(super) fn hand_over(global: &Global, agent: &Client, notify: Notify) -> Result<()> {
    let key = Machine::key_of(global);
    let Some(folder) = find_folder(&key)? else {
        return Ok(());
    };
    if !Store::exists_in(&folder) {
        return Ok(());
    }

    let _lock = lock(&folder, notify)?;
    let mut service = open(global, &folder)?;
    service.refresh(Depth::Thorough)?;

    let mut taken = Vec::new();
    for leases in service.records_to_hand_over().chunks(LEASES_AT_ONCE) {
        let answer = agent.hand_over(&HandOver {
            machine: key.clone(),
            leases: leases.to_vec(),
        })?;
        for warning in answer.warnings {
            notify(Notice::Warning(warning));
        }
        taken.extend(answer.leases);
    }
    for id in &taken {
        service.discard(id);
    }

    if service.ledger().current().next().is_none() && Store::exists_in(&folder) {
        service.store.remove()?;
    }
    Ok(())
}
