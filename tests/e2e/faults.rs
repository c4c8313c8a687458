//! Faults as data: their codes and remedies, repeat offenders, and snapshots of a faulty node.

use devagent_tests::*;
use serde_json::json;

const INFORMATION: &str = "root/proc/driver/nvidia/gpus/0000:1a:00.0/information";

fn serve() -> (Node, Background) {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.configure(FAST);
    let agent = node.serve();
    node.wait_until("gpu0", "healthy");
    (node, agent)
}

fn codes(node: &Node, device: &str) -> Vec<String> {
    column(&node.device(device)["faults"], "code")
}

fn reboot(node: &mut Node, agent: Background, boot: usize) -> Background {
    drop(agent);
    node.write("root/proc/sys/kernel/random/boot_id", boot.to_string());
    let agent = node.serve();
    node.wait_until("gpu1", "healthy");
    agent
}

#[test]
fn a_fault_has_a_code_and_a_remedy_and_its_log_line_names_the_holder() {
    let (node, agent) = serve();
    let _holder = node.hold("", "gpu0");
    node.write("nvml/xid", "0 79 -1");

    let fault = node.wait_until("gpu0", "unhealthy")["faults"][0].clone();
    assert_eq!(
        json!([fault["code"], fault["source"], fault["remedy"]]),
        json!(["xid-79", "nvml", "reboot"])
    );
    assert!(fault["since"].is_string());
    agent.wait_to_say(
        "WARN gpu0 is unhealthy: XID 79: fallen off the bus (xid-79; remedy: reboot); it was in \
         use by lease ",
    );
}

#[test]
fn a_card_that_fails_in_three_boots_stays_out_until_it_is_replaced() {
    let (mut node, mut agent) = serve();
    for boot in 0..3 {
        node.wait_until("gpu0", "healthy");
        node.write("nvml/xid", "0 79 -1");
        node.wait_until("gpu0", "unhealthy");
        agent = reboot(&mut node, agent, boot);
    }
    assert_eq!(codes(&node, "gpu0"), ["repeats"]);
    node.fails("devagent alloc gpu0", 4, &["3 faults"]);

    let old_card = node.read(INFORMATION);
    node.write(INFORMATION, old_card.replace("GPU-", "GPU-1"));
    let agent = reboot(&mut node, agent, 3);
    node.wait_until("gpu0", "healthy");

    node.write(INFORMATION, old_card);
    let _agent = reboot(&mut node, agent, 4);
    assert_eq!(codes(&node, "gpu0"), ["repeats"]);
    assert_eq!(node.ok("devagent forget gpu0"), "gpu0 is healthy");
}

#[test]
fn a_snapshot_of_a_faulty_node_replays_as_faulty_with_or_without_its_agent() {
    let (node, agent) = serve();
    node.write("nvml/xid", "0 79 -1");
    node.wait_until("gpu0", "unhealthy");
    node.ok("devagent cordon gpu0; devagent snapshot --anonymise with.tar.gz");
    drop(agent);
    node.ok("devagent snapshot without.tar.gz");

    for file in ["with", "without"] {
        let replay = node.json(&format!(
            "env -u DEVAGENT_SOCKET -u DEVAGENT_NVML_LIBRARY devagent --root {file}.tar.gz ls --json"
        ));
        let gpu = &replay["devices"][0];
        assert_eq!(gpu["health"]["state"], "unhealthy");
        assert_eq!(column(&gpu["faults"], "code"), ["xid-79"]);
        assert_eq!(replay["devices"][1]["usable"], true);
    }
}

#[test]
fn a_snapshot_keeps_a_missing_device() {
    let mut node = Node::new("h100");
    node.configure(FAST);
    let _agent = node.serve();
    node.ok(
        "cd root/sys; rm -r $(realpath bus/pci/devices/0000:19:00.0); \
         find . -xtype l -delete",
    );
    node.wait_until("mlx5_0", "missing");
    node.ok("devagent snapshot node.tar.gz");

    let replay = node.json("env -u DEVAGENT_SOCKET devagent --root node.tar.gz ls --json mlx5_0");
    assert_eq!(replay["devices"][0]["health"]["state"], "missing");
    assert_eq!(column(&replay["devices"][0]["faults"], "code"), ["missing"]);
}
