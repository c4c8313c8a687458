//! The agent when its disk or its descriptors run out.

use devagent_tests::*;

#[test]
fn a_full_disk_is_reported_and_stops_neither_releases_nor_waiters() {
    if !is_root() {
        return;
    }
    let mut node = Node::demo("h100");
    node.use_socket();
    let agent = node.spawn(
        "mkdir state; exec unshare --mount sh -c 'mount -t tmpfs -o size=512k tmpfs state; \
         exec devagent serve --state-dir state'",
    );
    agent.wait_to_say(" serving ");
    let fill = format!("/proc/{}/cwd/state/fill", agent.pid());
    let lease = node.alloc("gpu:all");
    let waiter = node.spawn("exec devagent alloc --wait gpu:all rdma:all");
    wait_for(1, || crate::leases::waiting(&node));
    node.run(&format!("cat /dev/zero >{fill}"));
    wait_for(500, || {
        node.http()
            .call("POST", "/v1/leases", r#"{"request": ["rdma"]}"#)
            .0
    });
    node.fails(
        &format!("for _ in $(seq 500); do devagent renew {lease} --ttl 8h; done"),
        1,
        &["No space left"],
    );
    agent.wait_to_say("make room there");
    assert_has(
        &node.fails("devagent doctor", 1, &[]).stdout,
        &["make room there"],
    );
    assert!(node.http().metric("devagent_problems") > 0);
    node.ok(&format!("devagent release {lease}; rm {fill}"));
    waiter.wait().ok();
    wait_for(0, || node.http().metric("devagent_problems"));
}

#[test]
fn a_vanished_state_folder_is_reported_and_written_again() {
    let mut node = Node::demo("h100");
    node.configure(FAST);
    let agent = node.serve();
    let released = node.alloc("gpu0");
    let kept = node.alloc("gpu1");
    node.ok(&format!(
        "devagent cordon gpu2; mv state gone; devagent release {released}"
    ));
    agent.wait_to_say("vanished from the state folder");
    assert_has(&node.fails("devagent doctor", 1, &[]).stdout, &["vanished"]);
    wait_for(true, || node.path("state/devices.json").exists());
    drop(agent);
    let _agent = node.serve();
    assert_eq!(column(&json!(node.leases()), "id"), [kept]);
    assert_eq!(node.device("gpu2")["health"]["state"], "cordoned");
}

#[test]
fn a_lack_of_descriptors_is_not_missing_hardware() {
    let mut node = Node::new("h100");
    node.configure(FAST);
    let agent = node.serve();
    node.ok(&format!("prlimit --pid {} --nofile=3:", agent.pid()));
    agent.wait_to_say("no more files can be opened");
    node.ok(&format!("prlimit --pid {} --nofile=1024:", agent.pid()));
    wait_for(0, || node.http().metric("devagent_problems"));
    assert_eq!(node.json("devagent show --json gpu0")["history"], json!([]));
}
