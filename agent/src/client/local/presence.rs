//! Shows that a waiter with no agent is still there, and lets those behind it sleep until it goes.
//!
//! Each waiter keeps a named pipe open. However the waiter ends, the kernel closes the pipe and
//! wakes those who watch it. The pipe's time stamp is a heartbeat, by which a suspended waiter is
//! passed over. Polling would not do: hundreds of waiters must then poll so rarely that the queue
//! moves slowly, unless each one also tracks its distance from the front.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat};

use crate::base::failure::{Result, cannot};
use crate::base::{files, process};
use crate::leases::ledger::lease::Waiter;

/// Two of these fit into [`TIMEOUT`]. Waking for the heartbeat is all that most waiters cost.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(4500);
/// A waiter that has had no heartbeat for this long loses its place.
const TIMEOUT: Duration = Duration::from_secs(10);

/// This command's own pipe, which lasts for as long as it waits.
pub(super) struct Presence {
    path: PathBuf,
    pipe: File,
    last_heartbeat: SystemTime,
}

impl Presence {
    pub fn new(folder: &Path, ticket: &str) -> Result<Self> {
        let path = path(folder, ticket);
        let mut presence = Self {
            pipe: make_pipe(&path)?,
            path,
            last_heartbeat: now(),
        };
        presence.send_heartbeat()?;
        Ok(presence)
    }

    /// Whether another command may have taken this waiter out of the queue for its silence.
    pub fn is_overdue(&self) -> bool {
        self.last_heartbeat + 2 * HEARTBEAT < now()
    }

    /// Whether `devagent release` has ended this wait.
    pub fn is_removed(&self) -> bool {
        !self.path.exists()
    }

    pub fn send_heartbeat(&mut self) -> Result<()> {
        if self.is_overdue() {
            self.wake_followers()?;
        }
        self.last_heartbeat = now();
        self.pipe
            .set_modified(self.last_heartbeat)
            .map_err(cannot("touch", &self.path))
    }

    /// Replaces the pipe. A waiter that has lost its place comes back behind those that watch it,
    /// and without this each would wait for the other.
    pub fn wake_followers(&mut self) -> Result<()> {
        match fs::remove_file(&self.path) {
            // `devagent release` has ended this wait, which a new pipe would undo.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            result => result.map_err(cannot("remove", &self.path))?,
        }
        self.pipe = make_pipe(&self.path)?;
        Ok(())
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        remove_pipe(&self.path);
    }
}

/// Another waiter's pipe.
pub(super) struct Peer {
    pipe: File,
}

impl Peer {
    /// `None` if the waiter has gone or is suspended.
    pub fn find(folder: &Path, ticket: &str) -> Option<Self> {
        let path = path(folder, ticket);
        let flags = OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut peer = Self {
            pipe: rustix::fs::open(&path, flags, Mode::empty()).ok()?.into(),
        };
        let has_writer = match peer.pipe.read(&mut [0]) {
            Err(error) => error.kind() == ErrorKind::WouldBlock,
            Ok(_) => false,
        };

        match (has_writer, peer.is_silent()) {
            (true, false) => Some(peer),
            (false, true) => {
                // The waiter was killed long ago.
                remove_pipe(&path);
                None
            }
            _ => None,
        }
    }

    fn is_silent(&self) -> bool {
        let heartbeat = self.pipe.metadata().and_then(|pipe| pipe.modified());
        heartbeat.is_ok_and(|heartbeat| heartbeat + TIMEOUT < now())
    }
}

pub(super) fn is_present(folder: &Path, waiter: &Waiter) -> bool {
    Peer::find(folder, &waiter.ticket).is_some()
}

/// Sleeps until one of these waiters has gone, but for at most `timeout`. Returns whether one has
/// gone or is silent.
pub(super) fn wait_for_departure(peers: &[Peer], timeout: Duration) -> bool {
    let mut pipes: Vec<PollFd<'_>> = peers
        .iter()
        .map(|peer| PollFd::new(&peer.pipe, PollFlags::IN))
        .collect();
    let timeout = Timespec::try_from(timeout).unwrap_or_default();
    // A signal interrupts the call, and only makes the pause shorter.
    let has_closed_pipe = poll(&mut pipes, Some(&timeout)).is_ok_and(|count| count > 0);
    has_closed_pipe || peers.iter().any(Peer::is_silent)
}

/// Has the waiter with this ticket give up, if there is one.
pub(super) fn remove(folder: &Path, ticket: &str) {
    remove_pipe(&path(folder, ticket));
}

fn make_pipe(path: &Path) -> Result<File> {
    mknodat(CWD, path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)
        .map_err(cannot("create", path))?;
    let pipe = File::options().read(true).write(true).open(path);
    pipe.map_err(cannot("open", path))
}

/// A pipe that stays does no harm, since one that nobody has open counts as gone.
fn remove_pipe(path: &Path) {
    if let Err(failure) = files::remove(path) {
        tracing::debug!("{:?}", failure.message);
    }
}

fn path(folder: &Path, ticket: &str) -> PathBuf {
    folder.join(format!("waiter-{}", ticket.replace('/', "")))
}

/// The uptime as a time stamp, so that setting the clock puts nobody out of the queue.
fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH + process::uptime()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiter_that_comes_back_late_wakes_those_behind_it() {
        let folder = tempfile::tempdir().unwrap();
        let mut presence = Presence::new(folder.path(), "a").unwrap();
        let peers = [Peer::find(folder.path(), "a").unwrap()];
        presence.send_heartbeat().unwrap();
        assert!(!wait_for_departure(&peers, Duration::ZERO));

        presence.last_heartbeat -= TIMEOUT;
        assert!(presence.is_overdue());
        presence.send_heartbeat().unwrap();
        assert!(wait_for_departure(&peers, Duration::ZERO));
        assert!(Peer::find(folder.path(), "a").is_some());
    }

    #[test]
    fn a_waiter_that_gives_up_its_place_wakes_those_behind_it() {
        let folder = tempfile::tempdir().unwrap();
        let mut presence = Presence::new(folder.path(), "a").unwrap();
        let peers = [Peer::find(folder.path(), "a").unwrap()];

        presence.wake_followers().unwrap();
        assert!(wait_for_departure(&peers, Duration::ZERO));
    }
}
