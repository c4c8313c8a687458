//! The other threads' way to those that write the jobs' reports.

use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use tokio::sync::oneshot;

use crate::protocol::job_report::JobPart;

/// This leaves Slurm's epilog time to say that it has given up.
const TIMEOUT: Duration = Duration::from_secs(1);

pub(super) enum Message {
    Part(Box<JobPart>),
    /// Answered once the earlier parts are on the node's own disk.
    Save(oneshot::Sender<()>),
    /// Answered once they are in the shared folder, and dropped if that has failed.
    Deliver(oneshot::Sender<()>),
}

#[derive(Default)]
pub(super) struct ReportQueue(OnceLock<Sender<Message>>);

impl ReportQueue {
    /// For the one thread that takes the messages.
    pub fn open(&self) -> Receiver<Message> {
        let (sender, receiver) = mpsc::channel();
        self.0.get_or_init(|| sender);
        receiver
    }

    /// Never waits.
    pub fn add(&self, part: JobPart) {
        self.send(Message::Part(Box::new(part)));
    }

    pub async fn save(&self) {
        if !self.send_and_wait(Message::Save).await {
            tracing::warn!("the last job reports may not have been saved");
        }
    }

    /// Returns false if a report has to be written later.
    pub async fn deliver(&self) -> bool {
        self.send_and_wait(Message::Deliver).await
    }

    async fn send_and_wait(&self, message: fn(oneshot::Sender<()>) -> Message) -> bool {
        let (reply, answer) = oneshot::channel();
        self.send(message(reply));
        matches!(tokio::time::timeout(TIMEOUT, answer).await, Ok(Ok(())))
    }

    fn send(&self, message: Message) {
        if let Some(sender) = self.0.get() {
            // The thread ends only with the agent.
            let _ = sender.send(message);
        }
    }
}
