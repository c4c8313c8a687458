//! Keeps a read that blocks, such as a firmware query that gets no answer, from holding up a scan.
//!
//! A job runs on a thread of its own and reads directly, which costs a healthy machine one thread
//! start. When a read stalls, that thread is left to wait for it and the job starts again, with the
//! stalled path failing at once. If the answer comes before the deadline, the job runs once more
//! with it. So slow reads overlap, and a stuck file costs one thread for as long as it is stuck,
//! however often it is polled.

use std::collections::HashMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, panic};

/// How long a job waits for slow reads, from its start.
const DEADLINE: Duration = Duration::from_secs(1);
/// A job whose turn to be watched comes late still waits this long for them.
const MIN_WAIT: Duration = Duration::from_millis(300);
/// How long a read may take before the job goes on without it. This shrinks with each attempt.
const READ_TIMEOUT: Duration = Duration::from_millis(20);
const MIN_READ_TIMEOUT: Duration = Duration::from_micros(500);

/// A job is given the attempt to report its reads to, or `None` if it runs unwatched.
type Job<T> = Arc<dyn Fn(Option<Arc<Attempt>>) -> T + Send + Sync>;

#[derive(Debug, Default)]
pub(super) struct Watchdog {
    /// The reads that have stalled, by their paths.
    slow_reads: Mutex<HashMap<String, SlowRead>>,
    answered: Condvar,
}

#[derive(Debug)]
enum SlowRead {
    Waiting {
        since: Instant,
        /// This shows when the file has been replaced, as it is when a driver reloads.
        inode: Option<u64>,
    },
    /// The read has ended, with these bytes or this errno.
    Answered(Result<Vec<u8>, i32>),
}

/// One run of a job.
#[derive(Debug, Default)]
pub(super) struct Attempt(Mutex<Progress>);

#[derive(Debug, Default)]
struct Progress {
    reads_started: u64,
    /// The path that is being read. It is empty between reads.
    current_path: String,
    /// The paths that failed because an earlier attempt is still waiting for them.
    skipped: Vec<String>,
    /// The paths for which this attempt took the answer that an earlier one got.
    reused: Vec<String>,
    is_abandoned: bool,
}

impl Attempt {
    pub fn skipped(&self) -> Vec<String> {
        lock(&self.0).skipped.clone()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn timed_out() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "the driver does not answer")
}

/// The thread that makes one attempt.
struct Worker<T> {
    attempt: Arc<Attempt>,
    result: mpsc::Receiver<T>,
    thread: JoinHandle<()>,
}

impl<T: Send + 'static> Worker<T> {
    fn spawn(job: Job<T>) -> io::Result<Self> {
        let attempt = Arc::new(Attempt::default());
        let (sender, result) = mpsc::channel();

        let threads_attempt = attempt.clone();
        let thread = thread::Builder::new()
            .name("scan".to_owned())
            .spawn(move || {
                // Nobody receives the result of an abandoned attempt.
                let _ = sender.send(job(Some(threads_attempt)));
            })?;
        Ok(Self {
            attempt,
            result,
            thread,
        })
    }

    /// Passes on the panic of a thread that has ended without a result.
    fn resume_panic(self) -> ! {
        match self.thread.join() {
            Err(payload) => panic::resume_unwind(payload),
            Ok(()) => panic::resume_unwind(Box::new("a scan was lost")),
        }
    }
}

impl Watchdog {
    /// Starts a job at once, so that several can run side by side. The returned function watches it
    /// to its end.
    pub fn start<T: Send + 'static>(
        &self,
        job: impl Fn(Option<Arc<Attempt>>) -> T + Send + Sync + 'static,
        inode_of: impl Fn(&str) -> Option<u64>,
    ) -> impl FnOnce() -> T {
        let job: Job<T> = Arc::new(job);
        let started = Instant::now();
        let worker = Worker::spawn(job.clone());
        move || self.finish(&job, worker, started, inode_of)
    }

    /// Makes attempts until one has run to its end with every answer that came in time.
    fn finish<T: Send + 'static>(
        &self,
        job: &Job<T>,
        mut spawned: io::Result<Worker<T>>,
        started: Instant,
        inode_of: impl Fn(&str) -> Option<u64>,
    ) -> T {
        let deadline = (started + DEADLINE).max(Instant::now() + MIN_WAIT);
        let mut attempts = 1;
        loop {
            let worker = match spawned {
                Ok(worker) => worker,
                Err(error) => {
                    tracing::debug!("cannot start a thread, so reads have no timeout: {error}");
                    return job(None);
                }
            };

            let attempt = worker.attempt.clone();
            let timeout = (READ_TIMEOUT / attempts).max(MIN_READ_TIMEOUT);
            if let Some(value) = self.supervise(worker, timeout, &inode_of) {
                let progress = lock(&attempt.0);
                let has_new_answers = self.wait_for_answers(&progress.skipped, started, deadline);
                if !has_new_answers {
                    self.discard_answers(&progress.reused);
                    return value;
                }
            }

            spawned = Worker::spawn(job.clone());
            attempts += 1;
        }
    }

    /// Waits for a worker's result. If one read lasts for a whole `timeout`, this abandons the
    /// attempt and returns `None`.
    fn supervise<T: Send + 'static>(
        &self,
        worker: Worker<T>,
        timeout: Duration,
        inode_of: impl Fn(&str) -> Option<u64>,
    ) -> Option<T> {
        let mut reads_at_last_check = None;
        loop {
            match worker.result.recv_timeout(timeout) {
                Ok(value) => return Some(value),
                Err(RecvTimeoutError::Disconnected) => worker.resume_panic(),
                Err(RecvTimeoutError::Timeout) => {}
            }

            let mut progress = lock(&worker.attempt.0);
            let is_reading = !progress.current_path.is_empty();
            if is_reading && reads_at_last_check == Some(progress.reads_started) {
                progress.is_abandoned = true;
                let waiting = SlowRead::Waiting {
                    since: Instant::now(),
                    inode: inode_of(&progress.current_path),
                };
                lock(&self.slow_reads).insert(progress.current_path.clone(), waiting);
                return None;
            }
            reads_at_last_check = Some(progress.reads_started);
        }
    }

    /// Waits for those of the skipped reads that have stalled since the job `started`. Returns
    /// whether any skipped read has been answered, even if another job has used that answer up.
    fn wait_for_answers(&self, skipped: &[String], started: Instant, deadline: Instant) -> bool {
        let slow_reads = lock(&self.slow_reads);
        let timeout = deadline.saturating_duration_since(Instant::now());
        let (slow_reads, _) = self
            .answered
            .wait_timeout_while(slow_reads, timeout, |slow_reads| {
                skipped
                    .iter()
                    .filter_map(|path| waiting_since(slow_reads, path))
                    .any(|since| since >= started)
            })
            .unwrap_or_else(PoisonError::into_inner);

        skipped
            .iter()
            .any(|path| waiting_since(&slow_reads, path).is_none())
    }

    /// Drops the answers that a job has used, so that the next job reads those files anew.
    fn discard_answers(&self, paths: &[String]) {
        let mut slow_reads = lock(&self.slow_reads);
        for path in paths {
            if let Some(SlowRead::Answered(_)) = slow_reads.get(path) {
                slow_reads.remove(path);
            }
        }
    }

    /// Runs one read of an attempt, unless an earlier attempt has stalled on the same file.
    pub fn watch(
        &self,
        attempt: &Attempt,
        path: &str,
        inode: impl FnOnce() -> Option<u64>,
        operation: impl FnOnce() -> io::Result<Vec<u8>>,
    ) -> io::Result<Vec<u8>> {
        let mut progress = lock(&attempt.0);
        if progress.is_abandoned {
            return Err(io::ErrorKind::Interrupted.into());
        }
        match lock(&self.slow_reads).get(path) {
            Some(SlowRead::Answered(answer)) => {
                progress.reused.push(path.to_owned());
                return answer.clone().map_err(io::Error::from_raw_os_error);
            }
            Some(SlowRead::Waiting { inode: stuck, .. }) if *stuck == inode() => {
                progress.skipped.push(path.to_owned());
                return Err(timed_out());
            }
            _ => {}
        }
        progress.reads_started += 1;
        progress.current_path.push_str(path);
        drop(progress);

        let result = operation();

        let mut progress = lock(&attempt.0);
        progress.current_path.clear();
        if progress.is_abandoned {
            self.store_answer(path, &result);
        }
        result
    }

    /// Keeps the result of a stalled read for a later attempt.
    fn store_answer(&self, path: &str, result: &io::Result<Vec<u8>>) {
        let answer = match result {
            Ok(bytes) => Ok(bytes.clone()),
            Err(error) => Err(error.raw_os_error().unwrap_or(libc::EIO)),
        };
        lock(&self.slow_reads).insert(path.to_owned(), SlowRead::Answered(answer));
        self.answered.notify_all();
    }
}

/// When the read of `path` stalled, if it is still waiting for its answer.
fn waiting_since(slow_reads: &HashMap<String, SlowRead>, path: &str) -> Option<Instant> {
    match slow_reads.get(path)? {
        SlowRead::Waiting { since, .. } => Some(*since),
        SlowRead::Answered(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_reads_again_if_another_has_used_the_answer_that_it_skipped() {
        let watchdog = Arc::new(Watchdog::default());
        let waiting = SlowRead::Waiting {
            since: Instant::now(),
            inode: None,
        };
        lock(&watchdog.slow_reads).insert("file".to_owned(), waiting);

        let (sender, reads) = mpsc::channel();
        let jobs_watchdog = watchdog.clone();
        let finish = watchdog.start(
            move |attempt| {
                let result =
                    jobs_watchdog.watch(&attempt.unwrap(), "file", || None, || Ok(vec![7]));
                sender.send(()).unwrap();
                result.ok()
            },
            |_| None,
        );

        reads.recv_timeout(Duration::from_secs(60)).unwrap();
        lock(&watchdog.slow_reads).clear();
        assert_eq!(finish(), Some(vec![7]));
    }
}
