//! Shows whether a waiter with no agent is still there.
//!
//! Each waiter has a file beside the ledger, and sets its time stamp at every poll. `/proc`
//! shows that a waiter has been killed. Only the time stamp shows that it has been suspended for
//! long, or has died in another PID namespace.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::base::failure::{Result, cannot};
use crate::base::files;
use crate::base::process::{self, Process};
use crate::leases::ledger::lease::Waiter;

/// A waiter that has not polled for this long loses its place.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
const PREFIX: &str = "waiter-";

/// This command's own file, which lasts for as long as it waits.
pub(super) struct Presence {
    path: PathBuf,
    file: File,
}

impl Presence {
    pub fn new(folder: &Path, ticket: &str) -> Result<Self> {
        let path = path(folder, ticket);
        let file = File::create_new(&path).map_err(cannot("create", &path))?;
        Ok(Self { path, file })
    }

    pub fn touch(&self) -> Result<()> {
        self.file
            .set_modified(now())
            .map_err(cannot("touch", &self.path))
    }

    /// Shows those behind this waiter that it has given up its place, though it goes on polling.
    pub fn announce_new_place(&mut self) -> Result<()> {
        self.file
            .write_all(b"\n")
            .map_err(cannot("write", &self.path))?;
        self.touch()
    }

    /// Whether `devagent release` has ended this wait.
    pub fn is_removed(&self) -> bool {
        !self.path.exists()
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        remove_file(&self.path);
    }
}

/// What a waiter's file shows.
#[derive(Clone, Copy)]
struct Sign {
    last_poll: SystemTime,
    /// How often the waiter has given up its place. This is the file's length.
    places_given_up: u64,
}

impl Sign {
    /// `None` if the file has gone.
    fn read(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        Some(Self {
            last_poll: file.modified().ok()?,
            places_given_up: file.len(),
        })
    }

    fn is_overdue(self) -> bool {
        self.last_poll + TIMEOUT < now()
    }
}

/// Another waiter, as it was last seen.
pub(super) struct Peer {
    path: PathBuf,
    process: Option<Process>,
    sign: Sign,
}

impl Peer {
    /// `None` if the waiter has gone or is suspended.
    pub fn find(folder: &Path, waiter: &Waiter) -> Option<Self> {
        let path = path(folder, &waiter.ticket);
        let peer = Self {
            sign: Sign::read(&path)?,
            path,
            process: waiter.process,
        };
        if peer.is_dead() {
            remove_file(&peer.path);
            return None;
        }
        if peer.sign.is_overdue() {
            return None;
        }
        Some(peer)
    }

    /// Whether the waiter may have left its place since the last call.
    pub fn may_have_left(&mut self) -> bool {
        // This goes by the time stamp from the last call. A waiter that has lost its place may be
        // polling again by now, at the end of the queue, and the two would wait for each other.
        if self.sign.is_overdue() {
            return true;
        }

        let Some(sign) = Sign::read(&self.path) else {
            return true;
        };
        if sign.places_given_up != self.sign.places_given_up {
            return true;
        }
        // A waiter that has polled meanwhile is not looked for in `/proc`, which costs more.
        if sign.last_poll == self.sign.last_poll {
            return self.is_dead();
        }
        self.sign = sign;
        false
    }

    fn is_dead(&self) -> bool {
        self.process
            .is_some_and(|process| process.is_in_own_namespace() && !process.is_alive())
    }
}

pub(super) fn is_present(folder: &Path, waiter: &Waiter) -> bool {
    Peer::find(folder, waiter).is_some()
}

/// Whether the waiter with this ticket has polled in time. This does not look for its process.
pub(super) fn is_polling(folder: &Path, ticket: &str) -> bool {
    Sign::read(&path(folder, ticket)).is_some_and(|sign| !sign.is_overdue())
}

/// The tickets of all waiters that have a file.
pub(super) fn tickets(folder: &Path) -> io::Result<HashSet<String>> {
    let mut tickets = HashSet::new();
    for entry in fs::read_dir(folder)? {
        if let Some(ticket) = entry?.file_name().to_string_lossy().strip_prefix(PREFIX) {
            tickets.insert(ticket.to_owned());
        }
    }
    Ok(tickets)
}

/// Has the waiter with this ticket give up, if there is one.
pub(super) fn remove(folder: &Path, ticket: &str) {
    remove_file(&path(folder, ticket));
}

/// A file that stays does no lasting harm, since its time stamp grows old.
fn remove_file(path: &Path) {
    if let Err(failure) = files::remove(path) {
        tracing::debug!("{:?}", failure.message);
    }
}

fn path(folder: &Path, ticket: &str) -> PathBuf {
    folder.join(format!("{PREFIX}{}", ticket.replace('/', "")))
}

/// The uptime as a time stamp, so that setting the clock puts nobody out of the queue.
fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH + process::uptime()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer_of(presence: &Presence) -> Peer {
        presence.touch().unwrap();
        Peer {
            path: presence.path.clone(),
            process: Process::of(std::process::id()),
            sign: Sign::read(&presence.path).unwrap(),
        }
    }

    #[test]
    fn a_waiter_stays_until_its_file_goes() {
        let folder = tempfile::tempdir().unwrap();
        let presence = Presence::new(folder.path(), "a").unwrap();
        let mut peer = peer_of(&presence);
        assert!(!peer.may_have_left());
        assert_eq!(
            tickets(folder.path()).unwrap(),
            HashSet::from(["a".to_owned()])
        );

        drop(presence);
        assert!(peer.may_have_left());
    }

    #[test]
    fn a_waiter_that_comes_back_late_wakes_those_behind_it() {
        let folder = tempfile::tempdir().unwrap();
        let presence = Presence::new(folder.path(), "a").unwrap();
        let mut peer = peer_of(&presence);

        peer.sign.last_poll -= TIMEOUT + Duration::from_secs(1);
        presence.touch().unwrap();
        assert!(peer.may_have_left());
    }

    #[test]
    fn a_waiter_that_gives_up_its_place_wakes_those_behind_it() {
        let folder = tempfile::tempdir().unwrap();
        let mut presence = Presence::new(folder.path(), "a").unwrap();
        let mut peer = peer_of(&presence);

        presence.announce_new_place().unwrap();
        assert!(peer.may_have_left());
        assert!(!peer_of(&presence).may_have_left());
    }
}
