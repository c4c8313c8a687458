//! The thread that writes the history. No grant waits for it, so a slow, full or damaged disk stops
//! none. It also hands each record to the hooks, before it writes it.

mod finished;
mod queue;
mod replays;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use devagent_catalog::text;
use tokio::sync::oneshot;

use self::finished::FinishedParts;
use self::queue::{BACKLOG, Input, QueueState};
use self::replays::Replays;
use self::writer::Writer;
use crate::base::failure::{Code, Result};
use crate::base::sync::lock;
use crate::base::time::Moment;
use crate::daemon::hooks::Hooks;
use crate::daemon::problems::{Problems, Topic};
use crate::history::parts::Snapshot;
use crate::history::query::Reader;
use crate::history::{backlog, log};
use crate::protocol::events::{Event, LeaseFacts};
use crate::protocol::job_report::JobPart;

/// How soon records that could not be written are tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// The pause after a write. The records that come meanwhile share the next write's sync.
const BATCH_DELAY: Duration = Duration::from_millis(5);
/// How long a flush waits for the disk.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The other threads' way to the recorder.
pub(super) struct RecorderHandle {
    inputs: Sender<(Moment, Input)>,
    queue: Arc<Mutex<QueueState>>,
    pub reader: Reader,
}

pub(super) struct Recorder {
    inputs: Receiver<(Moment, Input)>,
    queue: Arc<Mutex<QueueState>>,
    folder: PathBuf,
    boot: String,
    /// How many of the lost events the log has reported.
    logged_losses: usize,
    finished: FinishedParts,
}

pub(super) fn channel(state_dir: &Path, boot: String) -> (RecorderHandle, Recorder) {
    let (sender, receiver) = mpsc::channel();
    let folder = log::folder_in(state_dir);
    let queue = Arc::<Mutex<QueueState>>::default();

    let handle = RecorderHandle {
        inputs: sender,
        queue: queue.clone(),
        reader: Reader::new(folder.clone()),
    };
    let recorder = Recorder {
        inputs: receiver,
        queue,
        folder,
        boot,
        logged_losses: 0,
        finished: FinishedParts::default(),
    };
    (handle, recorder)
}

fn describe_loss(events: usize) -> String {
    let events = text::counted(events, "event");
    format!("the history has lost up to {events}, because its disk did not keep up")
}

impl RecorderHandle {
    /// Never waits. An input is dropped if its lane of the queue is full.
    fn send(&self, input: Input) {
        if !lock(&self.queue).admit(&input) {
            return;
        }
        if self.inputs.send((Moment::now(), input)).is_err() {
            lock(&self.queue).delay = Some("the agent has stopped writing the history".to_owned());
        }
    }

    pub fn record(&self, event: Event) {
        self.send(Input::Event(Box::new(event)));
    }

    /// Says which leases the ledger has. The recorder ends the holds of all other leases.
    pub fn align_leases(&self, leases: Vec<LeaseFacts>) {
        self.send(Input::Leases(leases));
    }

    pub fn set_bound(&self, mib: u32) {
        self.send(Input::Bound(u64::from(mib) << 20));
    }

    /// Waits for the recorder to write what it has been sent. Returns false if that takes too long.
    pub async fn flush(&self) -> bool {
        self.ask(Input::Flush).await.is_ok()
    }

    /// As [`Self::flush`], but the open holds are saved too, for the next agent.
    pub async fn final_flush(&self) {
        if let Err(failure) = self.ask(Input::FinalFlush).await {
            tracing::debug!("the open holds may not be saved: {failure}");
        }
    }

    /// The parts that are not in the log. With an id, those of other jobs may be left out.
    pub async fn snapshot(&self, id: Option<String>) -> Result<Snapshot> {
        self.ask(|reply| Input::Snapshot(id, reply)).await?
    }

    /// Ends a Slurm job's hold unless it has ended, and returns the parts of its last run.
    pub async fn close_job(&self, number: u64) -> Result<Vec<JobPart>> {
        self.ask(|reply| Input::CloseJob(number, reply)).await
    }

    async fn ask<T>(&self, input: impl FnOnce(oneshot::Sender<T>) -> Input) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.send(input(reply));
        match tokio::time::timeout(FLUSH_TIMEOUT, answer).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(_)) | Err(_) => {
                Err(Code::Failed.because("the agent is behind with its history"))
            }
        }
    }

    /// Tells of the events that have been dropped, if any have.
    pub fn loss(&self) -> Option<String> {
        let lost = lock(&self.queue).lost;
        (lost > 0).then(|| describe_loss(lost))
    }

    /// What a reader of the history must know of the events that are not in its files.
    pub fn warnings(&self) -> Vec<String> {
        let delay = lock(&self.queue).delay.clone();
        delay.into_iter().chain(self.loss()).collect()
    }
}

impl Recorder {
    /// Has each job's part handed to `sink` as it is finished. The sink must not block.
    pub fn send_parts_to(&mut self, sink: impl Fn(JobPart) + Send + 'static) {
        self.finished.add_sink(Box::new(sink));
    }

    /// `is_restart` says whether another agent has run since the boot.
    pub fn run(mut self, problems: &Problems, hooks: &Hooks, is_restart: bool) {
        let mut writer = Writer::open(&self.folder, self.boot.clone());
        // These are the ends of the last boot's jobs and pods.
        for record in &writer.unwritten {
            hooks.deliver(record);
            self.finished.take(record);
        }

        let mut replays = Replays::new(is_restart);
        loop {
            let flushes = self.receive_batch(&mut writer, hooks, &mut replays);
            let has_records = !writer.unwritten.is_empty();

            let result = writer.write();
            report_write(&result, problems);
            self.update_backlog(&mut writer, &result);

            for done in flushes {
                // The sender of the flush may have stopped waiting.
                let _ = done.send(());
            }
            if has_records {
                thread::sleep(BATCH_DELAY);
            }
        }
    }

    /// Waits for inputs and hands them to the writer. Returns the flushes to answer after the next
    /// write.
    fn receive_batch(
        &mut self,
        writer: &mut Writer,
        hooks: &Hooks,
        replays: &mut Replays,
    ) -> Vec<oneshot::Sender<()>> {
        let first = if writer.unwritten.is_empty() {
            self.inputs.recv().ok()
        } else {
            self.inputs.recv_timeout(RETRY_INTERVAL).ok()
        };

        let mut flushes = Vec::new();
        for (now, input) in first
            .into_iter()
            .chain(self.inputs.try_iter().take(BACKLOG))
        {
            lock(&self.queue).remove(&input);
            writer.follow_clock(now);
            match input {
                Input::Event(event) => {
                    let replayed = replays.observe(&event);
                    for record in writer.record(*event, now) {
                        if Some(record.kind) != replayed {
                            hooks.deliver(record);
                        }
                        self.finished.take(record);
                    }
                }
                // The last agent has told the hooks of these leases, whatever its history lacks.
                Input::Leases(leases) => {
                    for record in writer.align_leases(leases, now) {
                        self.finished.take(record);
                    }
                }
                // Whoever asks may have stopped waiting.
                Input::Snapshot(id, reply) => drop(reply.send(writer.snapshot(id.as_deref(), now))),
                Input::CloseJob(number, reply) => {
                    for record in writer.close_job(number, now) {
                        hooks.deliver(record);
                        self.finished.take(record);
                    }
                    drop(reply.send(self.finished.of_slurm_job(number)));
                }
                Input::Bound(bytes) => writer.bound = Some(bytes),
                Input::Flush(done) => flushes.push(done),
                Input::FinalFlush(done) => {
                    writer.prepare_to_stop(now);
                    flushes.push(done);
                }
            }
        }
        flushes
    }

    /// Bounds the records that a write has left over, and notes what readers must know of them.
    fn update_backlog(&mut self, writer: &mut Writer, last_write: &Result<()>) {
        let dropped = backlog::shed(&mut writer.unwritten, BACKLOG);
        let waiting = writer.unwritten.len();
        let delay = match last_write {
            Err(failure) if waiting > 0 => Some(format!(
                "this list lacks {}, which the agent has yet to save: {failure}",
                text::counted(waiting, "event")
            )),
            _ => None,
        };

        let mut queue = lock(&self.queue);
        queue.delay = delay;
        queue.lost += dropped;
        let lost = queue.lost;
        drop(queue);

        // A loss is logged once, when the disk has caught up.
        if waiting == 0 && lost > self.logged_losses {
            tracing::warn!("{}", describe_loss(lost - self.logged_losses));
            self.logged_losses = lost;
        }
    }

    /// Empties the queue, and returns how many inputs it had.
    #[cfg(test)]
    pub fn discard_inputs(&self) -> usize {
        self.inputs.try_iter().count()
    }
}

fn report_write(result: &Result<()>, problems: &Problems) {
    match result {
        Ok(()) => problems.clear(Topic::History),
        Err(failure) => problems.set(
            Topic::History,
            "make room there; leases are not affected",
            [format!("the history is not being saved: {failure}")],
        ),
    }
}
