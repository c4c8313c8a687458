//! Finds the cheapest set of a given size. It works on costs alone, and knows nothing of devices.

use itertools::Itertools;

/// Up to this many candidates the search is exact.
const EXACT_LIMIT: usize = 16;

/// The cost of a set. Compared field by field, and less is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    /// The greatest distance between two of its items.
    pub worst: u32,
    /// The sum of the distances between all pairs of its items.
    pub sum: u32,
    pub cpus: u32,
    pub nics: u32,
    pub degraded: u32,
    /// How many wholly free groups it takes an item from.
    pub groups_broken: u32,
}

/// What an item costs by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Item {
    /// Its distance from the caller's CPUs.
    pub cpus: u32,
    /// Its distance from the NICs that it would use.
    pub nics: u32,
    /// A penalty for its own warnings, and for those of its NIC.
    pub degraded: u32,
    /// One bit for each wholly free group that it is in.
    pub groups: u128,
}

/// The items to choose from, and their distances. A set is a list of positions in `items`.
#[derive(Debug)]
pub(super) struct SearchSpace {
    pub items: Vec<Item>,
    /// A symmetric matrix, with 0 on the diagonal.
    pub distances: Vec<Vec<u32>>,
}

/// The greatest and the sum of one item's distances to the members of a set.
#[derive(Clone, Copy, Default)]
struct SetDistance {
    worst: u32,
    sum: u32,
}

impl SetDistance {
    /// Takes account of a new member of the set, which is this far from the item.
    fn add(&mut self, distance: u32) {
        self.worst = self.worst.max(distance);
        self.sum += distance;
    }
}

/// The cost of a set that is being built item by item.
#[derive(Clone, Copy, Default)]
struct RunningCost {
    cost: Cost,
    /// One bit for each group that the set has broken.
    groups: u128,
}

impl RunningCost {
    /// The cost with one more item, which is at this distance from the members so far.
    fn with(self, item: &Item, distance: SetDistance) -> Self {
        let groups = self.groups | item.groups;
        let cost = Cost {
            worst: self.cost.worst.max(distance.worst),
            sum: self.cost.sum + distance.sum,
            cpus: self.cost.cpus + item.cpus,
            nics: self.cost.nics + item.nics,
            degraded: self.cost.degraded + item.degraded,
            groups_broken: groups.count_ones(),
        };
        Self { cost, groups }
    }
}

/// An item that the greedy search may still add to its set.
#[derive(Clone, Copy)]
struct Candidate {
    item: usize,
    distance: SetDistance,
}

/// A set that the greedy search has built. Compared field by field.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GrownSet {
    cost: Cost,
    items: Vec<usize>,
}

impl SearchSpace {
    pub fn cost(&self, set: &[usize]) -> Cost {
        self.running_cost(set).cost
    }

    /// The best `count` of `candidates` to add to `required`. Among equal sets, the one that comes
    /// first in the candidates' order wins.
    pub fn best(&self, required: &[usize], candidates: &[usize], count: usize) -> Vec<usize> {
        if count == 0 {
            Vec::new()
        } else if count >= candidates.len() {
            candidates.to_vec()
        } else if candidates.len() <= EXACT_LIMIT {
            ExactSearch::run(self, required, candidates, count)
        } else {
            self.greedy(required, candidates, count)
        }
    }

    fn running_cost(&self, set: &[usize]) -> RunningCost {
        let mut running = RunningCost::default();
        for (position, &item) in set.iter().enumerate() {
            let distance = self.distance_to_set(item, &set[..position]);
            running = running.with(&self.items[item], distance);
        }
        running
    }

    fn distance_to_set(&self, item: usize, set: &[usize]) -> SetDistance {
        let mut distance = SetDistance::default();
        for &member in set {
            distance.add(self.distances[item][member]);
        }
        distance
    }

    /// Two items are twins if swapping them changes no set's cost.
    fn are_twins(&self, a: usize, b: usize) -> bool {
        if self.items[a] != self.items[b] {
            return false;
        }
        let mut distances = self.distances[a].iter().zip(&self.distances[b]).enumerate();
        distances.all(|(other, (from_a, from_b))| from_a == from_b || other == a || other == b)
    }

    /// Grows a set from each candidate in turn, and returns the cheapest of those sets.
    fn greedy(&self, required: &[usize], candidates: &[usize], count: usize) -> Vec<usize> {
        let start = self.running_cost(required);
        let all = candidates
            .iter()
            .map(|&item| Candidate {
                item,
                distance: self.distance_to_set(item, required),
            })
            .collect_vec();

        let mut sets = Vec::new();
        for seed in 0..candidates.len() {
            // A twin of the seed before would only give a set that is as good.
            if seed == 0 || !self.are_twins(candidates[seed - 1], candidates[seed]) {
                sets.push(self.grow(start, all.clone(), seed, count));
            }
        }

        let best = sets.into_iter().min();
        best.map(|set| set.items).unwrap_or_default()
    }

    /// Starts with the candidate at position `seed`, and always adds the one that costs least.
    fn grow(
        &self,
        mut running: RunningCost,
        mut left: Vec<Candidate>,
        seed: usize,
        count: usize,
    ) -> GrownSet {
        let mut items = Vec::new();
        let mut next = seed;
        loop {
            let Candidate { item, distance } = left.remove(next);
            running = running.with(&self.items[item], distance);
            items.push(item);
            if items.len() == count {
                break;
            }
            next = self.cheapest_after(item, running, &mut left);
        }

        items.sort_unstable();
        GrownSet {
            cost: running.cost,
            items,
        }
    }

    /// Updates the candidates' distances now that `added` is in the set, and returns the position
    /// of the first that costs least. This is the innermost loop, so one pass does both.
    fn cheapest_after(&self, added: usize, running: RunningCost, left: &mut [Candidate]) -> usize {
        let distances = &self.distances[added];
        let mut cheapest = 0;
        let mut least: Option<Cost> = None;
        for (position, candidate) in left.iter_mut().enumerate() {
            candidate.distance.add(distances[candidate.item]);

            // Most candidates lose on distance alone, which is quicker to work out.
            let worst = running.cost.worst.max(candidate.distance.worst);
            let sum = running.cost.sum + candidate.distance.sum;
            if least.is_some_and(|least| (worst, sum) > (least.worst, least.sum)) {
                continue;
            }

            let cost = running
                .with(&self.items[candidate.item], candidate.distance)
                .cost;
            if least.is_none_or(|least| cost < least) {
                least = Some(cost);
                cheapest = position;
            }
        }
        cheapest
    }
}

/// A branch-and-bound search, in the candidates' order. It relies on the fact that no part of a
/// cost falls as a set grows.
///
/// A candidate goes by its position among the candidates, and a set of them is a mask of bits.
struct ExactSearch {
    items: Vec<Item>,
    distances: [[u32; EXACT_LIMIT]; EXACT_LIMIT],
    /// For each candidate, the bit of its nearest earlier twin, or 0. A candidate need only be
    /// tried in the sets that have that twin.
    earlier_twin: [u32; EXACT_LIMIT],
    /// For each `n`, a lower bound of the sum of the distances among any `n` candidates.
    least_pair_sums: [u32; EXACT_LIMIT + 1],
    /// The least that any candidate adds to [`Cost::cpus`].
    least_cpus: u32,
    /// The least that any candidate adds to [`Cost::nics`].
    least_nics: u32,
    /// The cost of the best full set so far.
    best_cost: Option<Cost>,
    best_set: u32,
}

/// A set on one branch of the exact search.
struct Branch {
    running: RunningCost,
    set: u32,
    /// Each candidate's distance to the set and the required items.
    distances: [SetDistance; EXACT_LIMIT],
}

impl ExactSearch {
    fn run(
        space: &SearchSpace,
        required: &[usize],
        candidates: &[usize],
        count: usize,
    ) -> Vec<usize> {
        let mut start = Branch {
            running: space.running_cost(required),
            set: 0,
            distances: [SetDistance::default(); EXACT_LIMIT],
        };
        for (position, &item) in candidates.iter().enumerate() {
            start.distances[position] = space.distance_to_set(item, required);
        }

        let mut search = Self::new(space, candidates, count);
        search.extend(&start, 0, count);

        let mut best = Vec::new();
        for (position, &item) in candidates.iter().enumerate() {
            if search.best_set & (1 << position) != 0 {
                best.push(item);
            }
        }
        best
    }

    fn new(space: &SearchSpace, candidates: &[usize], count: usize) -> Self {
        let mut distances = [[0; EXACT_LIMIT]; EXACT_LIMIT];
        let mut earlier_twin = [0; EXACT_LIMIT];
        for (position, &item) in candidates.iter().enumerate() {
            for (other_position, &other) in candidates.iter().enumerate() {
                distances[position][other_position] = space.distances[item][other];
            }
            let twin = candidates[..position]
                .iter()
                .rposition(|&other| space.are_twins(other, item));
            if let Some(twin) = twin {
                earlier_twin[position] = 1 << twin;
            }
        }

        let items = candidates
            .iter()
            .map(|&item| space.items[item])
            .collect_vec();
        Self {
            distances,
            earlier_twin,
            least_pair_sums: least_pair_sums(space, candidates, count),
            least_cpus: items.iter().map(|item| item.cpus).min().unwrap_or(0),
            least_nics: items.iter().map(|item| item.nics).min().unwrap_or(0),
            items,
            best_cost: None,
            best_set: 0,
        }
    }

    /// Tries the ways to add `missing` candidates to a branch, from position `first` on.
    fn extend(&mut self, branch: &Branch, first: usize, missing: usize) {
        let missing_after = missing - 1;
        for next in first..self.items.len() - missing_after {
            let twin = self.earlier_twin[next];
            if branch.set & twin != twin {
                continue;
            }

            let running = branch
                .running
                .with(&self.items[next], branch.distances[next]);
            if !self.beats_best(&running.cost) {
                continue;
            }

            let set = branch.set | (1 << next);
            if missing_after == 0 {
                self.best_cost = Some(running.cost);
                self.best_set = set;
                continue;
            }

            // Only the candidates after this one can still be added.
            let mut grown = Branch {
                running,
                set,
                distances: branch.distances,
            };
            for later in next + 1..self.items.len() {
                grown.distances[later].add(self.distances[next][later]);
            }
            if self.beats_best(&self.lower_bound(&grown, next + 1, missing_after)) {
                self.extend(&grown, next + 1, missing_after);
            }
        }
    }

    fn beats_best(&self, cost: &Cost) -> bool {
        self.best_cost.as_ref().is_none_or(|best| cost < best)
    }

    /// The least that a branch can cost with `missing` more candidates, from position `first` on.
    /// There must be at least one such candidate.
    fn lower_bound(&self, branch: &Branch, first: usize, missing: usize) -> Cost {
        let mut least = branch.distances[first];
        for distance in &branch.distances[first + 1..self.items.len()] {
            least.worst = least.worst.min(distance.worst);
            least.sum = least.sum.min(distance.sum);
        }

        let cost = branch.running.cost;
        let times = u32::try_from(missing).unwrap_or(0);
        Cost {
            worst: cost.worst.max(least.worst),
            sum: cost.sum + times * least.sum + self.least_pair_sums[missing],
            cpus: cost.cpus + times * self.least_cpus,
            nics: cost.nics + times * self.least_nics,
            ..cost
        }
    }
}

/// For each `n` below `count`, a lower bound of the sum of the distances among any `n` candidates.
///
/// In no set is a candidate nearer to the others than it is to its nearest neighbours. A sum over
/// the members counts each pair twice.
fn least_pair_sums(
    space: &SearchSpace,
    candidates: &[usize],
    count: usize,
) -> [u32; EXACT_LIMIT + 1] {
    let mut sorted_rows = Vec::new();
    for &item in candidates {
        let mut row = candidates
            .iter()
            .map(|&other| space.distances[item][other])
            .collect_vec();
        row.sort_unstable();
        sorted_rows.push(row);
    }

    let mut bounds = [0; EXACT_LIMIT + 1];
    for (n, bound) in bounds[..count].iter_mut().enumerate() {
        let mut sums: Vec<u32> = sorted_rows
            .iter()
            .map(|row| row[..n].iter().sum())
            .collect();
        sums.sort_unstable();
        *bound = sums[..n].iter().sum::<u32>() / 2;
    }
    bounds
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tests::seeded;

    /// An item whose costs are all below `limit`.
    fn item(limit: u32) -> impl Strategy<Value = Item> {
        let fields = (0..limit, 0..limit, 0..limit, 0..u128::from(limit.pow(3)));
        fields.prop_map(|(cpus, nics, degraded, groups)| Item {
            cpus,
            nics,
            degraded,
            groups,
        })
    }

    fn symmetric_matrix(size: usize, values: &[u32]) -> Vec<Vec<u32>> {
        let mut matrix = vec![vec![0; size]; size];
        for (a, b) in (0..size).tuple_combinations() {
            matrix[a][b] = values[a * size + b];
            matrix[b][a] = values[a * size + b];
        }
        matrix
    }

    /// A space with few distinct values, so that ties and twins are common.
    fn search_space() -> impl Strategy<Value = SearchSpace> {
        (2..=EXACT_LIMIT, 1..5_u32, 1..3_u32).prop_flat_map(|(size, farthest, limit)| {
            let items = prop::collection::vec(item(limit), size);
            let values = prop::collection::vec(1..=farthest, size * size);
            (items, values).prop_map(move |(items, values)| SearchSpace {
                items,
                distances: symmetric_matrix(size, &values),
            })
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, ..seeded() })]

        #[test]
        fn the_exact_search_agrees_with_brute_force(
            space in search_space(),
            required in 0..3_usize,
            count in 1..EXACT_LIMIT,
        ) {
            let all = (0..space.items.len()).collect_vec();
            let (required, candidates) = all.split_at(required.min(all.len() - 1));
            let count = 1 + count % candidates.len();

            let every_set = candidates.iter().copied().combinations(count);
            let cheapest = every_set.min_by_key(|set| space.cost(&[required, set].concat()));
            prop_assert_eq!(Some(space.best(required, candidates, count)), cheapest);
        }
    }
}
