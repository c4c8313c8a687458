//! What the ledger leaves on offer to one caller.

use std::collections::HashSet;

use devagent_catalog::place::{Offer, Units};
use devagent_catalog::{Device, DeviceId, Holder, Obstacle, Owner, Tenancy};

use crate::leases::ledger::competitors::{self, Competitor, Competitors, Search};
use crate::leases::ledger::fairness::Ahead;
use crate::leases::ledger::lease::Lease;
use crate::leases::ledger::memory::MemoryBudget;
use crate::leases::ledger::request::RequestContext;
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::table::LeaseTable;

/// A request, with the leases and waiters that it competes with.
pub(super) struct Availability<'a> {
    pub context: &'a RequestContext<'a>,
    pub parent: Option<&'a Lease>,
    pub table: &'a LeaseTable,
    competitors: Competitors<'a>,
    pub memory: MemoryBudget<'a>,
    /// The only accelerators that the cap on each user's devices leaves the caller. `None` allows
    /// them all.
    pub allowed: Option<HashSet<&'a DeviceId>>,
    pub ahead: Ahead<'a>,
    yielded: &'a [DeviceId],
    /// The ledger's order of turns. It is empty for an exclusive request, which goes by list order.
    turns: &'a [DeviceId],
    /// The caller's limits leave it only part of the node's accelerators.
    is_restricted: bool,
}

impl<'a> Availability<'a> {
    pub fn new(
        ledger: &'a Ledger,
        context: &'a RequestContext<'a>,
        parent: Option<&'a Lease>,
    ) -> Self {
        let parent_id = parent.map(|parent| &parent.id);
        let mut availability = Self {
            context,
            parent,
            table: &ledger.leases,
            competitors: competitors::find(&ledger.leases, context, parent, Search::All),
            memory: MemoryBudget::new(&ledger.leases, context, parent),
            allowed: None,
            ahead: ledger.ahead_of(context, parent_id),
            yielded: &ledger.yielded,
            turns: if context.sharing.is_shared() {
                &ledger.turns
            } else {
                &[]
            },
            is_restricted: false,
        };

        let mut accelerators = context
            .inventory
            .devices
            .iter()
            .filter(|device| !device.is_nic());
        availability.is_restricted =
            accelerators.any(|device| !availability.is_callers_accelerator(device));
        availability
    }

    /// One offer for each device of the inventory, in the same order.
    pub fn offers(&self) -> Vec<Offer> {
        let devices = &self.context.inventory.devices;
        devices.iter().map(|device| self.offer(device)).collect()
    }

    /// The offers as they would be once every holder has gone. An unusable device stays unusable.
    pub fn offers_when_idle(&self) -> Vec<Offer> {
        let mut offers = Vec::new();
        for device in &self.context.inventory.devices {
            let mut offer = self.idle_offer(device);
            if !device.usable() || !self.is_allowed_by_cap(device) {
                offer.free = Units::NONE;
            }
            offers.push(offer);
        }
        offers
    }

    /// What the caller can have of a device now.
    pub fn offer(&self, device: &Device) -> Offer {
        let mut offer = self.subtract_leases(device, self.idle_offer(device));

        if self.unleased_processes_on(device).next().is_some() {
            if !self.context.sharing.is_shared() {
                offer.free = Units::NONE;
                return offer;
            }
            // A process without a lease is load, but takes no slot.
            offer.load += 1;
            offer.capacity = offer.capacity.saturating_add(1);
        }
        offer.capacity = offer.capacity.min(self.capacity_now(device, offer.load));

        if !self.obstacles_on(device).is_empty()
            || !device.usable()
            || (self.is_kept_for_waiter(device) && !self.is_used_by_caller(device))
            || !self.is_allowed_by_cap(device)
        {
            offer.free = Units::NONE;
        }
        offer
    }

    /// The most holders that a device's compute mode and its leaked memory allow, if it has `load`
    /// already. Both can change at any time, so they end no lease and refuse none for good.
    fn capacity_now(&self, device: &Device, load: u32) -> u32 {
        let room = self.holders_that_fit(device, self.memory.remaining_beside_leak(device));
        let by_memory = load.saturating_add(room);
        if device.vitals.admits_one_process {
            by_memory.min(1)
        } else {
            by_memory
        }
    }

    /// What the caller could have of a device if it were healthy and nobody held it.
    pub fn idle_offer(&self, device: &Device) -> Offer {
        let mut offer = Offer::idle(self.scope_on(device));
        offer.capacity = self.idle_capacity(device);
        offer.ideal_capacity = offer.capacity;
        offer.is_callers = self.is_restricted && self.is_callers_accelerator(device);
        offer
    }

    /// The units of a device that the caller may ask for.
    fn scope_on(&self, device: &Device) -> Units {
        if !self.is_within_limits(device) {
            return Units::NONE;
        }

        let grantable = match self.parent {
            Some(parent) => parent.units_of(device),
            None if self.is_leasable(device) => Units::all(device),
            None => Units::NONE,
        };
        let within_units = self.context.request.within_units.get(&device.id);
        grantable & Units::of(device, within_units.map(Vec::as_slice))
    }

    /// How many holders like the caller an idle device can have.
    fn idle_capacity(&self, device: &Device) -> u32 {
        let by_request = if device.tenancy() == Tenancy::Shared {
            u32::MAX
        } else {
            self.context.sharing.max_holders()
        };
        let by_slots = device.policy.slots.unwrap_or(u32::MAX);
        let by_memory = self.holders_that_fit(device, self.memory.total(device).unwrap_or(0));
        by_request.min(by_slots).min(by_memory)
    }

    /// How many holders of the caller's size fit into so many bytes of a device's memory.
    fn holders_that_fit(&self, device: &Device, bytes: u64) -> u32 {
        match self.context.request.memory_bytes {
            Some(size) if !device.is_nic() => u32::try_from(bytes / size).unwrap_or(u32::MAX),
            _ => u32::MAX,
        }
    }

    /// What the other leases leave of an offer.
    fn subtract_leases(&self, device: &Device, mut offer: Offer) -> Offer {
        let turn = self.turns.iter().position(|id| *id == device.id);
        offer.recency = turn.map_or(0, |turn| turn + 1);

        for Competitor { claim, leases } in self.competitors_on(device) {
            let count = claim.holders_among(leases);
            if device.tenancy() == Tenancy::Shared {
                offer.load += count;
            } else if self.context.sharing.is_shared() && claim.sharing.is_shared() {
                offer.load += count;
                offer.capacity = offer.capacity.min(claim.sharing.max_holders());
            } else if claim.hold.device == device.id {
                offer.free = offer.free - Units::of(device, claim.hold.units.as_deref());
            } else {
                // The claim is on the same hardware under an earlier id, so its units say nothing
                // about this device.
                offer.free = Units::NONE;
            }
        }

        let room = self.holders_that_fit(device, self.memory.remaining(device));
        offer.capacity = offer.capacity.min(offer.load.saturating_add(room));
        offer
    }

    /// Whether the other leases leave the caller these units of a device, whoever its owner is.
    pub fn has_room_for(&self, device: &Device, units: Units) -> bool {
        let mut idle = self.idle_offer(device);
        idle.scope = units;
        idle.free = units;
        self.subtract_leases(device, idle).available() == units
    }

    /// Whether the device's owner lets the caller lease it.
    pub fn is_leasable(&self, device: &Device) -> bool {
        // A caller in a Slurm job must say by `within` which devices its job has.
        let is_from_job =
            self.context.source_of(device) == Owner::Slurm && self.context.request.within.is_some();
        device.serves(Owner::Local) || is_from_job
    }

    /// The request's likely position, from 1, among those that wait for these devices. The waiters
    /// in other users' own ledgers count as one.
    pub fn place_in_line(&self, wanted: &[DeviceId]) -> usize {
        let yields = self.parent.is_none() && wanted.iter().any(|id| self.yielded.contains(id));
        self.ahead.position(wanted) + usize::from(yields)
    }

    fn is_kept_for_waiter(&self, device: &Device) -> bool {
        let is_yielded = self.parent.is_none()
            && self.context.source_of(device) == Owner::Local
            && self.yielded.contains(&device.id);
        is_yielded || self.ahead.wants(&device.id)
    }

    fn is_allowed_by_cap(&self, device: &Device) -> bool {
        device.is_nic()
            || self
                .allowed
                .as_ref()
                .is_none_or(|allowed| allowed.contains(&device.id))
    }

    fn is_within_limits(&self, device: &Device) -> bool {
        let within = self.context.request.within.as_ref();
        within.is_none_or(|within| within.contains(&device.id))
    }

    /// Whether this is an accelerator that both the caller's limits and its parent include.
    fn is_callers_accelerator(&self, device: &Device) -> bool {
        !device.is_nic()
            && self.is_within_limits(device)
            && self
                .parent
                .is_none_or(|parent| parent.hold_on(&device.id).is_some())
    }

    pub fn competitors_on(&self, device: &Device) -> &[Competitor<'a>] {
        self.competitors.get(&device.id).map_or(&[], Vec::as_slice)
    }

    /// The holders that have a device from another owner, and the doubts about it.
    pub fn obstacles_on(&self, device: &Device) -> Vec<Obstacle<'a>> {
        // An enclosing lease that blocks everyone has already dealt with these for its children.
        let mut ancestors = self
            .table
            .lineage(self.parent.map(|parent| parent.id.as_str()));
        if ancestors.any(|lease| lease.owner().is_some()) {
            return Vec::new();
        }

        let source = self.context.source_of(device);
        let mut obstacles = self.context.occupancy.obstacles(device, source);
        obstacles.retain(|obstacle| match obstacle {
            Obstacle::Holder(holder) => self.is_still_there(holder),
            Obstacle::Doubt(_) => true,
        });
        obstacles
    }

    /// The processes on a device. They count only if nobody has leased the device.
    pub fn unleased_processes_on(&self, device: &Device) -> impl Iterator<Item = &'a Holder> {
        let is_unleased = self.parent.is_none() && self.competitors_on(device).is_empty();
        let processes = self.context.occupancy.processes(&device.id);
        processes.filter(move |process| {
            is_unleased && !self.is_caller(process) && self.is_still_there(process)
        })
    }

    /// Whether the process that the lease is for is on the device already, as a notebook is after
    /// its last lease. The waiters then wait for that process, so it must not wait behind them.
    fn is_used_by_caller(&self, device: &Device) -> bool {
        let mut processes = self.context.occupancy.processes(&device.id);
        self.parent.is_none() && processes.any(|process| self.is_caller(process))
    }

    fn is_caller(&self, holder: &Holder) -> bool {
        let own = self.context.caller.process;
        own.is_some_and(|own| holder.pid == Some(own.pid))
    }

    fn is_still_there(&self, holder: &Holder) -> bool {
        holder.pid.is_none_or(self.context.is_running)
    }
}
