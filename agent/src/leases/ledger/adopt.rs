//! Takes over what a user held or waited for while there was no agent. Each record first passes
//! through `sanitize.rs`.

use std::collections::HashSet;
use std::num::NonZeroU64;
use std::sync::Arc;

use devagent_catalog::place::Units;
use devagent_catalog::{Inventory, Obstacle, Occupancy};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::time::Moment;
use crate::config::leases::LeasePolicy;
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::cap::Cap;
use crate::leases::ledger::change::{Change, Outcome};
use crate::leases::ledger::decide::LEASES_PER_USER;
use crate::leases::ledger::lease::{Gang, Hold, Lease, Waiter, truncate};
use crate::leases::ledger::request::{Caller, RequestContext};
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::table::Key;
use crate::occupancy::owners::Owners;
use crate::protocol::events::Event;
use crate::protocol::leases::{BatchJob, LeaseRequest, LeaseState};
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

/// Why the records are taken over.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// The agent is starting, and has found the records itself.
    Start,
    /// A command sends the records to the agent.
    HandOver,
    /// A command with no agent only takes the records into account. They stay in the ledger that
    /// they are from.
    ReadOnly,
}

/// A lease on its way to another ledger.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transfer {
    #[serde(flatten)]
    pub lease: Lease,
    /// The first lease of a gang brings along the gang's record, and the ranks that have had their
    /// share.
    #[serde(default, rename = "its_gang", skip_serializing_if = "Option::is_none")]
    pub(super) gang: Option<(Gang, Vec<u32>)>,
}

/// What is known of a lease's process.
#[derive(Default)]
pub struct ProcessFacts {
    pub job: Option<BatchJob>,
    /// The process is the user's own, so `leases.max_ttl` does not apply.
    pub is_own: bool,
}

/// What has become of a lease that was to be taken over.
#[derive(Debug, Default)]
pub struct Adopted {
    pub outcome: Outcome,
    /// The names of the devices that the lease does not keep, because they have another holder.
    pub lost: Vec<String>,
}

impl Adoption<'_> {
    /// Calls `work` with the request that the user would make to be granted this lease now.
    fn with_request_for<T>(&self, lease: &Lease, work: impl FnOnce(&RequestContext<'_>) -> T) -> T {
        let request = LeaseRequest {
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
        work(&RequestContext {
            inventory: self.inventory,
            occupancy: self.occupancy,
            policy: self.policy,
            request: &request,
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
    /// Whether this ledger has the lease, or has taken it over in the past.
    pub fn knows(&self, lease: &str) -> bool {
        self.adopted.contains(lease) || self.leases.get(lease).is_some()
    }

    /// The leases for another ledger to take over. Reservations come after the ranks that keep
    /// them.
    pub fn transfers(&self) -> Vec<Transfer> {
        let leases = self
            .current()
            .sorted_by_key(|lease| lease.role == LeaseState::Reserved);

        let mut sent_gangs = HashSet::new();
        let mut transfers = Vec::new();
        for lease in leases {
            let mut transfer = Transfer {
                lease: Lease::clone(lease),
                gang: None,
            };
            if let Some(seat) = &lease.seat
                && let Some(gang) = self.gangs.get(&seat.gang)
                && sent_gangs.insert(&seat.gang)
            {
                let served = self.served.get(&seat.gang).cloned().unwrap_or_default();
                transfer.gang = Some((gang.clone(), served));
            }
            transfers.push(transfer);
        }
        transfers
    }

    pub fn adopt(
        &mut self,
        adoption: &Adoption<'_>,
        transfer: &Transfer,
        process: &ProcessFacts,
    ) -> Adopted {
        let Some(mut lease) = self.sanitize_lease(adoption, transfer, process) else {
            return Adopted::default();
        };

        let mut lost = Vec::new();
        if adoption.occasion != Occasion::ReadOnly {
            if !self.is_within_user_limits(adoption, &lease) {
                return Adopted::default();
            }
            lost = self.give_up_conflicts(adoption, &mut lease);
        }

        let mut outcome = Outcome::default();
        if adoption.occasion == Occasion::Start || !lost.is_empty() {
            self.record(Change::Adopted(lease.id.clone()), &mut outcome);
        }
        if lease.holds.is_empty() && lease.contested.is_empty() {
            return Adopted { outcome, lost };
        }

        self.adopt_gang(&lease, transfer, &mut outcome);
        if lease.role != LeaseState::Reserved {
            outcome.events.push(Event::LeaseBegan(lease.facts()));
        }
        self.record(Change::lease(lease), &mut outcome);
        Adopted { outcome, lost }
    }

    /// Whether the user may have one more lease, and may have its devices.
    fn is_within_user_limits(&self, adoption: &Adoption<'_>, lease: &Lease) -> bool {
        if self.leases.count(&Key::User(adoption.uid)) >= LEASES_PER_USER {
            return false;
        }
        // What a job already has when the agent starts must stay its own, whatever the cap is.
        if adoption.occasion == Occasion::Start {
            return true;
        }
        adoption.with_request_for(lease, |context| {
            Cap::of(&self.leases, context).is_none_or(|cap| cap.allows(lease.holds.iter()))
        })
    }

    /// Takes from a lease the devices that have another holder, and returns their names.
    fn give_up_conflicts(&self, adoption: &Adoption<'_>, lease: &mut Lease) -> Vec<String> {
        let conflicts = adoption.with_request_for(lease, |context| self.conflicts(context, lease));
        let lost = Hold::resolve(&conflicts, adoption.inventory);
        let names = lost.iter().map(|held| held.device.name.clone()).collect();

        lease.holds.retain(|hold| !conflicts.contains(hold));
        // A reservation is kept whole, or not at all.
        if lease.role == LeaseState::Reserved && !conflicts.is_empty() {
            lease.holds.clear();
        }
        // The lease's process may be using the lost devices, so nobody else is granted them until
        // it ends.
        if lease.process.is_some() {
            lease.contested = conflicts;
        }
        names
    }

    /// The holds of a lease that would not be granted now, because of another holder.
    fn conflicts(&self, context: &RequestContext<'_>, lease: &Lease) -> Vec<Hold> {
        let parent = lease
            .parent
            .as_ref()
            .and_then(|id| self.live(id))
            .map(Arc::as_ref);
        let availability = Availability::new(self, context, parent);

        let mut conflicts = Vec::new();
        for hold in &lease.holds {
            let is_conflict = match parent {
                Some(host) if lease.role == LeaseState::Joined => {
                    self.is_used_outside(context, host, hold)
                }
                _ => has_other_holder(&availability, hold),
            };
            if is_conflict {
                conflicts.push(hold.clone());
            }
        }
        conflicts
    }

    /// Records the gang that a lease brings along, unless the ledger already has it.
    fn adopt_gang(&mut self, lease: &Lease, transfer: &Transfer, outcome: &mut Outcome) {
        let (Some(seat), Some((gang, served))) = (&lease.seat, &transfer.gang) else {
            return;
        };
        if self.gangs.contains_key(&seat.gang) {
            return;
        }

        let gang = Gang {
            terms: truncate(&gang.terms),
            shares: gang.shares.clone(),
            warnings: Vec::new(),
        };
        self.record(Change::Gang(seat.gang.clone(), Some(gang)), outcome);
        self.record(
            Change::Served(seat.gang.clone(), Some(served.clone())),
            outcome,
        );
    }

    /// Keeps a waiter's place until the waiter has found the agent.
    pub fn adopt_waiter(&mut self, adoption: &Adoption<'_>, waiter: &Waiter) -> Outcome {
        let mut outcome = Outcome::default();
        if let Some(sanitized) = self.sanitize_waiter(adoption, waiter) {
            self.record(Change::waiter(sanitized), &mut outcome);
            self.record(Change::Adopted(waiter.ticket.clone()), &mut outcome);
        }
        outcome
    }
}

/// Whether other leases, or another owner's job or pod, keep the caller from a hold. A doubt or a
/// mere process does not count.
fn has_other_holder(availability: &Availability<'_>, hold: &Hold) -> bool {
    let Some(device) = availability.context.inventory.device(&hold.device) else {
        return false;
    };
    let units = Units::of(device, hold.units.as_deref());
    if !availability.has_room_for(device, units) {
        return true;
    }

    let obstacles = availability.obstacles_on(device);
    obstacles
        .iter()
        .any(|obstacle| matches!(obstacle, Obstacle::Holder(holder) if holder.pid.is_none()))
}
