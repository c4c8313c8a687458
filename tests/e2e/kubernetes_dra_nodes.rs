//! Claims for many NICs and for whole nodes, and what they cost the API server.

use devagent_tests::*;
use itertools::Itertools;

use crate::history::events;
use crate::kubernetes_claims::{
    GATES, entries, start, start_pod, submit, submit_with, template, wait_for_event,
};
use crate::kubernetes_dra::{add_classes, submit_exported_pod};
use crate::kubernetes_plugin::{count_numbered, machine};

const EFA: &str = "vpc.amazonaws.com/efa";
const VERBS: &str = "/dev/infiniband/uverbs";

/// The verb and the path of each call that the agent has made.
fn api_calls(rig: &Rig<'_>) -> Vec<String> {
    rig.ok("cat /var/log/audit.log")
        .lines()
        .filter_map(|line| line.parse::<Value>().ok())
        .filter(|record| record["stage"] == "RequestReceived")
        .map(|record| format!("{} {}", record["verb"], record["requestURI"]))
        .collect()
}

fn serve_audited(rig: &Rig<'_>) -> Background {
    rig.spawn(
        "KUBECONFIG=/etc/kubernetes/audited.conf NODE_NAME=rig \
         exec devagent serve --state-dir state --kubernetes dra",
    )
}

/// Waits until the slices offer the next slot of this many devices.
fn wait_for_second_slots(rig: &Rig<'_>, count: usize) {
    wait_for(count, || {
        entries(rig)
            .iter()
            .filter(|entry| entry["name"].as_str().unwrap().ends_with("--1"))
            .count()
    });
}

#[test]
#[ignore = "needs a rig"]
fn pods_spread_over_nics_at_three_calls_each_and_a_claim_gets_no_nic_twice() {
    for gates in ["", GATES] {
        let mut node = machine("h100", "[[devices]]\nmatch = 'gpu'\nslots = 4\n");
        node.set("RIG_GATES", gates);
        let Some(rig) = Rig::up("k8s", &node) else {
            return;
        };
        add_classes(&rig);
        let _agent = serve_audited(&rig);
        let mut nics = start_pod(&rig, "first", &["gpu-1", "rdma-1"], VERBS);
        wait_for_second_slots(&rig, 2);

        let mut in_use = 2;
        for (name, templates) in [
            ("one", &["rdma-1"][..]),
            ("two", &["gpu-1", "rdma-1"]),
            ("many", &["gpu-4", "rdma-2"]),
        ] {
            let before = api_calls(&rig).len();
            submit(&rig, name, templates);
            let files = rig.nodes_in(name);
            in_use += count_numbered(&files, VERBS) + count_numbered(&files, "/dev/nvidia");
            wait_for_second_slots(&rig, in_use);
            let calls = api_calls(&rig).split_off(before);
            assert!((1..=3).contains(&calls.len()), "{name}: {calls:#?}");
            nics.extend(files.into_iter().filter(|file| file.starts_with(VERBS)));
        }
        assert_eq!(nics.iter().unique().count(), 5, "{nics:?}");

        // The second of these starts just as the first one's slots become free.
        assert_eq!(start_pod(&rig, "all", &["rdma-8"], VERBS).len(), 8);
        rig.ok("kubectl delete pod all --wait=false");
        assert_eq!(start_pod(&rig, "next", &["rdma-8"], VERBS).len(), 8);
        let listed = rig.ok("kubectl exec next -- sh -c 'echo $NCCL_IB_HCA'");
        assert_eq!(listed.split(',').unique().count(), 8, "{listed}");

        assert_a_shared_claim_names_only_the_pods_that_run(&rig);
    }
}

#[test]
#[ignore = "needs a rig"]
fn a_pod_costs_three_calls_however_many_claims_it_has() {
    let node = machine("h100", "");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    add_classes(&rig);
    let _agent = serve_audited(&rig);
    let spec = rig.json("kubectl get resourceclaimtemplate gpu-1 -o json")["spec"]["spec"].clone();
    let claim = |name: &str| {
        json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"name": name},
            "spec": spec,
        })
    };
    rig.apply(&claim("ours"));
    let ours = json!({"name": "ours", "resourceClaimName": "ours"});
    submit_with(&rig, "first", std::slice::from_ref(&ours));
    rig.wait_for_pod("first", "Running");

    let [gpu, other_gpu, nic] = [("a", "gpu-1"), ("b", "gpu-1"), ("c", "rdma-1")]
        .map(|(name, template)| json!({"name": name, "resourceClaimTemplateName": template}));
    let mut nics_in_use = 0;
    let mut calls_for = |name: &str, claims: &[&Value], gpus: usize| {
        let before = api_calls(&rig).len();
        submit_with(&rig, name, &claims.iter().copied().cloned().collect_vec());
        assert_eq!(count_numbered(&rig.nodes_in(name), "/dev/nvidia"), gpus);
        nics_in_use += 1;
        wait_for_second_slots(&rig, nics_in_use);
        api_calls(&rig).split_off(before)
    };
    for (name, claims, gpus) in [
        ("three", &[&gpu, &other_gpu, &nic][..], 2),
        ("beside", &[&gpu, &nic], 1),
        // The kubelet of 1.34.3 prepares no claim that comes after a prepared one.
        ("with", &[&gpu, &nic, &ours], 2),
    ] {
        let calls = calls_for(name, claims, gpus);
        assert!(calls.len() <= 3, "{name}: {calls:#?}");
    }

    // A namespace that has many claims is listed only once.
    let many = (0..100).map(|number| claim(&format!("a{number}")));
    rig.apply(&json!({"apiVersion": "v1", "kind": "List", "items": many.collect_vec()}));
    let lists = ["crowded", "later"].map(|name| {
        let calls = calls_for(name, &[&gpu, &nic], 1);
        calls.iter().filter(|call| call.contains("limit=")).count()
    });
    assert_eq!(lists, [1, 0]);
}

fn assert_a_shared_claim_names_only_the_pods_that_run(rig: &Rig<'_>) {
    let name = template(rig, "gpu", 1, "own.name == 'gpu7'");
    let template = rig.json(&format!("kubectl get resourceclaimtemplate {name} -o json"));
    rig.apply(&json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": "ours"},
        "spec": template["spec"]["spec"],
    }));
    let holders = || {
        let gpu = rig.node.device("gpu7");
        let holders = gpu["holders"].as_array().unwrap();
        holders
            .iter()
            .map(|holder| &holder["id"])
            .join(" ")
            .replace('"', "")
    };
    let ours = json!({"name": "ours", "resourceClaimName": "ours"});
    submit_with(rig, "early", std::slice::from_ref(&ours));
    rig.wait_for_pod("early", "Running");

    submit_with(rig, "late", &[ours]);
    wait_for("default/early default/late", holders);

    rig.ok("kubectl delete pod early");
    wait_for("default/late", holders);
    wait_for("held held released", || {
        column(&events(rig.node, "gpu7"), "type").join(" ")
    });
    let metrics = rig.node.http().get("/metrics");
    let metrics = metrics.as_str().unwrap();
    assert!(metrics.contains("pod=\"late\"") && !metrics.contains("pod=\"early\""));
}

/// Turns the demo `h100` into a p5, which has 32 EFAs.
const ADD_EFAS: &str = r#"devagent demo trn3 donor >/dev/null
    old=0000:10:19.0
    mkdir -p root/sys/devices/pci0000:10 root/sys/bus/pci/drivers/efa
    for n in $(seq 0 31); do
        new=0000:10:$(printf %02x $n).0 name=efa$n verbs=uverbs$((100 + n))
        at=sys/devices/pci0000:10/$new
        cp -a donor/sys/devices/pci0000:10/$old root/$at
        mv root/$at/infiniband/* root/$at/infiniband/$name
        mv root/$at/infiniband_verbs/* root/$at/infiniband_verbs/$verbs
        echo $name >root/$at/infiniband_verbs/$verbs/ibdev
        ln -srfn root/$at root/$at/infiniband/$name/device
        ln -srfn root/$at root/$at/infiniband_verbs/$verbs/device
        ln -sr root/$at root/sys/bus/pci/devices/
        ln -sr root/$at root/sys/bus/pci/drivers/efa/
        ln -sr root/$at/infiniband/$name root/sys/class/infiniband/
        ln -sr root/$at/infiniband_verbs/$verbs root/sys/class/infiniband_verbs/
        mknod root/dev/infiniband/$verbs c 120 $((200 + n))
    done"#;

/// Submits a pod whose claim has a device already, as if the scheduler had yet to hear that the
/// device is taken.
fn submit_with_stale_allocation(rig: &Rig<'_>, name: &str, device: &Value) {
    let template = rig.json("kubectl get resourceclaimtemplate rdma-1 -o json");
    rig.apply(&json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": template["spec"]["spec"],
    }));
    let result =
        json!({"request": "devices", "driver": "devagent.io", "pool": "rig", "device": device});
    let patch = json!({"status": {"allocation": {"devices": {"results": [result]}}}});
    rig.ok(&format!(
        "kubectl patch resourceclaim {name} --subresource status --type merge -p '{patch}'"
    ));
    submit_with(
        rig,
        name,
        &[json!({"name": "c", "resourceClaimName": name})],
    );
}

#[test]
#[ignore = "needs a rig"]
fn a_plain_pod_or_the_exported_one_takes_a_whole_p5() {
    let config = "[kubernetes]\nlabels = true\n[[devices]]\nmatch = 'infiniband'\nowner = 'none'\n";
    let mut node = machine("h100", config);
    node.ok(ADD_EFAS);
    node.set("RIG_GATES", GATES);
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    add_classes(&rig);
    let _agent = serve_audited(&rig);
    wait_for(40, || entries(&rig).len());
    rig.wait_for_allocatable(EFA, 32);

    let before = api_calls(&rig).len();
    let files = rig.start_pod("plain", json!({"nvidia.com/gpu": 8, EFA: 32}));
    let counts = ["/dev/nvidia", VERBS].map(|stem| count_numbered(&files, stem));
    assert_eq!(counts, [8, 32]);
    wait_for(8, || entries(&rig).len());
    let calls = api_calls(&rig).split_off(before);
    assert!(calls.len() <= 3, "{calls:#?}");
    wait_for("default/plain", || {
        node.device("efa0")["holders"][0]["id"].clone()
    });
    assert!(!node.ok("devagent ls").contains("withheld"));

    submit_with_stale_allocation(&rig, "late", &node.device("efa0")["id"]);
    wait_for_event(&rig, "late", "pod default/plain got efa0 first");
    rig.ok("kubectl delete pod late; kubectl delete resourceclaim late; kubectl delete pod plain");
    wait_for(40, || entries(&rig).len());

    // A claim and a plain pod that come at once get different EFAs.
    submit(&rig, "claimed", &["rdma-16"]);
    let mut files = rig.start_pod("half", json!({EFA: 16}));
    files.extend(rig.nodes_in("claimed"));
    let files = files.into_iter().unique().collect_vec();
    assert_eq!(count_numbered(&files, VERBS), 32);
    rig.wait_for_allocatable(EFA, 16);
    rig.ok("kubectl delete pod claimed half");
    wait_for(40, || entries(&rig).len());

    assert_has(
        &rig.ok("devagent export pod"),
        &["\"gpu-8\"", "\"rdma-32\""],
    );

    submit_exported_pod(&rig, "whole");
    let files = rig.nodes_in("whole");
    let counts = ["/dev/nvidia", VERBS].map(|stem| count_numbered(&files, stem));
    assert_eq!(counts, [8, 32]);

    // Kueue admits only claims that have a count.
    let modes = rig.ok("kubectl get resourceclaims \
                        -o 'jsonpath={.items[*].spec.devices.requests[*].exactly.allocationMode}'");
    assert_eq!(modes, "ExactCount ExactCount");
    rig.wait_for_allocatable(EFA, 0);
}

#[test]
#[ignore = "needs a rig"]
fn the_cores_of_a_trn2_go_to_a_plain_pod_or_to_the_exported_one() {
    let mut node = machine("trn3", "[kubernetes]\nlabels = true\nneuron_cores = true\n");
    node.ok("grep -rlE 'Trn3|trn3|Trainium3|0x7564' root/sys | \
             xargs sed -i -E 's/(Trn|trn|Trainium)3/\\12/; s/0x7564/0x7364/'");
    node.set("RIG_GATES", GATES);
    let Some((rig, _agent)) = start(&node) else {
        return;
    };
    assert_eq!(node.device("neuron0")["architecture"], "trn2");
    let files = rig.start_pod("plain", json!({"aws.amazon.com/neuroncore": 4}));
    assert_eq!(count_numbered(&files, "/dev/neuron"), 1);
    rig.ok("kubectl delete pod plain");

    submit_exported_pod(&rig, "whole");
    let files = rig.nodes_in("whole");
    let counts = ["/dev/neuron", VERBS].map(|stem| count_numbered(&files, stem));
    assert_eq!(counts, [16, 8]);
    let listed = rig.ok("kubectl exec whole -- sh -c 'echo $AWS_NEURON_VISIBLE_DEVICES'");
    assert_eq!(listed, (0..16).join(","));

    submit(&rig, "more", &["neuroncore-1"]);
    wait_for_text("cannot allocate all claims", || {
        rig.ok("kubectl get events --field-selector involvedObject.name=more")
    });
}
