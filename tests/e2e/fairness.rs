//! What one user can do to the agent, and to the others.

use std::os::unix::net::UnixStream;

use devagent_tests::*;
use itertools::Itertools;

/// Sends one request as `nobody`, after `setting` has set variables, and gives the answer.
fn as_nobody(node: &Node, setting: &str, body: &Value) -> Value {
    node.write("body", body.to_string());
    node.json(&format!(
        "{setting} nobody curl -s --unix-socket agent.sock http://agent/v1/leases -d @body"
    ))
}

#[test]
fn release_cordon_and_health_get_through_a_users_own_connections() {
    let mut node = Node::demo("h100");
    node.use_socket();
    let agent = node.spawn("ulimit -n 256; exec devagent serve --state-dir state");
    agent.wait_to_say(" serving ");
    let lease = node.alloc("gpu:all");
    let wait = r#"{"request": ["gpu"], "wait_seconds": 600}"#;
    let _waiters = (0..48)
        .map(|_| node.http().send("POST", "/v1/leases", wait).unwrap())
        .collect_vec();
    let _idle = (0..200)
        .map(|_| UnixStream::connect(node.path("agent.sock")).unwrap())
        .collect_vec();
    node.ok(&format!(
        "devagent ping; devagent cordon gpu0; devagent release {lease}"
    ));
    assert!(
        !node
            .ok("devagent export docker")
            .contains(node.device("gpu0")["nodes"][0].as_str().unwrap())
    );
}

#[test]
fn a_user_who_reads_nothing_is_given_no_more() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    let gang = |size: u32, request: &[&str]| {
        json!({
            "request": request,
            "shared": true,
            "gang": {"key": "k", "local_rank": 0, "local_size": size},
        })
        .to_string()
    };
    let lease = node
        .http()
        .call("POST", "/v1/leases", &gang(1024, &["gpu:all", "rdma:all"]))
        .1["lease"]
        .clone();
    let unread = (0..12)
        .map(|_| node.http().send("GET", "/v1/devices", "").unwrap())
        .collect_vec();
    wait_for(json!("a user may leave 8 MiB of answers unread"), || {
        node.http().call("GET", "/v1/leases", "").1["message"].clone()
    });
    node.ok(&format!(
        "devagent cordon gpu0; devagent release {}",
        lease.as_str().unwrap()
    ));
    drop(unread);
    wait_for(200, || node.http().call("GET", "/v1/devices", "").0);
}

#[test]
fn a_gang_or_a_wait_that_is_too_large_is_refused() {
    let mut node = Node::demo("mi300x-cpx");
    let _agent = node.serve();
    let gang = json!({
        "request": ["gpu:16", "rdma:1"],
        "shared": true,
        "gang": {"key": "k", "local_rank": 0, "local_size": 1024},
    });
    assert_has(
        &node
            .http()
            .call("POST", "/v1/leases", &gang.to_string())
            .1
            .to_string(),
        &["limit", "may come to 16384"],
    );
    node.alloc("gpu:all");
    let large =
        json!({"request": ["gpu"], "wait_seconds": 600, "hidden": vec!["x"; 60_000]}).to_string();
    let _waiters = (0..4)
        .map(|_| node.http().send("POST", "/v1/leases", &large).unwrap())
        .collect_vec();
    wait_for(4, || crate::leases::waiting(&node));
    assert_has(
        &node.http().call("POST", "/v1/leases", &large).1.to_string(),
        &["unanswered requests may take 16 MiB"],
    );
}

#[test]
fn the_agent_checks_a_requests_job_and_process() {
    if !is_root() || !has_program("curl") {
        return;
    }
    let mut node = Node::new("h100");
    node.admit_nobody();
    node.write(
        "root/etc/slurm/gres.conf",
        "Name=gpu File=/dev/nvidia[0-7]\n",
    );
    let _agent = node.serve();
    let roots = node.spawn("exec sleep 600");
    assert_eq!(
        as_nobody(&node, "", &json!({"request": ["rdma"], "pid": roots.pid()}))["code"],
        "forbidden"
    );
    let forged = json!({
        "request": ["gpu"],
        "job": "slurm:1",
        "within": column(&json!(node.devices()), "id"),
    });
    assert_eq!(as_nobody(&node, "", &forged)["code"], "forbidden");
    assert_has(
        &as_nobody(&node, "SLURM_JOB_ID=1", &forged).to_string(),
        &["never", "finds no slurmstepd above the caller"],
    );
    assert!(
        as_nobody(
            &node,
            "PBS_JOBID=1",
            &json!({"request": ["rdma"], "job": "pbs:1"})
        )["lease"]
            .is_string()
    );
}
