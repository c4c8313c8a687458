//! Locks, and work on another thread.

use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use crate::base::failure::{Code, Result};

/// Locks a mutex and ignores poisoning, because every value behind the agent's locks is consistent
/// between any two statements.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Does work that may hang on a thread of its own, which is left behind after the timeout. `late`
/// is then the failure's message.
pub fn within<T: Send + 'static>(
    timeout: Duration,
    late: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || sender.send(work()))
        .map_err(|error| Code::Failed.because(error))?;
    receiver
        .recv_timeout(timeout)
        .map_err(|_| Code::Failed.because(late))?
}
