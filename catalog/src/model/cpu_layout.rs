//! How a node's CPUs are arranged in cores, caches and NUMA nodes.

use crate::model::cpu_list::CpuList;

/// The online cores. Cores that share a socket, a NUMA node or a cache are listed together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuLayout {
    pub(crate) cores: Vec<Core>,
    /// The NUMA nodes that have memory, where the kernel says so.
    pub(crate) with_memory: Option<CpuList>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Core {
    /// The lowest CPU of its socket, its NUMA node, its level 3 cache and its level 2 cache.
    pub domains: [u32; Core::LEVELS],
    pub threads: CpuList,
    pub numa_node: Option<u32>,
}

impl Core {
    pub const LEVELS: usize = 4;
    const SOCKET_LEVEL: usize = 0;
    const NUMA_LEVEL: usize = 1;

    fn new(threads: CpuList, domains: [&[CpuList]; Self::LEVELS], numa_numbers: &[u32]) -> Self {
        let mut lowest_cpus = [0; Self::LEVELS];
        let mut numa_node = None;
        for (level, sets) in domains.into_iter().enumerate() {
            let Some(position) = sets.iter().position(|set| set.intersects(&threads)) else {
                continue;
            };
            lowest_cpus[level] = sets[position].lowest().unwrap_or(0);
            if level == Self::NUMA_LEVEL {
                numa_node = numa_numbers.get(position).copied();
            }
        }

        Self {
            domains: lowest_cpus,
            threads,
            numa_node,
        }
    }

    pub fn socket(&self) -> u32 {
        self.domains[Self::SOCKET_LEVEL]
    }
}

impl CpuLayout {
    /// `domains` has the CPUs of the sockets, the NUMA nodes and the two levels of caches. A level
    /// that is unknown is empty. `numa_numbers` has the number of each of those NUMA nodes.
    pub(crate) fn new(
        cores: Vec<CpuList>,
        domains: [&[CpuList]; Core::LEVELS],
        numa_numbers: &[u32],
    ) -> Self {
        let mut cores: Vec<Core> = cores
            .into_iter()
            .map(|threads| Core::new(threads, domains, numa_numbers))
            .collect();
        cores.sort();
        Self {
            cores,
            with_memory: None,
        }
    }

    /// Every online hardware thread.
    pub fn cpus(&self) -> CpuList {
        CpuList::union(self.cores.iter().map(|core| &core.threads))
    }
}
