//! Chooses NICs for the accelerators that are already chosen.

use itertools::Itertools;

use super::{Attempt, Index};
use crate::topology::Distance;

impl Attempt<'_, '_> {
    pub(super) fn take_nics(&mut self, candidates: &[Index], count: usize) -> Result<String, String> {
        let accelerators =
            self.taken.iter().map(|(index, _)| *index).filter(|&index| !self.device(index).is_nic()).collect_vec();
        let pools = self.pools(candidates);
        let choices = pools.iter().filter_map(|pool| self.nearest(pool, &accelerators, count));
        let (_, set) = choices.min().ok_or_else(|| self.why_short(&pools, count))?;
        self.taken.extend(set.iter().map(|&index| (index, None)));
        let nearest = |&nic: &Index| {
            accelerators.iter().map(|&index| self.distance(index, nic)).min_by_key(|distance| distance.cost())
        };
        let (nics, them) = (
            if count == 1 { "NIC" } else { "NICs" },
            match accelerators.len() {
                1 => "it",
                more if more > count => "the nearest of them",
                _ => "them",
            },
        );
        Ok(match set.iter().filter_map(nearest).max_by_key(|distance| distance.cost()) {
            None if self.wish.near_cpus.is_some() => format!("the least used {nics} near the caller's CPUs"),
            None | Some(Distance::Unknown) => format!("the least used {nics}"),
            Some(Distance::System) => format!("{nics} across sockets from {them}"),
            Some(distance) => format!("{nics} {distance} with {them}"),
        })
    }

    /// With fewer NICs than accelerators, each next one is the nearest to any of them that most shortens the others' way.
    fn spread(&self, free: &[Index], accelerators: &[Index], count: usize) -> ((u32, u32), Vec<Index>) {
        let distances =
            |&nic: &Index| (nic, accelerators.iter().map(|&index| self.distance(index, nic).cost()).collect_vec());
        let (mut left, mut ways) = (free.iter().map(distances).collect_vec(), vec![u32::MAX; accelerators.len()]);
        let (mut set, mut total) = (Vec::new(), (0, 0));
        for _ in 0..count {
            let key = |(nic, row): &(Index, Vec<u32>)| {
                let all_ways: u32 = row.iter().zip(&ways).map(|(new, old)| new.min(old)).sum();
                (
                    !self.wish.include.contains(&self.device(*nic).id),
                    row.iter().copied().min().unwrap_or(0),
                    all_ways,
                    self.offers[*nic].load,
                )
            };
            let Some(((_, distance, _, load), at)) = left.iter().map(key).zip(0..).min() else { break };
            let (nic, row) = left.remove(at);
            ways.iter_mut().zip(row).for_each(|(old, new)| *old = new.min(*old));
            total = (total.0 + distance, total.1 + load);
            set.push(nic);
        }
        (total, set)
    }

    /// Deals NICs out in rounds, in which each accelerator gets one at most: the nearest pair first, and the idler NIC of
    /// two that are as near. Returns the total distance and load with the set.
    fn nearest(&self, pool: &[Index], accelerators: &[Index], count: usize) -> Option<((u32, u32), Vec<Index>)> {
        let free = pool.iter().copied().filter(|&index| self.is_free(index)).collect_vec();
        if free.len() < count {
            return None;
        }
        if count < accelerators.len() {
            return Some(self.spread(&free, accelerators, count));
        }
        let seats = accelerators.len().max(1);
        let pair = |(&nic, seat): (&Index, usize)| {
            let distance =
                accelerators.get(seat).map_or_else(|| self.cpu_cost(nic), |&index| self.distance(index, nic).cost());
            (!self.wish.include.contains(&self.device(nic).id), distance, self.offers[nic].load, nic, seat)
        };
        let mut pairs = free.iter().cartesian_product(0..seats).map(pair).sorted_unstable().collect_vec();
        let (mut set, mut total, mut is_taken) = (Vec::new(), (0, 0), vec![false; self.offers.len()]);
        while set.len() < count {
            let mut is_served = vec![false; seats];
            for &(_, distance, load, nic, seat) in &pairs {
                if set.len() < count && !is_taken[nic] && !is_served[seat] {
                    (is_taken[nic], is_served[seat]) = (true, true);
                    total = (total.0 + distance, total.1 + load);
                    set.push(nic);
                }
            }
            pairs.retain(|&(.., nic, _)| !is_taken[nic]);
        }
        Some((total, set))
    }
}
