//! The inventory that requests are answered from.

use std::collections::HashMap;
use std::sync::Arc;

use devagent_catalog::{Inventory, Node, Occupancy};
use devagent_exporters::Settings;

use crate::base::process::Process;
use crate::config::leases::LeasePolicy;
use crate::occupancy::sightings::Sightings;

#[derive(Clone)]
pub struct PublishedInventory {
    /// The devices, with the config's owners and with the holders that `occupancy` has.
    pub inventory: Arc<Inventory>,
    pub sightings: Arc<Sightings>,
    /// All holders but the leases. That includes every process that a driver lists.
    pub occupancy: Arc<Occupancy>,
    pub settings: Arc<Settings>,
    pub policy: Arc<LeasePolicy>,
    /// The site or the config hides users from each other.
    pub hides_users: bool,
    /// The processes that the drivers list, where they could be found in `/proc`. The drivers'
    /// lists lag, so these show sooner that one has ended.
    processes: Arc<HashMap<u32, Process>>,
}

impl PublishedInventory {
    /// For a node of which nothing is known but the scan.
    pub fn new(inventory: Inventory, settings: Arc<Settings>) -> Self {
        Self::with_sightings(inventory, settings, Sightings::default())
    }

    /// For a command that has not scanned.
    pub fn empty() -> Self {
        Self::new(Inventory::new(Node::default(), Vec::new()), Arc::default())
    }

    pub fn with_sightings(
        mut inventory: Inventory,
        settings: Arc<Settings>,
        sightings: Sightings,
    ) -> Self {
        let occupancy = sightings.occupancy(&inventory, None);
        occupancy.mark(&mut inventory);
        let processes = Arc::new(listed_processes(&inventory));

        Self {
            inventory: Arc::new(inventory),
            sightings: Arc::new(sightings),
            occupancy: Arc::new(occupancy),
            settings,
            policy: Arc::default(),
            hides_users: false,
            processes,
        }
    }

    pub fn with_policy(self, policy: LeasePolicy) -> Self {
        Self {
            policy: Arc::new(policy),
            ..self
        }
    }

    /// Whether every request would get the same answer from both, under one config.
    pub fn is_like(&self, other: &Self) -> bool {
        self.inventory == other.inventory
            && self.occupancy == other.occupancy
            && self.hides_users == other.hides_users
            && self.sightings.owners == other.sightings.owners
    }

    /// The mode of the agent's files that say who holds what. Commands read them while the agent is
    /// gone.
    pub fn file_mode(&self) -> u32 {
        if self.hides_users { 0o600 } else { 0o644 }
    }

    /// Counts the changes of owner.
    pub fn generation(&self) -> u64 {
        self.sightings.owners.generation()
    }

    /// How many of the processes that the drivers list are still there.
    pub fn running_processes(&self) -> usize {
        self.processes
            .values()
            .filter(|process| process.is_alive())
            .count()
    }

    /// Whether a process may still be there. One that was never found counts as running.
    pub(super) fn is_running(&self, pid: u32) -> bool {
        self.processes
            .get(&pid)
            .is_none_or(|process| process.is_alive())
    }
}

fn listed_processes(inventory: &Inventory) -> HashMap<u32, Process> {
    let mut processes = HashMap::new();
    for holder in inventory
        .devices
        .iter()
        .flat_map(|device| &device.occupancy.holders)
    {
        if let Some(process) = holder.pid.and_then(Process::of) {
            processes.insert(process.pid, process);
        }
    }
    processes
}
