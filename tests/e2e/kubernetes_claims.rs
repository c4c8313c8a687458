//! What claims can ask for, with the newer feature gates on and off.

use devagent_tests::*;
use itertools::Itertools;

use crate::containers::install_nvidia_libraries;
use crate::kubernetes_dra::{add_classes, slices};
use crate::kubernetes_plugin::{assert_aligned_four, is_numbered, machine};

pub const GATES: &str = "ResourceHealthStatus=true,DRADeviceTaints=true,\
                     DRAExtendedResource=true,DRAConsumableCapacity=true";

pub fn start(node: &Node) -> Option<(Rig<'_>, Background)> {
    let rig = Rig::up("k8s", node)?;
    add_classes(&rig);
    let agent = rig.serve("--kubernetes dra");
    Some((rig, agent))
}

pub fn entries(rig: &Rig<'_>) -> Vec<Value> {
    let mut entries = Vec::new();
    for slice in slices(rig) {
        if let Some(devices) = slice["spec"]["devices"].as_array() {
            entries.extend_from_slice(devices);
        }
    }
    entries
}

/// Submits a pod whose one container uses a claim from each of these templates.
pub fn submit(rig: &Rig<'_>, name: &str, templates: &[&str]) {
    let mut claims = Vec::new();
    for (index, template) in templates.iter().enumerate() {
        claims.push(json!({"name": format!("c{index}"), "resourceClaimTemplateName": template}));
    }
    submit_with(rig, name, &claims);
}

pub fn submit_with(rig: &Rig<'_>, name: &str, claims: &[Value]) {
    let used = claims
        .iter()
        .map(|claim| json!({"name": claim["name"]}))
        .collect_vec();
    let container =
        json!({"name": "main", "image": "localhost/busybox:rig", "resources": {"claims": used}});
    let spec = json!({
        "hostNetwork": true,
        "terminationGracePeriodSeconds": 1,
        "resourceClaims": claims,
        "containers": [container],
    });
    rig.apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}),
    );
}

/// Makes a template that asks for so many of a class, and returns its name.
pub fn template(rig: &Rig<'_>, class: &str, count: u32, selector: &str) -> String {
    let name = format!("plain-{class}-{count}");
    let expression = format!("cel.bind(own, device.attributes['devagent.io'], {selector})");
    let selectors = json!([{"cel": {"expression": expression}}]);
    let request = json!({
        "name": "devices",
        "exactly": {
            "deviceClassName": format!("{class}.devagent.io"),
            "count": count,
            "selectors": selectors,
        },
    });
    let spec = json!({"spec": {"devices": {"requests": [request]}}});
    rig.apply(&json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name},
        "spec": spec,
    }));
    name
}

pub fn start_pod(rig: &Rig<'_>, name: &str, templates: &[&str], stem: &str) -> Vec<String> {
    submit(rig, name, templates);
    rig.nodes_in(name)
        .into_iter()
        .filter(|file| is_numbered(file, stem))
        .collect()
}

#[track_caller]
pub fn wait_for_event(rig: &Rig<'_>, pod: &str, words: &str) {
    wait_for(true, || {
        rig.ok(&format!(
            "kubectl get events --field-selector involvedObject.name={pod}"
        ))
        .contains(words)
    });
}

#[test]
#[ignore = "needs a rig"]
fn with_the_gates_on_a_plain_pod_runs_and_a_dead_gpu_evicts_it() {
    let mut node = machine("a100-mig", "[kubernetes]\nevict = false\n");
    node.use_nvml_stand_in();
    node.set("RIG_GATES", GATES);
    let Some((rig, _agent)) = start(&node) else {
        return;
    };
    assert!(
        rig.start_pod("plain", json!({"nvidia.com/gpu": 1}))
            .contains(&"/dev/nvidia1".to_owned())
    );
    let newer = "own.driver_semver.isGreaterThan(semver('550.0.0')) && \
                 own.compute_capability.major() == 8 && own.profile == ''";
    // Kubernetes 1.34 shows health only for a claim that the pod calls by the claim's own name.
    let spec = rig.json(&format!(
        "kubectl get resourceclaimtemplate {} -o json",
        template(&rig, "gpu", 1, newer)
    ));
    rig.apply(&json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": "mine"},
        "spec": spec["spec"]["spec"],
    }));
    submit_with(
        &rig,
        "claimed",
        &[json!({"name": "mine", "resourceClaimName": "mine"})],
    );
    assert!(rig.nodes_in("claimed").contains(&"/dev/nvidia0".to_owned()));
    submit(&rig, "greedy", &[&template(&rig, "gpu", 2, "true")]);
    wait_for_event(&rig, "greedy", "cannot allocate all claims");
    submit(
        &rig,
        "slice",
        &[&template(&rig, "partition", 1, "own.profile == '1g.5gb'")],
    );
    rig.wait_for_pod("slice", "Running");

    node.write("nvml/xid", "1 79 -1");
    let health = "kubectl get pod claimed -o 'jsonpath={.status.containerStatuses[0]\
                  .allocatedResourcesStatus[0].resources[0].health}'";
    wait_for("Unhealthy", || rig.ok(health));
    let taint = || {
        entries(&rig)
            .iter()
            .find(|entry| entry["name"] == "gpu-0000-1b-00-0")
            .map(|entry| entry["taints"][0].clone())
            .unwrap_or_default()
    };
    wait_for("devagent.io/unhealthy", || taint()["key"].clone());
    assert_eq!(taint()["effect"], "NoSchedule");
    node.configure(FAST);
    wait_for("greedy plain slice", || {
        rig.ok("kubectl get pods -o 'jsonpath={.items[*].metadata.name}'")
    });
}

#[test]
#[ignore = "needs a rig"]
fn a_nic_serves_several_claims_and_two_claims_share_a_container() {
    for gates in ["", GATES] {
        let mut node = machine("gaudi2", "");
        node.set("RIG_GATES", gates);
        let Some((rig, _agent)) = start(&node) else {
            return;
        };
        let [card, nic] = ["habana", "rdma"].map(|class| template(&rig, class, 1, "true"));
        assert_eq!(
            start_pod(&rig, "first", &[&card, &card, &nic], "/dev/accel/accel").len(),
            2
        );
        assert_eq!(
            rig.ok("kubectl exec first -- sh -c 'echo $HABANA_VISIBLE_DEVICES'")
                .split(',')
                .sorted()
                .join(","),
            "0,1"
        );
        let verbs = start_pod(&rig, "second", &[&card, &nic], "/dev/infiniband/uverbs");
        assert_eq!(
            verbs.len(),
            2,
            "the NIC's, and that of the card's own ports"
        );
        node.ok("devagent cordon accel7");
        let listed = || {
            entries(&rig)
                .into_iter()
                .filter(|entry| entry["attributes"]["name"]["string"] == "accel7")
                .map(|entry| entry["taints"][0]["key"].clone())
                .collect_vec()
        };
        let taints = if gates.is_empty() {
            Vec::new()
        } else {
            vec![json!("devagent.io/cordoned")]
        };
        wait_for(taints, listed);
    }
}

#[test]
#[ignore = "needs a rig"]
fn slots_spread_and_never_give_one_gpu_twice() {
    let node = machine(
        "h100",
        "[[devices]]\nmatch = 'gpu'\nslots = 2\n[[devices]]\nmatch = 'gpu2-7'\nowner = 'none'\n",
    );
    let Some((rig, _agent)) = start(&node) else {
        return;
    };
    let [one, two] = [1, 2].map(|count| template(&rig, "gpu", count, "true"));
    let gpus = [("a", &one), ("b", &two)]
        .map(|(name, template)| start_pod(&rig, name, &[template], "/dev/nvidia"));
    assert_eq!(gpus.each_ref().map(Vec::len), [1, 2]);
    submit(&rig, "c", &[&two]);
    wait_for_event(&rig, "c", "cannot allocate all claims");
    assert_ne!(start_pod(&rig, "d", &[&one], "/dev/nvidia"), gpus[0]);
    assert_has(
        &rig.ok("devagent export pod"),
        &["resourceClaimTemplateName: \"gpu-2\""],
    );
}

#[test]
#[ignore = "needs a rig"]
fn neuron_claims_are_aligned_or_told_how_and_cores_are_offered() {
    let node = machine("trn1.32xlarge", "");
    let Some((rig, _agent)) = start(&node) else {
        return;
    };
    start_pod(
        &rig,
        "one",
        &[&template(&rig, "neuron", 1, "true")],
        "/dev/neuron",
    );
    submit(&rig, "crooked", &[&template(&rig, "neuron", 4, "true")]);
    wait_for_event(&rig, "crooked", "matchAttribute: devagent.io/group4");
    assert_aligned_four(&start_pod(&rig, "aligned", &["neuron-4"], "/dev/neuron"));

    node.configure(&format!("{FAST}[kubernetes]\nneuron_cores = true\n"));
    wait_for(true, || {
        entries(&rig)
            .iter()
            .any(|entry| entry["attributes"]["class"]["string"] == "neuroncore")
    });
    let files = start_pod(
        &rig,
        "core",
        &[&template(&rig, "neuroncore", 1, "true")],
        "/dev/neuron",
    );
    assert_ne!(files, ["/dev/neuron0"], "a pod has that device whole");
    assert_eq!(
        rig.ok("kubectl exec core -- sh -c 'echo $NEURON_RT_VISIBLE_CORES'"),
        "0"
    );
    assert_eq!(
        start_pod(&rig, "pair", &["neuroncore-2"], "/dev/neuron").len(),
        1
    );
}

/// The first bytes of one version of the health stream. No kubelet before 1.36 shows the message.
fn health_stream(rig: &Rig<'_>, version: &str) -> String {
    rig.ok(&format!(
        "printf '\\0\\0\\0\\0\\0' | curl -sN --max-time 2 --http2-prior-knowledge --data-binary @- \
         -H content-type:application/grpc --unix-socket /var/lib/kubelet/plugins/devagent.io/dra.sock \
         http://localhost/{version}.DRAResourceHealth/NodeWatchResources | cat -v || true"
    ))
}

#[test]
#[ignore = "needs a rig"]
fn the_vendors_spec_is_used_and_only_a_fault_of_the_card_evicts_those_who_share_it() {
    let mut node = machine(
        "a100-mig",
        "xid = { 109 = 'latched' }\n[containers]\ndriver_files = 'vendor-cdi'\n\
         [[devices]]\nmatch = 'gpu0'\nslots = 4\n",
    );
    node.use_nvml_stand_in();
    node.set("RIG_GATES", GATES);
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    add_classes(&rig);
    install_nvidia_libraries(&rig);
    let _agent = rig.serve("--kubernetes dra");
    let uuid = node.wait_until("gpu0", "healthy")["uuid"].clone();
    let device = json!({"name": uuid, "containerEdits": {"env": ["FROM_VENDOR=yes"]}});
    let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [device]});
    node.write("nvidia.json", spec.to_string());
    rig.ok("mkdir -p /var/run/cdi; cp nvidia.json /var/run/cdi");

    let first = template(&rig, "gpu", 1, "own.name == 'gpu0'");
    for pod in ["a", "b"] {
        assert_eq!(start_pod(&rig, pod, &[&first], "/dev/nvidia").len(), 1);
    }
    assert_eq!(rig.ok("kubectl exec a -- sh -c 'echo $FROM_VENDOR'"), "yes");
    assert_eq!(
        rig.ok("kubectl exec a -- grep -c libcuda /proc/mounts || true"),
        "0"
    );

    node.write("nvml/xid", "0 109 -1");
    wait_for(["NoSchedule"; 3], || {
        entries(&rig)
            .iter()
            .filter(|entry| entry["attributes"]["name"]["string"] == "gpu0")
            .map(|entry| entry["taints"][0]["effect"].clone())
            .collect_vec()
    });
    for version in ["v1", "v1alpha1"] {
        wait_for_text("gpu0: XID 109", || health_stream(&rig, version));
    }
    let pods = || rig.ok("kubectl get pods -o 'jsonpath={.items[*].metadata.name}'");
    assert_eq!(pods(), "a b");

    node.write("nvml/xid", "0 79 -1");
    wait_for("", pods);
}
