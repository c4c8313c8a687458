//! `[[hooks]]`: what a site's program is told, and that no such program harms the agent.

use devagent_tests::*;
use rustix::process::Signal;

const STATUS: &str = "root/sys/class/accel/accel2/device/status";
/// Appends its input to the file that its argument names.
const SAVE: &str = "cat >>\"$1\"";
const ALL_BUT_ENDS: &str = "'fault', 'recovered', 'held', 'notice', 'cordoned', 'added'";

/// Writes a script, and returns the config entry that runs it with its name as its argument.
fn hook(node: &Node, name: &str, on: &str, script: &str) -> String {
    let program = format!("hooks/{name}");
    node.write(&program, format!("#!/bin/bash\n{script}\n"));
    let program = node.path(program);
    format!("[[hooks]]\non = [{on}]\nrun = [{program:?}, '{name}']\n")
}

fn events(node: &Node, file: &str) -> Vec<Value> {
    let text = node.read(file);
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn types(node: &Node, file: &str) -> String {
    column(&json!(events(node, file)), "type").join(" ")
}

fn problems(node: &Node) -> String {
    column(&node.http().get("/v1/status")["problems"], "message").join("\n")
}

fn count(node: &Node, index: usize, name: &str, outcome: &str) -> u64 {
    let program = node.path("hooks").join(name);
    node.http().metric(&format!(
        "devagent_hook_events_total{{hook=\"{index}\",program={program:?},outcome=\"{outcome}\"}}"
    ))
}

/// Waits until the process whose id a hook has written to a file is dead.
fn wait_for_death(node: &Node, pid_file: &str) {
    let stat = format!("/proc/{}/stat", node.read(pid_file).trim());
    wait_for(true, || {
        let stat = node.read(&stat);
        stat.is_empty() || stat.contains(") Z ")
    });
}

#[test]
fn a_pager_gets_the_historys_record_with_the_node_and_the_victim() {
    let mut node = Node::new("gaudi2");
    let pager = hook(&node, "pages", "'fault', 'recovered'", SAVE);
    node.configure(&format!("{FAST}{pager}"));
    let _agent = node.serve();
    let lease = node.alloc("accel2");

    node.write(STATUS, "Malfunction");
    wait_for("fault", || types(&node, "pages"));
    node.write(STATUS, "Operational");
    wait_for("fault recovered", || types(&node, "pages"));

    let mut pages = events(&node, "pages");
    let fault = &pages[0];
    assert_eq!(
        json!([fault["names"], fault["code"], fault["remedy"]]),
        json!([["accel2"], "driver-status", "reboot"])
    );
    assert_eq!(fault["holders"][0]["id"], lease);
    assert_eq!(fault["holders"][0]["user"], node.ok("id -un"));

    for page in &mut pages {
        let name = page.as_object_mut().unwrap().remove("node");
        assert_eq!(name.unwrap(), "demo-gaudi2");
    }
    let history = node.json("devagent history --json --type fault,recovered");
    assert_eq!(json!(pages), history["events"]);
}

#[test]
fn a_wrong_entry_is_refused_with_its_line() {
    let node = Node::demo("h100");
    for (entry, words) in [
        ("on = ['falut']\nrun = ['/bin/true']", "did you mean"),
        ("on = []\nrun = ['/bin/true']", "on must list types"),
        ("run = []\non = ['fault']", "run must list a program"),
        ("run = '/bin/echo a'\non = ['fault']", "no shell splits it"),
        ("run = ['page']\non = ['fault']", "absolute path"),
        ("run = ['']\non = ['fault']", "absolute path"),
        ("timeout = 0\nrun = ['/bin/true']\non = ['fault']", "\"0\""),
    ] {
        node.configure(&format!("[[hooks]]\n{entry}"));
        node.fails("devagent ls", 2, &["config.toml:2:", words]);
    }

    node.configure(&"[[hooks]]\non = ['fault']\nrun = ['/bin/true']\n".repeat(33));
    node.fails("devagent ls", 2, &["there may be 32 hooks"]);

    node.configure("[[hooks]]\non = ['fault']\nrun = ['/nowhere/page']\n");
    assert_has(
        &node.run("devagent doctor").stdout,
        &[
            "no agent is running them",
            "hook 1 (/nowhere/page) cannot be found",
        ],
    );
}

#[test]
fn a_hook_gets_its_words_as_they_are_and_nothing_of_the_agents() {
    let mut node = Node::demo("h100");
    let script = "echo \"$2 ${NOTIFY_SOCKET-unset}\" >words; exec ls -l /proc/self/fd >files";
    let entry = hook(&node, "look", "'cordoned'", script);
    node.configure(&entry.replace("'look']", "'look', '$(touch x); *']"));
    node.use_socket();
    let agent =
        node.spawn("NOTIFY_SOCKET=$PWD/none exec devagent serve --state-dir state 7>inherited");
    agent.wait_to_say(" serving ");

    node.ok("devagent cordon gpu0");
    wait_for(1, || count(&node, 1, "look", "succeeded"));
    assert_eq!(node.read("words"), "$(touch x); * unset\n");
    // The fourth is the folder that `ls` reads.
    let files = node.read("files");
    assert_eq!(files.matches(" -> ").count(), 4, "{files}");
}

#[test]
fn a_fault_at_the_start_is_told_once_and_a_restart_replays_nothing() {
    for history in ["", "[history]\nmax_mib = 0\n"] {
        let mut node = Node::new("gaudi2");
        let all = hook(&node, "all", ALL_BUT_ENDS, SAVE);
        node.configure(&format!("{FAST}{history}{all}"));
        node.write(STATUS, "Malfunction");
        node.ok("echo 4 >root/sys/bus/pci/devices/0000:cd:00.0/current_link_width");

        let agent = node.serve();
        wait_for("notice fault", || types(&node, "all"));
        assert_eq!(events(&node, "all")[0]["node"], "demo-gaudi2");
        node.alloc("accel1");
        wait_for("notice fault held", || types(&node, "all"));

        drop(agent);
        let _agent = node.serve();
        node.ok("devagent leases; devagent cordon accel3");
        wait_for_text("cordoned", || types(&node, "all"));
        assert_eq!(types(&node, "all"), "notice fault held cordoned");
    }
}

#[test]
fn a_hook_that_fails_in_any_way_is_named_until_it_succeeds_and_holds_up_no_other() {
    let mut node = Node::demo("h100");
    let on = "'cordoned'";
    let unless_mended = |script: &str| format!("[[ -e mended ]] && exit; {script}");
    let config = [
        hook(
            &node,
            "hangs",
            on,
            &unless_mended("sleep 600 & echo $! >child; wait"),
        ),
        "timeout = '2s'\n".to_owned(),
        hook(&node, "floods", on, &unless_mended("yes | tee /dev/stderr")),
        "timeout = '2s'\n".to_owned(),
        hook(
            &node,
            "fails",
            on,
            &unless_mended("echo token=s3cret >&2; exit 3"),
        ),
        hook(&node, "absent", on, ""),
        hook(&node, "never-ends", on, "exec sleep 600"),
        "timeout = '1h'\n".to_owned(),
        hook(&node, "good", on, SAVE),
    ];
    node.ok("mv hooks/absent .");
    node.configure(&config.concat());
    let agent = node.serve();

    node.ok("devagent cordon gpu0");
    wait_for(4, || node.http().metric("devagent_problems"));
    let topic = r#"devagent_problem_info{topic="hooks"}"#;
    assert_eq!(node.http().metric(topic), 1);
    let findings = node.fails("devagent doctor", 1, &[]).stdout;
    assert_has(
        &findings,
        &[
            "hangs) has failed on a `cordoned` event: it did not end within 2s, and was killed",
            "floods) has failed",
            "fails) has failed on a `cordoned` event: it exited with status 3",
            "absent) has failed on a `cordoned` event: it cannot be started",
        ],
    );
    assert!(!findings.contains("s3cret"), "{findings}");
    agent.wait_to_say("it said: token=s3cret");
    wait_for_death(&node, "child");

    node.ok("touch mended; mv absent hooks/; devagent cordon gpu1");
    wait_for("", || problems(&node));
    wait_for("cordoned cordoned", || types(&node, "good"));
}

#[test]
fn a_slow_hook_loses_the_oldest_leases_and_no_fault_and_keeps_the_order() {
    let mut node = Node::new("gaudi2");
    let script = format!("touch started; until [[ -e open ]]; do sleep 0.05; done; {SAVE}");
    let slow = hook(&node, "slow", "'held', 'fault'", &script);
    node.configure(&format!("{FAST}{slow}timeout = '1h'\n"));
    let _agent = node.serve();

    let lease = || {
        node.http()
            .call("POST", "/v1/leases", r#"{"request": ["rdma"]}"#)
            .1["lease"]
            .clone()
    };
    let first = lease();
    wait_for(true, || node.path("started").exists());
    node.write(STATUS, "Malfunction");
    node.wait_until("accel2", "unhealthy");
    let later: Vec<Value> = (0..260).map(|_| lease()).collect();

    wait_for_text("has dropped 4 events", || problems(&node));
    assert_eq!(count(&node, 1, "slow", "dropped"), 4);
    node.write("open", "");
    wait_for(258, || count(&node, 1, "slow", "succeeded"));

    let events = events(&node, "slow");
    let leases: Vec<Value> = events
        .iter()
        .map(|event| event["holders"][0]["id"].clone())
        .collect();
    assert_eq!(leases[0], first);
    assert_eq!(events[1]["type"], "fault");
    assert_eq!(leases[2..], later[4..]);
}

#[test]
fn hooks_follow_the_config() {
    let mut node = Node::demo("h100");
    let kept = hook(&node, "kept", "'cordoned'", SAVE);
    let broken = hook(&node, "broken", "'cordoned'", "exit 1");
    node.configure(&format!("{FAST}{broken}{kept}"));
    let _agent = node.serve();
    node.ok("devagent cordon gpu0");
    wait_for_text("hook 1", || problems(&node));

    let added = hook(&node, "added", "'cordoned'", SAVE);
    node.configure(&format!("{FAST}{kept}{added}"));
    wait_for("", || problems(&node));
    node.ok("devagent cordon gpu1");
    wait_for(2, || count(&node, 1, "kept", "succeeded"));
    wait_for(1, || count(&node, 2, "added", "succeeded"));
    assert_eq!(events(&node, "added")[0]["names"], json!(["gpu1"]));
}

#[test]
fn a_stopping_agent_leaves_no_hook_behind() {
    let mut node = Node::demo("h100");
    let script = "sleep 600 & echo $! >child; wait";
    node.configure(&hook(&node, "hangs", "'cordoned'", script));
    let agent = node.serve();
    node.ok("devagent cordon gpu0 gpu1");
    wait_for_text("\n", || node.read("child"));

    agent.signal(Signal::TERM);
    let output = agent.wait();
    assert_eq!(output.status, 0, "{output}");
    assert_has(&output.stderr, &["misses 1 waiting event"]);
    wait_for_death(&node, "child");
}

#[test]
fn a_full_disk_stops_no_hook() {
    if !is_root() {
        return;
    }
    let mut node = Node::new("gaudi2");
    let pager = hook(&node, "pages", "'fault'", SAVE);
    node.configure(&format!("{FAST}{pager}"));
    node.use_socket();
    let agent = node.spawn(
        "mkdir state; exec unshare --mount sh -c 'mount -t tmpfs -o size=512k tmpfs state; \
         exec devagent serve --state-dir state'",
    );
    agent.wait_to_say(" serving ");
    node.run(&format!(
        "cat /dev/zero >/proc/{}/cwd/state/fill",
        agent.pid()
    ));

    node.write(STATUS, "Malfunction");
    wait_for("fault", || types(&node, "pages"));
    wait_for_text("the history is not being saved", || problems(&node));
}

#[test]
#[ignore = "needs a rig"]
fn a_hook_reaches_the_network_from_inside_the_shipped_unit() {
    let node = Node::empty();
    if !can_run("vm") {
        return;
    }
    node.ok(
        "mkdir vm; cp $CHECKOUT/tests/guest/lib.sh $CHECKOUT/packaging/systemd/devagent.service vm/
         cp $CHECKOUT/tests/guest/hooks.sh vm/run.sh; strip -o vm/devagent $BINARY",
    );
    let log = node.ok(&format!(
        "RIG_OWNER={} $CHECKOUT/tests/rigs/vm run vm",
        std::process::id()
    ));
    assert_has(
        &log,
        &[
            "passed the pager",
            "passed the sandbox",
            "passed the timeout",
        ],
    );
}
