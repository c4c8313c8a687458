//! Answers the kubelet's `Allocate`: what a container gets for the tokens that were chosen.

use std::collections::BTreeMap;

use devagent_catalog::{Device, Held, Owner};
use itertools::Itertools;

use crate::kubernetes::kubelet::grouping_rule;
use crate::kubernetes::kubelet::plugin_devices::token::Token;
use crate::kubernetes::kubelet::plugin_devices::{PluginDevices, groups, vfio};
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
        if self.is_vfio(resource) {
            return self.vfio_bundle(resource, &tokens);
        }

        let held = match self.pools.get(resource) {
            Some(nics) => self.available_nics(nics),
            None => self.devices_of(&tokens),
        };
        for Held { device, .. } in &held {
            self.check_unoccupied(device)?;
        }
        if let Some(violation) = grouping_rule::violation(&held) {
            return Err(AllocationError::BrokenRule(
                self.with_remedy(violation, &tokens),
            ));
        }

        Ok(Bundle::for_pod(
            &self.view.inventory,
            &held,
            &self.view.settings,
        ))
    }

    fn vfio_bundle(&self, resource: &str, tokens: &[&Token]) -> Result<Bundle, AllocationError> {
        let devices = self
            .devices_of(tokens)
            .iter()
            .map(|held| held.device)
            .collect_vec();
        for iommu in devices
            .iter()
            .filter_map(|device| device.vfio_group.as_ref())
        {
            for member in vfio::members(&self.view.inventory, iommu) {
                self.check_unoccupied(member)?;
            }
        }
        Ok(vfio::bundle(resource, &devices))
    }

    /// Adds how the pod could have waited for a valid set of this size, if there is such a set.
    fn with_remedy(&self, violation: String, tokens: &[&Token]) -> String {
        let Some(first) = tokens.first() else {
            return violation;
        };
        let group = groups::name(self.device_of(first), first, tokens.len());
        if !self.resources.contains_key(&group) {
            return violation;
        }
        format!("{violation}; to wait for a node that has a free group, also ask for one {group}")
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
    fn check_unoccupied(&self, device: &Device) -> Result<(), AllocationError> {
        let obstacles = self.view.occupancy.obstacles(device, Owner::Kubernetes);
        match obstacles.first() {
            Some(obstacle) => Err(AllocationError::Occupied {
                device: device.name.clone(),
                obstacle: obstacle.to_string(),
            }),
            None => Ok(()),
        }
    }
}
