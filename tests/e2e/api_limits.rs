//! The HTTP API's limits on connections, leases, selectors and searches.

use std::io::Write;
use std::os::unix::net::UnixStream;

use devagent_tests::*;

#[test]
fn stalled_clients_delay_nobody_and_too_many_are_refused() {
    let mut node = Node::demo("h100");
    node.use_socket();
    let agent = node.spawn("ulimit -n 256; exec devagent serve --state-dir state");
    agent.wait_to_say(" serving ");
    let mut stalled = UnixStream::connect(node.path("agent.sock")).unwrap();
    stalled
        .write_all(b"POST /v1/leases HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        .unwrap();
    node.alloc("gpu");
    let listeners: Vec<_> = (0..48)
        .map(|_| node.http().send("GET", "/v1/events", "").unwrap())
        .collect();
    node.fails("devagent alloc gpu", 4, &["a user may have 48 connections"]);
    drop(listeners);
    wait_for(0, || node.run("devagent alloc gpu").status);
}

#[test]
fn a_user_has_only_so_many_leases() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    let gang = |key: &str| {
        json!({
            "request": ["gpu"],
            "shared": true,
            "gang": {"key": key, "local_rank": 0, "local_size": 1024},
            "job": "pbs:1",
        })
        .to_string()
    };
    assert_eq!(
        ["a", "b"].map(|key| node.http().call("POST", "/v1/leases", &gang(key)).0),
        [200, 200]
    );
    node.fails(
        "PBS_JOBID=1 devagent alloc --shared gpu",
        4,
        &["may have 2048 leases"],
    );
    // What another job has left behind makes room.
    node.ok("PBS_JOBID=2 devagent alloc --shared gpu");
}

#[test]
fn a_query_has_a_limit_on_its_selectors() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    for route in ["devices", "usage", "history", "export/env"] {
        let status = |terms| {
            node.http()
                .call(
                    "GET",
                    &format!("/v1/{route}?select={}", "gpu0,".repeat(terms)),
                    "",
                )
                .0
        };
        assert_eq!([256, 257].map(status), [200, 429], "{route}");
    }
}

#[test]
fn a_search_keeps_its_turn_until_it_has_ended() {
    let mut node = Node::demo("h100");
    let agent = node.serve();
    node.alloc("gpu0");
    node.http().get("/v1/history");
    // A search stands still in the newest segment, for as long as the test keeps that open.
    node.ok("mkfifo state/history/00000002.jsonl");
    let pipe = std::fs::File::options()
        .read(true)
        .write(true)
        .open(node.path("state/history/00000002.jsonl"))
        .unwrap();
    let searches = || {
        node.ok(&format!("ls -l /proc/{}/fd || true", agent.pid()))
            .matches("00000002.jsonl")
            .count()
    };

    for number in 1..=6 {
        let client = node.http().send("GET", "/v1/history", "").unwrap();
        wait_for(number.min(2), searches);
        drop(client);
        node.http().get("/healthz");
    }
    assert_eq!(searches(), 2);

    node.ok("rm state/history/00000002.jsonl");
    drop(pipe);
    assert_eq!(
        column(&node.http().get("/v1/history")["events"], "type"),
        ["held"]
    );
}
