//! The history, trespass, and what one user may see of another.

use devagent_tests::*;

use crate::readings::EAGER;

pub fn events(shell: &dyn Shell, arguments: &str) -> Value {
    shell.json(&format!("devagent history --json {arguments}"))["events"].clone()
}

fn kinds(node: &Node, arguments: &str) -> String {
    column(&events(node, arguments), "type").join(" ")
}

fn with_nvml(config: &str) -> (Node, Background) {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.configure(&format!("{config}\n{EAGER}"));
    let agent = node.serve();
    node.wait_until("gpu6", "healthy");
    (node, agent)
}

#[test]
fn a_fault_names_its_holder_and_an_ended_hold_its_usage() {
    let (mut node, agent) = with_nvml("");
    let holder = node.hold("", "gpu0");
    node.ok(&format!(
        "echo 80 >nvml/busy0; echo {} >nvml/process0",
        holder.pid()
    ));
    let rounds_at_work = || {
        node.http().get("/v1/usage")["devices"][0]["recent_busy"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|busy| **busy == 0.8)
            .count()
    };
    wait_for(true, || rounds_at_work() > 3);
    node.write("nvml/xid", "0 13 -1");
    wait_for("held notice", || kinds(&node, "gpu0"));
    node.write("nvml/xid", "0 79 -1");
    wait_for("held notice fault", || kinds(&node, "gpu0"));
    drop(holder);
    node.ok("devagent cordon gpu1 --reason $'fan\\e[2J'; devagent uncordon gpu1");
    let all = events(&node, "gpu0");
    assert_eq!(all[2]["holders"][0]["id"], all[0]["holders"][0]["id"]);
    assert_eq!(
        json!([all[3]["cause"], all[3]["usage"]["peak_memory_bytes"]]),
        json!(["exited", 3_u64 << 30])
    );
    assert!(
        all[3]["usage"]["mean_busy"].as_f64() > Some(0.0)
            && all[3]["usage"]["energy_joules"].as_f64() > Some(0.0),
        "{all}"
    );
    let text = node.ok("devagent history");
    assert_has(
        &text,
        &[
            "XID 79",
            "; held by lease ",
            "% busy, peak 3 GiB",
            "cordoned gpu1: fan",
            "; by ",
        ],
    );
    assert!(!text.contains('\x1b'));

    drop(agent);
    assert_eq!(events(&node, "gpu0 --state-dir state"), all);
    let _agent = node.serve();
    assert_eq!(events(&node, "gpu0 --since 1h"), all);
    assert_eq!(kinds(&node, "--until 2020-01-01"), "");
    node.fails("devagent history --since yesteryear", 2, &["2026-12-24"]);
}

#[test]
fn it_outlives_a_reboot_a_device_and_damage() {
    let mut node = Node::new("goya");
    node.configure(EAGER);
    node.fails("devagent history", 1, &["needs the agent"]);
    node.write("root/proc/sys/kernel/random/boot_id", "first");
    let agent = node.serve();
    node.alloc("hl0");
    assert_eq!(kinds(&node, ""), "held");
    drop(agent);
    node.ok("printf '{\"time' >>state/history/00000001.jsonl; echo junk >state/history/open.json");
    node.write("root/proc/sys/kernel/random/boot_id", "second");
    let _agent = node.serve();
    assert_eq!(column(&events(&node, ""), "cause"), ["null", "rebooted"]);
    assert_has(&node.run("devagent history").stderr, &["1 damaged line"]);

    node.ok("rm -r state/history; touch state/history");
    node.alloc("hl0");
    wait_for(true, || {
        node.run("devagent doctor").stdout.contains("history")
    });
}

#[test]
fn a_trespass_is_named_and_commands_can_be_hidden() {
    if !is_root() {
        return;
    }
    let (node, agent) = with_nvml("privacy.hide_other_users = true");
    node.admit_nobody();
    let lease = node.json("nobody devagent alloc --json gpu0")["lease"]
        .as_str()
        .unwrap()
        .to_owned();
    let stranger =
        node.spawn("cp /bin/sleep $'x\"\\e[2Jy'; echo $$ >nvml/process0; exec ./x*y 600");
    agent.wait_to_say("trespass");
    for command in ["ls", "doctor"] {
        let text = node.run(&format!("devagent {command}")).stdout;
        assert_has(
            &text,
            &[
                &format!("trespass: pid {}", stranger.pid()),
                "of root",
                &lease,
            ],
        );
        assert!(!text.contains('\x1b'));
    }
    assert_has(&node.ok("devagent top --once"), &["nobody:", "trespass on"]);
    assert_has(
        node.http().get("/metrics").as_str().unwrap(),
        &["type=\"lease\",user=\"nobody\""],
    );
    assert_eq!(kinds(&node, "--user nobody"), "held trespass");

    node.alloc("gpu1");
    for command in [
        "ls --json",
        "top --json",
        "history --json",
        "show gpu0 --json",
        "export json",
    ] {
        assert!(
            !node
                .ok(&format!("nobody devagent {command}"))
                .contains("2Jy"),
            "{command}"
        );
    }
    assert_eq!(node.ok("nobody devagent history gpu1"), "No events.");
    assert_eq!(kinds(&node, "gpu1"), "held");
}

/// Takes and ends leases that have a full note.
fn cycle(node: &Node, times: usize) {
    let request = json!({"request": ["all"], "note": "n".repeat(256)}).to_string();
    for _ in 0..times {
        let (status, grant) = node.http().call("POST", "/v1/leases", &request);
        assert_eq!(status, 200, "{grant}");
        node.http().call(
            "DELETE",
            &format!("/v1/leases/{}", grant["lease"].as_str().unwrap()),
            "",
        );
    }
}

#[test]
fn a_history_of_format_1_opens_whole_and_keeps_its_faults_and_acts() {
    let mut node = Node::new("gaudi2");
    node.configure("history.max_mib = 1");
    node.ok(
        "mkdir state; cp -r $CHECKOUT/tests/fixtures/history-v1 state/history
             sed -i \"s/THIS-BOOT/$(cat /proc/sys/kernel/random/boot_id)/\" \
                 state/history/open.json",
    );
    let stored = node.read("state/history/00000001.jsonl");
    let stored: Vec<Value> = stored
        .lines()
        .skip(1)
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(events(&node, "--state-dir state"), json!(stored));

    let _agent = node.serve();
    let all = events(&node, "");
    assert_eq!(all.as_array().unwrap()[..9], stored);
    // The fixture has no ledger, so its last lease is over.
    assert_eq!(
        [&all[9]["holders"], &all[9]["cause"], &all[10]],
        [&stored[8]["holders"], &json!("unseen"), &Value::Null]
    );

    wait_for(false, || {
        cycle(&node, 100);
        node.path("state/history/00000001.jsonl").exists()
    });
    let kept = json!([stored[2], stored[4], stored[5], stored[7]]);
    assert_eq!(
        events(&node, "--type cordoned,fault --type Recovered,uncordoned"),
        kept
    );
    assert_eq!(
        events(&node, "").as_array().unwrap()[..4],
        kept.as_array().unwrap()[..]
    );
    assert_eq!(
        node.http().get("/v1/history?type=fault")["events"],
        json!([stored[4]])
    );
    node.fails(
        "devagent history --type faults",
        2,
        &["did you mean \"fault\""],
    );
    assert_eq!(node.http().call("GET", "/v1/history?type=", "").0, 400);
}

#[test]
fn after_a_kill_it_agrees_with_the_ledger() {
    let mut node = Node::new("h100");
    let agent = node.serve();
    let [ended, exited] = ["gpu0", "gpu1"].map(|device| node.hold("", device));
    assert_eq!(kinds(&node, ""), "held held");
    // What the disk has if the kill comes before the recorder's next write.
    node.ok("cp -a state/history before");
    drop(ended);
    let live = node.alloc("gpu2");
    wait_for(2, || node.leases().len());
    drop((agent, exited));
    node.ok("rm -r state/history; mv before state/history");

    for _ in 0..2 {
        let _agent = node.serve();
        assert_eq!(column(&events(&node, "gpu0"), "cause"), ["null", "unseen"]);
        assert_eq!(column(&events(&node, "gpu1"), "cause"), ["null", "exited"]);
        assert_eq!(kinds(&node, "gpu2"), "held");
        assert_eq!(events(&node, "gpu2")[0]["holders"][0]["id"], live);
    }
}

#[test]
fn a_ledger_that_cannot_be_read_ends_no_hold() {
    let mut node = Node::new("h100");
    let agent = node.serve();
    node.alloc("gpu0");
    assert_eq!(kinds(&node, ""), "held");
    drop(agent);
    node.ok("echo junk >state/ledger.json");
    let _agent = node.serve();
    assert_eq!(kinds(&node, ""), "held");
}

#[test]
fn with_no_room_none_is_kept() {
    let mut node = Node::new("h100");
    let _agent = node.serve();
    node.alloc("gpu0");
    assert_eq!(kinds(&node, ""), "held");

    node.configure("history.max_mib = 0");
    wait_for("", || node.ok("ls state/history"));
    node.alloc("gpu1");
    assert_has(
        &node.run("devagent history").to_string(),
        &["No events.", "history.max_mib is 0"],
    );
    assert_eq!(node.ok("ls state/history"), "");
}

#[test]
fn events_that_wait_for_the_disk_are_announced_and_arrive_once() {
    let mut node = Node::new("h100");
    let _agent = node.serve();
    node.alloc("gpu0");
    assert_eq!(kinds(&node, ""), "held");
    // No segment can be continued or begun.
    node.ok("cd state/history; mv 00000001.jsonl ../first; ln -s nowhere/at/all 00000001.jsonl");

    node.alloc("gpu1");
    assert_has(
        &node.run("devagent history").stderr,
        &["warning: this list lacks 1 event"],
    );
    node.ok("mv state/first state/history/00000001.jsonl");
    assert_eq!(kinds(&node, ""), "held held");
    assert_eq!(node.run("devagent history").stderr, "");
}

#[test]
fn a_mistyped_command_takes_no_lease_and_one_that_starts_is_named() {
    let mut node = Node::new("h100");
    let _agent = node.serve();
    for command in [
        "TOKEN=hunter2 true",
        "'true --key hunter2'",
        "hunter2",
        "'./train --key a/hunter2'",
    ] {
        node.fails(
            &format!("devagent run gpu:1 -- {command}"),
            127,
            &["cannot run"],
        );
    }
    node.fails(
        "touch hunter2; devagent run gpu:1 -- ./hunter2",
        126,
        &["Permission denied"],
    );
    assert_eq!(kinds(&node, ""), "");

    node.write("my runs/train with lr=0.1", "#!/bin/sh\n");
    node.ok(
        "devagent run gpu0 -- true hunter2; devagent run gpu0 -- './my runs/train with lr=0.1'",
    );
    let held = events(&node, "--type held");
    assert_eq!(
        [0, 1].map(|at| &held[at]["holders"][0]["command"]),
        ["true", "train with lr=0.1"]
    );
    node.ok("! grep -r hunter2 state");
}
