//! Chooses NICs for the accelerators that are already chosen.

use itertools::Itertools;

use crate::model::device::Device;
use crate::model::nic_rank::{FabricRank, Handicap, NicRanking, is_ethernet};
use crate::place::attempt::{Attempt, Index, NodeState};
use crate::place::fabric::{lost_fabric, usual_fabric};
use crate::place::shortage::Shortage;
use crate::text;
use crate::topology::Distance;

/// The order of preference among pools of NICs. Compared field by field, and less is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PoolRank {
    has_no_included_nic: bool,
    is_off_usual_fabric: bool,
    fabric: FabricRank,
}

/// What counts for a NIC before its distance does. Compared field by field, and less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Suitability {
    is_not_included: bool,
    handicap: Handicap,
}

/// What decides between NICs that are equally near. Compared field by field, and less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TieBreak {
    load: u32,
    is_degraded: bool,
}

/// A free NIC, with the cost of its distance to each accelerator.
struct NicDistances {
    nic: Index,
    costs: Vec<u32>,
}

/// The order of preference in [`Attempt::spread`]. Compared field by field, and less is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SpreadRank {
    suitability: Suitability,
    /// The distance from the NIC to its nearest accelerator.
    nearest: Option<u32>,
    /// The sum of each accelerator's distance to its nearest NIC, once this one is chosen too.
    total: u32,
    tie_break: TieBreak,
}

/// A NIC for an accelerator, in [`Attempt::deal`]. Compared field by field, and less is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pairing {
    suitability: Suitability,
    distance: u32,
    tie_break: TieBreak,
    nic: Index,
    /// The accelerator's position among those that get NICs.
    recipient: usize,
}

impl Attempt<'_, '_> {
    /// Takes `count` NICs of one fabric, and returns the reason for that choice.
    pub(super) fn take_nics(
        &mut self,
        candidates: &[Index],
        count: usize,
    ) -> Result<String, Shortage> {
        self.check_fabric(candidates, count)?;
        let ranking = self.ranking(candidates);
        let Some(pool) = self.best_pool(candidates, &ranking, count) else {
            return Err(Shortage::TooFew(
                self.why_too_few(&self.pools(candidates), count),
            ));
        };
        let free = self.free_among(&pool);
        if free.len() < count {
            return Err(Shortage::TooFew(self.why_too_few(&[pool], count)));
        }
        if let Some(warning) = self.better_fabric_warning(candidates, &pool, &ranking, count) {
            self.warnings.push(warning);
        }

        let mut accelerators = self
            .taken_indices()
            .filter(|&index| !self.device(index).is_nic())
            .collect_vec();
        let accelerators_in_words = name_accelerators(accelerators.len(), count);
        if accelerators.is_empty() {
            accelerators = self
                .offers
                .iter()
                .positions(|offer| offer.is_callers)
                .collect();
        }

        let set = if count < accelerators.len() {
            self.spread(&free, &accelerators, &ranking, count)
        } else {
            self.deal(&free, &accelerators, &ranking, count)
        };
        self.take_whole(&set);
        Ok(self.explain_nics(&set, &accelerators, accelerators_in_words))
    }

    /// Says why a set of NICs was chosen. `them` is what the reason calls the accelerators.
    fn explain_nics(&self, set: &[Index], accelerators: &[Index], them: &str) -> String {
        let nics = if set.len() == 1 { "NIC" } else { "NICs" };
        let farthest = set
            .iter()
            .filter_map(|&nic| self.distance_to_nearest(nic, accelerators))
            .max_by_key(|distance| distance.cost());
        match farthest {
            None if self.wish.near_cpus.is_some() => {
                format!("the least used {nics} near the caller's CPUs")
            }
            None | Some(Distance::Unknown) => format!("the least used {nics}"),
            Some(Distance::System) => format!("{nics} across sockets from {them}"),
            Some(distance) => format!("{nics} {distance} with {them}"),
        }
    }

    fn distance_to_nearest(&self, nic: Index, accelerators: &[Index]) -> Option<Distance> {
        accelerators
            .iter()
            .map(|&index| self.distance(index, nic))
            .min_by_key(|distance| distance.cost())
    }

    /// Fails if the fabric that like nodes choose has fewer than `count` usable NICs, while another
    /// has enough.
    pub(super) fn check_fabric(&self, candidates: &[Index], count: usize) -> Result<(), Shortage> {
        if self.node_state == NodeState::Ideal {
            return Ok(());
        }
        match lost_fabric(&self.devices(candidates), &self.inventory.devices, count) {
            Some(why) => Err(Shortage::TooFew(why)),
            None => Ok(()),
        }
    }

    /// The free NICs among which only distance and load would decide.
    pub(super) fn worthwhile_nics(&self, candidates: &[Index], count: usize) -> Vec<Index> {
        let ranking = self.ranking(candidates);
        let Some(pool) = self.best_pool(candidates, &ranking, count) else {
            return Vec::new();
        };

        let mut nics = self.free_among(&pool);
        let Some(worst) = ranking.worst_needed(&self.devices(&nics), count) else {
            return Vec::new();
        };
        nics.retain(|&index| ranking.handicap(self.device(index)) <= worst);
        nics
    }

    fn ranking(&self, candidates: &[Index]) -> NicRanking {
        NicRanking::among(candidates.iter().map(|&index| self.device(index)))
    }

    fn devices(&self, indices: &[Index]) -> Vec<&Device> {
        indices.iter().map(|&index| self.device(index)).collect()
    }

    /// The usable NICs of the best fabric that has enough. Neither the accelerators nor the load
    /// have a say, so every rank of a job comes to the same fabric, on like nodes too.
    fn best_pool(
        &self,
        candidates: &[Index],
        ranking: &NicRanking,
        count: usize,
    ) -> Option<Vec<Index>> {
        let installed = &self.inventory.devices;
        let usual = usual_fabric(&self.devices(candidates), installed, count);

        let mut pools = self.pools(&self.usable_among(candidates));
        pools.retain(|pool| pool.len() >= count);
        pools.into_iter().min_by_key(|pool| PoolRank {
            has_no_included_nic: !pool.iter().any(|&nic| self.is_included(nic)),
            is_off_usual_fabric: usual.is_some() && self.device(pool[0]).fabric() != usual,
            fabric: ranking.fabric(&self.devices(pool), installed, count),
        })
    }

    /// Warns if ports that have never had a link leave too few NICs on a fabric that like nodes may
    /// choose. That is no reason to refuse, because a port can have no cable on purpose.
    fn better_fabric_warning(
        &self,
        candidates: &[Index],
        chosen: &[Index],
        ranking: &NicRanking,
        count: usize,
    ) -> Option<String> {
        let installed = &self.inventory.devices;
        let chosen = self.devices(chosen);
        let chosen_fabric = chosen.first()?.fabric()?;

        for pool in self.pools(candidates) {
            let (usable, down): (Vec<&Device>, Vec<&Device>) = self
                .devices(&pool)
                .into_iter()
                .partition(|nic| nic.usable());
            if pool.len() < count || usable.len() >= count {
                continue;
            }
            let Some(fabric) = down[0].fabric() else {
                continue;
            };

            // A port that is down does not report its rate, so a fabric with no usable port cannot
            // be ranked.
            let is_better = if usable.is_empty() {
                !is_ethernet(Some(fabric))
            } else {
                ranking.fabric(&usable, installed, 1) < ranking.fabric(&chosen, installed, 1)
            };
            if is_better {
                let names = text::folded(down.iter().map(|nic| nic.name.as_str()));
                return Some(format!(
                    "the NICs are on {chosen_fabric}, but like nodes may choose {fabric}, where \
                     this one cannot use {names}; to keep a job on one fabric, name it in the \
                     request"
                ));
            }
        }
        None
    }

    fn suitability(&self, nic: Index, ranking: &NicRanking) -> Suitability {
        Suitability {
            is_not_included: !self.is_included(nic),
            handicap: ranking.handicap(self.device(nic)),
        }
    }

    fn tie_break(&self, nic: Index) -> TieBreak {
        TieBreak {
            load: self.offers[nic].load,
            is_degraded: self.is_degraded(nic),
        }
    }

    /// Chooses fewer NICs than there are accelerators, one at a time.
    ///
    /// Among the most suitable, each is the nearest to some accelerator; of those, the one that
    /// leaves all accelerators nearest to a chosen NIC; and of those, the least used.
    fn spread(
        &self,
        free: &[Index],
        accelerators: &[Index],
        ranking: &NicRanking,
        count: usize,
    ) -> Vec<Index> {
        let mut left = Vec::new();
        for &nic in free {
            let costs = accelerators
                .iter()
                .map(|&index| self.distance(index, nic).cost())
                .collect();
            left.push(NicDistances { nic, costs });
        }

        // Each accelerator's distance to the nearest of the NICs chosen so far.
        let mut costs_so_far = vec![u32::MAX; accelerators.len()];
        let mut set = Vec::new();
        while set.len() < count {
            let ranks = left
                .iter()
                .map(|candidate| self.spread_rank(candidate, &costs_so_far, ranking));
            let Some(best) = ranks.position_min() else {
                break;
            };

            let NicDistances { nic, costs } = left.remove(best);
            for (so_far, cost) in costs_so_far.iter_mut().zip(costs) {
                *so_far = cost.min(*so_far);
            }
            set.push(nic);
        }
        set
    }

    fn spread_rank(
        &self,
        candidate: &NicDistances,
        costs_so_far: &[u32],
        ranking: &NicRanking,
    ) -> SpreadRank {
        let NicDistances { nic, costs } = candidate;
        SpreadRank {
            suitability: self.suitability(*nic, ranking),
            nearest: costs.iter().copied().min(),
            total: costs
                .iter()
                .zip(costs_so_far)
                .map(|(cost, so_far)| cost.min(so_far))
                .sum(),
            tie_break: self.tie_break(*nic),
        }
    }

    /// Deals NICs out in rounds, in which each accelerator gets one at most. The nearest pair goes
    /// first, and of two NICs that are equally near, the less used. With no accelerator, the NICs
    /// are dealt to the caller's CPUs.
    fn deal(
        &self,
        free: &[Index],
        accelerators: &[Index],
        ranking: &NicRanking,
        count: usize,
    ) -> Vec<Index> {
        let recipients = accelerators.len().max(1);
        let mut pairings = Vec::new();
        for &nic in free {
            let suitability = self.suitability(nic, ranking);
            let tie_break = self.tie_break(nic);
            for recipient in 0..recipients {
                let distance = match accelerators.get(recipient) {
                    Some(&accelerator) => self.distance(accelerator, nic).cost(),
                    None => self.cpu_cost(nic),
                };
                pairings.push(Pairing {
                    suitability,
                    distance,
                    tie_break,
                    nic,
                    recipient,
                });
            }
        }
        pairings.sort_unstable();

        let mut set = Vec::new();
        let mut is_taken = vec![false; self.offers.len()];
        while set.len() < count {
            let mut is_served = vec![false; recipients];
            for pairing in &pairings {
                if set.len() < count && !is_taken[pairing.nic] && !is_served[pairing.recipient] {
                    is_taken[pairing.nic] = true;
                    is_served[pairing.recipient] = true;
                    set.push(pairing.nic);
                }
            }
            pairings.retain(|pairing| !is_taken[pairing.nic]);
        }
        set
    }
}

/// What the reason for a choice of NICs calls the accelerators, given how many the request took.
fn name_accelerators(taken: usize, nics: usize) -> &'static str {
    if taken == 0 {
        "the caller's own devices"
    } else if taken == 1 {
        "it"
    } else if taken > nics {
        "the nearest of them"
    } else {
        "them"
    }
}
