//! The NUMA nodes, and the PCIe tree below each.

use devagent_catalog::{CpuList, Device, Inventory, text};
use itertools::Itertools;

use crate::cli::commands::topo::marks::Marks;
use crate::cli::words;

/// A place where the tree forks, or a NUMA node.
pub(super) struct Branch<'a> {
    pub label: String,
    pub devices: Vec<&'a Device>,
    pub branches: Vec<Branch<'a>>,
}

impl Branch<'_> {
    fn new(label: String) -> Self {
        Self {
            label,
            devices: Vec::new(),
            branches: Vec::new(),
        }
    }

    /// How many devices there are on this branch and on all below it.
    pub fn device_count(&self) -> usize {
        self.devices.len() + self.branches.iter().map(Self::device_count).sum::<usize>()
    }
}

/// A branch for each NUMA node. The devices whose NUMA node is unknown come last.
pub(super) fn numa_nodes(inventory: &Inventory) -> Vec<Branch<'_>> {
    let groups = inventory
        .devices
        .iter()
        .into_group_map_by(|device| device.numa_node);
    let groups = groups
        .into_iter()
        .sorted_by_key(|(numa_node, _)| (numa_node.is_none(), *numa_node));

    let mut branches = Vec::new();
    for (numa_node, devices) in groups {
        let label = match numa_node {
            Some(number) => numa_label(inventory, number, &devices),
            None => "NUMA node unknown".to_owned(),
        };
        branches.push(build_branch(label, devices, 0));
    }
    branches
}

/// `NUMA node 0 (socket 0, CPUs 0-47)`
fn numa_label(inventory: &Inventory, number: u32, devices: &[&Device]) -> String {
    let cpus = CpuList::union(devices.iter().filter_map(|device| device.cpus.as_ref()));
    let mut facts = Vec::new();
    if let Some(socket) = inventory.node.socket_of(&cpus) {
        facts.push(format!("socket {socket}"));
    }
    if !cpus.is_empty() {
        facts.push(format!("CPUs {cpus}"));
    }

    if facts.is_empty() {
        format!("NUMA node {number}")
    } else {
        format!("NUMA node {number} ({})", facts.join(", "))
    }
}

/// The addresses on the way from the host bridge down to the device itself.
fn pci_steps(device: &Device) -> Vec<&str> {
    match &device.pci_path {
        Some(path) => path.split('/').collect(),
        None => Vec::new(),
    }
}

/// Builds the branch for devices whose PCI paths share their first `depth` steps. Bridges that lead
/// to only one thing are left out.
fn build_branch(label: String, devices: Vec<&Device>, depth: usize) -> Branch<'_> {
    let groups = devices
        .into_iter()
        .into_group_map_by(|device| pci_steps(device).get(depth).copied());

    let mut branch = Branch::new(label);
    for (step, group) in groups.into_iter().sorted_by_key(|(step, _)| *step) {
        if depth == 0
            && let Some(bridge) = step
        {
            let label = format!("host bridge {bridge}");
            branch.branches.push(build_branch(label, group, 1));
        } else if let Some(fork) = fork_depth(&group, depth) {
            let label = fork_label(&group, fork);
            branch.branches.push(build_branch(label, group, fork + 1));
        } else {
            branch.devices.extend(group);
        }
    }
    branch
}

/// The depth of the last step that the paths of a group share, from `depth` on. `None` if they
/// share none, or if that step is the first device itself and so no bridge.
fn fork_depth(group: &[&Device], depth: usize) -> Option<usize> {
    let path = pci_steps(group[0]);
    let last_shared = (depth..path.len())
        .take_while(|&at| {
            group
                .iter()
                .all(|device| pci_steps(device).get(at) == path.get(at))
        })
        .last()?;
    if last_shared + 1 < path.len() {
        Some(last_shared)
    } else {
        None
    }
}

/// A bridge is a switch if a device is behind a further bridge below it, and otherwise a port.
fn fork_label(group: &[&Device], fork: usize) -> String {
    let address = pci_steps(group[0])[fork];
    if group
        .iter()
        .any(|device| pci_steps(device).len() > fork + 2)
    {
        format!("PCIe switch {address}")
    } else {
        format!("PCIe port {address}")
    }
}

/// `node1 (p5.48xlarge): 8 GPUs, 32 NICs`
pub(super) fn title(inventory: &Inventory) -> String {
    let node = &inventory.node;
    let model = node.instance_type.as_deref().or(node.product.as_deref());
    let host = words::host(node.hostname.as_deref(), model);
    let counts = words::device_counts(&inventory.devices);

    let title = if host.is_empty() {
        counts
    } else {
        format!("{host}: {counts}")
    };
    text::printable(&title)
}

pub(super) fn render(inventory: &Inventory, marks: &Marks) -> String {
    let mut root = Branch::new(title(inventory));
    root.branches = numa_nodes(inventory);

    let mut lines = vec![root.label.clone()];
    draw(&root, "", marks, &mut lines);
    lines
        .iter()
        .map(|line| text::printable(line) + "\n")
        .collect()
}

/// Adds a line for all that is below a branch: first its devices, and then its branches.
fn draw(branch: &Branch<'_>, indent: &str, marks: &Marks, lines: &mut Vec<String>) {
    for (index, device) in branch.devices.iter().enumerate() {
        let is_last = index + 1 == branch.devices.len() && branch.branches.is_empty();
        let fork = if is_last { "└─ " } else { "├─ " };
        lines.push(format!("{indent}{fork}{}", device_label(device, marks)));
    }

    for (index, below) in branch.branches.iter().enumerate() {
        let is_last = index + 1 == branch.branches.len();
        let (fork, stem) = if is_last {
            ("└─ ", "   ")
        } else {
            ("├─ ", "│  ")
        };
        lines.push(format!("{indent}{fork}{}", below.label));
        draw(below, &format!("{indent}{stem}"), marks, lines);
    }
}

fn device_label(device: &Device, marks: &Marks) -> String {
    let mut facts = vec![device.name.clone()];
    if let Some(address) = device.pci {
        facts.push(address.to_string());
    }
    if let Some(model) = words::model(device) {
        facts.push(model);
    }
    if !device.usable() {
        facts.push(format!("[{}]", device.health().state));
    }
    if let Some(mark) = marks.on(device) {
        facts.push(format!("[{mark}]"));
    }
    facts.join("  ")
}
