//! Finds the cheapest set of a given size. It knows costs, not devices.

use itertools::Itertools;

/// Up to this many candidates the search is exact.
pub(super) const EXACT_LIMIT: usize = 16;

/// Compared field by field, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    pub worst: u32,
    pub sum: u32,
    pub cpus: u32,
    pub nics: u32,
    pub degraded: u32,
    pub groups_broken: u32,
}

/// What an item costs by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Item {
    pub cpus: u32,
    pub nics: u32,
    pub degraded: u32,
    /// One bit for each wholly free group that it is in.
    pub groups: u128,
}

#[derive(Debug)]
pub(super) struct SearchSpace {
    pub items: Vec<Item>,
    /// Symmetric, with 0 on the diagonal.
    pub distances: Vec<Vec<u32>>,
}

/// A set on its way to full size.
#[derive(Clone, Copy, Default)]
struct Partial {
    cost: Cost,
    groups: u128,
}

impl Partial {
    /// `worst` and `sum` are the item's distances to the members so far.
    fn with(self, item: &Item, worst: u32, sum: u32) -> Self {
        let Cost { cpus, nics, degraded, .. } = self.cost;
        let groups = self.groups | item.groups;
        let worst = self.cost.worst.max(worst);
        let sum = self.cost.sum + sum;
        Self {
            cost: Cost {
                worst,
                sum,
                cpus: cpus + item.cpus,
                nics: nics + item.nics,
                degraded: degraded + item.degraded,
                groups_broken: groups.count_ones(),
            },
            groups,
        }
    }
}

impl SearchSpace {
    pub fn cost(&self, set: &[usize]) -> Cost {
        self.partial(set).cost
    }

    fn partial(&self, set: &[usize]) -> Partial {
        set.iter().enumerate().fold(Partial::default(), |partial, (position, &item)| {
            let (worst, sum) = self.reach(item, &set[..position]);
            partial.with(&self.items[item], worst, sum)
        })
    }

    /// The worst and the sum of an item's distances to a set.
    fn reach(&self, item: usize, set: &[usize]) -> (u32, u32) {
        set.iter()
            .map(|&other| self.distances[item][other])
            .fold((0, 0), |(worst, sum), distance| (worst.max(distance), sum + distance))
    }

    /// The best `count` of `candidates` to add to `required`. Among equals, the one that comes first in their order.
    pub fn best(&self, required: &[usize], candidates: &[usize], count: usize) -> Vec<usize> {
        match count {
            0 => Vec::new(),
            _ if count >= candidates.len() => candidates.to_vec(),
            _ if candidates.len() <= EXACT_LIMIT => Exact::solve(self, required, candidates, count),
            _ => self.greedy(required, candidates, count),
        }
    }

    /// Grows a set from each candidate in turn, always by the item that costs least.
    fn greedy(&self, required: &[usize], candidates: &[usize], count: usize) -> Vec<usize> {
        let start = candidates.iter().map(|&item| (item, self.reach(item, required))).collect_vec();
        let grow = |seed: usize| {
            let mut left = start.clone();
            let mut partial = self.partial(required);
            let mut set = Vec::new();
            let mut next = seed;
            while set.len() < count {
                let (item, (worst, sum)) = left.remove(next);
                partial = partial.with(&self.items[item], worst, sum);
                set.push(item);
                let row = &self.distances[item];
                let mut least = None;
                for (position, (other, (worst, sum))) in left.iter_mut().enumerate() {
                    *worst = row[*other].max(*worst);
                    *sum += row[*other];
                    // Most candidates lose on distance alone.
                    if least.is_none_or(|least: Cost| {
                        (partial.cost.worst.max(*worst), partial.cost.sum + *sum) <= (least.worst, least.sum)
                    }) {
                        let cost = partial.with(&self.items[*other], *worst, *sum).cost;
                        if least.is_none_or(|least| cost < least) {
                            least = Some(cost);
                            next = position;
                        }
                    }
                }
            }
            set.sort_unstable();
            (partial.cost, set)
        };
        let seeds =
            (0..candidates.len()).filter(|&seed| seed == 0 || !self.are_twins(candidates[seed - 1], candidates[seed]));
        seeds.map(grow).min().map(|(_, set)| set).unwrap_or_default()
    }

    /// Whether swapping two items changes no set's cost.
    fn are_twins(&self, a: usize, b: usize) -> bool {
        let mut distances = self.distances[a].iter().zip(&self.distances[b]).enumerate();
        self.items[a] == self.items[b]
            && distances.all(|(other, (from_a, from_b))| from_a == from_b || other == a || other == b)
    }
}

type Row = [u32; EXACT_LIMIT];

/// Branch and bound, in the candidates' order. Every part of a cost only grows as a set does.
struct Exact {
    items: Vec<Item>,
    distances: [Row; EXACT_LIMIT],
    /// The bit of an earlier twin, without which a candidate need not be tried.
    twin: Row,
    /// The least that the pairs among `n` more items can add to the sum, and one more item to the rest.
    least_pairs: [u32; EXACT_LIMIT + 1],
    least: Item,
    least_distance: u32,
    best: Option<(Cost, u32)>,
}

impl Exact {
    fn solve(space: &SearchSpace, required: &[usize], candidates: &[usize], count: usize) -> Vec<usize> {
        let row = |value: &dyn Fn(usize, usize) -> u32| -> Row {
            std::array::from_fn(|position| candidates.get(position).map_or(0, |&item| value(position, item)))
        };
        let items = candidates.iter().map(|&item| space.items[item]).collect_vec();
        let everyone = || candidates.iter().chain(required);
        let pairs =
            candidates.iter().flat_map(|a| everyone().filter(move |b| *b != a).map(|&b| space.distances[*a][b]));
        // Each item's nearest neighbours bound its share of the pairs.
        let nearest = candidates
            .iter()
            .map(|&a| candidates.iter().map(|&b| space.distances[a][b]).sorted_unstable().collect_vec())
            .collect_vec();
        let least_share = |n: usize| {
            nearest.iter().map(|row| row.iter().take(n).sum::<u32>()).sorted_unstable().take(n).sum::<u32>() / 2
        };
        let mut search = Self {
            distances: std::array::from_fn(|a| {
                candidates.get(a).map_or([0; EXACT_LIMIT], |&a| row(&|_, b| space.distances[a][b]))
            }),
            twin: row(&|position, item| {
                candidates[..position].iter().rposition(|&other| space.are_twins(other, item)).map_or(0, |at| 1 << at)
            }),
            least_pairs: std::array::from_fn(|n| if n < count { least_share(n) } else { 0 }),
            least: Item {
                cpus: items.iter().map(|item| item.cpus).min().unwrap_or(0),
                nics: items.iter().map(|item| item.nics).min().unwrap_or(0),
                degraded: 0,
                groups: 0,
            },
            least_distance: pairs.min().unwrap_or(0),
            items,
            best: None,
        };
        let worst = row(&|_, item| space.reach(item, required).0);
        let sum = row(&|_, item| space.reach(item, required).1);
        search.extend(space.partial(required), 0, 0, count, &worst, &sum);
        let chosen = search.best.map_or(0, |(_, chosen)| chosen);
        candidates
            .iter()
            .enumerate()
            .filter(|(position, _)| chosen >> position & 1 == 1)
            .map(|(_, &item)| item)
            .collect()
    }

    /// `worst` and `sum` hold each candidate's distances to the set so far.
    fn extend(&mut self, partial: Partial, chosen: u32, from: usize, missing: usize, worst: &Row, sum: &Row) {
        let after = missing - 1;
        let more = u32::try_from(after).unwrap_or(0);
        for next in from..self.items.len() - after {
            if chosen & self.twin[next] != self.twin[next] {
                continue;
            }
            let grown = partial.with(&self.items[next], worst[next], sum[next]);
            if self.best.is_some_and(|(best, _)| grown.cost >= best) {
                continue;
            }
            if after == 0 {
                self.best = Some((grown.cost, chosen | 1 << next));
                continue;
            }
            let worst: Row = std::array::from_fn(|other| worst[other].max(self.distances[next][other]));
            let sum: Row = std::array::from_fn(|other| sum[other] + self.distances[next][other]);
            let least_ahead =
                |row: &Row| row[next + 1..self.items.len()].iter().copied().min().unwrap_or(self.least_distance);
            let bound = Cost {
                worst: grown.cost.worst.max(least_ahead(&worst)),
                sum: grown.cost.sum + more * least_ahead(&sum) + self.least_pairs[after],
                cpus: grown.cost.cpus + more * self.least.cpus,
                nics: grown.cost.nics + more * self.least.nics,
                degraded: grown.cost.degraded,
                groups_broken: grown.cost.groups_broken,
            };
            if self.best.is_none_or(|(best, _)| bound < best) {
                self.extend(grown, chosen | 1 << next, next + 1, after, &worst, &sum);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Few distinct values, so that ties and twins are common.
    fn space() -> impl Strategy<Value = SearchSpace> {
        (2..=EXACT_LIMIT, 1..5_u32, 1..3_u32).prop_flat_map(|(size, spread, own)| {
            let item = (0..own, 0..own, 0..own, 0..u128::from(own.pow(3)))
                .prop_map(|(cpus, nics, degraded, groups)| Item { degraded, cpus, nics, groups });
            (prop::collection::vec(item, size), prop::collection::vec(1..=spread, size * size)).prop_map(
                move |(items, values)| {
                    let distance = |a: usize, b: usize| if a == b { 0 } else { values[a.min(b) * size + a.max(b)] };
                    SearchSpace {
                        items,
                        distances: (0..size).map(|a| (0..size).map(|b| distance(a, b)).collect()).collect(),
                    }
                },
            )
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_exact_search_agrees_with_brute_force(space in space(), required in 0..3_usize, count in 1..EXACT_LIMIT) {
            let all = (0..space.items.len()).collect_vec();
            let (required, candidates) = all.split_at(required.min(all.len() - 1));
            let count = 1 + count % candidates.len();
            let brute = candidates.iter().copied().combinations(count).min_by_key(|set| space.cost(&[required, set].concat()));
            prop_assert_eq!(Some(space.best(required, candidates, count)), brute);
        }
    }
}
