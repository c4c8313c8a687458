//! Runs the site's `[[hooks]]` on the history's records. Each hook has a queue of its own, and a
//! thread while it has work, so that none holds up the agent or another hook.

mod queue;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, thread};

use devagent_catalog::Problem;
use serde::Serialize;

use self::queue::{Delivery, Queue, Totals};
use crate::base::sync::lock;
use crate::config::hooks::Hook;
use crate::protocol::history::Record;

/// How long a stopping agent lets the hooks work on.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it then waits for them to be killed.
const KILL_TIMEOUT: Duration = Duration::from_millis(500);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(5);

type SharedQueue = Arc<Mutex<Queue>>;

#[derive(Default)]
pub(super) struct Hooks {
    /// In the config's order.
    queues: Mutex<Vec<SharedQueue>>,
    /// The queues of the hooks that have left the config while they ran.
    retired: Mutex<Vec<SharedQueue>>,
    node: Mutex<Option<String>>,
    cancel: Arc<AtomicBool>,
}

/// What a hook reads on its stdin.
#[derive(Serialize)]
struct Input<'a> {
    #[serde(flatten)]
    record: &'a Record,
    node: Option<String>,
}

impl Hooks {
    /// A hook whose `run` is unchanged keeps its waiting events and its problems.
    pub fn configure(&self, hooks: &[Hook]) {
        let mut queues = lock(&self.queues);
        let mut earlier = mem::take(&mut *queues);
        for (index, hook) in hooks.iter().enumerate() {
            let queue = match find_earlier(&earlier, hook) {
                Some(position) => earlier.remove(position),
                None => Arc::new(Mutex::new(Queue::new(hook.clone(), index))),
            };
            let mut locked = lock(&queue);
            locked.hook = hook.clone();
            locked.index = index;
            drop(locked);
            queues.push(queue);
        }
        drop(queues);

        for queue in &earlier {
            lock(queue).abandon("it has left the config");
        }
        let mut retired = lock(&self.retired);
        retired.extend(earlier);
        retired.retain(|queue| lock(queue).has_worker);
    }

    pub fn set_node_name(&self, name: Option<String>) {
        *lock(&self.node) = name;
    }

    /// Hands a record to each hook that wants it. Never waits for one.
    pub fn deliver(&self, record: &Record) {
        let mut queues = lock(&self.queues).clone();
        queues.retain(|queue| lock(queue).hook.on.contains(&record.kind));
        if queues.is_empty() {
            return;
        }

        let node = lock(&self.node).clone();
        let line = match serde_json::to_string(&Input { record, node }) {
            Ok(json) => json + "\n",
            Err(error) => {
                tracing::error!("the hooks miss a `{}` event: {error}", record.kind);
                return;
            }
        };
        let delivery = Delivery {
            kind: record.kind,
            line: line.into(),
        };
        for queue in &queues {
            self.enqueue(queue, delivery.clone());
        }
    }

    fn enqueue(&self, queue: &SharedQueue, delivery: Delivery) {
        let mut locked = lock(queue);
        locked.push(delivery);
        if locked.has_worker {
            return;
        }

        let queue = queue.clone();
        let cancel = self.cancel.clone();
        let spawned = thread::Builder::new()
            .name("hook".to_owned())
            .spawn(move || worker::run(&queue, &cancel));
        match spawned {
            Ok(_) => locked.has_worker = true,
            // The event stays in the queue, for the thread of the next one.
            Err(error) => locked.end_run(Err(format!("has no thread to run on: {error}"))),
        }
    }

    pub fn problems(&self) -> Vec<Problem> {
        let now = Instant::now();
        lock(&self.queues)
            .iter()
            .flat_map(|queue| lock(queue).problems(now))
            .collect()
    }

    /// Each hook with its totals, in the config's order.
    pub fn totals(&self) -> Vec<(Hook, Totals)> {
        let mut totals = Vec::new();
        for queue in lock(&self.queues).iter() {
            let queue = lock(queue);
            totals.push((queue.hook.clone(), queue.totals));
        }
        totals
    }

    /// Gives the hooks a moment to finish, and kills those that do not.
    pub async fn stop(&self) {
        let mut queues = lock(&self.queues).clone();
        queues.append(&mut lock(&self.retired));
        wait_for_workers(&queues, STOP_TIMEOUT).await;

        for queue in &queues {
            lock(queue).abandon("the agent is stopping");
        }
        self.cancel.store(true, Ordering::Relaxed);
        wait_for_workers(&queues, KILL_TIMEOUT).await;
    }
}

/// The position of the queue that a hook had under the last config. Among entries that run the same
/// command, one with the same events is preferred.
fn find_earlier(earlier: &[SharedQueue], hook: &Hook) -> Option<usize> {
    let mut found = None;
    for (position, queue) in earlier.iter().enumerate() {
        let queue = lock(queue);
        if queue.hook.run != hook.run {
            continue;
        }
        if queue.hook.on == hook.on {
            return Some(position);
        }
        found.get_or_insert(position);
    }
    found
}

async fn wait_for_workers(queues: &[SharedQueue], timeout: Duration) {
    let start = Instant::now();
    while queues.iter().any(|queue| lock(queue).has_worker) && start.elapsed() < timeout {
        tokio::time::sleep(STOP_POLL_INTERVAL).await;
    }
}
