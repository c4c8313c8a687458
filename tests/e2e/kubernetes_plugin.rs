//! The device plugin, under a real kubelet.

use devagent_tests::*;
use itertools::Itertools;

use crate::containers::install_nvidia_libraries;

const PLUGIN: &str = "--kubernetes plugin";
const NEURON: &str = "aws.amazon.com/neuron";
const GPU: &str = "nvidia.com/gpu";

pub fn machine(demo: &str, config: &str) -> Node {
    let mut node = Node::new(demo);
    node.use_socket();
    node.configure(&format!("{FAST}{config}"));
    node
}

pub fn assert_aligned_four(nodes: &[String]) {
    let numbers = nodes
        .iter()
        .map(|node| {
            node.strip_prefix("/dev/neuron")
                .unwrap()
                .parse::<u32>()
                .unwrap()
        })
        .collect_vec();
    assert_eq!(
        numbers,
        (0..4)
            .map(|offset| numbers[0] / 4 * 4 + offset)
            .collect_vec()
    );
}

/// Whether a file's path is `stem` and a number, as `/dev/nvidia0` is and `/dev/nvidiactl` is not.
pub fn is_numbered(file: &str, stem: &str) -> bool {
    file.strip_prefix(stem)
        .is_some_and(|rest| rest.parse::<u32>().is_ok())
}

pub fn count_numbered(files: &[String], stem: &str) -> usize {
    files.iter().filter(|file| is_numbered(file, stem)).count()
}

/// A pod that sleeps, with these limits.
pub fn pod(name: &str, limits: Value) -> Value {
    let container =
        json!({"name": "main", "image": "localhost/busybox:rig", "resources": {"limits": limits}});
    let spec =
        json!({"hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": [container]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

/// Waits until the scheduler says that a pod is Pending for want of this resource.
#[track_caller]
pub fn wait_for_shortage(rig: &Rig<'_>, pod: &str, resource: &str) {
    wait_for_text(&format!("Insufficient {resource}"), || {
        rig.ok(&format!("kubectl get pod {pod} -o jsonpath={{.status}}"))
    });
}

pub fn registrations(agent: &Background, resource: &str) -> usize {
    agent
        .stderr()
        .matches(&format!("registered {resource} with"))
        .count()
}

#[test]
#[ignore = "needs a rig"]
fn trainium_pods_get_aligned_groups_through_every_restart() {
    let node = machine("trn1.32xlarge", "");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    // An API server that cannot be reached delays only the labels.
    node.configure(&format!("{FAST}[kubernetes]\nlabels = true\n"));
    rig.ok("sed s,https://127.0.0.1,https://127.0.0.1:1, $KUBECONFIG >away.conf");
    let agent =
        rig.spawn("KUBECONFIG=away.conf exec devagent serve --state-dir state --kubernetes plugin");
    agent.wait_to_say("cannot label the Node");
    rig.wait_for_allocatable(NEURON, 16);
    rig.wait_for_allocatable("vpc.amazonaws.com/efa", 8);
    let first = rig.start_pod("first", json!({NEURON: 4}));
    assert_aligned_four(&first);
    wait_for("default/first", || {
        node.device(&first[0][5..])["holders"][0]["id"].clone()
    });
    node.fails("devagent alloc neuron", 3, &["is kubernetes"]);

    for restart in 1..=20 {
        rig.restart_kubelet();
        wait_for(true, || registrations(&agent, NEURON) > restart);
    }
    let second = rig.start_pod("second", json!({NEURON: 4}));
    assert_aligned_four(&second);

    // An overlapping upgrade.
    let successor =
        rig.spawn("echo $$ >agent.pid; exec devagent serve --state-dir state --kubernetes plugin");
    successor.wait_to_say("waiting for it to end");
    drop(agent);
    wait_for(1, || registrations(&successor, NEURON));
    let third = rig.start_pod("third", json!({NEURON: 4}));
    assert_eq!(
        [rig.nodes_in("first"), second, third]
            .concat()
            .iter()
            .unique()
            .count(),
        12
    );

    // What is left is four devices, but no group.
    rig.ok("kubectl delete pod first");
    let free = |device: &&Value| device["kind"] == "neuron" && device["holders"] == json!([]);
    wait_for(8, || node.devices().iter().filter(free).count());
    for device in node.devices().iter().filter(free).step_by(2) {
        node.ok(&format!(
            "devagent cordon {}",
            device["name"].as_str().unwrap()
        ));
    }
    rig.wait_for_allocatable(NEURON, 12);
    rig.submit("scattered", json!({NEURON: 4}));
    rig.wait_for_pod("scattered", "Failed");
    assert_has(
        &rig.ok("kubectl get pod scattered -o jsonpath={.status.message}"),
        &[
            "aligned groups of 1, 4, 8 or 16",
            "ask for one devagent.io/neuron-group-4",
        ],
    );
    assert_eq!(rig.start_pod("single", json!({NEURON: 1})).len(), 1);
}

#[test]
#[ignore = "needs a rig"]
fn gpus_follow_health_slots_and_owners() {
    let node = machine(
        "h100",
        "[[devices]]\nmatch = 'gpu7'\nowner = 'local'\n\
         [[devices]]\nmatch = 'gpu6'\nowner = 'slurm'\n",
    );
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    install_nvidia_libraries(&rig);
    node.ok("mv root/sys/class/infiniband .");
    // The agent starts while the kubelet's socket is not there.
    rig.ok("rm /var/lib/kubelet/device-plugins/kubelet.sock");
    let agent = rig.serve(PLUGIN);
    agent.wait_to_say("cannot register nvidia.com/gpu yet");
    rig.restart_kubelet();
    rig.wait_for_allocatable(GPU, 6);

    node.ok("mv infiniband root/sys/class/; touch root/dev/infiniband/new");
    rig.wait_for_allocatable("rdma/infiniband", 8 * 64);
    let lease = node.alloc("gpu7");
    node.ok("mv root/dev/nvidia1 .");
    rig.wait_for_allocatable(GPU, 5);
    let nodes = rig.start_pod("five", json!({GPU: 5, "rdma/infiniband": 2}));
    assert_eq!(
        (
            count_numbered(&nodes, "/dev/nvidia"),
            count_numbered(&nodes, "/dev/infiniband/uverbs")
        ),
        (5, 2),
        "{nodes:?}"
    );
    assert_eq!(
        rig.ok(
            "kubectl exec five -- sh -c 'cat /usr/lib64/libcuda.so.1; echo $NVIDIA_VISIBLE_DEVICES'"
        ),
        "libcuda\nvoid"
    );
    node.ok("mv nvidia1 root/dev/");
    rig.wait_for_allocatable(GPU, 6);

    // Each change of owner waits until the device is free.
    wait_for("pod", || node.device("gpu1")["holders"][0]["type"].clone());
    node.configure(&format!(
        "{FAST}[[devices]]\nmatch = 'gpu1'\nowner = 'local'\n\
         [[devices]]\nmatch = 'gpu6'\nowner = 'slurm'\n"
    ));
    rig.wait_for_allocatable(GPU, 5);
    node.fails("devagent alloc gpu1", 4, &["held by pod default/five"]);
    rig.ok("kubectl delete pod five");
    rig.ok(&format!(
        "devagent run --wait gpu1 -- true; devagent release {lease}"
    ));
    rig.wait_for_allocatable(GPU, 6);

    node.configure(&format!(
        "{FAST}[[devices]]\nmatch = 'gpu'\nslots = 2\nowner = 'none'\n[[devices]]\nmatch = 'gpu2'\n\
         owner = 'kubernetes'\n[[devices]]\nmatch = 'gpu5'\nowner = 'kubernetes'\n"
    ));
    rig.wait_for_allocatable(GPU, 4);
    for pod in ["one", "two"] {
        assert_eq!(
            count_numbered(&rig.start_pod(pod, json!({GPU: 2})), "/dev/nvidia"),
            2
        );
    }

    node.configure("[[devices]]\nmatch = 'gpu'\nslots = 8192\n");
    rig.wait_for_allocatable(GPU, 32768);
    assert_has(
        &node.ok("devagent ls"),
        &["gpu4-7 nvidia.com/gpu is withheld: its devices times slots would pass 32768"],
    );
}

/// The vendor's plugin is played by an agent on a machine whose GPUs have other UUIDs.
#[test]
#[ignore = "needs a rig"]
fn taking_over_under_a_running_pod_never_books_twice() {
    let node = machine("h100", "");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let vendor = rig.serve(PLUGIN);
    rig.wait_for_allocatable(GPU, 8);
    let known = rig.start_pod("known", json!({GPU: 6}));
    drop(vendor);

    // NVML fails from the start, and the ids stay the UUIDs.
    node.ok("rm root/probes.json");
    let agent = rig.serve(PLUGIN);
    wait_for(1, || registrations(&agent, GPU));
    let rest = rig.start_pod("rest", json!({GPU: 2}));
    assert!(
        rest.iter()
            .filter(|node| node.ends_with(char::is_numeric))
            .all(|node| !known.contains(node))
    );
    rig.ok("kubectl delete pod known");
    drop(agent);

    node.ok("sed -i 's/GPU-./GPU-x/' root/proc/driver/nvidia/gpus/*/information");
    let _agent = rig.serve(PLUGIN);
    wait_for(true, || {
        node.ok("devagent ls")
            .contains("withheld: pod default/rest")
    });
    assert_has(&node.ok("devagent ls"), &["drain the node"]);
    rig.wait_for_allocatable(GPU, 0);
    rig.ok("kubectl delete pod rest");
    rig.wait_for_allocatable(GPU, 8);
}

#[test]
#[ignore = "needs a rig"]
fn each_family_has_its_vendors_resource_name() {
    let node = machine("goya", "");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let rename = "rename = { 'aws.amazon.com/neuron' = 'aws.amazon.com/neurondevice' }";
    for (demo, config, resource, count, asked, nodes) in [
        ("gaudi2", "", "habana.ai/gaudi", 8, 2, 6),
        ("mi300x", "", "amd.com/gpu", 8, 1, 3),
        ("intel-xe", "", "gpu.intel.com/xe", 2, 1, 2),
        ("a100-mig", "", "nvidia.com/mig-1g.5gb", 2, 1, 6),
        (
            "inf1.6xlarge",
            "neuron_cores = true",
            "aws.amazon.com/neuroncore",
            16,
            2,
            1,
        ),
        (
            "trn1.32xlarge",
            rename,
            "aws.amazon.com/neurondevice",
            16,
            8,
            8,
        ),
    ] {
        node.configure(&format!("[kubernetes]\n{config}"));
        rig.ok(&format!(
            "rm -rf root state; devagent demo {demo} root; \
             cp -a --remove-destination root/dev/. /dev/"
        ));
        let _agent = rig.serve(PLUGIN);
        rig.wait_for_allocatable(resource, count);
        assert_eq!(
            rig.start_pod("pod", json!({resource: asked})).len(),
            nodes,
            "{demo}"
        );
        rig.ok("kubectl delete pod pod");
    }
    assert_eq!(
        rig.json("kubectl get node rig -o json")["status"]["capacity"][NEURON],
        Value::Null
    );
}
