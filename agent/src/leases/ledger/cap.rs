//! The cap on each user's devices. It counts the accelerators that no scheduler owns, each once however it is shared.

use std::collections::HashSet;

use devagent_catalog::place::{self, Offer};
use devagent_catalog::{Device, DeviceId, Inventory, Owner, Request, text};
use itertools::Itertools;

use crate::base::failure::Code;
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::lease::Hold;
use crate::leases::ledger::request::{Decision, Refused, RequestContext};
use crate::leases::ledger::table::{Key, LeaseTable};

/// A user's standing under the cap.
pub(super) struct Cap<'a> {
    inventory: &'a Inventory,
    uid: u32,
    most: usize,
    held: HashSet<&'a DeviceId>,
}

fn counts(device: &Device) -> bool {
    !device.is_nic() && device.policy.owner == Owner::Local
}

impl<'a> Cap<'a> {
    /// `None` if there is no cap. What another batch job has left behind keeps nobody from a device, and does not count.
    pub fn of(table: &LeaseTable, context: &RequestContext<'a>) -> Option<Self> {
        let most = context.policy.max_devices_per_user?.get() as usize;
        let mut cap = Self { inventory: context.inventory, uid: context.caller.uid, most, held: HashSet::new() };
        let own = table.with(&Key::User(context.caller.uid)).filter(|lease| !context.is_other_job(lease.only_blocks()));
        cap.held = cap.counted(own.flat_map(|lease| lease.holds.iter().chain(&lease.contested))).into_iter().collect();
        Some(cap)
    }

    /// The devices of these holds that count, in the holds' order.
    fn counted<'b>(&self, holds: impl Iterator<Item = &'b Hold>) -> Vec<&'a DeviceId> {
        let devices = holds.map(|hold| &hold.device).unique().filter_map(|id| self.inventory.device(id));
        devices.filter(|device| counts(device)).map(|device| &device.id).collect()
    }

    fn left(&self) -> usize {
        self.most.saturating_sub(self.held.len())
    }

    /// Holds that add no device pass even if their user is over the cap, as one can be once that is lowered.
    pub fn allows<'b>(&self, holds: impl Iterator<Item = &'b Hold>) -> bool {
        self.counted(holds).iter().filter(|id| !self.held.contains(*id)).count() <= self.left()
    }

    /// All that does not count, the user's own devices, and as many of the `wanted` ones as the cap leaves room for.
    fn allowed(&self, wanted: Vec<&'a DeviceId>) -> HashSet<&'a DeviceId> {
        let uncounted = self.inventory.devices.iter().filter(|device| !counts(device)).map(|device| &device.id);
        let more = wanted.into_iter().unique().filter(|id| !self.held.contains(id)).take(self.left());
        uncounted.chain(self.held.iter().copied()).chain(more).collect()
    }

    /// What a user who may have no further device is allowed.
    pub fn own_if_reached(&self) -> Option<HashSet<&'a DeviceId>> {
        (self.left() == 0).then(|| self.allowed(Vec::new()))
    }

    fn rule(&self) -> String {
        format!("leases.max_devices_per_user allows each user {}", text::counted(self.most, "device"))
    }

    fn too_many(&self, asked: usize) -> Refused {
        Code::Never.because(format!("{}, and this request takes {asked}", self.rule())).into()
    }

    /// Such a request keeps no device from others while it waits.
    fn reached(&self) -> Refused {
        let why = format!(
            "{}, and uid {} holds {} already; `devagent leases` lists them",
            self.rule(),
            self.uid,
            self.held.len()
        );
        Refused { is_capped: true, ..Code::Busy.because(why).into() }
    }

    /// Runs `place` until its answer keeps to the cap. Placement spreads sharers over idle devices, so a request that
    /// would pass the cap may still fit on the user's own.
    pub fn keep_to(
        &self,
        availability: &mut Availability<'a>,
        request: &Request,
        place: impl Fn(&Availability<'a>) -> Result<Decision, Refused>,
    ) -> Result<Decision, Refused> {
        let wanted = match place(availability) {
            Ok(decision) if self.allows(decision.all_holds()) => return Ok(decision),
            Ok(decision) => self.counted(decision.all_holds()),
            Err(refused) if refused.failure.code != Code::Busy || availability.parent.is_some() => return Err(refused),
            Err(refused) => {
                let asked = self.least_needed(availability, request)?;
                return Err(if asked > self.left() { self.reached() } else { refused });
            }
        };

        availability.allowed = Some(self.allowed(wanted));
        let answer = place(availability);
        availability.allowed = None;
        match answer {
            Ok(decision) if self.allows(decision.all_holds()) => Ok(decision),
            _ => Err(self.least_needed(availability, request).err().unwrap_or_else(|| self.reached())),
        }
    }

    /// How many devices a request takes on an idle node, or the refusal of one that can never keep to the cap.
    fn least_needed(&self, availability: &mut Availability<'a>, request: &Request) -> Result<usize, Refused> {
        let context = availability.context;
        let ranks = context.gang().map_or(1, |(gang, _)| gang.local_size.get());
        let place = |offers: &[Offer]| {
            let placements = place::place_gang(context.inventory, offers, request, context.wish(), ranks).ok()?;
            let holds = placements.iter().flat_map(|placement| &placement.held).map(Hold::of).collect_vec();
            Some(self.counted(holds.iter()))
        };
        let spread = place(&availability.offers_when_idle()).unwrap_or_default();
        if spread.len() <= self.most {
            return Ok(spread.len());
        }

        let fresh = Self { held: HashSet::new(), ..*self };
        availability.allowed = Some(fresh.allowed(spread.clone()));
        let packed = place(&availability.offers_when_idle());
        availability.allowed = None;
        packed.map(|devices| devices.len()).ok_or_else(|| self.too_many(spread.len()))
    }

    /// The accelerators on which as many leases like `decision`'s fit as the cap lets a user have.
    pub fn room_for_more(
        &self,
        availability: &Availability<'a>,
        request: &Request,
        decision: &Decision,
    ) -> HashSet<&'a DeviceId> {
        let chosen = self.counted(decision.all_holds());
        let grade = chosen.first().and_then(|id| self.inventory.device(id)).and_then(Device::grade);
        let mut others = Vec::new();
        for device in self.inventory.devices.iter().filter(|device| counts(device) && device.grade() == grade) {
            let offer = availability.offer(device);
            if !offer.available().is_empty() && request.terms().iter().any(|term| term.selector.matches(device)) {
                others.push((offer.capacity - offer.load, &device.id));
            }
        }
        others.sort_by_key(|(room, _)| std::cmp::Reverse(*room));
        self.allowed(chosen.into_iter().chain(others.into_iter().map(|(_, id)| id)).collect())
    }
}
