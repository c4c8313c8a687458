//! Chooses whole accelerators.

use itertools::Itertools;

use crate::model::device::{Device, Peer};
use crate::model::family::Grouping;
use crate::model::pci::PciAddress;
use crate::place::attempt::{Attempt, Index, is_integrated};
use crate::place::rule;
use crate::place::search::{Cost, Item, SearchSpace};
use crate::place::shortage::Shortage;
use crate::select::request::{Count, Term};
use crate::topology::Distance;

/// The best set of one pool. Compared field by field.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Choice {
    is_integrated: bool,
    load: u32,
    is_unaligned: bool,
    cost: Cost,
    set: Vec<Index>,
}

/// What devices have in common that makes them a group worth keeping whole.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Tie<'a> {
    Aligned {
        size: u32,
        ordinal: u32,
    },
    Card(PciAddress),
    /// Named by the lowest address that the links reach.
    Linked(PciAddress),
    Bridge(&'a str),
    NumaNode(u32),
}

impl Attempt<'_, '_> {
    pub(super) fn take_devices(
        &mut self,
        candidates: &[Index],
        count: usize,
        nic_terms: &[&Term],
    ) -> Result<String, Shortage> {
        let pools = self.pools(candidates);
        let (choices, problems): (Vec<_>, Vec<_>) =
            pools.iter().map(|pool| self.choose(pool, count, nic_terms)).partition_result();
        let Some(choice) = choices.into_iter().min() else {
            let rule = problems.into_iter().flatten().next();
            return Err(rule.unwrap_or_else(|| Shortage::TooFew(self.why_short(&pools, count))));
        };
        self.taken.extend(choice.set.iter().map(|&index| (index, None)));
        Ok(self.explain(&choice, candidates, !nic_terms.is_empty()))
    }

    /// Fails with the rule that stands in the way, or with nothing if too few devices are free.
    fn choose(&self, pool: &[Index], count: usize, nic_terms: &[&Term]) -> Result<Choice, Option<Shortage>> {
        let sample = self.device(pool[0]);
        let grouping = sample.grouping();
        // Devices of this family that earlier terms took count towards the rule and the distances.
        let earlier = self
            .taken
            .iter()
            .map(|(index, _)| *index)
            .filter(|&index| self.device(index).family == sample.family)
            .collect_vec();
        let mut free = pool.iter().copied().filter(|&index| self.is_free(index)).collect_vec();
        if free.len() < count {
            return Err(None);
        }
        if !rule::allows_count(grouping, earlier.len() + count) {
            let counts = (1..=pool.len()).filter(|count| rule::allows_count(grouping, earlier.len() + count));
            return Err(Some(Shortage::GroupingRule(format!(
                "{}; counts that would work here: {}",
                rule::describe(sample),
                counts.format(", ")
            ))));
        }

        // The search gives a tie to the member that comes first.
        free.sort_by_key(|&index| self.offers[index].recency);
        let members = [&earlier[..], &free[..]].concat();
        let space = self.space(&members, pool, count, nic_terms);
        let is_included = |item: &usize| self.wish.include.contains(&self.device(members[*item]).id);
        let (included, optional): (Vec<usize>, Vec<usize>) = (earlier.len()..members.len()).partition(is_included);
        let mut required = (0..earlier.len()).chain(included).collect_vec();
        let size = earlier.len() + count;
        let run = self.best_run(&space, &members, &required, size);
        let is_unaligned = run.is_none();
        let set = match (run, grouping) {
            (Some(run), _) => run,
            (None, Grouping::Consecutive | Grouping::Aligned(_)) if size > 1 => {
                let lack = if self.assumes_idle_node { "in the caller's scope" } else { "free" };
                return Err(Some(Shortage::GroupingRule(format!(
                    "{}, and no such group of {size} is {lack}",
                    rule::describe(sample)
                ))));
            }
            (None, _) => {
                // The least loaded devices are taken whatever their distance.
                let load = |item: &usize| self.offers[members[*item]].load;
                let missing = size.saturating_sub(required.len());
                let limit = optional.iter().map(load).sorted_unstable().nth(missing.saturating_sub(1)).unwrap_or(0);
                required.extend(optional.iter().filter(|item| load(item) < limit));
                let tied = optional.into_iter().filter(|item| load(item) == limit).collect_vec();
                let added = space.best(&required, &tied, size.saturating_sub(required.len()));
                [required, added].concat()
            }
        };
        let cost = space.cost(&set);
        let set =
            set.into_iter().filter(|&item| item >= earlier.len()).map(|item| members[item]).sorted().collect_vec();
        let load = set.iter().map(|&index| self.offers[index].load).sum();
        Ok(Choice { is_integrated: is_integrated(sample), load, is_unaligned, cost, set })
    }

    /// The cheapest set that is a run in the family's order. Among equals, the lowest.
    fn best_run(&self, space: &SearchSpace, members: &[Index], required: &[usize], size: usize) -> Option<Vec<usize>> {
        let grouping = self.device(members[0]).grouping();
        if grouping == Grouping::Any || size == 1 {
            return None;
        }
        let ordered =
            members.iter().enumerate().filter_map(|(item, &index)| Some((self.device(index).position()?, item)));
        let (positions, items): (Vec<u32>, Vec<usize>) = ordered.sorted().unzip();
        let runs = positions.windows(size).zip(items.windows(size)).filter(|(positions, items)| {
            rule::is_run(grouping, positions) && required.iter().all(|item| items.contains(item))
        });
        runs.map(|(_, items)| items.to_vec())
            .min_by_key(|items| (space.cost(items), items.iter().sorted().copied().collect_vec()))
    }

    fn space(&self, members: &[Index], pool: &[Index], count: usize, nic_terms: &[&Term]) -> SearchSpace {
        let mut distances = vec![vec![0; members.len()]; members.len()];
        // A lone device has no pairs.
        if count > 1 || !self.taken.is_empty() {
            for (a, b) in (0..members.len()).tuple_combinations() {
                let cost = self.distance(members[a], members[b]).cost();
                distances[a][b] = cost;
                distances[b][a] = cost;
            }
        }
        let groups = self.free_groups(pool);
        let nics = nic_terms.iter().map(|term| self.nic_demand(term, count)).collect_vec();
        let item = |&index: &Index| Item {
            cpus: self.cpu_cost(index),
            nics: nics
                .iter()
                .flat_map(|(nics, share)| nics.iter().map(|&nic| self.distance(index, nic).cost()).k_smallest(*share))
                .sum(),
            degraded: self.degradation(index, nics.iter().flat_map(|(nics, _)| nics).copied()),
            groups: groups
                .iter()
                .take(128)
                .positions(|group| group.contains(&index))
                .fold(0, |bits, group| bits | 1 << group),
        };
        SearchSpace { items: members.iter().map(item).collect(), distances }
    }

    /// Counts the device's own warnings, and those of the nearest of the NICs that it would get.
    fn degradation(&self, index: Index, nics: impl Iterator<Item = Index>) -> u32 {
        let is_degraded = |index: Index| !self.device(index).warnings.is_empty();
        let nearest = nics.map(|nic| (self.distance(index, nic).cost(), is_degraded(nic))).min();
        2 * u32::from(is_degraded(index)) + u32::from(nearest.is_some_and(|(_, is_degraded)| is_degraded))
    }

    /// The NICs that a term can use, and how many of them each of `count` accelerators should have near it.
    fn nic_demand(&self, term: &Term, count: usize) -> (Vec<Index>, usize) {
        let Count::Exactly(nics) = term.count else { return (Vec::new(), 0) };
        (self.worthwhile_nics(&self.in_scope(term), nics as usize), (nics as usize).div_ceil(count))
    }

    /// The distinct groups of two or more that nobody uses.
    pub(super) fn free_groups(&self, pool: &[Index]) -> Vec<Vec<Index>> {
        let groups = pool
            .iter()
            .flat_map(|&index| ties(self.device(index)).into_iter().map(move |tie| (tie, index)))
            .into_group_map();
        let is_idle = |&index: &Index| self.is_free(index) && self.offers[index].load == 0;
        groups.into_values().filter(|group| group.len() > 1 && group.iter().all(is_idle)).sorted().dedup().collect()
    }

    fn explain(&self, choice: &Choice, candidates: &[Index], has_nics: bool) -> String {
        let sample = self.device(choice.set[0]);
        let worst = choice
            .set
            .iter()
            .tuple_combinations()
            .map(|(&a, &b)| self.distance(a, b))
            .max_by_key(|distance| distance.cost());
        let count = choice.set.len();
        let all = if choice.set.len() == 2 { "both" } else { "all" };
        let nearness = match worst {
            Some(Distance::System) => "across sockets".to_owned(),
            Some(Distance::Unknown) => "their distance is unknown".to_owned(),
            Some(distance) => format!("{all} {distance}"),
            None if candidates.iter().any(|&index| self.cpu_cost(index) > choice.cost.cpus) => {
                "nearest to the caller's CPUs".to_owned()
            }
            None if has_nics => "nearest to a NIC".to_owned(),
            None if candidates.iter().any(|&index| self.offers[index].recency > self.offers[choice.set[0]].recency) => {
                "the next in turn".to_owned()
            }
            None => "the first that keeps most free groups whole".to_owned(),
        };
        let is_loaded = |&index: &Index| self.offers[index].load > 0;
        match sample.grouping() {
            _ if self.wish.shared && candidates.iter().any(is_loaded) && count == 1 => "the least loaded".to_owned(),
            _ if self.wish.shared && candidates.iter().any(is_loaded) => format!("the least loaded, {nearness}"),
            Grouping::PreferAligned(_) if choice.is_unaligned && count > 1 => {
                format!("no aligned group is free; {nearness}")
            }
            Grouping::Consecutive if !choice.is_unaligned => format!("consecutive, {nearness}"),
            _ if !choice.is_unaligned => format!("an aligned group, {nearness}"),
            _ => nearness,
        }
    }
}

fn ties(device: &Device) -> Vec<Tie<'_>> {
    if let (Grouping::Aligned(sizes) | Grouping::PreferAligned(sizes), Some(position)) =
        (device.grouping(), device.position())
    {
        return sizes.iter().map(|&size| Tie::Aligned { size, ordinal: position / size }).collect();
    }
    let peers =
        device.links.iter().filter_map(|link| if let Peer::Pci(address) = link.to { Some(address) } else { None });
    let path = device.pci_path.as_deref().unwrap_or_default();
    let bridges = path.match_indices('/').map(|(end, _)| Tie::Bridge(&path[..end]));
    let others = [
        device.pci.map(Tie::Card),
        peers.chain(device.pci).min().map(Tie::Linked),
        device.numa_node.map(Tie::NumaNode),
    ];
    bridges.chain(others.into_iter().flatten()).collect()
}
