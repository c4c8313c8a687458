//! `devagent ticket`.

use devagent_tests::*;

/// Writes a ticket and unpacks it into `out/`, with its snapshot in `out/root/`.
fn unpack(node: &Node, arguments: &str) -> String {
    let said = node.run(&format!("devagent ticket {arguments} -o ticket.tar.gz"));
    assert_eq!(said.status, 0, "{said}");
    node.ok(
        "rm -rf out; mkdir -p out/root; tar -xzf ticket.tar.gz -C out --strip-components 1
         tar -xzf out/snapshot.tar.gz -C out/root",
    );
    said.stderr
}

#[test]
fn a_ticket_has_the_faults_line_after_a_reboot_and_names_no_user() {
    let mut node = Node::new("h100");
    node.configure("[[tests]]\nname = 'burn'\nmatch = 'gpu'\nrun = ['/bin/false']\n");
    node.write("root/dev/kmsg", "");
    node.ok("cp /bin/sleep bin/secret-job");
    let agent = node.serve();
    let gpu = node.device("gpu3");
    let slot = gpu["pci"].as_str().unwrap().trim_end_matches(".0");

    let holder = node.spawn("exec devagent run gpu3 --note secret-note -- secret-job 600");
    wait_for(1, || node.leases().len());
    node.ok(&format!(
        "echo '3,1,5000000,-;NVRM: Xid (PCI:{slot}): 48, pid=7, name=a, secret-job, \
         An uncorrectable double bit error' >>root/dev/kmsg"
    ));
    node.wait_until("gpu3", "unhealthy");
    drop(holder);
    wait_for(0, || node.leases().len());
    node.ok("devagent cordon gpu3 --reason 'secret-user complains'");
    assert_eq!(node.run("devagent test gpu3").status, 1);

    drop(agent);
    node.write("root/dev/kmsg", "");
    let _agent = node.serve();
    unpack(&node, "gpu3");
    assert_has(
        &node.read("out/summary.txt"),
        &[
            gpu["uuid"].as_str().unwrap(),
            gpu["driver_version"].as_str().unwrap(),
            "xid-48",
            "[5.000000] NVRM: Xid",
            "name=(removed), An uncorrectable double bit error",
            "failed burn",
        ],
    );
    assert_eq!(node.run("grep -rE 'secret|by root' out").stdout, "");

    let replay =
        node.json("DEVAGENT_SOCKET=none devagent --root out/snapshot.tar.gz ls gpu3 --json");
    assert_eq!(replay["devices"][0]["usable"], false);

    unpack(&node, "gpu2");
    assert!(!node.read("out/summary.txt").contains("Xid"));
}

#[test]
fn the_snapshot_has_no_process_and_a_ticket_needs_no_agent() {
    let node = Node::new("mi300x");
    let serial = "root/sys/bus/pci/devices/0000:18:00.0/serial_number";
    node.write(serial, "692251001124\n");
    let id = node.device("gpu0")["numbers"]["kfd_gpu_id"].clone();
    node.write(
        "root/proc/4242/status",
        "Name:\tsecret-job\nUid:\t7 7 7 7\n",
    );
    node.write(
        &format!("root/sys/class/kfd/kfd/proc/4242/vram_{id}"),
        "4096\n",
    );
    node.write(
        "root/sys/class/kfd/kfd/proc/4242/queues/0/gpuid",
        format!("{id}\n"),
    );
    node.ok("devagent snapshot whole.tar.gz; tar -xzOf whole.tar.gz | grep -a secret-job");

    assert_has(&unpack(&node, "gpu0"), &["the ticket lacks the history"]);
    assert_eq!(node.run("grep -r secret out").stdout, "");
    assert_has(&node.read("out/summary.txt"), &["serial 692251001124"]);
}

#[test]
fn a_vendors_report_that_hangs_is_ended_and_what_it_wrote_is_kept() {
    let node = Node::new("h100");
    let said = unpack(&node, "gpu0 --vendor-report");
    assert_has(&said, &["lacks the report of nvidia-bug-report.sh"]);

    node.write(
        "bin/nvidia-bug-report.sh",
        "#!/bin/sh\necho half >nvidia-bug-report.log.gz; sleep 600\n",
    );
    let said = unpack(&node, "gpu0 --vendor-report=3s");
    assert_has(&said, &["it did not end within 3s"]);
    assert_eq!(node.read("out/vendor/nvidia-bug-report.log.gz"), "half\n");
}
