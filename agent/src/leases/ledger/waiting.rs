//! How a request enters the queue, keeps its place and leaves.

use std::time::Duration;

use itertools::Itertools;
use serde_json::json;

use crate::base::digest;
use crate::base::process::Process;
use crate::base::time::Moment;
use crate::leases::ledger::change::{Change, Outcome};
use crate::leases::ledger::lease::Waiter;
use crate::leases::ledger::request::{Refused, RequestContext};
use crate::leases::ledger::standing::Standing;
use crate::leases::ledger::state::Ledger;
use crate::protocol::leases::LeaseRequest;

/// How long a new agent keeps the place of a waiter that has not asked again.
pub(super) const RECONNECT_TIMEOUT: Duration = Duration::from_secs(10);

impl Ledger {
    /// Gives a request a place in the queue, or updates the record at the place that it has.
    /// `process` is the process that asks.
    pub fn enqueue(
        &mut self,
        context: &RequestContext<'_>,
        ticket: &str,
        process: Option<Process>,
        refused: &Refused,
    ) -> Outcome {
        let request = context.request;
        let queued = self.queue.get(ticket);
        let (number, since) = match queued {
            Some(queued) => (queued.number, queued.since),
            None => (self.queue.next_place(), context.now.time),
        };
        let gang = context.gang().map(|gang| context.gang_key(gang));
        let waiter = Waiter {
            ticket: ticket.to_owned(),
            number,
            uid: context.caller.uid,
            request: context.describe(&request.terms.join(" ")),
            since,
            process,
            deadline: None,
            parent: request.parent.clone().filter(|id| self.live(id).is_some()),
            wanted: refused.wanted.clone(),
            audience: refused.audience.clone(),
            job: request.job.clone(),
            request_digest: request_digest(request, gang.as_deref()),
            gang,
            is_capped: refused.is_capped,
            passes: queued.map_or(0, |queued| queued.passes),
        };

        let mut outcome = Outcome {
            only_enqueued: queued.is_none(),
            ..Outcome::default()
        };
        if queued.is_none_or(|queued| **queued != waiter) {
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

    /// Keeps the places of the last agent's waiters for a while, so that the order does not depend
    /// on who asks again first.
    pub fn await_waiters(&mut self, now: Moment, is_alive: &dyn Fn(Process) -> bool) -> Outcome {
        let mut outcome = Outcome::default();
        for waiter in self.queue.from(0).cloned().collect_vec() {
            let change = if waiter.process.is_none_or(is_alive) {
                let deadline = Some(now.uptime + RECONNECT_TIMEOUT);
                Change::waiter(Waiter {
                    deadline,
                    ..Waiter::clone(&waiter)
                })
            } else {
                Change::Waiter(waiter.ticket.clone(), None)
            };
            self.record(change, &mut outcome);
        }
        outcome
    }

    /// The standing of the user whose own ledger this is, as it should be published now.
    pub fn present_standing(&self, uid: u32) -> Standing {
        self.standing
            .updated(&self.queue, self.leases.weight_of(uid))
    }

    /// Whether a waiter is sure to be refused again, for as long as the inventory is the same.
    pub fn is_stuck(&self, waiter: &Waiter) -> bool {
        let has_lost_parent = waiter
            .parent
            .as_ref()
            .is_some_and(|parent| self.live(parent).is_none());
        let has_gang = waiter
            .gang
            .as_ref()
            .is_some_and(|key| self.gangs.contains_key(key));
        !has_lost_parent && !has_gang && !waiter.is_capped && self.is_held_back(waiter)
    }
}

fn request_digest(request: &LeaseRequest, gang_key: Option<&str>) -> String {
    let parts = json!([
        request.terms,
        request.shared,
        request.within,
        request.within_units,
        request.parent,
        request.job,
        gang_key,
        request.memory_bytes,
        request.ranks
    ]);
    digest::of(&parts.to_string())
}
