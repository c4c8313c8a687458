//! Divides a node's cores among ranks.
//!
//! Ranks that want the same cores form a group. `core_quota.rs` says which cores each group gets,
//! and this file divides those among its ranks along the boundaries of sockets, NUMA nodes and
//! caches.

use std::cmp::Reverse;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::cpu_layout::{Core, CpuLayout};
use crate::model::cpu_list::CpuList;
use crate::place::core_quota::{Demand, allot, cores_per_rank};

/// Where one rank may run, and where it would like to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RankSite {
    pub allowed: CpuList,
    /// The CPUs that are local to its devices. `None` if it has no device, or if those are unknown.
    pub near: Option<CpuList>,
}

/// One rank's part of the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Binding {
    /// Empty if the node has none of the CPUs that the rank may use.
    pub cpus: CpuList,
    /// How many cores those are on.
    pub cores: u32,
    /// Those of the CPUs' NUMA nodes that have memory.
    pub numa_nodes: Vec<u32>,
    /// There are more ranks than cores, so another rank runs on one of its cores.
    pub is_crowded: bool,
    /// Some of its CPUs are not local to its devices.
    pub is_remote: bool,
}

impl RankSite {
    pub fn new(allowed: CpuList, near: Option<CpuList>) -> Self {
        Self { allowed, near }
    }

    /// This site for a rank that must not leave its best cores, even if they are too few.
    #[must_use]
    pub fn kept_near(&self, layout: &CpuLayout) -> Self {
        let home = self.demand(&layout.cores, 1).home;
        let home_cpus = CpuList::union(home.iter().map(|&at| &layout.cores[at].threads));
        Self::new(home_cpus.intersection(&self.allowed), self.near.clone())
    }

    fn demand(&self, cores: &[Core], ranks: usize) -> Demand {
        let allowed = cores
            .iter()
            .positions(|core| core.threads.intersects(&self.allowed))
            .collect_vec();
        Demand {
            ranks,
            home: self.home(cores, &allowed),
            allowed,
        }
    }

    /// The best of the `allowed` cores. They are the local ones; failing those, the ones on the
    /// sockets of the local CPUs; and failing those, all.
    fn home(&self, cores: &[Core], allowed: &[usize]) -> Vec<usize> {
        let Some(near) = &self.near else {
            return allowed.to_vec();
        };

        let local_cpus = near.intersection(&self.allowed);
        let mut local = allowed.to_vec();
        local.retain(|&at| cores[at].threads.intersects(&local_cpus));
        if !local.is_empty() {
            return local;
        }

        let sockets = cores
            .iter()
            .filter(|core| core.threads.intersects(near))
            .map(Core::socket)
            .dedup()
            .collect_vec();
        let mut on_sockets = allowed.to_vec();
        on_sockets.retain(|&at| sockets.contains(&cores[at].socket()));
        if !on_sockets.is_empty() {
            return on_sockets;
        }

        allowed.to_vec()
    }
}

/// One binding for each rank. Ranks get whole cores if there are enough, and else hardware threads.
/// They overlap only if the threads are too few as well.
pub fn plan_cores(layout: &CpuLayout, sites: &[RankSite]) -> Vec<Binding> {
    let mut bindings = Vec::new();
    for (cpus, site) in assign_cpus(layout, sites).into_iter().zip(sites) {
        let is_remote = site
            .near
            .as_ref()
            .is_some_and(|near| near.intersection(&cpus) != cpus);
        bindings.push(Binding {
            cpus,
            is_remote,
            ..Binding::default()
        });
    }

    for core in &layout.cores {
        let ranks = bindings
            .iter()
            .positions(|binding| binding.cpus.intersects(&core.threads))
            .collect_vec();
        for &rank in &ranks {
            let binding = &mut bindings[rank];
            binding.cores += 1;
            if ranks.len() > 1 {
                binding.is_crowded = true;
            }
            if let Some(node) = core.numa_node
                && has_memory(layout, node)
                && !binding.numa_nodes.contains(&node)
            {
                binding.numa_nodes.push(node);
            }
        }
    }
    bindings
}

/// Unless the kernel says which NUMA nodes have memory, all are taken to have some.
fn has_memory(layout: &CpuLayout, numa_node: u32) -> bool {
    layout
        .with_memory
        .as_ref()
        .is_none_or(|nodes| nodes.contains(numa_node))
}

/// The CPUs of each rank.
fn assign_cpus(layout: &CpuLayout, sites: &[RankSite]) -> Vec<CpuList> {
    if let Some(cpus) = share_out(&layout.cores, sites) {
        return cpus;
    }

    let threads = threads_as_cores(layout);
    share_out(&threads, sites).unwrap_or_else(|| oversubscribe(&threads, sites))
}

/// Each hardware thread, as if it were a core of its own.
fn threads_as_cores(layout: &CpuLayout) -> Vec<Core> {
    let mut threads = Vec::new();
    for core in &layout.cores {
        for cpu in core.threads.iter() {
            threads.push(Core {
                threads: CpuList::from_iter([cpu]),
                ..*core
            });
        }
    }
    threads
}

/// Ranks that want the same cores.
struct Group {
    demand: Demand,
    /// The ranks, in ascending order.
    ranks: Vec<usize>,
}

fn group_ranks(cores: &[Core], sites: &[RankSite]) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    for site in sites.iter().unique() {
        let ranks = sites.iter().positions(|other| other == site).collect_vec();
        let demand = site.demand(cores, ranks.len());

        let like_group = groups.iter_mut().find(|group| {
            group.demand.home == demand.home && group.demand.allowed == demand.allowed
        });
        match like_group {
            Some(group) => {
                group.demand.ranks += ranks.len();
                group.ranks.extend(ranks);
                group.ranks.sort();
            }
            None => groups.push(Group { demand, ranks }),
        }
    }
    groups
}

/// Gives each rank cores of its own. `None` if some rank would go without.
fn share_out(cores: &[Core], sites: &[RankSite]) -> Option<Vec<CpuList>> {
    let (demands, ranks_by_group): (Vec<Demand>, Vec<Vec<usize>>) = group_ranks(cores, sites)
        .into_iter()
        .map(|group| (group.demand, group.ranks))
        .unzip();
    let cores_by_group = allot(&demands, cores.len())?;

    let mut cpus = vec![CpuList::default(); sites.len()];
    for (positions, ranks) in cores_by_group.into_iter().zip(ranks_by_group) {
        let group_cores = positions.into_iter().map(|at| &cores[at]).collect_vec();
        for (part, rank) in divide(&group_cores, ranks.len(), 0).into_iter().zip(ranks) {
            let threads = CpuList::union(part.iter().map(|core| &core.threads));
            cpus[rank] = threads.intersection(&sites[rank].allowed);
        }
    }
    Some(cpus)
}

/// For more ranks than hardware threads: each rank takes the least used thread of its home.
fn oversubscribe(threads: &[Core], sites: &[RankSite]) -> Vec<CpuList> {
    let mut cpus = vec![CpuList::default(); sites.len()];
    let mut loads = vec![0; threads.len()];
    for group in group_ranks(threads, sites) {
        for rank in group.ranks {
            if let Some(&at) = group.demand.home.iter().min_by_key(|&&at| loads[at]) {
                loads[at] += 1;
                cpus[rank] = threads[at].threads.clone();
            }
        }
    }
    cpus
}

/// Consecutive cores of a group.
type Run<'a> = &'a [&'a Core];

/// Cuts cores into one run for each rank. There must be at least as many cores as ranks.
///
/// A domain is a socket, a NUMA node or a cache, and `level` says which. The cuts follow the widest
/// domains from that level down that leave no rank with under half of an even part.
fn divide(cores: Run<'_>, ranks: usize, level: usize) -> Vec<Run<'_>> {
    if level == Core::LEVELS || ranks == 1 {
        return split_evenly(cores, ranks);
    }

    let domains = cores
        .chunk_by(|a, b| a.domains[..=level] == b.domains[..=level])
        .collect_vec();
    let parts = if ranks <= domains.len() {
        give_whole_domains(cores, &domains, ranks)
    } else {
        divide_each_domain(&domains, ranks, level)
    };

    let is_fair = parts
        .iter()
        .all(|part| part.len() * ranks * 2 >= cores.len());
    if is_fair {
        parts
    } else {
        divide(cores, ranks, level + 1)
    }
}

/// Gives each rank about the same number of the domains that `cores` consists of.
fn give_whole_domains<'a>(cores: Run<'a>, domains: &[Run<'a>], ranks: usize) -> Vec<Run<'a>> {
    let mut parts = Vec::new();
    let mut start = 0;
    for own_domains in split_evenly(domains, ranks) {
        let length: usize = own_domains.iter().map(|domain| domain.len()).sum();
        parts.push(&cores[start..start + length]);
        start += length;
    }
    parts
}

/// Spreads more ranks than there are domains over the domains, and divides each domain further.
fn divide_each_domain<'a>(domains: &[Run<'a>], ranks: usize, level: usize) -> Vec<Run<'a>> {
    let mut counts = vec![1; domains.len()];
    for _ in domains.len()..ranks {
        // The next rank goes to the first domain in which the parts stay largest.
        let roomiest = (0..domains.len())
            .min_by_key(|&at| Reverse(cores_per_rank(domains[at].len(), counts[at] + 1)))
            .unwrap_or(0);
        counts[roomiest] += 1;
    }

    let mut parts = Vec::new();
    for (domain, count) in domains.iter().zip(counts) {
        parts.extend(divide(domain, count, level + 1));
    }
    parts
}

/// Cuts a slice into `count` parts. The first parts take what does not divide evenly.
fn split_evenly<T>(items: &[T], count: usize) -> Vec<&[T]> {
    let mut parts = Vec::new();
    let mut rest = items;
    for parts_left in (1..=count).rev() {
        let (part, after) = rest.split_at(rest.len().div_ceil(parts_left));
        parts.push(part);
        rest = after;
    }
    parts
}

#[cfg(test)]
mod tests;
