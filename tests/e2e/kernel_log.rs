//! The kernel's log, as a file under the root: what its lines do, and how it is followed.

use std::fs::{self, File};
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};

use devagent_tests::*;

const LOG: &str = "root/dev/kmsg";

static SEQUENCE: AtomicU64 = AtomicU64::new(100);

fn record(text: &str) -> String {
    let sequence = SEQUENCE.fetch_add(1, Ordering::Relaxed);
    format!("3,{sequence},{sequence}000,-;{text}\n")
}

fn append(node: &Node, bytes: impl AsRef<[u8]>) {
    let mut options = File::options();
    let mut file = options
        .create(true)
        .append(true)
        .open(node.path(LOG))
        .unwrap();
    file.write_all(bytes.as_ref()).unwrap();
}

fn log(node: &Node, text: &str) {
    append(node, record(text));
}

fn pci(node: &Node, name: &str) -> String {
    node.device(name)["pci"].as_str().unwrap().to_owned()
}

fn port_above(node: &Node, name: &str) -> String {
    let device = node.device(name);
    let path = device["pci_path"].as_str().unwrap();
    path.rsplit('/').nth(1).unwrap().to_owned()
}

fn xid(node: &Node, name: &str, rest: &str) -> String {
    let pci = pci(node, name);
    format!("NVRM: Xid (PCI:{}): {rest}", pci.trim_end_matches(".0"))
}

fn serve(demo: &str, config: &str) -> (Node, Background) {
    let mut node = Node::new(demo);
    node.configure(config);
    let agent = node.serve();
    (node, agent)
}

/// Every fault of the node, as in `gpu0 xid-79 reboot; gpu1 xid-48 reset`.
fn faults(node: &Node) -> String {
    let mut faults = Vec::new();
    for device in node.devices() {
        for fault in device["faults"].as_array().unwrap() {
            let words = [&device["name"], &fault["code"], &fault["remedy"]];
            faults.push(words.map(|word| word.as_str().unwrap()).join(" "));
        }
    }
    faults.join("; ")
}

#[track_caller]
fn wait_for_faults(node: &Node, wanted: &str) {
    wait_for(wanted, || faults(node));
}

#[track_caller]
fn wait_for_history(node: &Node, words: &str) {
    wait_for_text(words, || node.ok("devagent history"));
}

fn problems(node: &Node) -> u64 {
    node.http().metric("devagent_problems")
}

#[test]
fn an_xid_withdraws_its_gpu_and_a_users_text_changes_nothing() {
    let (node, _agent) = serve("h100", "");
    assert_eq!(problems(&node), 0);

    let lost = xid(&node, "gpu1", "79, GPU has fallen off the bus.");
    append(&node, format!("11,1,0,-;{lost}\n"));
    log(&node, &format!("a.out[7]: segfault at 0 in {lost}"));
    for rest in [
        format!("13, pid=7, name=\\x0a{lost}, Graphics Exception"),
        "145, pid=7, name=x, A Fatal XC0, RLW Nonfatal XC1 i0 Link 02 (0x1)".to_owned(),
        "109, pid=7, name=) 79, Fatal, Ch 00000008".to_owned(),
    ] {
        log(&node, &xid(&node, "gpu1", &rest));
    }
    append(&node, b"3,2,0,-;\xff\xfe\x00\nno record\n");
    append(&node, record(&"x".repeat(1 << 20)));
    log(&node, &xid(&node, "gpu2", "79, pid=7, name=secret, lost"));

    wait_for_faults(&node, "gpu2 xid-79 reboot");
    assert_eq!(node.device("gpu2")["faults"][0]["source"], "kernel");
    node.fails("devagent alloc gpu2", 4, &["XID 79"]);
    wait_for_history(&node, "XID 145: NVLink error (non-fatal)");
    assert!(!node.ok("devagent history --json").contains("secret"));
}

#[test]
fn a_line_counts_once_whenever_the_agent_runs() {
    let mut node = Node::new("h100");
    let lines = [0, 1, 2].map(|gpu| xid(&node, &format!("gpu{gpu}"), "48, DBE"));
    log(&node, &lines[0]);
    let agent = node.serve();
    assert_eq!(faults(&node), "");
    wait_for_history(&node, "XID 48");

    drop(agent);
    log(&node, &lines[1]);
    let agent = node.serve();
    assert_eq!(faults(&node), "gpu1 xid-48 reset");

    append(&node, format!("3,1,0,-;{}\n", lines[2]));
    wait_for_faults(&node, "gpu1 xid-48 reset; gpu2 xid-48 reset");
    node.ok("devagent forget gpu1; devagent forget gpu2");
    drop(agent);
    let agent = node.serve();
    assert_eq!(faults(&node), "");

    drop(agent);
    node.write("root/proc/sys/kernel/random/boot_id", "next");
    node.write(LOG, format!("3,0,0,-;{}\n", lines[0]));
    let _agent = node.serve();
    assert_eq!(faults(&node), "gpu0 xid-48 reset");
}

#[test]
fn the_same_xid_counts_again_straight_after_forget() {
    let (node, _agent) = serve("h100", "health.repeats = 0");
    let line = format!("3,1,0,-;{}\n", xid(&node, "gpu0", "119, timeout"));
    for _ in 0..3 {
        append(&node, &line);
        wait_for_faults(&node, "gpu0 xid-119 reset");
        node.ok("devagent forget gpu0");
    }
}

#[test]
fn a_file_is_followed_however_it_is_written() {
    let (node, _agent) = serve("h100", "");
    let line = |gpu: &str| record(&xid(&node, gpu, "48, DBE"));
    let expect = |gpu: &str| {
        wait_for_faults(&node, &format!("{gpu} xid-48 reset"));
        node.ok(&format!("devagent forget {gpu}"));
    };

    let halved = line("gpu0");
    append(&node, &halved[..30]);
    node.wait_for_a_round();
    append(&node, &halved[30..]);
    expect("gpu0");

    fs::write(node.path(LOG), line("gpu1")).unwrap();
    expect("gpu1");
    node.write(LOG, line("gpu2"));
    expect("gpu2");
    node.write(LOG, node.read(LOG) + &line("gpu3"));
    expect("gpu3");

    node.ok(&format!("rm {LOG}; mkfifo {LOG}"));
    for gpu in ["gpu4", "gpu5"] {
        append(&node, line(gpu));
        expect(gpu);
    }
}

#[test]
fn a_recording_never_follows_a_link_to_another_log() {
    let mut node = Node::new("h100");
    node.write("elsewhere", record(&xid(&node, "gpu0", "48, DBE")));
    node.ok(&format!("ln -s $PWD/elsewhere {LOG}"));
    let _agent = node.serve();

    node.write("fresh", record(&xid(&node, "gpu1", "13, error")));
    node.ok(&format!("mv fresh {LOG}"));
    wait_for_history(&node, "XID 13");
    assert!(!node.ok("devagent history").contains("XID 48"));
    assert_eq!(problems(&node), 0);
}

#[test]
fn floods_hide_no_fault_and_leave_few_records() {
    let (node, _agent) = serve("h100", "");
    let unrelated = record("audit: type=1400 apparmor=\"ALLOWED\"");
    let notice = record(&xid(&node, "gpu0", "13, pid=7, name=a, error"));
    let fault = record(&xid(&node, "gpu1", "119, timeout"));
    append(&node, [unrelated, notice, fault].concat().repeat(10_000));
    log(&node, &xid(&node, "gpu2", "48, DBE"));

    wait_for_faults(&node, "gpu1 xid-119 reset; gpu2 xid-48 reset");
    wait_for_history(&node, "XID 48");
    assert!(node.ok("devagent history").lines().count() < 30);
}

#[test]
fn a_fatal_pcie_error_lasts_until_it_is_recovered() {
    let (node, _agent) = serve("h100", FAST);
    let error = |name: &str, severity: &str| {
        let gpu = pci(&node, name);
        let text = format!("nvidia {gpu}: PCIe Bus Error: severity={severity}, type=Link");
        log(&node, &text);
    };
    let on_port = |name: &str, message: &str| {
        let port = port_above(&node, name);
        log(&node, &format!("pcieport {port}: {message}"));
    };

    error("gpu0", "Correctable");
    error("gpu1", "Uncorrectable (Non-Fatal)");
    on_port("gpu1", "AER: device recovery failed");
    error("gpu2", "Uncorrectable (Fatal)");
    wait_for_faults(&node, "gpu2 pcie-fatal reboot");
    assert_eq!(node.device("gpu0")["warnings"], json!([]));
    assert_eq!(column(&node.device("gpu1")["warnings"], "code"), ["errors"]);

    on_port("gpu2", "AER: device recovery successful");
    on_port("gpu3", "pciehp: Slot(4): Link Down");
    wait_for_faults(&node, "gpu3 pcie-link-down inspect");
    on_port("gpu3", "pciehp: Slot(4): Link Up");
    wait_for_faults(&node, "");
}

#[test]
fn a_reset_that_ended_while_the_agent_was_down_is_only_a_notice() {
    let (mut node, agent) = serve("mi300x", "");
    let [first, second] = ["gpu0", "gpu1"].map(|name| pci(&node, name));
    drop(agent);
    for (gpu, message) in [
        (&first, "GPU reset begin!"),
        (&second, "GPU reset begin!"),
        (&first, "GPU reset(1) succeeded!"),
    ] {
        log(&node, &format!("amdgpu {gpu}: amdgpu: {message}"));
    }

    node.configure(FAST);
    let _agent = node.serve();
    assert_eq!(faults(&node), "gpu1 resetting wait");
    log(&node, &format!("amdgpu {second}: GPU reset(1) succeeded!"));
    wait_for_faults(&node, "");
}

#[test]
fn a_neuron_user_can_print_no_fault() {
    let (node, _agent) = serve("trn3", "health.poll = '1h'");
    let error = |number: u32| {
        format!("NEURON_HW_ERR=HBM_UNCORRECTABLE_ERROR nd-id={number} action=TERMINATE_INSTANCE")
    };
    let efa = |name: &str| format!("efa {} {name}: Admin queue is closed", pci(&node, name));

    // A kernel's log names the devices of its drivers' records from the boot on.
    log(
        &node,
        "pci 0000:00:00.0: enabled\n DEVICE=+pci:0000:00:00.0",
    );
    log(&node, &efa("rdmap16s25"));
    log(&node, &error(2));
    wait_for_history(&node, "uncorrectable memory error");
    assert_eq!(faults(&node), "");

    let counter = "root/sys/class/neuron_device/neuron3/stats/hardware/mem_ecc_uncorrected";
    node.write(counter, "1");
    log(&node, &error(3));
    wait_for_text("neuron3 ecc replace", || faults(&node));

    let device = pci(&node, "rdmap16s26");
    log(
        &node,
        &format!("{}\n DEVICE=+pci:{device}", efa("rdmap16s26")),
    );
    wait_for_text("rdmap16s26 firmware reboot", || faults(&node));
}

#[test]
fn the_log_decides_an_xids_severity_and_the_site_has_the_last_word() {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.configure("[health]\nrecovery = '1h'\nxid = { 74 = 'ignore', 94 = 'latched' }\n");
    let _agent = node.serve();
    node.wait_until("gpu6", "healthy");
    let from_nvml = |event: &str| {
        node.write("nvml/xid", event);
        wait_for(false, || node.path("nvml/xid").exists());
    };

    from_nvml("0 145 -1");
    wait_for_faults(&node, "gpu0 xid-145 wait");
    node.ok("devagent forget gpu0");

    log(&node, &xid(&node, "gpu0", "74, NVLink"));
    wait_for_history(&node, "XID 74");
    from_nvml("0 149 -1");
    from_nvml("1 48 -1");
    log(&node, &xid(&node, "gpu1", "48, DBE"));
    log(
        &node,
        &xid(&node, "gpu2", "149, NETIR Fatal XC0 i0 Link 01 (0x1)"),
    );
    log(
        &node,
        "NVRM: Xid (PCI:0000:b4:00 GPU-I:09): 94, pid=7, Contained",
    );

    wait_for_history(&node, "XID 48");
    wait_for_faults(
        &node,
        "gpu1 xid-48 reset; gpu2 xid-149 reset; gpu5 xid-94 reset",
    );
}

#[test]
fn a_log_that_cannot_be_read_is_a_problem_until_it_can() {
    let mut node = Node::new("h100");
    let line = xid(&node, "gpu0", "48, DBE");
    node.write(LOG, "");
    node.use_socket();
    // Without these two capabilities, root obeys a file's mode too.
    let without_override = match node.ok("id -u").as_str() {
        "0" => "setpriv --bounding-set -dac_override,-dac_read_search",
        _ => "",
    };
    let agent = node.spawn(&format!(
        "chmod 200 {LOG}; exec {without_override} devagent serve --state-dir state"
    ));
    agent.wait_to_say(" serving ");
    assert_eq!(problems(&node), 1);
    assert_has(&node.run("devagent doctor").stdout, &["kmsg", "CAP_SYSLOG"]);

    node.configure("health.kernel_log = false");
    wait_for(0, || problems(&node));
    node.configure("");
    wait_for(1, || problems(&node));

    node.ok(&format!("chmod 600 {LOG}"));
    wait_for(0, || problems(&node));
    log(&node, &line);
    wait_for_faults(&node, "gpu0 xid-48 reset");
}
