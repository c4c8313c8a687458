//! One node and its devices at one moment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::cpu_list::CpuList;
use crate::model::device::{Device, DeviceId};
use crate::model::family::Family;
use crate::model::mount::Mount;
use crate::model::problem::{NoteJson, Problem, ProblemsAs};
use crate::text;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Inventory {
    schema: u32,
    pub node: Node,
    /// Accelerators, then NICs, each in the order of their names. Placement calls this list order.
    pub devices: Vec<Device>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Node {
    pub hostname: Option<String>,
    pub instance_type: Option<String>,
    /// DMI's product name.
    pub product: Option<String>,
    pub sockets: Option<u32>,
    pub cores: Option<u32>,
    /// Online hardware threads.
    pub cpus: Option<u32>,
    pub threads_per_core: Option<u32>,
    pub memory_bytes: Option<u64>,
    /// The CPUs of each socket, in the order of their lowest CPU, as hwloc numbers sockets.
    pub socket_cpus: Vec<CpuList>,
    /// The kernel's release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernel: Option<String>,
    /// The BIOS's version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bios: Option<String>,
    /// The frequency governor of the first CPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub governor: Option<String>,
    /// It is a snapshot that has not even the BIOS's version. That a module or an IOMMU group is
    /// absent then says nothing of the host.
    #[serde(skip)]
    pub settings_are_unrecorded: bool,
    /// It was read from a snapshot, a demo or a copied tree, and not from a running kernel.
    pub recorded: bool,
    /// For each family whose containers need files of the host, those that were found.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub driver_files: BTreeMap<Family, Vec<Mount>>,
    /// It is a recording with no folder of libraries at all, as a demo is. That none were found
    /// then says nothing of the host.
    #[serde(skip)]
    pub libraries_are_unrecorded: bool,
    /// Accelerators that the node has and that are not listed, and why.
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        with = "ProblemsAs::<NoteJson>"
    )]
    #[schema(value_type = Vec<NoteJson>)]
    pub notes: Vec<Problem>,
    /// It is a virtual machine.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_virtual: bool,
    /// The config's `[[expect]]` entries that are not met.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmet: Vec<UnmetExpectation>,
    /// The agent closes leased devices to other users.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub enforces_leases: bool,
    /// The terms of a Kubernetes Node's cordon annotation that hold for a device, whether or not it
    /// still has that name.
    #[serde(skip)]
    pub cordon_terms: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct UnmetExpectation {
    #[serde(rename = "match")]
    pub selector: String,
    /// It names the devices that fall short.
    pub message: String,
    /// The usable devices that are not as it states.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<DeviceId>,
    /// It would be met if no device were cordoned.
    pub is_due_to_cordons: bool,
}

impl UnmetExpectation {
    pub fn new(selector: String, message: String, is_due_to_cordons: bool) -> Self {
        Self {
            selector,
            message,
            devices: Vec::new(),
            is_due_to_cordons,
        }
    }
}

impl Inventory {
    pub fn new(node: Node, devices: Vec<Device>) -> Self {
        let mut inventory = Self {
            schema: 1,
            node,
            devices,
        };
        inventory.sort();
        inventory
    }

    /// Restores list order after devices were added or renamed.
    pub fn sort(&mut self) {
        self.devices.sort_by(|a, b| {
            a.is_nic()
                .cmp(&b.is_nic())
                .then_with(|| a.kind.cmp(&b.kind))
                .then_with(|| text::natural(&a.name, &b.name))
        });
    }

    pub fn device(&self, id: &DeviceId) -> Option<&Device> {
        self.devices.iter().find(|device| device.id == *id)
    }
}

impl Node {
    /// The socket that holds all of these CPUs, if one does.
    pub fn socket_of(&self, cpus: &CpuList) -> Option<u32> {
        let mut found = None;
        for (number, socket) in (0..).zip(&self.socket_cpus) {
            if !socket.intersects(cpus) {
                continue;
            }
            if found.is_some() {
                return None;
            }
            found = Some(number);
        }
        found
    }
}
