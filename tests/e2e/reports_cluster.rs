//! Job reports on real Slurm with accounting: two nodes, each with an agent, and a login node with
//! none.

use devagent_tests::*;
use itertools::Itertools;

use crate::readings::EAGER;

const NODES: [&str; 2] = ["n1", "n2"];
/// Waits in a job until the test lets it end.
const WAIT: &str = "until [ -e done ]; do sleep 0.1; done";

/// Both nodes have four GPUs. Those of n1 are 90% busy, and those of n2 idle.
fn prepare() -> Node {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.ok("touch nvml/whole; mkdir -p root/etc/slurm; mkdir -m 755 shared");
    node.ok("devagent export gres | sed 's/ Cores=[^ ]*//' >root/etc/slurm/gres.conf");
    node.configure(&format!(
        "jobs.reports = {:?}\n{EAGER}",
        node.path("shared")
    ));
    node.admit_nobody();

    let mut conf =
        "GresTypes=gpu\nAccountingStorageTRES=gres/gpu\nPrologFlags=contain\n".to_owned();
    conf += &format!("Epilog={}\n", node.path("epilog").display());
    for name in NODES {
        node.ok(&format!(
            "cp -a root root-{name}; cp -a nvml nvml-{name}; \
             echo {name} >root-{name}/proc/sys/kernel/hostname"
        ));
        let line = node.ok(&format!("devagent export slurm-node --node-name {name}"));
        let (_, gres) = line.split_once(" Gres=").unwrap();
        conf += &format!("NodeName={name} CPUs=8 Gres={gres}\n");
    }
    node.write("nodes.conf", conf);
    node.ok("for gpu in 0 1 2 3; do echo 90 >nvml-n1/busy$gpu; done");

    let shipped = node.ok("cat $CHECKOUT/packaging/slurm/epilog");
    let folder = node.ok("pwd");
    let program = format!(
        "DEVAGENT_SOCKET={folder}/$SLURMD_NODENAME.sock 2>>{folder}/warnings {folder}/bin/devagent"
    );
    node.write("epilog", shipped.replace("/usr/bin/devagent", &program));

    // Lines run on the login node, which has no devices.
    node.variables.remove("DEVAGENT_ROOT");
    node
}

fn start(node: &Node) -> Option<(Rig<'_>, [Background; 2])> {
    if !can_run("slurm-cluster") {
        return None;
    }
    let arguments = "root/etc/slurm/gres.conf nodes.conf";
    let (rig, state) = Rig::up_with("slurm-cluster", node, "", arguments);
    assert_has(&state, &["n1 idle", "n2 idle"]);
    rig.ok("sacctmgr -i add account wide,array,again");
    rig.ok("sacctmgr -i add user root account=wide,array,again");
    // The controller hears of them a moment later. It has root's own account already.
    wait_for(4, || {
        let known = rig.ok("scontrol show assoc_mgr flags=assoc");
        known.matches("UserName=root").count()
    });

    let agents = NODES.map(|name| {
        let agent = rig.spawn(&format!(
            "NVML_STAND_IN=$PWD/nvml-{name} exec /run/rig/on {name} \
             devagent --root root-{name} --socket {name}.sock serve --state-dir state-{name}"
        ));
        agent.wait_to_say(" serving ");
        agent
    });
    Some((rig, agents))
}

/// Submits a job that waits, and returns its id.
fn submit(rig: &Rig<'_>, options: &str) -> String {
    rig.ok(&format!(
        "rm -f done; sbatch --parsable -o /dev/null {options} --wrap '{WAIT}'"
    ))
}

/// Waits until a node's agent has watched the job's last run for so many seconds.
fn wait_for_seconds(rig: &Rig<'_>, name: &str, job: &str, seconds: f64) {
    wait_for(true, || {
        let output = rig.run(&format!("devagent --socket {name}.sock job {job} --json"));
        let report: Value = serde_json::from_str(&output.stdout).unwrap_or_default();
        report["running"] == true && report["seconds"].as_f64() > Some(seconds)
    });
}

/// Returns once the jobs' epilogs have ended.
fn finish(rig: &Rig<'_>) {
    rig.node.write("done", "");
    wait_for("", || rig.ok("squeue --noheader"));
}

/// Slurm's own count for an account, once it has recorded the ends of so many runs.
fn gpu_seconds_in_sacct(rig: &Rig<'_>, account: &str, runs: usize) -> f64 {
    let sacct = format!("sacct -aXnPD -A {account} -o state,elapsedraw,alloctres");
    wait_for(runs, || {
        let lines = rig.ok(&sacct);
        lines
            .lines()
            .filter(|line| line.starts_with(['C', 'R']) && !line.starts_with("RUN"))
            .count()
    });

    let mut total = 0.0;
    for line in rig.ok(&sacct).lines() {
        let (_, seconds, resources) = line.split('|').collect_tuple().unwrap();
        let gpus = resources
            .split(',')
            .find_map(|item| item.strip_prefix("gres/gpu="));
        total += seconds.parse::<f64>().unwrap() * gpus.unwrap().parse::<f64>().unwrap();
    }
    total
}

fn seconds(row: &Value, field: &str) -> f64 {
    row[field].as_f64().unwrap() * 3600.0
}

#[test]
#[ignore = "needs a rig"]
fn the_device_hours_are_those_of_sacct() {
    let node = prepare();
    let Some((rig, _agents)) = start(&node) else {
        return;
    };
    let wide = submit(&rig, "-A wide -N2 --gres=gpu:2");
    let array = submit(&rig, "-A array -w n2 --gres=gpu:1 --array=1-2");
    let task = format!("{array}_1");
    wait_for_seconds(&rig, "n2", &task, 20.0);
    finish(&rig);

    // The epilog has waited for the reports, so nothing here has to.
    let job = rig.json(&format!("nobody devagent job {wide} --json"));
    assert_eq!(column(&job["devices"], "node"), ["n1", "n1", "n2", "n2"]);
    assert_eq!(
        column(&job["devices"], "mean_busy"),
        ["0.9", "0.9", "0.0", "0.0"]
    );
    let tasks = rig.json(&format!("devagent job {array} --json"));
    assert_eq!(
        column(&tasks["devices"], "job"),
        [task, format!("{array}_2")]
    );
    assert_eq!(node.read("warnings"), "");

    let usage = rig.json("devagent usage --by account --json");
    for (account, runs, gpus, busy_share) in [("wide", 1, 4.0, 0.45), ("array", 2, 2.0, 0.0)] {
        let mut rows = usage["rows"].as_array().unwrap().iter();
        let row = rows.find(|row| row["name"] == account).unwrap();
        let held = seconds(row, "held_hours");
        // Slurm counts whole seconds, and from before the job's first process.
        let expected = gpu_seconds_in_sacct(&rig, account, runs);
        assert!((held - expected).abs() < 3.0 * gpus, "{row}: {expected}");

        let (busy, idle) = (seconds(row, "busy_hours"), seconds(row, "idle_hours"));
        assert!((busy / (busy + idle) - busy_share).abs() < 0.05, "{row}");
    }
    assert_eq!(rig.ok("sacct -aXnP -o admincomment").trim(), "");
}

#[test]
#[ignore = "needs a rig"]
fn a_requeued_job_has_each_of_its_runs() {
    let node = prepare();
    let Some((rig, _agents)) = start(&node) else {
        return;
    };
    let job = submit(&rig, "-A again -w n1 --gres=gpu:1");
    wait_for_seconds(&rig, "n1", &job, 5.0);
    rig.ok(&format!("scontrol requeue {job}"));
    wait_for("PENDING", || rig.ok("squeue --noheader --format %T"));
    rig.ok(&format!("scontrol update jobid={job} starttime=now"));
    wait_for_seconds(&rig, "n1", &job, 12.0);
    finish(&rig);

    let report = rig.json(&format!("devagent job {job} --json"));
    assert_eq!(column(&report["devices"], "run"), ["0", "1"]);
    let held = seconds(&rig.json("devagent usage --json")["rows"][0], "held_hours");
    let expected = gpu_seconds_in_sacct(&rig, "again", 2);
    assert!(
        (held - expected).abs() < 5.0,
        "{held} s, and not {expected}"
    );
}

#[test]
#[ignore = "needs a rig"]
fn a_full_or_hung_disk_fails_no_job_and_loses_no_report() {
    let node = prepare();
    let Some((rig, _agents)) = start(&node) else {
        return;
    };
    let full = "mount -t tmpfs -o size=4k,mode=755 full shared; fallocate -l 4k shared/.filling";
    for (mount, finding) in [
        (full, "No space left"),
        (Rig::HANG_SHARED, "does not answer"),
    ] {
        let disk = rig.spawn(&format!("{mount}; echo mounted; exec sleep 600"));
        disk.wait_to_say("mounted");
        let job = submit(&rig, "-w n1 --gres=gpu:1");
        wait_for_seconds(&rig, "n1", &job, 0.0);
        finish(&rig);

        assert_has(
            &rig.ok(&format!("scontrol show job {job}")),
            &["JobState=COMPLETED"],
        );
        assert_eq!(rig.ok("sinfo --noheader --format %T"), "idle");
        assert_has(
            &rig.ok("cat warnings; rm warnings"),
            &["will write it later"],
        );
        // The node's own agent still tells of the job.
        rig.ok(&format!("devagent --socket n1.sock job {job}"));
        wait_for_text(finding, || {
            let doctor = rig.run("devagent --root root-n1 --socket n1.sock doctor --json");
            doctor.stdout
        });

        drop(disk);
        rig.ok("umount --lazy --no-canonicalize $PWD/shared");
        wait_for(0, || rig.run(&format!("devagent job {job}")).status);
    }
}
