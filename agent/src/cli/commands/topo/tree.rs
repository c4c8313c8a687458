//! The NUMA nodes, and the PCIe tree below each.

use devagent_catalog::{CpuList, Device, Inventory, text};
use itertools::Itertools;

use crate::cli::words;

/// A place where the tree forks, or a NUMA node.
pub(super) struct Branch<'a> {
    pub label: String,
    pub devices: Vec<&'a Device>,
    pub branches: Vec<Branch<'a>>,
}

fn steps(device: &Device) -> Vec<&str> {
    device.pci_path.iter().flat_map(|path| path.split('/')).collect()
}

/// Bridges that lead to only one thing are left out.
fn divide<'a>(label: String, devices: Vec<&'a Device>, depth: usize) -> Branch<'a> {
    let mut branch = Branch { label, devices: Vec::new(), branches: Vec::new() };
    let groups = devices.into_iter().into_group_map_by(|device| steps(device).get(depth).copied());
    for (step, group) in groups.into_iter().sorted_by_key(|(step, _)| *step) {
        let path = steps(group[0]);
        let shared = (depth..path.len())
            .take_while(|&at| group.iter().all(|device| steps(device).get(at) == path.get(at)))
            .last();
        match (step, shared) {
            (Some(bridge), _) if depth == 0 => branch.branches.push(divide(format!("host bridge {bridge}"), group, 1)),
            (_, Some(at)) if at + 1 < path.len() => {
                let is_switch = group.iter().any(|device| steps(device).len() > at + 2);
                branch.branches.push(divide(
                    format!("{} {}", if is_switch { "PCIe switch" } else { "PCIe port" }, path[at]),
                    group,
                    at + 1,
                ));
            }
            _ => branch.devices.extend(group),
        }
    }
    branch
}

pub(super) fn numa_nodes(inventory: &Inventory) -> Vec<Branch<'_>> {
    let groups = inventory.devices.iter().into_group_map_by(|device| device.numa_node);
    let branch = |(numa_node, devices): (Option<u32>, Vec<_>)| {
        let cpus = CpuList::union(devices.iter().filter_map(|device: &&Device| device.cpus.as_ref()));
        let socket = inventory.node.socket_of(&cpus).map(|socket| format!("socket {socket}"));
        let facts = socket.into_iter().chain((!cpus.is_empty()).then(|| format!("CPUs {cpus}"))).join(", ");
        let label = match numa_node {
            Some(number) if facts.is_empty() => format!("NUMA node {number}"),
            Some(number) => format!("NUMA node {number} ({facts})"),
            None => "NUMA node unknown".to_owned(),
        };
        divide(label, devices, 0)
    };
    groups.into_iter().sorted_by_key(|(numa_node, _)| (numa_node.is_none(), *numa_node)).map(branch).collect()
}

pub(super) fn title(inventory: &Inventory) -> String {
    let node = &inventory.node;
    let name =
        [node.hostname.clone(), node.instance_type.as_ref().or(node.product.as_ref()).map(|name| format!("({name})"))]
            .into_iter()
            .flatten()
            .join(" ");
    let census = if inventory.devices.is_empty() { "no devices".to_owned() } else { words::device_counts(&inventory.devices) };
    text::printable(&if name.is_empty() { census } else { format!("{name}: {census}") })
}

pub(super) fn render(inventory: &Inventory) -> String {
    let mut lines = vec![title(inventory)];
    draw(&Branch { label: String::new(), devices: Vec::new(), branches: numa_nodes(inventory) }, "", &mut lines);
    lines.iter().map(|line| text::printable(line) + "\n").collect()
}

fn draw(branch: &Branch<'_>, indent: &str, lines: &mut Vec<String>) {
    let leaf = |device: &&Device| {
        let state = (!device.usable()).then(|| format!("[{}]", device.health().state));
        let facts = [Some(device.name.clone()), device.pci.map(|pci| pci.to_string()), words::model(device), state];
        (facts.into_iter().flatten().join("  "), None)
    };
    let children = branch
        .devices
        .iter()
        .map(leaf)
        .chain(branch.branches.iter().map(|below| (below.label.clone(), Some(below))))
        .collect_vec();
    for (at, (label, below)) in children.iter().enumerate() {
        let (fork, stem) = if at + 1 == children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        lines.push(format!("{indent}{fork}{label}"));
        below.iter().for_each(|below| draw(below, &format!("{indent}{stem}"), lines));
    }
}
