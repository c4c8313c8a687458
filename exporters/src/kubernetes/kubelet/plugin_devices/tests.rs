use std::sync::Arc;

use devagent_catalog::Owner;
use itertools::Itertools;
use proptest::prelude::*;
use proptest::sample::{Index, subsequence};

use super::allocate::AllocationError;
use super::*;
use crate::testing::{inventory_of, seeded};

const GPU: &str = "amd.com/gpu";
const NIC: &str = "rdma/roce";
const NEURON: &str = "aws.amazon.com/neuron";

/// `held` has the resource and the id of each token that a pod holds.
fn devices_of(machine: &str, slots: Option<u32>, held: &[(&str, &str)]) -> PluginDevices {
    let mut inventory = inventory_of(machine);
    for device in &mut inventory.devices {
        device.policy.owner = Owner::Kubernetes;
        device.policy.slots = slots;
    }
    let view = View {
        inventory: inventory.into(),
        occupancy: Arc::default(),
        settings: Arc::default(),
        generation: 1,
    };

    let allocations = held
        .iter()
        .map(|&(resource, id)| PodAllocation {
            pod: "ns/pod".to_owned(),
            resource: resource.to_owned(),
            id: id.to_owned(),
            container: "main".to_owned(),
        })
        .collect_vec();
    PluginDevices::new(&view, &allocations)
}

fn trainium(held: &[(&str, &str)]) -> PluginDevices {
    devices_of("trn1.32xlarge", None, held)
}

fn offered_ids(devices: &PluginDevices, resource: &str) -> Vec<String> {
    devices
        .tokens(resource)
        .iter()
        .filter(|token| token.is_offered)
        .map(|token| token.id.clone())
        .collect()
}

/// How many groups of 4 and of 8 are offered.
fn offered_groups(held: &[(&str, &str)]) -> [usize; 2] {
    let devices = trainium(held);
    [4, 8].map(|size| offered_ids(&devices, &format!("devagent.io/neuron-group-{size}")).len())
}

#[test]
fn a_device_has_a_token_for_each_slot() {
    let devices = devices_of("mi300x", Some(2), &[]);
    assert_eq!(
        offered_ids(&devices, GPU)[..3],
        ["0000:18:00.0", "0000:18:00.0::1", "0000:3a:00.0"]
    );

    let devices = devices_of("mi300x", None, &[]);
    assert_eq!(offered_ids(&devices, NIC).len(), 8 * 64);
}

#[test]
fn an_id_of_another_plugin_withholds_its_resource_alone() {
    let devices = devices_of("mi300x", None, &[(GPU, "card7")]);
    assert_eq!(offered_ids(&devices, GPU).len(), 0);
    assert_eq!(offered_ids(&devices, NIC).len(), 512);
    assert_eq!(devices.report.withheld.len(), 8);

    let devices = devices_of("mi300x", None, &[(GPU, "0000:3a:00.0")]);
    assert_eq!(offered_ids(&devices, GPU).len(), 8);
    assert_eq!(devices.report.holds[0].device.as_str(), "gpu-0000-3a-00-0");
}

#[test]
fn a_claim_of_the_vendors_dra_driver_withholds_its_family_alone() {
    for (driver, gpus) in [("gpu.amd.com", 0), ("gpu.nvidia.com", 8), ("dra.net", 8)] {
        let devices = devices_of("mi300x", None, &[(driver, "gpu-1-128")]);
        assert_eq!(offered_ids(&devices, GPU).len(), gpus, "{driver}");
        assert_eq!(offered_ids(&devices, NIC).len(), 512, "{driver}");
        assert_eq!(devices.report.possible_holds.len(), 8 - gpus);
    }
}

#[test]
fn an_allocation_that_breaks_a_rule_or_names_nothing_is_refused() {
    let devices = trainium(&[]);
    let all = offered_ids(&devices, NEURON);
    assert!(devices.bundle(NEURON, &all[4..8]).is_ok());
    assert!(matches!(
        devices.bundle(NEURON, &all[3..7]),
        Err(AllocationError::BrokenRule(_))
    ));
    assert!(matches!(
        devices.bundle(NEURON, &["x".to_owned()]),
        Err(AllocationError::UnknownId { .. })
    ));
}

#[test]
fn a_group_is_offered_only_while_one_is_free() {
    let all = offered_ids(&trainium(&[]), NEURON);
    assert_eq!(offered_groups(&[]), [4, 2]);

    let mut held = [1, 5, 9, 13]
        .map(|index| (NEURON, all[index].as_str()))
        .to_vec();
    assert_eq!(offered_groups(&held[..2]), [2, 1]);
    assert_eq!(offered_groups(&held), [0, 0]);

    // The scheduler takes what a pod holds off the count, so that token stays.
    held.push(("devagent.io/neuron-group-4", "2"));
    assert_eq!(offered_groups(&held), [1, 0]);
}

#[test]
fn a_pod_that_has_just_taken_the_last_group_can_still_take_its_token() {
    let group = "devagent.io/neuron-group-8";
    let all = offered_ids(&trainium(&[]), NEURON);
    let held = all.iter().map(|id| (NEURON, id.as_str())).collect_vec();

    let mut after = trainium(&held);
    assert_eq!(offered_ids(&after, group).len(), 0);
    after.keep_groups_of(&trainium(&held[..8]));
    assert_eq!(offered_ids(&after, group).len(), 1);
}

#[test]
fn a_preference_is_of_the_right_size_and_has_what_is_required() {
    let devices = devices_of("mi300x", Some(3), &[]);
    let all = offered_ids(&devices, GPU);
    proptest!(seeded(), |(available in subsequence(all, 1..24), size: Index)| {
        let size = size.index(available.len()) + 1;
        let required = &available[available.len() - 1..];
        let preferred = devices.preferred_ids(GPU, &available, required, size.try_into().unwrap());
        prop_assert_eq!(preferred.iter().unique().count(), size);
        prop_assert!(preferred.contains(&required[0]));
        prop_assert!(preferred.iter().all(|id| available.contains(id)));
    });
}
