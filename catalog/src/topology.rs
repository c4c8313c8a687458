//! How far apart two devices are.

use std::fmt;

use crate::model::cpu_list::CpuList;
use crate::model::device::{Device, Link, LinkKind};
use crate::model::inventory::Node;

/// The distance between two devices. The variants go from near to far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distance {
    Same,
    /// Partitions or functions of one card.
    Card,
    Link {
        kind: LinkKind,
        count: u32,
    },
    /// Under one PCIe switch.
    Switch,
    /// Under one root port, across several switches.
    Switches,
    HostBridge,
    NumaNode,
    Socket,
    /// Across sockets.
    System,
    /// The place of one of the two devices is not known.
    Unknown,
}

impl Distance {
    pub fn between(node: &Node, a: &Device, b: &Device) -> Self {
        if a.id == b.id {
            return Self::Same;
        }
        if a.pci.is_some() && a.pci == b.pci {
            return Self::Card;
        }
        if let Some(link) = link_between(a, b) {
            return Self::Link {
                kind: link.kind,
                count: link.count,
            };
        }

        // A PCI path starts with the host bridge, and the root port comes next.
        let shared_steps = shared_pci_steps(a, b);
        if shared_steps >= 2 {
            // Below a switch come two more steps: one of its ports, and the device.
            let steps_below = pci_steps(a).max(pci_steps(b)).saturating_sub(shared_steps);
            return if steps_below <= 2 {
                Self::Switch
            } else {
                Self::Switches
            };
        }

        let numa_nodes_are_known = a.numa_node.is_some() && b.numa_node.is_some();
        let numa_nodes_differ = numa_nodes_are_known && a.numa_node != b.numa_node;
        // A virtual machine may put every NUMA node's devices on one bus.
        if shared_steps == 1 && !numa_nodes_differ {
            return Self::HostBridge;
        }
        if numa_nodes_are_known && !numa_nodes_differ {
            return Self::NumaNode;
        }

        if let (Some(a), Some(b)) = (socket_of(node, a), socket_of(node, b)) {
            return if a == b { Self::Socket } else { Self::System };
        }
        if numa_nodes_differ {
            Self::System
        } else {
            Self::Unknown
        }
    }

    /// How far a device is from a process that runs on these CPUs.
    pub fn to_cpus(node: &Node, device: &Device, cpus: &CpuList) -> Self {
        let Some(local) = &device.cpus else {
            return Self::Unknown;
        };
        if local.intersects(cpus) {
            return Self::NumaNode;
        }

        let shares_socket = node
            .socket_cpus
            .iter()
            .any(|socket| socket.intersects(local) && socket.intersects(cpus));
        if shares_socket {
            Self::Socket
        } else {
            Self::System
        }
    }

    /// The short name that `topo --matrix` and a report use.
    pub fn code(self) -> String {
        let code = match self {
            Self::Link { kind, count } => return format!("{}{count}", link_code(kind)),
            Self::Same => "-",
            Self::Card => "CARD",
            Self::Switch => "PIX",
            Self::Switches => "PXB",
            Self::HostBridge => "PHB",
            Self::NumaNode => "NODE",
            Self::Socket => "SOCK",
            Self::System => "SYS",
            Self::Unknown => "?",
        };
        code.to_owned()
    }

    /// The number that placement minimises. More links are nearer, and any link is nearer than
    /// PCIe.
    pub fn cost(self) -> u32 {
        match self {
            Self::Same => 0,
            Self::Card => 1,
            Self::Link { count, .. } => 20 - count.clamp(1, 18),
            Self::Switch => 30,
            Self::Switches => 40,
            Self::HostBridge => 50,
            Self::NumaNode => 60,
            Self::Socket => 70,
            Self::System => 80,
            Self::Unknown => 90,
        }
    }
}

fn link_code(kind: LinkKind) -> &'static str {
    match kind {
        LinkKind::Xgmi => "XG",
        LinkKind::NeuronLink => "NL",
        LinkKind::NvLink | LinkKind::NvSwitch | LinkKind::Unrecognised => "NV",
    }
}

/// The direct link between two devices. If their reports differ, the one with fewer links counts.
fn link_between<'a>(a: &'a Device, b: &'a Device) -> Option<&'a Link> {
    let forward = a.links.iter().find(|link| link.to.is(b));
    let backward = b.links.iter().find(|link| link.to.is(a));
    match (forward, backward) {
        (Some(forward), Some(backward)) if backward.count < forward.count => Some(backward),
        _ => forward.or(backward),
    }
}

/// How many steps at the start of two devices' PCI paths are the same.
fn shared_pci_steps(a: &Device, b: &Device) -> usize {
    let (Some(a), Some(b)) = (&a.pci_path, &b.pci_path) else {
        return 0;
    };
    a.split('/')
        .zip(b.split('/'))
        .take_while(|(a, b)| a == b)
        .count()
}

fn pci_steps(device: &Device) -> usize {
    match &device.pci_path {
        Some(path) => path.split('/').count(),
        None => 0,
    }
}

fn socket_of(node: &Node, device: &Device) -> Option<u32> {
    node.socket_of(device.cpus.as_ref()?)
}

/// The text is worded to follow "both" or "all".
impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Same | Self::Card => f.write_str("on one card"),
            Self::Link { kind, .. } => write!(f, "joined by {kind}"),
            Self::Switch => f.write_str("under one PCIe switch"),
            Self::Switches => f.write_str("under one PCIe root port"),
            Self::HostBridge => f.write_str("under one PCIe host bridge"),
            Self::NumaNode => f.write_str("on one NUMA node"),
            Self::Socket => f.write_str("on one socket"),
            Self::System => f.write_str("across sockets"),
            Self::Unknown => f.write_str("at an unknown distance"),
        }
    }
}
