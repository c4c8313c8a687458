//! Where the API and the repair thread meet. The thread may be busy for minutes, so a request is
//! left here, and its progress is read from here.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use devagent_catalog::DeviceId;

use crate::base::sync::lock;
use crate::daemon::input::Reply;
use crate::health::saved::Fences;
use crate::protocol::repairs::{Outcome, RepairEntry, RepairProgress};
use crate::repair::state::Asked;

#[derive(Default)]
pub(super) struct RepairDesk {
    papers: Mutex<Papers>,
    bell: Condvar,
    /// The fences that are in force.
    pub fences: Mutex<Fences>,
}

#[derive(Default)]
struct Papers {
    requests: Vec<Request>,
    /// How many of the requests the thread has read.
    read: usize,
    resumes: Vec<Reply>,
    entries: Vec<RepairEntry>,
}

#[derive(Clone)]
pub(super) struct Request {
    pub card: DeviceId,
    pub name: String,
    pub asked: Asked,
}

impl RepairDesk {
    pub fn ask(&self, requests: Vec<Request>) {
        lock(&self.papers).requests.extend(requests);
        self.bell.notify_one();
    }

    pub fn ask_to_resume(&self, reply: Reply) {
        lock(&self.papers).resumes.push(reply);
        self.bell.notify_one();
    }

    /// A request stands in for its card's entry until the thread has saved it.
    pub fn entries(&self) -> Vec<RepairEntry> {
        let papers = lock(&self.papers);
        let mut entries = papers.entries.clone();
        for request in &papers.requests {
            entries.retain(|entry| entry.card != request.card);
            entries.push(RepairEntry {
                device: request.name.clone(),
                card: request.card.clone(),
                progress: RepairProgress {
                    steps: Vec::new(),
                    outcome: Outcome::Waiting,
                },
                reason: None,
            });
        }
        entries
    }

    /// Returns after the timeout, or once there is something new to read.
    pub fn wait(&self, timeout: Duration) {
        let waited = self
            .bell
            .wait_timeout_while(lock(&self.papers), timeout, |papers| {
                papers.requests.len() == papers.read && papers.resumes.is_empty()
            });
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    pub fn read_requests(&self) -> Vec<Request> {
        let mut papers = lock(&self.papers);
        let unread = papers.requests[papers.read..].to_vec();
        papers.read = papers.requests.len();
        unread
    }

    pub fn take_resumes(&self) -> Vec<Reply> {
        std::mem::take(&mut lock(&self.papers).resumes)
    }

    /// The entries take the place of the requests that have been read.
    pub fn set_entries(&self, entries: Vec<RepairEntry>) {
        let mut papers = lock(&self.papers);
        let read = std::mem::take(&mut papers.read);
        papers.requests.drain(..read);
        papers.entries = entries;
    }
}
