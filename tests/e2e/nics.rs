//! Which NICs a job gets, on nodes whose NICs differ.

use devagent_tests::*;

#[track_caller]
fn choice(node: &Node, variables: &str, request: &str) -> String {
    names(&node.json(&format!(
        "env {variables} devagent alloc --json --dry-run {request}"
    )))
}

fn set_port(node: &Node, nic: &str, file: &str, value: &str) {
    node.write(
        &format!("root/sys/class/infiniband/{nic}/ports/1/{file}"),
        value,
    );
}

#[test]
fn every_rank_gets_the_same_fabric() {
    let node = Node::new("h100");
    set_port(&node, "mlx5_3", "link_layer", "Ethernet");
    assert_eq!(choice(&node, "", "gpu3 rdma"), "gpu3 mlx5_0");
    assert_eq!(choice(&node, "", "gpu3 roce"), "gpu3 mlx5_3");
    let all = node.json("devagent alloc --json --dry-run mlx5_2 mlx5_3");
    assert_eq!(all["env"]["NCCL_IB_HCA"], "=mlx5_2:1");
    assert_has(&all["warnings"].to_string(), &["several fabrics"]);
}

#[test]
fn one_bad_cable_does_not_change_the_fabric() {
    for (file, value) in [
        ("state", "1: DOWN"),
        ("rate", "100 Gb/sec (1X NDR)"),
        ("rate", "200 Gb/sec (2X NDR)"),
    ] {
        let node = Node::new("h100");
        for nic in 4..8 {
            set_port(&node, &format!("mlx5_{nic}"), "link_layer", "Ethernet");
        }
        set_port(&node, "mlx5_1", file, value);
        assert_eq!(choice(&node, "", "gpu7 rdma"), "gpu7 mlx5_0", "{value}");
    }
}

#[test]
fn ports_that_never_had_a_link_cost_only_a_warning() {
    let node = Node::new("h100");
    let warnings = |request: &str| node.run(&format!("devagent run {request} -- true")).stderr;
    for nic in 4..8 {
        set_port(&node, &format!("mlx5_{nic}"), "link_layer", "Ethernet");
    }
    set_port(&node, "mlx5_1", "state", "1: DOWN");
    assert_has(
        &warnings("rdma:4"),
        &[
            "are on RoCE, but like nodes may choose InfiniBand",
            "cannot use mlx5_1;",
        ],
    );
    assert!(
        ["rdma:3", "roce:4"]
            .iter()
            .all(|request| !warnings(request).contains("warning"))
    );
    for nic in 0..4 {
        set_port(&node, &format!("mlx5_{nic}"), "state", "1: DOWN");
    }
    assert_has(&warnings("gpu rdma"), &["cannot use mlx5_0-3;"]);
}

/// mlx5_0-3 are on InfiniBand, and mlx5_4-7 on RoCE.
fn with_two_fabrics() -> Node {
    let node = Node::new("h100");
    for nic in 4..8 {
        set_port(&node, &format!("mlx5_{nic}"), "link_layer", "Ethernet");
    }
    node
}

/// A port that is down shows its driver's lowest rate.
fn unplug(node: &Node, nics: std::ops::Range<u32>) {
    for nic in nics {
        set_port(node, &format!("mlx5_{nic}"), "rate", "10 Gb/sec (4X SDR)");
        set_port(node, &format!("mlx5_{nic}"), "state", "1: DOWN");
    }
}

#[test]
fn ports_that_had_worked_move_no_job_to_another_fabric() {
    for (sign, value) in [
        ("counters/link_downed", "1"),
        ("counters/port_rcv_data", "72"),
        ("state", "2: INIT"),
    ] {
        let node = with_two_fabrics();
        unplug(&node, 1..2);
        set_port(&node, "mlx5_1", sign, value);
        node.fails(
            "devagent alloc rdma:4",
            4,
            &["mlx5_1 had worked", "3 NICs on InfiniBand, with 4 needed"],
        );
        assert_eq!(choice(&node, "", "rdma:3"), "mlx5_0 mlx5_2 mlx5_3");

        unplug(&node, 0..4);
        for nic in 0..4 {
            set_port(&node, &format!("mlx5_{nic}"), sign, value);
        }
        for command in [
            "alloc gpu rdma",
            "alloc rdma:all",
            "export env",
            "export docker-args rdma",
        ] {
            node.fails(&format!("devagent {command}"), 4, &["mlx5_0-3 had worked"]);
        }
        node.fails("devagent alloc rdma:5", 3, &[]);
        node.ok("devagent export env gpu roce");
        assert_eq!(choice(&node, "", "gpu4 roce"), "gpu4 mlx5_4");
        assert_eq!(choice(&node, "NCCL_IB_HCA=mlx5_5", "rdma"), "mlx5_5");
    }
}

#[test]
fn only_the_loss_of_the_better_fabric_holds_jobs_up() {
    let node = with_two_fabrics();
    unplug(&node, 4..8);
    for nic in 4..8 {
        set_port(&node, &format!("mlx5_{nic}"), "counters/link_downed", "1");
    }
    assert_eq!(choice(&node, "", "gpu0 rdma"), "gpu0 mlx5_0");
    for nic in 0..4 {
        set_port(&node, &format!("mlx5_{nic}"), "rate", "100 Gb/sec (4X EDR)");
    }
    node.fails(
        "devagent alloc rdma",
        4,
        &["mlx5_4-7 had worked", "on RoCE"],
    );
}

#[test]
fn a_port_that_has_slowed_moves_no_job_to_another_fabric() {
    let node = with_two_fabrics();
    set_port(&node, "mlx5_1", "rate", "100 Gb/sec (1X NDR)");
    assert_eq!(choice(&node, "", "rdma:4"), "mlx5_0 mlx5_1 mlx5_2 mlx5_3");
}

#[test]
fn the_agent_remembers_links_until_they_return_or_are_forgotten() {
    let mut node = with_two_fabrics();
    node.configure(FAST);
    let first = node.serve();
    node.ok("devagent cordon mlx5_0");
    node.fails("devagent alloc rdma:4", 4, &["mlx5_0 had worked"]);
    node.ok("devagent uncordon mlx5_0");
    let pci = node.device("mlx5_3")["pci"].as_str().unwrap().to_owned();
    drop(first);

    unplug(&node, 0..4);
    node.ok(&format!(
        "rm root/sys/class/infiniband/mlx5_3 root/sys/bus/pci/devices/{pci}"
    ));
    let _second = node.serve();
    node.fails(
        "NCCL_IB_HCA=mlx5 devagent alloc rdma:4",
        4,
        &["mlx5_0-3 had worked"],
    );
    let waiter = node.spawn("devagent run gpu0 rdma --wait -- printenv NCCL_IB_HCA");
    waiter.wait_to_say("had worked");
    set_port(&node, "mlx5_2", "state", "4: ACTIVE");
    assert_eq!(waiter.wait().ok(), "=mlx5_2:1");

    node.fails("devagent alloc rdma:4", 4, &["had worked"]);
    node.ok("devagent forget mlx5_0");
    assert_eq!(choice(&node, "", "rdma:4"), "mlx5_4 mlx5_5 mlx5_6 mlx5_7");
}

#[test]
fn a_card_with_ports_on_two_fabrics_gives_a_job_one() {
    let node = Node::new("h100");
    node.ok("cd root/sys/class/infiniband/mlx5_0/ports; cp -r 1 2; echo Ethernet >1/link_layer");
    let ports = |fabric: &str| {
        node.ok(&format!(
            "NCCL_IB_HCA=mlx5_0 devagent run {fabric} -- printenv UCX_NET_DEVICES"
        ))
    };
    assert_eq!(ports("infiniband"), "mlx5_0:2");
    node.write("root/sys/class/infiniband/mlx5_0/ports/2/state", "1: DOWN");
    assert_eq!(ports("roce"), "mlx5_0:1");
    node.write(
        "root/sys/class/infiniband/mlx5_0/ports/2/counters/link_downed",
        "1",
    );
    node.fails(
        "NCCL_IB_HCA=mlx5_0 devagent alloc rdma",
        4,
        &["port 2 is DOWN"],
    );
}

#[test]
fn only_a_much_faster_port_beats_a_nearer_one() {
    let node = Node::new("h100");
    set_port(&node, "mlx5_0", "rate", "100 Gb/sec (4X EDR)");
    set_port(&node, "mlx5_1", "rate", "200 Gb/sec (4X HDR)");
    assert_eq!(choice(&node, "", "gpu1 rdma"), "gpu1 mlx5_1");
    // Both are degraded, so among equals another goes first.
    assert_eq!(choice(&node, "", "gpu0 rdma"), "gpu0 mlx5_2");
    assert_eq!(choice(&node, "", "gpu rdma"), "gpu2 mlx5_2");
    assert!(choice(&node, "", "rdma:8").starts_with("mlx5_0"));
}

#[test]
fn nccls_list_is_a_limit() {
    let node = Node::new("h100");
    assert_eq!(
        choice(&node, "NCCL_IB_HCA=^mlx5_0,mlx5_1", "gpu0 rdma"),
        "gpu0 mlx5_2"
    );
    assert_eq!(
        choice(&node, "NCCL_IB_HCA==mlx5_6:1", "gpu0 rdma"),
        "gpu0 mlx5_6"
    );
    let refusal = node.fails(
        "CUDA_VISIBLE_DEVICES=0 NCCL_IB_HCA==mlx5 devagent alloc gpu rdma",
        3,
        &["hidden by NCCL_IB_HCA==mlx5"],
    );
    assert!(!refusal.stderr.contains("CUDA"), "{refusal}");

    node.ok("cd root/sys/class/infiniband/mlx5_0/ports; cp -r 1 2");
    assert_eq!(
        node.ok("NCCL_IB_HCA=^mlx5_0:1 devagent run mlx5_0 -- printenv NCCL_IB_HCA"),
        "=mlx5_0:2"
    );
    assert_eq!(
        choice(
            &Node::demo("trn1.32xlarge"),
            "NCCL_IB_HCA=mlx5",
            "neuron0 efa"
        ),
        "neuron0 rdmap16s25"
    );
}

#[test]
fn gaudi_pcie_cards_come_in_their_wired_fours() {
    let node = Node::new("gaudi3");
    // Modules 3 and 4.
    node.ok("devagent alloc --dry-run accel6 accel1");
    node.ok("sed -i s/0x1060/0x1063/ root/sys/bus/pci/devices/*/device");
    node.fails("devagent alloc accel6 accel1", 3, &["aligned groups"]);
    assert_eq!(
        node.ok("devagent run gaudi:4 -- printenv HABANA_VISIBLE_MODULES"),
        "4,5,6,7"
    );
}
