//! Which of its gang's shares a rank takes, where only its own CPUs are known.

use devagent_catalog::topology::Distance;
use itertools::Itertools;

use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::lease::Hold;
use crate::protocol::leases::{GangRequest, Visible};

impl Availability<'_> {
    /// How far these devices are from the caller's CPUs.
    pub(super) fn remoteness(&self, holds: &[Hold]) -> u32 {
        let Some(cpus) = &self.context.request.near_cpus else { return 0 };
        let held = Hold::resolve(holds, self.context.inventory);
        held.iter()
            .filter(|held| !held.device.is_nic())
            .map(|held| Distance::to_cpus(&self.context.inventory.node, held.device, cpus).cost())
            .sum()
    }

    /// A rank's own seat, unless another is nearer to its CPUs and its runtime does not count on the order.
    pub(super) fn best_seat(
        &self,
        gang: &GangRequest,
        shares: &[Vec<Hold>],
        open: impl Iterator<Item = u32>,
    ) -> Option<u32> {
        let inventory = self.context.inventory;
        let own = gang.local_rank;
        let held = Hold::resolve(shares.first()?, inventory);
        let is_ordered = Visible::resolve(gang.visible, &held) == Visible::Job
            && held.iter().any(|held| held.device.ranks_see_job());
        let open = open.filter(|&seat| seat == own || !is_ordered);
        if self.context.request.near_cpus.is_none() || !gang.rank_cpus.is_empty() {
            return open.min_by_key(|&seat| seat != own);
        }
        let distances = shares.iter().map(|share| self.remoteness(share)).collect_vec();
        let homes = shares.iter().map(|share| inventory.device(&share.first()?.device)?.cpus.as_ref()).collect_vec();
        let likely =
            homes.get(distances.iter().position_min()?).and_then(|home| vacated_seat(&homes, own as usize, home));
        open.min_by_key(|&seat| (distances.get(seat as usize), seat != own, Some(seat as usize) != likely))
    }
}

/// The seat of a rank that is bound to `home` though its own seat is elsewhere. Launchers bind in blocks, which moves
/// nobody, or in turn. If they bind in turn, the ranks that come to this home take the seats of those that have left it.
fn vacated_seat<T: PartialEq>(homes: &[T], rank: usize, home: &T) -> Option<usize> {
    let turn = homes.iter().dedup().count();
    let is_bound_here = |other: &usize| other % turn == rank % turn;
    let is_at_home = |seat: &usize| homes[*seat] == *home;
    let earlier = (0..rank.min(homes.len())).filter(|other| is_bound_here(other) && !is_at_home(other)).count();
    (0..homes.len()).filter(|seat| is_at_home(seat) && !is_bound_here(seat)).nth(earlier)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    #[test]
    fn ranks_that_are_bound_in_turn_never_want_one_seat() {
        for (sockets, each, first) in [(2, 4, 0), (2, 4, 1), (4, 2, 0), (4, 1, 3), (3, 4, 1)] {
            let homes = (0..sockets * each).map(|seat| seat / each).collect_vec();
            let seat = |rank: usize| {
                let home = (rank + first) % sockets;
                if homes[rank] == home { rank } else { super::vacated_seat(&homes, rank, &home).unwrap() }
            };
            assert_eq!((0..homes.len()).map(seat).sorted().collect_vec(), (0..homes.len()).collect_vec());
        }
    }
}
