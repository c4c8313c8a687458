//! Chooses whole accelerators.

use std::cmp::Ordering;

use itertools::Itertools;

use crate::model::family::Grouping;
use crate::place::attempt::{Attempt, Index, NodeState, is_integrated};
use crate::place::rule;
use crate::place::search::{Cost, Item, SearchSpace};
use crate::place::shortage::Shortage;
use crate::select::request::{Count, Term};
use crate::topology::Distance;

/// The best set of one pool. Compared field by field, and less is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Choice {
    is_integrated: bool,
    large_leaks: usize,
    load: u32,
    is_unaligned: bool,
    cost: Cost,
    set: Vec<Index>,
}

/// The search within one pool. Its sets are made of items, which are positions in `members`.
struct PoolSearch {
    /// The devices of the pool's family that earlier terms took, and then the pool's free devices.
    members: Vec<Index>,
    space: SearchSpace,
    /// The items that the set must have: those of earlier terms, and those that the caller wishes
    /// to include.
    required: Vec<usize>,
    optional: Vec<usize>,
    /// The size of the set, with the devices of earlier terms.
    size: usize,
}

/// What one of the request's terms for NICs means for the choice of accelerators.
struct NicDemand {
    /// The NICs that the term can use.
    nics: Vec<Index>,
    /// How many of them each accelerator should have near it.
    per_accelerator: usize,
}

impl Attempt<'_, '_> {
    /// Takes the best `count` devices of any one pool, and returns the reason for that choice.
    pub(super) fn take_devices(
        &mut self,
        candidates: &[Index],
        count: usize,
        nic_terms: &[&Term],
    ) -> Result<String, Shortage> {
        let pools = self.pools(candidates);
        let mut choices = Vec::new();
        let mut broken_rules = Vec::new();
        for pool in &pools {
            let free = self.free_among(pool);
            if free.len() < count {
                continue;
            }
            match self.choose(pool, free, count, nic_terms) {
                Ok(choice) => choices.push(choice),
                Err(shortage) => broken_rules.push(shortage),
            }
        }

        let Some(choice) = choices.into_iter().min() else {
            return Err(match broken_rules.into_iter().next() {
                Some(shortage) => shortage,
                None => Shortage::TooFew(self.why_too_few(&pools, count)),
            });
        };
        self.take_whole(&choice.set);
        Ok(self.explain(&choice, candidates, nic_terms))
    }

    /// Chooses `count` of a pool's `free` devices, or fails with the grouping rule that stands in
    /// the way.
    fn choose(
        &self,
        pool: &[Index],
        mut free: Vec<Index>,
        count: usize,
        nic_terms: &[&Term],
    ) -> Result<Choice, Shortage> {
        // Devices of this family that earlier terms took count towards the rule and the distances.
        let first = self.device(pool[0]);
        let earlier = self
            .taken_indices()
            .filter(|&index| self.device(index).family == first.family)
            .collect_vec();
        self.check_count(pool, earlier.len(), count)?;

        // The search gives a tie to the member that comes first.
        free.sort_by_key(|&index| self.offers[index].recency);
        let members = [earlier.as_slice(), free.as_slice()].concat();
        let (required, optional) = (0..members.len())
            .partition(|&item| item < earlier.len() || self.is_included(members[item]));
        let search = PoolSearch {
            space: self.search_space(&members, pool, count, nic_terms),
            members,
            required,
            optional,
            size: earlier.len() + count,
        };

        let run = self.best_run(&search);
        let is_unaligned = run.is_none();
        let items = match run {
            Some(run) => run,
            None if rule::needs_run(first.grouping(), search.size) => {
                return Err(self.no_such_group(pool, search.size));
            }
            None => self.best_set(&search),
        };

        let set = items
            .iter()
            .filter(|&&item| item >= earlier.len())
            .map(|&item| search.members[item])
            .sorted()
            .collect_vec();
        Ok(Choice {
            is_integrated: is_integrated(first),
            large_leaks: set
                .iter()
                .filter(|&&index| self.device(index).has_large_leak())
                .count(),
            load: set.iter().map(|&index| self.offers[index].load).sum(),
            is_unaligned,
            cost: search.space.cost(&items),
            set,
        })
    }

    /// Checks that the pool's rule allows `count` devices beside those that earlier terms took.
    fn check_count(&self, pool: &[Index], earlier: usize, count: usize) -> Result<(), Shortage> {
        let device = self.device(pool[0]);
        let grouping = device.grouping();
        if rule::allows_count(grouping, earlier + count) {
            return Ok(());
        }

        let valid_counts =
            (1..=pool.len()).filter(|count| rule::allows_count(grouping, earlier + count));
        Err(Shortage::GroupingRule(format!(
            "{}; counts that would work here: {}",
            rule::describe(device),
            valid_counts.format(", ")
        )))
    }

    fn no_such_group(&self, pool: &[Index], size: usize) -> Shortage {
        let rule = rule::describe(self.device(pool[0]));
        let condition = match self.node_state {
            NodeState::Actual => "free",
            NodeState::Ideal => "in the caller's scope",
        };
        Shortage::GroupingRule(format!(
            "{rule}, and no such group of {size} is {condition}"
        ))
    }

    /// The cheapest set that is a run in the family's order. Among equals, the one with the lowest
    /// items wins.
    fn best_run(&self, search: &PoolSearch) -> Option<Vec<usize>> {
        let grouping = self.device(search.members[0]).grouping();
        if grouping == Grouping::Any || search.size == 1 {
            return None;
        }

        let mut by_position = Vec::new();
        for (item, &index) in search.members.iter().enumerate() {
            if let Some(position) = self.device(index).position() {
                by_position.push((position, item));
            }
        }
        by_position.sort_unstable();
        let (positions, items): (Vec<u32>, Vec<usize>) = by_position.into_iter().unzip();

        let mut runs = Vec::new();
        for (positions, items) in positions
            .windows(search.size)
            .zip(items.windows(search.size))
        {
            if rule::is_run(grouping, positions)
                && search.required.iter().all(|item| items.contains(item))
            {
                runs.push(items.to_vec());
            }
        }
        runs.into_iter().min_by_key(|items| {
            let sorted = items.iter().copied().sorted().collect_vec();
            (search.space.cost(items), sorted)
        })
    }

    /// What already weighs on a device. A large leak is worse than any number of holders.
    fn burden(&self, index: Index) -> (bool, u32) {
        (self.device(index).has_large_leak(), self.offers[index].load)
    }

    /// The best set, be it a run or not. The least burdened devices are taken whatever their
    /// distance, so the search only decides among those with the highest burden that is needed.
    fn best_set(&self, search: &PoolSearch) -> Vec<usize> {
        let burdens = search
            .optional
            .iter()
            .map(|&item| self.burden(search.members[item]))
            .collect_vec();
        let missing = search.size.saturating_sub(search.required.len());
        let highest = burdens
            .iter()
            .copied()
            .sorted_unstable()
            .nth(missing.saturating_sub(1))
            .unwrap_or_default();

        let mut set = search.required.clone();
        let mut tied = Vec::new();
        for (&item, burden) in search.optional.iter().zip(burdens) {
            match burden.cmp(&highest) {
                Ordering::Less => set.push(item),
                Ordering::Equal => tied.push(item),
                Ordering::Greater => {}
            }
        }

        let added = search
            .space
            .best(&set, &tied, search.size.saturating_sub(set.len()));
        set.extend(added);
        set
    }

    /// The costs of these members, for a term that takes `count` of them.
    fn search_space(
        &self,
        members: &[Index],
        pool: &[Index],
        count: usize,
        nic_terms: &[&Term],
    ) -> SearchSpace {
        let mut distances = vec![vec![0; members.len()]; members.len()];
        // A set of one device has no pairs, so its distances are not worked out.
        if count > 1 || !self.taken.is_empty() {
            for (a, b) in (0..members.len()).tuple_combinations() {
                let cost = self.distance(members[a], members[b]).cost();
                distances[a][b] = cost;
                distances[b][a] = cost;
            }
        }

        let free_groups = self.free_groups(pool);
        let nic_demands = self.nic_demands(nic_terms, count);
        let items = members
            .iter()
            .map(|&index| Item {
                cpus: self.cpu_cost(index),
                nics: self.nic_cost(index, &nic_demands),
                degraded: self.degradation_cost(index, &nic_demands),
                groups: group_bits(index, &free_groups),
            })
            .collect();
        SearchSpace { items, distances }
    }

    /// A term for all NICs takes the same ones wherever the accelerators are, so it has no demand.
    fn nic_demands(&self, nic_terms: &[&Term], accelerators: usize) -> Vec<NicDemand> {
        let mut demands = Vec::new();
        for term in nic_terms {
            if let Count::Exactly(count) = term.count {
                let count = count as usize;
                demands.push(NicDemand {
                    nics: self.worthwhile_nics(&self.in_scope(term), count),
                    per_accelerator: count.div_ceil(accelerators),
                });
            }
        }
        demands
    }

    /// The sum of an accelerator's distances to as many of the nearest NICs as it should have.
    fn nic_cost(&self, index: Index, demands: &[NicDemand]) -> u32 {
        let mut total = 0;
        for demand in demands {
            let costs = demand
                .nics
                .iter()
                .map(|&nic| self.distance(index, nic).cost());
            total += costs.k_smallest(demand.per_accelerator).sum::<u32>();
        }
        total
    }

    /// An accelerator's own warnings cost 2. Those of the nearest NIC that it would get cost 1,
    /// unless a sound NIC is as near.
    fn degradation_cost(&self, index: Index, demands: &[NicDemand]) -> u32 {
        let nearest_nic = demands
            .iter()
            .flat_map(|demand| &demand.nics)
            .copied()
            .min_by_key(|&nic| (self.distance(index, nic).cost(), self.is_degraded(nic)));

        let mut cost = 0;
        if self.is_degraded(index) {
            cost += 2;
        }
        if nearest_nic.is_some_and(|nic| self.is_degraded(nic)) {
            cost += 1;
        }
        cost
    }

    /// Says why a set was chosen.
    fn explain(&self, choice: &Choice, candidates: &[Index], nic_terms: &[&Term]) -> String {
        let is_by_load =
            self.wish.shared && candidates.iter().any(|&index| self.offers[index].load > 0);
        let Some(nearness) = self.describe_nearness(&choice.set) else {
            if is_by_load {
                return "the least loaded".to_owned();
            }
            let reason = self.explain_single(choice, candidates, nic_terms);
            return self.with_grouping(choice, reason);
        };

        if is_by_load {
            return format!("the least loaded, {nearness}");
        }
        self.with_grouping(choice, &nearness)
    }

    /// Describes the distance between the two farthest devices of a set. `None` for a single
    /// device.
    fn describe_nearness(&self, set: &[Index]) -> Option<String> {
        let farthest = set
            .iter()
            .tuple_combinations()
            .map(|(&a, &b)| self.distance(a, b))
            .max_by_key(|distance| distance.cost())?;
        Some(match farthest {
            Distance::System => "across sockets".to_owned(),
            Distance::Unknown => "their distance is unknown".to_owned(),
            distance if set.len() == 2 => format!("both {distance}"),
            distance => format!("all {distance}"),
        })
    }

    /// Says why a single device was preferred to the other candidates.
    fn explain_single(
        &self,
        choice: &Choice,
        candidates: &[Index],
        nic_terms: &[&Term],
    ) -> &'static str {
        let recency = self.offers[choice.set[0]].recency;
        if candidates
            .iter()
            .any(|&index| self.cpu_cost(index) > choice.cost.cpus)
        {
            "nearest to the caller's CPUs"
        } else if !nic_terms.is_empty() {
            "nearest to a NIC"
        } else if candidates
            .iter()
            .any(|&index| self.offers[index].recency > recency)
        {
            "the next in turn"
        } else {
            "the first that keeps most free groups whole"
        }
    }

    /// Puts before a reason what the grouping rule had to do with the choice.
    fn with_grouping(&self, choice: &Choice, reason: &str) -> String {
        let grouping = self.device(choice.set[0]).grouping();
        if !choice.is_unaligned {
            return match grouping {
                Grouping::Consecutive => format!("consecutive, {reason}"),
                _ => format!("an aligned group, {reason}"),
            };
        }
        if matches!(grouping, Grouping::PreferAligned(_)) && choice.set.len() > 1 {
            return format!("no aligned group is free; {reason}");
        }
        reason.to_owned()
    }
}

/// One bit for each group that has this device. Groups beyond the number of bits are ignored.
fn group_bits(index: Index, groups: &[Vec<Index>]) -> u128 {
    let mut bits = 0;
    for (bit, group) in (0..u128::BITS).zip(groups) {
        if group.contains(&index) {
            bits |= 1 << bit;
        }
    }
    bits
}
