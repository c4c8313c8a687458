//! Which of its gang's shares a rank takes, where only the rank's own CPUs are known.

use devagent_catalog::topology::Distance;
use devagent_catalog::{CpuList, Inventory};
use itertools::Itertools;

use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::lease::Hold;
use crate::protocol::leases::{GangRequest, Visible};

impl Availability<'_> {
    /// How far these devices are from the caller's CPUs.
    pub fn distance_to_caller(&self, holds: &[Hold]) -> u32 {
        let Some(cpus) = &self.context.request.near_cpus else {
            return 0;
        };
        let inventory = self.context.inventory;
        Hold::resolve(holds, inventory)
            .iter()
            .filter(|held| !held.device.is_nic())
            .map(|held| Distance::to_cpus(&inventory.node, held.device, cpus).cost())
            .sum()
    }

    /// Chooses among the open seats. A rank takes its own seat, unless another is nearer to its
    /// CPUs and its runtime does not rely on the order of the devices.
    pub fn best_seat(
        &self,
        gang: &GangRequest,
        shares: &[Vec<Hold>],
        open_seats: impl Iterator<Item = u32>,
    ) -> Option<u32> {
        let inventory = self.context.inventory;
        let own = gang.local_rank;
        let held = Hold::resolve(shares.first()?, inventory);
        let relies_on_order = Visible::resolve(gang.visible, &held) == Visible::Job
            && held.iter().any(|held| held.device.ranks_see_job());
        let candidates = open_seats.filter(|&seat| seat == own || !relies_on_order);

        // Distance decides nothing if the caller's CPUs are unknown, or if the shares were already
        // placed for every rank's CPUs.
        if self.context.request.near_cpus.is_none() || !gang.rank_cpus.is_empty() {
            return candidates.min_by_key(|&seat| seat != own);
        }

        let distances = shares
            .iter()
            .map(|share| self.distance_to_caller(share))
            .collect_vec();
        let homes = shares
            .iter()
            .map(|share| home_of(share, inventory))
            .collect_vec();
        let nearest = distances.iter().position_min()?;
        let vacated = vacated_seat(&homes, own as usize, &homes[nearest]);

        // The nearest seat wins. Among equally near ones, the rank's own comes first, and then the
        // one that a peer has probably vacated.
        candidates.min_by_key(|&seat| {
            let index = seat as usize;
            (distances.get(index), seat != own, Some(index) != vacated)
        })
    }
}

/// A share's home is the CPUs that are local to its first device.
fn home_of<'a>(share: &[Hold], inventory: &'a Inventory) -> Option<&'a CpuList> {
    let device = inventory.device(&share.first()?.device)?;
    device.cpus.as_ref()
}

/// The seat for a rank that is bound to `home` although its own seat is elsewhere. `homes` has the
/// home of each seat.
///
/// A launcher binds ranks either in blocks, which leaves each rank at its own seat, or round-robin.
/// With round-robin binding, the ranks that come to a home take, in order, the seats of those that
/// have left it.
fn vacated_seat<T: PartialEq>(homes: &[T], rank: usize, home: &T) -> Option<usize> {
    let period = homes.iter().dedup().count();
    let mut earlier_arrivals = 0;
    let mut vacated = Vec::new();
    for (seat, seats_home) in homes.iter().enumerate() {
        let is_bound_here = seat % period == rank % period;
        let is_seated_here = seats_home == home;
        if is_bound_here && !is_seated_here && seat < rank {
            earlier_arrivals += 1;
        }
        if is_seated_here && !is_bound_here {
            vacated.push(seat);
        }
    }
    vacated.get(earlier_arrivals).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_are_bound_in_turn_never_want_one_seat() {
        for (sockets, per_socket, first_socket) in
            [(2, 4, 0), (2, 4, 1), (4, 2, 0), (4, 1, 3), (3, 4, 1)]
        {
            let ranks = sockets * per_socket;
            let homes = (0..ranks).map(|seat| seat / per_socket).collect_vec();

            let mut seats = Vec::new();
            for rank in 0..ranks {
                let home = (rank + first_socket) % sockets;
                if homes[rank] == home {
                    seats.push(rank);
                } else {
                    seats.push(vacated_seat(&homes, rank, &home).unwrap());
                }
            }

            seats.sort_unstable();
            assert_eq!(seats, (0..ranks).collect_vec());
        }
    }
}
