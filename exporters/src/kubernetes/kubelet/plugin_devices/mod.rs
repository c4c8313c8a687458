//! What is on offer to the kubelet, as a plain function of the inventory and of what pods hold.
//!
//! The kubelet counts tokens. A token is a device, one slot of a shared device (`ID::2`), one unit
//! (`ID::core1`), one slot of a pool of NICs, one of the [groups] that are free, or an IOMMU
//! group for a virtual machine.

mod allocate;
mod groups;
mod listing;
mod pairing;
mod preference;
#[cfg(test)]
mod tests;
pub(crate) mod token;
mod vfio;

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{Device, DeviceId};
use itertools::Itertools;

use self::listing::Listing;
use self::token::Token;
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::source::{PodReport, View};

#[derive(Debug)]
pub struct PluginDevices {
    pub(crate) view: View,
    /// The tokens of each resource.
    pub(crate) resources: BTreeMap<String, Vec<Token>>,
    /// The NICs that any token of a pool gives, by their indices in the inventory.
    pools: BTreeMap<String, Vec<usize>>,
    /// The resources that are for virtual machines.
    vfio_resources: BTreeSet<String>,
    pub report: PodReport,
}

impl PluginDevices {
    pub fn new(view: &View, allocations: &[PodAllocation]) -> Self {
        let Listing {
            mut resources,
            pools,
            mut report,
            ..
        } = Listing::of(view, allocations);

        let mut pool_nics = BTreeMap::new();
        for (name, pool) in pools {
            resources.insert(name.clone(), pool.tokens);
            pool_nics.insert(name, pool.nics);
        }

        let groups = groups::resources(&view.inventory.devices, &resources, &report);
        resources.extend(groups);

        let for_machines = vfio::resources(view, &mut report);
        let vfio_resources = for_machines.keys().cloned().collect();
        resources.extend(for_machines);

        Self {
            view: view.clone(),
            resources,
            pools: pool_nics,
            vfio_resources,
            report,
        }
    }

    pub fn tokens(&self, resource: &str) -> &[Token] {
        match self.resources.get(resource) {
            Some(tokens) => tokens,
            None => &[],
        }
    }

    pub(crate) fn device_of(&self, token: &Token) -> &Device {
        &self.view.inventory.devices[token.device]
    }

    /// Whether each token of a resource stands for one device, or a part of one.
    pub(crate) fn is_per_device(&self, resource: &str) -> bool {
        !self.pools.contains_key(resource) && !groups::is_resource(resource)
    }

    pub(crate) fn is_vfio(&self, resource: &str) -> bool {
        self.vfio_resources.contains(resource)
    }

    /// Whether a resource's tokens stand for single NICs.
    pub(crate) fn is_for_nics(&self, resource: &str) -> bool {
        let first = self.tokens(resource).first();
        self.is_per_device(resource) && first.is_some_and(|token| self.device_of(token).is_nic())
    }

    /// The devices that the kubelet has chosen with these tokens. A pool or a group gives none.
    pub(crate) fn chosen_devices(&self, resource: &str, ids: &[String]) -> Vec<DeviceId> {
        if !self.is_per_device(resource) {
            return Vec::new();
        }
        self.tokens(resource)
            .iter()
            .filter(|token| ids.contains(&token.id))
            .map(|token| self.device_of(token).id.clone())
            .collect()
    }

    /// Gives each device's slots the ids that they had in `earlier`, if those still cover what pods
    /// hold. A slot's id would otherwise change just as the kubelet gives it to the next pod.
    pub(crate) fn keep_slot_ids_of(&mut self, earlier: &Self) {
        for (resource, tokens) in &mut self.resources {
            let held_ids: BTreeSet<&String> = self
                .report
                .allocations
                .iter()
                .filter(|allocation| allocation.resource == *resource)
                .map(|allocation| &allocation.id)
                .collect();
            let earlier_slots = earlier
                .tokens(resource)
                .iter()
                .filter(|token| token.unit.is_none())
                .into_group_map_by(|token| token.stem());

            for slots in tokens.chunk_by_mut(|a, b| a.device == b.device) {
                if let Some(old) = earlier_slots.get(slots[0].stem()) {
                    token::keep_ids(slots, old, &held_ids);
                }
            }
        }
    }

    /// Offers the same groups as `earlier`.
    pub(crate) fn keep_groups_of(&mut self, earlier: &Self) {
        for (resource, tokens) in &mut self.resources {
            if !groups::is_resource(resource) {
                continue;
            }
            for (token, earlier_token) in tokens.iter_mut().zip(earlier.tokens(resource)) {
                token.is_offered = earlier_token.is_offered;
            }
        }
    }
}
