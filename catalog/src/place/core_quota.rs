//! Says which cores each group of ranks gets, where groups want some of the same.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;

/// What a group of ranks wants. A core goes by its position in the layout, and the lists of cores
/// are in ascending order.
pub(super) struct Demand {
    pub ranks: usize,
    /// The cores that the group prefers, which are among those allowed.
    pub home: Vec<usize>,
    pub allowed: Vec<usize>,
}

/// What one core is to one group.
#[derive(PartialEq, Eq, Hash)]
enum Preference {
    Home,
    Allowed,
    Forbidden,
}

impl Demand {
    fn is_home(&self, core: usize) -> bool {
        self.home.binary_search(&core).is_ok()
    }

    fn preference(&self, core: usize) -> Preference {
        if self.is_home(core) {
            Preference::Home
        } else if self.allowed.binary_search(&core).is_ok() {
            Preference::Allowed
        } else {
            Preference::Forbidden
        }
    }
}

/// Each group's cores, with at least one for each rank. `None` if there are not so many.
pub(super) fn allot(demands: &[Demand], cores: usize) -> Option<Vec<Vec<usize>>> {
    let mut allotment = Allotment {
        demands,
        owners: vec![None; cores],
        counts: vec![0; demands.len()],
        may_leave_home: vec![false; demands.len()],
    };

    allotment.give_each_rank_a_core();
    if allotment.is_any_short() {
        return None;
    }
    allotment.give_out_spare_cores();
    allotment.gather_into_runs();
    Some(allotment.cores_by_group())
}

/// The cores that have been given out so far. A group goes by its position in `demands`.
struct Allotment<'a> {
    demands: &'a [Demand],
    /// The group that has each core.
    owners: Vec<Option<usize>>,
    /// How many cores each group has.
    counts: Vec<usize>,
    /// Whether each group may take any core that is allowed, because its home had too few.
    may_leave_home: Vec<bool>,
}

impl Allotment<'_> {
    fn groups(&self) -> Range<usize> {
        0..self.demands.len()
    }

    fn is_short(&self, group: usize) -> bool {
        self.counts[group] < self.demands[group].ranks
    }

    fn is_any_short(&self) -> bool {
        self.groups().any(|group| self.is_short(group))
    }

    fn give_each_rank_a_core(&mut self) {
        // First, as many ranks as possible get a core at home. The groups with the least choice go
        // first.
        let least_choice_first = self
            .groups()
            .sorted_by_key(|&group| self.demands[group].home.len());
        for group in least_choice_first {
            self.serve(group);
        }

        // The groups that are still short may go beyond their homes.
        for group in self.groups() {
            if self.is_short(group) {
                self.may_leave_home[group] = true;
                self.serve(group);
            }
        }

        // As a last resort any group may be moved from its home, since having cores of one's own
        // counts for more than having them near.
        if self.is_any_short() {
            self.may_leave_home.fill(true);
            for group in self.groups() {
                self.serve(group);
            }
        }
    }

    /// Gives a group cores until it has one for each rank, or no more can be found.
    fn serve(&mut self, group: usize) {
        while self.is_short(group) {
            let mut is_visited = vec![false; self.demands.len()];
            if !self.find_core(group, &mut is_visited) {
                return;
            }
            self.counts[group] += 1;
        }
    }

    /// Gives a group a free core, or that of another group which can be given a replacement.
    /// Returns whether it found one.
    fn find_core(&mut self, group: usize, is_visited: &mut [bool]) -> bool {
        is_visited[group] = true;
        let demand = &self.demands[group];
        let beyond_home: &[usize] = if self.may_leave_home[group] {
            &demand.allowed
        } else {
            &[]
        };
        let cores = demand.home.iter().chain(beyond_home).copied();

        if let Some(core) = cores.clone().find(|&core| self.owners[core].is_none()) {
            self.owners[core] = Some(group);
            return true;
        }

        for core in cores {
            if let Some(owner) = self.owners[core]
                && !is_visited[owner]
                && self.find_core(owner, is_visited)
            {
                self.owners[core] = Some(group);
                return true;
            }
        }
        false
    }

    /// Each core that is left goes to the group at home there that has the fewest cores for each
    /// rank. The cores that the fewest groups want go first.
    fn give_out_spare_cores(&mut self) {
        let mut spare = Vec::new();
        for core in self.owners.iter().positions(Option::is_none) {
            let groups = self
                .demands
                .iter()
                .positions(|demand| demand.is_home(core))
                .collect_vec();
            spare.push((core, groups));
        }
        spare.sort_by_key(|(_, groups)| groups.len());

        for (core, groups) in spare {
            let neediest = groups
                .into_iter()
                .min_by_key(|&group| cores_per_rank(self.counts[group], self.demands[group].ranks));
            if let Some(group) = neediest {
                self.owners[core] = Some(group);
                self.counts[group] += 1;
            }
        }
    }

    /// Swaps cores that are all the same to every group, so that each group's cores among them are
    /// consecutive.
    fn gather_into_runs(&mut self) {
        let mut interchangeable: HashMap<Vec<Preference>, Vec<usize>> = HashMap::new();
        for core in self.owners.iter().positions(Option::is_some) {
            let preferences = self
                .demands
                .iter()
                .map(|demand| demand.preference(core))
                .collect();
            interchangeable.entry(preferences).or_default().push(core);
        }

        for cores in interchangeable.into_values() {
            let owners = cores.iter().map(|&core| self.owners[core]).sorted();
            for (core, owner) in cores.into_iter().zip(owners) {
                self.owners[core] = owner;
            }
        }
    }

    fn cores_by_group(&self) -> Vec<Vec<usize>> {
        let mut cores = vec![Vec::new(); self.demands.len()];
        for (core, owner) in self.owners.iter().enumerate() {
            if let Some(group) = *owner {
                cores[group].push(core);
            }
        }
        cores
    }
}

/// The ratio as a fixed-point number with 16 bits of fraction, so that it can be a key to sort by.
pub(super) fn cores_per_rank(cores: usize, ranks: usize) -> usize {
    (cores << 16) / ranks
}
