//! What is on offer to the kubelet, as a plain function of the inventory and of what pods hold.
//!
//! The kubelet counts tokens. A token is a device, one slot of a shared device (`ID::2`), one unit
//! (`ID::core1`), one slot of a pool of NICs, or one of the [groups] that are free.

mod allocate;
mod groups;
mod listing;
mod preference;
#[cfg(test)]
mod tests;
pub(crate) mod token;

use std::collections::BTreeMap;

use devagent_catalog::Device;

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
    pub report: PodReport,
}

impl PluginDevices {
    pub fn new(view: &View, allocations: &[PodAllocation]) -> Self {
        let Listing {
            mut resources,
            pools,
            report,
            ..
        } = Listing::of(view, allocations);

        let mut pool_nics = BTreeMap::new();
        for (name, pool) in pools {
            resources.insert(name.clone(), pool.tokens);
            pool_nics.insert(name, pool.nics);
        }

        let groups = groups::resources(&view.inventory.devices, &resources, &report);
        resources.extend(groups);

        Self {
            view: view.clone(),
            resources,
            pools: pool_nics,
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
