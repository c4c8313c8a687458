//! The path between a GPU and its nearest NIC: what hinders it, and what only looks as if it did.

use devagent_tests::*;

use crate::degraded::{AT, warnings};

/// `put FILE OFFSET BYTE` changes a config space, and `acs FOLDER BYTE` sets a bridge's ACS control.
/// `iommu BUS TYPE` puts a function into an IOMMU group. gpu3 is on bus 5c, and its NIC on 5d.
pub const EDITS: &str = r#"
    put() { printf "\\x$3" | dd of=$1 bs=1 seek=$(($2)) conv=notrunc status=none; }
    acs() { put $1/config 0x100 0d; put $1/config 0x106 $2; put $1/config 0x107 00; }
    iommu() { mkdir -p $(at $1)/iommu_group; echo $2 >$(at $1)/iommu_group/type; }
    gid() {
        local port=root/sys/class/infiniband/$1/ports/1
        mkdir -p $port/gids $port/gid_attrs/types
        echo $3 >$port/gids/$2; echo RoCE ${4:-v2} >$port/gid_attrs/types/$2
    }"#;
const REDIRECT: &str = "acs $(at 5c)/.. 1d";
const CLOSED_DRIVER: &str = "sed -i 's/Open Kernel/x86_64 Kernel/' root/proc/driver/nvidia/version";
const LINK_LOCAL: &str = "gid mlx5_3 1 fe80:0000:0000:0000:0202:c9ff:fe00:0001";
const IPV4_GID: &str = "0000:0000:0000:0000:0000:ffff:0a00:0001";

fn changed(demo: &str, change: &str) -> Node {
    let node = Node::new(demo);
    node.ok(&format!("{AT}; {EDITS}; {change}"));
    node
}

#[test]
fn each_obstacle_is_a_warning_with_what_to_change() {
    let small_mtu = "for n in root/sys/class/net/*; do echo 9000 >$n/mtu; done; \
                     echo 1500 >$(echo $(at 5d)/net/*)/mtu";
    let only_v1 = format!("{LINK_LOCAL}; gid mlx5_3 2 {IPV4_GID} v1");
    for (demo, change, words) in [
        (
            "h100",
            REDIRECT,
            [
                "gpu3: ACS on 0000:5b:00.0",
                "setpci -s 0000:5b:00.0 ECAP_ACS+6.w=0",
            ],
        ),
        (
            "h100",
            "acs $(at 5d)/.. 08",
            ["ACS on 0000:5b:01.0", "BIOS"],
        ),
        ("h100", "iommu 5d DMA-FQ", ["IOMMU translates", "iommu=pt"]),
        (
            "h100",
            CLOSED_DRIVER,
            ["gpu0-7: GPUDirect has neither", "modprobe"],
        ),
        (
            "h100",
            "echo 5.4.0 >root/proc/sys/kernel/osrelease",
            ["dma-buf", "5.12"],
        ),
        (
            "h100",
            "put $(at 5d)/config 0x49 20",
            [
                "512 bytes and not 4096",
                "setpci -s 0000:5d:00.0 CAP_EXP+8.w=5000:7000",
            ],
        ),
        (
            "mi300x",
            small_mtu,
            ["mlx5_3 has an MTU of 1500", "switch's port"],
        ),
        (
            "mi300x",
            &only_v1,
            ["mlx5_3 has no RoCE v2 GID", "IP address"],
        ),
    ] {
        let node = changed(demo, change);
        assert_has(&warnings(&node), &["gpu3 gpudirect"]);
        assert_has(
            &node.fails("devagent doctor --strict", 1, &[]).stdout,
            &words,
        );

        let findings = node.json("devagent doctor --json")["findings"].clone();
        assert_eq!(findings[0]["code"], "gpudirect");
        assert_has(&findings[0]["devices"].to_string(), &["gpu3"]);
        node.ok("devagent snapshot --anonymise node.tar.gz");
        assert_has(&node.ok("devagent --root node.tar.gz doctor"), &words);
    }
}

#[test]
fn what_only_looks_like_an_obstacle_is_no_warning() {
    let isolated = format!("{REDIRECT}; iommu 5c DMA");
    for (demo, change) in [
        (
            "h100",
            "acs $(at 5c)/../../.. 1d; acs $(at 5c)/../.. 1d".to_owned(),
        ),
        ("h100", "acs $(at 5c)/.. 11; iommu 5c identity".to_owned()),
        (
            "h100",
            format!("{isolated}; echo QEMU >root/sys/class/dmi/id/sys_vendor"),
        ),
        (
            "h100",
            format!("{isolated}; mkdir -p root/sys/bus/pci/drivers/vfio-pci/0000:01:00.0"),
        ),
        (
            "h100",
            format!("{CLOSED_DRIVER}; mkdir root/sys/module/nvidia_peermem; echo 1 >$_/version"),
        ),
        (
            "a100-mig",
            format!("{CLOSED_DRIVER}; acs $(at 1a)/.. 1d; iommu 1a DMA"),
        ),
        ("mi300x", format!("{LINK_LOCAL}; gid mlx5_3 3 {IPV4_GID}")),
        (
            "mi300x",
            format!("{LINK_LOCAL}; echo 4 >$(at 5d)/sriov_numvfs"),
        ),
    ] {
        let node = changed(demo, &change);
        assert_eq!(warnings(&node), "", "{change}");
        assert!(
            !node
                .ok("devagent doctor; devagent topo")
                .contains("GPUDirect"),
            "{change}"
        );
    }
}

#[test]
fn doctor_gives_each_pair_a_verdict_and_topo_marks_the_hindered_one() {
    let node = changed("h100", REDIRECT);
    assert_has(
        &node.ok("devagent doctor"),
        &[
            "Data can go straight between gpu0 and mlx5_0; gpu1",
            "hindered between gpu3 and mlx5_3.",
        ],
    );
    assert_eq!(
        node.json("devagent doctor --json")["paths"][3],
        json!({"gpu": "gpu3", "nic": "mlx5_3", "verdict": "hindered"})
    );

    let tree = node.ok("devagent topo");
    assert_has(
        &tree,
        &["[gpudirect with mlx5_3: ACS]", "[gpudirect with gpu3: ACS]"],
    );
    assert_eq!(tree.matches("gpudirect").count(), 2);
    assert_eq!(node.ok("devagent topo --matrix").matches("PIX!").count(), 2);
    assert_eq!(
        node.ok("devagent topo --svg")
            .matches(">gpudirect<")
            .count(),
        2
    );
    assert!(!names(&node.json("devagent alloc --json gpu:7")).contains("gpu3"));
}

#[test]
fn a_bridge_that_is_closed_or_asleep_is_unknown() {
    for change in [
        "truncate -s 64 $(at 5c)/../config",
        "mkdir $(at 5c)/../power; echo suspended >$_/runtime_status",
    ] {
        let node = changed("h100", &format!("{REDIRECT}; {change}"));
        assert_eq!(warnings(&node), "");
        assert_has(
            &node.ok("devagent doctor"),
            &["note gpu3: unknown on the way to the nearest NIC: the bridges' ACS"],
        );
    }
}

#[test]
fn a_fixed_gid_index_must_be_an_address() {
    let node = changed("mi300x", &format!("{LINK_LOCAL}; gid mlx5_3 5 {IPV4_GID}"));
    assert_has(
        &node.ok("NCCL_IB_GID_INDEX=3 devagent doctor"),
        &["mlx5_3: NCCL_IB_GID_INDEX is 3"],
    );
    assert!(
        !node
            .ok("NCCL_IB_GID_INDEX=5 devagent doctor")
            .contains("GID")
    );

    node.ok(
        "devagent snapshot --anonymise node.tar.gz; ! zgrep -aq '0a00:0001\\|c9ff' node.tar.gz",
    );
}
