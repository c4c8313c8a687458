//! What the ledger leaves on offer to one caller.

use std::collections::{HashMap, HashSet};

use devagent_catalog::place::{self, Offer, Outlook, Placement, Refusal, Units};
use devagent_catalog::{Device, DeviceId, Holder, Obstacle, Owner, Request, Tenancy};
use itertools::Itertools;

use crate::base::failure::{Code, Failure};
use crate::leases::ledger::job::Job;
use crate::leases::ledger::lease::{Hold, Lease, is_slurms};
use crate::leases::ledger::memory::Budget;
use crate::leases::ledger::queue::Ahead;
use crate::leases::ledger::request::{Decision, Refused, RequestContext};
use crate::leases::ledger::rivals::{self, Competitor};
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::table::LeaseTable;

/// A request, with the leases and waiters that it competes with.
pub(super) struct Availability<'a> {
    pub context: &'a RequestContext<'a>,
    pub parent: Option<&'a Lease>,
    pub table: &'a LeaseTable,
    competitors: HashMap<&'a DeviceId, Vec<Competitor<'a>>>,
    pub budget: Budget<'a>,
    /// The only accelerators that the cap leaves the caller, where it has a say.
    pub allowed: Option<HashSet<&'a DeviceId>>,
    ahead: Ahead<'a>,
    /// Empty for an exclusive request, which goes by list order.
    turns: &'a [DeviceId],
    /// The caller's limits leave it only part of the node's accelerators.
    has_some_accelerators: bool,
}

impl<'a> Availability<'a> {
    pub fn new(ledger: &'a Ledger, context: &'a RequestContext<'a>, parent: Option<&'a Lease>) -> Self {
        let level = parent.map(|parent| &parent.id);
        let job = &context.caller.job;
        let audiences = [Job::None, job.as_named(), job.clone()];
        let mut availability = Self {
            has_some_accelerators: false,
            context,
            parent,
            table: &ledger.leases,
            competitors: rivals::of(&ledger.leases, context, parent, true),
            budget: Budget::new(&ledger.leases, context, parent),
            allowed: None,
            ahead: ledger.queue.ahead_of(context.ticket, level, audiences.into_iter().dedup()),
            turns: if context.sharing.is_shared() { &ledger.turns } else { &[] },
        };
        let mut accelerators = context.inventory.devices.iter().filter(|device| !device.is_nic());
        availability.has_some_accelerators = accelerators.any(|device| !availability.is_callers(device));
        availability
    }

    pub fn offers(&self) -> Vec<Offer> {
        self.context.inventory.devices.iter().map(|device| self.offer(device)).collect()
    }

    /// The offers once every holder has gone. A sick device stays sick.
    pub fn offers_when_idle(&self) -> Vec<Offer> {
        let idle = |device: &Device| {
            let mut offer = self.idle_offer(device);
            offer.free = if device.usable() && self.is_allowed(device) { offer.scope } else { Units::NONE };
            offer
        };
        self.context.inventory.devices.iter().map(idle).collect()
    }

    fn is_allowed(&self, device: &Device) -> bool {
        device.is_nic() || self.allowed.as_ref().is_none_or(|allowed| allowed.contains(&device.id))
    }

    fn is_within(&self, device: &Device) -> bool {
        self.context.request.within.as_ref().is_none_or(|within| within.contains(&device.id))
    }

    pub(super) fn is_leasable(&self, device: &Device) -> bool {
        // The caller says by `within` which devices its job has.
        let is_jobs = self.context.source_of(device) == Owner::Slurm && self.context.request.within.is_some();
        device.serves(Owner::Local) || is_jobs
    }

    pub(super) fn idle_offer(&self, device: &Device) -> Offer {
        let granted = match self.parent {
            Some(parent) => parent.units_of(device),
            None if self.is_leasable(device) => Units::all(device),
            None => Units::NONE,
        };
        let own = Units::of(device, self.context.request.within_units.get(&device.id).map(Vec::as_slice));
        let mut offer = Offer::idle(if self.is_within(device) { granted & own } else { Units::NONE });
        let own_cap = if device.tenancy() == Tenancy::Shared { u32::MAX } else { self.context.sharing.cap() };
        offer.capacity = own_cap.min(device.policy.slots.unwrap_or(u32::MAX));
        offer.capacity = offer.capacity.min(self.room_in_memory(device, self.memory_of(device).unwrap_or(0)));
        offer.ideal_capacity = offer.capacity;
        offer.is_callers = self.has_some_accelerators && self.is_callers(device);
        offer
    }

    fn is_callers(&self, device: &Device) -> bool {
        !device.is_nic()
            && self.is_within(device)
            && self.parent.is_none_or(|parent| parent.hold_on(&device.id).is_some())
    }

    /// The memory that the caller and its competitors may set aside on a device.
    pub(super) fn memory_of(&self, device: &Device) -> Option<u64> {
        self.budget.total(device)
    }

    /// How many holders of the caller's size fit into so much of a device's memory.
    fn room_in_memory(&self, device: &Device, bytes: u64) -> u32 {
        let Some(size) = self.context.request.memory_bytes.filter(|_| !device.is_nic()) else { return u32::MAX };
        u32::try_from(bytes / size).unwrap_or(u32::MAX)
    }

    /// Whether the other leases leave the caller these units of a device, whoever its owner is.
    pub(super) fn has_room_for(&self, device: &Device, units: Units) -> bool {
        let mut idle = self.idle_offer(device);
        idle.scope = units;
        idle.free = units;
        self.beside_leases(device, idle).available() == units
    }

    /// What the other leases leave of an offer.
    fn beside_leases(&self, device: &Device, mut offer: Offer) -> Offer {
        offer.recency = self.turns.iter().position(|id| *id == device.id).map_or(0, |at| at + 1);
        for (claim, leases) in self.competitors_on(device) {
            let count = u32::try_from(leases.len()).unwrap_or(u32::MAX);
            match device.tenancy() {
                Tenancy::Shared => offer.load += count,
                _ if self.context.sharing.is_shared() && claim.sharing.is_shared() => {
                    offer.load += count;
                    offer.capacity = offer.capacity.min(claim.sharing.cap());
                }
                _ if claim.hold.device != device.id => offer.free = Units::NONE,
                _ => offer.free = offer.free - Units::of(device, claim.hold.units.as_deref()),
            }
        }
        let room = self.room_in_memory(device, self.budget.left(device));
        offer.capacity = offer.capacity.min(offer.load.saturating_add(room));
        offer
    }

    pub(super) fn offer(&self, device: &Device) -> Offer {
        let mut offer = self.beside_leases(device, self.idle_offer(device));
        let has_process = self.processes_on(device).next().is_some();
        if has_process && self.context.sharing.is_shared() {
            // A process without a lease is load, but takes no slot.
            offer.load += 1;
            offer.capacity = offer.capacity.saturating_add(1);
        }
        let is_taken = (has_process && !self.context.sharing.is_shared()) || !self.obstacles_on(device).is_empty();
        if is_taken || !device.usable() || self.ahead.wants(&device.id) || !self.is_allowed(device) {
            offer.free = Units::NONE;
        }
        offer
    }

    pub(super) fn competitors_on(&self, device: &Device) -> impl Iterator<Item = Competitor<'a>> {
        self.competitors.get(&device.id).into_iter().flatten().copied()
    }

    /// From whom a waiter keeps these devices. What only its own job's leases block is free for other jobs.
    fn audience(&self, wanted: &[DeviceId]) -> Job {
        let mut devices = wanted.iter().filter_map(|id| self.context.inventory.device(id));
        let job = &self.context.caller.job;
        if job.is_slurm() && devices.clone().any(is_slurms) {
            return job.clone();
        }
        let own_job = devices.find_map(|device| {
            self.competitors_on(device).find_map(|(claim, _)| claim.taken_in.only_blocks().cloned())
        });
        own_job.map_or(Job::None, Job::Named)
    }

    /// The other owners' holders of a device, and the doubts. A lease that is in force has dealt with those for its children.
    pub(super) fn obstacles_on(&self, device: &Device) -> Vec<Obstacle<'a>> {
        if self.table.lineage(self.parent.map(|parent| parent.id.as_str())).any(|lease| lease.owner().is_some()) {
            return Vec::new();
        }
        let mut obstacles = self.context.occupancy.obstacles(device, self.context.source_of(device));
        obstacles.retain(|obstacle| match obstacle {
            Obstacle::Holder(holder) => holder.pid.is_none_or(self.context.is_running),
            Obstacle::Doubt(_) => true,
        });
        obstacles
    }

    /// The processes on a device that nobody has leased.
    pub(super) fn processes_on(&self, device: &Device) -> impl Iterator<Item = &'a Holder> {
        let is_unleased = self.parent.is_none() && self.competitors_on(device).next().is_none();
        let processes = self.context.occupancy.processes(&device.id);
        processes.filter(move |process| is_unleased && process.pid.is_none_or(self.context.is_running))
    }

    /// All but leases that keeps the caller from a device.
    pub(super) fn outsiders_on(&self, device: &Device) -> Vec<Obstacle<'a>> {
        let mut outsiders = self.obstacles_on(device);
        for process in self.processes_on(device).map(Obstacle::Holder) {
            if !outsiders.contains(&process) {
                outsiders.push(process);
            }
        }
        outsiders
    }

    pub fn decision(&self, request: &Request, placement: Placement<'_>) -> Decision {
        let lease = self.context.lease(
            request.to_string(),
            self.parent,
            placement.held.iter().map(Hold::of).collect(),
            placement.reason,
        );
        Decision { warnings: placement.warnings, ..Decision::of(lease) }
    }

    /// Runs a placement, and explains its refusal.
    pub fn attempt<T>(&self, request: &Request, place: impl Fn(&[Offer]) -> Result<T, Refusal>) -> Result<T, Refused> {
        if tracing::enabled!(tracing::Level::DEBUG) {
            self.log_passed_over(request);
        }
        let Refusal { why, outlook, term_index } = match place(&self.offers()) {
            Ok(placed) => return Ok(placed),
            Err(refusal) => refusal,
        };
        let failure = |code: Code, why: String, more: Vec<String>| Failure {
            term_index,
            ..code.because([why].into_iter().chain(more).join("; "))
        };
        Err(match outlook {
            Outlook::Never => {
                let matches = |device: &Device| request.terms().iter().any(|term| term.selector.matches(device));
                failure(Code::Never, why, [self.exclusions(matches), self.too_small(matches)].concat()).into()
            }
            Outlook::NotNow { wanted } => {
                let failure = failure(Code::Busy, why, self.obstacles(&wanted));
                // A request that waits for a repair must not hold up those that can be served.
                let awaits_repair = place(&self.offers_when_idle()).is_err();
                Refused {
                    failure,
                    is_capped: false,
                    audience: self.audience(&wanted),
                    wanted: if awaits_repair { Vec::new() } else { wanted },
                }
            }
        })
    }

    pub fn alone(&self, request: &Request) -> Result<Decision, Refused> {
        let placement =
            self.attempt(request, |offers| place::place(self.context.inventory, offers, request, self.context.wish()))?;
        Ok(self.decision(request, placement))
    }
}
