//! The log says enough to diagnose a failure in the field.

use devagent_tests::*;

#[test]
fn debug_tells_what_was_read_and_why_a_device_was_passed_over() {
    let node = Node::new("h100");
    node.configure("[[devices]]\nmatch = 'gpu1'\nowner = 'none'\n");
    node.ok("rm root/dev/nvidia3");
    let lease = node.alloc("gpu0");
    let run = "CUDA_VISIBLE_DEVICES=0,1,2,3 devagent run gpu -- true hunter2";
    assert_eq!(node.run(run).stderr, "");

    let log = node.run(&format!("DEVAGENT_LOG=Debug {run}")).stderr;
    assert_has(
        &log,
        &[
            "config.toml",
            "found gpu2, which is incomplete",
            &format!("passed over gpu0 held by lease {lease}"),
            "passed over gpu1, whose owner is none",
            "passed over gpu2, which is incomplete: /dev/nvidia3 is missing",
            "passed over gpu4-7: hidden by CUDA_VISIBLE_DEVICES",
            "chose gpu3",
            "starting \"true\"",
        ],
    );
    assert!(
        !log.contains("hunter2") && !log.contains("bytes of"),
        "{log}"
    );
    assert_has(
        &node.run("devagent ls --log-level trace").stderr,
        &["bytes of \"/sys/"],
    );
    node.fails("devagent --log-level loud ls", 2, &["debug"]);
    for level in ["", "off"] {
        let quiet = node.run(&format!("DEVAGENT_LOG={level} {run}"));
        assert_eq!(quiet.stderr, "");
        quiet.ok();
    }
}

#[test]
fn debug_tells_why_a_free_device_was_not_chosen() {
    for (machine, request, why) in [
        (
            "a100-mig",
            "gpu",
            "passed over gpu3-6: no partition stands in for a whole card",
        ),
        ("lab", "rdma", "a job keeps to one fabric"),
        ("gaudi2", "habana:4", "not in the best whole group"),
    ] {
        let log = Node::demo(machine).run(&format!(
            "DEVAGENT_LOG=debug devagent alloc --dry-run {request}"
        ));
        assert_has(&log.stderr, &[why]);
    }
}

#[test]
fn the_agent_logs_at_the_level_that_it_is_given() {
    let mut node = Node::demo("h100");
    node.use_socket();
    let agent = node.spawn("exec devagent serve --state-dir state --log-level debug");
    agent.wait_to_say(" serving ");
    node.alloc("gpu:8");
    let client = node.fails(
        "devagent --log-level debug alloc gpu",
        4,
        &["answered POST \"/v1/leases\" with 409"],
    );
    assert_eq!(client.stdout, "");
    agent.wait_to_say("refused: gpu");
    assert_has(
        &agent.stderr(),
        &[
            "scanning the node",
            "chose gpu0-7",
            "passed over gpu7 held by lease",
        ],
    );
    drop(agent);

    let agent = node.spawn("exec devagent serve --state-dir state --log-level warn");
    wait_for(0, || node.run("devagent ping").status);
    assert!(!agent.stderr().contains("INFO"));
}

#[test]
fn the_version_is_the_packages_and_the_agent_lists_its_features() {
    let mut node = Node::demo("h100");
    let version = env!("CARGO_PKG_VERSION");
    assert!(
        node.ok("devagent --version")
            .starts_with(&format!("devagent {version}"))
    );
    let _agent = node.serve();
    let status = node.http().get("/v1/status");
    assert_eq!(status["version"], version);
    assert_has(
        &status["features"].to_string(),
        &["history", "hand-over", "recover"],
    );
}
