//! `repair` on a recording, where nothing is reset or rebooted, and the test after a reboot.

use std::fs::File;
use std::io::Write;

use devagent_tests::*;
use serde_json::{Value, json};

/// A config whose one test fails while the file `broken` exists.
pub fn with_test(node: &Node, rest: &str) -> String {
    let broken = node.path("broken");
    format!(
        "{FAST}{rest}\n[[tests]]\nname = 'burn'\nmatch = 'gpu'\n\
         run = ['/bin/sh', '-c', '! test -e {}']\n",
        broken.display()
    )
}

/// Appends an Xid of the card at this address to a kernel's log.
pub fn log_xid(node: &Node, log: &str, pci: &Value, xid: u32) {
    let slot = pci.as_str().unwrap().trim_end_matches(".0");
    let sequence = node.read(log).lines().count() + 1;
    let line = format!("3,{sequence},1,-;NVRM: Xid (PCI:{slot}): {xid}, pid=1, name=a, broken\n");
    let mut file = File::options().append(true).open(node.path(log)).unwrap();
    file.write_all(line.as_bytes()).unwrap();
}

pub fn raise(node: &Node, gpu: &str, xid: u32) {
    log_xid(node, "root/dev/kmsg", &node.device(gpu)["pci"], xid);
    node.wait_until(gpu, "unhealthy");
}

/// The outcome of each `repair` in the history, with spaces between them.
pub fn outcomes(shell: &impl Shell) -> String {
    let history = shell.json("devagent history --type repair --json");
    let events = history["events"].as_array().unwrap().iter();
    itertools::join(
        events.map(|it| it["repair"]["outcome"].as_str().unwrap()),
        " ",
    )
}

fn serve(config: impl Fn(&Node) -> String) -> (Node, Background) {
    let mut node = Node::new("h100");
    node.write("root/dev/kmsg", "");
    node.configure(&config(&node));
    let agent = node.serve();
    (node, agent)
}

fn reboot(node: &mut Node, agent: Background, boot: &str) -> Background {
    drop(agent);
    node.write("root/dev/kmsg", "");
    node.write("root/proc/sys/kernel/random/boot_id", boot);
    node.serve()
}

#[test]
fn a_dry_run_gives_each_faulty_devices_steps_and_what_it_would_wait_for() {
    let (node, _agent) = serve(|_| FAST.to_owned());
    assert_eq!(node.ok("devagent repair"), "There is nothing to repair.");
    let _holder = node.hold("", "gpu0");
    for (gpu, xid) in [("gpu0", 48), ("gpu1", 79), ("gpu2", 54), ("gpu3", 48)] {
        raise(&node, gpu, xid);
    }
    node.ok("devagent cordon gpu3");

    let repairs = &node.json("devagent repair --dry-run --json")["repairs"];
    assert_eq!(column(repairs, "device"), ["gpu0", "gpu1", "gpu2"]);
    assert_eq!(
        column(repairs, "outcome"),
        ["planned", "planned", "refused"]
    );
    assert_eq!(repairs[0]["steps"], json!(["reset", "test"]));
    assert_eq!(repairs[1]["steps"], json!(["reboot", "test"]));

    assert_has(
        &node.ok("devagent repair --dry-run gpu0 gpu3"),
        &[
            "gpu0 would be repaired (reset, test): it would wait, since lease",
            "gpu3 would be repaired (reset, test)",
        ],
    );
    node.fails("devagent repair gpu9", 2, &["gpu9"]);
    assert_eq!(outcomes(&node), "");
}

#[test]
fn nothing_is_reset_or_rebooted_on_a_recording() {
    let (node, _agent) = serve(|_| format!("{FAST}[repair]\nallow = ['reset', 'reboot']"));
    for program in ["nvidia-smi", "systemctl"] {
        let called = node.path("called");
        let script = format!("#!/bin/sh\n: >{}\n", called.display());
        node.write(&format!("bin/{program}"), script);
    }
    raise(&node, "gpu0", 48);
    raise(&node, "gpu1", 79);

    let output = node.run("devagent repair --reboot");
    assert_eq!(output.status, 1, "{output}");
    assert_has(
        &output.stdout,
        &["gpu1 is not repaired: this is a recording"],
    );
    assert!(!node.path("called").exists());
    assert_eq!(column(&node.device("gpu0")["faults"], "code"), ["xid-48"]);
    wait_for(true, || node.device("gpu2")["usable"].clone());
}

#[test]
fn only_an_operator_repairs_and_only_through_the_agent() {
    let (node, agent) = serve(|_| FAST.to_owned());
    raise(&node, "gpu0", 48);
    if node.ok("id -u") == "0" {
        node.admit_nobody();
        node.fails("nobody devagent repair", 1, &["only root"]);
        node.fails("nobody devagent repair --resume", 1, &["only root"]);
        assert_has(
            &node.ok("nobody devagent repair --dry-run"),
            &["gpu0 would"],
        );
    }

    drop(agent);
    node.fails("devagent repair", 1, &["agent"]);
    assert_has(&node.ok("devagent repair --dry-run"), &["gpu0 would"]);

    for (config, word) in [("allow = ['kill']", "kill"), ("max_nodes = 0", "nonzero")] {
        node.configure(&format!("[repair]\n{config}"));
        node.fails("devagent serve --state-dir state", 2, &[word]);
    }
}

#[test]
fn a_card_whose_fault_a_reboot_has_cleared_is_tested_before_it_returns() {
    let (mut node, agent) = serve(|node| with_test(node, "repeats = 0"));
    raise(&node, "gpu0", 79);
    node.write("broken", "");
    let agent = reboot(&mut node, agent, "second");
    assert_eq!(node.device("gpu0")["usable"], false);
    wait_for("failed", || outcomes(&node));
    assert_eq!(
        column(&node.device("gpu0")["faults"], "code"),
        ["test-failed"]
    );

    node.ok("rm broken");
    let _agent = reboot(&mut node, agent, "third");
    wait_for("failed repaired", || outcomes(&node));
    assert_eq!(node.device("gpu0")["usable"], true);
    let history = node.json("devagent history gpu0 --type fault,tested,recovered --json");
    assert_eq!(
        column(&history["events"], "type"),
        ["fault", "tested", "fault", "tested", "recovered"]
    );
}

#[test]
fn with_no_test_to_run_a_card_comes_back_untested() {
    let (mut node, agent) = serve(|_| FAST.to_owned());
    raise(&node, "gpu0", 79);
    let agent = reboot(&mut node, agent, "second");
    agent.wait_to_say("WARN gpu0 came back untested");
    assert_eq!(node.device("gpu0")["usable"], true);
    assert_eq!(outcomes(&node), "untested");
}

#[test]
fn a_damaged_file_forgets_no_fence_and_stops_the_agents_own_repairs() {
    let (mut node, agent) = serve(|node| with_test(node, ""));
    raise(&node, "gpu0", 79);
    node.write("broken", "");
    node.write("state/repairs.json", "{\"version\": 1, \"cases\": 7");
    let agent = reboot(&mut node, agent, "second");

    wait_for("failed", || outcomes(&node));
    agent.wait_to_say("the count of earlier repairs is lost");
    assert_has(&node.run("devagent doctor").stdout, &["repair --resume"]);
    node.ok("devagent repair --resume");
    wait_for(false, || {
        node.run("devagent doctor").stdout.contains("--resume")
    });
}
