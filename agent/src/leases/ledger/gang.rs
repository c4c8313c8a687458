//! A job's ranks on this node are granted together, so that two jobs cannot deadlock with half of
//! the devices each. The first rank to ask reserves for all, and no rank waits for a peer.

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::place::{self, Placement};
use devagent_catalog::{Grouping, Inventory, Request};
use itertools::Itertools;
use serde_json::json;

use crate::base::digest;
use crate::base::failure::Code;
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::job::TakenIn;
use crate::leases::ledger::lease::{Gang, Hold, Lease, Seat};
use crate::leases::ledger::request::{Decision, Refused, selects};
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::table::Key;
use crate::protocol::leases::{GangRequest, LeaseState, Visible};

/// How long devices are kept for a rank that has not asked.
pub(super) const RESERVATION_TIMEOUT: Duration = Duration::from_secs(60);

/// The limit on a gang's ranks times the devices of each.
pub(super) const MAX_GANG_HOLDS: usize = 16_384;

/// The request of one rank that has peers on this node.
struct Member<'a> {
    availability: &'a Availability<'a>,
    request: &'a Request,
    rank: &'a GangRequest,
    /// The key under which the ledger keeps the gang.
    key: String,
    /// A digest of the request and the scope. The rank belongs only to a gang that has the same.
    terms: String,
}

impl Ledger {
    /// The devices of each seat of a lease's gang. There are none if the lease is in no gang.
    pub(super) fn gang_shares(&self, lease: &Lease) -> Arc<Vec<Vec<Hold>>> {
        match lease
            .seat
            .as_ref()
            .and_then(|seat| self.gangs.get(&seat.gang))
        {
            Some(gang) => gang.shares.clone(),
            None => Arc::default(),
        }
    }

    /// The ranks of a gang that will have had their share once this one has.
    pub(super) fn served_with(&self, gang: &str, rank: u32) -> Vec<u32> {
        let mut served = self.served.get(gang).cloned().unwrap_or_default();
        served.retain(|other| *other != rank);
        served.push(rank);
        served
    }

    /// Hands a later rank one of its gang's reservations. `None` if there is none for this caller.
    pub(super) fn claim_reservation(
        &self,
        availability: &Availability<'_>,
        request: &Request,
    ) -> Option<Decision> {
        let member = Member::of(availability, request)?;
        let gang = self.gangs.get(&member.key)?;
        let identity = member.rank.identity();
        let is_served = self
            .served
            .get(&member.key)
            .is_some_and(|served| served.contains(&identity));
        if is_served || gang.terms != member.terms {
            return None;
        }

        let reservation = self.best_reservation(&member, gang)?;
        let mut decision = match member.trade(reservation) {
            Some(nearer) => nearer,
            None => member.take_over(reservation),
        };
        decision.lease.seat.clone_from(&reservation.seat);
        Some(Decision {
            warnings: gang.warnings.clone(),
            shares: gang.shares.clone(),
            replaces: Some(reservation.id.clone()),
            rank: Some(identity),
            ..decision
        })
    }

    /// Chooses among the gang's reservations whose devices are all still usable.
    fn best_reservation(&self, member: &Member<'_>, gang: &Gang) -> Option<&Lease> {
        let availability = member.availability;
        let open = self
            .leases
            .with(&Key::Gang(member.key.clone()))
            .map(Arc::as_ref)
            .filter(|lease| lease.role == LeaseState::Reserved)
            .filter(|lease| are_all_usable(&lease.holds, availability.context.inventory))
            .collect_vec();

        let open_seats = open.iter().filter_map(|lease| seat_number(lease));
        let best = availability.best_seat(member.rank, &gang.shares, open_seats)?;
        open.into_iter()
            .find(|lease| seat_number(lease) == Some(best))
    }

    /// Places a request that has no reservation to claim. The first rank of a gang is placed
    /// together with all of its peers.
    pub(super) fn place_unreserved(
        &self,
        availability: &Availability<'_>,
        request: &Request,
    ) -> Result<Decision, Refused> {
        if availability.context.request.ranks.is_some() {
            return availability.place_plan(request);
        }
        let Some(member) = Member::of(availability, request) else {
            return availability.place_alone(request);
        };
        let Some(gang) = self.gangs.get(&member.key) else {
            return member.start_gang();
        };

        if gang.terms == member.terms {
            return self.place_latecomer(&member, gang);
        }
        match member.place_apart_from(gang) {
            Some(decision) => Ok(decision),
            None => availability.place_alone(request),
        }
    }

    /// Places a rank that has the gang's terms, but no reservation.
    fn place_latecomer(&self, member: &Member<'_>, gang: &Gang) -> Result<Decision, Refused> {
        let Member {
            availability,
            request,
            rank,
            ..
        } = *member;

        let mut decision = if let Some(share) = gang.shares.get(rank.local_rank as usize) {
            let Some(own_share) = member.request_for_ordered(share) else {
                return availability.place_alone(request);
            };
            availability.place_alone(&own_share)?
        } else {
            // The first rank seemed to have a scope of its own. Now more ranks have the same scope,
            // which may be too small for them all.
            let served = self.served_with(&member.key, rank.identity());
            member.check_scope_fits(u32::try_from(served.len()).unwrap_or(u32::MAX))?;
            availability.place_alone(request)?
        };

        decision.lease.seat = Some(member.seat(rank.local_rank));
        Ok(Decision {
            shares: gang.shares.clone(),
            rank: Some(rank.identity()),
            ..decision
        })
    }
}

impl<'a> Member<'a> {
    /// `None` if the caller has no peers.
    fn of(availability: &'a Availability<'a>, request: &'a Request) -> Option<Self> {
        let context = availability.context;
        let rank = context.gang()?;

        let scope = json!([
            context.request.within,
            context.request.within_units,
            availability.parent.map(|parent| &parent.id),
            context.sharing,
            rank.local_size
        ]);
        let terms = match context.request.memory_bytes {
            Some(bytes) => format!("{request} {scope} {bytes}"),
            None => format!("{request} {scope}"),
        };
        Some(Self {
            availability,
            request,
            rank,
            key: context.gang_key(rank),
            terms: digest::of(&terms),
        })
    }

    fn seat(&self, number: u32) -> Seat {
        Seat {
            gang: self.key.clone(),
            number,
        }
    }

    /// Grants exactly the devices of a reservation.
    fn take_over(&self, reservation: &Lease) -> Decision {
        Decision::of(self.availability.context.new_lease(
            &self.request.to_string(),
            self.availability.parent,
            reservation.holds.clone(),
            reservation.reason.clone(),
        ))
    }

    /// Grants free devices that are nearer to the rank's CPUs than the reserved ones, if there are
    /// any.
    ///
    /// The first rank could not know where this one runs. A trade is possible only where no rule
    /// ties the shares together.
    fn trade(&self, reservation: &Lease) -> Option<Decision> {
        let availability = self.availability;
        let held = Hold::resolve(&reservation.holds, availability.context.inventory);
        let may_trade = self.rank.rank_cpus.is_empty()
            && held
                .iter()
                .all(|held| held.device.grouping() == Grouping::Any)
            && Visible::resolve(self.rank.visible, &held) == Visible::Rank;
        if !may_trade || availability.context.request.near_cpus.is_none() {
            return None;
        }

        // A refusal only means that nothing else is free.
        let traded = availability.place_alone(self.request).ok()?;
        let traded_distance = availability.distance_to_caller(&traded.lease.holds);
        if traded_distance >= availability.distance_to_caller(&reservation.holds) {
            return None;
        }
        Some(traded)
    }

    /// Grants the first rank of a gang its share, and reserves the shares of its peers.
    fn start_gang(&self) -> Result<Decision, Refused> {
        let availability = self.availability;
        availability.check_size(self.request, "gang", MAX_GANG_HOLDS)?;
        let placements = match self.place_all_ranks() {
            Ok(placements) => placements,
            // A launcher that binds devices to tasks leaves each rank just enough for itself.
            Err(refused) if refused.failure.code == Code::Never && self.has_own_scope() => {
                return self.start_gang_without_shares();
            }
            Err(refused) => return Err(refused),
        };

        let mut decisions = Vec::new();
        let mut shares = Vec::new();
        for (number, placement) in (0..).zip(placements) {
            let mut decision = availability.decision(self.request, placement);
            decision.lease.seat = Some(self.seat(number));
            shares.push(decision.lease.holds.clone());
            decisions.push(decision);
        }

        let all_seats = 0..self.rank.local_size.get();
        let Some(own_seat) = availability.best_seat(self.rank, &shares, all_seats) else {
            return availability.place_alone(self.request);
        };
        let own = decisions.remove(own_seat as usize);
        let reservations = decisions
            .into_iter()
            .map(|peer| self.reservation(peer.lease))
            .collect();

        let gang = Gang {
            terms: self.terms.clone(),
            shares: Arc::new(shares),
            warnings: own.warnings.clone(),
        };
        Ok(Decision {
            shares: gang.shares.clone(),
            reservations,
            new_gang: Some(gang),
            rank: Some(self.rank.identity()),
            ..own
        })
    }

    /// Grants the first rank of a gang its devices, and reserves nothing for its peers.
    fn start_gang_without_shares(&self) -> Result<Decision, Refused> {
        let mut decision = self.availability.place_alone(self.request)?;
        decision.lease.seat = Some(self.seat(self.rank.local_rank));
        decision.rank = Some(self.rank.identity());
        decision.new_gang = Some(Gang {
            terms: self.terms.clone(),
            shares: Arc::default(),
            warnings: Vec::new(),
        });
        Ok(decision)
    }

    /// Turns a lease that was made for the caller into a reservation for a peer.
    fn reservation(&self, lease: Lease) -> Lease {
        Lease {
            role: LeaseState::Reserved,
            deadline: Some(self.availability.context.now.uptime + RESERVATION_TIMEOUT),
            process: None,
            taken_in: TakenIn {
                is_unbound: false,
                ..lease.taken_in
            },
            token: None,
            token_terms: None,
            token_limits: None,
            ..lease
        }
    }

    /// One placement for each rank, in the order of their seats.
    fn place_all_ranks(&self) -> Result<Vec<Placement<'a>>, Refused> {
        let Self {
            availability,
            request,
            rank,
            ..
        } = *self;
        let inventory = availability.context.inventory;
        let wish = availability.context.placement_options();
        availability.try_place(request, |offers| {
            if rank.rank_cpus.is_empty() {
                place::place_gang(inventory, offers, request, wish, rank.local_size.get())
            } else {
                place::place_bound_gang(inventory, offers, request, wish, &rank.rank_cpus)
            }
        })
    }

    /// Where ranks rely on the order of the job's devices, only a rank's own share will do. This is
    /// the request for exactly that share.
    ///
    /// `None` if the order does not matter, or if no request can name the share.
    fn request_for_ordered(&self, share: &[Hold]) -> Option<Request> {
        let inventory = self.availability.context.inventory;
        let held = Hold::resolve(share, inventory);
        let relies_on_order = Visible::resolve(self.rank.visible, &held) == Visible::Job;
        if !relies_on_order || share.iter().any(|hold| hold.units.is_some()) {
            return None;
        }

        let ids = share
            .iter()
            .map(|hold| hold.device.to_string())
            .collect_vec();
        Request::parse(&ids, inventory).ok()
    }

    /// A rank that can use none of its gang's devices takes the share that it would have had as the
    /// first to ask, so that the order in which ranks ask makes no difference.
    ///
    /// `None` for any other rank, and if that share cannot be placed.
    fn place_apart_from(&self, gang: &Gang) -> Option<Decision> {
        let context = self.availability.context;
        let within = context.request.within.as_ref()?;
        let mut accelerators = Hold::resolve(gang.shares.first()?, context.inventory);
        accelerators.retain(|held| !held.device.is_nic());
        let is_apart = !accelerators.is_empty()
            && accelerators
                .iter()
                .all(|held| !within.contains(&held.device.id));
        let size = self
            .availability
            .check_size(self.request, "gang", MAX_GANG_HOLDS);
        if !is_apart || size.is_err() {
            return None;
        }

        let placements = self.place_all_ranks().ok()?;
        let own = placements.into_iter().nth(self.rank.local_rank as usize)?;
        Some(self.availability.decision(self.request, own))
    }

    /// Refuses the request if the caller's scope could never serve so many ranks.
    fn check_scope_fits(&self, ranks: u32) -> Result<(), Refused> {
        let context = self.availability.context;
        let result = self.availability.try_place(self.request, |offers| {
            place::place_gang(
                context.inventory,
                offers,
                self.request,
                context.placement_options(),
                ranks,
            )
        });
        match result {
            Err(refused) if refused.failure.code == Code::Never => Err(refused),
            _ => Ok(()),
        }
    }

    /// Whether the caller's own limits seem to be for this rank alone. They must exclude some
    /// accelerator that the request selects. They must also leave the rank exactly the accelerators
    /// that it asks for, or so few that the node has as many for each rank.
    fn has_own_scope(&self) -> bool {
        let context = self.availability.context;
        let Some(within) = &context.request.within else {
            return false;
        };
        let offers = self.availability.offers_when_idle();

        let mut selected = 0;
        let mut in_scope = 0;
        let mut limits_exclude_some = false;
        for (device, offer) in context.inventory.devices.iter().zip(&offers) {
            if device.is_nic() || !selects(self.request, device) {
                continue;
            }
            selected += 1;
            if !offer.scope.is_empty() {
                in_scope += 1;
            } else if !within.contains(&device.id) {
                limits_exclude_some = true;
            }
        }
        if !limits_exclude_some {
            return false;
        }

        let Ok(share) = place::place(
            context.inventory,
            &offers,
            self.request,
            context.placement_options(),
        ) else {
            return false;
        };
        let taken = share
            .held
            .iter()
            .filter(|held| !held.device.is_nic())
            .count();
        let ranks = self.rank.local_size.get() as usize;
        taken == in_scope || in_scope * ranks <= selected
    }
}

fn seat_number(lease: &Lease) -> Option<u32> {
    lease.seat.as_ref().map(|seat| seat.number)
}

/// Whether the device of every hold is still in the inventory, and usable.
fn are_all_usable(holds: &[Hold], inventory: &Inventory) -> bool {
    holds.iter().all(|hold| {
        inventory
            .device(&hold.device)
            .is_some_and(|device| device.usable())
    })
}
