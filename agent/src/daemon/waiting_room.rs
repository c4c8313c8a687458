//! The requests that wait at the agent. The lease thread tries them again, in the queue's order, when something changes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::base::failure::{Code, Result};
use crate::leases::ledger::request::Caller;
use crate::leases::service::{Granted, LeaseService};
use crate::protocol::leases::LeaseRequest;

/// How long the queue is worked on before other requests get their turn.
const SLICE: Duration = Duration::from_millis(20);

pub(super) type Reply = oneshot::Sender<Result<Granted>>;

struct Parked {
    request: LeaseRequest,
    caller: Caller,
    reply: Reply,
    /// The room's `generation` at its last try.
    tried: u64,
}

#[derive(Default)]
pub(super) struct WaitingRoom {
    /// By ticket.
    parked: HashMap<String, Parked>,
    /// Counts the changes, such as a new inventory, after which any waiter may want other devices than before.
    generation: u64,
    /// The generation, and that of the service's queue, for which the last pass began.
    served: (u64, u64),
    /// The place in the queue at which that pass goes on.
    cursor: Option<u64>,
    /// A grant could not be saved, so it is to be tried again.
    pub awaits_disk: bool,
}

/// Sends an answer. A grant for a client that has gone is withdrawn.
pub(super) fn answer(service: &mut LeaseService, reply: Reply, answer: Result<Granted>) {
    if let Err(Ok(Granted { new_lease: Some(lease), .. })) = reply.send(answer) {
        service.withdraw(&lease);
    }
}

impl WaitingRoom {
    /// Answers a request at once, or parks it. It takes the place of an earlier one with its ticket.
    pub fn enter(
        &mut self,
        service: &mut LeaseService,
        ticket: String,
        request: LeaseRequest,
        caller: Caller,
        reply: Reply,
    ) {
        self.try_once(service, ticket, Parked { request, caller, reply, tried: self.generation });
    }

    fn try_once(&mut self, service: &mut LeaseService, ticket: String, parked: Parked) {
        let result = service.lease(&parked.request, &parked.caller, Some(&ticket));
        let is_queued = service.ledger().queue.get(&ticket).is_some_and(|waiter| waiter.uid == parked.caller.uid);
        let is_unsaved = result.as_ref().is_err_and(|failure| Some(failure) == service.store.write_error());
        if is_queued && (is_unsaved || result.as_ref().is_err_and(|failure| failure.code == Code::Busy)) {
            self.awaits_disk |= is_unsaved;
            self.parked.insert(ticket, Parked { tried: self.generation, ..parked });
            return;
        }
        if is_queued {
            service.leave_queue(&ticket);
        }
        answer(service, parked.reply, result);
    }

    /// Gives a waiter whose time is up its last answer.
    pub fn time_out(&mut self, service: &mut LeaseService, ticket: &str) {
        if let Some(parked) = self.parked.remove(ticket) {
            let result = service.lease(&parked.request, &parked.caller, Some(ticket));
            service.leave_queue(ticket);
            answer(service, parked.reply, result);
        }
    }

    /// Drops a waiter whose client has gone, unless a newer connection has taken its place.
    pub fn leave(&mut self, service: &mut LeaseService, ticket: &str) {
        if self.parked.get(ticket).is_some_and(|parked| parked.reply.is_closed()) {
            self.parked.remove(ticket);
            service.leave_queue(ticket);
        }
    }

    /// Tells a waiter that someone has released its place.
    pub fn dismiss(&mut self, ticket: &str, uid: u32) {
        if let Some(parked) = self.parked.remove(ticket) {
            let _ = parked.reply.send(Err(Code::Busy.because(format!("uid {uid} has ended this wait")))); // The client has gone.
        }
    }

    /// Has every waiter tried again.
    pub fn reconsider(&mut self) {
        self.generation += 1;
    }

    /// Has those waiters tried again that nobody holds back.
    pub fn nudge(&mut self) {
        self.awaits_disk = false;
        self.cursor = Some(0);
    }

    /// Tries the waiters that a change may have let in. Returns whether there is more to do.
    pub fn serve(&mut self, service: &mut LeaseService) -> bool {
        let start = Instant::now();
        while start.elapsed() < SLICE {
            let now = (self.generation, service.queue_generation);
            if self.cursor.is_none() && std::mem::replace(&mut self.served, now) == now {
                return false;
            }
            let ledger = service.ledger();
            let next = ledger.queue.from(self.cursor.unwrap_or(0)).find(|waiter| {
                self.parked
                    .get(&waiter.ticket)
                    .is_some_and(|parked| parked.tried != self.generation || !ledger.is_stuck(waiter))
            });
            self.cursor = next.map(|waiter| waiter.number + 1);
            if let Some((ticket, parked)) = next.and_then(|waiter| self.parked.remove_entry(&waiter.ticket)) {
                self.try_once(service, ticket, parked);
            }
        }
        true
    }
}
