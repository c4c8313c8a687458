use std::sync::Arc;

use devagent_catalog::topology::Distance;
use devagent_catalog::{Inventory, Owner, VfioGroup};
use itertools::Itertools;
use proptest::prelude::*;
use proptest::sample::{Index, subsequence};

use super::allocate::AllocationError;
use super::*;
use crate::settings::Settings;
use crate::settings::kubernetes::{ResourceName, VfioResource};
use crate::testing::{inventory_of, seeded};

const GPU: &str = "amd.com/gpu";
const NIC: &str = "rdma/roce";
const NEURON: &str = "aws.amazon.com/neuron";

/// `held` has the resource and the id of each token that a pod holds.
fn devices_of(machine: &str, slots: Option<u32>, held: &[(&str, &str)]) -> PluginDevices {
    let mut inventory = inventory_of(machine);
    for device in &mut inventory.devices {
        device.policy.slots = slots;
    }
    devices_with(inventory, Settings::default(), held)
}

fn devices_with(
    mut inventory: Inventory,
    settings: Settings,
    held: &[(&str, &str)],
) -> PluginDevices {
    for device in &mut inventory.devices {
        device.policy.owner = Owner::Kubernetes;
    }
    let view = View {
        inventory: inventory.into(),
        occupancy: Arc::default(),
        settings: settings.into(),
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
fn a_claim_takes_one_slot_of_a_shared_device_and_the_whole_of_any_other() {
    let inventory = inventory_of("h100");
    let [gpu, nic] = [0, 8].map(|index| inventory.devices[index].id.to_string());
    let second_slot = format!("{nic}::1");
    let claims = [&gpu, &nic, &nic, &second_slot].map(|id| ("devagent.io", id.as_str()));

    let devices = devices_of("h100", None, &claims);
    assert_eq!(offered_ids(&devices, "rdma/infiniband").len(), 510);
    assert_eq!(offered_ids(&devices, "nvidia.com/gpu").len(), 7);
    let reasons = devices.report.withheld.iter().map(|(_, why)| why);
    assert_eq!(
        reasons.collect_vec(),
        ["nvidia.com/gpu is withheld: pod ns/pod still has it through a DRA claim"]
    );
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
        let count = size.try_into().unwrap();
        let preferred = devices.preferred_ids(GPU, &available, required, count, &[]);
        prop_assert_eq!(preferred.iter().unique().count(), size);
        prop_assert!(preferred.contains(&required[0]));
        prop_assert!(preferred.iter().all(|id| available.contains(id)));
    });
}

#[test]
fn a_slot_that_a_pod_holds_under_another_number_takes_the_place_of_a_free_one() {
    let first_gpu = |slots: u32, held: &[&str]| {
        let ids = held
            .iter()
            .map(|slot| format!("0000:18:00.0{slot}"))
            .collect_vec();
        let held = ids.iter().map(|id| (GPU, id.as_str())).collect_vec();
        offered_ids(&devices_of("mi300x", Some(slots), &held), GPU)
            .iter()
            .filter_map(|id| id.strip_prefix("0000:18:00.0"))
            .join(",")
    };
    assert_eq!(first_gpu(3, &["::0"]), ",::1,::0");
    assert_eq!(first_gpu(3, &["::0", "::2", "::7"]), "::7,::0,::2");
    assert_eq!(first_gpu(1, &["::0"]), "::0");

    // With more pods than slots, the next to end must not make room for another.
    assert_eq!(first_gpu(2, &["::0", "::1", "::2"]), "");
}

#[test]
fn a_slot_keeps_its_id_after_its_pod_has_ended() {
    let (zero, five) = ("0000:18:00.0::0", "0000:18:00.0::5");
    let earlier = devices_of("mi300x", Some(2), &[(GPU, zero)]);
    let second_id = |slots: u32, held: &[(&str, &str)]| {
        let mut devices = devices_of("mi300x", Some(slots), held);
        devices.keep_slot_ids_of(&earlier);
        offered_ids(&devices, GPU).remove(1)
    };
    assert_eq!(second_id(2, &[]), zero);
    assert_eq!(second_id(2, &[(GPU, five)]), five);
    assert_eq!(second_id(3, &[]), "0000:18:00.0::1");
}

#[test]
fn cores_form_groups_within_a_device_and_of_whole_devices() {
    const CORE: &str = "aws.amazon.com/neuroncore";
    let mut settings = Settings::default();
    settings.kubernetes.neuron_cores = true;
    let idle = devices_with(inventory_of("inf1.6xlarge"), settings.clone(), &[]);
    let all = offered_ids(&idle, CORE);

    let held = [(CORE, all[5].as_str())];
    let devices = devices_with(inventory_of("inf1.6xlarge"), settings, &held);
    let counts = [2, 3, 4, 8, 12]
        .map(|size| offered_ids(&devices, &format!("devagent.io/neuroncore-group-{size}")).len());
    assert_eq!(counts, [7, 3, 3, 1, 0]);
}

/// Allocates two resources in this order, as the kubelet does, and returns the devices of each.
fn admit(devices: &PluginDevices, requests: [(&str, u32); 2]) -> [Vec<DeviceId>; 2] {
    let mut chosen = Vec::new();
    requests.map(|(resource, size)| {
        let mut available = offered_ids(devices, resource);
        available.retain(|id| !devices.report.allocations.iter().any(|held| held.id == *id));
        let ids = devices.preferred_ids(resource, &available, &[], size, &chosen);
        assert!(devices.bundle(resource, &ids).is_ok());
        chosen = devices.chosen_devices(resource, &ids);
        chosen.clone()
    })
}

/// Whether each of the smaller set's devices has one of the other's as near as the node has any.
fn are_paired(inventory: &Inventory, sets: &[Vec<DeviceId>; 2]) -> bool {
    let (few, many) = sets
        .iter()
        .sorted_by_key(|set| set.len())
        .collect_tuple()
        .unwrap();
    few.iter().all(|id| {
        let device = inventory.device(id).unwrap();
        let nearest = inventory
            .devices
            .iter()
            .filter(|other| other.is_nic() != device.is_nic())
            .min_set_by_key(|other| Distance::between(&inventory.node, device, other).cost());
        nearest.iter().any(|other| many.contains(&other.id))
    })
}

#[test]
fn accelerators_and_nics_are_paired_whichever_comes_first() {
    let all = offered_ids(&devices_of("mi300x", None, &[]), GPU);
    proptest!(seeded(), |(busy in subsequence(all, 0..5), gpus in 1..4_u32, nics in 1..4_u32)| {
        let held = busy.iter().map(|id| (GPU, id.as_str())).collect_vec();
        let devices = devices_of("mi300x", None, &held);
        for order in [[(GPU, gpus), (NIC, nics)], [(NIC, nics), (GPU, gpus)]] {
            prop_assert!(are_paired(&devices.view.inventory, &admit(&devices, order)));
        }
    });

    const EFA: &str = "vpc.amazonaws.com/efa";
    let all = offered_ids(&trainium(&[]), NEURON);
    let devices = trainium(&[(NEURON, &all[1]), (NEURON, &all[6])]);
    for order in [[(NEURON, 4), (EFA, 2)], [(EFA, 2), (NEURON, 4)]] {
        assert!(are_paired(&devices.view.inventory, &admit(&devices, order)));
    }
}

#[test]
fn an_iommu_group_keeps_the_id_of_kubevirts_plugin_and_yields_to_an_unknown_one() {
    const FOR_MACHINES: &str = "example.com/vm";
    let mut inventory = inventory_of("lab");
    let card = &mut inventory.devices[1];
    card.vfio_group = Some(VfioGroup {
        number: 11,
        members: card.pci.into_iter().collect(),
        obstacle: None,
    });
    let id = card.id.to_string();
    let mut settings = Settings::default();
    settings.kubernetes.vfio.push(VfioResource {
        name: ResourceName(FOR_MACHINES.to_owned()),
        selector: "gpu".to_owned(),
    });

    let offered = |settings: &Settings, held: &[(&str, &str)]| {
        offered_ids(
            &devices_with(inventory.clone(), settings.clone(), held),
            FOR_MACHINES,
        )
        .join(",")
    };
    assert_eq!(offered(&settings, &[]), id);
    assert_eq!(offered(&settings, &[(FOR_MACHINES, "11")]), "11");
    assert_eq!(offered(&settings, &[(FOR_MACHINES, "12")]), "");
    assert_eq!(offered(&settings, &[("nvidia.com/gpu", "0")]), "");
    assert_eq!(offered(&settings, &[("example.com/other", &id)]), "");
    assert_eq!(offered(&Settings::default(), &[]), "");

    settings.kubernetes.is_dra = true;
    assert_eq!(offered(&settings, &[]), "");
}
