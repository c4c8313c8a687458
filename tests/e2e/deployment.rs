//! The image, the manifests and the chart.

use devagent_tests::*;

use crate::kubernetes_dra::run_example;
use crate::kubernetes_plugin::assert_aligned_four;

pub const TEMPLATE: &str =
    "helm template devagent $CHECKOUT/packaging/helm/devagent --namespace kube-system";
const IN_AGENT: &str = "kubectl -n kube-system exec daemonset/devagent --";

const CHART: &str = "$CHECKOUT/packaging/helm/devagent";

/// The documents of the YAML that a line prints.
pub fn objects(node: &Node, line: &str) -> Vec<Value> {
    let all = node.json(&format!(
        "{line} | python3 -c 'import json, sys, yaml; \
         print(json.dumps([one for one in yaml.safe_load_all(sys.stdin) if one]))'"
    ));
    all.as_array().unwrap().clone()
}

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
        (
            "--set pools.a.extraConfig=[nvidia",
            "extraConfig is not valid",
        ),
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

    // What only a pool's extraConfig turns on gets its rights and its toleration too.
    node.write(
        "pool.toml",
        "[kubernetes]\ncondition = 'Bad'\ntaint = 'c/d:NoSchedule'\n",
    );
    let quiet = format!("{TEMPLATE} --set labels=false,tolerations=null");
    assert!(!node.ok(&quiet).contains("ClusterRole"));
    assert_has(
        &node.ok(&format!("{quiet} --set-file pools.a.extraConfig=pool.toml")),
        &[
            "key: c/d operator: Exists",
            "[get, list, watch, patch]",
            "nodes/status",
        ],
    );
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
            "honorLabels: false",
            "operator: NotIn",
            "namespace: default",
        ],
    );
    rig.ok(&format!(
        "{TEMPLATE} -f $CHECKOUT/tests/fixtures/chart-values.yaml \
         --set podMonitor.enabled=false,prometheusRule.enabled=false | kubectl apply -f -"
    ));
    let general = ["nvml_timeout", "kernel_log = false", "slots = 2"];
    for (name, own, slots) in [
        ("agent", ["neuron_cores = false", "10s"], 2),
        ("agent-inference", ["neuron_cores = true", "20s"], 4),
    ] {
        let config = rig.ok(&format!(
            "kubectl get configmap {name} -o 'jsonpath={{.data.config\\.toml}}' | tee config.toml"
        ));
        assert_has(&config, &general);
        assert_has(&config, &own);
        assert_eq!(node.device("gpu0")["slots"], slots);
        assert_eq!(node.device("gpu1")["slots"], 2);
    }

    let monitoring = "$CHECKOUT/packaging/monitoring";
    assert_eq!(
        rig.json(r"kubectl get configmap agent.dashboard -o 'jsonpath={.data.devagent\.json}'"),
        node.json(&format!("cat {monitoring}/dashboard.json"))
    );
    let all = objects(&node, "cat all.yaml");
    let rule = all.iter().find(|one| one["kind"] == "PrometheusRule");
    assert_eq!(
        rule.unwrap()["spec"],
        objects(&node, &format!("cat {monitoring}/alerts.yml"))[0]
    );
}

/// The values' names, such as `image.tag`. A map whose keys are the user's counts as one value.
fn value_names(values: &Value, schema: &Value, prefix: &str) -> Vec<String> {
    let mut names = Vec::new();
    for (key, value) in values.as_object().unwrap() {
        let schema = &schema["properties"][key];
        let has_parts = value.as_object().is_some_and(|map| !map.is_empty());
        if has_parts && schema.get("properties").is_some() {
            names.extend(value_names(value, schema, &format!("{prefix}{key}.")));
        } else {
            names.push(format!("{prefix}{key}"));
        }
    }
    names
}

#[test]
#[ignore = "needs a rig"]
fn the_charts_readme_has_every_value_with_its_default() {
    let mut node = Node::empty();
    if !tools(&mut node) {
        return;
    }
    let values = objects(&node, &format!("cat {CHART}/values.yaml")).remove(0);
    let schema = node.json(&format!("cat {CHART}/values.schema.json"));

    let mut listed = Vec::new();
    for row in node.ok(&format!("grep '^| `' {CHART}/README.md")).lines() {
        let cells: Vec<&str> = row.split('`').collect();
        let (name, default) = (cells[1], cells[3]);
        let actual = values.pointer(&format!("/{}", name.replace('.', "/")));
        assert_eq!(actual, Some(&default.parse().unwrap()), "{name}");
        listed.push(name.to_owned());
    }
    for name in value_names(&values, &schema, "") {
        let is_listed = listed
            .iter()
            .any(|row| name == *row || name.starts_with(&format!("{row}.")));
        assert!(is_listed, "the README lacks {name}");
    }
}

#[test]
#[ignore = "needs a rig"]
fn only_an_uninstall_clears_the_node() {
    let mut node = Node::new("gaudi2");
    if !tools(&mut node) {
        return;
    }
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    rig.ok(&format!(
        "$CHECKOUT/packaging/image $BINARY image.tar; ctr -n k8s.io images import image.tar
         cp -rL {CHART} chart
         sed -i \"s,value: /host\\$,value: /host$PWD/root,\" chart/templates/daemonset.yaml"
    ));
    let install = |more: &str| {
        rig.ok(&format!(
            "helm -n kube-system upgrade --install devagent ./chart --set-json 'tolerations=[]' \
                 --set condition.taint=a/b:NoSchedule,nodeSelector.here=yes {more}
             kubectl -n kube-system rollout status daemonset/devagent --timeout 2m"
        ))
    };
    let fault = || {
        rig.ok("kubectl get node rig -o 'jsonpath={.spec.taints[*].key} \
                {.status.conditions[?(@.type==\"AcceleratorProblem\")].status}'")
    };
    rig.ok("kubectl label node rig here=yes");
    install("");
    node.write("root/sys/class/accel/accel0/device/status", "Malfunction");
    wait_for("a/b True", fault);

    let changes = rig.spawn(
        "exec kubectl get node rig --watch -o 'jsonpath={.spec.taints[*].key} \
         {.status.conditions[?(@.type==\"AcceleratorProblem\")].status}{\"\\n\"}'",
    );
    wait_for_text("a/b True", || changes.stdout());
    install("--set summary=true");
    wait_for_text("devagent.io/summary", || {
        rig.ok("kubectl get node rig -o yaml")
    });
    let seen = changes.stdout();
    assert!(seen.lines().all(|line| line == "a/b True"), "{seen}");
    drop(changes);

    // Of two more Nodes with devagent's taint, one has an agent of another release.
    for name in ["served", "left"] {
        let taint = json!({"key": "a/b", "value": "devagent", "effect": "NoSchedule"});
        let object = json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": name},
            "spec": {"taints": [taint]}
        });
        node.write("node.json", object.to_string());
        rig.ok("kubectl create -f node.json");
    }
    rig.ok(
        "kubectl run other --image none --labels devagent.io/release=other \
            --overrides '{\"spec\": {\"nodeName\": \"served\"}}'",
    );

    rig.ok("helm -n kube-system uninstall devagent --timeout 3m");
    let has_traces = |name: &str| {
        let text = rig.ok(&format!(
            "kubectl get node {name} -o 'jsonpath={{.metadata.labels}} {{.metadata.annotations}} \
             {{.spec}} {{.status.conditions}}'"
        ));
        text.to_lowercase().contains("devagent")
    };
    assert_eq!(
        ["rig", "left", "served"].map(has_traces),
        [false, false, true]
    );
    let rest = rig.ok("kubectl get -A -o name daemonsets,jobs,serviceaccounts,clusterroles");
    assert!(!rest.contains("devagent"), "{rest}");
}

/// The other architecture's C library, which is a program too, stands in for its binary.
#[test]
#[ignore = "needs a rig"]
fn one_index_has_an_image_for_each_architecture() {
    let node = Node::new("goya");
    let Some(rig) = Rig::up("docker", &node) else {
        return;
    };
    let (own, other) = match std::env::consts::ARCH {
        "aarch64" => ("arm64", "amd64"),
        _ => ("amd64", "arm64"),
    };
    let build = "$CHECKOUT/packaging/image";
    let image = node.ok(&format!(
        "$CHECKOUT/packaging/sysroot {other} sysroot >&2; cp $(find sysroot -name libc.so.6) other
         {build} other $BINARY image.tar; mkdir layout; tar -C layout -xf image.tar"
    ));
    node.fails(&format!("{build} $BINARY $BINARY two.tar"), 2, &["two of"]);
    node.fails(&format!("{build} $BINARY typo two.tar"), 2, &["no binary"]);

    let blob = |descriptor: &Value| {
        let digest = descriptor["digest"].as_str().unwrap();
        let path = format!("layout/blobs/{}", digest.replace(':', "/"));
        assert_eq!(
            node.ok(&format!(
                "echo sha256:$(sha256sum <{path} | cut -c-64) $(stat -c %s {path})"
            )),
            format!("{digest} {}", descriptor["size"])
        );
        path
    };
    let read = |descriptor: &Value| node.json(&format!("cat {}", blob(descriptor)));
    let index = read(&node.json("cat layout/index.json")["manifests"][0]);
    for (position, architecture, binary) in [(0, other, "other"), (1, own, "$BINARY")] {
        let entry = &index["manifests"][position];
        let manifest = read(entry);
        assert_eq!(entry["platform"]["architecture"], architecture);
        assert_eq!(read(&manifest["config"])["architecture"], architecture);
        let layer = blob(&manifest["layers"][0]);
        node.ok(&format!(
            "tar -xOf {layer} ./usr/bin/devagent | cmp - {binary}"
        ));
        assert_has(
            &node.ok(&format!("tar -tf {layer}")),
            &["ld-linux", "libgcc_s"],
        );
    }

    for engine in ["docker", "podman"] {
        let table = rig.ok(&format!(
            "{engine} load -q -i image.tar >&2; {engine} run --rm {image} --demo h100 ls"
        ));
        assert_has(&table, &["8 GPUs"]);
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
