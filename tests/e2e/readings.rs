//! Each family's readings, from its files or from the stand-in for NVML.

use devagent_tests::*;

pub const EAGER: &str = "telemetry.interval = '50ms'\n[health]\npoll = '20ms'\nrecovery = '50ms'\n";

fn usage(node: &Node, name: &str) -> Value {
    node.json(&format!("devagent top --json {name}"))["devices"][0].clone()
}

fn fields(device: &Value, names: &str) -> Value {
    names.split(' ').map(|name| device[name].clone()).collect()
}

/// Writes `FILE=TEXT` pairs below the device's folder in sysfs.
fn fill(node: &Node, name: &str, files: &[&str]) {
    let folder = format!("root{}", node.device(name)["sysfs"].as_str().unwrap());
    for (file, text) in files.iter().filter_map(|pair| pair.split_once('=')) {
        node.write(&format!("{folder}/{file}"), text);
    }
}

#[test]
fn nvidia_cards_and_instances_are_read_with_no_agent() {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.ok(&format!(
        "cd nvml; echo 87 >busy0; echo 64 >throttle0; touch gpm; echo {} | tee process0 >process3",
        std::process::id()
    ));
    let all = node.json("devagent top --json")["devices"].clone();
    assert_eq!(
        fields(
            &all[0],
            "busy memory_used_bytes power_watts temperature_celsius \
             clock_mhz throttled idle_seconds"
        ),
        json!([0.87, 3_u64 << 30, 250.5, 61.0, 1410, ["thermal"], 0])
    );
    assert_eq!(
        fields(&all[0]["processes"][0], "pid memory_bytes"),
        json!([std::process::id(), 2_u64 << 30])
    );
    assert!(
        all[0]["sent_bytes_per_second"].as_f64() > Some(0.0),
        "{all}"
    );
    let instances = json!(all.as_array().unwrap()[3..7]);
    assert_eq!(
        column(&instances, "power_watts"),
        ["250.5", "null", "null", "null"]
    );
    assert_eq!(column(&instances, "busy"), ["0.2", "0.3", "0.9", "1.0"]);
    assert_eq!(
        [&all[3], &all[4]].map(|instance| instance["processes"].as_array().unwrap().len()),
        [1, 0]
    );

    node.ok("touch nvml/mute");
    assert_eq!(
        fields(
            &usage(&node, "gpu0"),
            "busy power_watts energy_joules temperature_celsius throttled"
        ),
        json!([null, null, null, null, null])
    );
}

#[test]
fn a_suspended_card_is_left_alone_and_a_stalled_driver_delays_no_scrape() {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.configure("telemetry.interval = '50ms'");
    node.write(
        "root/sys/bus/pci/devices/0000:1b:00.0/power/runtime_status",
        "suspended\n",
    );
    let _agent = node.serve();
    wait_for(250.5, || usage(&node, "gpu0")["power_watts"].clone());
    assert_eq!(
        fields(&usage(&node, "gpu1"), "suspended power_watts"),
        json!([true, null])
    );
    assert!(!node.path("nvml/sampled1").exists());

    node.ok("touch nvml/stall");
    assert_eq!(node.http().metric("devagent_leases"), 0);
    wait_for(Value::Null, || usage(&node, "gpu0")["power_watts"].clone());
    node.alloc("gpu0");
    node.ok("rm nvml/stall");
    wait_for(250.5, || usage(&node, "gpu0")["power_watts"].clone());
}

#[test]
fn amd_is_read_from_its_files_and_never_from_those_that_sleep() {
    let node = Node::new("mi300x");
    assert_eq!(
        fields(&usage(&node, "gpu0"), "busy power_watts"),
        json!([null, null])
    );
    let files = [
        "gpu_busy_percent=40",
        "mem_info_vram_used=1024",
        "hwmon/hwmon3/power1_input=150000000",
        "hwmon/hwmon3/temp2_input=45000",
        "pcie_replay_count=3",
    ];
    fill(&node, "gpu0", &files);
    let gpu = node.device("gpu0");
    node.ok(&format!(
        "cd root{}; mkfifo pcie_bw xgmi_error",
        gpu["sysfs"].as_str().unwrap()
    ));
    node.write(
        &format!(
            "root/sys/class/kfd/kfd/proc/1/vram_{}",
            gpu["numbers"]["kfd_gpu_id"]
        ),
        "512",
    );
    let found = usage(&node, "gpu0");
    assert_eq!(
        fields(
            &found,
            "busy memory_used_bytes power_watts temperature_celsius"
        ),
        json!([0.4, 1024, 150.0, 45.0])
    );
    assert_eq!(
        json!([
            found["errors"]["pcie_replays"],
            found["processes"][0]["memory_bytes"]
        ]),
        json!([3, 512])
    );
    fill(&node, "gpu0", &["gpu_busy_percent=lots"]);
    assert_eq!(usage(&node, "gpu0")["busy"], Value::Null);
}

#[test]
fn nics_neuron_and_gaudi_are_read_from_their_files() {
    let node = Node::new("hl205");
    fill(
        &node,
        "mlx5_0",
        &[
            "ports/1/counters/port_xmit_data=100",
            "ports/1/counters/port_rcv_data=7",
            "ports/1/counters/link_downed=2",
        ],
    );
    assert_eq!(
        fields(
            &usage(&node, "mlx5_0"),
            "sent_bytes received_bytes errors busy"
        ),
        json!([400, 28, {"link_downed": 2}, null])
    );
    node.write(
        &format!(
            "root/sys/bus/pci/devices/{}/hwmon/hwmon0/temp1_input",
            node.device("accel0")["pci"].as_str().unwrap()
        ),
        "52000",
    );
    assert_eq!(usage(&node, "accel0")["temperature_celsius"], 52.0);

    let node = Node::new("trn1.32xlarge");
    fill(
        &node,
        "neuron0",
        &[
            "neuron_core0/stats/memory_usage/device_mem/total=5",
            "neuron_core1/stats/memory_usage/device_mem/total=6",
        ],
    );
    assert_eq!(
        fields(&usage(&node, "neuron0"), "memory_used_bytes power_watts"),
        json!([11, null])
    );
    let efa = node.json("devagent ls --json efa")["devices"][0]["name"]
        .as_str()
        .unwrap()
        .to_owned();
    fill(&node, &efa, &["ports/1/hw_counters/tx_bytes=9"]);
    assert_eq!(
        fields(&usage(&node, &efa), "sent_bytes received_bytes"),
        json!([9, null])
    );
}

#[test]
fn sampling_causes_no_scan() {
    let mut node = Node::new("mi300x");
    node.configure("telemetry.interval = '20ms'");
    fill(&node, "gpu0", &["gpu_busy_percent=1"]);
    let _agent = node.serve();
    let scans = node.http().metric("devagent_scans_total");
    fill(&node, "gpu0", &["gpu_busy_percent=99"]);
    wait_for(0.99, || usage(&node, "gpu0")["busy"].clone());
    assert_eq!(node.http().metric("devagent_scans_total"), scans);
}
