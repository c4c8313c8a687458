//! Machines that lack a driver, have a fault in their counters, or are laid out in an unusual way.

use devagent_tests::*;

#[track_caller]
fn health(node: &Node, name: &str) -> String {
    let health = &node.device(name)["health"];
    format!(
        "{}: {}",
        health["state"].as_str().unwrap(),
        health["reason"].as_str().unwrap_or_default()
    )
}

#[test]
fn an_amd_cards_uncorrected_errors_are_a_fault() {
    let node = Node::new("mi300x");
    node.write(
        "root/sys/bus/pci/devices/0000:18:00.0/ras/umc_err_count",
        "ue: 12\nce: 0\n",
    );
    node.write(
        "root/sys/bus/pci/devices/0000:3a:00.0/ras/umc_err_count",
        "ue: 0\nce: 40\n",
    );
    node.write(
        "root/sys/bus/pci/devices/0000:4b:00.0/ras/aca_gfx",
        "ue: 1\nce: 0\nde: 0\n",
    );
    assert_eq!(
        health(&node, "gpu2"),
        "unhealthy: RAS: 1 uncorrected error in gfx"
    );
    assert_eq!(
        [health(&node, "gpu0"), health(&node, "gpu1")],
        ["unhealthy: RAS: 12 uncorrected errors in umc", "healthy: "]
    );
}

#[test]
fn a_counter_that_vanishes_clears_nothing() {
    let mut node = Node::new("mi300x");
    node.configure(FAST);
    let counters = ["18", "3a"]
        .map(|bus| format!("root/sys/bus/pci/devices/0000:{bus}:00.0/ras/umc_err_count"));
    for counter in &counters {
        node.write(counter, "ue: 3\n");
    }
    let _agent = node.serve();
    node.wait_until("gpu0", "unhealthy");
    node.ok(&format!("rm {}", counters[0]));
    node.write(&counters[1], "ue: 0\n");
    node.wait_until("gpu1", "healthy");
    assert_eq!(node.device("gpu0")["usable"], false);
}

#[test]
fn an_amd_card_that_serves_virtual_functions_is_no_fault() {
    let node = Node::new("mi300x");
    node.ok("cd root/sys/bus/pci/devices/0000:18:00.0; \
             ln -sfn ../drivers/gim driver; echo 1 >sriov_numvfs");
    assert_eq!(node.device("gpu0")["form"], "virtual_host");
}

#[test]
fn cards_of_one_name_and_no_known_size_are_typed_by_their_pci_ids() {
    let node = Node::new("h100");
    node.ok("echo '{\"version\": 1}' >root/probes.json; \
             echo 0x2331 >root/sys/bus/pci/devices/0000:18:00.0/device");
    assert_has(
        &node.ok("devagent export slurm-node"),
        &["gpu:h100_2331:1", "gpu:h100_2330:7"],
    );
}

#[test]
fn a_neuron_counter_that_reads_0_during_a_reset_clears_nothing() {
    let mut node = Node::new("trn1.32xlarge");
    node.configure(FAST);
    let set = |node: &Node, device: u32, file: &str, value: &str| {
        node.write(
            &format!("root/sys/class/neuron_device/neuron{device}/{file}"),
            value,
        );
    };
    let counter = "stats/hardware/mem_ecc_uncorrected";
    for device in [0, 1] {
        set(&node, device, counter, "3");
    }
    let _agent = node.serve();
    node.wait_until("neuron0", "unhealthy");
    set(&node, 0, "reset", "0");
    for device in [0, 1] {
        set(&node, device, counter, "0");
    }
    node.wait_until("neuron1", "healthy");
    assert_eq!(node.device("neuron0")["usable"], false);
    set(&node, 0, "reset", "1");
    node.wait_until("neuron0", "healthy");
}

#[test]
fn libraries_of_another_driver_version_stop_every_card() {
    let node = Node::new("h100");
    node.write("root/usr/lib64/libcuda.so.580.65.06", "");
    node.ok("ln -s libcuda.so.580.65.06 root/usr/lib64/libcuda.so.1");
    node.fails(
        "devagent alloc gpu",
        4,
        &["libcuda 580.65.06 does not match the loaded driver, 570.86.15"],
    );
    // The right version helps only once the loader finds it first.
    node.write("root/usr/lib/libcuda.so.570.86.15", "");
    node.ok("ln -s libcuda.so.570.86.15 root/usr/lib/libcuda.so.1");
    node.fails("devagent alloc gpu", 4, &["does not match"]);
    node.write("root/etc/ld.so.conf", "/usr/lib\n");
    node.alloc("gpu");
}

#[test]
fn a_nic_that_lacks_a_driver_or_a_netdev_is_incomplete() {
    let node = Node::new("trn1.32xlarge");
    node.ok(
        "cd root/sys; rm class/infiniband/rdmap16s25 bus/pci/drivers/efa/0000:10:19.0 \
         bus/pci/devices/0000:10:19.0/driver",
    );
    assert_eq!(
        health(&node, "0000:10:19.0"),
        "incomplete: no driver is bound; it needs efa"
    );

    let node = Node::new("lab");
    node.write("root/sys/class/cxi/cxi0/device/properties/link", "0");
    assert_eq!(health(&node, "cxi0"), "unhealthy: hsi0 is down");
    node.ok("rm -r root/sys/class/cxi/cxi0/device/net");
    assert_eq!(
        health(&node, "cxi0"),
        "incomplete: it has no netdev, which libfabric needs"
    );

    let node = Node::new("gaudi2");
    node.ok("rm -r root/sys/class/infiniband/hbl_*/device/infiniband_verbs");
    assert_has(
        &node.ok("devagent doctor"),
        &["accel0-7: it has no RDMA device", "habanalabs_ib"],
    );
}

#[test]
fn a_numa_node_without_cpus_takes_the_nearest_ones() {
    let node = Node::new("h100");
    for (number, cpus, distances) in [
        (0, "0-55", "10 21 80"),
        (1, "56-111", "21 10 40"),
        (4, "", "80 40 10"),
    ] {
        node.write(
            &format!("root/sys/devices/system/node/node{number}/cpulist"),
            format!("{cpus}\n"),
        );
        node.write(
            &format!("root/sys/devices/system/node/node{number}/distance"),
            distances,
        );
    }
    node.ok("cd root/sys/bus/pci/devices/0000:18:00.0; echo 4 >numa_node; echo >local_cpulist");
    assert_eq!(node.device("gpu0")["cpus"], "56-111");
}

#[test]
fn lists_that_end_in_nul_read_the_same() {
    let node = Node::new("goya");
    let before = node.ok("devagent ls --json");
    node.ok(
        "find root/sys -name '*list' -type f -exec sh -c 'for f; do printf \"\\0\" >>$f; \
         done' - {} +",
    );
    assert_eq!(node.ok("devagent ls --json"), before);
}

#[test]
fn wsl2_and_jetson_are_told_why_no_gpu_is_listed() {
    for (file, why) in [("dev/dxg", "WSL2"), ("etc/nv_tegra_release", "Jetson")] {
        let mut node = Node::empty();
        node.write(&format!("root/{file}"), "");
        node.ok("mkdir root/sys");
        node.set("DEVAGENT_ROOT", node.path("root").display());
        assert_has(&node.ok("devagent ls"), &[why]);
        assert_has(&node.ok("devagent doctor"), &[why]);
        node.fails("devagent alloc gpu", 3, &[why]);
    }
}

#[test]
fn an_anonymised_snapshot_has_the_hosts_name_nowhere() {
    let node = Node::new("lab");
    node.write("root/etc/hostname", "Secret17.example.org\n");
    node.write(
        "root/sys/class/infiniband/hfi1_0/node_desc",
        "secret17 hfi1_0\n",
    );
    node.write(
        "root/etc/ld.so.conf",
        "# on secret17ib\n/opt/secret17/lib\n",
    );
    node.write("root/opt/secret17/lib/libcuda.so.570.86.15", "");
    node.ok("devagent snapshot --anonymise s.tgz; test $(zgrep -aic secret17 s.tgz) = 0");
    let replayed = node.json("devagent --root s.tgz ls --json");
    assert_eq!(
        column(&replayed["devices"], "nodes"),
        column(&json!(node.devices()), "nodes")
    );
    assert_has(&replayed["node"].to_string(), &["/opt/node/lib/libcuda"]);

    node.write("root/etc/hostname", "nvidia\n");
    node.ok("devagent snapshot --anonymise s.tgz");
    assert_has(
        &node.ok("devagent --root s.tgz ls gpu0"),
        &["1 GPU on node: all usable"],
    );
}

#[test]
fn a_garbled_recording_is_named() {
    assert_has(
        &Node::new("h100").ok("echo '{' >root/probes.json; devagent ls"),
        &["cannot read probes.json"],
    );
}
