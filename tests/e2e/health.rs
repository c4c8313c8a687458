//! Health over time: faults, recovery, cordons, and what outlives the agent.

use devagent_tests::*;

const PORT: &str = "root/sys/class/infiniband/mlx5_0/ports/1/state";
const STATUS: &str = "root/sys/class/accel/accel2/device/status";
const ECC: &str = "root/sys/class/neuron_device/neuron3/stats/hardware/mem_ecc_uncorrected";

fn serve(demo: &str, config: &str) -> (Node, Background) {
    let mut node = Node::new(demo);
    node.configure(config);
    let agent = node.serve();
    (node, agent)
}

#[test]
fn a_fault_says_why_since_when_and_what_clears_it() {
    let (node, _agent) = serve("gaudi2", FAST);
    for (device, file, bad, good, reason) in [
        ("mlx5_0", PORT, "1: DOWN", "4: ACTIVE", "port 1 is DOWN"),
        (
            "accel2",
            STATUS,
            "Malfunction",
            "Operational",
            "malfunction",
        ),
    ] {
        node.write(file, bad);
        let health = node.wait_until(device, "unhealthy")["health"].clone();
        assert!(
            health["reason"].as_str().unwrap().contains(reason)
                && health["since"].is_string()
                && health["clears"].is_string(),
            "{health}"
        );
        node.fails(&format!("devagent alloc {device}"), 4, &[reason]);
        // To forget a NIC is to accept it as uncabled, which leaves it unusable.
        let forget = format!("devagent forget {device}");
        if file == PORT {
            assert_has(&node.ok(&forget), &[reason]);
        } else {
            node.fails(&forget, 4, &["still has its fault"]);
        }
        node.write(file, good);
        node.wait_until(device, "healthy");
        assert_eq!(
            column(
                &node.json(&format!("devagent show --json {device}"))["history"],
                "state"
            ),
            ["unhealthy", "healthy"]
        );
    }
}

#[test]
fn a_reset_after_a_job_is_routine() {
    let (node, _agent) = serve("gaudi2", FAST);
    node.write(STATUS, "In reset after device release");
    wait_for("resetting after a job", || {
        node.device("accel2")["health"]["reason"].clone()
    });
    node.alloc("accel2");
}

#[test]
fn a_flapping_device_stays_out_even_across_a_restart() {
    let (mut node, agent) = serve("gaudi2", "[health]\npoll = '20ms'\nrecovery = '1h'\n");
    node.write(PORT, "1: DOWN");
    let since = node.wait_until("mlx5_0", "unhealthy")["health"]["since"].clone();
    node.write(PORT, "4: ACTIVE");
    wait_for("it has stayed well for 1h", || {
        node.device("mlx5_0")["health"]["clears"].clone()
    });
    drop(agent);
    let _agent = node.serve();
    let health = node.device("mlx5_0")["health"].clone();
    assert_eq!(
        [&health["state"], &health["since"]],
        [&json!("unhealthy"), &since]
    );
}

#[test]
fn a_latched_fault_needs_acknowledging_and_a_new_error_latches_again() {
    let (node, _agent) = serve("trn1.32xlarge", FAST);
    node.write(ECC, "1");
    assert_has(
        node.wait_until("neuron3", "unhealthy")["health"]["clears"]
            .as_str()
            .unwrap(),
        &["devagent forget"],
    );
    assert_eq!(node.ok("devagent forget neuron3"), "neuron3 is healthy");
    node.write(ECC, "2");
    node.wait_until("neuron3", "unhealthy");
    node.ok("devagent forget neuron3");
    node.write(ECC, "0");
    node.wait_for_a_round();
    node.write(ECC, "2");
    node.wait_until("neuron3", "unhealthy");
}

#[test]
fn a_cordon_reaches_every_output_and_survives_a_reboot() {
    let (mut node, agent) = serve("h100", "[[export]]\nformat = 'docker'\npath = 'list'\n");
    let lease = node.alloc("gpu3");
    assert_has(
        &node.ok("devagent cordon gpu3 --reason 'fan noise'"),
        &["gpu3 is cordoned: fan noise", &lease],
    );
    assert!(node.read("list").contains("nvidia3") && !node.read("list").contains("nvidia2"));
    assert_eq!(node.ok("devagent export gres | wc -l"), "8");
    drop(agent);
    node.write("root/proc/sys/kernel/random/boot_id", "another");
    let _agent = node.serve();
    node.fails("devagent alloc gpu3", 4, &["fan noise"]);
    node.ok("devagent uncordon gpu3; devagent alloc gpu3; grep nvidia2 list");
}

#[test]
fn a_vanished_gpu_is_missed_and_shifts_no_name() {
    let (mut node, agent) = serve("h100", FAST);
    let last = node.device("gpu7")["id"].clone();
    node.ok("rm root/sys/bus/pci/devices/0000:3a:00.0");
    node.wait_until("gpu1", "missing");
    drop(agent);
    let _agent = node.serve();
    assert_eq!(
        (
            node.device("gpu1")["usable"].clone(),
            node.device("gpu7")["id"].clone()
        ),
        (json!(false), last.clone())
    );
    assert_eq!(node.ok("devagent forget gpu1"), "gpu1 is no longer listed");
    assert_eq!(
        (node.devices().len(), node.device("gpu7")["id"].clone()),
        (15, last)
    );
}

#[test]
fn a_stuck_attribute_costs_one_thread_and_no_more() {
    let (node, agent) = serve("gaudi2", FAST);
    node.ok(&format!("mkfifo fifo; mv fifo {STATUS}"));
    node.wait_until("accel2", "unknown");
    let threads = agent.count("task");
    for _ in 0..30 {
        node.wait_for_a_round();
    }
    wait_for(true, || agent.count("task") <= threads);
    node.write(PORT, "1: DOWN");
    node.wait_until("mlx5_0", "unhealthy");
    node.write(STATUS, "Operational");
    node.wait_until("accel2", "healthy");
}

#[test]
#[ignore = "needs a rig"]
fn a_poll_reads_only_health_files() {
    let mut node = Node::new("gaudi2");
    if !tools(&mut node) {
        return;
    }
    node.configure("[health]\npoll = '20ms'\nrescan = '1day'\n");
    let agent = node.serve();
    let tracer = node.spawn(&format!(
        "exec strace -f -e trace=open,openat,openat2 -p {}",
        agent.pid()
    ));
    wait_for(true, || {
        tracer.stderr().matches("accel2/device/status").count() > 3
    });
    let trace = tracer.stderr();
    // `O_PATH` only asks whether a device is still there.
    let reads = trace
        .lines()
        .filter(|call| call.contains(") = ") && !call.contains("O_PATH"));
    let mut opened = reads.filter_map(|call| call.split('"').nth(1)?.rsplit('/').next());
    let health_files = ["status", "state", "runtime_status", "config", "config.toml"];
    assert!(
        opened.all(|name| health_files.contains(&name) || name.starts_with("aer_")),
        "{trace}"
    );
}

#[test]
fn a_process_in_kfd_is_a_holder_that_placement_passes_over() {
    let (node, _agent) = serve("mi300x", FAST);
    let process = node.spawn("exec sleep 600");
    let gpu_id = node.device("gpu0")["numbers"]["kfd_gpu_id"].clone();
    node.write(
        &format!(
            "root/sys/class/kfd/kfd/proc/{}/vram_{gpu_id}",
            process.pid()
        ),
        "4096",
    );
    wait_for("process", || {
        node.device("gpu0")["holders"][0]["type"].clone()
    });
    node.fails(
        "devagent alloc gpu:8",
        4,
        &[&format!("gpu0 held by process {}", process.pid())],
    );
}

#[test]
fn an_invalid_config_is_reported_and_the_last_good_one_stays() {
    let (node, agent) = serve("h100", "");
    node.configure("[[devices]]\nmatch = 'gpu0'\nowner = 'none'\n");
    wait_for("none", || node.device("gpu0")["owner"].clone());
    node.configure("[[devices]]\nmatch = 'gpu0'\nonwer = 'local'\n");
    agent.wait_to_say("onwer");
    assert_has(
        &node.fails("devagent doctor", 1, &[]).stdout,
        &["onwer", "last good config"],
    );
    assert_eq!(node.device("gpu0")["owner"], "none");
    node.ok("devagent run gpu -- true");
}

#[test]
fn a_cards_cordon_holds_however_it_is_divided() {
    let (mut node, agent) = serve("mi300x-cpx", "");
    let cordoned = |node: &Node| {
        node.devices()
            .iter()
            .filter(|device| device["health"]["state"] == "cordoned")
            .count()
    };
    node.ok("devagent cordon 18:00.0; devagent uncordon gpu2");
    assert_eq!(cordoned(&node), 7);
    node.ok("devagent cordon gpu2");
    drop(agent);
    node.ok("rm -r root; devagent demo mi300x root");
    let _agent = node.serve();
    assert_eq!(
        (
            cordoned(&node),
            node.json("devagent show --json 18:00.0")["device"]["usable"].clone()
        ),
        (1, json!(false))
    );
}

#[test]
fn a_stuck_export_file_stops_no_health_update_and_no_other_export() {
    let mut node = Node::new("gaudi2");
    // Writing to a pipe that nobody reads blocks, as writing to a file server that has gone does.
    node.ok("mkfifo stuck");
    let export = |path: &str| format!("[[export]]\nformat = 'docker'\npath = '{path}'\n");
    node.configure(&format!("{FAST}{}{}", export("stuck"), export("free")));
    let _agent = node.serve();
    node.ok("rm root/dev/accel/accel3");
    node.wait_until("accel3", "incomplete");
    wait_for([true, false], || {
        ["accel2:", "accel3:"].map(|file| node.read("free").contains(file))
    });
    wait_for(true, || {
        node.http()
            .get("/v1/status")
            .to_string()
            .contains("reading or writing it blocks")
    });
}
