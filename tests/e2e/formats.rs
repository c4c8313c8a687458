//! What users have stored. Every release must open `tests/fixtures` whole; add to it, and never
//! rewrite it.

use devagent_tests::*;

/// The snapshot's machine, with the stored state as this boot's and this process's.
fn restored() -> Node {
    let mut node = Node::empty();
    let this = [
        "s/THIS-BOOT/$(cat /proc/sys/kernel/random/boot_id)/",
        "s/THIS-PID/$PPID/",
        "s/THIS-START/$(cut -d' ' -f22 /proc/$PPID/stat)/",
        "s/THIS-NAMESPACE/$(stat -Lc %i /proc/self/ns/pid)/",
    ];
    node.ok(&format!(
        "cp -r $CHECKOUT/tests/fixtures/v1/. .; sed -i \"{}\" state/*",
        this.join("; ")
    ));
    node.set("DEVAGENT_ROOT", node.path("snapshot.tar.gz").display());
    node
}

#[test]
fn version_1_opens_whole() {
    let mut node = restored();
    // The first agent migrates the ledger, and the second reads what that one wrote.
    let first = node.serve();
    let before = column(&json!(node.leases()), "id");
    drop(first);
    let _agent = node.serve();
    let leases = json!(node.leases());
    assert_eq!(column(&leases, "id"), before);
    assert_eq!(
        column(&leases, "request"),
        ["gpu0", "gpu:1", "gpu5", "mlx5_1", "mlx5_1", "gpu:1"]
    );
    assert_eq!(
        column(&leases, "shared"),
        ["false", "false", "true", "false", "false", "false"]
    );
    assert_eq!(
        [&leases[1]["parent"], &leases[2]["job"], &leases[4]["state"]],
        [&leases[0]["id"], &json!("pbs:7"), &json!("joined")]
    );
    assert!(
        leases[3]["expires"].is_string()
            && leases[5]["gang"].is_string()
            && leases[5]["pid"] == std::process::id()
    );
    node.fails("devagent alloc gpu0", 4, &["held by"]);
    assert_eq!(
        names(&node.json("CUDA_VISIBLE_DEVICES=5,6 devagent alloc --json --dry-run --shared gpu")),
        "gpu6"
    );

    let (cordoned, card) = (node.device("gpu3"), node.device("gpu2"));
    assert_eq!(
        [
            &cordoned["health"]["reason"],
            &node.device("gpu7")["health"]["state"]
        ],
        ["fan noise", "missing"]
    );
    assert_eq!(
        json!([
            card["model"],
            card["slots"],
            card["memory_bytes"],
            card["links"][0]["count"]
        ]),
        json!(["H100", 3, 81559_u64 << 20, 18])
    );
    assert_eq!(
        column(&node.json("devagent show --json gpu3")["history"], "state"),
        ["cordoned"]
    );
    assert_has(&node.read("labels"), &["devagent.io/gpu.count=6"]);
}

#[test]
fn version_2_of_the_ledger_opens_whole() {
    let mut node = restored();
    node.ok("cp $CHECKOUT/tests/fixtures/ledger-v2/* state
             sed -i s/THIS-BOOT/$(cat /proc/sys/kernel/random/boot_id)/ state/ledger.json");
    // The first agent reads a journal with no seal and no copy, and the second what that one wrote.
    for _ in 0..2 {
        let _agent = node.serve();
        let leases = json!(node.leases());
        assert_eq!(
            column(&leases, "id"),
            ["44a132a760", "bd03a09512", "8c6af33120", "db4eea05ee"]
        );
        assert_eq!(
            [&leases[0]["note"], &leases[1]["parent"]],
            ["thesis", "44a132a760"]
        );
        assert!(leases[2]["memory_bytes"] == 60_u64 << 30 && leases[3]["expires"].is_string());
        node.fails("devagent alloc gpu4 --memory 30G", 4, &[]);
        node.ok(&format!("devagent release {}", node.alloc("gpu2")));
    }
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let mut node = restored();
    node.ok(r#"sed -i 's/"version":1/"version":99/' state/*; cp -r state before"#);
    node.use_socket();
    node.fails(
        "devagent serve --state-dir state",
        1,
        &["devices.json", "format version 99"],
    );
    node.ok("cmp state/devices.json before/devices.json; rm state/devices.json");
    let _agent = node.serve();
    node.fails(
        "devagent alloc gpu",
        1,
        &["ledger.json", "format version 99"],
    );
    node.ok("cmp state/ledger.json before/ledger.json");
}

#[test]
fn a_snapshot_opens_without_its_compression() {
    let node = restored();
    assert_eq!(
        node.ok("gunzip <snapshot.tar.gz >snapshot.tar; devagent --root snapshot.tar ls"),
        node.ok("devagent ls")
    );
}
