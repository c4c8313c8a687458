//! A card's serial: where it comes from, that it lasts, and that a snapshot can leave it out.

use devagent_tests::*;

const AMD_CARD: &str = "root/sys/bus/pci/devices/0000:18:00.0";

for_each_nvidia_driver!(an_nvidia_card_gives_its_serial_to_its_instances_and_keeps_it_when_lost);

fn of_each_device(node: &Node, field: &str) -> Vec<Value> {
    node.devices()
        .iter()
        .map(|device| device[field].clone())
        .collect()
}

/// Checks that a snapshot has the serials, and that an anonymised one has others in their places.
fn assert_snapshot_can_hide_serials(node: &Node) {
    let replayed = |option: &str| {
        let listing = node.json(&format!(
            "devagent snapshot {option} s.tgz; \
             env -u DEVAGENT_NVML_LIBRARY devagent --root s.tgz ls --json"
        ));
        let devices = listing["devices"].as_array().unwrap().iter();
        devices
            .map(|device| device["serial"].clone())
            .collect::<Vec<_>>()
    };
    let serials = of_each_device(node, "serial");
    assert_eq!(replayed(""), serials);

    let aliases = replayed("--anonymise");
    let contents = node.ok("gzip -dc s.tgz | tr -cd '[:print:]'");
    for (serial, alias) in serials.iter().zip(&aliases) {
        assert_eq!(serial.is_null(), alias.is_null());
        assert_eq!(
            serials.iter().filter(|other| *other == serial).count(),
            aliases.iter().filter(|other| *other == alias).count()
        );
        if let Some(serial) = serial.as_str() {
            assert!(!contents.contains(serial), "{serial}");
        }
    }
}

fn an_nvidia_card_gives_its_serial_to_its_instances_and_keeps_it_when_lost(driver: u32) {
    let mut node = Node::new("a100-mig");
    node.use_nvml_of(driver);
    node.configure(FAST);
    let ids = of_each_device(&node, "id");

    node.ok(
        "echo 1320000000042 >nvml/serial0; echo 0000000000000 >nvml/serial1; \
             echo GPU-12345678-aaaa-bbbb-cccc-dddddddddddd >nvml/uuid0",
    );
    let mut serials = vec![json!("1320000000042"), Value::Null, json!("1650000000002")];
    serials.extend(vec![json!("1650000000003"); 4]);
    assert_eq!(of_each_device(&node, "serial"), serials);
    assert_eq!(
        node.device("gpu0")["uuid"],
        "GPU-12345678-aaaa-bbbb-cccc-dddddddddddd"
    );
    assert_eq!(of_each_device(&node, "id"), ids);
    assert_snapshot_can_hide_serials(&node);

    let _agent = node.serve();
    node.wait_until("gpu6", "healthy");
    node.ok("touch nvml/lost0 nvml/lost3");
    node.wait_until("gpu0", "unhealthy");
    node.wait_until("gpu6", "unhealthy");
    assert_eq!(of_each_device(&node, "serial"), serials);
}

#[test]
fn an_amd_card_has_its_boards_serial_or_else_its_chips_id() {
    let node = Node::new("mi300x-cpx");
    let ids = of_each_device(&node, "id");
    node.write(&format!("{AMD_CARD}/unique_id"), "5a17c0de5a17c0de\n");

    for (of_board, expected) in [
        (None, "5a17c0de5a17c0de"),
        (Some("N/A\n"), "5a17c0de5a17c0de"),
        (Some("692400000123\n"), "692400000123"),
    ] {
        if let Some(text) = of_board {
            node.write(&format!("{AMD_CARD}/serial_number"), text);
        }
        assert_eq!(of_each_device(&node, "serial")[..8], [expected; 8]);
        assert_eq!(of_each_device(&node, "id"), ids);
        assert_snapshot_can_hide_serials(&node);
    }
}

#[test]
fn a_nic_goes_by_its_guid() {
    let node = Node::new("h100");
    let ids = of_each_device(&node, "id");
    node.ok(
        "cd root/sys/class/infiniband; echo 0002:c903:00a1:b2c3 >mlx5_0/node_guid; \
             echo 0000:0000:0000:0000 >mlx5_1/node_guid",
    );

    assert_eq!(node.device("mlx5_0")["serial"], "0002:c903:00a1:b2c3");
    assert_eq!(node.device("mlx5_1")["serial"], Value::Null);
    assert_eq!(of_each_device(&node, "id"), ids);
    assert_snapshot_can_hide_serials(&node);
}
