//! Takes over what a user held or waited for while there was no agent. The user wrote those records, so none is trusted
//! further than that user's own request would be.

use std::num::NonZeroU64;
use std::time::Duration;

use devagent_catalog::place::Units;
use devagent_catalog::{Device, Held, Inventory, Obstacle, Occupancy, Owner};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::time::Moment;
use crate::config::leases::LeasePolicy;
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::cap::Cap;
use crate::leases::ledger::change::{Change, Outcome};
use crate::leases::ledger::decide::{LEASES_PER_USER, MOST_NESTING};
use crate::leases::ledger::gang::{MOST_HOLDS, RESERVATION};
use crate::leases::ledger::job::Job;
use crate::leases::ledger::job::TakenIn;
use crate::leases::ledger::lease::{Gang, HeldDevices, Hold, Lease, Seat, Waiter, is_slurms};
use crate::leases::ledger::request::{Caller, RequestContext};
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::table::Key;
use crate::leases::ledger::waiting::GRACE;
use crate::occupancy::owners::Owners;
use crate::protocol::events::Event;
use crate::protocol::leases::{BatchJob, LeaseRequest, LeaseState};
use crate::protocol::limits::{FOREVER, MOST_RANKS, TEXT_LIMIT};
use crate::protocol::privacy::Viewer;

/// Whose records are taken over, and on which terms.
pub struct Adoption<'a> {
    pub uid: u32,
    pub inventory: &'a Inventory,
    pub occupancy: &'a Occupancy,
    pub owners: &'a Owners,
    pub policy: &'a LeasePolicy,
    pub now: Moment,
    pub occasion: Occasion,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// The agent is starting, and has found the records itself.
    Start,
    /// A command sends them.
    HandOver,
    /// A command with no agent only reckons with them, and they stay in the ledger that they are from.
    Glance,
}

/// A lease on its way to another ledger. The first of a gang brings what its ranks have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transfer {
    #[serde(flatten)]
    pub lease: Lease,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    its_gang: Option<(Gang, Vec<u32>)>,
}

/// What is known of a lease's process.
#[derive(Default)]
pub struct ProcessFacts {
    pub job: Option<BatchJob>,
    /// It is the user's own, so `leases.max_ttl` does not apply.
    pub is_own: bool,
}

/// What has become of a record.
#[derive(Debug, Default)]
pub struct Adopted {
    pub outcome: Outcome,
    /// The names of the devices that it does not keep, because they have another holder.
    pub lost: Vec<String>,
}

fn is_id(text: &str) -> bool {
    (1..=32).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

fn short(text: &str) -> String {
    text.chars().take(TEXT_LIMIT).collect()
}

impl Adoption<'_> {
    /// A running process keeps a device that has only now gone to a scheduler, which then waits for it.
    fn may_keep(&self, device: &Device, lease: &Lease, job: Option<&BatchJob>) -> bool {
        let was_local = self.occasion == Occasion::Start && self.owners.was_owner(&device.id, Owner::Local);
        self.occasion == Occasion::Glance
            || device.serves(Owner::Local)
            || (is_slurms(device) && job.is_some_and(BatchJob::is_slurm))
            || (was_local && lease.process.is_some())
    }

    /// The holds of a lease that are on this node, written anew from the inventory.
    fn holds(&self, lease: &Lease, job: Option<&BatchJob>) -> Vec<Hold> {
        let devices = HeldDevices::new(self.inventory);
        let mut holds = Vec::new();
        for hold in lease.holds.iter().chain(&lease.contested) {
            for device in devices.of(hold).into_iter().filter(|device| self.may_keep(device, lease, job)) {
                let all_units = 0..device.units.unwrap_or(0);
                let units = hold.units.as_ref().map(|units| all_units.filter(|unit| units.contains(unit)).collect());
                holds.push(Hold::of(&Held { device, units }));
            }
        }
        holds.into_iter().unique_by(|hold| hold.device.clone()).collect()
    }

    fn deadline(&self, lease: &Lease, process: &ProcessFacts) -> Option<Duration> {
        let longest = match lease.role {
            LeaseState::Reserved => Some(RESERVATION),
            _ if process.is_own || self.occasion == Occasion::Glance => None,
            _ => self.policy.max_ttl,
        };
        let own = lease.deadline.map(|deadline| deadline.min(self.now.uptime + FOREVER));
        own.into_iter().chain(longest.map(|ttl| self.now.uptime + ttl)).min()
    }

    /// Asks `question` as if the lease were being asked for now.
    fn as_request<T>(&self, lease: &Lease, question: impl FnOnce(&RequestContext<'_>) -> T) -> T {
        let body = LeaseRequest {
            job: lease.taken_in.job.name().cloned(),
            memory_bytes: lease.memory_bytes.and_then(NonZeroU64::new),
            ..LeaseRequest::default()
        };
        let caller = Caller {
            uid: self.uid,
            pid: None,
            process: lease.process,
            command: None,
            job: lease.taken_in.job.clone(),
            viewer: Viewer::Everything,
        };
        question(&RequestContext {
            inventory: self.inventory,
            occupancy: self.occupancy,
            policy: self.policy,
            request: &body,
            caller: &caller,
            newest_pid: None,
            sharing: lease.sharing,
            ttl: None,
            ticket: None,
            now: self.now,
            new_id: &String::new,
            is_running: &|_| true,
            user_name: &|_| None,
        })
    }
}

impl Ledger {
    /// Whether a user's lease needs no taking over, or no more.
    pub fn knows(&self, lease: &str) -> bool {
        self.adopted.contains(lease) || self.leases.get(lease).is_some()
    }

    /// The leases for another ledger to take over. Reservations come after the ranks that keep them.
    pub fn transfers(&self) -> Vec<Transfer> {
        let leases = self.current().sorted_by_key(|lease| lease.role == LeaseState::Reserved);
        let mut gangs = self.gangs.clone();
        let transfer = |lease: &Lease| {
            let gang = lease.seat.as_ref().and_then(|seat| gangs.remove_entry(&seat.gang));
            let its_gang = gang.map(|(key, gang)| (gang, self.served.get(&key).cloned().unwrap_or_default()));
            Transfer { lease: lease.clone(), its_gang }
        };
        leases.map(AsRef::as_ref).map(transfer).collect()
    }

    pub fn adopt(&mut self, adoption: &Adoption<'_>, transfer: &Transfer, process: &ProcessFacts) -> Adopted {
        let mut adopted = Adopted::default();
        let Some(mut lease) = self.rewritten(adoption, transfer, process) else { return adopted };
        if adoption.occasion != Occasion::Glance {
            if !self.has_room_for(adoption, &lease) {
                return adopted;
            }
            let taken = adoption.as_request(&lease, |context| self.taken_from(context, &lease));
            adopted.lost =
                Hold::resolve(&taken, adoption.inventory).iter().map(|held| held.device.name.clone()).collect();
            lease.holds.retain(|hold| !taken.contains(hold));
            if lease.role == LeaseState::Reserved && !taken.is_empty() {
                lease.holds.clear();
            }
            // Its process may be using them, and is there to say for how long.
            lease.contested = if lease.process.is_some() { taken } else { Vec::new() };
        }

        let outcome = &mut adopted.outcome;
        if adoption.occasion == Occasion::Start || !adopted.lost.is_empty() {
            self.record(Change::Adopted(lease.id.clone()), outcome);
        }
        if lease.holds.is_empty() && lease.contested.is_empty() {
            return adopted;
        }
        if let Some((seat, (gang, served))) = lease.seat.as_ref().zip(transfer.its_gang.as_ref())
            && !self.gangs.contains_key(&seat.gang)
        {
            let gang = Gang { terms: short(&gang.terms), shares: gang.shares.clone(), warnings: Vec::new() };
            self.record(Change::Gang(seat.gang.clone(), Some(gang)), outcome);
            self.record(Change::Served(seat.gang.clone(), Some(served.clone())), outcome);
        }
        if lease.role != LeaseState::Reserved {
            outcome.events.push(Event::LeaseBegan(lease.facts()));
        }
        self.record(Change::lease(lease), outcome);
        adopted
    }

    /// What a job already has when the agent starts must stay its own, whatever the cap is.
    fn has_room_for(&self, adoption: &Adoption<'_>, lease: &Lease) -> bool {
        let keeps_to_cap = |context: &RequestContext<'_>| {
            Cap::of(&self.leases, context).is_none_or(|cap| cap.allows(lease.holds.iter()))
        };
        self.leases.count(&Key::User(adoption.uid)) < LEASES_PER_USER
            && (adoption.occasion == Occasion::Start || adoption.as_request(lease, keeps_to_cap))
    }

    /// Those of a lease's holds that it would not be granted now, because of another holder.
    fn taken_from(&self, context: &RequestContext<'_>, lease: &Lease) -> Vec<Hold> {
        let parent = lease.parent.as_ref().and_then(|id| self.live(id)).map(AsRef::as_ref);
        let availability = Availability::new(self, context, parent);
        let is_taken = |hold: &&Hold| {
            let Some(device) = context.inventory.device(&hold.device) else { return false };
            if let Some(host) = parent.filter(|_| lease.role == LeaseState::Joined) {
                return self.has_outer_rival(context, host, hold);
            }
            let is_held =
                |obstacle: &Obstacle<'_>| matches!(obstacle, Obstacle::Holder(holder) if holder.pid.is_none());
            !availability.has_room_for(device, Units::of(device, hold.units.as_deref()))
                || availability.obstacles_on(device).iter().any(is_held)
        };
        lease.holds.iter().filter(is_taken).cloned().collect()
    }

    /// A seat in one of the user's own gangs, which is known here or comes along.
    fn seat_of(&self, adoption: &Adoption<'_>, transfer: &Transfer) -> Option<Seat> {
        let seat = transfer.lease.seat.clone().filter(|_| adoption.occasion != Occasion::Glance)?;
        let key = seat.gang.strip_prefix(&format!("{} ", adoption.uid))?;
        let is_modest = |(gang, served): &(Gang, Vec<u32>)| {
            gang.shares.len().max(served.len()) <= MOST_RANKS as usize
                && gang.shares.iter().map(Vec::len).sum::<usize>() <= MOST_HOLDS
        };
        let comes_along = transfer.lease.is_live() && transfer.its_gang.as_ref().is_some_and(is_modest);
        (key.len() <= TEXT_LIMIT && (self.gangs.contains_key(&seat.gang) || comes_along)).then_some(seat)
    }

    /// The record, with nothing in it that its user could not have asked for. `None` if there is nothing to take over.
    fn rewritten(&self, adoption: &Adoption<'_>, transfer: &Transfer, process: &ProcessFacts) -> Option<Lease> {
        let Transfer { lease, .. } = transfer;
        let uid = adoption.uid;
        let is_unbound = lease.only_blocks().is_some() && lease.process.is_none();
        // Any other job that the record names would decide nothing, and is not taken on the user's word.
        let named_job = if is_unbound || lease.taken_in.job.is_slurm() { lease.taken_in.job.name() } else { None };
        let job = process.job.clone().or_else(|| named_job.map(|job| BatchJob(short(&job.0))));
        let holds = adoption.holds(lease, job.as_ref());
        let seat = self.seat_of(adoption, transfer);
        let is_reservation =
            lease.role == LeaseState::Reserved && (seat.is_some() || adoption.occasion == Occasion::Glance);
        if !(lease.is_live() || is_reservation) || !is_id(&lease.id) || self.knows(&lease.id) || holds.is_empty() {
            return None;
        }

        let covers =
            |parent: &Lease| parent.uid == uid && holds.iter().all(|hold| parent.hold_on(&hold.device).is_some());
        let parent = lease.parent.clone().filter(|id| {
            self.live(id).is_some_and(|parent| covers(parent))
                && self.leases.lineage(Some(id)).nth(MOST_NESTING - 1).is_none()
        });
        let has_slurms = Hold::resolve(&holds, adoption.inventory).iter().any(|held| is_slurms(held.device));
        Some(Lease {
            id: lease.id.clone(),
            number: self.leases.next_number(),
            role: if parent.is_some() || is_reservation { lease.role } else { LeaseState::Held },
            uid,
            request: short(&lease.request),
            holds,
            sharing: lease.sharing,
            reason: short(&lease.reason),
            since: lease.since.min(adoption.now.time),
            deadline: adoption.deadline(lease, process),
            process: lease.process,
            follows_container: lease.follows_container,
            parent,
            seat,
            token: lease.token.as_deref().map(short),
            token_terms: None,
            token_limits: None,
            command: lease.command.as_deref().map(short),
            taken_in: TakenIn { job: Job::new(job, uid, has_slurms), is_unbound },
            note: lease.note.as_deref().map(short),
            memory_bytes: lease.memory_bytes,
            contested: Vec::new(),
            newest_pid: lease.newest_pid,
            open_by: lease.open_by.map(|deadline| deadline.min(adoption.now.uptime + FOREVER)),
        })
    }

    /// Keeps a waiter's place until it has found the agent.
    pub fn adopt_waiter(&mut self, adoption: &Adoption<'_>, waiter: &Waiter) -> Outcome {
        let mut outcome = Outcome::default();
        if !is_id(&waiter.ticket) || self.adopted.contains(&waiter.ticket) || self.queue.get(&waiter.ticket).is_some() {
            return outcome;
        }
        let local = adoption.inventory.devices.iter().filter(|device| device.serves(Owner::Local));
        let adopted = Waiter {
            ticket: waiter.ticket.clone(),
            number: self.queue.next_place(),
            uid: adoption.uid,
            request: short(&waiter.request),
            since: waiter.since.min(adoption.now.time),
            process: waiter.process,
            deadline: Some(adoption.now.uptime + GRACE),
            parent: waiter.parent.as_deref().map(short),
            wanted: local.map(|device| device.id.clone()).filter(|id| waiter.wanted.contains(id)).collect(),
            audience: Job::None,
            job: None,
            gang: None,
            request_digest: String::new(),
            is_capped: false,
        };
        self.record(Change::waiter(adopted), &mut outcome);
        self.record(Change::Adopted(waiter.ticket.clone()), &mut outcome);
        outcome
    }
}
