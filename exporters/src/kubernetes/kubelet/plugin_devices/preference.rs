//! Answers the kubelet's `GetPreferredAllocation`: which of the available tokens a container
//! should get.

use std::collections::{HashMap, HashSet};

use devagent_catalog::place::{self, Offer, PlacementOptions, Units};
use devagent_catalog::{Device, DeviceId, Held, Request};
use itertools::Itertools;

use crate::kubernetes::kubelet::plugin_devices::token::Token;
use crate::kubernetes::kubelet::plugin_devices::{PluginDevices, groups};
use crate::shared::resources::Division;

/// The tokens that may be chosen, by the index of their device in the inventory.
pub(super) type Candidates<'a> = HashMap<usize, Vec<&'a Token>>;

/// The fields are compared in order, and the tokens of the lowest rank are preferred.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_optional: bool,
    /// One slot of each device comes before a second slot of any. This is 0 for every unit.
    earlier_slots: usize,
    is_outside_placement: bool,
    device: usize,
    unit: Option<u32>,
}

impl PluginDevices {
    /// The best `size` of the available tokens. The answer is only advice, and an error would fail
    /// the pod. So where no valid set is free this gives any set, and [`Self::bundle`] then names
    /// the rule that it breaks. `chosen` are the devices that the container has of other resources.
    pub(crate) fn preferred_ids(
        &self,
        resource: &str,
        available: &[String],
        required: &[String],
        size: u32,
        chosen: &[DeviceId],
    ) -> Vec<String> {
        if groups::is_resource(resource) {
            let ids = required.iter().chain(available).unique();
            return ids.take(size as usize).cloned().collect();
        }
        let tokens = self.tokens(resource);
        let Some(first) = tokens.first() else {
            return Vec::new();
        };

        // Beside the DRA driver, the plugin starts from the far end. The scheduler starts from the
        // near one, and may have given out devices of which the node has yet to hear.
        if self.view.settings.kubernetes.is_dra {
            let last_first = tokens.iter().rev().map(|token| &token.id);
            let free = last_first.filter(|id| available.contains(id));
            let ids = required.iter().chain(free).unique();
            return ids.take(size as usize).cloned().collect();
        }

        let candidate_ids: HashSet<&String> = available.iter().chain(required).collect();
        let candidates: Candidates<'_> = tokens
            .iter()
            .filter(|token| candidate_ids.contains(&token.id))
            .into_group_map_by(|token| token.device);
        let required_devices = tokens
            .iter()
            .filter(|token| required.contains(&token.id))
            .map(|token| self.device_of(token).id.clone())
            .collect_vec();

        // Several slots of one device count as one device to the placement.
        let counts_units = first.unit.is_some();
        let count = if counts_units {
            size
        } else {
            size.min(candidates.len().try_into().unwrap_or(size))
        };
        let request = Request::for_count(self.device_of(first).kind, count.max(1), counts_units);
        let offers = self.offers(&candidates);
        let placement = if self.is_for_nics(resource) {
            let offers = self.with_accelerators(resource, offers, count, chosen);
            self.place(&request, &offers, &required_devices)
        } else {
            self.place_near_nics(&request, &offers, required_devices, chosen)
        };

        let mut ranked = Vec::new();
        for of_device in candidates.values() {
            let required_first = of_device
                .iter()
                .sorted_by_key(|token| !required.contains(&token.id));
            for (position, &token) in required_first.enumerate() {
                let rank = Rank {
                    is_optional: !required.contains(&token.id),
                    earlier_slots: if counts_units { 0 } else { position },
                    is_outside_placement: !self.is_placed(token, &placement),
                    device: token.device,
                    unit: token.unit,
                };
                ranked.push((rank, token));
            }
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.truncate(size as usize);
        ranked.iter().map(|(_, token)| token.id.clone()).collect()
    }

    /// One offer for each of the inventory's devices.
    pub(super) fn offers(&self, candidates: &Candidates<'_>) -> Vec<Offer> {
        let mut offers = Vec::new();
        for (index, device) in self.view.inventory.devices.iter().enumerate() {
            offers.push(match candidates.get(&index) {
                Some(free) => self.offer_of(device, free),
                None => Offer::default(),
            });
        }
        offers
    }

    /// The best valid set of what is offered. It is empty if there is no valid set.
    pub(super) fn place(
        &self,
        request: &Request,
        offers: &[Offer],
        required: &[DeviceId],
    ) -> Vec<Held<'_>> {
        let wish = PlacementOptions {
            include: required,
            ..PlacementOptions::default()
        };
        match place::place(&self.view.inventory, offers, request, wish) {
            Ok(placement) => placement.held,
            Err(refusal) => {
                tracing::debug!("no valid set can be preferred: {refusal}");
                Vec::new()
            }
        }
    }

    fn offer_of(&self, device: &Device, free: &[&Token]) -> Offer {
        let free_units: Option<Vec<u32>> = free.iter().map(|token| token.unit).collect();
        let mut offer = Offer::idle(Units::all(device));
        offer.free = Units::of(device, free_units.as_deref());
        if let Division::Slots(slots) = self.view.settings.kubernetes.division(device) {
            offer.load = slots.saturating_sub(free.len().try_into().unwrap_or(slots));
        }
        offer
    }

    fn is_placed(&self, token: &Token, placement: &[Held<'_>]) -> bool {
        let device = self.device_of(token);
        placement
            .iter()
            .filter(|held| held.device.id == device.id)
            .any(|held| {
                token
                    .unit
                    .is_none_or(|unit| held.unit_indices().contains(&unit))
            })
    }
}
