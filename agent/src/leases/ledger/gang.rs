//! A job's ranks on this node are granted together, so that two jobs cannot deadlock with half each. The first rank to
//! ask reserves for all, and nobody waits for a peer.

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::place::{self, Offer, Placement};
use devagent_catalog::{Grouping, Request};

use crate::base::digest;
use crate::base::failure::{Code, Failure};
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::job::TakenIn;
use crate::leases::ledger::lease::{Gang, Hold, Lease, Seat};
use crate::leases::ledger::request::{Decision, Refused};
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::table::Key;
use crate::protocol::leases::{GangRequest, LeaseState, Visible};

/// How long devices are kept for a rank that has not asked.
pub(super) const RESERVATION: Duration = Duration::from_secs(60);

/// The most that a gang's ranks, times the devices of each, may come to.
pub(super) const MOST_HOLDS: usize = 16_384;

impl<'a> Availability<'a> {
    /// The gang's key and this rank's terms.
    fn membership(&self, request: &Request) -> Option<(&GangRequest, String, String)> {
        let context = self.context;
        let body = self.context.request;
        let (gang, key) = context.gang()?;
        let scope = serde_json::json!([
            body.within,
            body.within_units,
            self.parent.map(|parent| &parent.id),
            context.sharing,
            gang.local_size
        ]);
        let memory = body.memory_bytes.map(|bytes| format!(" {bytes}")).unwrap_or_default();
        Some((gang, key, digest::of(&format!("{request} {scope}{memory}"))))
    }

    /// One placement for each rank, in the order of their seats.
    fn place_gang(&self, request: &Request, rank: &GangRequest) -> Result<Vec<Placement<'a>>, Refused> {
        let inventory = self.context.inventory;
        let wish = self.context.wish();
        self.attempt(request, |offers| match rank.rank_cpus[..] {
            [] => place::place_gang(inventory, offers, request, wish, rank.local_size.get()),
            _ => place::place_bound_gang(inventory, offers, request, wish, &rank.rank_cpus),
        })
    }
}

impl Ledger {
    pub(super) fn shares(&self, lease: &Lease) -> Arc<Vec<Vec<Hold>>> {
        lease
            .seat
            .as_ref()
            .and_then(|seat| self.gangs.get(&seat.gang))
            .map(|gang| gang.shares.clone())
            .unwrap_or_default()
    }

    /// The ranks of a gang that will have had their share once this one has.
    pub(super) fn served_with(&self, gang: &str, rank: u32) -> Vec<u32> {
        let others = self.served.get(gang).into_iter().flatten().copied().filter(|other| *other != rank);
        others.chain([rank]).collect()
    }

    /// Hands a later rank one of the reservations.
    pub(super) fn claim(&self, availability: &Availability<'_>, request: &Request) -> Option<Decision> {
        let (rank, key, terms) = availability.membership(request)?;
        let is_served = self.served.get(&key).is_some_and(|served| served.contains(&rank.identity()));
        let gang = self.gangs.get(&key).filter(|gang| gang.terms == terms && !is_served)?;
        let inventory = availability.context.inventory;
        let is_whole = |lease: &Lease| {
            Hold::resolve(&lease.holds, inventory).iter().filter(|held| held.device.usable()).count()
                == lease.holds.len()
        };
        let reserved =
            self.leases.with(&Key::Gang(key)).filter(|lease| lease.role == LeaseState::Reserved && is_whole(lease));
        let open: Vec<(u32, &Arc<Lease>)> =
            reserved.filter_map(|lease| Some((lease.seat.as_ref()?.number, lease))).collect();
        let number = availability.best_seat(rank, &gang.shares, open.iter().map(|(number, _)| *number))?;
        let (_, reservation) = open.into_iter().find(|(other, _)| *other == number)?;

        // The first rank could not know where this one runs. Where no rule ties the shares together, it may trade its
        // own for a nearer one that is free.
        let held = Hold::resolve(&reservation.holds, inventory);
        let may_trade = rank.rank_cpus.is_empty()
            && held.iter().all(|held| held.device.grouping() == Grouping::Any)
            && Visible::resolve(rank.visible, &held) == Visible::Rank;
        let traded = (may_trade && availability.context.request.near_cpus.is_some())
            .then(|| availability.alone(request).ok())
            .flatten();
        let mut decision = traded
            .filter(|traded| availability.remoteness(&traded.lease.holds) < availability.remoteness(&reservation.holds))
            .unwrap_or_else(|| {
                Decision::of(availability.context.lease(
                    request.to_string(),
                    availability.parent,
                    reservation.holds.clone(),
                    reservation.reason.clone(),
                ))
            });
        decision.lease.seat.clone_from(&reservation.seat);
        Some(Decision {
            warnings: gang.warnings.clone(),
            shares: gang.shares.clone(),
            replaces: Some(reservation.id.clone()),
            rank: Some(rank.identity()),
            ..decision
        })
    }

    /// Places a whole gang for its first rank. `None` if this rank is to be granted alone.
    pub(super) fn reserve(
        &self,
        availability: &Availability<'_>,
        request: &Request,
    ) -> Option<Result<Decision, Refused>> {
        let (rank, key, terms) = availability.membership(request)?;
        let context = availability.context;
        let earlier = self.gangs.get(&key);
        let seat = |number: u32| Some(Seat { gang: key.clone(), number });
        if let Some(earlier) = earlier {
            return match earlier.terms == terms {
                true => self.latecomer(availability, request, rank, &key, earlier),
                false => apart_from(availability, request, rank, earlier).map(Ok),
            };
        }
        if let Err(failure) = check_size(availability, request, rank) {
            return Some(Err(failure.into()));
        }
        let placements = match availability.place_gang(request, rank) {
            Ok(placements) => placements,
            // A launcher that binds devices to tasks leaves each rank just enough for itself.
            Err(refused) if refused.failure.code == Code::Never && has_own_scope(availability, request, rank) => {
                return Some(availability.alone(request).map(|mut decision| {
                    decision.lease.seat = seat(rank.local_rank);
                    let gang = Gang { terms, shares: Arc::default(), warnings: Vec::new() };
                    Decision { gang: Some(gang), rank: Some(rank.identity()), ..decision }
                }));
            }
            Err(refused) => return Some(Err(refused)),
        };
        let mut decisions: Vec<Decision> =
            placements.into_iter().map(|placement| availability.decision(request, placement)).collect();
        let shares: Arc<Vec<Vec<Hold>>> =
            Arc::new(decisions.iter().map(|decision| decision.lease.holds.clone()).collect());
        (0..).zip(&mut decisions).for_each(|(number, decision)| decision.lease.seat = seat(number));
        let own = decisions.remove(availability.best_seat(rank, &shares, 0..rank.local_size.get())? as usize);
        let reserve = |decision: Decision| Lease {
            role: LeaseState::Reserved,
            deadline: Some(context.now.uptime + RESERVATION),
            process: None,
            taken_in: TakenIn { is_unbound: false, ..decision.lease.taken_in },
            token: None,
            token_terms: None,
            token_limits: None,
            ..decision.lease
        };
        let gang = Gang { terms, shares: shares.clone(), warnings: own.warnings.clone() };
        Some(Ok(Decision {
            shares,
            reservations: decisions.into_iter().map(reserve).collect(),
            gang: Some(gang),
            rank: Some(rank.identity()),
            ..own
        }))
    }

    /// A rank that has the gang's terms, but no reservation. `None` if it is to be granted alone.
    fn latecomer(
        &self,
        availability: &Availability<'_>,
        request: &Request,
        rank: &GangRequest,
        key: &str,
        gang: &Gang,
    ) -> Option<Result<Decision, Refused>> {
        let context = availability.context;
        let seated = |mut decision: Decision| {
            decision.lease.seat = Some(Seat { gang: key.to_owned(), number: rank.local_rank });
            Decision { shares: gang.shares.clone(), rank: Some(rank.identity()), ..decision }
        };
        if let Some(share) = gang.shares.get(rank.local_rank as usize) {
            // Where ranks count on the order of the job's devices, only its own share will do.
            let is_ordered = Visible::resolve(rank.visible, &Hold::resolve(share, context.inventory)) == Visible::Job;
            let ids = share
                .iter()
                .map(|hold| hold.units.is_none().then(|| hold.device.to_string()))
                .collect::<Option<Vec<_>>>();
            let named = Request::parse(&ids.filter(|_| is_ordered)?, context.inventory).ok()?;
            return Some(availability.alone(&named).map(seated));
        }
        // The first rank had a scope of its own, it seemed. Now more have the same one, which may be too small for them.
        let ranks = u32::try_from(self.served_with(key, rank.identity()).len()).ok()?;
        let place = |offers: &[Offer]| place::place_gang(context.inventory, offers, request, context.wish(), ranks);
        Some(match availability.attempt(request, place) {
            Err(refused) if refused.failure.code == Code::Never => Err(refused),
            _ => availability.alone(request).map(seated),
        })
    }
}

/// A rank that can use none of its gang's devices takes the share that it would have had as the first to ask, so that
/// the order in which ranks ask makes no difference. `None` for any other rank.
fn apart_from(availability: &Availability<'_>, request: &Request, rank: &GangRequest, gang: &Gang) -> Option<Decision> {
    let context = availability.context;
    let within = context.request.within.as_ref()?;
    let theirs = Hold::resolve(gang.shares.first()?, context.inventory);
    let mut accelerators = theirs.iter().filter(|held| !held.device.is_nic()).peekable();
    let is_apart = accelerators.peek().is_some() && accelerators.all(|held| !within.contains(&held.device.id));
    check_size(availability, request, rank).ok().filter(|()| is_apart)?;
    let placement = availability.place_gang(request, rank).ok()?.into_iter().nth(rank.local_rank as usize)?;
    Some(availability.decision(request, placement))
}

/// Refuses a gang that would be slow to place and to save, before any of that work is done.
fn check_size(availability: &Availability<'_>, request: &Request, gang: &GangRequest) -> Result<(), Failure> {
    let context = availability.context;
    let ranks = gang.local_size.get() as usize;
    if ranks * context.inventory.devices.len() <= MOST_HOLDS {
        return Ok(());
    }
    match place::place(context.inventory, &availability.offers_when_idle(), request, context.wish()) {
        Ok(one) if ranks * one.held.len() > MOST_HOLDS => Err(Code::Limit.because(format!(
            "a gang's ranks times the devices of each may come to {MOST_HOLDS}, and {ranks} ranks ask for {} each",
            one.held.len()
        ))),
        _ => Ok(()),
    }
}

/// Whether the caller's own limits seem to be for this rank alone: they leave it exactly the accelerators that it asks
/// for, or so few that the node has as many for each rank.
fn has_own_scope(availability: &Availability<'_>, request: &Request, rank: &GangRequest) -> bool {
    let inventory = availability.context.inventory;
    let offers = availability.offers_when_idle();
    let matching = inventory
        .devices
        .iter()
        .zip(&offers)
        .filter(|(device, _)| !device.is_nic() && request.terms().iter().any(|term| term.selector.matches(device)));
    let (inside, outside): (Vec<_>, Vec<_>) = matching.partition(|(_, offer)| !offer.scope.is_empty());
    let placement = place::place(inventory, &offers, request, availability.context.wish());
    let is_one_part = inside.len() * rank.local_size.get() as usize <= inside.len() + outside.len();
    let takes_all =
        |placement: Placement<'_>| placement.held.iter().filter(|held| !held.device.is_nic()).count() == inside.len();
    placement.is_ok_and(|placement| is_one_part || takes_all(placement))
        && availability
            .context
            .request
            .within
            .as_ref()
            .is_some_and(|within| outside.iter().any(|(device, _)| !within.contains(&device.id)))
}
