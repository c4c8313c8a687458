//! The recorder's inputs, and which of them are dropped while it is behind.

use std::collections::{HashMap, HashSet};

use tokio::sync::oneshot;

use crate::base::failure::Result;
use crate::history::class::Class;
use crate::history::parts::Snapshot;
use crate::protocol::events::{Event, LeaseFacts};
use crate::protocol::job_report::JobPart;

/// How many inputs of each lane, and how many records of each class, may wait for the disk.
pub(super) const BACKLOG: usize = 8192;

pub(super) enum Input {
    Event(Box<Event>),
    /// All leases of the ledger, once a starting agent has read it.
    Leases(Vec<LeaseFacts>),
    /// The most bytes that the history may take. Nothing is written or removed until this is known.
    Bound(u64),
    /// Is answered when all inputs before it are written.
    Flush(oneshot::Sender<()>),
    /// The flush of an agent that is stopping, which saves the open holds too.
    FinalFlush(oneshot::Sender<()>),
    /// Asks for the parts that are not in the log. With an id, those of other jobs are not needed.
    Snapshot(Option<String>, oneshot::Sender<Result<Snapshot>>),
    /// Ends the hold of the Slurm job with this number, and asks for the parts of its last run.
    CloseJob(u64, oneshot::Sender<Vec<JobPart>>),
}

/// Inputs are counted by lane, so that a flood of one kind takes no other's place in the queue.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    Events(Class),
    Inventories,
    Intervals,
    Settings,
    Flushes,
    Snapshots,
    Closings,
}

impl Lane {
    fn of(input: &Input) -> Self {
        match input {
            Input::Event(event) => Self::of_event(event),
            Input::Leases(_) | Input::Bound(_) => Self::Settings,
            Input::Flush(_) | Input::FinalFlush(_) => Self::Flushes,
            Input::Snapshot(..) => Self::Snapshots,
            Input::CloseJob(..) => Self::Closings,
        }
    }

    fn of_event(event: &Event) -> Self {
        match (Class::of_event(event), event) {
            (Some(class), _) => Self::Events(class),
            (None, Event::Sampled(_)) => Self::Intervals,
            (None, _) => Self::Inventories,
        }
    }
}

/// What the senders and the recorder both know of the queue between them.
#[derive(Default)]
pub(super) struct QueueState {
    lengths: HashMap<Lane, usize>,
    /// The leases whose beginning was dropped.
    dropped_leases: HashSet<String>,
    /// How many events have been dropped since the agent started.
    pub lost: usize,
    /// Why records are waiting in memory, if any are.
    pub delay: Option<String>,
}

impl QueueState {
    /// Counts an input as queued. Returns false if it must be dropped instead.
    pub fn admit(&mut self, input: &Input) -> bool {
        let lane = Lane::of(input);
        let has_room = self
            .lengths
            .get(&lane)
            .is_none_or(|&length| length < BACKLOG);
        let is_admitted = match input {
            Input::Event(event) => self.admit_event(event, has_room),
            _ => has_room,
        };

        if is_admitted {
            *self.lengths.entry(lane).or_default() += 1;
        } else if matches!(lane, Lane::Events(_)) {
            self.lost += 1;
        }
        is_admitted
    }

    fn admit_event(&mut self, event: &Event, has_room: bool) -> bool {
        match event {
            Event::LeaseBegan(lease) if !has_room => {
                self.dropped_leases.insert(lease.holder.id.clone());
                false
            }
            // A hold that has begun in the history must end there, even if the lane is full. There
            // are no more such ends than the ledger has leases.
            Event::LeaseEnded(lease, _) => {
                let has_begun = !self.dropped_leases.remove(&lease.holder.id);
                has_room || has_begun
            }
            _ => has_room,
        }
    }

    /// Counts an input as having left the queue.
    pub fn remove(&mut self, input: &Input) {
        if let Some(length) = self.lengths.get_mut(&Lane::of(input)) {
            *length -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Holder, HolderKind};

    use super::*;
    use crate::base::testing::inventory_of;
    use crate::protocol::events::NamedDevice;
    use crate::protocol::history::EndCause;
    use crate::protocol::usage::Interval;

    fn lease(id: usize) -> LeaseFacts {
        LeaseFacts {
            holder: Holder::new(HolderKind::Lease, id.to_string()),
            devices: Vec::new(),
            request: String::new(),
            is_reservation: false,
            parent: None,
            scheduler: None,
        }
    }

    fn input(event: Event) -> Input {
        Input::Event(Box::new(event))
    }

    fn began(id: usize) -> Input {
        input(Event::LeaseBegan(lease(id)))
    }

    fn ended(id: usize) -> Input {
        input(Event::LeaseEnded(lease(id), EndCause::Released))
    }

    fn full_of_leases() -> QueueState {
        let mut queue = QueueState::default();
        assert!((0..BACKLOG).all(|id| queue.admit(&began(id))));
        queue
    }

    #[test]
    fn a_queue_full_of_leases_still_takes_a_recovery_and_the_end_of_a_recorded_lease() {
        let mut queue = full_of_leases();
        let device = NamedDevice::of(&inventory_of("goya").devices[0]);

        assert!(!queue.admit(&began(BACKLOG)));
        assert!(!queue.admit(&ended(BACKLOG)));
        assert!(queue.admit(&ended(0)));
        assert!(queue.admit(&input(Event::Recovered(device))));
        assert_eq!(queue.lost, 2);
    }

    #[test]
    fn an_input_that_leaves_the_queue_makes_room_for_one_more() {
        let mut queue = full_of_leases();
        assert!(!queue.admit(&began(BACKLOG)));

        queue.remove(&began(0));
        assert!(queue.admit(&ended(BACKLOG)));
        assert!(!queue.admit(&began(BACKLOG + 1)));
    }

    #[test]
    fn a_dropped_round_of_readings_is_no_lost_event_and_keeps_out_no_flush() {
        let mut queue = QueueState::default();
        let round = input(Event::Sampled(Interval::default()));
        assert!((0..BACKLOG).all(|_| queue.admit(&round)));

        assert!(!queue.admit(&round));
        assert_eq!(queue.lost, 0);
        assert!(queue.admit(&Input::Flush(oneshot::channel().0)));
    }
}
