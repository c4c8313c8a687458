//! Answers one request. Deciding changes nothing, so a dry run is the real thing less [`Ledger::changes_for`].

use devagent_catalog::Request;
use devagent_catalog::place::count_fits;

use crate::base::failure::{Code, Failure};
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::cap::Cap;
use crate::leases::ledger::change::Change;
use crate::leases::ledger::lease::{Hold, Lease};
use crate::leases::ledger::request::{Decision, Refused, RequestContext};
use crate::leases::ledger::rivals;
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::table::Key;
use crate::protocol::leases::LeaseState;
use crate::protocol::limits::MOST_RANKS;

pub const LEASES_PER_USER: usize = 2048;
/// How many leases may lie one inside the other.
pub const MOST_NESTING: usize = 32;

impl Ledger {
    pub fn decide(&self, context: &RequestContext<'_>) -> Result<Decision, Refused> {
        if let Some(repeat) = self.repeat(context)? {
            return Ok(repeat);
        }
        let mut decision = match &context.request.join {
            Some(id) => self.join(context, id)?,
            None => self.place(context)?,
        };
        let user = Key::User(context.caller.uid);
        let added = decision.reservations.len() + usize::from(decision.replaces.is_none());
        let surplus = (self.leases.count(&user) + added).saturating_sub(LEASES_PER_USER);
        // Nothing ends the leases that finished batch jobs have left, so the oldest of other jobs' make room.
        let left_over =
            self.leases.with(&user).filter(|lease| lease.is_live() && context.is_other_job(lease.only_blocks()));
        decision.evicts = left_over.take(surplus).map(|lease| lease.id.clone()).collect();
        if decision.evicts.len() < surplus {
            let why =
                format!("a user may have {LEASES_PER_USER} leases, and uid {} would have more", context.caller.uid);
            return Err(Code::Limit.because(why).into());
        }
        Ok(decision)
    }

    /// The lease that an earlier try with the same token was given.
    fn repeat(&self, context: &RequestContext<'_>) -> Result<Option<Decision>, Failure> {
        let Some(token) = &context.request.token else { return Ok(None) };
        let Some(lease) =
            self.leases.with(&Key::Token(context.caller.uid, token.clone())).find(|lease| lease.is_live())
        else {
            return Ok(None);
        };
        let differs = |kept: &Option<String>, asked: Option<String>| kept.is_some() && *kept != asked;
        if differs(&lease.token_terms, context.token_terms()) || differs(&lease.token_limits, context.token_limits()) {
            let why =
                format!("this token belongs to lease {}, which is for another request ({})", lease.id, lease.request);
            return Err(Code::Usage.because(why));
        }
        Ok(Some(Decision { is_repeat: true, shares: self.shares(lease), ..Decision::of(Lease::clone(lease)) }))
    }

    /// Refuses to put another lease inside `parent`, unless it is the caller's and not too deep.
    fn check_parent(&self, context: &RequestContext<'_>, parent: &Lease) -> Result<(), Failure> {
        context.may_use(parent)?;
        match self.leases.lineage(Some(&parent.id)).nth(MOST_NESTING - 1) {
            Some(_) => Err(Code::Limit
                .because(format!("leases may be nested {MOST_NESTING} deep, and lease {} is that deep", parent.id))),
            None => Ok(()),
        }
    }

    fn join(&self, context: &RequestContext<'_>, id: &str) -> Result<Decision, Failure> {
        let host = self.live(id).ok_or_else(|| Code::Unknown.because(format!("there is no lease {id:?} to join")))?;
        self.check_parent(context, host)?;
        if let Some(hold) = host.holds.iter().find(|hold| self.has_outer_rival(context, host, hold)) {
            let why = format!("lease {id} was left by a batch job, and {} has gone to another holder", hold.device);
            return Err(Code::Busy.because(why));
        }
        let lease = context.lease(host.request.clone(), Some(host), host.holds.clone(), format!("joined lease {id}"));
        Ok(Decision::of(Lease { role: LeaseState::Joined, sharing: host.sharing, memory_bytes: None, ..lease }))
    }

    /// Whether a device that a job's unbound lease has is in use outside that lease.
    pub(super) fn has_outer_rival(&self, context: &RequestContext<'_>, host: &Lease, hold: &Hold) -> bool {
        let Some(device) = context.inventory.device(&hold.device).filter(|device| device.policy.dedicated) else {
            return false;
        };
        host.only_blocks().is_some()
            && (rivals::of(&self.leases, context, Some(host), false).contains_key(&device.id)
                || !Availability::new(self, context, Some(host)).obstacles_on(device).is_empty())
    }

    fn place(&self, context: &RequestContext<'_>) -> Result<Decision, Refused> {
        let request = Request::parse(&context.request.terms, context.inventory)?;
        // A parent that this ledger does not know is on another node, or is over.
        let parent = context
            .request
            .parent
            .as_ref()
            .and_then(|id| self.leases.get(id))
            .filter(|lease| lease.role != LeaseState::Reserved);
        if let Some(parent) = parent {
            self.check_parent(context, parent)?;
        }
        let mut availability =
            Availability::new(self, context, parent.filter(|parent| parent.is_live()).map(AsRef::as_ref));
        let cap = Cap::of(&self.leases, context);
        // A rank may trade its reservation for a nearer device, but not for one more.
        availability.allowed = cap.as_ref().and_then(Cap::own_if_reached);
        if let Some(claim) = self.claim(&availability, &request) {
            return Ok(claim);
        }
        availability.allowed = None;

        let place = |availability: &Availability<'_>| {
            self.reserve(availability, &request).unwrap_or_else(|| availability.alone(&request))
        };
        let mut decision = match &cap {
            Some(cap) => cap.keep_to(&mut availability, &request, place)?,
            None => place(&availability)?,
        };
        if context.request.count_fits {
            availability.allowed = cap.map(|cap| cap.room_for_more(&availability, &request, &decision));
            let offers = availability.offers();
            decision.fits = Some(count_fits(context.inventory, &offers, &request, context.wish(), MOST_RANKS as usize));
        }
        Ok(decision)
    }

    /// What recording a decision takes. Its caller saves these before it applies them, and then ends what is evicted.
    pub fn changes_for(&self, decision: &Decision, ticket: Option<&str>) -> Vec<Change> {
        let waiter = ticket.filter(|ticket| self.queue.get(ticket).is_some());
        let mut changes = Vec::from_iter(waiter.map(|ticket| Change::Waiter(ticket.to_owned(), None)));
        if decision.is_repeat {
            return changes;
        }
        let replaced = decision.replaces.as_ref().and_then(|id| self.leases.get(id));
        changes.extend(replaced.map(|reservation| Change::Lease(reservation.id.clone(), None)));
        let leases = [&decision.lease].into_iter().chain(&decision.reservations);
        let numbers = replaced.map(|reservation| reservation.number).into_iter().chain(self.leases.next_number()..);
        changes.extend(
            leases.clone().zip(numbers).map(|(lease, number)| Change::lease(Lease { number, ..lease.clone() })),
        );
        if let Some((seat, rank)) = decision.lease.seat.as_ref().zip(decision.rank) {
            changes.extend(decision.gang.clone().map(|gang| Change::Gang(seat.gang.clone(), Some(gang))));
            changes.push(Change::Served(seat.gang.clone(), Some(self.served_with(&seat.gang, rank))));
        }
        if decision.lease.sharing.is_shared() && decision.lease.role != LeaseState::Joined {
            let mut turns = self.turns.clone();
            for hold in leases.flat_map(|lease| &lease.holds) {
                turns.retain(|device| *device != hold.device);
                turns.push(hold.device.clone());
            }
            changes.push(Change::Turns(turns));
        }
        changes
    }
}
