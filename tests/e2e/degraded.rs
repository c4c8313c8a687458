//! Degraded hardware, the look-alikes that are not, and `[[expect]]`.

use devagent_tests::*;

/// Makes `$1` the folder of a device's PCI function. Each `/..` behind it is one bridge further up.
pub const AT: &str = "at() { realpath root/sys/bus/pci/devices/0000:$1:00.0; }";
pub const NARROW_GPU3: &str = "echo 4 >root/sys/bus/pci/devices/0000:5c:00.0/current_link_width";

pub fn warnings(node: &Node) -> String {
    let mut warnings = Vec::new();
    for device in node.devices() {
        for code in column(&device["warnings"], "code") {
            warnings.push(format!("{} {code}", device["name"].as_str().unwrap()));
        }
    }
    warnings.join(", ")
}

#[test]
fn each_degradation_is_a_warning_and_its_look_alike_is_none() {
    let nic = "root/sys/class/infiniband/mlx5_2";
    for (change, expected) in [
        (NARROW_GPU3, "gpu3 pcie_link"),
        (
            "echo 8 >$(at 5c)/../../current_link_width",
            "gpu3 pcie_link, mlx5_3 pcie_link",
        ),
        (
            "echo 8.0 GT/s PCIe >$(at 5d)/current_link_speed",
            "mlx5_3 pcie_link",
        ),
        (
            &format!("echo '100 Gb/sec (1X NDR)' >{nic}/ports/1/rate"),
            "mlx5_2 link_rate",
        ),
        (
            &format!("mkdir {nic}/ports/1/counters; echo 40 >{nic}/ports/1/counters/link_downed"),
            "mlx5_2 errors",
        ),
        (
            "printf 'TLP 1\\nTOTAL_ERR_NONFATAL 1\\n' >$(at 18)/aer_dev_nonfatal",
            "gpu0 errors",
        ),
        (
            "echo TOTAL_ERR_NONFATAL 1 >$(at 5c)/../aer_dev_nonfatal",
            "gpu3 errors",
        ),
        (
            "echo TOTAL_ERR_COR 1000 >$(at 5c)/../../aer_dev_correctable",
            "gpu3 errors, mlx5_3 errors",
        ),
        (
            "echo TOTAL_ERR_COR 9 >$(at 5c)/../../aer_dev_correctable",
            "",
        ),
        (
            "echo 1 >$(at 5c)/../../../aer_rootport_total_err_fatal",
            "gpu3 errors, mlx5_3 errors",
        ),
        (
            "echo 2.5 GT/s PCIe | tee $(at 5c)/{.,..}/current_link_speed",
            "",
        ),
        (
            "echo 8 | tee $(at 5c)/current_link_width $(at 5c)/../{max,current}_link_width",
            "",
        ),
        (
            &format!("{NARROW_GPU3}; echo QEMU >root/sys/class/dmi/id/sys_vendor"),
            "",
        ),
        (
            &format!("{NARROW_GPU3}; echo 'flags : fpu hypervisor' >root/proc/cpuinfo"),
            "",
        ),
        (
            &format!(
                "{NARROW_GPU3}; mkdir $(at 5c)/power; echo suspended >$(at 5c)/power/runtime_status"
            ),
            "",
        ),
        (
            &format!(
                "echo '100 Gb/sec (4X EDR)' >{nic}/ports/1/rate; \
                 echo Ethernet >{nic}/ports/1/link_layer"
            ),
            "",
        ),
        (
            "printf 'UnsupReq 3\\nTOTAL_ERR_NONFATAL 3\\n' >$(at 18)/aer_dev_nonfatal",
            "",
        ),
    ] {
        let node = Node::new("h100");
        node.ok(&format!("{AT}; {change}"));
        assert_eq!(warnings(&node), expected, "{change}");
    }
}

#[test]
fn a_card_with_fewer_links_or_a_slowdown_is_named() {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.ok("touch nvml/whole nvml/switched; echo 6 >nvml/down1; \
             echo 72 >nvml/throttle2; echo 4 >nvml/throttle3");
    assert_eq!(warnings(&node), "gpu1 peer_links, gpu2 slowdown");
}

#[test]
fn a_degraded_device_shows_everywhere_and_is_taken_last() {
    let mut node = Node::new("h100");
    node.configure(FAST);
    let agent = node.serve();
    node.ok("devagent doctor; echo 4 >root/sys/bus/pci/devices/0000:18:00.0/current_link_width");
    agent.wait_to_say("gpu0 is degraded");
    for command in ["ls", "show gpu0", "doctor", "history"] {
        assert_has(
            &node.ok(&format!("devagent {command}")),
            &["its PCIe link is degraded: x4 of x16"],
        );
    }
    assert_has(&node.ok("devagent ls"), &["all usable, 1 degraded"]);
    node.fails("devagent doctor --strict", 1, &[]);
    assert_has(
        node.http().get("/metrics").as_str().unwrap(),
        &["code=\"pcie_link\"} 1"],
    );
    assert!(!names(&node.json("devagent alloc --json gpu:3")).contains("gpu0"));
    assert!(!names(&node.json("devagent alloc --json gpu:4")).contains("gpu0"));
    assert_eq!(names(&node.json("devagent alloc --json gpu:1")), "gpu0");
}

#[test]
fn a_device_with_no_driver_is_named_from_the_systems_list() {
    let node = Node::new("lab");
    node.write(
        "root/usr/share/misc/pci.ids",
        format!(
            "{}10de  NVIDIA\n\t26b9  AD102GL [L40S]\n",
            "# filler\n".repeat(200_000)
        ),
    );
    assert_eq!(node.device("gpu1")["model"], "AD102GL [L40S]");
    assert_eq!(
        node.ok("devagent snapshot s.tgz; devagent --root s.tgz ls --json"),
        node.ok("devagent ls --json")
    );
}

#[test]
fn a_good_nodes_entries_fail_a_node_that_has_lost_a_gpu() {
    let node = Node::new("h100");
    node.ok("devagent doctor --expect >entries; mv entries config.toml; devagent doctor");
    assert_has(
        &node.read("config.toml"),
        &[
            "match = \"gpu\" count = 8 pcie_width = 16",
            "rate_gbps = 400",
        ],
    );
    assert!(!node.read("config.toml").contains("version"));
    assert_has(
        &node.ok("devagent doctor --expect --pin-versions"),
        &["driver_version = \"5"],
    );
    node.ok("rm root/sys/bus/pci/{devices,drivers/nvidia}/0000:5c:00.0");
    assert_has(
        &node.fails("devagent doctor", 1, &[]).stdout,
        &["expected 8 of gpu, found 7"],
    );
    assert_has(&node.ok("devagent ls"), &["expected 8 of gpu, found 7"]);
    node.configure("[[expect]]\nmatch = 'gpu'\nrate_gbps = 400");
    assert_has(&node.ok("devagent doctor"), &["its rate_gbps is unknown"]);
    node.configure("[[expect]]\nmatch = 'gpu'\ncont = 8");
    node.fails("devagent ls", 2, &["count"]);
}

#[test]
#[ignore = "needs a rig"]
fn an_unmet_expectation_drains_the_slurm_node() {
    let node = Node::new("h100");
    node.configure("[[expect]]\nmatch = 'gpu'\npcie_width = 16");
    let Some(rig) = crate::slurm::start(&node, true) else {
        return;
    };
    crate::slurm::check_drain(
        &rig,
        NARROW_GPU3,
        "gpu3 is at PCIe x4, not x16",
        &NARROW_GPU3.replace("echo 4", "echo 16"),
    );
}
