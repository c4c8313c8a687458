//! How nodes are grouped, and which of their differences are named.

use itertools::Itertools;
use serde_json::json;

use crate::fleet::{Difference, FaultState, Report, compare};
use crate::model::fault::{Cordon, Fault, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::health::HealthState;
use crate::model::inventory::Inventory;
use crate::tests::inventory_of;

struct Outcome {
    group_sizes: Vec<usize>,
    differences: Vec<String>,
}

/// Compares `count` H100 nodes. `change` is given each node's number and inventory first.
fn compared(count: usize, change: impl Fn(usize, &mut Inventory)) -> Outcome {
    let usual = inventory_of("h100");
    let mut reports = Vec::new();
    for number in 0..count {
        let mut inventory = usual.clone();
        change(number, &mut inventory);
        inventory.node.hostname = Some(format!("n{number}"));
        reports.push(Report::of(&inventory));
    }

    let comparison = compare(&reports);
    Outcome {
        group_sizes: comparison
            .groups
            .iter()
            .map(|group| group.nodes.len())
            .collect(),
        differences: comparison.differences.iter().map(describe).collect_vec(),
    }
}

fn describe(difference: &Difference) -> String {
    let Difference {
        node,
        device,
        fact,
        value,
        usual,
        ..
    } = difference;
    format!("{node} {device} {fact} {value} {usual}")
}

fn slow_down_nic(node: &mut Inventory, index: usize) {
    node.devices[index].nic.as_mut().unwrap().ports[0].rate_gbps = Some(200.0);
}

#[test]
fn a_node_that_has_lost_a_device_stays_in_its_group() {
    for count in [2, 3, 30] {
        let outcome = compared(count, |number, node| {
            if number == 1 {
                node.devices.retain(|device| device.name != "gpu3");
            }
        });
        assert_eq!(outcome.group_sizes, [count]);
        assert_eq!(outcome.differences, ["n1 gpu3 count 7 8"]);
    }
}

#[test]
fn rare_nodes_that_have_lost_all_gpus_stay_in_their_group() {
    fn without_gpus(count: usize, numbers: &[usize]) -> Outcome {
        compared(count, |number, node| {
            if numbers.contains(&number) {
                node.devices.retain(|device| device.is_nic());
            }
        })
    }

    assert_eq!(without_gpus(30, &[1]).differences, ["n1 gpu count 0 8"]);
    assert_eq!(without_gpus(4, &[1]).group_sizes, [4]);
    assert_eq!(without_gpus(20, &[0, 1]).group_sizes, [20]);
}

#[test]
fn a_node_of_an_unknown_product_stays_in_its_group() {
    let outcome = compared(3, |number, node| {
        if number == 1 {
            node.node.product = None;
        }
    });
    assert_eq!(outcome.group_sizes, [3]);
    assert!(outcome.differences.is_empty());
}

#[test]
fn another_design_is_another_group() {
    let halved = compared(5, |number, node| {
        if number < 2 {
            node.devices.drain(..4);
        }
    });
    assert_eq!(halved.group_sizes, [3, 2]);
    assert!(halved.differences.is_empty());

    let replaced = compared(20, |number, node| {
        if number == 1 {
            node.devices = inventory_of("mi300x").devices;
        }
    });
    assert_eq!(replaced.group_sizes, [19, 1]);
}

#[test]
fn addresses_and_unknown_facts_are_no_difference() {
    let outcome = compared(4, |number, node| {
        slow_down_nic(node, 8);
        node.devices[8..].rotate_left(number);
        node.devices[number].memory_bytes = None;
        node.node.memory_bytes = node
            .node
            .memory_bytes
            .map(|bytes| bytes - number as u64 * (700 << 20));
        for (index, device) in node.devices.iter_mut().enumerate() {
            device.name = format!("d{index}");
            device.pci = Some(format!("{number:04x}:{index:02x}:00.0").parse().unwrap());
        }
    });
    assert_eq!(outcome.group_sizes, [4]);
    assert!(outcome.differences.is_empty());
}

#[test]
fn the_odd_device_is_named_among_those_that_differ_by_design() {
    fn change(number: usize, node: &mut Inventory) {
        slow_down_nic(node, 12);
        if number == 2 {
            slow_down_nic(node, 9);
        }
        node.devices[3].vitals.pcie[1].width = if number == 0 { 4 } else { 16 };
    }

    assert_eq!(
        compared(3, change).differences,
        [
            "n0 gpu3 pcie_link x4 x16",
            "n2 mlx5_1 link_rate 200 Gb/s 400 Gb/s"
        ]
    );
    assert_eq!(
        compared(2, change).differences,
        ["n0 gpu3 pcie_link x4 x16"]
    );
}

#[test]
fn each_fault_under_a_cordon_is_listed_beside_the_cordon() {
    let mut node = inventory_of("h100");
    let gpu = &mut node.devices[3];
    gpu.add_fault(Fault::new(FaultCode::Ecc, Remedy::Reset, "errors", ""));
    gpu.add_fault(Fault::new(FaultCode::Xid(79), Remedy::Reboot, "lost", ""));
    let cordon = Cordon {
        reason: "fan".to_owned(),
        by: None,
        since: None,
    };
    gpu.set_cordon(cordon, "");

    let faults = compare(&[Report::of(&node)]).faults;
    let rows = faults
        .iter()
        .map(|fault| json!([fault.state, fault.reason, fault.code, fault.remedy]))
        .collect_vec();
    assert_eq!(
        rows,
        [
            json!(["unhealthy", "lost", "xid-79", "reboot"]),
            json!(["unhealthy", "errors", "ecc", "reset"]),
            json!(["cordoned", "fan", null, null]),
        ]
    );
}

#[test]
fn a_faults_state_is_one_word_in_json_and_in_text() {
    for (state, word) in [
        (FaultState::Unmet, "unmet"),
        (FaultState::Health(HealthState::Cordoned), "cordoned"),
    ] {
        assert_eq!(json!(state), word);
        assert_eq!(state.to_string(), word);
    }
}

fn upgrade(node: &mut Inventory) {
    node.node.kernel = Some("6.17.0".to_owned());
    for gpu in &mut node.devices[..8] {
        gpu.driver_version = Some("580.95.05".to_owned());
    }
}

#[test]
fn a_version_is_odd_only_while_few_nodes_have_it() {
    for (upgraded, count, odd_nodes) in [
        (1, 3, 1),
        (2, 4, 0),
        (2, 10, 2),
        (3, 10, 0),
        (3, 40, 3),
        (20, 300, 0),
    ] {
        let outcome = compared(count, |number, node| {
            if number < upgraded {
                upgrade(node);
            }
        });
        assert_eq!(
            outcome.differences.len(),
            9 * odd_nodes,
            "{upgraded} of {count}"
        );
    }
}

#[test]
fn a_third_version_is_odd_during_an_upgrade() {
    let outcome = compared(12, |number, node| match number {
        0 => node.node.kernel = Some("5.4.0".to_owned()),
        1..5 => upgrade(node),
        _ => {}
    });
    assert_eq!(
        outcome.differences,
        ["n0 node kernel 5.4.0 6.14.0-37-generic"]
    );
}
