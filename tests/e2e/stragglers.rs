//! `export report --readings`, and the straggler that `fleet` finds in it.

use devagent_tests::*;

use crate::slurm::start;

const READ: &str = "devagent export report --readings";

/// A node with four GPUs at work, of which gpu2 is too hot.
fn with_hot_gpu() -> Node {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.write("nvml/whole", "");
    for gpu in 0..4 {
        node.write(&format!("nvml/busy{gpu}"), "97");
        node.write(&format!("nvml/limit{gpu}"), "250");
    }
    node.write("nvml/slower2", "500");
    node.write("nvml/throttle2", "32");
    node
}

#[test]
fn a_hot_gpu_is_named_with_the_drivers_reason() {
    let mut node = with_hot_gpu();
    let remark = "gpu2 clock 910 MHz, usually 1410 MHz; its driver slows it (thermal, at";
    let output = node.fails(
        &format!("{READ} | tee report | devagent fleet --check"),
        1,
        &[],
    );
    assert_has(&output.stdout, &[remark, "1 straggling"]);
    assert_eq!(
        node.json("devagent fleet --json report")["stragglers"][0]["readings"],
        json!([{"reading": "clock_mhz", "value": 910.0, "usual": 1410.0}])
    );
    assert_has(&node.read("report"), &[r#""power_limit":"250 W""#]);
    node.ok("devagent export report | devagent fleet --check");

    let _agent = node.serve();
    wait_for_text("gpu2 clock 910 MHz", || {
        node.ok(&format!("{READ} | devagent fleet"))
    });
}

#[test]
fn a_job_reads_only_its_own_gpus() {
    let node = with_hot_gpu();
    let report = node.json(&format!("PBS_JOBID=7 CUDA_VISIBLE_DEVICES=0,1 {READ}"));
    assert_eq!(column(&report["readings"], "device"), ["gpu0", "gpu1"]);
    assert_eq!(column(&report["readings"], "job"), ["7", "7"]);
}

#[test]
fn a_nic_that_carries_nothing_is_named() {
    let node = Node::new("h100");
    // Each port but one counts a word for each nanosecond.
    node.write(
        "traffic.py",
        "import os, time\n\
         while True:\n\
         \x20   for nic in range(8):\n\
         \x20       folder = f'root/sys/class/infiniband/mlx5_{nic}/ports/1/counters'\n\
         \x20       os.makedirs(folder, exist_ok=True)\n\
         \x20       for name in 'port_xmit_data', 'port_rcv_data':\n\
         \x20           with open('count', 'w') as file:\n\
         \x20               print(0 if nic == 5 else time.monotonic_ns(), file=file)\n\
         \x20           os.replace('count', f'{folder}/{name}')\n\
         \x20   print('counting', flush=True)\n\
         \x20   time.sleep(0.02)\n",
    );
    let traffic = node.spawn("exec python3 traffic.py");
    traffic.wait_to_say("counting");

    let screen = node.ok(&format!("{READ} | devagent fleet"));
    assert_has(&screen, &["mlx5_5 traffic 0.00 Gb/s, usually"]);
}

#[test]
#[ignore = "needs a rig"]
fn a_jobs_own_user_finds_its_straggler_through_srun() {
    let mut node = with_hot_gpu();
    node.use_socket();
    node.admit_nobody();
    node.ok("chmod 777 nvml; echo 0 >nvml/busy3");
    let Some(rig) = start(&node, true) else {
        return;
    };
    let agent = rig.serve("");

    let job = rig.ok("nobody sbatch --parsable -o /dev/null --gres=gpu:3 --wrap 'srun sleep 300'");
    wait_for_text("sleep", || rig.ok("squeue --steps --noheader --format %j"));
    let line =
        format!("nobody srun --overlap --jobid {job} {READ} | tee report | nobody devagent fleet");
    let remark = format!("gpu2 in job {job}: clock 910 MHz, usually 1410 MHz");

    assert_has(&rig.ok(&line), &[&remark, "1 group: 1 straggling"]);
    assert_eq!(
        column(&node.json("cat report")["readings"], "device"),
        ["gpu0", "gpu1", "gpu2"]
    );

    drop(agent);
    rig.ok("kill $(cat agent.pid) || true; rm -f agent.sock nvml/pid nvml/sampled*");
    assert_has(&rig.ok(&line), &[&remark]);
}
