//! What one user ties up in the agent, so that nobody can stall the others or fill the agent's
//! memory.

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;

use crate::base::failure::{Code, Result};
use crate::base::heap;

/// How many of a user's requests are worked on at once. Another user's request waits for no more
/// than these.
const TURNS: usize = 2;
/// The limit on the answers that a user has not read yet.
const MAX_UNREAD_BYTES: usize = 8 << 20;
/// How long a request waits for a user who is over that limit to read its answers.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// The limit on the memory of a user's requests that have not been answered.
const MAX_PENDING_BYTES: usize = 16 << 20;
/// Building an answer of this size leaves enough free memory behind to give it back to the system.
const LARGE_ANSWER: usize = 512 << 10;

pub(super) struct Account {
    turns: Arc<Semaphore>,
    inspections: Arc<Semaphore>,
    unread_bytes: watch::Sender<usize>,
    /// It has a permit for each byte that the user's requests may still take.
    request_memory: Arc<Semaphore>,
}

/// The right to have one request worked on. It keeps its account alive, so a user gets no new turns
/// by connecting anew.
pub(super) struct Turn {
    _permit: OwnedSemaphorePermit,
    _account: Arc<Account>,
}

/// An answer that counts against its reader until the last of it has been written.
struct UnreadAnswer {
    bytes: Bytes,
    account: Arc<Account>,
}

impl AsRef<[u8]> for UnreadAnswer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for UnreadAnswer {
    fn drop(&mut self) {
        let length = self.bytes.len();
        // The answer is freed first, so that its memory can be given back too.
        self.bytes = Bytes::new();

        self.account
            .unread_bytes
            .send_modify(|unread| *unread -= length);
        if length >= LARGE_ANSWER {
            heap::release_unused();
        }
    }
}

impl Default for Account {
    fn default() -> Self {
        Self {
            turns: Arc::new(Semaphore::new(TURNS)),
            inspections: Arc::new(Semaphore::new(1)),
            unread_bytes: watch::Sender::new(0),
            request_memory: Arc::new(Semaphore::new(MAX_PENDING_BYTES)),
        }
    }
}

impl Account {
    /// Waits until a request of this user may be worked on.
    pub async fn turn(self: &Arc<Self>) -> Result<Turn> {
        loop {
            self.wait_for_reads().await?;
            let permit = self.turns.clone().acquire_owned().await;
            let permit = permit.map_err(|error| Code::Failed.because(error))?;

            // The requests that had the turns meanwhile may have left more answers unread.
            if *self.unread_bytes.borrow() < MAX_UNREAD_BYTES {
                return Ok(Turn {
                    _permit: permit,
                    _account: self.clone(),
                });
            }
        }
    }

    /// Waits until the limits of one more of this user's processes may be looked for.
    pub async fn inspection_turn(self: &Arc<Self>) -> Result<Turn> {
        let permit = self.inspections.clone().acquire_owned().await;
        Ok(Turn {
            _permit: permit.map_err(|error| Code::Failed.because(error))?,
            _account: self.clone(),
        })
    }

    /// Waits until the user's unread answers are within their limit.
    async fn wait_for_reads(&self) -> Result<()> {
        let mut unread_bytes = self.unread_bytes.subscribe();
        let within_limit = unread_bytes.wait_for(|unread| *unread < MAX_UNREAD_BYTES);
        if timeout(READ_TIMEOUT, within_limit).await.is_err() {
            let mib = MAX_UNREAD_BYTES >> 20;
            return Err(
                Code::Limit.because(format!("a user may leave {mib} MiB of answers unread"))
            );
        }
        Ok(())
    }

    /// Counts an answer as unread for as long as any part of the result is kept.
    pub fn count_until_read(self: &Arc<Self>, bytes: Bytes) -> Bytes {
        self.unread_bytes
            .send_modify(|unread| *unread += bytes.len());
        Bytes::from_owner(UnreadAnswer {
            bytes,
            account: self.clone(),
        })
    }

    /// Counts memory that a request takes, for as long as the result is kept.
    pub fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let permits = bytes.try_into().unwrap_or(u32::MAX);
        self.request_memory
            .clone()
            .try_acquire_many_owned(permits)
            .map_err(|_| {
                let mib = MAX_PENDING_BYTES >> 20;
                Code::Limit.because(format!("a user's unanswered requests may take {mib} MiB"))
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn has_to_wait(account: &Arc<Account>) -> bool {
        timeout(Duration::ZERO, account.turn()).await.is_err()
    }

    #[tokio::test]
    async fn a_third_request_waits_until_one_of_two_is_done() {
        let account = Arc::new(Account::default());
        let first = account.turn().await.unwrap();
        let _second = account.turn().await.unwrap();
        assert!(has_to_wait(&account).await);

        drop(first);
        assert!(!has_to_wait(&account).await);
    }

    #[tokio::test]
    async fn a_user_who_leaves_answers_unread_is_refused_until_their_last_byte_is_written() {
        let account = Arc::new(Account::default());
        let mut answer = account.count_until_read(vec![0; MAX_UNREAD_BYTES].into());
        let last_byte = answer.split_off(MAX_UNREAD_BYTES - 1);
        drop(answer);
        assert!(
            account
                .turn()
                .await
                .is_err_and(|failure| failure.code == Code::Limit)
        );

        drop(last_byte);
        assert!(!has_to_wait(&account).await);
    }

    #[test]
    fn the_memory_of_unanswered_requests_is_limited() {
        let account = Account::default();
        assert_eq!(account.reserve(usize::MAX).unwrap_err().code, Code::Limit);

        let all = account.reserve(MAX_PENDING_BYTES).unwrap();
        assert_eq!(account.reserve(1).unwrap_err().code, Code::Limit);

        drop(all);
        assert!(account.reserve(1).is_ok());
    }
}
