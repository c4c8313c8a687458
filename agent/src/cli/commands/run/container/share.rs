//! The devices that a lease has or will have, and the others, which its container must not get.

use devagent_catalog::{Count, Device, DeviceId, Inventory, Request};
use itertools::Itertools;

pub struct Share<'a> {
    pub inventory: &'a Inventory,
    /// Those that the lease is sure to have.
    pub own: Vec<&'a Device>,
    /// Those that it may have, which include the former.
    pub possible: Vec<&'a Device>,
}

impl<'a> Share<'a> {
    pub fn of_request(inventory: &'a Inventory, request: &Request) -> Self {
        let mut share = Self { inventory, own: Vec::new(), possible: Vec::new() };
        for term in request.terms() {
            let matching = inventory.devices.iter().filter(|device| term.selector.matches(device)).collect_vec();
            let takes_all = match term.count {
                Count::All => true,
                Count::Exactly(count) => count as usize >= matching.len(),
            };
            if takes_all {
                share.own.extend(&matching);
            }
            share.possible.extend(matching);
        }
        share
    }

    pub fn of_lease(inventory: &'a Inventory, ids: &[DeviceId]) -> Self {
        let own = inventory.devices.iter().filter(|device| ids.contains(&device.id)).collect_vec();
        Self { inventory, possible: own.clone(), own }
    }

    /// A NIC that has no owner serves everybody, so it counts only if the request has chosen among the NICs.
    pub fn others(&self) -> impl Iterator<Item = &'a Device> {
        let has_nic = self.possible.iter().any(|device| device.is_nic());
        let guarded = self.inventory.devices.iter().filter(move |device| device.policy.dedicated || has_nic);
        guarded.filter(|device| !device.nodes.is_empty() && self.own.iter().all(|own| own.id != device.id))
    }

    /// The others that have such a file. The partitions of a card have some of their files in common.
    pub fn others_with_file(&self, is_meant: impl Fn(&str) -> bool) -> Vec<&'a Device> {
        let own_files = self.own.iter().flat_map(|device| &device.nodes).collect_vec();
        self.others()
            .filter(|device| device.nodes.iter().any(|file| is_meant(file) && !own_files.contains(&file)))
            .collect()
    }
}
