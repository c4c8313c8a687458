//! The cap on each user's devices. It counts the accelerators that no scheduler owns. Each of them
//! counts once, however it is shared.

use std::cmp::Reverse;
use std::collections::HashSet;

use devagent_catalog::place;
use devagent_catalog::{Device, DeviceId, Inventory, Owner, Request, text};
use itertools::Itertools;

use crate::base::failure::Code;
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::lease::Hold;
use crate::leases::ledger::request::{Decision, Refused, RequestContext, selects};
use crate::leases::ledger::table::{Key, LeaseTable};

/// The cap, and how much of it one user has used.
pub(super) struct Cap<'a> {
    inventory: &'a Inventory,
    uid: u32,
    max_devices: usize,
    /// The user's devices that count towards the cap.
    held: HashSet<&'a DeviceId>,
}

impl<'a> Cap<'a> {
    /// The caller's cap. `None` if the config sets none.
    pub fn of(table: &LeaseTable, context: &RequestContext<'a>) -> Option<Self> {
        let max_devices = context.policy.max_devices_per_user?.get() as usize;
        let uid = context.caller.uid;

        // What another batch job has left behind keeps nobody from a device, and does not count.
        let holds = table
            .with(&Key::User(uid))
            .filter(|lease| !context.is_other_job(lease.only_blocks()))
            .flat_map(|lease| lease.claimed_holds());
        let held = counted_devices(context.inventory, holds);
        Some(Self {
            inventory: context.inventory,
            uid,
            max_devices,
            held: held.into_iter().collect(),
        })
    }

    /// How many further devices the user may have.
    fn remaining(&self) -> usize {
        self.max_devices.saturating_sub(self.held.len())
    }

    pub fn is_reached(&self) -> bool {
        self.remaining() == 0
    }

    /// Whether the user may have these holds too. Holds that add no device pass even if the user is
    /// over the cap, as can happen when the cap is lowered.
    pub fn allows<'b>(&self, holds: impl Iterator<Item = &'b Hold>) -> bool {
        let mut added = counted_devices(self.inventory, holds);
        added.retain(|id| !self.held.contains(id));
        added.len() <= self.remaining()
    }

    /// The devices that the user may be given: all that do not count, the user's own, and as many
    /// of the `wanted` ones as the cap leaves room for.
    pub fn allowed_with(&self, wanted: &[&'a DeviceId]) -> HashSet<&'a DeviceId> {
        let mut allowed = self.held.clone();
        for device in &self.inventory.devices {
            if !is_counted(device) {
                allowed.insert(&device.id);
            }
        }

        let added = wanted
            .iter()
            .copied()
            .unique()
            .filter(|id| !self.held.contains(id));
        allowed.extend(added.take(self.remaining()));
        allowed
    }

    /// The devices to allow when counting how many leases like `decision`'s fit. Beside the
    /// decision's own devices, the cap is filled with those that have room for the most holders.
    pub fn allowed_for_count(
        &self,
        availability: &Availability<'a>,
        request: &Request,
        decision: &Decision,
    ) -> HashSet<&'a DeviceId> {
        let mut wanted = counted_devices(self.inventory, decision.all_holds());
        let first = wanted.first().and_then(|id| self.inventory.device(id));
        let grade = first.and_then(Device::grade);

        let mut candidates = Vec::new();
        for device in &self.inventory.devices {
            if !is_counted(device) || device.grade() != grade || !selects(request, device) {
                continue;
            }
            let offer = availability.offer(device);
            if !offer.available().is_empty() {
                candidates.push((&device.id, offer.capacity - offer.load));
            }
        }
        candidates.sort_by_key(|(_, room)| Reverse(*room));

        wanted.extend(candidates.into_iter().map(|(id, _)| id));
        self.allowed_with(&wanted)
    }

    /// Runs `place`, and runs it again on fewer devices if its answer exceeds the cap. Placement
    /// spreads shared leases over idle devices, so such a request may still fit on the devices that
    /// the user already has.
    pub fn place_within(
        &self,
        availability: &mut Availability<'a>,
        request: &Request,
        place: impl Fn(&Availability<'a>) -> Result<Decision, Refused>,
    ) -> Result<Decision, Refused> {
        let unrestricted = match place(availability) {
            Ok(decision) => decision,
            Err(refused) => {
                // A busy request that the cap would stop anyway is refused for the cap's sake.
                if refused.failure.code == Code::Busy
                    && availability.parent.is_none()
                    && self.devices_needed(availability, request)? > self.remaining()
                {
                    return Err(self.refuse_for_now());
                }
                return Err(refused);
            }
        };
        if self.allows(unrestricted.all_holds()) {
            return Ok(unrestricted);
        }

        let wanted = counted_devices(self.inventory, unrestricted.all_holds());
        availability.allowed = Some(self.allowed_with(&wanted));
        let restricted = place(availability);
        availability.allowed = None;
        if let Ok(decision) = restricted
            && self.allows(decision.all_holds())
        {
            return Ok(decision);
        }

        // The request is refused for good if it exceeds the cap by itself, and otherwise for now.
        self.devices_needed(availability, request)?;
        Err(self.refuse_for_now())
    }

    /// How many counted devices a request takes on an idle node. A request that can never keep to
    /// the cap is refused.
    fn devices_needed(
        &self,
        availability: &mut Availability<'a>,
        request: &Request,
    ) -> Result<usize, Refused> {
        let spread = self
            .place_when_idle(availability, request)
            .unwrap_or_default();
        if spread.len() <= self.max_devices {
            return Ok(spread.len());
        }

        // Ranks that share devices may still fit when they are packed onto fewer.
        let unused = Self {
            held: HashSet::new(),
            ..*self
        };
        availability.allowed = Some(unused.allowed_with(&spread));
        let packed = self.place_when_idle(availability, request);
        availability.allowed = None;
        match packed {
            Some(devices) => Ok(devices.len()),
            None => Err(self.refuse_for_good(spread.len())),
        }
    }

    /// The counted devices that all of a request's ranks would take on an idle node. `None` if they
    /// cannot be placed.
    fn place_when_idle(
        &self,
        availability: &Availability<'a>,
        request: &Request,
    ) -> Option<Vec<&'a DeviceId>> {
        let context = availability.context;
        let ranks = context.rank_count();
        let offers = availability.offers_when_idle();
        let placements = place::place_gang(
            context.inventory,
            &offers,
            request,
            context.placement_options(),
            ranks,
        )
        .ok()?;

        let holds = placements
            .iter()
            .flat_map(|placement| &placement.held)
            .map(Hold::of)
            .collect_vec();
        Some(counted_devices(self.inventory, holds.iter()))
    }

    fn refuse_for_good(&self, needed: usize) -> Refused {
        let why = format!("{}, and this request takes {needed}", self.describe());
        Code::Never.because(why).into()
    }

    /// A request that is refused in this way keeps no device from others while it waits.
    fn refuse_for_now(&self) -> Refused {
        let why = format!(
            "{}, and uid {} holds {} already; `devagent leases` lists them",
            self.describe(),
            self.uid,
            self.held.len()
        );
        Refused {
            is_capped: true,
            ..Code::Busy.because(why).into()
        }
    }

    fn describe(&self) -> String {
        let devices = text::counted(self.max_devices, "device");
        format!("leases.max_devices_per_user allows each user {devices}")
    }
}

fn is_counted(device: &Device) -> bool {
    !device.is_nic() && device.policy.owner == Owner::Local
}

/// The devices of these holds that count towards the cap, each once, in the order of the holds.
fn counted_devices<'a, 'b>(
    inventory: &'a Inventory,
    holds: impl Iterator<Item = &'b Hold>,
) -> Vec<&'a DeviceId> {
    holds
        .map(|hold| &hold.device)
        .unique()
        .filter_map(|id| inventory.device(id))
        .filter(|device| is_counted(device))
        .map(|device| &device.id)
        .collect()
}
