//! What one user ties up in the agent, so that nobody can stall the others or fill the agent's memory.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::base::failure::{Code, Failure, Result};
use crate::base::heap;
use crate::base::sync::lock;
use crate::leases::credentials::Credentials;

/// How many of a user's requests are worked on at once. Another user's request waits for no more than these.
const TURNS: usize = 2;
/// The answers that a user has not read yet.
const UNREAD_BYTES: usize = 8 << 20;
/// How long a request waits for those to be read.
const READING_TIME: Duration = Duration::from_secs(1);
/// The memory of a user's requests that have not been answered.
const PENDING_BYTES: usize = 16 << 20;
/// Building an answer of this size leaves enough free memory behind to give it back.
const LARGE_ANSWER: usize = 512 << 10;

pub(super) struct Account {
    turns: Arc<Semaphore>,
    unread: watch::Sender<usize>,
    pending: Arc<Semaphore>,
}

/// The right to have one request worked on. It keeps its account, so a user gets no new turns by connecting anew.
pub(super) struct Turn {
    _permit: OwnedSemaphorePermit,
    _account: Arc<Account>,
}

/// An answer that counts against its reader until the last of it has been written.
struct Unread {
    bytes: Bytes,
    account: Arc<Account>,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        let length = std::mem::take(&mut self.bytes).len();
        self.account.unread.send_modify(|unread| *unread -= length);
        if length >= LARGE_ANSWER {
            heap::release_unused();
        }
    }
}

impl Default for Account {
    fn default() -> Self {
        Self {
            turns: Arc::new(Semaphore::new(TURNS)),
            unread: watch::Sender::new(0),
            pending: Arc::new(Semaphore::new(PENDING_BYTES)),
        }
    }
}

impl Account {
    /// Waits until a request of this user may be worked on.
    pub async fn turn(self: &Arc<Self>) -> Result<Turn> {
        let mut unread = self.unread.subscribe();
        loop {
            if tokio::time::timeout(READING_TIME, unread.wait_for(|unread| *unread < UNREAD_BYTES)).await.is_err() {
                return Err(
                    Code::Limit.because(format!("a user may leave {} MiB of answers unread", UNREAD_BYTES >> 20))
                );
            }
            let permit = self.turns.clone().acquire_owned().await.map_err(|error| Code::Failed.because(error))?;
            if *unread.borrow() < UNREAD_BYTES {
                return Ok(Turn { _permit: permit, _account: self.clone() });
            }
        }
    }

    pub fn count_until_read(self: &Arc<Self>, bytes: Bytes) -> Bytes {
        self.unread.send_modify(|unread| *unread += bytes.len());
        Bytes::from_owner(Unread { bytes, account: self.clone() })
    }

    /// Counts memory that a request takes, for as long as the result is kept.
    pub fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let permit = self.pending.clone().try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX));
        permit.map_err(|_| {
            Code::Limit.because(format!("a user's unanswered requests may take {} MiB", PENDING_BYTES >> 20))
        })
    }
}

/// Which limit on connections a client came in over. Such a client is still answered, so that it can end what is in
/// its way, but it may not stay.
#[derive(Clone, Copy)]
pub(super) enum Excess {
    OfUser(usize),
    InAll(usize),
}

impl Excess {
    pub fn refusal(self) -> Failure {
        Code::Limit.because(match self {
            Self::OfUser(limit) => format!("a user may have {limit} connections to the agent"),
            Self::InAll(limit) => format!("the agent takes {limit} connections in all"),
        })
    }
}

/// One client, as the handlers of its requests see it.
pub(super) struct Connection {
    /// `None` over TCP.
    pub peer: Option<Credentials>,
    pub account: Arc<Account>,
    pub excess: Option<Excess>,
    /// The lease that the last answer is the first to tell of, until some of that answer has been written.
    unsent_lease: Mutex<Option<String>>,
    /// The same from then on, until the client shows that it has read the answer.
    sent_lease: Mutex<Option<String>>,
}

impl Connection {
    pub fn new(peer: Option<Credentials>, account: Arc<Account>, excess: Option<Excess>) -> Self {
        Self { peer, account, excess, unsent_lease: Mutex::default(), sent_lease: Mutex::default() }
    }

    pub fn will_tell_of(&self, lease: Option<String>) {
        *lock(&self.unsent_lease) = lease;
    }

    pub fn has_written(&self) {
        if let Some(lease) = lock(&self.unsent_lease).take() {
            *lock(&self.sent_lease) = Some(lease);
        }
    }

    /// A client that asks again has read the last answer.
    pub fn asks_again(&self) {
        lock(&self.sent_lease).take();
    }

    pub fn take_unsent_lease(&self) -> Option<String> {
        lock(&self.unsent_lease).take()
    }

    pub fn take_sent_lease(&self) -> Option<String> {
        lock(&self.sent_lease).take()
    }
}
