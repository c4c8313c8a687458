//! What the hooks fetch from the controller of a large cluster.

use devagent_tests::*;

use crate::machines::Machines;
use crate::report::row;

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
