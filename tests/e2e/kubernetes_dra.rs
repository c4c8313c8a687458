//! The DRA driver and the Node's labels, under a real API server, scheduler and kubelet.

use devagent_tests::*;
use itertools::Itertools;

use crate::kubernetes_plugin::{assert_aligned_four, machine};

const DRA: &str = "--kubernetes dra";

/// Only the DeviceClasses and the claims' templates of the shipped manifest.
pub fn add_classes(rig: &Rig<'_>) {
    let manifest =
        std::fs::read_to_string(checkout().join("packaging/kubernetes/devagent-dra.yaml")).unwrap();
    rig.node.write(
        "classes.yaml",
        manifest
            .split("\n---\n")
            .filter(|object| object.contains("apiVersion: resource.k8s.io/"))
            .join("\n---\n"),
    );
    rig.ok("kubectl apply -f classes.yaml");
}

pub fn run_example(rig: &Rig<'_>, name: &str) -> Vec<String> {
    rig.ok(&format!(
        "sed 's,image: busybox,image: localhost/busybox:rig,' \
         $CHECKOUT/packaging/kubernetes/examples/{name}.yaml | kubectl apply -f -"
    ));
    rig.nodes_in(name)
}

pub fn slices(rig: &Rig<'_>) -> Vec<Value> {
    rig.json("kubectl get resourceslices -o json")["items"]
        .as_array()
        .unwrap()
        .clone()
}

fn sizes(rig: &Rig<'_>) -> Vec<usize> {
    slices(rig)
        .iter()
        .map(|slice| slice["spec"]["devices"].as_array().map_or(0, Vec::len))
        .collect()
}

#[test]
#[ignore = "needs a rig"]
fn the_scheduler_pairs_a_gpu_with_its_nic() {
    let node = machine("h100", "");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    add_classes(&rig);
    let _agent = rig.serve(DRA);
    // The first GPU and the first NIC that are left do not share a root.
    node.ok("devagent cordon gpu0; devagent cordon mlx5_1");
    wait_for([14], || sizes(&rig));
    let gpu = slices(&rig)[0]["spec"]["devices"][0].clone();
    assert_eq!(
        gpu["attributes"]["resource.kubernetes.io/pcieRoot"],
        json!({"string": "pci0000:37"})
    );
    assert_eq!(
        [&gpu["attributes"]["numa_node"], &gpu["capacity"]["memory"]],
        [&json!({"int": 0}), &json!({"value": "81559Mi"})]
    );

    assert_eq!(
        gpu["attributes"]["resource.kubernetes.io/numaNode"],
        json!({"int": 0})
    );

    let nodes = run_example(&rig, "gpu-and-nic");
    let held = || {
        node.devices()
            .into_iter()
            .filter(|device| device["holders"][0]["id"] == "default/gpu-and-nic")
            .collect_vec()
    };
    wait_for(2, || held().len());
    assert_eq!(
        held()
            .iter()
            .map(|device| device["pci_path"].as_str().unwrap().split('/').next())
            .unique()
            .count(),
        1
    );
    let wanted = held()
        .iter()
        .flat_map(|device| [&device["nodes"], &device["shared_nodes"]])
        .flat_map(|nodes| nodes.as_array().unwrap().clone())
        .collect_vec();
    assert!(
        nodes.len() == wanted.len() && nodes.iter().all(|node| wanted.contains(&json!(node))),
        "{nodes:?}"
    );

    // The NIC that the pod has can serve another claim.
    wait_for_text("--1\"", || json!(slices(&rig)).to_string());
    node.configure("[[devices]]\nmatch = 'all'\nowner = 'none'\n");
    wait_for([0], || sizes(&rig));
}

#[test]
#[ignore = "needs a rig"]
fn four_trainium_are_aligned_and_prepared_again_after_a_reboot() {
    let node = machine("trn1.32xlarge", "");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    add_classes(&rig);

    // A pod from the device plugin keeps its device out of the slices.
    let plugin = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable("aws.amazon.com/neuron", 16);
    let earlier = rig.start_pod("earlier", json!({"aws.amazon.com/neuron": 1}));
    drop(plugin);
    let agent = rig.serve(DRA);
    wait_for([23], || sizes(&rig));

    let nodes = run_example(&rig, "four-trainium");
    assert_aligned_four(&nodes);
    assert!(!nodes.contains(&earlier[0]));
    let numbers = nodes
        .iter()
        .map(|node| &node["/dev/neuron".len()..])
        .join(",");
    assert_eq!(
        rig.ok("kubectl exec four-trainium -- sh -c 'echo $AWS_NEURON_VISIBLE_DEVICES'"),
        numbers
    );

    // As after a reboot: the spec, the agent, the kubelet and the pod's containers are all gone.
    let spec = rig.ok("cat /var/run/cdi/devagent.io-claim_*.json");
    drop(agent);
    rig.ok("rm /var/run/cdi/*");
    let agent = rig.serve(DRA);
    let before = slices(&rig)[0]["metadata"]["uid"].clone();
    rig.restart_kubelet();
    rig.ok("for task in $(ctr -n k8s.io tasks ls -q); do ctr \
            -n k8s.io tasks kill -s KILL $task || true; done");
    wait_for(spec, || {
        rig.run("cat /var/run/cdi/devagent.io-claim_*.json")
            .stdout
            .trim_end()
            .to_owned()
    });
    wait_for(true, || {
        slices(&rig)
            .first()
            .is_some_and(|slice| slice["metadata"]["uid"] != before)
    });
    assert_has(&agent.stderr(), &["registered the DRA driver"]);

    rig.ok("kubectl delete pod four-trainium earlier");
    wait_for("", || rig.ok("ls /var/run/cdi"));
    wait_for([24], || sizes(&rig));
}

/// Submits a pod with the selector and the resources that `export pod` prints.
pub fn submit_exported_pod(rig: &Rig<'_>, name: &str) {
    let output = rig.run("devagent export pod");
    assert!(!output.stderr.contains("allocatable"), "{output}");
    let (selector, resources) = output.stdout.split_once("resources:").unwrap();
    let (resources, claims) =
        resources.split_at(resources.find("resourceClaims:").unwrap_or(resources.len()));
    let indent = |text: &str, by: usize| text.replace('\n', &format!("\n{:by$}", ""));
    let spec = format!(
        "{}hostNetwork: true\n  containers:\n  \
         - name: main\n    image: localhost/busybox:rig\n    resources:{}",
        indent(&format!("{selector}{claims}"), 2),
        indent(resources, 4)
    );
    rig.node.write(
        "pod.yaml",
        format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: {name}}}\nspec:\n  {spec}"),
    );
    rig.ok("kubectl apply -f pod.yaml");
}

#[test]
#[ignore = "needs a rig"]
fn labels_are_kept_and_the_exported_pod_is_scheduled_by_them() {
    let node = machine("trn1.32xlarge", "[kubernetes]\nlabels = true\n");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let labels = || rig.json("kubectl get node rig -o json")["metadata"]["labels"].clone();
    rig.ok("kubectl label node rig devagent.io/gpu.count=1 devagent.io/team=a");
    let _agent = rig.serve("--kubernetes plugin");
    wait_for("trn1.32xlarge", || {
        labels()["node.kubernetes.io/instance-type"].clone()
    });
    for (key, value) in node
        .ok("devagent export labels")
        .lines()
        .filter_map(|line| line.split_once('='))
    {
        assert_eq!(labels()[key], value);
    }
    assert_eq!(
        [
            &labels()["devagent.io/gpu.count"],
            &labels()["devagent.io/team"]
        ],
        [&Value::Null, &json!("a")]
    );

    rig.wait_for_allocatable("aws.amazon.com/neuron", 16);
    rig.wait_for_allocatable("vpc.amazonaws.com/efa", 8);
    submit_exported_pod(&rig, "whole");
    assert_eq!(rig.nodes_in("whole").len(), 24);
    rig.ok("kubectl delete pod whole; \
            kubectl label node rig --overwrite node.kubernetes.io/instance-type=other");

    node.ok("devagent cordon neuron0");
    wait_for("15", || labels()["devagent.io/neuron.count"].clone());
    assert_eq!(labels()["node.kubernetes.io/instance-type"], "other");
    submit_exported_pod(&rig, "elsewhere");
    wait_for(true, || {
        rig.ok("kubectl get pod elsewhere -o jsonpath={.status.conditions[0].message}")
            .contains("node affinity/selector")
    });
}
