//! The requests that wait.

use devagent_tests::*;
use itertools::Itertools;
use rustix::process::Signal;

use crate::leases::{waiting, with_and_without_agent};

fn queue(node: &Node) -> Value {
    node.json("devagent leases --json")["waiting"].clone()
}

/// Starts each line once the one before it is in the queue.
fn line_up(node: &Node, lines: impl IntoIterator<Item = String>) -> Vec<Background> {
    let start = |(before, line): (usize, String)| {
        let waiter = node.spawn(&format!("exec devagent {line}"));
        wait_for(before + 1, || waiting(node));
        waiter
    };
    lines.into_iter().enumerate().map(start).collect()
}

#[test]
fn waiters_outlast_restarts_in_their_order() {
    let mut node = Node::demo("h100");
    let mut agent = node.serve();
    let lease = node.alloc("gpu:all");
    let waiters = line_up(
        &node,
        (1..=6).map(|number| format!("run --wait gpu:8 -- sh -c 'echo {number} >>order'")),
    );
    let before = queue(&node);
    for signal in [Signal::TERM, Signal::KILL, Signal::KILL] {
        agent.signal(signal);
        agent.wait();
        // This fails only after the time that an ordinary command gives a restart.
        if signal == Signal::TERM {
            node.fails("devagent alloc gpu", 1, &["does not answer"]);
        }
        agent = node.serve();
        assert_eq!(queue(&node), before);
    }
    node.ok(&format!("devagent release {lease}"));
    waiters
        .into_iter()
        .for_each(|waiter| drop(waiter.wait().ok()));
    assert_eq!(node.read("order").lines().join(""), "123456");
}

#[test]
fn a_waiter_behind_another_gets_a_device_that_appears() {
    with_and_without_agent("h100", |node| {
        node.configure(&format!(
            "{FAST}[[devices]]\nmatch = 'gpu1-7'\nowner = 'none'\n"
        ));
        wait_for("none", || node.device("gpu1")["owner"].clone());
        node.alloc("gpu0");
        let mut waiters = line_up(
            node,
            ["alloc --wait gpu0", "alloc --json --wait gpu:1"].map(str::to_owned),
        );
        node.configure(FAST);
        assert_has(&waiters.remove(1).wait().ok(), &["\"gpu1\""]);
    });
}

#[test]
fn a_waiter_is_listed_with_who_it_is_and_can_be_released() {
    with_and_without_agent("h100", |node| {
        node.alloc("gpu0");
        let waiter = line_up(node, ["alloc --wait gpu:8".to_owned()]).remove(0);
        let entry = queue(node)[0].clone();
        assert_eq!(entry["pid"], waiter.pid());
        assert_has(
            &node.ok("devagent leases"),
            &[
                &format!("pid {}", waiter.pid()),
                entry["id"].as_str().unwrap(),
            ],
        );
        node.ok(&format!(
            "devagent release {}",
            entry["id"].as_str().unwrap()
        ));
        let output = waiter.wait();
        assert!(
            output.status == 4 && output.stderr.contains("ended"),
            "{output}"
        );
        node.alloc("gpu1");
    });
}

#[test]
fn a_grant_that_nobody_reads_is_not_kept() {
    let mut node = Node::demo("h100");
    let agent = node.serve();
    let request = r#"{"request": ["gpu:8"], "token": "t"}"#;
    let unread = node.http().send("POST", "/v1/leases", request).unwrap();
    wait_for(1, || node.leases().len());
    drop(unread);
    agent.wait_to_say("has ended: undelivered");

    // A client that gives up on one connection and asks again keeps its lease.
    let unread = node.http().send("POST", "/v1/leases", request).unwrap();
    wait_for(1, || node.leases().len());
    let lease = node.http().call("POST", "/v1/leases", request).1["lease"]
        .as_str()
        .unwrap()
        .to_owned();
    drop(unread);

    let suspended = line_up(&node, ["alloc --wait gpu:7".to_owned()]).remove(0);
    suspended.signal(Signal::STOP);
    node.ok(&format!("devagent release {lease}"));
    wait_for(["gpu:7"], || column(&json!(node.leases()), "request"));
    drop(suspended);
    wait_for(0, || node.leases().len());
}

#[test]
fn without_an_agent_waiters_pass_one_that_is_killed_or_suspended() {
    let node = Node::demo("h100");
    let lease = node.alloc("gpu:all");
    let mut waiters = line_up(&node, ["run --wait gpu:8 -- true"; 4].map(str::to_owned));
    waiters[0].signal(Signal::STOP);
    waiters[1].signal(Signal::KILL);
    node.ok(&format!("devagent release {lease}"));
    waiters
        .drain(2..)
        .for_each(|waiter| drop(waiter.wait().ok()));
    waiters[0].signal(Signal::CONT);
    waiters.remove(0).wait().ok();
}

#[test]
fn many_unlike_waiters_all_run_and_never_together() {
    with_and_without_agent("h100", |node| {
        node.write(
            "hold",
            "#!/bin/sh\nset -e; IFS=,; mkdir $CUDA_VISIBLE_DEVICES; rmdir $CUDA_VISIBLE_DEVICES; echo >>ran\n",
        );
        let lease = node.alloc("gpu:all");
        let requests = ["gpu", "gpu:3", "gpu2", "gpu:8", "gpu5-6 rdma"]
            .into_iter()
            .cycle()
            .take(40);
        let waiters = requests
            .map(|request| node.spawn(&format!("exec devagent run --wait {request} -- ./hold")))
            .collect_vec();
        wait_for(40, || waiting(node));
        node.ok(&format!("devagent release {lease}"));
        waiters
            .into_iter()
            .for_each(|waiter| drop(waiter.wait_within(std::time::Duration::from_secs(120)).ok()));
        assert_eq!(node.read("ran").len(), 40);
    });
}

/// Like [`line_up`], for requests that write their user's name to `order` once they are served.
fn line_up_users(node: &Node, users: &[&str]) -> Vec<Background> {
    let mut waiters = Vec::new();
    for (number, user) in users.iter().enumerate() {
        let prefix = if *user == "nobody" { "nobody" } else { "" };
        let count = || {
            node.json(&format!("{prefix} devagent leases --json"))["waiting"]
                .as_array()
                .unwrap()
                .len()
        };
        let before = count();
        waiters.push(node.spawn(&format!(
            "exec {prefix} devagent run --wait gpu0 -- echo {user}{number} >>order"
        )));
        wait_for(before + 1, count);
    }
    waiters
}

#[test]
fn users_take_turns_and_each_keeps_its_own_order() {
    if !is_root() {
        return;
    }
    with_and_without_agent("h100", |node| {
        node.admit_nobody();
        let lease = node.alloc("gpu0");
        let waiters = line_up_users(node, &["root", "root", "root", "nobody", "nobody"]);
        node.ok(&format!("devagent release {lease}"));
        for waiter in waiters {
            waiter.wait().ok();
        }
        assert_eq!(
            node.read("order").lines().join(" "),
            "nobody3 root0 nobody4 root1 root2"
        );
    });
}

#[test]
fn without_an_agent_another_users_waiter_counts_only_while_it_runs() {
    if !is_root() {
        return;
    }
    for signal in [Signal::STOP, Signal::KILL] {
        let node = Node::demo("h100");
        node.admit_nobody();
        node.alloc("gpu0");
        let large = node.spawn("exec nobody devagent alloc --wait gpu:8");
        wait_for(4, || node.run("devagent alloc --dry-run gpu1").status);

        let small = line_up(&node, ["alloc --wait gpu1".to_owned()]).remove(0);
        large.signal(signal);
        small.wait().ok();
    }
}

#[test]
fn the_agent_remembers_over_a_restart_who_was_served_last() {
    if !is_root() {
        return;
    }
    let mut node = Node::demo("h100");
    node.admit_nobody();
    let agent = node.serve();
    let lease = node.alloc("gpu0");
    let waiters = line_up_users(&node, &["root", "nobody"]);
    drop(agent);

    let _agent = node.serve();
    node.ok(&format!("devagent release {lease}"));
    for waiter in waiters {
        waiter.wait().ok();
    }
    assert_eq!(node.read("order").lines().join(" "), "nobody1 root0");
}

#[test]
fn a_refusal_or_a_wait_is_one_short_line_with_the_details_in_json() {
    with_and_without_agent("h100", |node| {
        let leases = [(); 8].map(|()| node.alloc("gpu"));
        let waiters = line_up(node, ["run --wait gpu -- true"; 3].map(str::to_owned));
        let line = waiters[2].stderr();
        let user = node.ok("id -un");
        let start = format!(
            "devagent: waiting for gpu:1: 0 of 8 GPUs free, 1 needed; gpu0-7 held by {user} for "
        );
        assert!(line.starts_with(&start), "{line}");
        assert!(line.ends_with(" s; you are 3rd in line\n"), "{line}");
        assert_eq!(line.lines().count(), 1);

        let refusal = node.fails(
            "devagent alloc --json gpu",
            4,
            &["you would be 4th in line"],
        );
        let details = serde_json::from_str::<Value>(&refusal.stdout).unwrap()["busy"].clone();
        assert_eq!(details["place"], 4);
        assert_eq!(column(&details["holders"], "id"), leases);
        assert_eq!(details["holders"][5]["names"], json!(["gpu5"]));
    });
}
