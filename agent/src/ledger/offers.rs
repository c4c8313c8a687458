//! What the ledger leaves on offer to one caller.

use devagent_catalog::place::{Offer, Units};
use devagent_catalog::{Device, DeviceId, HolderKind, Owner, Tenancy, text};
use itertools::Itertools;

use super::{Ask, Lease, Ledger, Role, Waiter};
use crate::terminal;

/// The most holders that a refusal names.
const NAMED: usize = 8;

/// A request, with the leases and waiters that it competes with.
pub(super) struct Contest<'a> {
    pub ask: &'a Ask<'a>,
    pub parent: Option<&'a Lease>,
    rivals: Vec<&'a Lease>,
    pub ahead: Vec<&'a Waiter>,
    /// Empty for an exclusive request, which goes by list order.
    turns: &'a [DeviceId],
}

impl<'a> Contest<'a> {
    /// A child competes only with its siblings.
    pub fn new(ledger: &'a Ledger, ask: &'a Ask<'a>, parent: Option<&'a Lease>) -> Self {
        let level = parent.map(|parent| &parent.id);
        let is_of_other_job = |lease: &Lease| lease.job.is_some() && lease.job != ask.job;
        // Such a lease does not count, but a process that runs under it does.
        let is_rival = |lease: &&Lease| {
            let mut above = lease.parent.as_ref();
            while above != level {
                let skipped = above.and_then(|id| ledger.leases.iter().find(|other| other.id == *id));
                let Some(skipped) = skipped.filter(|skipped| is_of_other_job(skipped)) else { return false };
                above = skipped.parent.as_ref();
            }
            !is_of_other_job(lease) && (lease.role != Role::Joined || lease.parent.as_ref() != level)
        };
        let earlier = ledger.queue.iter().take_while(|waiter| Some(waiter.ticket.as_str()) != ask.ticket);
        Self {
            ask,
            parent,
            rivals: ledger.leases.iter().filter(is_rival).collect(),
            ahead: earlier.filter(|waiter| waiter.parent.as_ref() == level).collect(),
            turns: if ask.sharing.is_shared() { &ledger.turns } else { &[] },
        }
    }

    pub fn offers(&self) -> Vec<Offer> {
        self.ask.inventory.devices.iter().map(|device| self.offer(device)).collect()
    }

    /// The offers once every holder has gone. A sick device stays sick.
    pub fn offers_when_idle(&self) -> Vec<Offer> {
        let idle = |device: &Device| {
            let mut offer = self.idle_offer(device);
            offer.free = if device.usable() { offer.scope } else { Units::NONE };
            offer
        };
        self.ask.inventory.devices.iter().map(idle).collect()
    }

    fn is_within(&self, device: &Device) -> bool {
        self.ask.request.within.as_ref().is_none_or(|within| within.contains(&device.id))
    }

    fn is_leasable(&self, device: &Device) -> bool {
        // Only the caller can tell which devices its job has, and it says so by `within`.
        let is_in_slurm_job =
            self.ask.job.as_ref().is_some_and(|job| job.starts_with("slurm:")) && self.ask.request.within.is_some();
        device.serves(Owner::Local) || (device.owner == Owner::Slurm && is_in_slurm_job)
    }

    fn idle_offer(&self, device: &Device) -> Offer {
        let granted = match self.parent {
            Some(parent) => parent.units_of(device),
            None if self.is_leasable(device) => Units::all(device),
            None => Units::NONE,
        };
        let own = Units::of(device, self.ask.request.within_units.get(&device.id).map(Vec::as_slice));
        let mut offer = Offer::idle(if self.is_within(device) { granted & own } else { Units::NONE });
        let own_cap = if device.tenancy() == Tenancy::Shared { u32::MAX } else { self.ask.sharing.cap() };
        offer.capacity = own_cap.min(device.slots.unwrap_or(u32::MAX));
        offer.ideal_capacity = offer.capacity;
        offer
    }

    fn offer(&self, device: &Device) -> Offer {
        let mut offer = self.idle_offer(device);
        offer.recency = self.turns.iter().position(|id| *id == device.id).map_or(0, |at| at + 1);
        for rival in self.rivals_on(device) {
            match device.tenancy() {
                Tenancy::Shared => offer.load += 1,
                _ if self.ask.sharing.is_shared() && rival.sharing.is_shared() => {
                    offer.load += 1;
                    offer.capacity = offer.capacity.min(rival.sharing.cap());
                }
                _ if rival.hold_on(&device.id).is_none() => offer.free = Units::NONE,
                _ => offer.free = offer.free - rival.units_of(device),
            }
        }
        let outsiders = self.outsiders_on(device).map(|(kind, _)| kind).collect_vec();
        let is_joinable = self.ask.sharing.is_shared() && outsiders.iter().all(|&kind| kind == HolderKind::Process);
        if !outsiders.is_empty() && is_joinable {
            // A process without a lease is load, but takes no slot.
            (offer.load, offer.capacity) = (offer.load + 1, offer.capacity.saturating_add(1));
        }
        if !device.usable() || self.is_promised(&device.id) || (!outsiders.is_empty() && !is_joinable) {
            offer.free = Units::NONE;
        }
        offer
    }

    fn rivals_on(&self, device: &'a Device) -> impl Iterator<Item = &'a Lease> {
        self.rivals
            .iter()
            .copied()
            .filter(|rival| rival.hold_on(&device.id).is_some() || rival.holds_former(device, self.ask.inventory))
    }

    /// Pods, and processes that use a device that nobody has leased.
    fn outsiders_on(&self, device: &'a Device) -> impl Iterator<Item = (HolderKind, &'a str)> {
        let counts = move |kind: HolderKind| match kind {
            HolderKind::Process => self.parent.is_none() && self.rivals_on(device).next().is_none(),
            _ => self.parent.is_none() && device.dedicated,
        };
        let present = device
            .holders
            .iter()
            .filter(move |holder| counts(holder.kind) && holder.pid.is_none_or(self.ask.is_running));
        present.map(|holder| (holder.kind, holder.id.as_str()))
    }

    pub fn is_promised(&self, device: &DeviceId) -> bool {
        self.ahead.iter().any(|waiter| waiter.wanted.contains(device))
    }

    /// What stands in the way on these devices: `gpu0-3 held by lease 1f… (uid 1000, pid 77)`.
    pub fn obstacles(&self, wanted: &[DeviceId]) -> Vec<String> {
        let of_device = |device: &'a Device| -> Vec<String> {
            if !device.usable() {
                return vec![format!(
                    "{}: {}",
                    device.health().state,
                    device.health().reason.as_deref().unwrap_or_default()
                )];
            }
            if self.offer(device).available() == self.idle_offer(device).scope {
                return Vec::new();
            }
            let leases = self.rivals_on(device).map(|lease| {
                let pid = lease.process.map(|process| format!(", pid {}", process.pid)).unwrap_or_default();
                match lease.role {
                    Role::Ended => format!("held by the children of the ended lease {} (uid {})", lease.id, lease.uid),
                    Role::Reserved => format!("reserved for a rank by lease {} (uid {})", lease.id, lease.uid),
                    _ => format!("held by lease {} (uid {}{pid})", lease.id, lease.uid),
                }
            });
            let holders =
                leases.chain(self.outsiders_on(device).map(|(kind, id)| format!("held by {kind} {id}"))).collect_vec();
            if holders.is_empty() { vec!["kept for an earlier request that is waiting".to_owned()] } else { holders }
        };
        let devices = wanted.iter().filter_map(|id| self.ask.inventory.device(id));
        let pairs = devices
            .flat_map(|device| of_device(device).into_iter().map(move |obstacle| (obstacle, device.name.as_str())));
        let obstacles = terminal::by_remark(pairs);
        let more = (obstacles.len() > NAMED).then(|| format!("and {} more", obstacles.len() - NAMED));
        obstacles.iter().take(NAMED).map(|(names, obstacle)| format!("{names} {obstacle}")).chain(more).collect()
    }

    /// Why devices that a request matches are not the caller's to ask for, where the ledger knows.
    pub fn exclusions(&self, matches: impl Fn(&Device) -> bool) -> Vec<String> {
        let matching = self.ask.inventory.devices.iter().filter(|device| matches(device));
        if let Some(parent) = self.parent {
            let is_narrower = matching.into_iter().any(|device| parent.units_of(device) != Units::all(device));
            return Vec::from_iter(
                is_narrower
                    .then(|| format!("the caller is inside lease {}, which has only {}", parent.id, parent.request)),
            );
        }
        let foreign = matching.filter(|device| !self.is_leasable(device)).collect_vec();
        let line = |owner: Owner| {
            let names = foreign.iter().filter(|device| device.owner == owner).map(|device| device.name.as_str());
            let rule = if owner == Owner::Slurm { "leased only inside a job that holds them" } else { "never leased" };
            text::printable(&format!("the owner of {} is {owner}, whose devices are {rule}", terminal::names(names)))
        };
        foreign.iter().map(|device| device.owner).dedup().map(line).unique().collect()
    }
}
