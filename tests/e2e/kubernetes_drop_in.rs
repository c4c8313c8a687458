//! Manifests that were written for the vendors' plugins and labellers.

use devagent_tests::*;

use crate::history::events;
use crate::kubernetes_plugin::{count_numbered, machine, pod, registrations, wait_for_shortage};
use crate::kubernetes_stand_in::VendorPlugin;

const GPU: &str = "nvidia.com/gpu";

const VENDOR_LABELS: &str = "[kubernetes]\nlabels = true\nvendor_labels = true\n";

/// A demo's labels, one on each line, with `more` added to the config.
fn labels(demo: &str, more: &str) -> String {
    let node = Node::demo(demo);
    node.configure(&format!("{VENDOR_LABELS}{more}"));
    node.ok("devagent export labels") + "\n"
}

/// `wanted` has `KEY=VALUE` pairs with spaces between them.
#[track_caller]
fn assert_labels(labels: &str, domain: &str, wanted: &str) {
    for line in wanted.split(' ') {
        assert!(
            labels.contains(&format!("{domain}/{line}\n")),
            "{line} in {labels}"
        );
    }
}

#[test]
fn the_vendors_labels_have_their_formats() {
    let h100 = "gpu.present=true gpu.product=NVIDIA-H100-80GB-HBM3 gpu.count=8 gpu.memory=81559 \
                gpu.family=hopper gpu.compute.major=9 cuda.driver-version.full=570.86.15 \
                cuda.driver.rev=15 cuda.runtime-version.major=12 \
                gpu.replicas=1 gpu.sharing-strategy=none";
    assert_labels(&labels("h100", ""), "nvidia.com", h100);
    assert_labels(
        &labels("h100", "[[devices]]\nmatch = 'gpu'\nslots = 4"),
        "nvidia.com",
        "gpu.product=NVIDIA-H100-80GB-HBM3-SHARED gpu.replicas=4",
    );
    assert_labels(
        &labels("a100-mig", ""),
        "nvidia.com",
        "gpu.count=4 mig.strategy=mixed mig-1g.5gb.count=2 mig-3g.20gb.slices.gi=3 \
         mig-1g.5gb.product=NVIDIA-A100-PCIE-40GB-MIG-1g.5gb",
    );
    assert_labels(
        &labels("a100-mig", ""),
        "devagent.io",
        "gpu.card=NVIDIA-A100-PCIE-40GB gpu.profile.1g.5gb=2 gpu.architecture=sm_80 \
         gpu.installed=7 gpu.driver-major=570",
    );
    assert_labels(
        &labels("mi300x", ""),
        "amd.com",
        "gpu.vram=192G gpu.device-id=74a1 gpu.family=AI gpu.vram.192G=8 \
         gpu.compute-memory-partition=spx_nps1",
    );
    assert_labels(
        &labels("gaudi2", ""),
        "habana.ai",
        "device.count=8 device.name=gaudi2 device.id=1020",
    );
}

#[test]
fn the_mig_strategy_label_is_the_setting_unless_instances_keep_their_own_names() {
    const SINGLE: &str = "mig_strategy = 'single'";
    for (demo, config, strategy) in [
        ("h100", "", "mixed"),
        ("h100", SINGLE, "single"),
        ("a100-mig", SINGLE, "mixed"),
    ] {
        let wanted = format!("mig.strategy={strategy}");
        assert_labels(&labels(demo, config), "nvidia.com", &wanted);
    }
}

#[test]
#[ignore = "needs a rig"]
fn a_time_sliced_node_migrates_with_its_capacity() {
    let node = machine("h100", "[[devices]]\nmatch = 'gpu'\nslots = 4\n");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let gpus = node.json("env -u DEVAGENT_SOCKET devagent ls --json gpu");
    let first_replicas: Vec<String> = column(&gpus["devices"], "uuid")
        .iter()
        .map(|uuid| format!("{uuid}::0"))
        .collect();
    let vendor = VendorPlugin::device_plugin(&rig, GPU, &first_replicas);
    rig.wait_for_allocatable(GPU, 8);
    rig.start_pod("old", json!({GPU: 8}));
    drop(vendor);
    rig.wait_for_allocatable(GPU, 0);

    let _agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable(GPU, 32);
    wait_for("default/old", || {
        node.device("gpu7")["holders"][0]["id"].clone()
    });
    for name in ["second", "third", "fourth"] {
        let files = rig.start_pod(name, json!({GPU: 8}));
        assert_eq!(count_numbered(&files, "/dev/nvidia"), 8);
    }
    rig.submit("fifth", json!({GPU: 8}));
    wait_for_shortage(&rig, "fifth", GPU);

    rig.ok("kubectl delete pod old");
    assert_eq!(count_numbered(&rig.nodes_in("fifth"), "/dev/nvidia"), 8);
    rig.wait_for_allocatable(GPU, 32);
}

#[test]
#[ignore = "needs a rig"]
fn a_pod_keeps_the_labels_it_requires_and_has_one_hold_in_the_history() {
    const MODEL: &str = "devagent.io/gpu.model";
    const PRODUCT: &str = "nvidia.com/gpu.product";
    const H100: &str = "NVIDIA-H100-80GB-HBM3";
    let node = machine("h100", VENDOR_LABELS);
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let agent = rig.serve("--kubernetes plugin");
    let label =
        |key: &str| rig.json("kubectl get node rig -o json")["metadata"]["labels"][key].clone();
    let status = || rig.json("kubectl get pod job -o json")["status"].clone();
    rig.wait_for_allocatable(GPU, 8);
    let mut job = pod("job", json!({GPU: 1}));
    job["spec"]["nodeSelector"] = json!({MODEL: H100, PRODUCT: H100});
    rig.apply(&job);
    rig.wait_for_pod("job", "Running");
    wait_for("default/job", || {
        node.device("gpu0")["holders"][0]["id"].clone()
    });
    let container = status()["containerStatuses"][0]["containerID"].clone();

    // Another card turns into another model, and all are now shared.
    node.configure(&format!(
        "{FAST}{VENDOR_LABELS}[[devices]]\nmatch = 'gpu7'\nmodel = 'other'\n\
         [[devices]]\nmatch = 'gpu'\nslots = 2\n"
    ));
    wait_for("2", || label("devagent.io/gpu.slots"));
    assert_eq!([label(MODEL), label(PRODUCT)], [H100, H100]);
    for restart in 1..=2 {
        rig.restart_kubelet();
        wait_for(true, || registrations(&agent, GPU) > restart);
    }
    // A pod that starts shows that the new kubelet has judged the old one.
    rig.wait_for_allocatable(GPU, 16);
    rig.start_pod("later", json!({}));
    assert_eq!(status()["phase"], "Running");
    assert_eq!(status()["containerStatuses"][0]["containerID"], container);

    node.write(
        "eviction.json",
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "job"}})
            .to_string(),
    );
    rig.ok("kubectl create --raw /api/v1/namespaces/default/pods/job/eviction -f eviction.json");
    wait_for("mixed", || label(MODEL));
    assert_eq!(label(PRODUCT), format!("{H100}-SHARED"));

    let holds = || events(&node, "--type held,released");
    wait_for(["null", "ended"], || column(&holds(), "cause"));
    assert_eq!(holds()[0]["holders"][0]["id"], "default/job");
    assert_has(&node.ok("devagent history gpu0"), &["pod ended after"]);
}

#[test]
#[ignore = "needs a rig"]
fn pods_of_the_usual_projects_run_unchanged() {
    let pool = "[[kubernetes.pools]]\nname = 'rdma/hca_shared_devices_a'\n\
                match = 'infiniband'\nslots = 63\n";
    let mut node = machine("h100", &format!("{VENDOR_LABELS}{pool}"));
    if !tools(&mut node) {
        return;
    }
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let _agent = rig.serve("--kubernetes plugin");
    rig.ok(
        "helm template x $CHECKOUT/packaging/helm/devagent --set runtimeClass.create=true \
         -s templates/runtimeclass.yaml | kubectl apply -f -",
    );
    rig.wait_for_allocatable("rdma/hca_shared_devices_a", 63);
    rig.wait_for_allocatable("nvidia.com/gpu", 8);
    rig.ok("kubectl apply -f $CHECKOUT/tests/fixtures/vendor-pods.yaml");
    let count = |pod: &str, stem: &str| count_numbered(&rig.nodes_in(pod), stem);
    assert_eq!(
        ["vllm", "ray-worker", "mpi-worker", "kueue"].map(|pod| count(pod, "/dev/nvidia")),
        [1, 4, 2, 1]
    );
    assert_eq!(count("mpi-worker", "/dev/infiniband/uverbs"), 8);
    wait_for("default/mpi-worker", || {
        node.device("mlx5_7")["holders"][0]["id"].clone()
    });
}

#[test]
#[ignore = "needs a rig"]
fn the_single_strategy_offers_like_instances_as_gpus() {
    let others = "[[devices]]\nmatch = 'gpu'\nowner = 'none'\n\
                  [[devices]]\nmatch = 'gpu:1g.5gb'\nowner = 'kubernetes'\n";
    let mut node = machine(
        "a100-mig",
        &format!("[kubernetes]\nmig_strategy = 'single'\n{others}"),
    );
    node.use_nvml_stand_in();
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let _agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable("nvidia.com/gpu", 2);
    assert!(
        !rig.ok("kubectl get node rig -o yaml")
            .contains("nvidia.com/mig-")
    );
}
