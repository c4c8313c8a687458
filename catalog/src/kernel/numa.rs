//! NUMA nodes: `/sys/devices/system/node` (`Documentation/ABI/stable/sysfs-devices-node`).

use itertools::Itertools;

use crate::model::cpu_list::CpuList;
use crate::root::{Entry, Root};

struct Neighbour {
    distance: u32,
    cpus: CpuList,
}

/// The CPUs that are nearest to a NUMA node, which may have only memory. Nodes that are equally
/// near count together.
pub(super) fn nearest_cpus(root: &Root, number: u32) -> Option<CpuList> {
    let nodes = root.sys("devices/system/node").numbered("node");
    let (_, own) = nodes.iter().find(|(other, _)| *other == number)?;

    // There is one distance for each node that is online, and the nodes' numbers can have gaps.
    let distances = read_distances(own)?;
    if distances.len() != nodes.len() {
        return None;
    }

    let mut neighbours = Vec::new();
    for ((_, node), distance) in nodes.iter().zip(distances) {
        if let Some(cpus) = node.join("cpulist").parse() {
            neighbours.push(Neighbour { distance, cpus });
        }
    }

    let nearest = neighbours
        .iter()
        .min_set_by_key(|neighbour| neighbour.distance);
    let cpus = CpuList::union(nearest.iter().map(|neighbour| &neighbour.cpus));
    if cpus.is_empty() { None } else { Some(cpus) }
}

fn read_distances(node: &Entry<'_>) -> Option<Vec<u32>> {
    let row = node.join("distance").text()?;
    row.split_whitespace()
        .map(|distance| distance.parse().ok())
        .collect()
}
