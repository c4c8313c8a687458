//! Rewrites the records that are taken over from a user's own ledger. The user wrote those records,
//! so none is trusted further than that user's own request would be.

use std::time::Duration;

use devagent_catalog::{Device, Held, Owner};
use itertools::Itertools;

use crate::leases::ledger::adopt::{Adoption, Occasion, ProcessFacts, Transfer};
use crate::leases::ledger::gang::{MAX_GANG_HOLDS, RESERVATION_TIMEOUT};
use crate::leases::ledger::job::{Job, TakenIn};
use crate::leases::ledger::lease::{
    Gang, HeldDevices, Hold, Lease, Seat, Waiter, earliest, is_owned_by_slurm, truncate,
};
use crate::leases::ledger::plan::MAX_PLAN_HOLDS;
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::waiting::RECONNECT_TIMEOUT;
use crate::protocol::leases::{BatchJob, LeaseState};
use crate::protocol::limits::{FOREVER, MAX_RANKS, TEXT_LIMIT};

impl Ledger {
    /// The lease, with nothing in it that its user could not have asked for. `None` if there is
    /// nothing to take over.
    pub(super) fn sanitize_lease(
        &self,
        adoption: &Adoption<'_>,
        transfer: &Transfer,
        process: &ProcessFacts,
    ) -> Option<Lease> {
        let lease = &transfer.lease;
        if !is_valid_id(&lease.id) || self.knows(&lease.id) {
            return None;
        }

        let seat = self.sanitize_seat(adoption, transfer);
        let is_reservation = lease.role == LeaseState::Reserved
            && (seat.is_some() || adoption.occasion == Occasion::ReadOnly);
        if !lease.is_live() && !is_reservation {
            return None;
        }

        let job = job_of(lease, process);
        let holds = adoption.rewrite(lease.claimed_holds(), lease, job.as_ref());
        if holds.is_empty() {
            return None;
        }

        let parent = lease
            .parent
            .clone()
            .filter(|id| self.may_enclose(id, adoption.uid, &holds));
        let role = if parent.is_some() || is_reservation {
            lease.role
        } else {
            LeaseState::Held
        };
        let held = Hold::resolve(&holds, adoption.inventory);
        let is_from_slurm = held.iter().any(|held| is_owned_by_slurm(held.device));
        Some(Lease {
            id: lease.id.clone(),
            number: self.leases.next_number(),
            role,
            uid: adoption.uid,
            request: truncate(&lease.request),
            shares: adoption.shares_of(lease, &holds, job.as_ref()),
            accelerators: Some(Hold::count_accelerators(&holds, adoption.inventory)),
            holds,
            sharing: lease.sharing,
            reason: truncate(&lease.reason),
            since: lease.since.min(adoption.now.time),
            deadline: adoption.deadline_of(lease, process),
            process: lease.process,
            follows_container: lease.follows_container,
            parent,
            seat,
            token: lease.token.as_deref().map(truncate),
            token_terms: None,
            token_limits: None,
            command: lease.command.as_deref().map(truncate),
            taken_in: TakenIn {
                job: Job::new(job, adoption.uid, is_from_slurm),
                is_unbound: is_unbound(lease),
            },
            note: lease.note.as_deref().map(truncate),
            memory_bytes: lease.memory_bytes,
            contested: Vec::new(),
            newest_pid: lease.newest_pid,
            open_by: adoption.clamp(lease.open_by),
        })
    }

    /// Whether the user could have been granted these holds inside the lease `parent_id`.
    fn may_enclose(&self, parent_id: &str, uid: u32, holds: &[Hold]) -> bool {
        let Some(parent) = self.live(parent_id) else {
            return false;
        };
        parent.uid == uid
            && holds
                .iter()
                .all(|hold| parent.hold_on(&hold.device).is_some())
            && !self.is_at_max_nesting(parent_id)
    }

    /// The lease's seat, if that is in one of the user's own gangs. The ledger must have the gang,
    /// or the lease must bring it along.
    fn sanitize_seat(&self, adoption: &Adoption<'_>, transfer: &Transfer) -> Option<Seat> {
        if adoption.occasion == Occasion::ReadOnly {
            return None;
        }
        let seat = transfer.lease.seat.as_ref()?;
        let users_key = seat.gang.strip_prefix(&format!("{} ", adoption.uid))?;
        if users_key.len() > TEXT_LIMIT {
            return None;
        }

        let brings_gang = match &transfer.gang {
            Some((gang, served)) => transfer.lease.is_live() && is_within_gang_limits(gang, served),
            None => false,
        };
        if !brings_gang && !self.gangs.contains_key(&seat.gang) {
            return None;
        }
        Some(seat.clone())
    }

    /// The waiter, at the end of this ledger's queue. `None` if its ticket is malformed or already
    /// known.
    pub(super) fn sanitize_waiter(
        &self,
        adoption: &Adoption<'_>,
        waiter: &Waiter,
    ) -> Option<Waiter> {
        let ticket = &waiter.ticket;
        if !is_valid_id(ticket) || self.adopted.contains(ticket) || self.queue.get(ticket).is_some()
        {
            return None;
        }

        let devices = adoption.inventory.devices.iter();
        let wanted = devices
            .filter(|device| device.serves(Owner::Local) && waiter.wanted.contains(&device.id))
            .map(|device| device.id.clone())
            .collect();
        Some(Waiter {
            ticket: ticket.clone(),
            number: self.queue.next_place(),
            uid: adoption.uid,
            request: truncate(&waiter.request),
            since: waiter.since.min(adoption.now.time),
            process: waiter.process,
            deadline: Some(adoption.now.uptime + RECONNECT_TIMEOUT),
            parent: waiter.parent.as_deref().map(truncate),
            wanted,
            audience: Job::None,
            job: None,
            gang: None,
            request_digest: String::new(),
            is_capped: false,
            passes: 0,
        })
    }
}

impl Adoption<'_> {
    /// The shares of a plan, as far as they are on the devices that its lease has `kept`.
    fn shares_of(&self, lease: &Lease, kept: &[Hold], job: Option<&BatchJob>) -> Vec<Vec<Hold>> {
        let size: usize = lease.shares.iter().map(Vec::len).sum();
        if lease.shares.len() > MAX_RANKS as usize || size > MAX_PLAN_HOLDS {
            return Vec::new();
        }

        let mut shares = Vec::new();
        for share in &lease.shares {
            let mut holds = self.rewrite(share.iter(), lease, job);
            holds.retain(|hold| kept.iter().any(|other| other.device == hold.device));
            shares.push(holds);
        }
        shares
    }

    /// Those of a lease's holds that it may keep on this node, written anew from the inventory.
    fn rewrite<'h>(
        &self,
        claimed: impl Iterator<Item = &'h Hold>,
        lease: &Lease,
        job: Option<&BatchJob>,
    ) -> Vec<Hold> {
        let devices = HeldDevices::new(self.inventory);
        let mut holds = Vec::new();
        for hold in claimed {
            for device in devices.of(hold) {
                if self.may_keep(device, lease, job) {
                    let units = hold
                        .units
                        .as_ref()
                        .map(|units| existing_units(device, units));
                    holds.push(Hold::of(&Held { device, units }));
                }
            }
        }
        holds
            .into_iter()
            .unique_by(|hold| hold.device.clone())
            .collect()
    }

    /// Whether a device's owner lets a lease of this job keep the device.
    fn may_keep(&self, device: &Device, lease: &Lease, job: Option<&BatchJob>) -> bool {
        if self.occasion == Occasion::ReadOnly || device.serves(Owner::Local) {
            return true;
        }
        if is_owned_by_slurm(device) && job.is_some_and(BatchJob::is_slurm) {
            return true;
        }
        // A running process keeps a device that has only now gone to a scheduler. The scheduler
        // then waits for the process.
        self.occasion == Occasion::Start
            && lease.process.is_some()
            && self.owners.was_owner(&device.id, Owner::Local)
    }

    /// The lease's own deadline, or an earlier one if the lease may not last so long.
    fn deadline_of(&self, lease: &Lease, process: &ProcessFacts) -> Option<Duration> {
        let max_ttl = if lease.role == LeaseState::Reserved {
            Some(RESERVATION_TIMEOUT)
        } else if process.is_own || self.occasion == Occasion::ReadOnly {
            None
        } else {
            self.policy.max_ttl
        };
        let latest = max_ttl.map(|ttl| self.now.uptime + ttl);
        earliest(self.clamp(lease.deadline), latest)
    }

    /// Keeps a deadline to at most [`FOREVER`] from now.
    fn clamp(&self, deadline: Option<Duration>) -> Option<Duration> {
        deadline.map(|deadline| deadline.min(self.now.uptime + FOREVER))
    }
}

fn is_valid_id(text: &str) -> bool {
    (1..=32).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// A record that has a process is bound to it, whatever else the record says.
fn is_unbound(lease: &Lease) -> bool {
    lease.only_blocks().is_some() && lease.process.is_none()
}

/// The job that a lease's process runs in, or else the job that its record names.
fn job_of(lease: &Lease, process: &ProcessFacts) -> Option<BatchJob> {
    if process.job.is_some() {
        return process.job.clone();
    }
    // The record's job matters only for an unbound lease or under Slurm. Elsewhere it would decide
    // nothing, and is not taken on the user's word.
    if !is_unbound(lease) && !lease.taken_in.job.is_slurm() {
        return None;
    }
    let BatchJob(name) = lease.taken_in.job.name()?;
    Some(BatchJob(truncate(name)))
}

/// Those of `units` that the device has, each once and in order.
fn existing_units(device: &Device, units: &[u32]) -> Vec<u32> {
    let all_units = 0..device.units.unwrap_or(0);
    all_units.filter(|unit| units.contains(unit)).collect()
}

fn is_within_gang_limits(gang: &Gang, served: &[u32]) -> bool {
    let ranks = gang.shares.len().max(served.len());
    let holds: usize = gang.shares.iter().map(Vec::len).sum();
    ranks <= MAX_RANKS as usize && holds <= MAX_GANG_HOLDS
}
