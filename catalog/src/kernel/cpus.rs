//! Cores and caches: `/sys/devices/system/cpu`
//! (`Documentation/ABI/testing/sysfs-devices-system-cpu`).

use std::collections::HashSet;

use crate::model::cpu_layout::CpuLayout;
use crate::model::cpu_list::CpuList;
use crate::root::{Entry, Root};

pub(super) struct Cpus<'r> {
    directory: Entry<'r>,
    pub online: CpuList,
}

impl<'r> Cpus<'r> {
    pub fn read(root: &'r Root) -> Self {
        let directory = root.sys("devices/system/cpu");
        let online = read_online(&directory);
        Self { directory, online }
    }

    pub fn sockets(&self) -> Vec<CpuList> {
        self.groups("topology/core_siblings_list", "topology/core_siblings")
    }

    pub fn cores(&self) -> Vec<CpuList> {
        self.groups("topology/thread_siblings_list", "topology/thread_siblings")
    }

    /// The CPUs that share each cache of a level. The result is empty if the first and the last
    /// core have their caches to themselves, which spares a read for each core.
    fn caches(&self, level: u32, cores: &[CpuList]) -> Vec<CpuList> {
        let Some(index) = self.cache_index(level) else {
            return Vec::new();
        };
        let (Some(first), Some(last)) = (cores.first(), cores.last()) else {
            return Vec::new();
        };

        let list_file = format!("cache/index{index}/shared_cpu_list");
        let mask_file = format!("cache/index{index}/shared_cpu_map");
        if self.is_own_group(first, &list_file, &mask_file)
            && self.is_own_group(last, &list_file, &mask_file)
        {
            return Vec::new();
        }
        self.groups(&list_file, &mask_file)
    }

    /// The N of the folder `cache/indexN` that describes the first CPU's cache of a level.
    fn cache_index(&self, level: u32) -> Option<u32> {
        let cpu = self.online.lowest().unwrap_or(0);
        let caches = self.directory.join(format_args!("cpu{cpu}/cache"));
        for (index, cache) in caches.numbered("index") {
            if cache.join("level").parse() == Some(level) {
                return Some(index);
            }
        }
        None
    }

    /// Whether a core's group has just that core's threads.
    fn is_own_group(&self, core: &CpuList, list_file: &str, mask_file: &str) -> bool {
        let Some(cpu) = core.lowest() else {
            return false;
        };
        self.group_of(cpu, list_file, mask_file).as_ref() == Some(core)
    }

    /// The online CPUs of the group that a CPU's files put it in. Old kernels have only the mask.
    fn group_of(&self, cpu: u32, list_file: &str, mask_file: &str) -> Option<CpuList> {
        let directory = self.directory.join(format_args!("cpu{cpu}"));
        let group = match directory.join(list_file).parse::<CpuList>() {
            Some(group) if group.contains(cpu) => group,
            _ => read_mask(&directory.join(mask_file))?,
        };
        if !group.contains(cpu) {
            return None;
        }
        Some(group.intersection(&self.online))
    }

    /// The distinct groups of all online CPUs, with one read for each group.
    fn groups(&self, list_file: &str, mask_file: &str) -> Vec<CpuList> {
        let mut groups = Vec::new();
        let mut covered = HashSet::new();
        for cpu in self.online.iter() {
            if covered.contains(&cpu) {
                continue;
            }
            if let Some(group) = self.group_of(cpu, list_file, mask_file) {
                covered.extend(group.iter());
                groups.push(group);
            }
        }
        groups
    }
}

/// The online CPUs, from the kernel's list of them, or else from each CPU's own file.
fn read_online(directory: &Entry<'_>) -> CpuList {
    if let Some(online) = directory.join("online").parse::<CpuList>()
        && !online.is_empty()
    {
        return online;
    }

    let mut online = Vec::new();
    for (number, cpu) in directory.numbered("cpu") {
        if cpu.join("online").text().as_deref() != Some("0") {
            online.push(number);
        }
    }
    CpuList::from_iter(online)
}

fn read_mask(file: &Entry<'_>) -> Option<CpuList> {
    CpuList::from_mask(&file.text()?)
}

fn read_numa_cpus(node: &Entry<'_>) -> Option<CpuList> {
    node.join("cpulist")
        .parse()
        .or_else(|| read_mask(&node.join("cpumap")))
}

impl CpuLayout {
    /// Reads the layout. A scan leaves this out, since only a binding needs it.
    pub fn read(root: &Root) -> Self {
        let cpus = Cpus::read(root);

        // A CPU whose core is unknown counts as a core.
        let mut cores = cpus.cores();
        let in_known_cores = CpuList::union(&cores);
        for cpu in cpus.online.iter() {
            if !in_known_cores.contains(cpu) {
                cores.push(CpuList::from_iter([cpu]));
            }
        }

        let nodes = root.sys("devices/system/node");
        let mut numa_numbers = Vec::new();
        let mut numa_cpus = Vec::new();
        for (number, node) in nodes.numbered("node") {
            if let Some(node_cpus) = read_numa_cpus(&node) {
                numa_numbers.push(number);
                numa_cpus.push(node_cpus);
            }
        }

        let level_3 = cpus.caches(3, &cores);
        let level_2 = cpus.caches(2, &cores);
        let sockets = cpus.sockets();

        let mut layout = Self::new(
            cores,
            [&sockets, &numa_cpus, &level_3, &level_2],
            &numa_numbers,
        );
        layout.with_memory = nodes.join("has_memory").parse();
        layout
    }
}
