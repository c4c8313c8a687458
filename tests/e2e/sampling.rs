//! Readings that hang, that cannot be true or that would keep a card awake, and the XID in the
//! metrics.

use devagent_tests::*;

use crate::readings::EAGER;

const GPU0: &str = "root/sys/bus/pci/devices/0000:1a:00.0";

/// The stand-in, with two calls that more files steer. The power of GPU N does not come while
/// `stuckN` exists. Its temperature is what `celsiusN` holds, and each call for it makes `heatN`.
const STEERED_STAND_IN: &str = r#"
#define nvmlDeviceGetPowerUsage usual_power
#define nvmlDeviceGetTemperature usual_temperature
#include "nvml.c"
#undef nvmlDeviceGetPowerUsage
#undef nvmlDeviceGetTemperature

int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) {
    while (has("stuck", device->gpu)) usleep(5000);
    return usual_power(device, milliwatts);
}

int nvmlDeviceGetTemperature(Device *device, unsigned sensor, unsigned *celsius) {
    close(open(path("heat", device->gpu), O_CREAT | O_WRONLY, 0644));
    int status = usual_temperature(device, sensor, celsius);
    if (has("celsius", device->gpu)) *celsius = held("celsius", device->gpu);
    return status;
}
"#;

fn nvidia_node() -> Node {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.write("steered.c", STEERED_STAND_IN);
    node.ok("cc -shared -fPIC -I $CHECKOUT/tests/stand-ins -o nvml.so steered.c");
    node.configure(&format!("metrics.dcgm_names = true\n{EAGER}"));
    node
}

fn usage(node: &Node, name: &str) -> Value {
    node.json(&format!("devagent top --json {name}"))["devices"][0].clone()
}

/// The value of a metric's series with this `device` label, or an empty text.
fn series(node: &Node, metric: &str, device: &str) -> String {
    let metrics = node.http().get("/metrics");
    let label = format!("device=\"{device}\"");
    for line in metrics.as_str().unwrap().lines() {
        if line.starts_with(&format!("{metric}{{")) && line.contains(&label) {
            return line.rsplit(' ').next().unwrap().to_owned();
        }
    }
    String::new()
}

fn problems(node: &Node) -> String {
    node.http().get("/v1/status")["problems"].to_string()
}

/// Returns once a round that began after this call has read gpu1.
fn wait_for_a_whole_round(node: &Node) {
    for _ in 0..3 {
        node.ok("rm -f nvml/heat1");
        wait_for(true, || node.path("nvml/heat1").exists());
    }
}

#[test]
fn a_hung_call_costs_one_reading_of_one_gpu_and_is_named_until_it_returns() {
    let mut node = nvidia_node();
    let _agent = node.serve();
    wait_for(250.5, || usage(&node, "gpu0")["power_watts"].clone());

    node.ok("touch nvml/stuck0");
    wait_for_text("readings of gpu0 hang or are slow: power", || {
        problems(&node)
    });
    assert_has(
        &node.ok("devagent doctor || true"),
        &["readings of gpu0 hang"],
    );

    node.write("nvml/celsius0", "70");
    wait_for(70.0, || usage(&node, "gpu0")["temperature_celsius"].clone());
    assert_ne!(usage(&node, "gpu0")["power_watts"], 250.5);
    wait_for(250.5, || usage(&node, "gpu1")["power_watts"].clone());

    node.ok("rm nvml/stuck0");
    wait_for(250.5, || usage(&node, "gpu0")["power_watts"].clone());
    wait_for("[]", || problems(&node));
}

#[test]
fn a_file_that_blocks_costs_its_own_reading_and_is_named() {
    let mut node = Node::new("mi300x");
    node.configure(EAGER);
    let folder = format!("root{}", node.device("gpu0")["sysfs"].as_str().unwrap());
    node.write(&format!("{folder}/mem_info_vram_used"), "4096");
    node.ok(&format!("mkfifo {folder}/gpu_busy_percent"));

    let _agent = node.serve();
    wait_for_text("/gpu_busy_percent", || problems(&node));
    wait_for(4096, || usage(&node, "gpu0")["memory_used_bytes"].clone());

    node.write(&format!("{folder}/gpu_busy_percent"), "40");
    wait_for(0.4, || usage(&node, "gpu0")["busy"].clone());
    wait_for("[]", || problems(&node));
}

#[test]
fn an_impossible_figure_has_no_series_under_either_name() {
    let mut node = nvidia_node();
    node.ok("echo 4000 >nvml/celsius0; echo 255 >nvml/busy0");
    let _agent = node.serve();
    wait_for("250.5", || {
        series(&node, "devagent_device_power_watts", "gpu0")
    });
    wait_for("61", || series(&node, "DCGM_FI_DEV_GPU_TEMP", "nvidia1"));

    for (metric, device) in [
        ("devagent_device_temperature_celsius", "gpu0"),
        ("devagent_device_busy_ratio", "gpu0"),
        ("DCGM_FI_DEV_GPU_TEMP", "nvidia0"),
        ("DCGM_FI_DEV_GPU_UTIL", "nvidia0"),
        ("DCGM_FI_DEV_MEM_COPY_UTIL", "nvidia0"),
    ] {
        assert_eq!(series(&node, metric, device), "", "{metric}");
    }
}

#[test]
fn the_xid_that_broke_a_gpu_outlasts_later_ones_a_cordon_and_the_agent() {
    let mut node = nvidia_node();
    let agent = node.serve();
    node.wait_until("gpu0", "healthy");
    for event in ["0 119 -1", "0 45 -1", "1 13 -1"] {
        node.write("nvml/xid", event);
        wait_for(false, || node.path("nvml/xid").exists());
    }
    wait_for("13", || series(&node, "DCGM_FI_DEV_XID_ERRORS", "nvidia1"));
    wait_for("119", || series(&node, "DCGM_FI_DEV_XID_ERRORS", "nvidia0"));
    assert_eq!(series(&node, "devagent_device_fault_xid", "gpu1"), "");

    node.ok("devagent cordon gpu0");
    drop(agent);
    let _agent = node.serve();
    wait_for("119", || series(&node, "devagent_device_fault_xid", "gpu0"));

    node.ok("devagent forget gpu0");
    wait_for("", || series(&node, "devagent_device_fault_xid", "gpu0"));
}

#[test]
fn an_idle_card_that_may_sleep_is_left_alone_until_it_is_held() {
    let mut node = nvidia_node();
    node.write(&format!("{GPU0}/power/control"), "auto\n");
    node.write(&format!("{GPU0}/power/runtime_status"), "active\n");
    let _agent = node.serve();
    wait_for_a_whole_round(&node);
    assert!(!node.path("nvml/heat0").exists());

    // Someone who watches gets its readings, and those then stand while it may fall asleep.
    wait_for(61.0, || usage(&node, "gpu0")["temperature_celsius"].clone());
    node.ok("rm nvml/heat0");
    wait_for_a_whole_round(&node);
    assert!(!node.path("nvml/heat0").exists());
    assert_eq!(usage(&node, "gpu0")["temperature_celsius"], 61.0);

    node.alloc("gpu0");
    wait_for(true, || node.path("nvml/heat0").exists());
}

#[test]
fn a_sleeping_card_is_no_sign_of_a_missing_driver() {
    let node = nvidia_node();
    node.write(&format!("{GPU0}/power/runtime_status"), "suspended\n");
    let output = node.ok("devagent top --once gpu0 2>&1");
    assert_has(&output, &["asleep"]);
    assert!(!output.contains("no readings"), "{output}");
}

#[test]
fn a_held_tpu_is_idle_until_a_process_opens_it() {
    let mut node = Node::new("tpu-v4");
    node.configure(EAGER);
    let _agent = node.serve();
    node.alloc("tpu0");
    wait_for("tpu0", || {
        names(&node.json("devagent top --json --idle 0s"))
    });

    let pid = std::process::id();
    let file = node.device("tpu0")["nodes"][0].clone();
    node.ok(&format!(
        "mkdir -p root/proc/{pid}/fd; ln -s {file} root/proc/{pid}/fd/5"
    ));
    wait_for(pid, || usage(&node, "tpu0")["processes"][0]["pid"].clone());
    assert_eq!(usage(&node, "tpu0")["is_idle"], Value::Null);
}
