//! Answers one request. Deciding changes nothing, so a dry run differs from a real one only in that
//! it skips [`Ledger::changes_for`].

use devagent_catalog::place::count_fits;
use devagent_catalog::{DeviceId, Request};
use itertools::Itertools;

use crate::base::failure::{Code, Failure};
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::cap::Cap;
use crate::leases::ledger::change::Change;
use crate::leases::ledger::competitors::{self, Search};
use crate::leases::ledger::lease::{Hold, Lease};
use crate::leases::ledger::request::{Decision, Refused, RequestContext};
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::table::Key;
use crate::protocol::leases::LeaseState;
use crate::protocol::limits::MAX_RANKS;

pub const LEASES_PER_USER: usize = 2048;
/// How many leases may lie one inside the other.
pub(super) const MAX_NESTING: usize = 32;

impl Ledger {
    pub fn decide(&self, context: &RequestContext<'_>) -> Result<Decision, Refused> {
        if let Some(repeat) = self.find_repeat(context)? {
            return Ok(repeat);
        }

        let mut decision = match &context.request.join {
            Some(id) => self.join(context, id)?,
            None if context.request.maintenance => self.lend_for_maintenance(context)?,
            None => self.place(context)?,
        };
        decision.evicts = self.leases_to_evict(context, &decision)?;
        Ok(decision)
    }

    /// Finds the lease that an earlier try with the same token was given.
    fn find_repeat(&self, context: &RequestContext<'_>) -> Result<Option<Decision>, Failure> {
        let Some(token) = &context.request.token else {
            return Ok(None);
        };
        let key = Key::Token(context.caller.uid, token.clone());
        let Some(lease) = self.leases.with(&key).find(|lease| lease.is_live()) else {
            return Ok(None);
        };

        let has_other_terms =
            lease.token_terms.is_some() && lease.token_terms != context.token_terms();
        let has_other_limits =
            lease.token_limits.is_some() && lease.token_limits != context.token_limits();
        if has_other_terms || has_other_limits {
            return Err(Code::Usage.because(format!(
                "this token belongs to lease {}, which is for another request ({})",
                lease.id, lease.request
            )));
        }

        Ok(Some(Decision {
            is_repeat: true,
            shares: self.gang_shares(lease),
            ..Decision::of(Lease::clone(lease))
        }))
    }

    /// Chooses the leases that must end so that a decision keeps its user within
    /// [`LEASES_PER_USER`].
    fn leases_to_evict(
        &self,
        context: &RequestContext<'_>,
        decision: &Decision,
    ) -> Result<Vec<String>, Failure> {
        let uid = context.caller.uid;
        let mut total = self.leases.count(&Key::User(uid)) + decision.reservations.len();
        if decision.replaces.is_none() {
            total += 1;
        }
        let surplus = total.saturating_sub(LEASES_PER_USER);

        // Nothing else ends the leases that finished batch jobs have left behind, so the oldest
        // unbound leases of other jobs make room.
        let evicted: Vec<String> = self
            .leases
            .with(&Key::User(uid))
            .filter(|lease| lease.is_live() && context.is_other_job(lease.only_blocks()))
            .take(surplus)
            .map(|lease| lease.id.clone())
            .collect();
        if evicted.len() < surplus {
            return Err(Code::Limit.because(format!(
                "a user may have {LEASES_PER_USER} leases, and uid {uid} would have more"
            )));
        }
        Ok(evicted)
    }

    /// Whether a lease lies so deep that no further one may be put inside it.
    pub(super) fn is_at_max_nesting(&self, id: &str) -> bool {
        self.leases.lineage(Some(id)).nth(MAX_NESTING - 1).is_some()
    }

    /// Refuses to put another lease inside `parent`, unless that is the caller's and not too deep.
    fn check_parent(&self, context: &RequestContext<'_>, parent: &Lease) -> Result<(), Failure> {
        context.check_access(parent)?;
        if self.is_at_max_nesting(&parent.id) {
            return Err(Code::Limit.because(format!(
                "leases may be nested {MAX_NESTING} deep, and lease {} is that deep",
                parent.id
            )));
        }
        Ok(())
    }

    fn join(&self, context: &RequestContext<'_>, id: &str) -> Result<Decision, Failure> {
        let Some(host) = self.live(id) else {
            return Err(Code::Unknown.because(format!("there is no lease {id:?} to join")));
        };
        self.check_parent(context, host)?;
        for hold in &host.holds {
            if self.is_used_outside(context, host, hold) {
                return Err(Code::Busy.because(format!(
                    "lease {id} was left by a batch job, and {} has gone to another holder",
                    hold.device
                )));
            }
        }

        let reason = format!("joined lease {id}");
        let lease = context.new_lease(&host.request, Some(host), host.holds.clone(), reason);
        Ok(Decision::of(Lease {
            role: LeaseState::Joined,
            sharing: host.sharing,
            memory_bytes: None,
            ..lease
        }))
    }

    /// Whether `host` is a job's unbound lease, and the device of `hold` is in use outside it.
    pub(super) fn is_used_outside(
        &self,
        context: &RequestContext<'_>,
        host: &Lease,
        hold: &Hold,
    ) -> bool {
        let Some(device) = context.inventory.device(&hold.device) else {
            return false;
        };
        if !device.policy.dedicated || host.only_blocks().is_none() {
            return false;
        }

        let outside = competitors::find(&self.leases, context, Some(host), Search::OutsideParent);
        if outside.contains_key(&device.id) {
            return true;
        }
        let availability = Availability::new(self, context, Some(host));
        !availability.obstacles_on(device).is_empty()
    }

    /// The live lease inside which the request is made, if there is one.
    fn find_parent(&self, context: &RequestContext<'_>) -> Result<Option<&Lease>, Failure> {
        let Some(id) = &context.request.parent else {
            return Ok(None);
        };
        // A parent that this ledger does not know is on another node, or is over.
        let Some(parent) = self.leases.get(id) else {
            return Ok(None);
        };
        if parent.role == LeaseState::Reserved {
            return Ok(None);
        }

        self.check_parent(context, parent)?;
        if parent.is_live() {
            Ok(Some(parent))
        } else {
            Ok(None)
        }
    }

    fn place(&self, context: &RequestContext<'_>) -> Result<Decision, Refused> {
        let request = Request::parse(&context.request.terms, context.inventory)?;
        let parent = self.find_parent(context)?;
        let mut availability = Availability::new(self, context, parent);
        let cap = Cap::of(&self.leases, context);

        // A rank may trade its reservation for a nearer device, but that must not take a user who
        // is at the cap beyond it.
        if let Some(cap) = &cap
            && cap.is_reached()
        {
            availability.allowed = Some(cap.allowed_with(&[]));
        }
        if let Some(decision) = self.claim_reservation(&availability, &request) {
            return Ok(decision);
        }
        availability.allowed = None;

        let mut decision = match &cap {
            Some(cap) => cap.place_within(&mut availability, &request, |availability| {
                self.place_unreserved(availability, &request)
            })?,
            None => self.place_unreserved(&availability, &request)?,
        };

        if parent.is_none() {
            let taken = decision.all_holds().map(|hold| &hold.device).unique();
            decision.passed = Some(availability.ahead.passed_by_taking(taken));
        }
        if context.request.count_fits {
            if let Some(cap) = &cap {
                availability.allowed =
                    Some(cap.allowed_for_count(&availability, &request, &decision));
            }
            let offers = availability.offers();
            decision.fits = Some(count_fits(
                context.inventory,
                &offers,
                &request,
                context.placement_options(),
                MAX_RANKS as usize,
            ));
        }
        Ok(decision)
    }

    /// The changes that record a decision. The caller saves them before applying them, and then
    /// ends the evicted leases.
    pub fn changes_for(&self, decision: &Decision, ticket: Option<&str>) -> Vec<Change> {
        let mut changes = Vec::new();
        if let Some(ticket) = ticket
            && self.queue.get(ticket).is_some()
        {
            changes.push(Change::Waiter(ticket.to_owned(), None));
        }
        if decision.is_repeat {
            return changes;
        }

        changes.extend(self.lease_changes(decision));

        let lease = &decision.lease;
        if let (Some(seat), Some(rank)) = (&lease.seat, decision.rank) {
            if let Some(gang) = &decision.new_gang {
                changes.push(Change::Gang(seat.gang.clone(), Some(gang.clone())));
            }
            let served = self.served_with(&seat.gang, rank);
            changes.push(Change::Served(seat.gang.clone(), Some(served)));
        }

        if let Some(passed) = &decision.passed {
            changes.extend(self.queue.changes_for_turn(lease.uid, passed));
        }
        if lease.sharing.is_shared() && lease.role != LeaseState::Joined {
            changes.push(Change::Turns(self.turns_after(decision)));
        }
        changes
    }

    /// Numbers and adds a decision's lease and reservations. A lease that replaces a reservation
    /// takes over its number.
    fn lease_changes(&self, decision: &Decision) -> Vec<Change> {
        let mut changes = Vec::new();
        let mut next_number = self.leases.next_number();

        let replaced = decision
            .replaces
            .as_ref()
            .and_then(|id| self.leases.get(id));
        let mut lease = decision.lease.clone();
        if let Some(reservation) = replaced {
            changes.push(Change::Lease(reservation.id.clone(), None));
            lease.number = reservation.number;
        } else {
            lease.number = next_number;
            next_number += 1;
        }
        changes.push(Change::lease(lease));

        for (number, reservation) in (next_number..).zip(&decision.reservations) {
            changes.push(Change::lease(Lease {
                number,
                ..reservation.clone()
            }));
        }
        changes
    }

    /// The order of turns, with the devices of this decision moved to the end.
    fn turns_after(&self, decision: &Decision) -> Vec<DeviceId> {
        let mut turns = self.turns.clone();
        for hold in decision.all_holds() {
            turns.retain(|device| *device != hold.device);
            turns.push(hold.device.clone());
        }
        turns
    }
}
