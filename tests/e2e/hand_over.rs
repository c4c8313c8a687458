//! No device is granted twice when an agent starts beside leases that were taken without it, or
//! loses its socket.

use devagent_tests::*;

use crate::leases::waiting;

fn awaiting_an_agent() -> Node {
    let mut node = Node::demo("h100");
    node.use_socket();
    node
}

#[test]
fn a_starting_agent_takes_over_every_users_leases_once() {
    if !is_root() {
        return;
    }
    let mut node = awaiting_an_agent();
    node.admit_nobody();
    let holder =
        node.spawn("exec nobody devagent run gpu:6 -- sh -c 'echo started; exec sleep 600'");
    holder.wait_to_say("started");
    let unbound = node.json("nobody devagent alloc --json gpu:2")["lease"]
        .as_str()
        .unwrap()
        .to_owned();
    let agent = node.serve();
    node.fails("devagent alloc gpu", 4, &["gpu0-7 held by nobody"]);
    node.ok(&format!("devagent release {unbound}"));
    drop(agent);
    let _agent = node.serve();
    assert_eq!(column(&json!(node.leases()), "request"), ["gpu:6"]);
    drop(holder);
    wait_for(0, || node.leases().len());
}

#[test]
fn a_command_hands_over_what_the_agent_cannot_find() {
    let mut node = awaiting_an_agent();
    let private = "DEVAGENT_LOCAL_DIR=$PWD/private";
    let _holder = node.hold(private, "gpu:all");
    let _agent = node.serve();
    node.fails(&format!("{private} devagent alloc gpu"), 4, &["held by"]);
    node.fails("devagent alloc gpu", 4, &["held by"]);
    assert_eq!(node.ok("find private -name 'ledger.*'"), "");
}

#[test]
fn a_lease_that_was_taken_past_the_agent_makes_no_second_holder() {
    let mut node = awaiting_an_agent();
    let _agent = node.serve();
    let first = node.alloc("gpu0-1");
    let late = node.hold("DEVAGENT_SOCKET=old.sock", "gpu1-2");
    assert_has(
        &node.run("devagent leases").stderr,
        &["has lost gpu1 to another holder"],
    );
    assert_eq!(
        column(&json!(node.leases()), "names"),
        [r#"["gpu0","gpu1"]"#, r#"["gpu2"]"#]
    );
    assert_has(
        &node.run("devagent doctor").stdout,
        &[&format!("gpu1: trespass: pid {}", late.pid())],
    );
    node.ok(&format!("devagent release {first}"));
    node.fails("devagent alloc gpu1", 4, &[]);
    drop(late);
    node.ok("devagent run --wait gpu:8 -- true");
}

#[test]
fn a_gang_keeps_its_reservations_whichever_way_it_reaches_the_agent() {
    for folder in ["local", "private"] {
        let mut node = awaiting_an_agent();
        let rank = |rank: u32| {
            let ranks = format!("OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_LOCAL_RANK={rank}");
            format!(
                "DEVAGENT_LOCAL_DIR=$PWD/{folder} {ranks} OMPI_COMM_WORLD_SIZE=8 \
                 OMPI_COMM_WORLD_LOCAL_SIZE=8"
            )
        };
        let _first = node.hold(&rank(0), "gpu:1");
        let _agent = node.serve();
        let _second = node.hold(&rank(1), "gpu:1");
        node.fails("devagent alloc gpu", 4, &["gpu0-7 held by"]);
    }
}

#[test]
fn waiters_move_to_the_agent_in_their_order() {
    let mut node = awaiting_an_agent();
    let lease = node.alloc("gpu:all");
    let waiters = [1, 2, 3].map(|number| {
        let waiter = node.spawn(&format!(
            "exec devagent run --wait gpu:8 -- sh -c 'echo {number} >>order'"
        ));
        wait_for(number, || waiting(&node));
        waiter
    });
    let _agent = node.serve();
    assert_eq!(waiting(&node), 3);
    node.ok(&format!("devagent release {lease}"));
    for waiter in waiters {
        waiter.wait().ok();
    }
    assert_eq!(node.read("order"), "1\n2\n3\n");
}

#[test]
fn a_users_odd_files_do_not_hold_up_the_agent() {
    let mut node = awaiting_an_agent();
    node.ok(
        "devagent alloc gpu; rm local/*.held; cd local/*/*; rm ledger.json; mkfifo ledger.json",
    );
    node.serve().wait_to_say("it is not a plain file");
}

#[test]
fn a_deleted_socket_is_made_again_before_anything_is_granted() {
    let mut node = Node::demo("h100");
    node.set("DEVAGENT_SOCKET", node.path("run/agent.sock").display());
    let agent = node.spawn("exec devagent serve --state-dir state");
    agent.wait_to_say(" serving ");
    node.alloc("gpu:all");
    for deleted in ["run/agent.sock", "run"] {
        node.fails(
            &format!("rm -r {deleted}; devagent alloc gpu"),
            4,
            &["held by"],
        );
    }
    agent.wait_to_say("was deleted, and has been made again");
    node.spawn("exec devagent serve --state-dir other")
        .wait_to_say("waiting for it to end");
}
