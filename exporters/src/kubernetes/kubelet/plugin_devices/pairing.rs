//! Keeps a container's accelerators and NICs near each other.
//!
//! The kubelet asks for a container's resources one by one, in a random order. Whichever comes
//! second is placed near the first. NICs that come first are placed near the accelerators that the
//! container would get, if it went on to ask for its share of those.

use std::collections::HashSet;

use devagent_catalog::place::Offer;
use devagent_catalog::topology::Distance;
use devagent_catalog::{Device, DeviceId, Held, Request};
use itertools::Itertools;

use crate::kubernetes::kubelet::plugin_devices::PluginDevices;
use crate::kubernetes::kubelet::plugin_devices::preference::Candidates;
use crate::settings::kubernetes::MAX_TOKENS;

/// The load of a NIC that is down or has no free slot. It is above that of any other.
const UNAVAILABLE_LOAD: u32 = MAX_TOKENS;

/// The order of preference among accelerators. Compared field by field, and less is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// The sum of each NIC's distance to its nearest accelerator, once this one is included too.
    total: u32,
    /// The distance from this accelerator to its nearest NIC.
    nearest: Option<u32>,
    is_outside_placement: bool,
    load: u32,
}

impl PluginDevices {
    /// Marks, among the offers for `count` NICs, the accelerators that they should be near.
    pub(super) fn with_accelerators(
        &self,
        resource: &str,
        mut offers: Vec<Offer>,
        count: u32,
        chosen: &[DeviceId],
    ) -> Vec<Offer> {
        let mut accelerators = self.find_all(chosen);
        accelerators.retain(|device| !device.is_nic());
        if accelerators.is_empty() {
            accelerators = self.likely_accelerators(resource, &offers, count);
        }

        for (offer, device) in offers.iter_mut().zip(&self.view.inventory.devices) {
            offer.is_callers = accelerators.iter().any(|other| other.id == device.id);
        }
        offers
    }

    /// Places accelerators, of which one for each chosen NIC is as near to the NICs as a valid set
    /// allows. The others are placed as usual.
    pub(super) fn place_near_nics(
        &self,
        request: &Request,
        offers: &[Offer],
        mut included: Vec<DeviceId>,
        chosen: &[DeviceId],
    ) -> Vec<Held<'_>> {
        let mut nics = self.find_all(chosen);
        nics.retain(|device| device.is_nic());

        let mut placement = self.place(request, offers, &included);
        'pick: while included.len() < placement.len().min(nics.len()) {
            for device in self.nearest_first(offers, &nics, &included, &placement) {
                included.push(device.id.clone());
                if has_all(&placement, &included) {
                    continue 'pick;
                }

                let other = self.place(request, offers, &included);
                if has_all(&other, &included) {
                    placement = other;
                    continue 'pick;
                }
                included.pop();
            }
            break;
        }
        placement
    }

    /// The free accelerators that are not yet included, by their [`Rank`].
    fn nearest_first(
        &self,
        offers: &[Offer],
        nics: &[&Device],
        included: &[DeviceId],
        placement: &[Held<'_>],
    ) -> Vec<&Device> {
        let included_devices = self.find_all(included);
        let mut ranked = Vec::new();
        for (device, offer) in self.view.inventory.devices.iter().zip(offers) {
            if offer.free.is_empty() || included.contains(&device.id) {
                continue;
            }
            let together = [included_devices.as_slice(), &[device]].concat();
            let rank = Rank {
                total: nics
                    .iter()
                    .filter_map(|nic| self.least_distance(nic, &together))
                    .sum(),
                nearest: self.least_distance(device, nics),
                is_outside_placement: !placement.iter().any(|held| held.device.id == device.id),
                load: offer.load,
            };
            ranked.push((rank, device));
        }

        ranked.sort_by(|(a, _), (b, _)| a.cmp(b));
        ranked.into_iter().map(|(_, device)| device).collect()
    }

    /// The accelerators that would be placed for a container that takes the same share of them as
    /// it does of these NICs. Those beside busy NICs are avoided, so that pods with no accelerator
    /// still spread over the NICs.
    fn likely_accelerators(
        &self,
        resource: &str,
        nic_offers: &[Offer],
        count: u32,
    ) -> Vec<&Device> {
        let devices = &self.view.inventory.devices;
        let Some((accelerator_resource, free)) = self.most_free_accelerators(resource) else {
            return Vec::new();
        };
        let accelerators = self.device_indices(accelerator_resource);
        let nics = self.device_indices(resource);

        let mut offers = self.offers(&free);
        for &index in free.keys() {
            offers[index].load += self.load_of_nearest_nic(&devices[index], &nics, nic_offers);
        }

        // A grouping rule may not allow that share, so other sizes are tried after it.
        let share = (count as usize * accelerators.len()).div_ceil(nics.len());
        let share = share.clamp(1, free.len());
        let kind = devices[accelerators[0]].kind;
        for size in (share..=free.len()).chain((1..share).rev()) {
            let request = Request::for_count(kind, size.try_into().unwrap_or(u32::MAX), false);
            let placement = self.place(&request, &offers, &[]);
            if !placement.is_empty() {
                return placement.iter().map(|held| held.device).collect();
            }
        }
        Vec::new()
    }

    /// Of the accelerators that can go with these NICs, the resource with the most free devices,
    /// and its free tokens.
    fn most_free_accelerators(&self, nic_resource: &str) -> Option<(&str, Candidates<'_>)> {
        self.resources
            .keys()
            .filter(|resource| self.is_per_device(resource) && !self.is_for_nics(resource))
            .filter(|resource| self.is_vfio(resource) == self.is_vfio(nic_resource))
            .map(|resource| (resource.as_str(), self.free_tokens(resource)))
            .filter(|(_, free)| !free.is_empty())
            .max_by_key(|(_, free)| free.len())
    }

    fn free_tokens(&self, resource: &str) -> Candidates<'_> {
        let held_ids: HashSet<&String> = self
            .report
            .allocations
            .iter()
            .filter(|allocation| allocation.resource == resource)
            .map(|allocation| &allocation.id)
            .collect();
        self.tokens(resource)
            .iter()
            .filter(|token| token.is_offered && !held_ids.contains(&token.id))
            .into_group_map_by(|token| token.device)
    }

    /// Of NICs that are equally near, the least loaded counts.
    fn load_of_nearest_nic(&self, accelerator: &Device, nics: &[usize], offers: &[Offer]) -> u32 {
        let mut distances_and_loads = Vec::new();
        for &nic in nics {
            let load = if offers[nic].free.is_empty() {
                UNAVAILABLE_LOAD
            } else {
                offers[nic].load
            };
            let distance = self.distance(accelerator, &self.view.inventory.devices[nic]);
            distances_and_loads.push((distance, load));
        }
        distances_and_loads
            .iter()
            .min()
            .map_or(0, |&(_, load)| load)
    }

    fn device_indices(&self, resource: &str) -> Vec<usize> {
        let indices = self.tokens(resource).iter().map(|token| token.device);
        indices.dedup().collect()
    }

    fn find_all(&self, ids: &[DeviceId]) -> Vec<&Device> {
        let devices = self.view.inventory.devices.iter();
        devices.filter(|device| ids.contains(&device.id)).collect()
    }

    fn distance(&self, a: &Device, b: &Device) -> u32 {
        Distance::between(&self.view.inventory.node, a, b).cost()
    }

    fn least_distance(&self, device: &Device, others: &[&Device]) -> Option<u32> {
        others
            .iter()
            .map(|other| self.distance(device, other))
            .min()
    }
}

fn has_all(placement: &[Held<'_>], ids: &[DeviceId]) -> bool {
    ids.iter()
        .all(|id| placement.iter().any(|held| held.device.id == *id))
}
