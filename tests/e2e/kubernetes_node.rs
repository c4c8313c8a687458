//! What the cluster learns of a fault, and how it cordons a device.

use devagent_tests::*;
use itertools::Itertools;

use crate::kubernetes_plugin::machine;

const PLUGIN: &str = "--kubernetes plugin";
const STATUS: &str = "root/sys/class/accel/accel0/device/status";
const GAUDI: &str = "habana.ai/gaudi";

fn own_node(rig: &Rig<'_>) -> Value {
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
fn wait_to_describe(rig: &Rig<'_>, object: &str, words: &str) {
    wait_for_text(words, || rig.ok(&format!("kubectl describe {object}")));
}

/// Makes `agent.conf` a kubeconfig for an account with only these rights.
fn use_account(rig: &Rig<'_>, verbs: &str) {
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
