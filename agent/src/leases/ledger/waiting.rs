//! How a request enters the queue, keeps its place and leaves.

use std::time::Duration;

use itertools::Itertools;

use crate::base::digest;
use crate::base::process::Process;
use crate::base::time::Moment;
use crate::leases::ledger::change::{Change, Outcome};
use crate::leases::ledger::lease::Waiter;
use crate::leases::ledger::request::{Refused, RequestContext};
use crate::leases::ledger::state::Ledger;
use crate::protocol::limits::TEXT_LIMIT;

/// How long a new agent keeps the place of a waiter that has not asked again.
pub(super) const GRACE: Duration = Duration::from_secs(10);

impl Ledger {
    /// Takes a place in the queue, or brings it up to date. `process` is the one that asks.
    pub fn enqueue(
        &mut self,
        context: &RequestContext<'_>,
        ticket: &str,
        process: Option<Process>,
        refused: &Refused,
    ) -> Outcome {
        let body = context.request;
        let earlier = self.queue.get(ticket);
        let gang = context.gang().map(|(_, key)| key);
        let request_digest = serde_json::json!([
            body.terms,
            body.shared,
            body.within,
            body.within_units,
            body.parent,
            body.job,
            gang,
            body.memory_bytes
        ]);
        let waiter = Waiter {
            ticket: ticket.to_owned(),
            number: earlier.map_or(self.queue.next_place(), |earlier| earlier.number),
            uid: context.caller.uid,
            request: body.terms.join(" ").chars().take(TEXT_LIMIT).collect(),
            since: earlier.map_or(context.now.time, |earlier| earlier.since),
            process,
            deadline: None,
            parent: body.parent.clone().filter(|id| self.live(id).is_some()),
            wanted: refused.wanted.clone(),
            audience: refused.audience.clone(),
            job: body.job.clone(),
            gang,
            request_digest: digest::of(&request_digest.to_string()),
            is_capped: refused.is_capped,
        };
        let mut outcome = Outcome { only_queues: earlier.is_none(), ..Outcome::default() };
        if earlier.is_none_or(|earlier| **earlier != waiter) {
            self.record(Change::waiter(waiter), &mut outcome);
        }
        outcome
    }

    pub fn leave_queue(&mut self, ticket: &str) -> Outcome {
        let mut outcome = Outcome::default();
        if self.queue.get(ticket).is_some() {
            self.record(Change::Waiter(ticket.to_owned(), None), &mut outcome);
        }
        outcome
    }

    /// Keeps the places of the last agent's waiters for a while, so that the order does not depend on who asks again first.
    pub fn await_waiters(&mut self, now: Moment, is_alive: &dyn Fn(Process) -> bool) -> Outcome {
        let mut outcome = Outcome::default();
        for waiter in self.queue.from(0).cloned().collect_vec() {
            let change = match waiter.process.is_none_or(is_alive) {
                true => Change::waiter(Waiter { deadline: Some(now.uptime + GRACE), ..Waiter::clone(&waiter) }),
                false => Change::Waiter(waiter.ticket.clone(), None),
            };
            self.record(change, &mut outcome);
        }
        outcome
    }

    /// Whether a waiter is sure to be refused again, for as long as the inventory is the same.
    pub fn is_stuck(&self, waiter: &Waiter) -> bool {
        let has_lost_parent = waiter.parent.as_ref().is_some_and(|parent| self.live(parent).is_none());
        let has_gang = waiter.gang.as_ref().is_some_and(|key| self.gangs.contains_key(key));
        !has_lost_parent && !has_gang && !waiter.is_capped && self.queue.is_held_back(waiter)
    }
}
