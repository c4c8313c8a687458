//! A node that leaves DRA while pods have claims.

use devagent_tests::*;

use crate::kubernetes_claims::{entries, start, start_pod, submit, template, wait_for_event};
use crate::kubernetes_dra::slices;
use crate::kubernetes_plugin::machine;

const SOCKETS: &str =
    "find /var/lib/kubelet/plugins /var/lib/kubelet/plugins_registry -type s | wc -l";

#[test]
#[ignore = "needs a rig"]
fn a_stopped_driver_leaves_no_socket_and_a_plain_agent_ends_its_pods() {
    let node = machine("gaudi2", "");
    let Some((rig, agent)) = start(&node) else {
        return;
    };
    start_pod(&rig, "job", &["habana-1"], "/dev/accel/accel");
    wait_for_text("default/job", || node.ok("devagent ls"));
    assert_eq!(rig.ok(SOCKETS), "2");
    rig.ok("kill $(cat agent.pid)");
    agent.wait().ok();
    assert_eq!(rig.ok(SOCKETS), "0");

    let _agent = rig.serve("");
    rig.ok("kubectl delete pod job --timeout 3m");
    wait_for("0", || rig.ok(SOCKETS));
    assert_eq!(entries(&rig), Vec::<Value>::new());
    wait_for_text("all eight", || {
        let run = rig.run("devagent run habana:8 -- echo all eight");
        run.stdout + &run.stderr
    });
}

#[test]
#[ignore = "needs a rig"]
fn the_plugin_deletes_the_slices_at_once_and_shares_a_nic_with_old_claims() {
    let node = machine("h100", "");
    let Some((rig, agent)) = start(&node) else {
        return;
    };
    start_pod(&rig, "old", &["gpu-1", "rdma-8"], "/dev/nvidia");
    drop(agent);

    let agent = rig.serve("--kubernetes plugin");
    agent.wait_to_say("deleted the ResourceSlice");
    assert_eq!(slices(&rig), Vec::<Value>::new());
    submit(&rig, "late", &["gpu-1"]);
    wait_for_event(&rig, "late", "cannot allocate all claims");

    rig.wait_for_allocatable("nvidia.com/gpu", 7);
    rig.wait_for_allocatable("rdma/infiniband", 8 * 63);
    rig.start_pod("new", json!({"rdma/infiniband": 8}));
    assert_eq!(
        node.device("gpu0")["withheld"],
        "nvidia.com/gpu is withheld: pod default/old still has it through a DRA claim"
    );
    assert_eq!(node.device("mlx5_0")["withheld"], Value::Null);

    rig.ok("kubectl delete pod old --timeout 3m");
    rig.wait_for_allocatable("rdma/infiniband", 8 * 64);
}

#[test]
#[ignore = "needs a rig"]
fn pods_end_after_a_change_of_mode_and_an_uninstall_waits_for_the_last() {
    let mut node = Node::new("trn1.32xlarge");
    if !tools(&mut node) {
        return;
    }
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    rig.ok(
        "$CHECKOUT/packaging/image $BINARY image.tar; ctr -n k8s.io images import image.tar
            cp -rL $CHECKOUT/packaging/helm/devagent chart
            sed -i \"s,value: /host\\$,value: /host$PWD/root,\" chart/templates/daemonset.yaml",
    );
    let deploy = |mode: &str| {
        rig.ok(&format!(
            "helm -n kube-system upgrade --install devagent ./chart --set mode={mode}
             kubectl -n kube-system rollout status daemonset/devagent --timeout 2m"
        ))
    };
    deploy("dra");
    start_pod(&rig, "last", &["neuron-1"], "/dev/neuron");
    submit(&rig, "refused", &[&template(&rig, "neuron", 4, "true")]);
    wait_for_event(&rig, "refused", "matchAttribute");
    start_pod(&rig, "job", &["neuron-4"], "/dev/neuron");

    deploy("plugin");
    wait_for_text("deleted the ResourceSlice", || {
        rig.ok("kubectl -n kube-system logs daemonset/devagent")
    });
    rig.wait_for_allocatable("aws.amazon.com/neuron", 11);
    rig.ok("kubectl delete pod job refused --timeout 3m");
    rig.wait_for_allocatable("aws.amazon.com/neuron", 15);
    assert_eq!(slices(&rig), Vec::<Value>::new());

    let uninstall = "helm -n kube-system uninstall devagent --timeout 2m";
    rig.fails(uninstall, 1, &["check-claims"]);
    assert_has(
        &rig.ok("kubectl -n kube-system logs job/devagent-check-claims"),
        &["default/last", "delete the pods"],
    );
    rig.ok("kubectl delete pod last --timeout 2m");
    wait_for("0", || rig.ok(SOCKETS));
    wait_for(0, || rig.run("devagent kubernetes check-claims").status);
    rig.ok(uninstall);
    wait_for("", || {
        rig.ok("kubectl -n kube-system get daemonsets -o name")
    });
}
