//! What is on offer to the kubelet, as a plain function of the inventory and of what pods hold.
//!
//! The kubelet counts tokens. A token is a device, one slot of a shared device (`ID::2`), one unit (`ID::core1`), one
//! slot of a pool of NICs, or one of the [groups] that are free.

use std::collections::{BTreeMap, HashSet};

use devagent_catalog::place::{self, Offer, Units, Wish};
use devagent_catalog::{Device, Held, Owner, Preferences, Request, text};
use itertools::Itertools;

use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::groups;
use crate::kubernetes::source::{PodHold, PodReport, View};
use crate::settings::kubernetes::MOST_TOKENS;
use crate::shared::bundle::Bundle;
use crate::shared::resources::{Division, NIC_SLOTS, runtime_objection};

#[derive(Clone, Debug)]
pub struct Token {
    pub id: String,
    /// Its place in the inventory.
    pub device: usize,
    unit: Option<u32>,
    pub is_offered: bool,
}

#[derive(Debug)]
pub struct PluginDevices {
    pub(crate) view: View,
    pub(crate) resources: BTreeMap<String, Vec<Token>>,
    /// The NICs that any token of each pool gives, by their places in the inventory.
    pools: BTreeMap<String, Vec<usize>>,
    pub report: PodReport,
}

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
    pub fn new(view: &View, claims: &[PodAllocation]) -> Self {
        let View { inventory, occupancy, settings, generation } = view;
        let mut resources = BTreeMap::<String, Vec<Token>>::new();
        let mut report = PodReport { generation: *generation, allocations: claims.to_vec(), ..PodReport::default() };
        let mut pools = BTreeMap::<String, Vec<usize>>::new();
        let mut pool_tokens = BTreeMap::<String, Vec<Token>>::new();
        let unmatched_claims =
            claims.iter().filter(|claim| !inventory.devices.iter().any(|device| claim.is_for(device))).collect_vec();
        let served = inventory.devices.iter().filter(|device| device.serves(Owner::Kubernetes)).collect_vec();
        for (index, device) in inventory.devices.iter().enumerate() {
            let resource = settings.kubernetes.resource(device, &served);
            let division = settings.kubernetes.division(device);
            let own = claims.iter().filter(|claim| claim.is_for(device)).collect_vec();
            report.holds.extend(holds(device, division, &own));
            let possible =
                if unmatched_claims.is_empty() { Vec::new() } else { settings.kubernetes.possible_resources(device) };
            let rival = unmatched_claims.iter().find(|claim| possible.contains(&claim.resource));
            report.possible_holds.extend(rival.map(|claim| (device.id.clone(), claim.pod.clone())));
            let is_free = device.usable() && occupancy.is_free_for(device, Owner::Kubernetes);
            if let Some(pool) =
                settings.kubernetes.pool_of(device, inventory).filter(|_| device.serves(Owner::Kubernetes))
            {
                let of_pool =
                    claims.iter().filter(|claim| claim.resource == pool.name.0 && !claim.is_for(device)).collect_vec();
                report.holds.extend(holds(device, Division::Slots(NIC_SLOTS), &of_pool));
                pools.entry(pool.name.0.clone()).or_default().push(index);
                let slots = pool.slots.map_or(NIC_SLOTS, |slots| MOST_TOKENS.min(slots.get().into()));
                let token = |slot: u32| Token { id: slot.to_string(), device: index, unit: None, is_offered: false };
                let tokens = pool_tokens.entry(pool.name.0.clone()).or_insert_with(|| (0..slots).map(token).collect());
                tokens.iter_mut().for_each(|token| token.is_offered |= is_free);
                continue;
            }
            // Until its driver has answered, a partition's profile, and so its resource, is unknown.
            let is_unnamed = device.partition.is_some() && device.health().awaits_first_answer;
            if is_unnamed || device.is_passed_over(served.iter().copied()) {
                continue;
            }
            // A device that no driver has set up may turn out to be several, under other ids and names.
            if !device.serves(Owner::Kubernetes) || (device.nodes.is_empty() && own.is_empty()) {
                continue;
            }
            let (Division::Slots(count) | Division::Units(count)) = division;
            if resources.entry(resource.clone()).or_default().len() + count as usize > MOST_TOKENS as usize {
                let why =
                    format!("{resource} is withheld: its devices times slots would pass {MOST_TOKENS}; lower `slots`");
                report.withheld.push((device.id.clone(), why));
                continue;
            }
            // A device keeps the id under which a pod already holds it.
            let stem = own
                .first()
                .map(|claim| claim.parts().0.to_owned())
                .or_else(|| device.vendor_id())
                .unwrap_or_else(|| device.id.to_string());
            let ids = match division {
                Division::Units(units) => {
                    (0..units).map(|unit| (format!("{stem}::core{unit}"), Some(unit))).collect_vec()
                }
                Division::Slots(slots) => (0..slots)
                    .map(|slot| (if slot == 0 { stem.clone() } else { format!("{stem}::{slot}") }, None))
                    .collect(),
            };
            // The kubelet guards only the tokens that it knows by this name and id.
            let unguarded =
                own.iter().find(|claim| claim.resource != resource || ids.iter().all(|(id, _)| *id != claim.id));
            let is_shared_nic = device.is_nic() && ids.len() > 1;
            let obstacle = unguarded.or(rival.filter(|_| !is_shared_nic));
            report.withheld.extend(obstacle.map(|claim| {
                let PodAllocation { pod, resource: held, id, .. } = claim;
                (device.id.clone(), format!("{resource} is withheld: pod {pod} holds {held} under the id {id:?}, which devagent does not offer; drain the node"))
            }));
            let is_offered = is_free && obstacle.is_none();
            resources.entry(resource).or_default().extend(ids.into_iter().map(|(id, unit)| Token {
                id,
                device: index,
                unit,
                is_offered,
            }));
        }
        resources.extend(pool_tokens);
        let mut devices = Self { view: view.clone(), resources, pools, report };
        devices.add_groups(claims);
        devices
    }

    fn add_groups(&mut self, claims: &[PodAllocation]) {
        let devices = &self.view.inventory.devices;
        let whole = self.resources.values().flatten().filter(|token| token.unit.is_none());
        let grouped = whole.filter(|token| groups::has_rule(&devices[token.device])).cloned().collect_vec();
        let Some(first) = grouped.first() else { return };
        let all = grouped.iter().map(|token| &devices[token.device]).collect_vec();
        let offered = grouped.iter().filter(|token| token.is_offered).map(|token| &devices[token.device]);
        let free = offered.filter(|device| self.report.holds.iter().all(|hold| hold.device != device.id)).collect_vec();

        for (resource, ids) in groups::resources(&all, &free, claims) {
            let token = |(id, is_offered)| Token { id, device: first.device, unit: None, is_offered };
            self.resources.insert(resource, ids.into_iter().map(token).collect());
        }
    }

    /// Offers the same groups as `earlier`.
    pub(crate) fn keep_groups_of(&mut self, earlier: &Self) {
        for (resource, tokens) in self.resources.iter_mut().filter(|(resource, _)| groups::is_resource(resource)) {
            for (token, before) in tokens.iter_mut().zip(earlier.tokens(resource)) {
                token.is_offered = before.is_offered;
            }
        }
    }

    /// Whether each token of a resource stands for one device, or a part of one.
    pub(crate) fn is_of_one_device(&self, resource: &str) -> bool {
        !self.pools.contains_key(resource) && !groups::is_resource(resource)
    }

    pub fn tokens(&self, resource: &str) -> &[Token] {
        self.resources.get(resource).map_or(&[], Vec::as_slice)
    }

    /// The best `size` of the available tokens. It is only advice, and an error would fail the pod, so where no valid set
    /// is free this gives any, and [`Self::bundle`] then names the rule.
    pub(crate) fn prefer(&self, resource: &str, available: &[String], required: &[String], size: u32) -> Vec<String> {
        if groups::is_resource(resource) {
            return required.iter().chain(available).unique().take(size as usize).cloned().collect();
        }
        let (tokens, on_hand): (_, HashSet<&String>) =
            (self.tokens(resource), available.iter().chain(required).collect());
        let by_device =
            tokens.iter().filter(|token| on_hand.contains(&token.id)).into_group_map_by(|token| token.device);
        let Some(sample) = tokens.first() else { return Vec::new() };
        let offer = |(index, device): (usize, &Device)| {
            let Some(free) = by_device.get(&index) else { return Offer::default() };
            let units: Option<Vec<u32>> = free.iter().map(|token| token.unit).collect();
            let mut offer = Offer::idle(Units::all(device));
            offer.free = Units::of(device, units.as_deref());
            if let Division::Slots(slots) = self.view.settings.kubernetes.division(device) {
                offer.load = slots.saturating_sub(free.len().try_into().unwrap_or(slots));
            }
            offer
        };
        let devices = &self.view.inventory.devices;
        let offers = devices.iter().enumerate().map(offer).collect_vec();
        let include = tokens
            .iter()
            .filter(|token| required.contains(&token.id))
            .map(|token| devices[token.device].id.clone())
            .collect_vec();
        let is_units = sample.unit.is_some();
        let distinct = if is_units { size } else { size.min(by_device.len().try_into().unwrap_or(size)) };
        let request = Request::for_count(devices[sample.device].kind, distinct.max(1), is_units);
        let held = place::place(&self.view.inventory, &offers, &request, Wish { include: &include, ..Wish::default() })
            .map(|placement| placement.held);
        let is_chosen = |token: &Token| {
            let mut held = held.iter().flatten().filter(|held| held.device.id == devices[token.device].id);
            held.any(|held| token.unit.is_none_or(|unit| held.unit_indices().contains(&unit)))
        };
        // One slot of each device comes before a second of any.
        let ranked = by_device.values().flat_map(|tokens| {
            let tokens = tokens.iter().sorted_by_key(|token| !required.contains(&token.id));
            tokens.enumerate().map(|(round, token)| {
                (
                    (
                        !required.contains(&token.id),
                        if is_units { 0 } else { round },
                        !is_chosen(token),
                        token.device,
                        token.unit,
                    ),
                    token,
                )
            })
        });
        ranked.sorted_by_key(|(rank, _)| *rank).take(size as usize).map(|(_, token)| token.id.clone()).collect()
    }

    /// What a container gets for these tokens. It depends on nothing else, so it is the same after any restart.
    pub(crate) fn bundle(&self, resource: &str, ids: &[String]) -> Result<Bundle, AllocationError> {
        let find = |id: &String| {
            self.tokens(resource)
                .iter()
                .find(|token| token.id == *id)
                .ok_or_else(|| AllocationError::UnknownId { resource: resource.to_owned(), id: id.clone() })
        };
        let tokens: Vec<&Token> = ids.iter().map(find).try_collect()?;
        if groups::is_resource(resource) {
            return Ok(Bundle::default());
        }
        let by_device =
            tokens.into_iter().into_group_map_by(|token| token.device).into_iter().sorted_by_key(|(device, _)| *device);
        let held = by_device.map(|(device, tokens)| Held {
            device: &self.view.inventory.devices[device],
            units: tokens.iter().map(|token| token.unit).sorted().collect(),
        });
        let of_pool = |nics: &Vec<usize>| {
            nics.iter()
                .map(|&nic| Held::whole(&self.view.inventory.devices[nic]))
                .filter(|held| held.device.usable() && self.view.occupancy.is_free_for(held.device, Owner::Kubernetes))
                .collect_vec()
        };
        let held = self.pools.get(resource).map_or_else(|| held.collect_vec(), of_pool);
        // The kubelet may not have had the newest list yet.
        for Held { device, .. } in &held {
            if let Some(obstacle) = self.view.occupancy.obstacles(device, Owner::Kubernetes).first() {
                return Err(AllocationError::Occupied { device: device.name.clone(), obstacle: obstacle.to_string() });
            }
        }
        if let Some(rule) = broken_unit_rule(&held).or_else(|| runtime_objection(&held)) {
            return Err(AllocationError::BrokenRule(rule));
        }
        Ok(Bundle::new(
            &self.view.inventory,
            &held,
            self.view.settings.containers.driver_files,
            &Preferences::default(),
        ))
    }
}

pub(crate) fn broken_unit_rule(held: &[Held<'_>]) -> Option<String> {
    let is_valid = match held {
        [one] => one.unit_indices().iter().tuple_windows().all(|(a, b)| a + 1 == *b),
        several => several.iter().all(Held::is_whole),
    };
    let cores = held.iter().map(|held| format!("{} of {}", held.unit_indices().iter().join(","), held.device.name));
    (!is_valid).then(|| {
        format!(
            "cores {} break the grouping rule: cores are consecutive in one device, or whole devices",
            text::listed(cores, "and")
        )
    })
}

fn holds(device: &Device, division: Division, claims: &[&PodAllocation]) -> Vec<PodHold> {
    let by_pod = claims.iter().into_group_map_by(|claim| &claim.pod).into_iter().sorted_by_key(|(pod, _)| *pod);
    let hold = |(pod, claims): (&String, Vec<&&PodAllocation>)| PodHold {
        pod: pod.clone(),
        container: claims.iter().map(|claim| claim.container.clone()).find(|name| !name.is_empty()),
        device: device.id.clone(),
        units: claims.iter().map(|claim| claim.parts().1.strip_prefix("core")?.parse().ok()).unique().collect(),
        shared: matches!(division, Division::Slots(2..)),
    };
    by_pod.map(hold).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::{inventory_of, seeded};

    const GPU: &str = "amd.com/gpu";

    fn offered(machine: &str, slots: Option<u32>, claims: &[(&str, &str)]) -> PluginDevices {
        let mut inventory = inventory_of(machine);
        for device in &mut inventory.devices {
            device.policy.owner = Owner::Kubernetes;
            device.policy.slots = slots;
        }
        let claim = |&(resource, id): &(&str, &str)| PodAllocation {
            pod: "ns/pod".to_owned(),
            resource: resource.to_owned(),
            id: id.to_owned(),
            container: "main".to_owned(),
        };
        let view =
            View { inventory: inventory.into(), occupancy: Arc::default(), settings: Arc::default(), generation: 1 };
        PluginDevices::new(&view, &claims.iter().map(claim).collect_vec())
    }

    fn ids(devices: &PluginDevices, resource: &str) -> Vec<String> {
        devices.tokens(resource).iter().filter(|token| token.is_offered).map(|token| token.id.clone()).collect()
    }

    #[test]
    fn a_device_has_a_token_for_each_slot() {
        assert_eq!(
            ids(&offered("mi300x", Some(2), &[]), GPU)[..3],
            ["0000:18:00.0", "0000:18:00.0::1", "0000:3a:00.0"]
        );
        assert_eq!(ids(&offered("mi300x", None, &[]), "rdma/roce").len(), 8 * 64);
    }

    #[test]
    fn an_id_of_another_plugin_withholds_its_resource_alone() {
        let devices = offered("mi300x", None, &[(GPU, "card7")]);
        assert_eq!([ids(&devices, GPU).len(), ids(&devices, "rdma/roce").len()], [0, 512]);
        assert_eq!(devices.report.withheld.len(), 8);

        let devices = offered("mi300x", None, &[(GPU, "0000:3a:00.0")]);
        assert_eq!(ids(&devices, GPU).len(), 8);
        assert_eq!(devices.report.holds[0].device.as_str(), "gpu-0000-3a-00-0");
    }

    #[test]
    fn a_claim_of_the_vendors_dra_driver_withholds_its_family_alone() {
        for (driver, gpus) in [("gpu.amd.com", 0), ("gpu.nvidia.com", 8), ("dra.net", 8)] {
            let devices = offered("mi300x", None, &[(driver, "gpu-1-128")]);
            assert_eq!([ids(&devices, GPU).len(), ids(&devices, "rdma/roce").len()], [gpus, 512], "{driver}");
            assert_eq!(devices.report.possible_holds.len(), 8 - gpus);
        }
    }

    #[test]
    fn an_allocation_that_breaks_a_rule_or_names_nothing_is_refused() {
        let resource = "aws.amazon.com/neuron";
        let devices = offered("trn1.32xlarge", None, &[]);
        let all = ids(&devices, resource);
        assert!(devices.bundle(resource, &all[4..8]).is_ok());
        assert!(matches!(devices.bundle(resource, &all[3..7]), Err(AllocationError::BrokenRule(_))));
        assert!(matches!(devices.bundle(resource, &["x".to_owned()]), Err(AllocationError::UnknownId { .. })));
    }

    #[test]
    fn a_group_is_offered_only_while_one_is_free() {
        let neuron = "aws.amazon.com/neuron";
        let all = ids(&offered("trn1.32xlarge", None, &[]), neuron);
        let counts = |claims: &[(&str, &str)]| {
            let devices = offered("trn1.32xlarge", None, claims);
            [4, 8].map(|size| ids(&devices, &format!("devagent.io/neuron-group-{size}")).len())
        };
        assert_eq!(counts(&[]), [4, 2]);
        assert_eq!(counts(&[1, 5].map(|at| (neuron, all[at].as_str()))), [2, 1]);
        let scattered = [1, 5, 9, 13].map(|at| (neuron, all[at].as_str()));
        assert_eq!(counts(&scattered), [0, 0]);
        // The scheduler takes what a pod holds off the count, so that token stays.
        assert_eq!(counts(&[&scattered[..], &[("devagent.io/neuron-group-4", "2")]].concat()), [1, 0]);
    }

    #[test]
    fn a_pod_that_has_just_taken_the_last_group_can_still_take_its_token() {
        let (neuron, group) = ("aws.amazon.com/neuron", "devagent.io/neuron-group-8");
        let all = ids(&offered("trn1.32xlarge", None, &[]), neuron);
        let claims = all.iter().map(|id| (neuron, id.as_str())).collect_vec();
        let mut after = offered("trn1.32xlarge", None, &claims);
        assert_eq!(ids(&after, group).len(), 0);
        after.keep_groups_of(&offered("trn1.32xlarge", None, &claims[..8]));
        assert_eq!(ids(&after, group).len(), 1);
    }

    #[test]
    fn a_preference_is_of_the_right_size_and_has_what_is_required() {
        let devices = offered("mi300x", Some(3), &[]);
        proptest!(seeded(), |(available in prop::sample::subsequence(ids(&devices, GPU), 1..24), size: prop::sample::Index)| {
            let size = size.index(available.len()) + 1;
            let required = &available[available.len() - 1..];
            let preferred = devices.prefer(GPU, &available, required, size.try_into().unwrap());
            prop_assert_eq!(preferred.iter().unique().count(), size);
            prop_assert!(preferred.contains(&required[0]) && preferred.iter().all(|id| available.contains(id)));
        });
    }
}
