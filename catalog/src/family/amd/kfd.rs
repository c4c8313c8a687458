//! `/sys/class/kfd/kfd`: the compute topology, and the processes that use it.

use std::io::ErrorKind;
use std::str::FromStr;

use itertools::Itertools;

use crate::model::pci::PciAddress;
use crate::root::{Entry, Root};
use crate::text;

const LINK_TYPE_XGMI: u64 = 11;

pub(super) struct Topology<'r> {
    /// The agents are in node order, which is also ROCr's.
    agents: Vec<Agent<'r>>,
    /// KFD refuses to describe a GPU that the reader's device cgroup denies.
    pub has_hidden_nodes: bool,
}

/// A GPU or a partition of one.
pub(super) struct Agent<'r> {
    directory: Entry<'r>,
    pub node: u32,
    pub address: PciAddress,
    pub partition: u32,
    pub render_minor: u32,
    pub unique_id: Option<u64>,
    pub simd_count: Option<u32>,
    simd_per_cu: Option<u32>,
    target_version: Option<u32>,
    in_hive: bool,
}

/// A process, and one GPU on which it has a queue or memory.
pub(super) struct User {
    pub pid: u32,
    pub gpu_id: u32,
}

/// One value of a `properties` file, whose lines are like `simd_count 416`.
fn property<T: FromStr>(properties: &str, key: &str) -> Option<T> {
    text::field(properties, ' ', key)?.parse().ok()
}

impl<'r> Topology<'r> {
    /// `functions` has the address of each of the GPUs' PCI functions.
    pub fn read(root: &'r Root, functions: &[PciAddress]) -> Self {
        let mut topology = Self {
            agents: Vec::new(),
            has_hidden_nodes: false,
        };

        for (node, directory) in root.sys("class/kfd/kfd/topology/nodes").numbered("") {
            let properties = match directory.join("properties").contents() {
                Ok(properties) => properties,
                Err(error) => {
                    if error.kind() == ErrorKind::PermissionDenied {
                        topology.has_hidden_nodes = true;
                    }
                    continue;
                }
            };
            if let Some(agent) = Agent::parse(node, directory, &properties, functions) {
                topology.agents.push(agent);
            }
        }
        topology
    }

    pub fn agents_of(&self, card: PciAddress) -> Vec<&Agent<'r>> {
        self.agents
            .iter()
            .filter(|agent| agent.address == card)
            .collect()
    }

    /// The other cards that an agent has XGMI links to.
    pub fn xgmi_peers(&self, agent: &Agent<'_>) -> Vec<PciAddress> {
        if !agent.in_hive {
            return Vec::new();
        }

        let mut peers = Vec::new();
        for link in agent.directory.join("io_links").list() {
            let Some(node) = xgmi_destination(&link) else {
                continue;
            };
            let peer = self
                .agents
                .iter()
                .find(|other| other.node == node && other.address != agent.address);
            if let Some(peer) = peer {
                peers.push(peer.address);
            }
        }

        peers.sort();
        peers.dedup();
        peers
    }
}

/// The node that a link leads to, if the link is an XGMI link.
fn xgmi_destination(link: &Entry<'_>) -> Option<u32> {
    let properties = link.join("properties").contents().ok()?;
    if property(&properties, "type") != Some(LINK_TYPE_XGMI) {
        return None;
    }
    property(&properties, "node_to")
}

impl<'r> Agent<'r> {
    /// Gives `None` for a node that is no GPU, such as a CPU, and for one that has no render node.
    fn parse(
        node: u32,
        directory: Entry<'r>,
        properties: &str,
        functions: &[PciAddress],
    ) -> Option<Self> {
        if property::<u64>(properties, "simd_count")? == 0 {
            return None;
        }

        // A partition's number is in the function bits, where a virtual function has its own
        // number.
        let mut address = stated_address(properties)?;
        let mut partition = 0;
        if !functions.contains(&address) {
            partition = u32::from(address.function);
            address.function = 0;
        }

        Some(Self {
            directory,
            node,
            address,
            partition,
            render_minor: property(properties, "drm_render_minor").filter(|&minor| minor > 0)?,
            unique_id: property(properties, "unique_id").filter(|&id| id > 0),
            simd_count: property(properties, "simd_count"),
            simd_per_cu: property(properties, "simd_per_cu"),
            target_version: property(properties, "gfx_target_version")
                .filter(|&version| version > 0),
            in_hive: property::<u64>(properties, "hive_id").is_some_and(|id| id > 0),
        })
    }

    /// The compiler's name for the chip. The version 90010 gives `gfx90a`.
    pub fn target(&self) -> Option<String> {
        let version = self.target_version?;
        let major = version / 10000;
        let minor = version / 100 % 100;
        let stepping = version % 100;
        Some(format!("gfx{major}{minor:x}{stepping:x}"))
    }

    pub fn compute_units(&self) -> Option<u32> {
        self.simd_count?.checked_div(self.simd_per_cu?)
    }

    pub fn gpu_id(&self) -> Option<u32> {
        self.directory.join("gpu_id").parse()
    }

    /// The total of the banks of the GPU's own memory.
    pub fn memory_bytes(&self) -> Option<u64> {
        let banks = self.directory.join("mem_banks").list();
        banks
            .iter()
            .filter_map(vram_bank_bytes)
            .reduce(u64::saturating_add)
    }
}

fn stated_address(properties: &str) -> Option<PciAddress> {
    let location: u16 = property(properties, "location_id")?;
    let [bus, slot_and_function] = location.to_be_bytes();
    Some(PciAddress {
        domain: property(properties, "domain").unwrap_or(0),
        bus,
        slot: slot_and_function >> 3,
        function: slot_and_function & 7,
    })
}

/// The size of a bank, if it is of the GPU's own memory. Heap type 0 is the system's memory.
fn vram_bank_bytes(bank: &Entry<'_>) -> Option<u64> {
    let properties = bank.join("properties").contents().ok()?;
    match property(&properties, "heap_type") {
        Some(1 | 2) => property(&properties, "size_in_bytes"),
        _ => None,
    }
}

/// Replaces the ids of the card and of its hive in a `properties` file.
pub(super) fn anonymise_properties(
    properties: &str,
    alias: &mut dyn FnMut(&str) -> usize,
) -> String {
    let mut anonymised = String::new();
    for line in properties.lines() {
        if let Some((key @ ("unique_id" | "hive_id"), id)) = line.split_once(' ')
            && id != "0"
        {
            anonymised.push_str(&format!("{key} {}", alias(id)));
        } else {
            anonymised.push_str(line);
        }
        anonymised.push('\n');
    }
    anonymised
}

pub(super) fn users(root: &Root) -> Vec<User> {
    let mut users = Vec::new();
    for (pid, process) in root.sys("class/kfd/kfd/proc").numbered("") {
        for gpu_id in gpus_used_by(&process) {
            users.push(User { pid, gpu_id });
        }
    }
    users
}

/// The `gpu_id` of each GPU on which a process has a queue or memory.
fn gpus_used_by(process: &Entry<'_>) -> Vec<u32> {
    let queues = process.join("queues").list();
    let mut gpu_ids: Vec<u32> = queues
        .iter()
        .filter_map(|queue| queue.join("gpuid").parse())
        .collect();

    // A process also has a file for each GPU that it does not use.
    for (gpu_id, vram) in process.numbered("vram_") {
        if vram.parse::<u64>().is_some_and(|bytes| bytes > 0) {
            gpu_ids.push(gpu_id);
        }
    }
    gpu_ids.into_iter().unique().collect()
}
