//! Answers a request for a lease.

use std::time::Duration;

use devagent_catalog::text;
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::id::new_id;
use crate::base::process::{self, Process};
use crate::base::time::Moment;
use crate::base::users;
use crate::leases::exits::Depth;
use crate::leases::ledger::lease::Sharing;
use crate::leases::ledger::request::{Caller, Decision, Refused, RequestContext};
use crate::leases::ledger::table::Key;
use crate::leases::service::{Granted, LeaseService, is_users_own};
use crate::leases::{binding, grant, holdings};
use crate::protocol::events::Event;
use crate::protocol::history::EndCause;
use crate::protocol::leases::{Grant, LeaseRequest};
use crate::protocol::limits::seconds;

/// How many of a device's leases a grant lists, so that its size does not grow with their number.
const LEASES_IN_A_GRANT: usize = 16;
const NOT_ENFORCED: &str = "other users can open these devices: the agent cannot enforce leases \
                            (see `devagent doctor`)";

impl LeaseService {
    /// Grants a request or refuses it. A busy one with a ticket keeps its place in the queue.
    pub fn lease(
        &mut self,
        request: &LeaseRequest,
        caller: &Caller,
        ticket: Option<&str>,
    ) -> Result<Granted> {
        self.refresh(Depth::Quick)?;
        if let Some(damage) = &self.published.sightings.damage {
            return Err(Code::Failed.because(damage));
        }
        if let Some(ticket) = ticket {
            self.check_ticket(ticket, caller.uid)?;
        }

        let published = self.published.clone();
        let context = RequestContext {
            inventory: &published.inventory,
            occupancy: &published.occupancy,
            policy: &published.policy,
            request,
            caller,
            ttl: self.allowed_ttl(request, caller)?,
            newest_pid: if caller.process.is_some() {
                process::newest()
            } else {
                None
            },
            sharing: Sharing::of(request),
            ticket,
            now: Moment::now(),
            new_id: &new_id,
            is_running: &|pid| published.is_running(pid),
            user_name: &users::name,
        };
        let decision = self.decide(&context)?;
        let grant = self.build_grant(&context, &decision)?;

        let mut granted = Granted {
            grant,
            new_lease: None,
            new_devices: Vec::new(),
            is_turn: false,
        };
        if !request.dry_run {
            self.record(&decision, ticket, &mut granted)?;
        }
        if decision.is_repeat {
            self.repeated.insert(decision.lease.id.clone());
        }
        self.add_holders(&mut granted.grant);
        Ok(granted)
    }

    fn check_ticket(&self, ticket: &str, uid: u32) -> Result<()> {
        if self
            .ledger
            .queue
            .get(ticket)
            .is_some_and(|waiter| waiter.uid != uid)
        {
            return Err(Code::Usage.because(
                "this token stands for another user's place in the queue; choose another",
            ));
        }
        Ok(())
    }

    /// The TTL of the new lease. `leases.max_ttl` limits a lease that does not end with a process
    /// of its user.
    fn allowed_ttl(&self, request: &LeaseRequest, caller: &Caller) -> Result<Option<Duration>> {
        let wanted = seconds("ttl_seconds", request.ttl_seconds)?;
        let policy = &self.published.policy;
        if policy.max_ttl.is_none()
            || request.count_fits
            || is_users_own(caller.process, caller.uid)
        {
            return Ok(wanted);
        }
        policy.unbound_ttl(wanted)
    }

    /// Asks the ledger, and queues a request that may wait.
    fn decide(&mut self, context: &RequestContext<'_>) -> Result<Decision> {
        self.yield_to_neighbours(context);
        let mut answer = self.ledger.decide(context);
        // No request is refused for the sake of a holder that has exited.
        if answer.is_err() && self.exits.is_sampled() && self.refresh(Depth::Thorough)? {
            self.yield_to_neighbours(context);
            answer = self.ledger.decide(context);
        }

        match answer {
            Ok(decision) => Ok(decision),
            Err(refused) => {
                tracing::debug!(
                    uid = context.caller.uid,
                    request = ?context.request.terms,
                    "refused: {}",
                    text::printable(&refused.failure.message)
                );
                self.enqueue_if_busy(context, &refused);
                Err(refused.failure)
            }
        }
    }

    fn yield_to_neighbours(&mut self, context: &RequestContext<'_>) {
        let others = &self.neighbours.standings;
        if !others.is_empty() {
            let uid = context.caller.uid;
            let own = self.ledger.present_standing(uid);
            self.ledger.yielded = own.devices_to_yield(uid, others, context.now.time);
        }
    }

    fn enqueue_if_busy(&mut self, context: &RequestContext<'_>, refused: &Refused) {
        if let Some(ticket) = context.ticket
            && refused.failure.code == Code::Busy
        {
            let process = context.caller.pid.and_then(Process::of);
            let outcome = self.ledger.enqueue(context, ticket, process, refused);
            self.commit(outcome);
        }
    }

    fn build_grant(&mut self, context: &RequestContext<'_>, decision: &Decision) -> Result<Grant> {
        let request = context.request;
        let closed = self.enforcement.closed_devices(decision, context.policy);
        let mut grant = grant::build(&self.published, request, decision, &closed)?;
        tracing::debug!(
            uid = context.caller.uid,
            request = ?request.terms,
            lease = grant.lease,
            reason = grant.reason,
            "chose {}",
            text::printable(&device_names(&grant))
        );

        if !grant.ranks.is_empty() {
            binding::add_to_plan(
                &mut grant,
                &self.layout.get(context.inventory),
                context.inventory,
                request.bind.as_ref(),
                &decision.lease.shares,
            );
        } else if let Some(bind) = &request.bind {
            let layout = self.layout.get(context.inventory);
            grant.binding = Some(binding::choose(
                &layout,
                context.inventory,
                request,
                bind,
                decision,
            ));
        }
        if let (Some(ttl), None) = (context.ttl, request.ttl_seconds) {
            grant.warnings.push(format!(
                "this lease ends in {}, as leases.max_ttl says; `devagent renew` extends it",
                humantime::format_duration(ttl)
            ));
        }
        Ok(grant)
    }

    /// Saves a decision and puts it into force, and notes in `granted` what is new.
    fn record(
        &mut self,
        decision: &Decision,
        ticket: Option<&str>,
        granted: &mut Granted,
    ) -> Result<()> {
        self.save_and_apply(self.ledger.changes_for(decision, ticket))?;
        // Waiters may get in once one before them has left the queue, once their gang has begun, or
        // once another user holds more than before.
        if ticket.is_some()
            || decision.lease.seat.is_some()
            || self.ledger.queue.has_several_users()
        {
            self.queue_generation += 1;
        }
        if !self.enforce() {
            granted.grant.warnings.push(NOT_ENFORCED.to_owned());
        }

        if !decision.is_repeat {
            self.events.push(Event::LeaseBegan(decision.lease.facts()));
            granted.new_lease = Some(decision.lease.id.clone());
            granted.new_devices = decision.new_devices();
            granted.is_turn = decision.is_turn();
        }
        for id in &decision.evicts {
            self.end(id, EndCause::Evicted);
        }
        Ok(())
    }

    /// Lists the newest leases of each granted device among its holders.
    fn add_holders(&self, grant: &mut Grant) {
        for device in &mut grant.devices {
            let key = Key::Device(device.id.clone());
            let newest = self.ledger.leases.with(&key).rev().take(LEASES_IN_A_GRANT);
            let mut leases = newest.cloned().collect_vec();
            leases.reverse();
            holdings::add_leases(device, &leases, &self.published);
        }
    }
}

fn device_names(grant: &Grant) -> String {
    text::folded(grant.devices.iter().map(|device| device.name.as_str()))
}
