//! One hook's waiting events, and how its runs have gone. It does no I/O, and is handed the time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use devagent_catalog::{Problem, text};

use crate::config::hooks::Hook;
use crate::history::class::Class;
use crate::protocol::history::RecordKind;

/// How many events of each class may wait, so that a flood of leases pushes out no fault.
const BACKLOG: usize = 256;
/// A run that lasts this much longer than its timeout has survived the kill.
const KILL_TIME: Duration = Duration::from_secs(2);

/// An event as a hook gets it.
#[derive(Clone, Debug)]
pub(super) struct Delivery {
    pub kind: RecordKind,
    pub line: Arc<str>,
}

/// What has become of a hook's events since it was configured.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub succeeded: u64,
    pub failed: u64,
    pub dropped: u64,
}

#[derive(Debug)]
pub(super) struct Queue {
    pub hook: Hook,
    /// The hook's place in the config.
    pub index: usize,
    pub totals: Totals,
    /// Whether a thread is working through the events.
    pub has_worker: bool,
    waiting: VecDeque<Delivery>,
    /// When the present run is to be killed.
    deadline: Option<Instant>,
    /// Why the last run has failed.
    failure: Option<String>,
    /// The events that have been dropped since the hook last kept up.
    recent_drops: usize,
    /// Whether the queue has run empty since the last drop.
    has_caught_up: bool,
}

impl Queue {
    pub fn new(hook: Hook, index: usize) -> Self {
        Self {
            hook,
            index,
            totals: Totals::default(),
            has_worker: false,
            waiting: VecDeque::new(),
            deadline: None,
            failure: None,
            recent_drops: 0,
            has_caught_up: true,
        }
    }

    pub fn name(&self) -> String {
        self.hook.name(self.index)
    }

    /// If the event's class is full, its oldest event makes room, so that the hook still learns how
    /// things have ended.
    pub fn push(&mut self, delivery: Delivery) {
        let class = Class::of(delivery.kind);
        let mut of_class = (0..self.waiting.len())
            .filter(|&position| Class::of(self.waiting[position].kind) == class);
        if let Some(oldest) = of_class.next()
            && 1 + of_class.count() >= BACKLOG
        {
            self.waiting.remove(oldest);
            self.count_drop();
        }
        self.waiting.push_back(delivery);
    }

    fn count_drop(&mut self) {
        if self.has_caught_up {
            let name = text::printable(&self.name());
            tracing::warn!("{name} does not keep up, so its oldest events are dropped");
        }
        self.totals.dropped += 1;
        self.recent_drops += 1;
        self.has_caught_up = false;
    }

    /// Takes the next event, if one waits.
    pub fn begin_run(&mut self, now: Instant) -> Option<Delivery> {
        let Some(delivery) = self.waiting.pop_front() else {
            self.has_caught_up = true;
            return None;
        };
        self.deadline = Some(now + self.hook.timeout.0);
        Some(delivery)
    }

    /// The error says what went wrong, worded to follow the hook's name.
    pub fn end_run(&mut self, result: Result<(), String>) {
        self.deadline = None;
        if result.is_err() {
            self.totals.failed += 1;
        } else {
            self.totals.succeeded += 1;
            if self.has_caught_up {
                self.recent_drops = 0;
            }
        }
        self.failure = result.err();
    }

    /// Gives up the waiting events, for this reason.
    pub fn abandon(&mut self, reason: &str) {
        if !self.waiting.is_empty() {
            let name = text::printable(&self.name());
            let events = text::counted(self.waiting.len(), "waiting event");
            tracing::warn!("{name} misses {events}, because {reason}");
        }
        self.waiting.clear();
    }

    pub fn problems(&self, now: Instant) -> Vec<Problem> {
        let name = self.name();
        let mut problems = Vec::new();

        if self.deadline.is_some_and(|time| now > time + KILL_TIME) {
            problems.push(Problem::of_agent(
                format!("{name} is past its timeout, and cannot be killed"),
                "look for a dead file server or a stuck driver; its events wait meanwhile",
            ));
        } else if let Some(failure) = &self.failure {
            problems.push(Problem::of_agent(
                format!("{name} {failure}"),
                "read the agent's log, and mend the program or its [[hooks]] entry; this clears \
                 when it next succeeds",
            ));
        }

        if self.recent_drops > 0 {
            let events = text::counted(self.recent_drops, "event");
            problems.push(Problem::of_agent(
                format!("{name} has not kept up, and has dropped {events}"),
                "make it faster, or give it fewer types in `on`; `devagent history` has the events",
            ));
        }
        problems
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn new_queue() -> Queue {
        let hook = toml::from_str("on = ['fault']\nrun = ['/bin/page', 'token']\ntimeout = '5s'");
        Queue::new(hook.unwrap(), 0)
    }

    fn push(queue: &mut Queue, kind: RecordKind, line: impl ToString) {
        let line = line.to_string().into();
        queue.push(Delivery { kind, line });
    }

    /// Runs all waiting events with success, and returns their lines.
    fn work_through(queue: &mut Queue) -> Vec<String> {
        let mut lines = Vec::new();
        while let Some(delivery) = queue.begin_run(Instant::now()) {
            lines.push(delivery.line.to_string());
            queue.end_run(Ok(()));
        }
        lines
    }

    fn messages(queue: &Queue, now: Instant) -> String {
        let problems = queue.problems(now);
        problems.iter().map(|problem| &problem.message).join("; ")
    }

    #[test]
    fn a_flood_of_leases_drops_only_the_oldest_leases_and_keeps_the_order() {
        let mut queue = new_queue();
        push(&mut queue, RecordKind::Fault, "fault");
        for number in 0..BACKLOG + 3 {
            push(&mut queue, RecordKind::Held, number);
        }
        push(&mut queue, RecordKind::Recovered, "recovered");

        let lines = work_through(&mut queue);
        assert_eq!(lines[..3], ["fault", "3", "4"]);
        assert_eq!(lines[BACKLOG + 1..], ["recovered"]);
        assert_eq!(queue.totals.dropped, 3);
    }

    #[test]
    fn drops_are_named_until_a_run_succeeds_after_the_backlog() {
        let mut queue = new_queue();
        for number in 0..BACKLOG + 2 {
            push(&mut queue, RecordKind::Held, number);
        }
        work_through(&mut queue);
        assert_eq!(
            messages(&queue, Instant::now()),
            "hook 1 (/bin/page) has not kept up, and has dropped 2 events"
        );

        push(&mut queue, RecordKind::Held, "later");
        work_through(&mut queue);
        assert_eq!(messages(&queue, Instant::now()), "");
        assert_eq!(queue.totals.dropped, 2);
    }

    #[test]
    fn a_run_that_survives_its_kill_is_named() {
        let mut queue = new_queue();
        let start = Instant::now();
        push(&mut queue, RecordKind::Fault, "fault");
        queue.begin_run(start).unwrap();

        assert_eq!(messages(&queue, start + Duration::from_secs(6)), "");
        assert_eq!(
            messages(&queue, start + Duration::from_secs(8)),
            "hook 1 (/bin/page) is past its timeout, and cannot be killed"
        );
    }
}
