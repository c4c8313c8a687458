//! Which devices the device plugin gives pods that start together, under a real kubelet.

use devagent_tests::*;
use itertools::Itertools;

use crate::kubernetes_plugin::{machine, pod, wait_for_shortage};

const GPU: &str = "nvidia.com/gpu";
const NIC: &str = "rdma/infiniband";

/// The PCIe root port of each device of this kind whose file is among `files`.
fn root_ports(devices: &[Value], kind: &str, files: &[String]) -> Vec<String> {
    devices
        .iter()
        .filter(|device| device["kind"] == kind)
        .filter(|device| files.iter().any(|file| device["nodes"][0] == *file))
        .map(|device| {
            device["pci_path"]
                .as_str()
                .unwrap()
                .split('/')
                .take(2)
                .join("/")
        })
        .sorted()
        .collect()
}

/// The kubelet's order of resources is random, so many pods are needed to see both.
#[test]
#[ignore = "needs a rig"]
fn a_pods_nics_are_beside_its_gpus_in_a_burst_of_unlike_pods() {
    let node = machine("h100", "");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let _agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable(GPU, 8);
    rig.wait_for_allocatable(NIC, 8 * 64);
    let devices = node.devices();

    for round in 0..3 {
        let sizes = [(1, 0), (1, 1), (1, 0), (2, 2), (1, 1), (1, 1), (1, 1)];
        let names = (0..sizes.len())
            .map(|number| format!("pod-{round}-{number}"))
            .collect_vec();
        let pods = names
            .iter()
            .zip(sizes)
            .map(|(name, (gpus, nics))| pod(name, json!({GPU: gpus, NIC: nics})));
        rig.apply(&json!({"apiVersion": "v1", "kind": "List", "items": pods.collect_vec()}));

        for (name, (gpu_count, nic_count)) in names.iter().zip(sizes) {
            let files = rig.nodes_in(name);
            let gpus = root_ports(&devices, "gpu", &files);
            assert_eq!(gpus.len(), gpu_count);
            if nic_count > 0 {
                assert_eq!(root_ports(&devices, "rdma", &files), gpus, "{name}");
            }
        }
        rig.ok("kubectl delete pods --all");
    }

    let mut nics = Vec::new();
    for name in ["first", "second", "third"] {
        nics.extend(root_ports(
            &devices,
            "rdma",
            &rig.start_pod(name, json!({NIC: 1})),
        ));
    }
    assert_eq!(nics.iter().unique().count(), 3, "{nics:?}");
}

#[test]
#[ignore = "needs a rig"]
fn a_pod_that_asks_for_a_group_of_cores_waits_for_one() {
    const CORE: &str = "aws.amazon.com/neuroncore";
    const GROUP: &str = "devagent.io/neuroncore-group-2";
    let node = machine("inf1.6xlarge", "[kubernetes]\nneuron_cores = true\n");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let _agent = rig.serve("--kubernetes plugin");
    node.ok("devagent cordon neuron2-3");
    rig.wait_for_allocatable(CORE, 8);
    rig.start_pod("first", json!({CORE: 3}));
    rig.start_pod("second", json!({CORE: 3}));

    // Two cores are free, on two devices.
    rig.wait_for_allocatable(GROUP, 0);
    rig.submit("hasty", json!({CORE: 2}));
    rig.wait_for_pod("hasty", "Failed");
    assert_has(
        &rig.ok("kubectl get pod hasty -o jsonpath={.status.message}"),
        &[&format!("ask for one {GROUP}")],
    );
    rig.submit("patient", json!({CORE: 2, GROUP: 1}));
    wait_for_shortage(&rig, "patient", GROUP);

    rig.ok("kubectl delete pod first");
    assert_eq!(rig.nodes_in("patient").len(), 1);
}
