//! The devices that a lease has or will have, and the others, which its container must not get.

use devagent_catalog::{Count, Device, DeviceId, Inventory, Request};
use itertools::Itertools;

pub struct Share<'a> {
    pub inventory: &'a Inventory,
    /// The devices that the lease is sure to have.
    pub own: Vec<&'a Device>,
    /// The devices that the lease may have, which include those that it is sure to have.
    pub possible: Vec<&'a Device>,
}

impl<'a> Share<'a> {
    pub fn of_request(inventory: &'a Inventory, request: &Request) -> Self {
        let mut own = Vec::new();
        let mut possible = Vec::new();
        for term in request.terms() {
            let matching = inventory
                .devices
                .iter()
                .filter(|device| term.selector.matches(device))
                .collect_vec();
            let takes_all = match term.count {
                Count::All => true,
                Count::Exactly(count) => count as usize >= matching.len(),
            };
            if takes_all {
                own.extend_from_slice(&matching);
            }
            possible.extend(matching);
        }
        Self {
            inventory,
            own,
            possible,
        }
    }

    pub fn of_lease(inventory: &'a Inventory, ids: &[DeviceId]) -> Self {
        let own = inventory
            .devices
            .iter()
            .filter(|device| ids.contains(&device.id))
            .collect_vec();
        Self {
            inventory,
            possible: own.clone(),
            own,
        }
    }

    /// The devices whose files the container must not get.
    pub fn others(&self) -> Vec<&'a Device> {
        let chooses_nics = self.possible.iter().any(|device| device.is_nic());
        let mut others = Vec::new();
        for device in &self.inventory.devices {
            // A NIC that has no owner serves everybody, so it counts only if the request has chosen
            // among the NICs.
            let is_guarded = device.policy.dedicated || chooses_nics;
            let is_own = self.own.iter().any(|own| own.id == device.id);
            if is_guarded && !is_own && !device.nodes.is_empty() {
                others.push(device);
            }
        }
        others
    }

    /// Those of the other devices that have a matching file. A file that the lease has too does not
    /// count, since the partitions of a card have some files in common.
    pub fn others_with_file(&self, matches: impl Fn(&str) -> bool) -> Vec<&'a Device> {
        let own_files = self
            .own
            .iter()
            .flat_map(|device| &device.nodes)
            .collect_vec();
        let mut others = self.others();
        others.retain(|device| {
            device
                .nodes
                .iter()
                .any(|file| matches(file) && !own_files.contains(&file))
        });
        others
    }
}
