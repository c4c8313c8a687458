//! What sets a Node's conditions and its taint, and so has a repair controller end its pods.

use devagent_tests::*;
use itertools::Itertools;

use crate::kubernetes_node::own_node;
use crate::kubernetes_plugin::machine;

const PLUGIN: &str = "--kubernetes plugin";
const ACCELERATORS: &str = "AcceleratedHardwareReady";
const NICS: &str = "NetworkAdapterProblem";
const REPAIR: &str = "[kubernetes]\nlabels = true\ncondition = 'AcceleratedHardwareReady'\n\
                      taint = 'devagent.io/fault:NoSchedule'\n";

fn condition(rig: &Rig<'_>, name: &str) -> Value {
    let node = own_node(rig);
    let mut conditions = node["status"]["conditions"].as_array().unwrap().iter();
    conditions
        .find(|one| one["type"] == name)
        .cloned()
        .unwrap_or_default()
}

/// Waits for a status and a reason, and returns the condition.
#[track_caller]
fn wait_for_condition(rig: &Rig<'_>, name: &str, status: &str, reason: &str) -> Value {
    let mut found = Value::Null;
    wait_for(json!([status, reason]), || {
        found = condition(rig, name);
        json!([found["status"], found["reason"]])
    });
    found
}

fn is_tainted(rig: &Rig<'_>) -> bool {
    own_node(rig)["spec"]["taints"].is_array()
}

/// The reason and the message of each of devagent's Events of one type.
fn events(rig: &Rig<'_>, kind: &str) -> String {
    rig.ok(&format!(
        "kubectl get events --field-selector reportingComponent=devagent,type={kind} \
         -o 'jsonpath={{range .items[*]}}{{.reason}} {{.message}}{{\"\\n\"}}{{end}}'"
    ))
}

/// Returns once the new agent has written to its Node.
fn restart(rig: &Rig<'_>, agent: Background) -> Background {
    drop(agent);
    rig.ok("kubectl label node rig devagent.io/gpu.vendor-");
    let agent = rig.serve(PLUGIN);
    agent.wait_to_say("updated the Node");
    agent
}

fn unload_driver(node: &Node) {
    node.ok("cd root; paths=$(find sys -name driver -lname '*/nvidia'; \
             echo proc/driver/nvidia sys/bus/pci/drivers/nvidia)
         tar -cf ../driver.tar $paths; rm -r $paths");
}

fn load_driver(node: &Node) {
    node.ok("tar -C root -xf driver.tar");
}

/// Starts a DaemonSet that, like the GPU Operator's, does not tolerate devagent's taint.
fn run_installer(rig: &Rig<'_>, name: &str) {
    let labels = json!({"app": name});
    let container = json!({"name": "main", "image": "localhost/busybox:rig"});
    let template = json!({
        "metadata": {"labels": labels},
        "spec": {"hostNetwork": true, "containers": [container]},
    });
    rig.apply(&json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }));
    wait_for(1, || {
        rig.json(&format!("kubectl get daemonset {name} -o json"))["status"]["numberReady"].clone()
    });
}

#[test]
#[ignore = "needs a rig"]
fn a_driver_gets_time_to_come_and_no_taint_keeps_its_installer_away() {
    let mut node = machine("a100-mig", "");
    node.use_nvml_stand_in();
    let set_grace = |grace: &str| {
        node.configure(&format!(
            "{FAST}rescan = '1s'\nstartup_grace = '{grace}'\n[nvidia]\nnvml_timeout = '1h'\n\
             [[expect]]\nmatch = 'gpu'\ncount = 4\n{REPAIR}"
        ));
    };
    set_grace("1h");
    unload_driver(&node);
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let agent = rig.serve(PLUGIN);
    let waiting = wait_for_condition(&rig, ACCELERATORS, "True", "DevagentFaultTolerated");
    assert_has(
        &waiting["message"].to_string(),
        &["no driver is bound", "expected 4"],
    );
    wait_for_text("expected 4", || events(&rig, "Normal"));
    assert_has(&events(&rig, "Normal"), &["DeviceStarting", "no driver"]);
    assert_eq!(events(&rig, "Warning"), "");
    assert!(!is_tainted(&rig));

    set_grace("1s");
    wait_for_condition(&rig, ACCELERATORS, "False", "DevagentInspectionRequired");
    run_installer(&rig, "late");
    load_driver(&node);
    wait_for_condition(&rig, ACCELERATORS, "True", "DevagentNoFault");

    // A driver that goes has the grace time anew, and that ends with no other change.
    set_grace("1h");
    let agent = restart(&rig, agent);
    unload_driver(&node);
    wait_for_condition(&rig, ACCELERATORS, "True", "DevagentFaultTolerated");
    set_grace("20s");
    wait_for_condition(&rig, ACCELERATORS, "False", "DevagentInspectionRequired");
    assert!(!is_tainted(&rig));
    set_grace("1h");
    load_driver(&node);
    node.wait_until("gpu6", "healthy");
    let agent = restart(&rig, agent);

    node.write("nvml/xid", "0 79 -1");
    let bad = wait_for_condition(&rig, ACCELERATORS, "False", "DevagentRebootRequired");
    wait_for(true, || is_tainted(&rig));
    unload_driver(&node);
    run_installer(&rig, "upgrade");
    load_driver(&node);
    wait_for(true, || is_tainted(&rig));

    // While the GPU Operator is at work, the GPUs wait for their driver's answer like this.
    drop(agent);
    node.ok("touch nvml/hang");
    let _agent = rig.serve(PLUGIN);
    run_installer(&rig, "operator");
    let still_bad = condition(&rig, ACCELERATORS);
    for field in ["status", "reason", "lastTransitionTime"] {
        assert_eq!(still_bad[field], bad[field]);
    }
}

#[test]
#[ignore = "needs a rig"]
fn only_a_lasting_fault_of_an_accelerator_marks_a_node_and_a_restart_changes_nothing() {
    let node = machine("h100", "");
    let configure = |health: &str| {
        node.configure(&format!(
            "[health]\npoll = '20ms'\nrecovery = '1h'\nxid = {{ 109 = 'latched' }}\n{health}\n\
             [[expect]]\nmatch = 'infiniband'\ncount = 7\n\
             [[expect]]\nmatch = 'gpu'\ncount = 8\n{REPAIR}"
        ));
    };
    configure("");
    let port = |name: &str| format!("root/sys/class/infiniband/{name}/ports/1");
    let uncabled = port("mlx5_7");
    node.ok(&format!(
        "echo 1: DOWN >{uncabled}/state; rm -rf {uncabled}/*counters"
    ));
    let log_xid = |sequence: u32, gpu: &str, xid: u32| {
        let pci = node.device(gpu)["pci"].as_str().unwrap().replace(".0", "");
        let line = format!("3,{sequence},{sequence}000,-;NVRM: Xid (PCI:{pci}): {xid}, pid=7");
        node.ok(&format!("echo '{line}' >>root/dev/kmsg"));
    };
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    // This comes after the rig has copied the machine's device files into its own `/dev`.
    node.write("root/dev/kmsg", "");
    let agent = rig.serve(PLUGIN);
    wait_for_condition(&rig, NICS, "False", "DevagentNoFault");

    node.write(&format!("{}/state", port("mlx5_3")), "1: DOWN");
    let down = wait_for_condition(&rig, NICS, "True", "DevagentInspectionRequired");
    assert_has(
        &down["message"].to_string(),
        &["mlx5_3 is unhealthy", "expected 7"],
    );
    let agent = restart(&rig, agent);
    assert_eq!(condition(&rig, NICS), down);

    configure("startup_grace = '10ms'");
    log_xid(1, "gpu0", 109);
    log_xid(2, "gpu1", 61);
    for xid in ["XID 109", "XID 61"] {
        wait_for_text(xid, || condition(&rig, ACCELERATORS)["message"].to_string());
    }
    wait_for_condition(&rig, ACCELERATORS, "True", "DevagentFaultTolerated");
    assert!(!is_tainted(&rig));

    log_xid(3, "gpu2", 48);
    let reset = wait_for_condition(&rig, ACCELERATORS, "False", "DevagentResetRequired");
    log_xid(4, "gpu3", 79);
    let reboot = wait_for_condition(&rig, ACCELERATORS, "False", "DevagentRebootRequired");
    assert_eq!(reboot["lastTransitionTime"], reset["lastTransitionTime"]);
    let _agent = restart(&rig, agent);
    assert_eq!(condition(&rig, ACCELERATORS), reboot);
    assert!(is_tainted(&rig));

    rig.ok("kubectl annotate node rig devagent.io/cordon=gpu2-3 devagent.io/forget=mlx5_3");
    wait_for_condition(&rig, ACCELERATORS, "True", "DevagentFaultTolerated");
    wait_for(false, || is_tainted(&rig));
    wait_for_condition(&rig, NICS, "True", "DevagentExpectationUnmet");

    // The Events of the cordons come after any that a restart could have repeated.
    wait_for_text("DeviceCordoned", || events(&rig, "Normal"));
    let warnings = events(&rig, "Warning");
    assert_has(&warnings, &["mlx5_3 is unhealthy", "XID 79"]);
    assert!(warnings.lines().all_unique(), "{warnings}");
}

#[test]
#[ignore = "needs a rig"]
fn a_wait_that_does_not_end_sets_the_condition() {
    let mut node = machine("a100-mig", &format!("wait_limit = '20s'\n{REPAIR}"));
    node.use_nvml_stand_in();
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let agent = rig.serve(PLUGIN);
    wait_for_condition(&rig, ACCELERATORS, "True", "DevagentNoFault");

    node.write("nvml/fabric1", "2");
    wait_for_condition(&rig, ACCELERATORS, "True", "DevagentFaultTolerated");
    let bad = wait_for_condition(&rig, ACCELERATORS, "False", "DevagentInspectionRequired");
    assert_has(&bad["message"].to_string(), &["has not finished"]);
    assert!(!is_tainted(&rig), "Fabric Manager's pod may need the node");
    let _agent = restart(&rig, agent);
    assert_eq!(condition(&rig, ACCELERATORS), bad);

    node.write("nvml/fabric1", "3");
    wait_for_condition(&rig, ACCELERATORS, "True", "DevagentNoFault");
}
