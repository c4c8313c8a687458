//! Answers the kubelet's `Allocate`: what a container gets for the tokens that were chosen.

use std::collections::BTreeMap;

use devagent_catalog::{Held, Owner, Preferences};
use itertools::Itertools;

use crate::kubernetes::kubelet::grouping_rule;
use crate::kubernetes::kubelet::plugin_devices::token::Token;
use crate::kubernetes::kubelet::plugin_devices::{PluginDevices, groups};
use crate::shared::bundle::Bundle;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum AllocationError {
    #[error("this node has no {resource} with the id {id:?}")]
    UnknownId { resource: String, id: String },
    #[error("{device} is {obstacle}")]
    Occupied { device: String, obstacle: String },
    #[error("{0}")]
    BrokenRule(String),
}

impl PluginDevices {
    /// What a container gets for these tokens. No earlier call has a part in it, so it is the same
    /// after any restart.
    pub(crate) fn bundle(&self, resource: &str, ids: &[String]) -> Result<Bundle, AllocationError> {
        let mut tokens = Vec::new();
        for id in ids {
            tokens.push(self.find_token(resource, id)?);
        }
        if groups::is_resource(resource) {
            return Ok(Bundle::default());
        }

        let held = match self.pools.get(resource) {
            Some(nics) => self.available_nics(nics),
            None => self.devices_of(&tokens),
        };
        self.check_unoccupied(&held)?;
        if let Some(violation) = grouping_rule::violation(&held) {
            return Err(AllocationError::BrokenRule(violation));
        }

        let driver_files = self.view.settings.containers.driver_files;
        Ok(Bundle::new(
            &self.view.inventory,
            &held,
            driver_files,
            &Preferences::default(),
        ))
    }

    fn find_token(&self, resource: &str, id: &str) -> Result<&Token, AllocationError> {
        let token = self.tokens(resource).iter().find(|token| token.id == id);
        token.ok_or_else(|| AllocationError::UnknownId {
            resource: resource.to_owned(),
            id: id.to_owned(),
        })
    }

    /// Those of a pool's NICs that work, and that no other owner has.
    fn available_nics(&self, nics: &[usize]) -> Vec<Held<'_>> {
        nics.iter()
            .map(|&index| &self.view.inventory.devices[index])
            .filter(|nic| nic.usable() && self.view.occupancy.is_free_for(nic, Owner::Kubernetes))
            .map(Held::whole)
            .collect()
    }

    /// The devices and units that these tokens stand for, in the inventory's order.
    fn devices_of(&self, tokens: &[&Token]) -> Vec<Held<'_>> {
        let mut units_by_device = BTreeMap::<usize, Vec<Option<u32>>>::new();
        for token in tokens {
            units_by_device
                .entry(token.device)
                .or_default()
                .push(token.unit);
        }

        units_by_device
            .into_iter()
            .map(|(index, units)| Held {
                device: &self.view.inventory.devices[index],
                units: units.into_iter().sorted().collect(),
            })
            .collect()
    }

    /// The kubelet may have chosen a device before it got the list that withdraws it.
    fn check_unoccupied(&self, held: &[Held<'_>]) -> Result<(), AllocationError> {
        for Held { device, .. } in held {
            let obstacles = self.view.occupancy.obstacles(device, Owner::Kubernetes);
            if let Some(obstacle) = obstacles.first() {
                return Err(AllocationError::Occupied {
                    device: device.name.clone(),
                    obstacle: obstacle.to_string(),
                });
            }
        }
        Ok(())
    }
}
