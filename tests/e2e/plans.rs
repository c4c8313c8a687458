//! One lease for all of a node's ranks: `alloc --ranks`, and `ranks` in the API.

use devagent_tests::*;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::gangs::variable;
use crate::launchers::open_mpi;

fn ranks_of(plan: &Value) -> &[Value] {
    plan["ranks"].as_array().unwrap()
}

#[test]
fn a_plan_has_the_devices_and_variables_that_ranks_get_under_run() {
    for (demo, size, request) in [
        ("h100", 8, "gpu:1 rdma:1"),
        ("h100", 3, "gpu:2 rdma:1 --visible job"),
        ("h100", 10, "gpu --shared --indices"),
        ("h100", 1, "gpu:4"),
        ("gaudi2", 4, "habana"),
        ("trn1.32xlarge", 4, "neuroncore:1"),
    ] {
        let node = Node::demo(demo);
        let plan = node.json(&format!(
            "devagent alloc --json --dry-run --ranks {size} {request}"
        ));
        assert_eq!(ranks_of(&plan).len(), size as usize);

        let mut holders = Vec::new();
        for (number, rank) in (0..).zip(ranks_of(&plan)) {
            let holder = node.hold(&open_mpi("a", number, size), request);
            let env = rank["env"].as_object().unwrap();
            assert!(!env.is_empty());
            for (name, value) in env {
                assert_eq!(*value, variable(&holder, name), "{request}: {number}");
            }

            let id = variable(&holder, "DEVAGENT_LEASE");
            let leases = node.leases();
            let lease = leases.iter().find(|lease| lease["id"] == id).unwrap();
            assert_eq!(lease["devices"], json!(column(&rank["devices"], "id")));
            holders.push(holder);
        }
    }
}

#[test]
fn a_plans_cpus_are_those_that_a_gang_is_bound_to() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    let bind = json!({"cpus": "0-223"});
    let request =
        json!({"request": ["gpu:1", "rdma:1"], "ranks": 8, "bind": bind, "dry_run": true});
    let (status, plan) = node.http().call("POST", "/v1/leases", &request.to_string());
    assert_eq!(status, 200, "{plan}");
    assert!(column(&plan["ranks"], "cpus").iter().all_unique());

    for (number, rank) in ranks_of(&plan).iter().enumerate() {
        let gang = json!({"key": "a", "local_rank": number, "local_size": 8});
        let request = json!({"request": ["gpu:1", "rdma:1"], "gang": gang, "bind": bind});
        let (_, grant) = node.http().call("POST", "/v1/leases", &request.to_string());
        assert_eq!(names(rank), names(&grant));
        assert_eq!(rank["cpus"], grant["binding"]["cpus"]);
        assert_eq!(rank["numa_nodes"], grant["binding"]["numa_nodes"]);
        assert_eq!(rank["unset"], grant["unset"]);
    }
}

#[test]
fn a_plan_is_one_lease_within_the_callers_limits() {
    let node = Node::demo("h100");
    let limited = "CUDA_VISIBLE_DEVICES=5,6,7 devagent alloc --json gpu --ranks";
    node.fails(&format!("{limited} 4"), 3, &["room for 3", "hidden by"]);
    let plan = node.json(&format!("{limited} 3"));
    assert_eq!(names(&plan), "gpu5 gpu6 gpu7");
    assert_eq!(
        column(&json!(node.leases()), "request"),
        ["3 ranks of gpu:1"]
    );

    node.fails("devagent alloc --ranks 6 gpu", 4, &["room for 5 now"]);
    assert_eq!(node.leases().len(), 1);
}

#[test]
fn each_rank_of_a_plan_takes_a_slot_and_its_memory() {
    let node = Node::demo("h100");
    node.alloc("--ranks 3 gpu0 --shared=4");
    node.alloc("gpu0 --shared");
    node.fails("devagent alloc gpu0 --shared", 4, &[]);

    let lease = node.alloc("--ranks 3 gpu1 --memory 25G");
    node.fails("devagent alloc gpu1 --memory 25G", 4, &[]);
    let inside = format!("DEVAGENT_LEASE={lease} devagent alloc gpu1 --memory 25G");
    for _ in 0..3 {
        node.ok(&inside);
    }
    node.fails(&inside, 4, &[]);
}

#[test]
fn a_plan_outlasts_a_restart_and_is_repeated_for_its_token() {
    let mut node = Node::demo("h100");
    let agent = node.serve();
    let request = json!({"request": ["gpu:2"], "ranks": 4, "token": "t"});
    let (_, first) = node.http().call("POST", "/v1/leases", &request.to_string());
    drop(agent);

    let _agent = node.serve();
    let (_, second) = node.http().call("POST", "/v1/leases", &request.to_string());
    assert_eq!(ranks_of(&first).len(), 4);
    assert_eq!(second["lease"], first["lease"]);
    assert_eq!(
        column(&second["ranks"], "env"),
        column(&first["ranks"], "env")
    );

    for (request, status) in [
        (json!({"request": ["gpu:2"], "ranks": 2, "token": "t"}), 400),
        (json!({"request": ["gpu"], "ranks": 0}), 400),
        (json!({"request": ["gpu"], "visible": "job"}), 400),
        (
            json!({"request": ["gpu:8"], "ranks": 1000, "shared": true}),
            429,
        ),
    ] {
        let answer = node.http().call("POST", "/v1/leases", &request.to_string());
        assert_eq!(answer.0, status, "{request}: {}", answer.1);
    }
}
