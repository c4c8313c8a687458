//! What the hooks fetch from the controller of a large cluster, and how soon a fault drains a node.

use std::fs::OpenOptions;
use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use devagent_tests::*;

use crate::machines::Machines;
use crate::report::{row, row_under};
use crate::timing::time;

const LIMIT_BYTES: u64 = 100_000;

/// The node has Gaudi cards and no device cgroup, so only the controller knows a job's devices.
pub fn hooks(_: &Machines) {
    if !can_run("slurm") {
        return;
    }

    let node = Node::new("hl205");
    node.ok("mkdir -p root/etc/slurm; devagent export gres -o root/etc/slurm/gres.conf");
    node.ok("devagent export slurm-node --node-name n1 >node.conf");
    node.ok(
        "echo 'NodeName=c[00001-10000] NodeAddr=198.18.[0-39].[1-250] CPUs=96 \
         Gres=npu:hl205:8 State=DOWN' >>node.conf",
    );
    let (rig, _) = Rig::up_with(
        "slurm",
        &node,
        "RIG_CONSTRAIN=no",
        "root/etc/slurm/gres.conf node.conf",
    );
    let job = rig.ok("sbatch --parsable -w n1 --gres=npu:2 --wrap 'sleep 600'");
    wait_for("RUNNING", || rig.ok("squeue -h -o %T"));

    let prolog = format!("SLURM_JOB_ID={job} devagent slurm task-prolog | grep HABANA");
    for (what, line) in [
        ("The first health check", "devagent slurm health-check"),
        ("The next health check", "devagent slurm health-check"),
        ("The task prolog of a job with Gaudi cards", &prolog),
    ] {
        let bytes = traffic_bytes(&rig, line);
        row(
            &format!("{what}, among 10,000 Slurm nodes"),
            "under 100 kB",
            format!("{:.1} kB", bytes as f64 / 1e3),
            bytes < LIMIT_BYTES,
        );
    }

    let kilobytes = traffic_bytes(&rig, "scontrol show node n1") / 1000;
    eprintln!("For comparison, `scontrol show node n1` moves {kilobytes} kB");
}

/// No health check runs, so each drain is the agent's.
pub fn drain(_: &Machines) {
    if !can_run("slurm") {
        return;
    }

    let mut node = Node::new("h100");
    node.use_socket();
    node.configure("[health]\nrepeats = 0\n");
    node.write("root/dev/kmsg", "");
    node.ok("mkdir -p root/etc/slurm; devagent export gres -o root/etc/slurm/gres.conf");
    node.ok("devagent export slurm-node --node-name n1 >node.conf");
    let (rig, _) = Rig::up_with("slurm", &node, "", "root/etc/slurm/gres.conf node.conf");

    // The agent finds this scontrol first. It notes the time at which the real one has ended.
    let scontrol = rig.ok("command -v scontrol");
    node.write(
        "bin/scontrol",
        format!(
            "#!/bin/sh\n{scontrol} \"$@\" || exit\n\
             case $* in *state=drain*) date +%s%N >drained;; esac\n"
        ),
    );
    let _agent = rig.serve("");

    let mut slowest = Duration::ZERO;
    for number in 0..8 {
        slowest = slowest.max(time_to_drain(&rig, number));
        if number < 7 {
            rig.ok(&format!("rm drained; devagent forget gpu{number}"));
            wait_for("idle", || rig.ok("sinfo --noheader --format %t"));
        }
    }
    row_under(
        "From an Xid in the kernel's log to the Slurm node's drain, slowest of 8",
        Duration::from_secs(1),
        slowest,
    );

    rig.ok("kill -STOP $(<agent.pid)");
    let taken = time(|| {
        rig.ok("SLURM_JOB_ID=1 devagent slurm prolog");
    });
    row_under(
        "The prolog, with an agent that hangs",
        Duration::from_secs(2),
        taken,
    );
}

/// Has the GPU of this number fall off the bus.
fn time_to_drain(rig: &Rig<'_>, number: u32) -> Duration {
    let gpu = rig.node.device(&format!("gpu{number}"));
    let (card, _) = gpu["pci"].as_str().unwrap().split_once('.').unwrap();
    let record =
        format!("3,{number},0,-;NVRM: Xid (PCI:{card}): 79, GPU has fallen off the bus.\n");
    let log = rig.node.path("root/dev/kmsg");
    let mut log = OpenOptions::new().append(true).open(log).unwrap();

    let start = SystemTime::now();
    log.write_all(record.as_bytes()).unwrap();
    wait_for(true, || rig.node.read("drained").ends_with('\n'));
    let drained = Duration::from_nanos(rig.node.read("drained").trim().parse().unwrap());
    (UNIX_EPOCH + drained).duration_since(start).unwrap()
}

/// Runs a line, and returns the bytes that went over the network meanwhile.
fn traffic_bytes(rig: &Rig<'_>, line: &str) -> u64 {
    // The rig has a network of its own, so its loopback interface counts only Slurm's traffic.
    let counter = "awk '$1 == \"lo:\" { print $2 }' /proc/net/dev";
    let bytes = rig.ok(&format!(
        "export SLURMD_NODENAME=n1; before=$({counter}); {line} >/dev/null; \
         echo $(($({counter}) - before))"
    ));
    bytes.parse().unwrap()
}
