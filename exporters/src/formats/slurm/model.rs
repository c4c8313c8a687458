//! The node as Slurm is to see it, from which each of Slurm's formats is written.

use devagent_catalog::{Inventory, Tenancy};
use itertools::Itertools;

use crate::formats::slurm::entries::{self, Entry, GPU};
use crate::formats::slurm::types::Naming;
use crate::render::{RenderContext, RenderError};

pub(super) struct Model<'a> {
    pub inventory: &'a Inventory,
    /// Slurm's devices, in the order of its indices.
    pub entries: Vec<Entry<'a>>,
}

/// The node's CPUs, as Slurm derives them.
pub(super) struct CpuShape {
    pub sockets: u32,
    pub cores_per_socket: u32,
    pub threads_per_core: u32,
}

/// A GPU that has more than one slot. Each slot is one of Slurm's shards.
pub(super) struct SharedGpu<'a> {
    pub first_file: &'a str,
    pub slots: u64,
}

impl<'a> Model<'a> {
    pub fn new(context: &mut RenderContext<'a>, naming: Naming) -> Result<Self, RenderError> {
        Ok(Self {
            inventory: context.subject.inventory,
            entries: entries::list(context, naming)?,
        })
    }

    /// Each entry's type, in the order of the devices' ids.
    pub fn types(&self) -> Vec<String> {
        self.entries
            .iter()
            .sorted_by_key(|entry| &entry.device.id)
            .map(|entry| entry.gres_type.clone())
            .collect()
    }

    /// The entries that have this gres name.
    pub fn named(&self, name: &str) -> impl Iterator<Item = &Entry<'a>> {
        self.entries.iter().filter(move |entry| entry.name == name)
    }

    pub fn cpu_shape(&self) -> Option<CpuShape> {
        let node = &self.inventory.node;
        let sockets = node.sockets?;
        let cores = node.cores?;
        let cpus = node.cpus?;
        Some(CpuShape {
            sockets,
            cores_per_socket: cores.checked_div(sockets)?.max(1),
            threads_per_core: cpus.checked_div(cores)?.max(1),
        })
    }

    pub fn shared_gpus(&self) -> Vec<SharedGpu<'a>> {
        let mut shared = Vec::new();
        for entry in self.named(GPU) {
            let device = entry.device;
            let slots = device.policy.slots.unwrap_or(1);
            if device.tenancy() == Tenancy::Shareable && slots > 1 {
                shared.push(SharedGpu {
                    first_file: &device.nodes[0],
                    slots: u64::from(slots),
                });
            }
        }
        shared
    }
}
