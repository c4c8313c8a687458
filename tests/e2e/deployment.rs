//! The image, the manifests and the chart.

use devagent_tests::*;

use crate::kubernetes_dra::run_example;
use crate::kubernetes_plugin::assert_aligned_four;

const TEMPLATE: &str =
    "helm template devagent $CHECKOUT/packaging/helm/devagent --namespace kube-system";
const IN_AGENT: &str = "kubectl -n kube-system exec daemonset/devagent --";

/// Deploys a manifest with one change: the agent reads the node's machine, through the same mount
/// of the host.
fn deploy(rig: &Rig<'_>, manifest: &str) {
    rig.ok(&format!(
        "{manifest} | sed \"s,value: /host\\$,value: /host$PWD/root,\" | kubectl apply -f -"
    ));
    rig.ok(
        "kubectl -n kube-system rollout status daemonset/devagent --timeout 2m || { kubectl -n \
         kube-system describe pods; kubectl -n kube-system logs daemonset/devagent; false; } >&2",
    );
}

#[test]
#[ignore = "needs a rig"]
fn the_manifests_are_what_the_chart_renders() {
    let mut node = Node::empty();
    if !tools(&mut node) {
        return;
    }
    node.ok("helm lint --strict $CHECKOUT/packaging/helm/devagent");
    node.ok("devagent internal-device-classes | \
             diff - $CHECKOUT/packaging/helm/devagent/device-classes.txt");
    for (file, mode) in [("devagent", "plugin"), ("devagent-dra", "dra")] {
        node.ok(&format!(
            "diff <({TEMPLATE} --set mode={mode} | grep -v '^# Source\\|^$') <(grep \
             -v '^# \\|^$' $CHECKOUT/packaging/kubernetes/{file}.yaml)"
        ));
    }
    assert_has(
        &node.ok(TEMPLATE),
        &[&format!("localhost/devagent:{}", env!("CARGO_PKG_VERSION"))],
    );
    let least = node.ok(&format!("{TEMPLATE} --set labels=false,privileged=false"));
    assert!(
        !least.contains("ClusterRole")
            && !least.contains("privileged")
            && least.contains("automountServiceAccountToken: false")
    );
    node.fails(&format!("{TEMPLATE} --set mode=plugins"), 1, &["mode"]);
    for (option, word) in [
        ("--set image.tga=1", "tga"),
        ("--set pools.a.neuronCore=true", "neuronCore"),
        ("--set affinity.nodeAffinity.required=1", "required"),
        ("--set updateStrategy.rollingUpdate.maxSurge=1", "maxSurge"),
        ("--set labels=false,vendorLabels=true", "vendorLabels needs"),
        (
            "--set extraVolumes[0].name=a,extraVolumes[0].projected.sourcs=1",
            "sourcs",
        ),
        ("--set podMonitor.enabled=true", "metricsPort"),
        ("--set mode=dra --kube-version 1.31.0", "1.34"),
    ] {
        node.fails(&format!("{TEMPLATE} {option}"), 1, &[word]);
    }
    assert_eq!(node.ok(&format!("{TEMPLATE} --set enabled=false")), "");
    let emptied = [
        "affinity",
        "commonLabels",
        "podAnnotations",
        "pools",
        "tolerations",
    ]
    .map(|key| format!("{key}=null"));
    let tainting = node.ok(&format!(
        "{TEMPLATE} --set condition.taint=a/b:NoSchedule,{}",
        emptied.join(",")
    ));
    assert_has(&tainting, &["tolerations: - key: a/b operator: Exists"]);
}

#[test]
#[ignore = "needs a rig"]
fn the_usual_values_give_valid_objects_and_configs() {
    let mut node = Node::demo("h100");
    if !tools(&mut node) || !can_run("k8s") {
        return;
    }
    let (rig, _) = Rig::up_with("k8s", &node, "", "");
    let rendered = node.ok(&format!(
        "{TEMPLATE} -f $CHECKOUT/tests/fixtures/chart-values.yaml | tee all.yaml"
    ));
    assert_has(
        &rendered,
        &[
            "example.com/ops/devagent@sha256:",
            "kind: PodMonitor",
            "operator: NotIn",
            "namespace: default",
        ],
    );
    rig.ok(&format!(
        "{TEMPLATE} -f $CHECKOUT/tests/fixtures/chart-values.yaml --set podMonitor.enabled=false | \
         kubectl apply -f -"
    ));
    for (name, line) in [
        ("agent", "nvml_timeout"),
        ("agent-inference", "neuron_cores = true"),
    ] {
        assert_has(
            &rig.ok(&format!(
                "kubectl get configmap {name} -o 'jsonpath={{.data.config\\.toml}}' | \
                 tee config.toml"
            )),
            &[line],
        );
        node.ok("devagent ls");
    }
}

#[test]
#[ignore = "needs a rig"]
fn a_pod_that_serves_nothing_is_not_ready_and_the_token_is_confined() {
    let mut node = Node::new("gaudi2");
    if !tools(&mut node) {
        return;
    }
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    rig.ok("$CHECKOUT/packaging/image $BINARY image.tar; ctr -n k8s.io images import image.tar");
    deploy(
        &rig,
        &format!("{TEMPLATE} --set condition.taint=a/b:NoSchedule"),
    );
    node.write("root/sys/class/accel/accel0/device/status", "Malfunction");
    wait_for("a/b True", || {
        rig.ok("kubectl get node rig -o 'jsonpath={.spec.taints[0].key} \
                {.status.conditions[?(@.type==\"AcceleratorProblem\")].status}'")
    });

    rig.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}}));
    let pod = rig.ok(
        "kubectl -n kube-system get pods --field-selector spec.nodeName=rig \
         -o 'jsonpath={.items[0].metadata.name}'",
    );
    let token = rig.ok(&format!(
        "kubectl -n kube-system create token devagent \
         --bound-object-kind Pod --bound-object-name {pod}"
    ));
    rig.ok(&format!("kubectl --token {token} label node rig a=b"));
    rig.fails(
        &format!("kubectl --token {token} label node other a=b"),
        1,
        &["only what belongs to the Node"],
    );
    assert_has(
        &rig.run(&format!("kubectl --token {token} cordon rig"))
            .to_string(),
        &["may not cordon"],
    );
    rig.ok("kubectl delete node other");

    let said = |words: &str| {
        wait_for(true, || {
            rig.ok("kubectl -n kube-system describe pods")
                .contains(words)
        })
    };
    rig.ok(&format!(
        "{TEMPLATE} --set fullnameOverride=second | kubectl apply -f -"
    ));
    said("another agent serves this node");
    rig.ok(&format!(
        "kubectl -n kube-system delete daemonset second; \
         {TEMPLATE} --set extraConfig='helth = 1' | kubectl apply -f -"
    ));
    said("did you mean");
    rig.fails(
        "kubectl -n kube-system rollout status daemonset/devagent --timeout 1s",
        1,
        &[],
    );
}

#[test]
#[ignore = "needs a rig"]
fn the_daemonset_serves_pods_in_each_mode() {
    let mut node = Node::new("trn1.32xlarge");
    if !tools(&mut node) {
        return;
    }
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    rig.ok("$CHECKOUT/packaging/image $BINARY image.tar; ctr -n k8s.io images import image.tar");
    deploy(&rig, "cat $CHECKOUT/packaging/kubernetes/devagent.yaml");
    rig.wait_for_allocatable("aws.amazon.com/neuron", 16);
    assert_aligned_four(&rig.start_pod("job", json!({"aws.amazon.com/neuron": 4})));
    wait_for(4, || {
        rig.ok(&format!("{IN_AGENT} devagent ls"))
            .matches("default/job")
            .count()
    });
    wait_for("Trainium1", || {
        rig.ok(r"kubectl get node rig -o 'jsonpath={.metadata.labels.devagent\.io/neuron\.model}'")
    });
    // The host's commands reach the same agent.
    rig.ok("env -u DEVAGENT_ROOT devagent run efa -- true; \
            env -u DEVAGENT_ROOT devagent cordon neuron15");

    deploy(
        &rig,
        &format!(
            "{TEMPLATE} --set privileged=false,metricsPort=9477 \
             --set-json 'rename={{\"vpc.amazonaws.com/efa\": \"example.com/efa\"}}'"
        ),
    );
    rig.wait_for_allocatable("example.com/efa", 8);
    rig.wait_for_allocatable("aws.amazon.com/neuron", 15);
    wait_for(true, || {
        rig.run("curl -fs http://127.0.0.1:9477/metrics")
            .stdout
            .contains("devagent_problems 0")
    });

    deploy(&rig, "cat $CHECKOUT/packaging/kubernetes/devagent-dra.yaml");
    let nodes = run_example(&rig, "four-trainium");
    assert_aligned_four(&nodes);
    assert!(rig.nodes_in("job").iter().all(|node| !nodes.contains(node)));
}

#[test]
#[ignore = "needs a rig"]
fn the_image_can_load_the_hosts_nvml() {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    let Some(rig) = Rig::up("docker", &node) else {
        return;
    };
    node.ok(
        "cc -shared -fPIC -o nvml.so $CHECKOUT/tests/stand-ins/nvml.c -Wl,--no-as-needed \
         -l:libpthread.so.0 -l:libdl.so.2 -l:librt.so.1 -lm",
    );
    let image =
        rig.ok("$CHECKOUT/packaging/image $BINARY image.tar; docker load -q -i image.tar >&2");
    let table = rig.ok(&format!(
        "docker run --rm -v $PWD:$PWD -e NVML_STAND_IN -e DEVAGENT_ROOT \
         -e DEVAGENT_NVML_LIBRARY {image} ls"
    ));
    assert_has(&table, &["A100 Stand-In"]);
}
