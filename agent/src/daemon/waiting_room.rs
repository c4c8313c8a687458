//! The requests that wait at the agent. When something changes, the lease thread tries them again,
//! and the ledger refuses those whose turn has not come.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::base::failure::{Code, Result};
use crate::leases::ledger::lease::Waiter;
use crate::leases::ledger::request::Caller;
use crate::leases::ledger::state::Ledger;
use crate::leases::service::{Granted, LeaseService};
use crate::protocol::leases::LeaseRequest;

/// How long the queue is worked on before other requests get their turn.
const TIME_SLICE: Duration = Duration::from_millis(20);

pub(super) type Reply = oneshot::Sender<Result<Granted>>;

/// A request whose client waits for the answer.
struct Parked {
    request: LeaseRequest,
    caller: Caller,
    reply: Reply,
    /// The room's generation at the request's last try.
    last_try: u64,
}

/// The state of the room and of the ledger's queue for which a pass over the waiters began.
#[derive(Clone, Copy, Default, PartialEq)]
struct Generations {
    room: u64,
    queue: u64,
}

#[derive(Default)]
pub(super) struct WaitingRoom {
    /// The requests, by their tickets.
    parked: HashMap<String, Parked>,
    /// Counts the changes, such as a new inventory, after which any waiter may want other devices
    /// than before.
    generation: u64,
    last_pass: Generations,
    /// The place in the queue at which the current pass goes on. `None` between two passes.
    cursor: Option<u64>,
    awaits_disk: bool,
}

/// Sends an answer. A grant for a client that has gone is withdrawn.
pub(super) fn answer(service: &mut LeaseService, reply: Reply, answer: Result<Granted>) {
    if let Err(Ok(undelivered)) = reply.send(answer)
        && let Some(lease) = undelivered.new_lease
    {
        service.withdraw(&lease);
    }
}

impl WaitingRoom {
    /// Answers a request at once, or parks it in the place of any earlier one with its ticket.
    pub fn enter(
        &mut self,
        service: &mut LeaseService,
        ticket: String,
        request: LeaseRequest,
        caller: Caller,
        reply: Reply,
    ) {
        let parked = Parked {
            request,
            caller,
            reply,
            last_try: self.generation,
        };
        self.try_once(service, ticket, parked);
    }

    fn try_once(&mut self, service: &mut LeaseService, ticket: String, mut parked: Parked) {
        let result = service.lease(&parked.request, &parked.caller, Some(&ticket));
        let waiter = service.ledger().queue.get(&ticket);
        let is_queued = waiter.is_some_and(|waiter| waiter.uid == parked.caller.uid);
        if !is_queued {
            return answer(service, parked.reply, result);
        }

        match &result {
            Err(failure) if service.store.write_error() == Some(failure) => self.awaits_disk = true,
            Err(failure) if failure.code == Code::Busy => {}
            _ => {
                service.leave_queue(&ticket);
                return answer(service, parked.reply, result);
            }
        }
        parked.last_try = self.generation;
        self.parked.insert(ticket, parked);
    }

    /// Gives a waiter whose time is up its last try, and answers it.
    pub fn time_out(&mut self, service: &mut LeaseService, ticket: &str) {
        let Some(parked) = self.parked.remove(ticket) else {
            return;
        };
        let result = service.lease(&parked.request, &parked.caller, Some(ticket));
        service.leave_queue(ticket);
        answer(service, parked.reply, result);
    }

    /// Drops a waiter whose client has gone, unless a newer connection has taken its place.
    pub fn leave(&mut self, service: &mut LeaseService, ticket: &str) {
        if self
            .parked
            .get(ticket)
            .is_some_and(|parked| parked.reply.is_closed())
        {
            self.parked.remove(ticket);
            service.leave_queue(ticket);
        }
    }

    /// Answers a waiter whose place in the queue this user has released.
    pub fn dismiss(&mut self, ticket: &str, uid: u32) {
        let Some(parked) = self.parked.remove(ticket) else {
            return;
        };
        let failure = Code::Busy.because(format!("uid {uid} has ended this wait"));
        // The client may have gone.
        let _ = parked.reply.send(Err(failure));
    }

    /// Whether a grant could not be saved, and so is to be tried again.
    pub fn awaits_disk(&self) -> bool {
        self.awaits_disk
    }

    /// Has every waiter tried again.
    pub fn retry_all(&mut self) {
        self.generation += 1;
    }

    /// Has those waiters tried again that no earlier waiter holds back.
    pub fn retry_unblocked(&mut self) {
        self.awaits_disk = false;
        self.cursor = Some(0);
    }

    /// Tries the waiters that a change may have let in. Returns whether there is more to do.
    pub fn serve(&mut self, service: &mut LeaseService) -> bool {
        let start = Instant::now();
        while start.elapsed() < TIME_SLICE {
            if self.cursor.is_none() {
                let current = Generations {
                    room: self.generation,
                    queue: service.queue_generation,
                };
                if current == self.last_pass {
                    return false;
                }
                self.last_pass = current;
            }
            self.try_next(service);
        }
        true
    }

    /// Takes one step of the current pass, or ends it.
    fn try_next(&mut self, service: &mut LeaseService) {
        let ledger = service.ledger();
        let place = self.cursor.take().unwrap_or(0);
        let next = ledger
            .queue
            .from(place)
            .find(|waiter| self.is_worth_trying(waiter, ledger));
        let Some(waiter) = next else { return };

        self.cursor = Some(waiter.number + 1);
        if let Some((ticket, parked)) = self.parked.remove_entry(&waiter.ticket) {
            self.try_once(service, ticket, parked);
        }
    }

    fn is_worth_trying(&self, waiter: &Waiter, ledger: &Ledger) -> bool {
        let Some(parked) = self.parked.get(&waiter.ticket) else {
            return false;
        };
        parked.last_try != self.generation || !ledger.is_stuck(waiter)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tempfile::TempDir;

    use super::*;
    use crate::base::testing::inventory_of;
    use crate::leases::copy::LedgerCopy;
    use crate::leases::credentials::Credentials;
    use crate::leases::exits::ExitWatch;
    use crate::leases::published::PublishedInventory;
    use crate::leases::store::Store;
    use crate::protocol::privacy::Viewer;

    type Answer = oneshot::Receiver<Result<Granted>>;

    /// A node on which every request is for the same GPU.
    struct Node {
        service: LeaseService,
        room: WaitingRoom,
        _state: TempDir,
    }

    impl Node {
        /// Also returns the lease that holds the GPU.
        fn with_held_gpu() -> (Self, String) {
            let state = tempfile::tempdir().unwrap();
            let published = PublishedInventory::new(inventory_of("h100"), Arc::default());
            let store = Store::new(
                state.path(),
                LedgerCopy::of_agent(state.path()),
                "boot".to_owned(),
            );
            let service = LeaseService::new(published, store, ExitWatch::default());

            let mut node = Self {
                service,
                room: WaitingRoom::default(),
                _state: state,
            };
            let lease = granted_lease(&mut node.ask("holder"));
            (node, lease)
        }

        fn ask(&mut self, ticket: &str) -> Answer {
            let request = LeaseRequest {
                terms: vec!["gpu0".to_owned()],
                ..LeaseRequest::default()
            };
            let caller = Credentials::own()
                .caller(&request, false, Viewer::Everything)
                .unwrap();
            let (reply, answer) = oneshot::channel();
            self.room
                .enter(&mut self.service, ticket.to_owned(), request, caller, reply);
            answer
        }

        fn release(&mut self, lease: &str) {
            self.service.release(Credentials::own(), lease).unwrap();
            while self.room.serve(&mut self.service) {}
        }
    }

    fn granted_lease(answer: &mut Answer) -> String {
        answer.try_recv().unwrap().unwrap().new_lease.unwrap()
    }

    #[test]
    fn waiters_get_a_device_in_the_order_in_which_they_came() {
        let (mut node, lease) = Node::with_held_gpu();
        let mut first = node.ask("first");
        let mut second = node.ask("second");
        assert!(first.is_empty());

        node.release(&lease);
        assert!(second.is_empty());
        node.release(&granted_lease(&mut first));
        granted_lease(&mut second);
    }

    #[test]
    fn a_grant_for_a_client_that_has_gone_passes_to_the_next_waiter() {
        let (mut node, lease) = Node::with_held_gpu();
        drop(node.ask("gone"));
        let mut next = node.ask("next");

        node.release(&lease);
        granted_lease(&mut next);
    }

    #[test]
    fn a_client_that_has_connected_anew_keeps_its_place() {
        let (mut node, _) = Node::with_held_gpu();
        drop(node.ask("token"));
        let second_connection = node.ask("token");
        node.room.leave(&mut node.service, "token");
        assert_eq!(node.service.ledger().queue.len(), 1);

        drop(second_connection);
        node.room.leave(&mut node.service, "token");
        assert!(node.service.ledger().queue.is_empty());
    }

    #[test]
    fn a_waiter_whose_time_is_up_is_refused_and_leaves_the_queue() {
        let (mut node, _) = Node::with_held_gpu();
        let mut answer = node.ask("late");
        node.room.time_out(&mut node.service, "late");

        assert!(
            answer
                .try_recv()
                .unwrap()
                .is_err_and(|failure| failure.code == Code::Busy)
        );
        assert!(node.service.ledger().queue.is_empty());
    }
}
