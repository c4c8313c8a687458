//! With no agent, the other users' leases count, and so does all that an agent has left.

use itertools::Itertools;

use devagent_tests::*;

const OTHER: &str = "setpriv --reuid 60001 --regid 60001 --clear-groups";

fn with_users() -> Option<Node> {
    let node = is_root().then(|| Node::demo("h100"))?;
    node.admit_nobody();
    Some(node)
}

fn hold_as(node: &Node, user: &str, request: &str) -> Background {
    let holder = node.spawn(&format!(
        "exec {user} devagent run {request} -- sh -c 'echo started; exec sleep 600'"
    ));
    holder.wait_to_say("started");
    holder
}

#[test]
fn two_users_get_different_devices_and_cannot_end_each_others_leases() {
    let Some(node) = with_users() else { return };
    let first = hold_as(&node, "nobody", "gpu:7 --note private");
    assert_eq!(
        names(&node.json(&format!("{OTHER} devagent alloc --json gpu:1"))),
        "gpu7"
    );
    assert!(!node.ok("cat local/*.held").contains("private"));

    let [bound, unbound] = ["gpu:7", "gpu:1"].map(|request| {
        node.leases()
            .into_iter()
            .find(|lease| lease["request"] == request)
            .unwrap()["id"]
            .clone()
    });
    node.fails(
        &format!("{OTHER} devagent release {bound}"),
        1,
        &["belongs to uid 65534"],
    );
    node.fails(
        &format!("nobody devagent renew {unbound} --ttl 1s"),
        1,
        &["belongs to uid 60001"],
    );
    node.fails("nobody devagent alloc gpu", 4, &["uid 60001"]);

    // Root may, and a waiter notices.
    let waiter = node.spawn("exec nobody devagent run --wait gpu7 -- true");
    waiter.wait_to_say("waiting for");
    node.ok(&format!("devagent release {unbound}"));
    waiter.wait().ok();
    drop(first);
    node.ok(&format!("{OTHER} devagent run --wait gpu:8 -- true"));
}

#[test]
fn users_who_ask_at_once_never_share_a_device() {
    let Some(node) = with_users() else { return };
    node.ok("mkdir -m 777 busy");
    let job = "mkdir busy/$CUDA_VISIBLE_DEVICES && sleep 0.05 && rmdir busy/$CUDA_VISIBLE_DEVICES";
    let users = (60001..60007).map(|uid| {
        let run = format!("CUDA_VISIBLE_DEVICES=0,1 devagent run --wait gpu:1 -- sh -c '{job}'");
        node.write("round", format!("for _ in 1 2 3 4 5 6 7 8; do {run}; done"));
        node.spawn(&format!(
            "exec setpriv --reuid {uid} --regid {uid} --clear-groups sh -e round"
        ))
    });
    for user in users.collect_vec() {
        user.wait().ok();
    }
}

#[test]
fn another_users_damaged_or_hidden_record_harms_nobody() {
    let Some(node) = with_users() else { return };
    let _holder = hold_as(&node, "nobody", "gpu0-3");
    let hidden = format!("mount -t proc -o hidepid=2 proc /proc; {OTHER} devagent alloc gpu0");
    node.fails(
        &format!("unshare --mount sh -c '{hidden}'"),
        4,
        &["held by"],
    );

    for damage in [
        "echo '{' >$f",
        "rm $f; nobody mkfifo $f",
        "rm $f; nobody ln -s /dev/zero $f",
    ] {
        node.ok(&format!("f=$(echo local/devagent-65534-*.held); {damage}"));
        node.ok(&format!("{OTHER} devagent run gpu4-7 -- true"));
    }
}

#[test]
fn what_an_agent_has_left_stays_in_force() {
    let Some(mut node) = with_users() else { return };
    let agent = node.serve();
    let holder = node.hold("", "gpu0-2");
    let unbound = node.alloc("gpu3");
    node.ok("devagent cordon gpu4-6 --reason fans");
    drop(agent);
    node.ok("rm agent.sock");

    node.fails(
        "nobody devagent alloc gpu:2",
        4,
        &["gpu0-3 held by root", "gpu4-6 cordoned: fans"],
    );
    node.fails(
        &format!("devagent release {unbound}"),
        1,
        &["an agent that is not running"],
    );
    drop(holder);
    node.ok("nobody devagent run --wait gpu:4 -- true");
    node.fails("nobody devagent recover", 1, &["Permission denied"]);
    assert_has(&node.ok("devagent recover"), &["the leases have ended"]);
    assert_eq!(
        names(&node.json("nobody devagent alloc --json gpu:all")),
        "gpu0 gpu1 gpu2 gpu3 gpu7"
    );
}

#[test]
fn an_agent_that_hides_users_leaves_nothing_for_them_to_read() {
    let Some(mut node) = with_users() else { return };
    node.configure("[privacy]\nhide_other_users = true\n");
    let agent = node.serve();
    node.alloc("gpu0 --note private");
    drop(agent);
    assert_eq!(
        node.run("rm agent.sock; nobody grep -rls private state")
            .stdout,
        ""
    );
    node.fails("nobody devagent alloc gpu", 1, &["`devagent recover`"]);
    assert_eq!(names(&node.json("devagent alloc --json gpu")), "gpu1");
}

#[test]
fn a_lease_that_an_agent_took_over_does_not_come_back_once_it_is_gone() {
    let Some(mut node) = with_users() else { return };
    node.use_socket();
    let [ended, kept] = ["gpu0", "gpu1"]
        .map(|gpu| node.json(&format!("nobody devagent alloc --json {gpu}"))["lease"].clone());
    let agent = node.serve();
    node.ok(&format!("devagent release {ended}"));
    drop(agent);
    node.ok("rm agent.sock");
    node.fails(
        &format!("nobody devagent release {kept}"),
        1,
        &["an agent that is not running"],
    );
    node.ok("nobody devagent alloc gpu0");
    node.fails("nobody devagent alloc gpu1", 4, &[]);
}
