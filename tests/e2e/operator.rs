//! `show`, `topo`, `doctor` and `snapshot`.

use devagent_tests::*;

#[test]
fn show_puts_every_numbering_side_by_side() {
    let node = Node::demo("h100");
    let lease = node.alloc("gpu3");
    let text = node.ok("devagent show 5c:00.0");
    assert_has(
        &text,
        &[
            "minor=2 nvml_index=3 CUDA_VISIBLE_DEVICES=3",
            "NVSwitch x18 to gpu0-2, gpu4-7",
            &format!("lease {lease}"),
        ],
    );
    node.fails("devagent show gpu", 2, &["matches 8 devices"]);
}

#[test]
fn topo_shows_the_tree_and_every_sort_of_link() {
    let node = Node::empty();
    assert_has(
        &node.ok("devagent --demo h100 topo"),
        &[
            "NUMA node 1 (socket 1, CPUs 56-111,168-223)",
            "PCIe switch 0000:98:00.0 │ ├─ gpu4",
        ],
    );
    assert_has(
        &node.ok("devagent --demo h100 topo --matrix gpu0 gpu4 mlx5_0 mlx5_1"),
        &["gpu0 - NV18 PIX NODE", "gpu4 NV18 - SYS SYS"],
    );
    assert_has(
        &node.ok("devagent --demo mi300x-cpx topo --matrix gpu0 gpu1 gpu8"),
        &["gpu0 - CARD XG1"],
    );
    assert_has(
        &node.ok("devagent --demo trn1.32xlarge topo --matrix neuron0 neuron1 neuron2"),
        &["neuron0 - NL1 SYS"],
    );
}

#[test]
#[ignore = "needs a rig"]
fn the_picture_is_valid_and_names_every_device() {
    let mut node = Node::demo("trn1.32xlarge");
    if !tools(&mut node) {
        return;
    }
    node.configure("[[devices]]\nmatch = 'neuron0'\nmodel = \"<b>&\\u0007\\\"\"\n");
    node.ok("devagent topo -o node.svg");
    let texts = node.ok("python3 -c 'import xml.etree.ElementTree as x; \
                         print(*x.parse(\"node.svg\").getroot().itertext())'");
    assert_has(&texts, &["<b>&", "NeuronLink"]);
    assert!(
        node.devices()
            .iter()
            .all(|device| texts.contains(device["name"].as_str().unwrap()))
    );
}

#[test]
fn doctor_gives_each_finding_a_next_step() {
    let node = Node::new("lab");
    node.configure(
        "[[devices]]\nmatch = 'gpu0'\nslots = 2\n\
         [[export]]\nformat = 'docker'\npath = 'devices.txt'\n",
    );
    node.ok(
        "cd root/sys/bus/pci/devices/0000:1a:00.0; echo 4 >current_link_width; \
         echo 16 >max_link_width; echo 16.0 GT/s | tee current_link_speed >max_link_speed",
    );
    let output = node.fails("ulimit -l 64; devagent doctor", 1, &[]);
    let findings = [
        "gpu3: incomplete: no driver is bound",
        "gpu0: its PCIe link is degraded: x4",
        "memlock limit here is 64 KiB",
        "devices.txt is stale",
        "write match = \"gpu-0000-1a-00-0\"",
    ];
    assert_has(&output.stdout, &findings);
    assert_eq!(
        output.stdout.matches("next:").count(),
        output.stdout.matches("\n\n").count()
    );
    assert!(
        !node
            .run("devagent export docker -o devices.txt; devagent doctor")
            .stdout
            .contains("stale")
    );
    assert_has(
        &Node::demo("inf1.6xlarge").ok("devagent doctor"),
        &["0 errors, 0 warnings"],
    );
}

#[test]
fn doctor_says_why_facts_are_unknown_and_nodes_are_closed() {
    if !is_root() {
        return;
    }
    let node = Node::new("trn1.32xlarge");
    node.admit_nobody();
    node.write(
        "root/probes.json",
        concat!(
            r#"{"version": 1, "neuron": "#,
            r#"{"neuron0": {"error": "its ioctl failed: Permission denied"}}}"#
        ),
    );
    node.ok("chgrp 44 root/dev/neuron1; chmod 660 root/dev/neuron1");
    assert_eq!(node.device("neuron0")["pci"], Value::Null);
    let output = node.fails("nobody devagent doctor", 1, &[]);
    assert_has(
        &output.stdout,
        &[
            "its ioctl failed: Permission denied",
            "neuron1: this user has no permission",
            "add the user to group 44",
        ],
    );
}

#[test]
fn a_snapshot_can_leave_out_what_identifies_the_machine() {
    for (demo, field) in [
        ("h100", "uuid"),
        ("trn1.32xlarge", "serial"),
        ("mi300x", "uuid"),
    ] {
        let node = Node::demo(demo);
        node.ok("devagent snapshot --anonymise s.tgz");
        let (before, after) = (
            node.json("devagent ls --json"),
            node.json("devagent --root s.tgz ls --json"),
        );
        let everything = node.ok("gzip -dc s.tgz") + &after.to_string();
        let secret = before["devices"][0][field]
            .as_str()
            .unwrap()
            .trim_start_matches("GPU-");
        assert!(
            !everything.contains(secret) && !everything.contains("demo-"),
            "{demo}"
        );
        assert_eq!(
            column(&after["devices"], "links"),
            column(&before["devices"], "links")
        );
        assert_eq!(
            column(&after["devices"], "usable"),
            column(&before["devices"], "usable")
        );
    }
}

#[test]
fn a_bad_archive_is_refused() {
    let node = Node::demo("goya");
    node.ok(
        "devagent snapshot good.tgz; head -c 500 good.tgz >cut.tgz; \
         echo x >file; tar -czf plain.tgz file",
    );
    node.ok(
        "tar -czPf outside.tgz --transform 's,^,../,' file; truncate -s 257M huge; \
         tar -c huge | gzip -1 >huge.tgz",
    );
    for (file, why) in [
        ("cut", "not a whole"),
        ("plain", "no valid snapshot.json"),
        ("outside", "not a plain path"),
        ("huge", "more than 256 MiB"),
    ] {
        node.fails(&format!("devagent --root {file}.tgz ls"), 2, &[why]);
    }
}

#[test]
fn a_config_is_read_however_it_was_saved() {
    let node = Node::demo("h100");
    node.write(
        "clean",
        "[[devices]]\r\nmatch = 'gpu'\r\nslots = 3 # café\r\n",
    );
    for save in [
        "iconv -f utf-8 -t utf-16 clean",
        "printf '\\357\\273\\277'; cat clean",
    ] {
        node.ok(&format!("({save}) >config.toml"));
        assert_eq!(node.device("gpu0")["slots"], 3, "{save}");
    }
    node.fails(
        "iconv -f utf-8 -t latin1 clean >config.toml; devagent ls",
        2,
        &["config.toml:3", "not UTF-8"],
    );
}
