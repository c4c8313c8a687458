//! What the cluster learns of a fault, and how it cordons a device.

use devagent_tests::*;
use itertools::Itertools;

use crate::kubernetes_dra::slices;
use crate::kubernetes_plugin::machine;

const PLUGIN: &str = "--kubernetes plugin";
const STATUS: &str = "root/sys/class/accel/accel0/device/status";
const GPU: &str = "nvidia.com/gpu";
const GAUDI: &str = "habana.ai/gaudi";

pub fn own_node(rig: &Rig<'_>) -> Value {
    rig.json("kubectl get node rig -o json")
}

/// The status and the message of one of the Node's conditions, or nothing if it is absent.
fn condition(rig: &Rig<'_>, name: &str) -> String {
    let node = own_node(rig);
    let conditions = node["status"]["conditions"].as_array().unwrap();
    let Some(found) = conditions.iter().find(|one| one["type"] == name) else {
        return String::new();
    };
    let status = found["status"].as_str().unwrap();
    let message = found["message"].as_str().unwrap();
    format!("{status} {message}")
}

#[track_caller]
pub fn wait_to_describe(rig: &Rig<'_>, object: &str, words: &str) {
    wait_for_text(words, || rig.ok(&format!("kubectl describe {object}")));
}

/// Makes `agent.conf` a kubeconfig for an account with only these rights.
pub fn use_account(rig: &Rig<'_>, verbs: &str) {
    rig.ok(&format!(
        "kubectl create serviceaccount agent; \
         kubectl create clusterrole agent --verb {verbs} --resource nodes"
    ));
    rig.ok(
        "kubectl create clusterrolebinding agent --clusterrole agent \
         --serviceaccount default:agent; cp $KUBECONFIG agent.conf",
    );
    rig.ok(
        "kubectl --kubeconfig agent.conf config set-credentials rig \
         --token $(kubectl create token agent)",
    );
}

#[test]
#[ignore = "needs a rig"]
fn a_fault_is_told_on_the_node_and_the_pod_and_recovery_clears_it() {
    let node = machine(
        "gaudi2",
        "[kubernetes]\ntaint = 'devagent.io/fault:NoSchedule'\n",
    );
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let agent = rig.serve(PLUGIN);
    rig.wait_for_allocatable(GAUDI, 8);
    rig.start_pod("job", json!({GAUDI: 8}));
    node.ok("devagent cordon accel5 --reason fan");
    wait_to_describe(&rig, "node rig", "accel5 is cordoned: fan");
    assert_eq!(
        condition(&rig, "AcceleratorProblem"),
        "False no device in service has a fault"
    );

    node.write(STATUS, "Malfunction");
    let reason = "accel0 is unhealthy: the driver reports: malfunction";
    wait_for(format!("True {reason}"), || {
        condition(&rig, "AcceleratorProblem")
    });
    wait_to_describe(&rig, "pod job", reason);
    assert_eq!(
        own_node(&rig)["spec"]["taints"][0]["key"],
        "devagent.io/fault"
    );
    assert_has(
        &rig.ok("kubectl get events -A --field-selector type=Warning,involvedObject.kind=Node"),
        &["DeviceFault"],
    );
    agent.wait_to_say("under the pod default/job");

    node.configure(&format!(
        "{FAST}[kubernetes]\ncondition = 'AcceleratedHardwareReady'\n"
    ));
    wait_for(format!("False {reason}"), || {
        condition(&rig, "AcceleratedHardwareReady")
    });
    assert_eq!(
        (
            condition(&rig, "AcceleratorProblem"),
            own_node(&rig)["spec"]["taints"].clone()
        ),
        (String::new(), Value::Null)
    );

    let writes = || agent.stderr().matches("updated the Node").count();
    let before = writes();
    for (status, state) in [("Operational", "healthy"), ("Malfunction", "unhealthy")]
        .into_iter()
        .cycle()
        .take(41)
    {
        node.write(STATUS, status);
        node.wait_until("accel0", state);
    }
    wait_for("True no device in service has a fault", || {
        condition(&rig, "AcceleratedHardwareReady")
    });
    assert!(writes() - before <= 8, "{}", agent.stderr());
}

#[test]
#[ignore = "needs a rig"]
fn the_annotation_cordons_and_leaves_an_operators_cordons_alone() {
    let node = machine(
        "gaudi2",
        "[[expect]]\nmatch = 'habana'\ncount = 8\n\
         [kubernetes]\nlabels = true\nvendor_labels = true\nsummary = true\n",
    );
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let agent = rig.serve(PLUGIN);
    node.ok("devagent cordon accel1 --reason fan");
    rig.ok("kubectl annotate node rig 'devagent.io/cordon=accel1-2, accel77'");
    rig.wait_for_allocatable(GAUDI, 6);
    wait_to_describe(
        &rig,
        "node rig",
        "\"accel77\" in devagent.io/cordon matches no device",
    );
    assert_eq!(
        condition(&rig, "AcceleratorProblem"),
        "False no device in service has a fault"
    );

    drop(agent);
    let alone =
        node.spawn("exec devagent serve --state-dir state --kubernetes plugin --socket alone.sock");
    alone.wait_to_say(" serving ");
    assert_has(
        &node.ok("devagent --socket alone.sock ls"),
        &["accel2 cordoned"],
    );
    drop(alone);
    let agent = rig.serve(PLUGIN);
    rig.ok("kubectl annotate node rig devagent.io/cordon-; \
            kubectl label node rig devagent.io/habana.vendor- habana.ai/other=kept");
    node.wait_until("accel2", "healthy");
    assert_eq!(node.device("accel1")["health"]["reason"], "fan");
    wait_for("habana", || {
        own_node(&rig)["metadata"]["labels"]["devagent.io/habana.vendor"].clone()
    });

    drop(agent);
    assert_eq!(rig.ok("devagent kubernetes clean"), "Cleaned 1 Node.");
    let left = own_node(&rig);
    assert!(
        !left.to_string().to_lowercase().contains("devagent"),
        "{left}"
    );
    assert_eq!(
        left["metadata"]["labels"]
            .as_object()
            .unwrap()
            .keys()
            .filter(|key| key.contains("habana"))
            .collect_vec(),
        ["habana.ai/other"]
    );
}

#[test]
#[ignore = "needs a rig"]
fn the_first_releases_rights_are_enough_and_a_new_token_is_read() {
    let node = machine("gaudi2", "[kubernetes]\nlabels = true\n");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    use_account(&rig, "get,patch");
    rig.ok("cp agent.conf good.conf; \
            kubectl --kubeconfig agent.conf config set-credentials rig --token expired");
    let variables = "HTTPS_PROXY=http://127.0.0.1:9 NO_PROXY=127.0.0.1 no_proxy=127.0.0.1 \
                     KUBECONFIG=agent.conf NODE_NAME=rig";
    let agent = rig.spawn(&format!(
        "{variables} exec devagent serve --state-dir state {PLUGIN}"
    ));
    agent.wait_to_say("Unauthorized");
    rig.ok("mv good.conf agent.conf");
    let count = || own_node(&rig)["metadata"]["labels"]["devagent.io/habana.count"].clone();
    wait_for("8", count);
    node.write(STATUS, "Malfunction");
    wait_for("7", count);
    rig.wait_for_allocatable(GAUDI, 7);
    assert_eq!(
        agent
            .stderr()
            .matches("faults are not reported to the cluster")
            .count(),
        1
    );
    assert_eq!(node.http().get("/v1/status")["problems"], json!([]));
}

fn cordoned(node: &Node) -> String {
    let devices = node.devices();
    let cordoned = devices.iter().filter(|device| device["cordon"].is_object());
    cordoned
        .map(|device| device["name"].as_str().unwrap())
        .join(" ")
}

fn mig_node() -> Node {
    let mut node = machine("a100-mig", "");
    node.use_nvml_stand_in();
    node
}

#[test]
#[ignore = "needs a rig"]
fn the_annotations_cordon_follows_a_card_and_its_forget_acts_once() {
    let node = mig_node();
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    node.ok("touch nvml/whole");
    let agent = rig.serve(PLUGIN);
    rig.wait_for_allocatable(GPU, 4);
    rig.ok("kubectl annotate node rig devagent.io/cordon=gpu3");
    wait_for("gpu3", || cordoned(&node));
    node.ok("rm nvml/whole");
    wait_for("gpu3 gpu4 gpu5 gpu6", || cordoned(&node));
    drop(agent);
    let agent = rig.serve(PLUGIN);
    node.wait_until("gpu0", "healthy");
    assert_eq!(cordoned(&node), "gpu3 gpu4 gpu5 gpu6");

    rig.ok("kubectl annotate --overwrite node rig devagent.io/cordon=gpu6");
    wait_for("gpu6", || cordoned(&node));
    node.ok("touch nvml/whole");
    wait_for("gpu3", || cordoned(&node));

    let break_gpu = || {
        node.write("nvml/xid", "0 79 -1");
        node.wait_until("gpu0", "unhealthy");
    };
    let forgotten = || {
        node.ok("devagent history gpu0 --json")
            .matches("devagent.io/forget")
            .count()
    };
    for count in [1, 2] {
        break_gpu();
        rig.ok("kubectl annotate node rig devagent.io/forget=gpu0,gpu77");
        node.wait_until("gpu0", "healthy");
        wait_for(Value::Null, || {
            own_node(&rig)["metadata"]["annotations"]["devagent.io/forget"].clone()
        });
        wait_for(count, forgotten);
    }
    wait_for_text("gpu77", || {
        rig.ok("kubectl get events --field-selector reason=ForgetRefused")
    });
    assert!(
        !rig.ok("kubectl get events")
            .contains("CordonMatchesNothing")
    );

    // An agent that may not remove the annotation carries it out once all the same.
    drop(agent);
    use_account(&rig, "get,list,watch");
    rig.ok("kubectl annotate node rig devagent.io/forget=gpu0");
    for is_restart in [false, true] {
        let agent = rig.spawn(&format!(
            "KUBECONFIG=agent.conf NODE_NAME=rig exec devagent serve --state-dir state {PLUGIN}"
        ));
        agent.wait_to_say("devagent.io/forget is done with, and stays");
        wait_for(3, forgotten);
        if !is_restart {
            break_gpu();
        }
        assert_eq!(node.device("gpu0")["health"]["state"], "unhealthy");
    }
}

/// A pod on the node that ignores SIGTERM, with these fields added to its container.
fn stubborn_pod(metadata: Value, more: Value) -> Value {
    let mut container = json!({
        "name": "main",
        "image": "localhost/busybox:rig",
        "command": ["sh", "-c", "trap '' TERM; sleep 9999"],
    });
    let more = more.as_object().unwrap().clone();
    container.as_object_mut().unwrap().extend(more);
    let spec = json!({
        "nodeName": "rig",
        "hostNetwork": true,
        "terminationGracePeriodSeconds": 9999,
        "containers": [container],
    });
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

/// Returns once the API server refuses every Event.
fn deny_events(rig: &Rig<'_>) {
    let object = |kind: &str, spec: Value| {
        let version = "admissionregistration.k8s.io/v1";
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": "deny"}, "spec": spec})
    };
    let rule = json!({
        "apiGroups": ["", "events.k8s.io"],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["events"],
    });
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "false", "message": "no Events here"}],
    });
    rig.apply(&object("ValidatingAdmissionPolicy", policy));
    let binding = json!({"policyName": "deny", "validationActions": ["Deny"]});
    rig.apply(&object("ValidatingAdmissionPolicyBinding", binding));

    let event = json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "trial"}});
    rig.node.write("event.json", event.to_string());
    wait_for_text("no Events here", || {
        rig.run("kubectl create --dry-run=server -f event.json")
            .stderr
    });
}

#[test]
#[ignore = "needs a rig"]
fn a_refused_event_holds_up_nothing_else() {
    let node = machine(
        "gaudi2",
        "[kubernetes]\ntaint = 'devagent.io/fault:NoSchedule'\n",
    );
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let agent = rig.serve(PLUGIN);
    rig.wait_for_allocatable(GAUDI, 8);
    let set_status = |holder: &str, status: &str| {
        let mut name = None;
        wait_for(true, || {
            let mut devices = node.devices().into_iter();
            let held = devices.find(|device| device["holders"][0]["id"] == holder);
            name = held.map(|device| device["name"].as_str().unwrap().to_owned());
            name.is_some()
        });
        node.write(&STATUS.replace("accel0", &name.unwrap()), status);
    };
    let faults_of = |kind: &str| {
        rig.ok(&format!(
            "kubectl get events -A --field-selector reason=DeviceFault,involvedObject.kind={kind}"
        ))
    };

    let long_name = "x".repeat(253);
    let one_card = json!({"resources": {"limits": {GAUDI: 1}}});
    rig.ok("kubectl create namespace old");
    wait_for(0, || {
        rig.run("kubectl -n old get serviceaccount default").status
    });
    rig.apply(&stubborn_pod(json!({"name": long_name}), one_card.clone()));
    rig.apply(&stubborn_pod(
        json!({"name": "job", "namespace": "old"}),
        one_card,
    ));
    rig.wait_for_pod("job -n old", "Running");
    rig.ok("kubectl delete namespace old --wait=false");

    set_status("old/job", "Malfunction");
    agent.wait_to_say("is being terminated");
    wait_for_text("malfunction", || condition(&rig, "AcceleratorProblem"));
    set_status(&format!("default/{long_name}"), "Needs reset");
    for kind in ["Node", "Pod"] {
        wait_for_text("needs reset", || faults_of(kind));
    }

    node.ok("for file in root/sys/class/accel/*/device/status; do echo Operational >$file; done");
    wait_for(Value::Null, || own_node(&rig)["spec"]["taints"].clone());
    deny_events(&rig);
    node.write(STATUS, "Disabled");
    agent.wait_to_say("no Events here");
    wait_for(
        "True accel0 is unhealthy: the driver reports: disabled",
        || condition(&rig, "AcceleratorProblem"),
    );
    wait_for("devagent.io/fault", || {
        own_node(&rig)["spec"]["taints"][0]["key"].clone()
    });
    rig.ok("kubectl delete validatingadmissionpolicybinding deny");
    wait_for_text("disabled", || faults_of("Node"));
}

#[test]
#[ignore = "needs a rig"]
fn the_fleets_check_fails_for_an_agent_that_is_gone_and_not_for_one_that_restarts() {
    const CHECK: &str = "devagent fleet --kubernetes --check";
    let node = machine("gaudi2", "[kubernetes]\nsummary = true\n");
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let offers = || own_node(&rig)["metadata"]["annotations"]["devagent.io/offers"].to_string();
    let expect_gone = || {
        let output = rig.fails(&format!("{CHECK} --json"), 1, &["rig: its agent is gone"]);
        let found: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(found["silent"], json!(["rig"]));
        assert!(!output.stderr.contains("passed over"), "{output}");
    };

    let agent = rig.serve(PLUGIN);
    rig.wait_for_allocatable(GAUDI, 8);
    wait_for_text(GAUDI, offers);
    rig.ok(CHECK);
    drop(agent);
    rig.wait_for_allocatable(GAUDI, 0);
    rig.wait_for_allocatable("rdma/infiniband", 0);
    expect_gone();

    // A new pod of the chart's that is not yet Ready is a restart, until it fails.
    let metadata = json!({"name": "agent", "labels": {"devagent.io/release": "devagent"}});
    let script = "until test -e /dev/shm/end; do sleep 1; done; false";
    let starting = json!({
        "command": ["sh", "-c", script],
        "readinessProbe": {"exec": {"command": ["false"]}},
    });
    rig.apply(&stubborn_pod(metadata, starting));
    rig.wait_for_pod("agent", "Running");
    rig.ok(CHECK);
    rig.ok("kubectl exec agent -- touch /dev/shm/end");
    wait_for(true, || {
        let pod = rig.json("kubectl get pod agent -o json");
        pod["status"]["containerStatuses"][0]["restartCount"].as_u64() > Some(0)
    });
    expect_gone();
    rig.ok("kubectl delete pod agent --force");

    let agent = rig.serve("--kubernetes dra");
    wait_for("\"devagent.io\"", offers);
    wait_for(false, || slices(&rig).is_empty());
    rig.ok(CHECK);
    // The kubelet removes the slices of a driver that it has registered, and of no other.
    agent.wait_to_say("registered the DRA driver");
    drop(agent);
    wait_for(true, || slices(&rig).is_empty());
    expect_gone();
}
