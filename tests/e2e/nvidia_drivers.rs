//! What NVIDIA's drivers tell of wear, leaks, compute modes and sleep, each in its own way.

use devagent_tests::*;

const GPU0: &str = "root/sys/bus/pci/devices/0000:1a:00.0";
const GPU1: &str = "root/sys/bus/pci/devices/0000:1b:00.0";

for_each_nvidia_driver!(
    each_sign_of_trouble_is_a_fault_or_a_warning_on_that_gpu_alone,
    every_version_of_the_lists_gives_every_holder,
    a_gpu_whose_memory_has_leaked_is_granted_last,
    an_mps_client_is_a_job_even_if_its_server_is_not_listed,
);

fn machine(driver: u32) -> Node {
    let mut node = Node::new("a100-mig");
    node.use_nvml_of(driver);
    node.configure(FAST);
    node
}

/// Each device's fault, and the codes of its warnings.
fn troubles(node: &Node) -> String {
    let mut troubles = Vec::new();
    for device in node.devices() {
        let name = device["name"].as_str().unwrap();
        if let Some(reason) = device["health"]["reason"].as_str() {
            troubles.push(format!("{name}: {reason}"));
        }
        for code in column(&device["warnings"], "code") {
            troubles.push(format!("{name} {code}"));
        }
    }
    troubles.join(", ")
}

fn first_choice(node: &Node, request: &str) -> String {
    names(&node.json(&format!("devagent alloc --json --dry-run {request}")))
}

fn each_sign_of_trouble_is_a_fault_or_a_warning_on_that_gpu_alone(driver: u32) {
    let node = machine(driver);
    let sram = "gpu1: at least 2 uncorrected SRAM errors since its last reset";
    let channel = "gpu1: the repair of a memory channel is pending";
    let unrepairable = "gpu1: it has memory that cannot be repaired";
    let route = "gpu1: its NVLink fabric is unhealthy";

    // Each row has the first driver that tells of it. The first row has only look-alikes.
    for (since, switches, expected) in [
        (
            470,
            "ecc0=2 rows0=1 corrected0=900 replays0=1 licence0=1 generation0=1 fabric0=3 mask0=170",
            "",
        ),
        (470, "ecc1=3 sram1=2", sram),
        (470, "whole= ecc2=3", "gpu2 memory"),
        (470, "corrected1=2000000000", "gpu1 memory"),
        (470, "replays1=50", "gpu1 errors"),
        (470, "licence1=0", "gpu1 unlicensed"),
        (470, "busy0=100 busy1=100 generation1=2", "gpu1 pcie_link"),
        (570, "threshold1=", "gpu1 sram_threshold"),
        (570, "fabric1=3 mask1=154", route),
        (570, "fabric1=3 mask1=169", "gpu1 fabric"),
        (580, "fabric1=3 summary1=3", "gpu1 fabric"),
        (580, "channel1=", channel),
        (580, "unrepairable1=", unrepairable),
    ] {
        node.ok(&format!(
            "cd nvml; rm -f *; for s in {switches}; do echo ${{s#*=}} >${{s%=*}}; done"
        ));
        let expected = if driver >= since { expected } else { "" };
        assert_eq!(troubles(&node), expected, "{switches}");
    }
}

fn every_version_of_the_lists_gives_every_holder(driver: u32) {
    let node = machine(driver);
    let jobs = [node.spawn("exec sleep 600"), node.spawn("exec sleep 600")];
    let pids = jobs.each_ref().map(|job| job.pid().to_string());
    node.write("nvml/process0", pids.join(" "));
    assert_eq!(column(&node.device("gpu0")["holders"], "id"), pids);

    node.ok("touch nvml/no_v2");
    assert_eq!(column(&node.device("gpu0")["holders"], "id"), pids);
}

fn a_gpu_whose_memory_has_leaked_is_granted_last(driver: u32) {
    let node = machine(driver);
    node.ok("echo 34816 >nvml/used0; echo 1 >nvml/graphics0");
    assert_eq!(
        node.device("gpu0")["vitals"]["leaked_memory_bytes"],
        32_u64 << 30
    );
    assert_eq!(troubles(&node), "gpu0 leaked_memory");
    // It goes last even though it is the only NVLink peer of another card.
    assert_eq!(first_choice(&node, "gpu:2"), "gpu1 gpu2");
    assert_eq!(first_choice(&node, "gpu0 --memory 8G"), "gpu0");
    node.fails(
        "devagent alloc gpu0 --memory 9G",
        4,
        &["32.0 GiB of leaked memory"],
    );

    let warnings = |request| node.ok(&format!("devagent run {request} -- true 2>&1"));
    assert_has(&warnings("gpu0"), &["32.0 of the 40.0 GiB of gpu0"]);
    assert_eq!(warnings("gpu0 --memory 8G") + &warnings("gpu1"), "");

    // A card that works has a process that this one cannot see.
    node.ok("echo 90 >nvml/busy0");
    assert_eq!(troubles(&node), "");
}

fn an_mps_client_is_a_job_even_if_its_server_is_not_listed(driver: u32) {
    let node = machine(driver);
    let client = node.spawn("exec sleep 600");
    node.write("nvml/mps0", client.pid().to_string());
    node.write("nvml/used0", "10240");

    let gpu = node.device("gpu0");
    assert_eq!(column(&gpu["holders"], "id"), [client.pid().to_string()]);
    assert_eq!(gpu["vitals"]["leaked_memory_bytes"], 8_u64 << 30);
    assert_eq!(troubles(&node), "");
    node.fails("devagent run gpu0 -- true", 125, &["held by process"]);
    assert_eq!(first_choice(&node, "gpu0 --shared"), "gpu0");

    // Newer drivers have a client in both lists.
    node.write("nvml/process0", client.pid().to_string());
    assert_eq!(node.device("gpu0"), gpu);
}

#[test]
fn a_library_that_lacks_every_list_of_processes_is_named() {
    let node = machine(470);
    node.ok("sed -i s/ComputeRunning/ComputeMissing/g nvml.so");
    assert_has(
        &node.ok("devagent doctor"),
        &["NVML failed to give its processes"],
    );
}

#[test]
fn a_library_that_cannot_list_mig_instances_does_not_make_them_vanish() {
    let node = machine(470);
    node.ok("sed -i s/GetMaxMigDeviceCount/GetMaxMigDeviceOther/g nvml.so");
    assert_eq!(node.devices().len(), 7);
    assert_eq!(node.device("gpu6")["health"]["state"], "unknown");
}

#[test]
fn doctor_names_a_driver_that_is_too_old() {
    let node = machine(470);
    node.write("root/sys/module/nvidia/version", "470.256.02\n");
    assert!(!node.ok("devagent doctor || true").contains("older than"));
    node.write("root/sys/module/nvidia/version", "460.106.00\n");
    assert_has(
        &node.ok("devagent doctor || true"),
        &["460.106.00 is older than 470"],
    );
}

#[test]
fn doctor_asks_as_root_for_what_the_agent_is_refused() {
    if !is_root() {
        return;
    }
    let mut node = machine(580);
    node.ok("touch nvml/threshold1");
    node.set("NVML_UNPRIVILEGED", "1");
    let _agent = node.serve();
    node.wait_until("gpu6", "healthy");
    assert_eq!(troubles(&node), "");
    assert_has(
        &node.ok("env -u NVML_UNPRIVILEGED devagent doctor"),
        &["gpu1: its SRAM errors have passed"],
    );
}

#[test]
fn a_gpu_in_exclusive_process_mode_is_shared_only_under_mps() {
    let node = machine(580);
    node.write("nvml/mode0", "3");
    node.alloc("gpu0 --shared --ttl 1h");
    node.fails("devagent alloc gpu0 --shared", 4, &["Exclusive_Process"]);

    node.write("nvml/mps0", "77");
    assert_eq!(first_choice(&node, "gpu0 --shared"), "gpu0");

    node.ok("rm nvml/mps0; echo 78 >nvml/process0");
    node.write("root/proc/78/status", "Name:\tnvidia-cuda-mps\n");
    assert_eq!(first_choice(&node, "gpu0 --shared"), "gpu0");
}

#[test]
fn a_gpu_that_is_part_of_the_cpu_has_the_machines_memory_and_no_link() {
    let node = machine(580);
    node.write("root/proc/meminfo", "MemTotal:       125829120 kB\n");
    node.ok(&format!(
        "touch nvml/integrated nvml/whole; echo 1 >{GPU0}/current_link_width"
    ));
    assert_eq!(node.device("gpu0")["memory_bytes"], 120_u64 << 30);
    assert_eq!(troubles(&node), "");

    // Without NVML, the port above it gives the placeholder away.
    node.configure("[nvidia]\nnvml = false\n");
    assert_eq!(troubles(&node), "gpu0 pcie_link");
    node.ok(&format!("echo 0 >$(realpath {GPU0})/../current_link_width"));
    assert_eq!(troubles(&node), "");
}

/// Waits until the agent has twice asked about every GPU that it polls.
fn wait_for_reports(node: &Node) {
    for _ in 0..2 {
        node.ok("rm -f nvml/asked2");
        wait_for(true, || node.path("nvml/asked2").exists());
    }
}

/// Whether a health poll asks about the GPU with this index.
fn is_polled(node: &Node, index: u32) -> bool {
    node.ok(&format!("rm -f nvml/asked{index}"));
    wait_for_reports(node);
    node.path(format!("nvml/asked{index}")).exists()
}

#[test]
fn an_idle_gpu_that_can_sleep_is_left_alone_until_it_wakes_or_is_wanted() {
    let mut node = machine(580);
    node.configure(&format!("{FAST}[telemetry]\ninterval = '1h'\n"));
    for card in [GPU0, GPU1] {
        node.write(&format!("{card}/power/control"), "auto\n");
        node.write(&format!("{card}/power/runtime_status"), "active\n");
    }
    // Some systems allow every card to sleep, though the driver never turns a server's off.
    node.write(
        "root/proc/driver/nvidia/gpus/0000:1b:00.0/power",
        "Runtime D3 status:          Disabled by default\n",
    );
    let _agent = node.serve();
    node.wait_until("gpu0", "healthy");
    wait_for(false, || is_polled(&node, 0));
    assert!(is_polled(&node, 1));

    // No scan reads procfs for a card that sleeps.
    let vbios = node.device("gpu0")["vitals"]["vbios_version"].clone();
    node.write(&format!("{GPU0}/power/runtime_status"), "suspended\n");
    node.ok("rm root/proc/driver/nvidia/gpus/0000:1a:00.0/information; \
             touch nvml/remap0 nvml/remap1");
    node.wait_until("gpu1", "unhealthy");
    assert_eq!(node.device("gpu0")["vitals"]["vbios_version"], vbios);
    assert!(!is_polled(&node, 0));

    // Neither a dry run nor a request for another card wakes it.
    node.ok("rm -f nvml/asked0; devagent alloc --dry-run gpu0; devagent run gpu2 -- true");
    wait_for_reports(&node);
    assert!(!node.path("nvml/asked0").exists());

    node.fails("devagent alloc gpu0", 4, &["remapping is pending"]);
    wait_for(false, || is_polled(&node, 0));
}

/// Starts an agent, and waits until it leaves gpu0 alone, which is awake and may sleep.
fn serve_with_resting_gpu(config: &str) -> (Node, Background) {
    let mut node = machine(580);
    node.configure(&format!("{config}[telemetry]\ninterval = '1h'\n"));
    node.write(&format!("{GPU0}/power/control"), "auto\n");
    node.write(&format!("{GPU0}/power/runtime_status"), "active\n");
    let agent = node.serve();
    node.wait_until("gpu0", "healthy");
    wait_for(false, || is_polled(&node, 0));
    (node, agent)
}

#[test]
fn a_resting_gpu_is_looked_at_before_it_is_granted() {
    let stranger = std::process::id().to_string();
    for (switch, request, why) in [
        ("process0", "gpu0", "held by process"),
        ("process0", "gpu0 --dry-run", "held by process"),
        ("remap0", "gpu:3", "remapping is pending"),
    ] {
        let (node, _agent) = serve_with_resting_gpu(FAST);
        node.write(&format!("nvml/{switch}"), &stranger);
        node.fails(&format!("devagent alloc {request}"), 4, &[why]);
    }
}

#[test]
fn a_request_waits_for_no_poll_of_a_resting_gpu() {
    let (node, _agent) = serve_with_resting_gpu("[health]\npoll = '2500ms'\n");
    node.ok("touch nvml/remap0");
    node.fails("devagent alloc gpu0", 4, &["remapping is pending"]);
}

#[test]
fn a_library_that_hangs_delays_the_grant_of_a_resting_gpu_only_so_long() {
    let (node, _agent) = serve_with_resting_gpu(&format!("{FAST}[nvidia]\nnvml_timeout = '1h'\n"));
    node.ok("touch nvml/hang");
    assert_has(
        &node.ok("devagent run gpu0 -- true 2>&1"),
        &["NVML has not answered within 2s", "gpu0"],
    );
}

#[test]
fn no_gpu_rests_while_a_request_waits() {
    let (node, _agent) = serve_with_resting_gpu(FAST);
    node.alloc("gpu1 --ttl 1h");
    let waiter = node.spawn("exec devagent alloc --wait gpu1");
    node.write(&format!("{GPU0}/power/runtime_status"), "suspended\n");
    wait_for(true, || is_polled(&node, 0));

    drop(waiter);
    wait_for(false, || is_polled(&node, 0));
}
