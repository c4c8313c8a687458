//! A machine that users share with no scheduler: caps, notes, sharing by size, and enforcement.

use devagent_tests::*;

/// Runs a test with no agent, and then with one.
fn both_ways(config: &str, test: impl Fn(&Node)) {
    let node = Node::demo("h100");
    node.configure(config);
    test(&node);

    let mut node = Node::demo("h100");
    node.configure(config);
    let _agent = node.serve();
    test(&node);
}

#[test]
fn a_user_is_kept_to_the_cap_and_can_wait_under_it() {
    both_ways("[leases]\nmax_devices_per_user = 4", |node| {
        node.fails(
            "devagent alloc gpu:all",
            3,
            &["max_devices_per_user", "4 devices", "takes 8"],
        );
        let first = node.alloc("gpu:3 rdma:all");
        node.fails("devagent alloc --wait gpu:all", 3, &["takes 8"]);
        node.fails("devagent alloc gpu:2", 4, &["holds 3 already"]);
        node.ok(&format!(
            "DEVAGENT_LEASE={first} devagent run gpu:2 -- true"
        ));
        assert_eq!(
            node.ok("devagent run --jobserver gpu:1 -- printenv CTEST_PARALLEL_LEVEL"),
            "1"
        );
        let waiter = node.spawn("devagent run --wait gpu:2 -- echo served");
        wait_for(true, || {
            node.ok("devagent leases").contains("waiting: gpu:2")
        });
        node.ok(&format!("devagent release {first}"));
        waiter.wait_to_say("served");
    });
}

#[test]
fn an_unbound_lease_ends_in_time_unless_it_is_renewed() {
    both_ways("[leases]\nmax_ttl = '2days'", |node| {
        node.fails(
            "devagent alloc gpu --ttl 3days",
            3,
            &["leases.max_ttl allows 2days"],
        );
        assert_has(&node.run("devagent alloc gpu").stderr, &["ends in 2days"]);
        let _bound = node.hold("", "gpu");
        let leases = node.leases();
        assert!(leases[0]["expires"].is_string() && leases[1]["expires"].is_null());
        let id = leases[0]["id"].as_str().unwrap();
        node.fails(
            &format!("devagent renew {id} --ttl 3days"),
            3,
            &["leases.max_ttl"],
        );
        node.fails(
            &format!("devagent renew {id} --ttl 0"),
            2,
            &["longer than 0"],
        );
        node.ok(&format!("devagent renew {id} --ttl 1h"));
        assert!(node.leases()[0]["expires"].as_str() < leases[0]["expires"].as_str());
        node.ok(&format!("devagent renew {id} --ttl 10ms"));
        wait_for(1, || node.leases().len());
        node.fails(
            &format!("devagent renew {id} --ttl 1h"),
            1,
            &["there is no lease"],
        );
    });
}

#[test]
fn sizes_never_add_up_to_more_than_a_device_has() {
    both_ways("", |node| {
        let first = node.alloc("gpu0 --memory 50G");
        node.alloc("gpu0 --memory 20gib");
        node.fails("devagent alloc gpu0 --memory 20GB", 4, &["with 70.0 GiB"]);
        node.fails("devagent alloc gpu0", 4, &[]);
        node.fails(
            "devagent alloc gpu --memory 81G",
            3,
            &["less than 81.0 GiB"],
        );
        for size in ["20", "0G", "big", "-1G"] {
            node.fails(
                &format!("devagent alloc gpu --memory={size}"),
                2,
                &["not a size"],
            );
        }
        node.ok(&format!(
            "DEVAGENT_LEASE={first} devagent run gpu --memory 50G -- true"
        ));
        node.fails(
            &format!("DEVAGENT_LEASE={first} devagent alloc gpu --memory 51G"),
            3,
            &["50.0 GiB set aside"],
        );
        node.ok(&format!(
            "devagent release {first}; devagent alloc gpu0 --memory 20G"
        ));
    });
}

#[test]
fn a_refusal_says_who_since_when_and_why_unless_that_is_private() {
    if !is_root() {
        return;
    }
    let mut node = Node::demo("h100");
    node.admit_nobody();
    let _agent = node.serve();
    let id = node.alloc("gpu0 --note $'thesis, until \\e[31mFriday'");
    let since = node.leases()[0]["since"].as_str().unwrap()[..19].to_owned();
    let refusal = node.fails(
        "nobody devagent alloc --json gpu0",
        4,
        &["gpu0 held by root for ", "thesis, until"],
    );
    assert_has(&refusal.stdout, &[&id, &since]);
    assert!(
        !node
            .run("devagent alloc gpu0; devagent leases; devagent show gpu0")
            .to_string()
            .contains('\x1b')
    );
    assert_has(
        node.device("gpu0")["holders"][0]["note"].as_str().unwrap(),
        &["thesis"],
    );
    node.fails(
        &format!("nobody devagent renew {id} --ttl 1s"),
        1,
        &["only that user or root"],
    );
    node.fails(
        &format!("devagent alloc gpu --note {}", "x".repeat(257)),
        2,
        &["256 bytes"],
    );

    node.configure("[privacy]\nhide_other_users = true");
    let seen = || {
        node.run(
            "nobody devagent leases --json; nobody devagent ls --json; nobody devagent alloc gpu0",
        )
        .to_string()
    };
    wait_for(false, || seen().contains("thesis"));
}

#[test]
fn cordon_takes_any_selectors() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    let cordoned = || {
        column(&json!(node.devices()), "usable")
            .iter()
            .filter(|usable| *usable == "false")
            .count()
    };
    node.fails(
        "devagent cordon gpu1 neuron",
        2,
        &["neuron", "nothing was changed"],
    );
    node.ok("devagent cordon gpu1,gpu2 mlx5_0");
    assert_eq!(cordoned(), 3);
    node.ok("devagent cordon gpu");
    assert_eq!(cordoned(), 9);
    node.ok("devagent uncordon gpu:h100 rdma");
    assert_eq!(cordoned(), 0);
}

#[test]
fn doctor_fails_where_leases_cannot_be_enforced() {
    if !is_root() {
        return;
    }
    let mut node = Node::demo("h100");
    node.configure("[leases]\nenforce = true");
    assert_has(
        &node.run("devagent doctor || echo failed").stdout,
        &["no agent is running", "failed"],
    );
    node.admit_nobody();
    node.set("DEVAGENT_SOCKET", node.path("local/agent.sock").display());
    let agent = node.spawn("exec nobody devagent serve");
    agent.wait_to_say(" serving ");
    assert_has(&agent.stderr(), &["leases are not enforced"]);
    assert_has(
        &node.run("devagent doctor || echo failed").stdout,
        &["leases are not enforced", "failed"],
    );
    assert_has(
        &node.run("devagent alloc gpu").stderr,
        &["other users can open"],
    );
}

#[test]
#[ignore = "needs a rig"]
fn another_user_cannot_open_a_leased_device_under_a_real_kernel() {
    let mut node = Node::empty();
    if !tools(&mut node) || !can_run("vm") {
        return;
    }
    node.ok("mkdir vm; cp $CHECKOUT/tests/guest/lib.sh vm/; \
                 cp $CHECKOUT/tests/guest/enforce.sh vm/run.sh; strip -o small $BINARY
         $CHECKOUT/packaging/build --binary small --out vm");
    let log = node.ok(&format!(
        "RIG_OWNER={} $CHECKOUT/tests/rigs/vm run vm",
        std::process::id()
    ));
    assert_has(
        &log,
        &[
            "the set-up",
            "the grant",
            "the restart",
            "the memory policy",
            "the removal",
        ],
    );
}

#[test]
fn max_ttl_is_escaped_only_by_a_process_of_ones_own() {
    if !is_root() {
        return;
    }
    let mut node = Node::demo("h100");
    node.admit_nobody();
    node.configure("[leases]\nmax_ttl = '1h'\n");
    let _agent = node.serve();
    node.ok("nobody devagent alloc gpu0 --pid 1; devagent alloc gpu1 --pid 1");
    let leases = node.leases();
    assert_eq!(
        [&leases[0], &leases[1]].map(|lease| lease["expires"].is_string()),
        [true, false]
    );
    node.fails(
        &format!("nobody devagent renew {} --ttl 2h", leases[0]["id"]),
        3,
        &["max_ttl"],
    );
}
