//! What the agent's threads share.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};

use devagent_catalog::{DeviceId, text};
use devagent_exporters::kubernetes::{Mode, Part};
use tokio::sync::{oneshot, watch};

use super::monitor::Input;
use crate::desk::protocol::{Problem, Transition};
use crate::desk::{Desk, Stock};
use crate::failure::{Code, Result};

pub(super) type History = BTreeMap<DeviceId, VecDeque<Transition>>;

pub(super) struct Agent {
    desk: Mutex<Desk>,
    history: Mutex<History>,
    problems: Mutex<BTreeMap<Topic, Vec<Problem>>>,
    monitor: mpsc::Sender<Input>,
    pub kubernetes: Option<Mode>,
    pub metrics_address: watch::Sender<Option<SocketAddr>>,
    pub device_changes: watch::Sender<()>,
    pub lease_changes: watch::Sender<()>,
    /// Fires with either of the two.
    pub changes: watch::Sender<()>,
    generation: AtomicU64,
    pub scans: AtomicU64,
}

/// The parts of the agent that can be in trouble, each by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Config,
    State,
    Ledger,
    Exports,
    Events,
    CharLinks,
    Metrics,
    Kubernetes(Part),
}

/// Every value behind these locks is whole between statements.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Agent {
    pub fn new(desk: Desk, monitor: mpsc::Sender<Input>, kubernetes: Option<Mode>) -> Self {
        Self {
            desk: Mutex::new(desk),
            history: Mutex::default(),
            problems: Mutex::default(),
            monitor,
            kubernetes,
            metrics_address: watch::Sender::new(None),
            device_changes: watch::Sender::new(()),
            lease_changes: watch::Sender::new(()),
            changes: watch::Sender::new(()),
            generation: AtomicU64::new(0),
            scans: AtomicU64::new(0),
        }
    }

    /// Works at the desk, and announces any change of the ledger.
    pub fn at_desk<T>(&self, work: impl FnOnce(&mut Desk) -> T) -> T {
        let mut desk = lock(&self.desk);
        let (before, result) = (desk.revision, work(&mut desk));
        if desk.revision != before {
            self.announce(&self.lease_changes);
        }
        result
    }

    pub fn stock(&self) -> Stock {
        lock(&self.desk).stock.clone()
    }

    pub fn publish(&self, stock: Stock, history: History) {
        *lock(&self.history) = history;
        lock(&self.desk).stock = stock;
        self.announce(&self.device_changes);
    }

    fn announce(&self, subject: &watch::Sender<()>) {
        self.generation.fetch_add(1, Ordering::Relaxed);
        subject.send_replace(());
        self.changes.send_replace(());
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Relaxed)
    }

    pub fn history(&self, device: &DeviceId) -> Vec<Transition> {
        lock(&self.history).get(device).into_iter().flatten().cloned().collect()
    }

    /// Replaces a topic's problems, and logs those that are new.
    pub fn set_problems(&self, topic: Topic, next_step: &str, messages: impl IntoIterator<Item = String>) {
        let new: Vec<Problem> =
            messages.into_iter().map(|message| Problem { message, next_step: next_step.to_owned() }).collect();
        let old = lock(&self.problems).insert(topic, new.clone()).unwrap_or_default();
        for problem in new.iter().filter(|problem| !old.contains(problem)) {
            tracing::warn!("{}; {next_step}", text::printable(&problem.message));
        }
    }

    pub fn problems(&self) -> Vec<Problem> {
        lock(&self.problems).values().flatten().cloned().collect()
    }

    pub fn tell(&self, input: Input) {
        self.monitor.send(input).unwrap_or_default();
    }

    /// Returns once the monitor has acted and published the result.
    pub async fn ask(&self, input: impl FnOnce(oneshot::Sender<Result<()>>) -> Input) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        self.tell(input(reply));
        answer.await.unwrap_or_else(|_| Err(Code::Failed.because("the agent has stopped watching the devices")))
    }
}
