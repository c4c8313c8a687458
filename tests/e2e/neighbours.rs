//! How one node finds its switches: in a recording, from ibsim, and from lldpd.

use devagent_tests::*;

const STATE: &str = "root/sys/class/infiniband/mlx5_0/ports/1/state";
const RAILS: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

/// Three hosts under two leaves that a spine joins.
const FABRIC: &str = r#"
Switch 4 "spine"
[1] "east"[12]
[2] "west of the aisle"[12]

Switch 12 "east"
[2] "a"[1]
[7] "b"[1]
[12] "spine"[1]

Switch 12 "west of the aisle"
[11] "c"[1]
[12] "spine"[2]

Hca 1 "a"
[1] "east"[2]

Hca 1 "b"
[1] "east"[7]

Hca 1 "c"
[1] "west of the aisle"[11]
"#;

fn port(shell: &dyn Shell) -> Value {
    shell.json("devagent show mlx5_0 --json")["device"]["nic"]["ports"][0].clone()
}

fn leaf_label(shell: &dyn Shell) -> String {
    shell.ok("devagent export labels | sed -n 's,^devagent.io/leaf-group=,,p'")
}

#[test]
fn a_neighbour_is_kept_while_its_link_is_down_even_over_a_restart() {
    let mut node = Node::new("h100");
    assert_eq!(port(&node).get("neighbour"), Some(&Value::Null));
    assert_eq!(leaf_label(&node), "");

    node.cable("1", &RAILS);
    node.configure(FAST);
    let agent = node.serve();
    let first = json!({"switch": "0x0002c90300000100", "name": "su1-leaf0", "port": "3"});
    assert_eq!(port(&node)["neighbour"], first);
    let label = leaf_label(&node);
    assert!(label.starts_with("leaf-"), "{label}");

    node.write(STATE, "1: DOWN\n");
    node.wait_until("mlx5_0", "unhealthy");
    node.ok("sed -i s/mlx5_0/gone/ root/probes.json");
    drop(agent);
    let _agent = node.serve();
    assert_has(
        &node.ok("devagent show mlx5_0"),
        &["last cabled to port 3 of su1-leaf0 (0x0002c90300000100)"],
    );
    assert_eq!(leaf_label(&node), label);
    node.ok("devagent snapshot down.tar.gz");
    let replayed = node.ok("env -u DEVAGENT_SOCKET devagent --root down.tar.gz show mlx5_0");
    assert_has(&replayed, &["su1-leaf0"]);

    node.cable("1", &[1, 0, 2, 3, 4, 5, 6, 7]);
    node.write(STATE, "4: ACTIVE\n");
    wait_for("su1-leaf1", || port(&node)["neighbour"]["name"].clone());
    assert_eq!(leaf_label(&node), label);
}

#[test]
fn a_switchs_name_stays_text_and_is_anonymised_with_the_rest() {
    let node = Node::new("h100");
    node.cable("1", &[0, 0, 1, 1, 2]);
    node.ok(
        r#"sed -i 's/su1-leaf0/acme\\u001b[2J\\nx/g; s/"0x0002c90300000102"/7/' root/probes.json"#,
    );
    let shown = node.ok("devagent show mlx5_0; devagent export report | devagent fleet");
    assert!(
        shown.contains(r"acme\u{1b}[2J\nx") && !shown.contains('\x1b'),
        "{shown}"
    );
    assert_eq!(
        node.device("mlx5_4")["nic"]["ports"][0]["neighbour"],
        Value::Null
    );

    let packed =
        node.ok("devagent snapshot --anonymise a.tar.gz; tar xOf a.tar.gz | tr -cd '[:print:]'");
    for private in ["acme", "su1-leaf", "0x0002c903000001"] {
        assert!(!packed.contains(private), "{private}");
    }
    let leaves = &node.json("devagent fleet --json a.tar.gz")["leaves"];
    assert_eq!(
        column(&leaves[0]["switches"], "label"),
        ["switch1", "switch2"]
    );
}

/// Starts the switches, and lays the node's devices over the rig's sysfs, which makes them live.
fn start_switches(node: &mut Node) -> Option<Rig<'_>> {
    if !can_run("switches") {
        return None;
    }
    node.variables.remove("DEVAGENT_ROOT");
    node.use_socket();
    node.write("fabric.net", FABRIC);

    let (rig, _) = Rig::up_with("switches", node, "", "fabric.net");
    rig.ok("for folder in bus class devices; do mount --bind root/sys/$folder /sys/$folder; done");
    rig.ok("cp -a root/dev/. /dev/");
    Some(rig)
}

/// The neighbour of a host, as a walk of the whole fabric finds it.
fn discovered(rig: &Rig<'_>, host: &str) -> Value {
    let links = rig.ok(&format!("on-fabric {host} ibnetdiscover --ports"));
    let line = links
        .lines()
        .find(|line| line.contains(&format!("( '{host}' - ")))
        .unwrap();
    let (_, far_end) = line.split_once(" - SW").unwrap();
    let words: Vec<&str> = far_end.split_whitespace().collect();
    json!({"switch": words[2], "name": line.split('\'').nth(3), "port": words[1]})
}

#[test]
#[ignore = "needs a rig"]
fn an_infiniband_port_asks_its_switch_once_for_each_link_and_only_if_told_to() {
    let mut node = Node::new("gaudi2");
    let Some(rig) = start_switches(&mut node) else {
        return;
    };
    let node = rig.node;
    let show = |host: &str| {
        rig.json(&format!("on-fabric {host} devagent show mlx5_0 --json"))["device"].clone()
    };

    node.configure("network.ask_switches = true");
    assert_has(&show("a")["notes"].to_string(), &["ib_umad"]);
    node.write("root/sys/class/infiniband_mad/umad0/ibdev", "mlx5_0\n");
    node.write("root/sys/class/infiniband_mad/umad0/port", "1\n");
    for host in ["a", "b", "c"] {
        assert_eq!(
            show(host)["nic"]["ports"][0]["neighbour"],
            discovered(&rig, host)
        );
    }
    node.configure(FAST);
    assert_eq!(show("a")["nic"]["ports"][0]["neighbour"], Value::Null);

    node.configure(&format!(
        "network.ask_switches = true\n{FAST}rescan = '50ms'"
    ));
    let agent = rig.spawn("exec on-fabric a devagent --log-level debug serve --state-dir state");
    let before = discovered(&rig, "a");
    agent.wait_to_say(" serving ");
    wait_for(before.clone(), || port(&rig)["neighbour"].clone());

    rig.ok(r#"echo 'Unlink "a"' >/run/ibsim"#);
    node.write(STATE, "1: DOWN\n");
    wait_for(false, || port(&rig)["active"].clone());
    assert_eq!(port(&rig)["neighbour"], before);

    rig.ok(r#"echo 'Link "a"[1] "west of the aisle"[5]' >/run/ibsim"#);
    wait_for_text("'a' - 'west", || {
        rig.ok("on-fabric c ibnetdiscover --ports")
    });
    node.write(STATE, "4: ACTIVE\n");
    wait_for(discovered(&rig, "a"), || port(&rig)["neighbour"].clone());

    let scans = || agent.stderr().matches("scanning the node").count();
    let so_far = scans();
    wait_for(true, || scans() > so_far + 20);
    assert_eq!(agent.stderr().matches("asked a switch").count(), 2);

    rig.ok(r#"echo 'Unlink "b"' >/run/ibsim"#);
    wait_for_text("the switch did not answer", || {
        rig.ok("DEVAGENT_SOCKET=$PWD/none on-fabric b devagent show mlx5_0")
    });
}

#[test]
#[ignore = "needs a rig"]
fn an_ethernet_port_has_what_lldpd_hears() {
    let mut node = Node::new("lab");
    node.configure(&format!(
        "nvidia = {{ nvml = false, modprobe = false }}\n{FAST}"
    ));
    let Some(rig) = start_switches(&mut node) else {
        return;
    };
    let node = rig.node;

    let chassis = rig
        .ok("lldpcli -u /run/switch.sock -f keyvalue show chassis | sed -n 's/.*chassis.mac=//p'");
    let heard = json!({"switch": chassis, "name": "leaf0", "port": "swp7"});
    assert_eq!(port(&rig)["neighbour"], heard);
    node.admit_nobody();
    assert_has(
        &rig.ok("nobody devagent show mlx5_0"),
        &["1: active, 100 Gb/s, eth0"],
    );

    let _agent = rig.serve("");
    wait_for(heard, || port(&rig)["neighbour"].clone());
    assert_has(
        &rig.ok("nobody devagent show mlx5_0"),
        &["port swp7 of leaf0"],
    );

    let name = r#"<b>"rack 2" \ $(x)"#;
    node.write("name", name);
    rig.ok(r#"lldpcli -u /run/switch.sock configure system hostname "$(<name)""#);
    wait_for(name, || port(&rig)["neighbour"]["name"].clone());

    rig.ok("ip -n switch link set swp7 down");
    node.write(STATE, "1: DOWN\n");
    wait_for(false, || port(&rig)["active"].clone());
    wait_for(false, || rig.ok("lldpcli show neighbors").contains("swp7"));
    assert_eq!(port(&rig)["neighbour"]["name"], name);
}

#[test]
fn a_garbled_neighbour_in_a_recording_is_named_and_harms_no_other() {
    let node = Node::new("h100");
    node.cable("1", &[0, 1]);
    node.ok(r#"sed -i '0,/"port":"3"/s//"port":3/' root/probes.json"#);
    assert_has(
        &node.ok("devagent doctor"),
        &["cannot read the neighbour of mlx5_0 in probes.json: invalid type"],
    );
    assert_has(&node.ok("devagent show mlx5_1"), &["cabled to port 3"]);

    node.write("root/probes.json", r#"{"neighbours": []}"#);
    assert_has(
        &node.ok("devagent doctor || true"),
        &["cannot read the section neighbours of probes.json"],
    );
}
