//! Places all of a job's ranks on a node at once.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;

use crate::model::cpu_list::CpuList;
use crate::model::device::DeviceId;
use crate::model::family::Tenancy;
use crate::model::held::Held;
use crate::model::inventory::Inventory;
use crate::place::attempt::{Attempt, NodeState};
use crate::place::offer::{Offer, Units};
use crate::place::outcome::{Placement, PlacementOptions, Refusal};
use crate::place::rule::broken_rule;
use crate::place::terms::{FailedAttempt, place_or_refuse};
use crate::select::request::{Count, Request, Term};
use crate::topology::Distance;

/// One placement of `request` for each of `ranks`, or none at all.
///
/// If the ranks' devices together break a grouping rule, they are granted with a warning, since the
/// ranks might not talk to each other.
pub fn place_gang<'a>(
    inventory: &'a Inventory,
    offers: &[Offer],
    request: &Request,
    wish: PlacementOptions<'_>,
    ranks: u32,
) -> Result<Vec<Placement<'a>>, Refusal> {
    let gang = Gang {
        inventory,
        request,
        wish,
        ranks,
        is_launched: true,
    };
    place_or_refuse(offers, |offers, node_state| gang.place(offers, node_state))
}

/// As [`place_gang`], for ranks that have yet to be started. Only a refusal's advice differs.
pub fn place_plan<'a>(
    inventory: &'a Inventory,
    offers: &[Offer],
    request: &Request,
    wish: PlacementOptions<'_>,
    ranks: u32,
) -> Result<Vec<Placement<'a>>, Refusal> {
    let gang = Gang {
        inventory,
        request,
        wish,
        ranks,
        is_launched: false,
    };
    place_or_refuse(offers, |offers, node_state| gang.place(offers, node_state))
}

/// As [`place_gang`], for ranks that each run on known CPUs. Each gets the devices nearest to
/// those, and ranks on the same CPUs get theirs in device order. Which rank asks makes no
/// difference.
pub fn place_bound_gang<'a>(
    inventory: &'a Inventory,
    offers: &[Offer],
    request: &Request,
    wish: PlacementOptions<'_>,
    cpus: &[CpuList],
) -> Result<Vec<Placement<'a>>, Refusal> {
    let all_cpus = CpuList::union(cpus);
    let ranks = u32::try_from(cpus.len()).unwrap_or(u32::MAX);
    let joint_wish = PlacementOptions {
        near_cpus: Some(&all_cpus),
        ..wish
    };
    let together = place_gang(inventory, offers, request, joint_wish, ranks)?;
    let together = match_to_ranks(inventory, together, cpus);

    // The best set as a whole may lie on one socket, though the ranks do not.
    let Some(one_by_one) = place_one_by_one(inventory, offers, request, wish, cpus) else {
        return Ok(together);
    };
    if rule_broken_together(&one_by_one).is_some() {
        return Ok(together);
    }

    let is_nearer =
        total_cpu_cost(inventory, &one_by_one, cpus) < total_cpu_cost(inventory, &together, cpus);
    if is_nearer || rule_broken_together(&together).is_some() {
        return Ok(match_to_ranks(inventory, in_device_order(one_by_one), cpus));
    }
    Ok(together)
}

/// How many holders of `request` the offers can serve at once, counted up to `most`.
pub fn count_fits(
    inventory: &Inventory,
    offers: &[Offer],
    request: &Request,
    wish: PlacementOptions<'_>,
    most: usize,
) -> usize {
    let mut left = offers.to_vec();
    let mut count = 0;
    while count < most && take_share(inventory, &mut left, request, wish, NodeState::Actual).is_ok()
    {
        count += 1;
    }
    count
}

/// The ranks of a job on this node, each of which makes the same request.
struct Gang<'a, 'r> {
    inventory: &'a Inventory,
    request: &'r Request,
    wish: PlacementOptions<'r>,
    ranks: u32,
    /// The ranks are running, and their launcher has said how many they are.
    is_launched: bool,
}

impl<'a> Gang<'a, '_> {
    /// Places one share for each rank.
    fn place(
        &self,
        offers: &[Offer],
        node_state: NodeState,
    ) -> Result<Vec<Placement<'a>>, FailedAttempt> {
        let mut left = self
            .narrow_to_best_whole(offers)
            .unwrap_or_else(|| offers.to_vec());
        let mut shares = Vec::new();
        for rank in 0..self.ranks {
            // Only the caller's own CPUs are known, and its peers run elsewhere.
            let mut wish = self.wish;
            if rank > 0 {
                wish.near_cpus = None;
            }

            match take_share(self.inventory, &mut left, self.request, wish, node_state) {
                Ok(share) => shares.push(share),
                Err(failure) if rank == 0 && (self.is_launched || self.ranks == 1) => {
                    return Err(failure);
                }
                Err(failure) if rank == 0 => {
                    let why = format!("for each of {} ranks, {}", self.ranks, failure.why);
                    return Err(FailedAttempt { why, ..failure });
                }
                Err(failure) => {
                    let why = self.why_no_room(rank, &failure.wanted, node_state);
                    return Err(FailedAttempt { why, ..failure });
                }
            }
        }

        let mut shares = in_device_order(shares);
        if let Some(rule) = rule_broken_together(&shares) {
            let warning = format!("the ranks' devices together may not work as one job: {rule}");
            for share in &mut shares {
                share.warnings.push(warning.clone());
            }
        }
        Ok(shares)
    }

    /// Says that there is room for only `room` of the ranks. If there never will be more, it also
    /// says what to do.
    fn why_no_room(&self, room: u32, wanted: &[DeviceId], node_state: NodeState) -> String {
        let shortage = format!(
            "{} ranks on this node each ask for {}, and there is room for {room}",
            self.ranks, self.request
        );
        if node_state == NodeState::Actual {
            return format!("{shortage} now");
        }

        let could_share = !self.wish.shared && wanted.iter().all(|id| self.is_shareable(id));
        let or_share = if could_share {
            ", or pass --shared"
        } else {
            ""
        };
        if !self.is_launched {
            return format!("{shortage}; start fewer{or_share}");
        }
        format!(
            "{shortage}; start fewer{or_share}; if only some ranks ask, pass --local-size, and if \
             each has devices of its own, --no-gang"
        )
    }

    fn is_shareable(&self, id: &DeviceId) -> bool {
        self.inventory
            .device(id)
            .is_some_and(|device| device.tenancy() == Tenancy::Shareable)
    }

    /// The offers, with the accelerators narrowed to the best set for all ranks together. `None` if
    /// there is no valid set.
    fn narrow_to_best_whole(&self, offers: &[Offer]) -> Option<Vec<Offer>> {
        let request = self.whole_request()?;
        let Ok(whole) = Attempt::run(
            self.inventory,
            offers,
            &request,
            self.wish,
            NodeState::Actual,
        ) else {
            return None;
        };

        let mut narrowed = offers.to_vec();
        for (device, offer) in self.inventory.devices.iter().zip(&mut narrowed) {
            if device.is_nic() {
                continue;
            }
            offer.free = match whole.held.iter().find(|held| held.device.id == device.id) {
                Some(held) => Units::of(device, held.units.as_deref()),
                None => Units::NONE,
            };
        }

        // The whole need not divide into valid shares: four trn2 cores are one device, but four
        // shares of three are not.
        let ranks = self.ranks as usize;
        if count_fits(
            self.inventory,
            &narrowed,
            self.request,
            PlacementOptions::default(),
            ranks,
        ) < ranks
        {
            return None;
        }
        Some(narrowed)
    }

    /// One request for the accelerators of all ranks. `None` if a term names its devices or asks
    /// for all, since such a term cannot be multiplied.
    fn whole_request(&self) -> Option<Request> {
        let mut terms = Vec::new();
        for term in &self.request.terms {
            if self.matches_a_nic(term) {
                continue;
            }
            if term.selector.is_named() {
                return None;
            }
            let Count::Exactly(count) = term.count else {
                return None;
            };
            terms.push(Term {
                selector: term.selector.clone(),
                count: Count::Exactly(count.checked_mul(self.ranks)?),
            });
        }
        Some(Request { terms })
    }

    fn matches_a_nic(&self, term: &Term) -> bool {
        self.inventory
            .devices
            .iter()
            .any(|device| device.is_nic() && term.selector.matches(device))
    }
}

/// Places each rank in turn near its own CPUs. `None` if some rank gets nothing.
fn place_one_by_one<'a>(
    inventory: &'a Inventory,
    offers: &[Offer],
    request: &Request,
    wish: PlacementOptions<'_>,
    cpus: &[CpuList],
) -> Option<Vec<Placement<'a>>> {
    let mut left = offers.to_vec();
    let mut shares = Vec::new();
    for rank_cpus in cpus {
        let wish = PlacementOptions {
            near_cpus: Some(rank_cpus),
            ..wish
        };
        let Ok(share) = take_share(inventory, &mut left, request, wish, NodeState::Actual) else {
            return None;
        };
        shares.push(share);
    }
    Some(shares)
}

/// Places the request once, and takes what it gets out of the offers.
fn take_share<'a>(
    inventory: &'a Inventory,
    offers: &mut [Offer],
    request: &Request,
    wish: PlacementOptions<'_>,
    node_state: NodeState,
) -> Result<Placement<'a>, FailedAttempt> {
    let share = Attempt::run(inventory, offers, request, wish, node_state)?;

    let latest = offers.iter().map(|offer| offer.recency).max().unwrap_or(0);
    for (device, offer) in inventory.devices.iter().zip(offers) {
        let Some(held) = share.held.iter().find(|held| held.device.id == device.id) else {
            continue;
        };
        offer.load += 1;
        if wish.shared {
            offer.recency = latest + 1;
        } else if device.tenancy() != Tenancy::Shared {
            offer.free = offer.free - Units::of(device, held.units.as_deref());
        }
    }
    Ok(share)
}

/// The grouping rule that the devices of all shares together break, if any.
fn rule_broken_together(shares: &[Placement<'_>]) -> Option<String> {
    let whole = shares
        .iter()
        .flat_map(|share| share.held.clone())
        .collect_vec();
    broken_rule(&whole)
}

/// The sum of each share's distance from the CPUs of its rank.
fn total_cpu_cost(inventory: &Inventory, shares: &[Placement<'_>], cpus: &[CpuList]) -> u32 {
    shares
        .iter()
        .zip(cpus)
        .map(|(share, cpus)| cpu_cost(inventory, share, cpus))
        .sum()
}

/// How far a share is from these CPUs. Its NICs count only if it has no accelerator.
fn cpu_cost(inventory: &Inventory, share: &Placement<'_>, cpus: &CpuList) -> u32 {
    let has_only_nics = share.held.iter().all(|held| held.device.is_nic());
    share
        .held
        .iter()
        .filter(|held| has_only_nics || !held.device.is_nic())
        .map(|held| Distance::to_cpus(&inventory.node, held.device, cpus).cost())
        .sum()
}

/// Puts shares in the order of the ranks. The nearest pairs are matched first, and among equals the
/// lowest rank and share.
fn match_to_ranks<'a>(
    inventory: &Inventory,
    shares: Vec<Placement<'a>>,
    cpus: &[CpuList],
) -> Vec<Placement<'a>> {
    let pairs = (0..cpus.len())
        .cartesian_product(0..shares.len())
        .sorted_by_cached_key(|&(rank, share)| cpu_cost(inventory, &shares[share], &cpus[rank]));

    let mut unmatched = shares.into_iter().map(Some).collect_vec();
    let mut by_rank = BTreeMap::new();
    for (rank, share) in pairs {
        if let Entry::Vacant(entry) = by_rank.entry(rank)
            && let Some(share) = unmatched[share].take()
        {
            entry.insert(share);
        }
    }
    by_rank.into_values().collect()
}

/// Where a share comes among the ranks, by its first device. Compared field by field.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ShareOrder<RuntimeOrder> {
    /// 1 for the first share on an accelerator, 2 for the second, and so on. It is 0 for a NIC.
    round: u32,
    position: Option<u32>,
    runtime_order: RuntimeOrder,
    units: Option<Vec<u32>>,
}

/// Collectives expect ranks in the order of their devices. Shares that double up on an accelerator
/// come last.
fn in_device_order(shares: Vec<Placement<'_>>) -> Vec<Placement<'_>> {
    let mut rounds = HashMap::new();
    let mut ordered = Vec::new();
    for share in shares {
        let Some(Held { device, units }) = share.held.first().cloned() else {
            ordered.push((None, share));
            continue;
        };

        let round = rounds.entry((&device.id, units.clone())).or_insert(0);
        if !device.is_nic() {
            *round += 1;
        }
        let order = ShareOrder {
            round: *round,
            position: device.position(),
            runtime_order: device.runtime_order(),
            units,
        };
        ordered.push((Some(order), share));
    }

    ordered.sort_by(|(a, _), (b, _)| a.cmp(b));
    ordered.into_iter().map(|(_, share)| share).collect()
}
