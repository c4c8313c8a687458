//! What becomes of a Slurm node and its jobs when a device fails.

use devagent_tests::*;
use itertools::Itertools;
use rustix::process::Signal;

use crate::slurm::start_with;

const GRES: &str = "root/etc/slurm/gres.conf";
const NO_HEALTH_CHECK: &str = "sed -i /^HealthCheck/d node.conf";
const NOT_YOUR_ERROR: &str = "This is not an error in your job";

/// A node with four whole GPUs, whose XIDs come from the stand-in for NVML.
fn gpu_node() -> Node {
    let node = node_with_partitions();
    node.write("nvml/whole", "");
    node
}

/// A node whose last card is divided into gpu3-6.
fn node_with_partitions() -> Node {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.use_socket();
    node.admit_nobody();
    node.ok("mkdir -m 1777 out");
    node
}

/// Starts Slurm with no health check. Each of the prologs waits for as long as the file `hold-HOOK`
/// exists, and makes `HOOK-JOB` meanwhile. No hook runs for another node than n1.
fn start<'a>(node: &'a Node, edit: &str) -> Option<Rig<'a>> {
    let folder = node.path("out");
    let folder = folder.display();
    let mut edits = vec![NO_HEALTH_CHECK.to_owned()];
    for hook in ["prolog", "task-prolog"] {
        node.write(
            &format!("before-{hook}"),
            format!(
                "[ $SLURMD_NODENAME = n1 ] || exit 0\n\
                 while [ -e {folder}/hold-{hook} ]; do\n\
                 : >>{folder}/{hook}-$SLURM_JOB_ID; /bin/sleep 0.05\n\
                 done\n"
            ),
        );
        edits.push(format!("sed -i '1r before-{hook}' {hook}"));
    }
    edits.push(edit.to_owned());
    start_with(node, true, &edits.join("; "))
}

/// Starts an agent, and waits until it has heard from NVML.
fn serve(rig: &Rig<'_>) -> Background {
    let agent = rig.serve("");
    wait_for(false, || {
        let devices = rig.node.devices();
        devices
            .iter()
            .any(|device| device["health"]["awaits_first_answer"] == true)
    });
    agent
}

fn xid(node: &Node, gpu: u32, number: u32) {
    node.write("nvml/xid", format!("{gpu} {number} -1"));
    wait_for(false, || node.path("nvml/xid").exists());
}

/// Has a GPU fall off the bus.
fn lose(node: &Node, gpu: u32) {
    xid(node, gpu, 79);
    node.wait_until(&format!("gpu{gpu}"), "unhealthy");
}

/// The state and the reason of n1.
fn state(rig: &Rig<'_>) -> String {
    rig.ok("sinfo --noheader --nodes n1 --format '%t %E'")
}

/// Waits until this many jobs are held up in a hook.
fn wait_in(node: &Node, hook: &str, count: usize) {
    wait_for(count.to_string(), || {
        node.ok(&format!("find out -name '{hook}-*' | wc -l"))
    });
}

/// Submits a batch job. Returns its id and the number of its GPU.
fn submit(rig: &Rig<'_>, options: &str, script: &str) -> (String, u32) {
    let job = rig.ok(&format!(
        "nobody sbatch --parsable -o out/%j --gres=gpu:1 {options} --wrap '{script}'"
    ));
    let gpu = gpu_of(rig.node, &job);
    (job, gpu)
}

/// Waits until the agent knows a job's GPU, and returns its number.
fn gpu_of(node: &Node, job: &str) -> u32 {
    let mut gpu = None;
    wait_for(true, || {
        let devices = node.devices();
        gpu = devices
            .iter()
            .position(|device| device["holders"][0]["id"] == job);
        gpu.is_some()
    });
    gpu.unwrap().try_into().unwrap()
}

/// A job's state and its restarts, as in `PENDING 1`.
fn job_state(rig: &Rig<'_>, job: &str) -> String {
    rig.ok(&format!(
        "squeue --noheader --states all --jobs {job} --Format State,RestartCnt | xargs"
    ))
}

#[test]
fn no_failure_of_the_prologs_own_fails_a_job() {
    let mut node = Node::new("hl205");
    node.configure(FAST);
    node.ok(&format!(
        "mkdir -p root/etc/slurm; devagent export gres -o {GRES}"
    ));
    for program in ["scontrol", "sinfo", "squeue", "scancel"] {
        node.write(&format!("bin/{program}"), "#!/bin/sh\nexec sleep 600\n");
    }
    let check = |node: &Node, variables: &str, warning: &str| {
        let output = node.run(&format!("{variables} devagent slurm prolog"));
        assert_eq!(output.status, 0, "{output}");
        assert_has(&output.stderr, &["lets the job pass", warning]);
    };
    check(&node, "", "names no job");
    check(&node, "SLURM_JOB_ID=1", "needs the agent");

    let agent = node.serve();
    assert_eq!(node.run("SLURM_JOB_ID=1 devagent slurm prolog").stderr, "");

    node.write("root/sys/class/accel/accel3/status", "Malfunction");
    node.wait_until("accel3", "unhealthy");
    node.configure("[helth]");
    check(&node, "SLURM_JOB_ID=1", "");

    agent.signal(Signal::STOP);
    check(&node, "SLURM_JOB_ID=1", "");
    drop(agent);
    check(&node, "SLURM_JOB_ID=1", "");
}

#[test]
fn doctor_misses_the_prolog() {
    let node = Node::new("h100");
    node.ok(&format!(
        "mkdir -p root/etc/slurm; devagent export gres -o {GRES}"
    ));
    node.write("root/etc/slurm/slurm.conf", "TaskProlog=/site/task\n");
    assert_has(&node.run("devagent doctor").stdout, &["has no Prolog"]);

    node.ok("cat $CHECKOUT/packaging/slurm/slurm.conf >root/etc/slurm/slurm.conf");
    assert!(!node.run("devagent doctor").stdout.contains("has no Prolog"));
}

#[test]
#[ignore = "needs a rig"]
fn a_dead_gpu_costs_one_job_of_a_full_queue() {
    let node = gpu_node();
    let second_node = "sed -n 's/^NodeName=n1\\(.*\\)/NodeName=n2\\1 NodeHostname=n1 Port=6819 \
                       State=DRAIN/p' node.conf >n2.conf; cat n2.conf >>node.conf";
    let Some(rig) = start(&node, second_node) else {
        return;
    };
    let _agent = serve(&rig);
    let (victim, gpu) = submit(
        &rig,
        "",
        "until grep -q devagent out/$SLURM_JOB_ID; do sleep 0.05; done; exit 1",
    );
    assert_eq!(gpu, 0);

    // Three of the jobs have their GPUs before the faults, and so race the drain.
    rig.ok("touch out/hold-prolog; for i in $(seq 40); do \
            nobody sbatch -Q -o /dev/null --gres=gpu:1 \
            --wrap 'echo $SLURM_JOB_ID $SLURMD_NODENAME:$SLURM_JOB_GPUS >>out/started'; done");
    wait_in(&node, "prolog", 3);
    lose(&node, 1);
    wait_for_text("devagent: gpu1 unhealthy", || state(&rig));
    lose(&node, 0);
    rig.ok("rm out/hold-prolog");

    wait_for("FAILED 0", || job_state(&rig, &victim));
    assert_has(
        &node.read(&format!("out/{victim}")),
        &["n1, gpu0: XID 79", NOT_YOUR_ERROR, "Run it again"],
    );
    wait_for_text("drain devagent: gpu0, gpu1 unhealthy", || state(&rig));
    let waiting = rig.ok("squeue --noheader --Format State,RestartCnt,Reason | tr -s ' '");
    assert_eq!(waiting.matches("PENDING 0").count(), 37, "{waiting}");
    assert_eq!(waiting.matches("PENDING 1").count(), 1, "{waiting}");
    assert!(!waiting.to_lowercase().contains("held"), "{waiting}");

    // The file's name keeps the agent from taking this slurmd for its own.
    let _slurmd = rig.spawn(
        "export \"$(grep -z ^HWLOC /proc/$(</run/rig/slurmd.pid)/environ | tr -d '\\0')\"; \
         cp $(command -v slurmd) slurmd-n2; exec -a slurmd ./slurmd-n2 -D -N n2",
    );
    wait_for_text("SlurmdStartTime=2", || rig.ok("scontrol show node n2"));
    rig.ok("scontrol update nodename=n2 state=resume; \
            scontrol update jobid=$(squeue -h -O JobID,RestartCnt | awk '$2 { print $1 }') \
            starttime=now");
    wait_for("40", || rig.ok("squeue --noheader --states cd | wc -l"));

    let started = node.read("out/started");
    let (jobs, gpus): (Vec<_>, Vec<_>) = started
        .lines()
        .filter_map(|line| line.split_once(' '))
        .unzip();
    assert_eq!((jobs.len(), jobs.iter().unique().count()), (40, 40));
    let on_first_node = gpus.into_iter().filter(|gpu| gpu.starts_with("n1"));
    assert_eq!(on_first_node.sorted().collect_vec(), ["n1:2", "n1:3"]);
    assert_has(&state(&rig), &["drain devagent: gpu0, gpu1 unhealthy"]);
}

/// Gives every GPU a job that waits in a hook, and then has all of them fail.
fn check_jobs_that_race(edit: &str, hook: &str) {
    let node = gpu_node();
    let Some(rig) = start(&node, edit) else {
        return;
    };
    let _agent = serve(&rig);

    node.write(&format!("out/hold-{hook}"), "");
    let program = "--gres=gpu:1 --wrap 'touch out/started'";
    let sbatch = "nobody sbatch --parsable -o out/%N-%3j";
    let plain = rig.ok(&format!("{sbatch} {program}"));
    let fixed = rig.ok(&format!("{sbatch} --no-requeue {program}"));
    let task = rig.ok(&format!("{sbatch} --array=7 {program}"));
    let srun = rig.spawn("nobody srun --gres=gpu:1 touch out/started");
    wait_in(&node, hook, 4);
    for gpu in 0..4 {
        lose(&node, gpu);
    }
    rig.ok(&format!("rm out/hold-{hook}"));

    let told = [NOT_YOUR_ERROR, "XID 79", "cannot be requeued"];
    let srun = srun.wait();
    assert_ne!(srun.status, 0, "{srun}");
    assert_has(&srun.to_string(), &told);

    wait_for_text("drain devagent: gpu0-3 unhealthy", || state(&rig));
    assert_has(&node.read(&format!("out/n1-{fixed:0>3}")), &told);
    assert_eq!(node.ok(&format!("stat -c %U out/n1-{fixed:0>3}")), "nobody");
    for job in [plain, task] {
        wait_for("PENDING 1", || job_state(&rig, &job));
    }
    assert!(!rig.ok("squeue -h -o %r").to_lowercase().contains("held"));
    assert!(!node.path("out/started").exists());
}

#[test]
#[ignore = "needs a rig"]
fn the_prolog_requeues_or_tells_every_kind_of_job() {
    check_jobs_that_race("true", "prolog");
    check_jobs_that_race("sed -i /^PrologFlags/d node.conf", "prolog");
}

#[test]
#[ignore = "needs a rig"]
fn the_task_prolog_catches_a_fault_that_comes_after_the_prolog() {
    check_jobs_that_race("true", "task-prolog");
}

#[test]
#[ignore = "needs a rig"]
fn the_prolog_requeues_only_the_task_of_an_array_that_has_the_faulty_partition() {
    let node = node_with_partitions();
    let Some(rig) = start(&node, "true") else {
        return;
    };
    let _agent = serve(&rig);

    // The last task has the array's own number.
    rig.ok(
        "touch out/hold-prolog; sbatch -o /dev/null --array=0-1 --gres=gpu:a100_1g.5gb:1 \
            --wrap 'echo $SLURM_ARRAY_TASK_ID >>out/started'",
    );
    wait_in(&node, "prolog", 2);
    node.write("nvml/xid", "3 95 10");
    node.wait_until("gpu6", "unhealthy");
    rig.ok("rm out/hold-prolog");

    wait_for("COMPLETED 0", || job_state(&rig, "1_0"));
    wait_for("PENDING 1", || job_state(&rig, "1_1"));
    assert_eq!(node.read("out/started"), "0\n");
}

#[test]
#[ignore = "needs a rig"]
fn jobs_that_share_a_gpu_are_told_or_requeued() {
    let node = gpu_node();
    node.configure(
        "[[devices]]\nmatch = 'gpu1'\nslots = 2\n[[devices]]\nmatch = 'gpu3'\nslots = 2",
    );
    let Some(rig) = start(&node, "true") else {
        return;
    };
    let _agent = serve(&rig);

    let sbatch = "sbatch --parsable -o out/%j --gres=shard:1 --wrap 'touch out/$SLURM_JOB_ID.started; \
                  sleep 600'";
    let running = rig.ok(sbatch);
    wait_for(running.as_str(), || {
        node.device("gpu1")["holders"][0]["id"].clone()
    });
    node.write("out/hold-prolog", "");
    let others = [(); 3].map(|()| rig.ok(sbatch));
    wait_in(&node, "prolog", 3);
    lose(&node, 1);
    rig.ok("rm out/hold-prolog");

    wait_for_text(NOT_YOUR_ERROR, || node.read(&format!("out/{running}")));
    wait_for("PENDING 1, RUNNING 0, RUNNING 0", || {
        others
            .iter()
            .map(|job| job_state(&rig, job))
            .sorted()
            .join(", ")
    });
    wait_for("3", || node.ok("ls out/*.started | wc -l"));
}

#[test]
#[ignore = "needs a rig"]
fn the_agent_alone_drains_tells_once_and_resumes() {
    let node = gpu_node();
    let Some(rig) = start(&node, "true") else {
        return;
    };
    let agent = serve(&rig);
    let (first, first_gpu) = submit(&rig, "", "sleep 600");
    let (second, second_gpu) = submit(&rig, "", "sleep 600");
    let messages = |job: &str| {
        let output = node.read(&format!("out/{job}"));
        output.matches(NOT_YOUR_ERROR).count()
    };

    // This is the application's own error.
    xid(&node, second_gpu, 13);
    rig.ok("kill -STOP $(</run/rig/slurmctld.pid)");
    lose(&node, first_gpu);
    rig.ok("kill -CONT $(</run/rig/slurmctld.pid)");
    wait_for(
        format!("drng devagent: gpu{first_gpu} unhealthy: XID 79: fallen off the bus"),
        || state(&rig),
    );
    wait_for(1, || messages(&first));
    assert_eq!(messages(&second), 0);
    assert_has(
        &rig.ok("SLURMD_NODENAME=n1 devagent slurm health-check"),
        &["already drained"],
    );

    drop(agent);
    let _agent = serve(&rig);
    lose(&node, second_gpu);
    wait_for(1, || messages(&second));
    assert_eq!(messages(&first), 1);
    assert_eq!(job_state(&rig, &first), "RUNNING 0");

    rig.ok(&format!(
        "devagent forget gpu{first_gpu}; devagent forget gpu{second_gpu}"
    ));
    wait_for("mix", || rig.ok("sinfo --noheader --format %t"));

    rig.ok("scontrol update nodename=n1 state=drain reason=upgrade");
    lose(&node, first_gpu);
    wait_for(2, || messages(&first));
    assert_eq!(state(&rig), "drng upgrade");
}

#[test]
#[ignore = "needs a rig"]
fn a_victim_is_requeued_once_even_if_it_has_just_died() {
    let node = gpu_node();
    node.configure("[slurm]\nrequeue_on_fault = true\n");
    let Some(rig) = start(&node, "echo AuthInfo=cred_expire=10 >>node.conf") else {
        return;
    };
    let _agent = serve(&rig);
    let (running, running_gpu) = submit(&rig, "--open-mode=append", "sleep 600");
    let until_end = "until [ -e out/end ]; do sleep 0.05; done";
    let (failed, failed_gpu) = submit(&rig, "", &format!("{until_end}; exit 1"));
    let (done, done_gpu) = submit(&rig, "", until_end);

    node.write("out/end", "");
    wait_for("FAILED 0", || job_state(&rig, &failed));
    wait_for("COMPLETED 0", || job_state(&rig, &done));
    for gpu in [done_gpu, failed_gpu, running_gpu] {
        lose(&node, gpu);
    }
    wait_for("PENDING 1", || job_state(&rig, &failed));
    wait_for("PENDING 1", || job_state(&rig, &running));
    assert_eq!(job_state(&rig, &done), "COMPLETED 0");
    let output = || node.read(&format!("out/{running}"));
    assert_has(&output(), &["XID 79", "is being requeued"]);

    rig.ok(&format!(
        "scancel {failed}; for gpu in 0 1 2 3; do devagent forget gpu$gpu; done"
    ));
    lose(&node, gpu_of(&node, &running));
    wait_for_text("Run it again", output);
    assert_eq!(job_state(&rig, &running), "RUNNING 1");
}

#[test]
#[ignore = "needs a rig"]
fn a_link_that_stays_down_drains_the_node_until_it_is_forgotten() {
    let mut node = Node::new("h100");
    node.use_socket();
    node.configure(FAST);
    let port = |name: &str| format!("root/sys/class/infiniband/{name}/ports/1");
    node.write(&format!("{}/state", port("mlx5_1")), "1: DOWN");
    let Some(rig) = start(&node, "true") else {
        return;
    };
    let agent = rig.serve("");
    let check = || rig.ok("SLURMD_NODENAME=n1 devagent slurm health-check");

    node.write(&format!("{}/state", port("mlx5_0")), "1: DOWN");
    node.wait_until("mlx5_0", "unhealthy");
    assert_has(&check(), &["the devices are well"]);
    wait_for_text("drain devagent: mlx5_0 unhealthy", || state(&rig));
    assert!(!state(&rig).contains("mlx5_1"));

    drop(agent);
    node.write("root/proc/sys/kernel/random/boot_id", "another");
    let _agent = rig.serve("");
    assert_has(&check(), &["already drained"]);

    rig.ok("devagent forget mlx5_0");
    wait_for("idle", || rig.ok("sinfo --noheader --format %t"));
}
