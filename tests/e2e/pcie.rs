//! The faults that the PCI bus shows: fatal errors along a device's path, a card that is off the bus,
//! and a lost NVSwitch.

use devagent_tests::*;

use crate::degraded::AT;

/// `silence 18` makes that card's config space read as all ones.
const SILENCE: &str = r"silence() { printf '\377%.0s' {1..256} >$(at $1)/config; }";
const ALL_GPUS: &str = "gpu0 gpu1 gpu2 gpu3 gpu4 gpu5 gpu6 gpu7";

fn change(node: &Node, line: &str) {
    node.ok(&format!("{AT}; {SILENCE}; {line}"));
}

/// The names of the unusable devices, each of which must have the fault `code`.
fn faulty(node: &Node, code: &str) -> String {
    let mut names = Vec::new();
    for device in node.devices() {
        if device["usable"] == false {
            assert_eq!(column(&device["faults"], "code"), [code], "{device}");
            names.push(device["name"].as_str().unwrap().to_owned());
        }
    }
    names.join(" ")
}

fn check_cases(code: &str, cases: &[(&str, &str)]) {
    for (line, expected) in cases {
        let mut node = Node::new("h100");
        change(&node, line);
        assert_eq!(faulty(&node, code), *expected, "{line}");

        node.ok("devagent snapshot --anonymise node.tgz");
        node.set("DEVAGENT_ROOT", node.path("node.tgz").display());
        assert_eq!(faulty(&node, code), *expected, "the snapshot of {line}");
    }
}

#[test]
fn a_fatal_error_blames_what_is_below_it_and_no_sibling() {
    let told = "echo 1 >$(at 5c)/../../../aer_rootport_total_err_fatal";
    let unlist_nic = "nic=$(at 5d); find root/sys -lname '*/0000:5d:00.0*' -delete";
    let fatal = "echo TOTAL_ERR_FATAL 1";
    check_cases(
        "pcie-fatal",
        &[
            (&format!("{told}; {fatal} >$(at 5c)/aer_dev_fatal"), "gpu3"),
            (&format!("{fatal} >$(at 5c)/../aer_dev_fatal"), "gpu3"),
            (
                &format!("{fatal} >$(at 5c)/../../../aer_dev_fatal"),
                "gpu3 mlx5_3",
            ),
            (told, ""),
            (&format!("{told}; {unlist_nic}; rm -r $nic"), ""),
            (&format!("{told}; {unlist_nic}; rm -r ${{nic%/*}}"), "gpu3"),
            (
                "echo TOTAL_ERR_NONFATAL 1 >$(at 5c)/../aer_dev_nonfatal",
                "",
            ),
        ],
    );
}

#[test]
fn a_fatal_error_stands_until_it_is_forgotten_and_the_next_one_counts() {
    let mut node = Node::new("h100");
    node.configure(FAST);
    let _agent = node.serve();

    change(&node, "echo TOTAL_ERR_FATAL 1 >$(at 5c)/../aer_dev_fatal");
    let gpu = node.wait_until("gpu3", "unhealthy");
    assert_eq!(gpu["faults"][0]["remedy"], "reboot");
    assert_has(&node.ok("devagent show gpu3"), &["bridge 0000:5b:00.0"]);

    node.ok("devagent forget gpu3");
    node.wait_for_a_round();
    assert_eq!(faulty(&node, "pcie-fatal"), "");
    assert_eq!(column(&node.device("gpu3")["warnings"], "code"), ["errors"]);

    change(&node, "echo TOTAL_ERR_FATAL 2 >$(at 5c)/../aer_dev_fatal");
    node.wait_until("gpu3", "unhealthy");
}

#[test]
fn only_a_card_that_is_awake_and_reads_as_all_ones_is_off_the_bus() {
    let with_status = "silence 18; mkdir $(at 18)/power; tee $(at 18)/power/runtime_status <<<";
    check_cases(
        "off-bus",
        &[
            ("silence 18; silence 5d", "gpu0 mlx5_3"),
            (&format!("{with_status}suspended"), ""),
            (&format!("{with_status}error"), "gpu0"),
            // A virtual function has no ids.
            (
                r"printf '\377\377\377\377\0\0\20\0\0\0\7\2' >$(at 5d)/config",
                "",
            ),
            // A hypervisor answers for the ids of a card that has gone.
            (
                r"echo QEMU >root/sys/class/dmi/id/sys_vendor
                  printf '\336\20\60\43\377\377\377\377\377\377\377\377' >$(at 18)/config",
                "gpu0",
            ),
        ],
    );
}

#[test]
fn a_snapshot_has_no_more_of_the_config_space_than_its_first_bytes() {
    let node = Node::new("h100");
    change(&node, "printf '%0256dSERIAL' 0 >$(at 18)/config");
    let config = node.ok("devagent snapshot --anonymise node.tgz
         tar -xOf node.tgz --wildcards '*/0000:18:00.0/config'");
    assert_eq!(config, "0".repeat(12));
}

#[test]
fn a_poll_finds_that_a_card_has_left_the_bus_and_that_it_is_back() {
    // The bus alone must end the fault, since no driver vouches for the GPU.
    let mut node = Node::new("h100");
    node.ok("rm root/probes.json");
    node.configure(&format!("{FAST}rescan = '1day'\n[nvidia]\nnvml = false"));
    let _agent = node.serve();

    change(&node, "silence 18; silence 5d");
    node.wait_for_a_round();
    assert_eq!(faulty(&node, "off-bus"), "gpu0 mlx5_3");

    change(&node, "truncate -s 0 $(at 18)/config $(at 5d)/config");
    node.wait_until("gpu0", "healthy");
    node.wait_until("mlx5_3", "healthy");
}

#[test]
fn a_lost_nvswitch_is_a_fault_of_the_gpus() {
    check_cases(
        "nvswitch-lost",
        &[
            ("silence 07", ALL_GPUS),
            ("rm $(at 07)/driver", ALL_GPUS),
            ("rm root/sys/bus/pci/devices/0000:0[789a]:00.0/driver", ""),
        ],
    );

    let mut node = Node::new("h100");
    node.configure(FAST);
    let _agent = node.serve();
    node.ok("mv root/sys/bus/pci/devices/0000:07:00.0 switch");
    node.wait_until("gpu0", "unhealthy");
    assert_eq!(faulty(&node, "nvswitch-lost"), ALL_GPUS);

    node.ok("mv switch root/sys/bus/pci/devices/0000:07:00.0");
    node.wait_until("gpu0", "healthy");
}
