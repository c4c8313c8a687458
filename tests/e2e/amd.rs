//! The memory errors, throttling and sleep of AMD's cards.

use devagent_tests::*;

use crate::readings::EAGER;

const CARD: &str = "root/sys/bus/pci/devices/0000:18:00.0";

fn write_failed_pages(node: &Node, count: u32) {
    let lines: Vec<String> = (1..=count)
        .map(|page| format!("{page:#010x} : 0x00001000 : F\n"))
        .collect();
    node.write(&format!("{CARD}/ras/gpu_vram_bad_pages"), lines.concat());
}

fn usage(node: &Node) -> Value {
    node.json("devagent top --json gpu0")["devices"][0].clone()
}

#[test]
fn a_page_that_an_old_driver_lists_as_failed_is_only_noted() {
    let node = Node::new("mi300x");
    node.write("root/sys/module/amdgpu/version", "6.7.0\n");
    write_failed_pages(&node, 1);

    let gpu = node.device("gpu0");
    assert_eq!(gpu["health"]["state"], "healthy");
    assert_eq!(gpu["warnings"], json!([]));
    assert_has(&node.ok("devagent show gpu0"), &["1 bad page"]);
}

#[test]
fn an_unretired_page_is_acknowledged_until_there_is_another() {
    let mut node = Node::new("mi300x");
    node.configure(FAST);
    write_failed_pages(&node, 1);
    let _agent = node.serve();
    node.wait_until("gpu0", "unhealthy");

    node.ok("devagent forget gpu0");
    node.wait_until("gpu0", "healthy");
    write_failed_pages(&node, 2);
    assert_eq!(
        node.wait_until("gpu0", "unhealthy")["health"]["reason"],
        "RAS: 2 bad pages that the driver could not retire"
    );
}

#[test]
fn deferred_errors_are_counted_and_warn_of_each_partition_of_their_card() {
    let mut node = Node::new("mi300x-cpx");
    node.configure(EAGER);
    let counter = format!("{CARD}/ras/aca_umc");
    let _agent = node.serve();

    for (count, codes) in [(3, vec!["memory"]), (0, vec![])] {
        node.write(&counter, format!("ue: 0\nce: 0\nde: {count}\n"));
        wait_for(count, || usage(&node)["errors"]["ecc_deferred"].clone());
        for name in ["gpu0", "gpu7"] {
            wait_for(codes.clone(), || {
                column(&node.device(name)["warnings"], "code")
            });
            assert_eq!(node.device(name)["usable"], true);
        }
        assert_eq!(node.device("gpu8")["warnings"], json!([]));
    }
}

#[test]
fn a_counter_of_all_ones_is_unknown() {
    let node = Node::new("mi300x");
    node.ok(&format!("rm -rf {CARD}/ras"));
    for all_ones in [u64::from(u32::MAX), u64::MAX] {
        for key in ["ue", "ce", "de"] {
            let counts = "ue: 0\nce: 0\nde: 0\n"
                .replace(&format!("{key}: 0"), &format!("{key}: {all_ones}"));
            node.write(&format!("{CARD}/ras/aca_umc"), &counts);

            let gpu = node.device("gpu0");
            assert_eq!(gpu["health"]["state"], "unknown", "{counts}");
            assert_eq!(gpu["usable"], true);
            assert_eq!(gpu["warnings"], json!([]));
            assert!(!usage(&node)["errors"].to_string().contains("ecc_"));
        }
    }
}

/// A table of revision 1.7, with 1000 J and this count of the time at the power limit.
fn write_metrics(node: &Node, time_at_power_limit: u32) {
    let mut table = vec![0; 2208];
    table[..4].copy_from_slice(&[0xa0, 0x08, 1, 7]);
    table[24..32].copy_from_slice(&(1000_u64 << 16).to_le_bytes());
    table[48..52].copy_from_slice(&time_at_power_limit.to_le_bytes());
    node.write(&format!("{CARD}/gpu_metrics"), table);
}

#[test]
fn an_mi300_is_throttled_while_its_counter_grows() {
    let mut node = Node::new("mi300x");
    node.configure(EAGER);
    let mut count = 500;
    write_metrics(&node, count);
    let found = usage(&node);
    assert_eq!(
        found["energy_joules"].as_f64().map(f64::round),
        Some(1000.0)
    );
    assert_eq!(found["throttled"], json!([]));

    let _agent = node.serve();
    wait_for(json!(["power"]), || {
        count += 1;
        write_metrics(&node, count);
        usage(&node)["throttled"].clone()
    });
    wait_for(json!([]), || usage(&node)["throttled"].clone());
}
