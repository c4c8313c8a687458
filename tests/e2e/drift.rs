//! The settings in which one node of a design can differ, and the NICs that are for storage.

use devagent_tests::*;

use crate::degraded::AT;
use crate::gpudirect::EDITS;

/// What a real node has beyond the demo's files.
const SETTINGS: &str = "
    nics=root/sys/class/infiniband
    mkdir -p root/sys/module/nvidia_peermem root/sys/devices/system/cpu/cpu0/cpufreq
    echo 570.86.15 >root/sys/module/nvidia_peermem/version
    echo performance >root/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor
    for bus in 18 19 3a 3b 4b 4c 5c 5d 9a 9b ba bb ca cb da db; do iommu $bus identity; done
    for n in 0 1 2 3 4 5 6 7; do
        gid mlx5_$n 0 fe80:0000:0000:0000:0002:c903:0000:000$n
        echo 0x1 >$nics/mlx5_$n/ports/1/sm_lid
        echo 4092 >root/sys/class/net/ib$n/mtu
    done";

/// Moves mlx5_3 to a root port of its own on the other socket.
const WRONG_SLOT: &str = "
    old=$(at 5d); new=$PWD/root/sys/devices/pci0000:e0/0000:e0:01.0/0000:5d:00.0
    mkdir -p ${new%/*}; mv $old $new; echo 1 >$new/numa_node
    find root/sys -lname '*0000:5d:00.0*' | while read -r link; do
        ln -sfnr $new$(readlink $link | sed 's/.*0000:5d:00.0//') $link
    done
    ln -sfnr root/sys/bus/pci/drivers/mlx5_core $new/driver";

/// Each change, and what `fleet` says of it.
const PLANTED: [(&str, &str); 12] = [
    (
        "echo 8 >$(at 5c)/current_link_width",
        "gpu3 pcie_link x8, usually x16",
    ),
    (
        "echo '200 Gb/sec (4X HDR)' >$nics/mlx5_2/ports/1/rate",
        "mlx5_2 link_rate 200 Gb/s, usually 400 Gb/s",
    ),
    (
        r#"sed -i '0,/"hardware_slowdown": *false/s//"hardware_slowdown": true/' root/probes.json"#,
        "gpu0 the board's protection against heat",
    ),
    (
        "rm -r root/sys/module/nvidia_peermem",
        "gpu0-7 peer_memory absent, usually loaded",
    ),
    (
        "iommu 18 DMA-FQ",
        "gpu0 iommu translating, usually passthrough",
    ),
    (
        "echo 6.5.0 >root/proc/sys/kernel/osrelease",
        "node kernel 6.5.0, usually 6.14.0",
    ),
    (
        "echo 1.9 >root/sys/class/dmi/id/bios_version",
        "node bios 1.9, usually 2.4.1",
    ),
    (
        "echo 2044 >root/sys/class/net/ib5/mtu",
        "mlx5_5 mtu 2044, usually 4092",
    ),
    (
        "echo 0x2a >$nics/mlx5_6/ports/1/sm_lid",
        "mlx5_6 subnet fe80:: SM LID 42, usually fe80:: SM LID 1",
    ),
    (
        "mv $nics/mlx5_0 $nics/x; mv $nics/mlx5_7 $nics/mlx5_0; mv $nics/x $nics/mlx5_7",
        "mlx5_0 name mlx5_0, usually mlx5_7 (at 0000:db:00.0)",
    ),
    (WRONG_SLOT, "gpu3 nearest_nic NODE, usually PIX"),
    (
        "echo -1 >$(at 9a)/numa_node",
        "gpu4 numa_node none, usually 1",
    ),
];

fn changed(change: &str) -> Node {
    let node = Node::new("h100");
    node.ok(&format!("{AT}; {EDITS}; {SETTINGS}; {change}"));
    node
}

fn report_after(change: &str) -> String {
    changed(change).ok("devagent export report --node-name NAME")
}

/// A node whose file `reports` has these reports, of n01 and the nodes that follow.
fn with_reports<'a>(reports: impl Iterator<Item = &'a String>) -> Node {
    let mut lines = String::new();
    for (number, report) in (1..).zip(reports) {
        lines += &(report.replace("NAME", &format!("n{number:02}")) + "\n");
    }
    let node = Node::empty();
    node.write("reports", lines);
    node
}

#[test]
fn each_fault_that_is_planted_in_64_nodes_is_found() {
    let usual = report_after(":");
    let planted = PLANTED.map(|(change, _)| report_after(change));
    let node = with_reports(planted.iter().chain(std::iter::repeat(&usual)).take(64));

    let screen = node.fails("devagent fleet --check reports", 1, &[]).stdout;
    for (number, (_, remark)) in (1..).zip(PLANTED) {
        assert_has(&screen, &[&format!("n{number:02} {remark}")]);
    }
    assert_has(&screen, &["64 nodes in 1 group: 11 odd"]);
}

#[test]
fn what_has_only_changed_places_is_found() {
    let rails =
        "for n in 0 1 2 3 4 5 6 7; do echo 0x$((n + 1)) >$nics/mlx5_$n/ports/1/sm_lid; done";
    let usual = report_after(rails);
    let odd = [
        "echo 0x2 >$nics/mlx5_0/ports/1/sm_lid; echo 0x1 >$nics/mlx5_1/ports/1/sm_lid",
        "echo 1 >$(at 18)/numa_node; echo 0 >$(at 9a)/numa_node",
        &WRONG_SLOT.replace(
            "$PWD/root/sys/devices/pci0000:e0/0000:e0:01.0",
            "$(realpath $(at 4b)/../..)/0000:4a:02.0",
        ),
    ]
    .map(|change| report_after(&format!("{rails}; {change}")));

    let node = with_reports(odd.iter().chain([&usual; 4]));
    assert_has(
        &node.fails("devagent fleet --check reports", 1, &[]).stdout,
        &[
            "mlx5_0 subnet fe80:: SM LID 2, usually fe80:: SM LID 1",
            "gpu0 numa_node 1, usually 0",
            "gpu2 nics_on_switch 2, usually 1",
            "3 odd",
        ],
    );
}

#[test]
fn an_infiniband_island_is_no_difference_and_the_export_tells_of_it() {
    let [east, west] = [1, 7].map(|lid| {
        let node = changed(&format!("echo 0x{lid} | tee $nics/*/ports/1/sm_lid"));
        node.cable(&lid.to_string(), &[0, 1, 2, 3, 4, 5, 6, 7]);
        node.ok("devagent export report --node-name NAME")
    });

    let node = with_reports([&east; 6].into_iter().chain([&west; 3]));
    assert_has(
        &node.ok("devagent fleet --check reports"),
        &["3 with rdma subnet fe80:: SM LID 7: n[07-09]"],
    );
    for format in ["slurm-topology", "slurm-topology-yaml"] {
        assert_has(
            &node.ok(&format!("devagent fleet --export {format} reports 2>&1")),
            &["n[01-06] and n[07-09] share no InfiniBand subnet"],
        );
    }
}

#[test]
fn show_gives_a_ports_mtu_and_subnet() {
    assert_has(
        &changed(":").ok("devagent show mlx5_1"),
        &["ib1, MTU 4092, subnet fe80:: SM LID 1"],
    );
}

#[test]
fn a_governor_and_a_power_limit_are_compared() {
    let limited = |watts: u32| {
        format!(
            r#"sed -i 's/"power_limit_watts": *null/"power_limit_watts": {watts}/' root/probes.json"#
        )
    };
    let usual = report_after(&limited(700));
    let odd = report_after(&format!(
        "{}; echo powersave >root/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor",
        limited(500)
    ));
    assert_has(
        &with_reports([&odd, &usual, &usual].into_iter()).ok("devagent fleet reports"),
        &[
            "n01 gpu0-7 power_limit 500 W, usually 700 W",
            "n01 node governor powersave",
        ],
    );
}

#[test]
fn a_rolling_upgrade_is_two_groups_of_versions() {
    let old = report_after(":");
    let new = report_after(
        "echo 6.17.0 >root/proc/sys/kernel/osrelease; echo 580.95 >root/sys/module/nvidia/version",
    );
    let node = with_reports((0..400).map(|number| if number < 150 { &new } else { &old }));

    assert_has(
        &node.ok("devagent fleet --check reports"),
        &[
            "250 with gpu driver_version 570.86.15, kernel 6.14.0-37-generic: n[151-400]",
            "150 with gpu driver_version 580.95, kernel 6.17.0: n[01-",
            "no differences and no faults",
        ],
    );
}

#[test]
fn a_fact_that_an_older_report_lacks_is_no_difference() {
    let new = report_after(":");
    let mut old: Value = serde_json::from_str(&new).unwrap();
    old["machine"].as_object_mut().unwrap().remove("facts");
    for device in old["devices"].as_array_mut().unwrap() {
        let facts = device["facts"].as_object_mut().unwrap();
        facts.retain(|name, _| name.starts_with("pcie") || name.ends_with("version"));
    }

    let old = old.to_string();
    with_reports([&old, &new, &new].into_iter()).ok("devagent fleet --check reports");
    with_reports([&old, &old, &new].into_iter()).ok("devagent fleet --check reports");
}

#[test]
fn a_storage_nic_goes_only_to_a_job_that_names_it() {
    let node = changed(&format!(
        "{WRONG_SLOT}; echo 0x2a >$nics/mlx5_3/ports/1/sm_lid"
    ));
    assert_eq!(node.device("mlx5_3")["form"], "storage");

    let hcas = "printenv NCCL_IB_HCA UCX_NET_DEVICES";
    assert!(
        !node
            .ok(&format!("devagent run rdma:all -- {hcas}"))
            .contains("mlx5_3")
    );
    assert!(!node.ok("devagent export env").contains("mlx5_3"));
    node.fails(
        "devagent run rdma:8 -- true",
        125,
        &["no storage NIC stands in"],
    );
    assert_has(
        &node.ok(&format!("devagent run mlx5_3 -- {hcas}")),
        &["=mlx5_3:1"],
    );

    node.configure("[[devices]]\nmatch = 'mlx5_3'\nlesser = false\n");
    node.ok("devagent run rdma:8 -- true");
}

#[test]
fn rails_that_are_each_a_subnet_stay_one_fabric() {
    let node = changed("for n in 1 2 3 4 5 6 7; do echo 0x1$n >$nics/mlx5_$n/ports/1/sm_lid; done");
    let hcas = node.ok("devagent run gpu:8 rdma:8 -- printenv NCCL_IB_HCA");
    assert_eq!(hcas.matches("mlx5_").count(), 8);
}

#[test]
fn a_storage_nic_is_known_as_soon_as_its_link_is_up() {
    let port = "root/sys/class/infiniband/mlx5_3/ports/1";
    let mut node = changed(&format!(
        "{WRONG_SLOT}; echo 0x2a >{port}/sm_lid; echo 1: DOWN >{port}/state"
    ));
    node.configure(FAST);
    let _agent = node.serve();

    node.write(&format!("{port}/state"), "4: ACTIVE\n");
    assert_eq!(node.wait_until("mlx5_3", "healthy")["form"], "storage");
}
