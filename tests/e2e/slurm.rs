//! Real Slurm, fed with nothing but the two exports and the hooks.

use devagent_tests::*;
use itertools::Itertools;

use crate::mpi::with_mpi;

/// Starts Slurm for the node's machine, which then has the CPUs of that machine.
pub fn start(node: &Node, constrain: bool) -> Option<Rig<'_>> {
    start_with(node, constrain, "")
}

/// Like [`start`], but first runs `edit`, a line that may change `root/etc/slurm/gres.conf` and
/// `node.conf`, which is the end of slurm.conf.
pub fn start_with<'a>(node: &'a Node, constrain: bool, edit: &str) -> Option<Rig<'a>> {
    if !can_run("slurm") {
        return None;
    }
    let shape = node.json("devagent ls --json")["node"].clone();
    let (sockets, cores) = (
        shape["sockets"].as_u64().unwrap(),
        shape["cores"].as_u64().unwrap(),
    );
    let cpus = format!(
        "pack:{sockets} [numa] core:{} pu:2(indexes=2*{cores}:1*2)",
        cores / sockets
    );
    node.ok(
        "mkdir -p root/etc/slurm; devagent export gres -o root/etc/slurm/gres.conf; \
         devagent export slurm-node --node-name n1 >node.conf",
    );
    install_hooks(node);
    node.ok(edit);

    let variables = format!(
        "HWLOC_SYNTHETIC='{cpus}' RIG_CONSTRAIN={}",
        if constrain { "yes" } else { "no" }
    );
    let (rig, state) = Rig::up_with(
        "slurm",
        node,
        &variables,
        "root/etc/slurm/gres.conf node.conf",
    );
    assert_has(&state, &["n1 idle none"]);
    Some(rig)
}

/// Installs the shipped hooks for the binary under test, and names them in `node.conf`.
fn install_hooks(node: &Node) {
    // A hook starts with hardly any variables.
    let variables = node
        .variables
        .iter()
        .filter(|(name, _)| name.starts_with("DEVAGENT_") || *name == "NVML_STAND_IN")
        .map(|(name, value)| format!("{name}={value}"))
        .join(" ");
    for hook in ["prolog", "epilog", "task-prolog", "health-check"] {
        let shipped =
            std::fs::read_to_string(checkout().join("packaging/slurm").join(hook)).unwrap();
        node.write(
            hook,
            shipped.replace(
                "/usr/bin/devagent",
                &format!("/usr/bin/env {variables} {}", binary().display()),
            ),
        );
    }
    node.ok("sed \"s,/usr/share/devagent/slurm,$PWD,; \
             s/Interval=30/Interval=1/\" $CHECKOUT/packaging/slurm/slurm.conf >>node.conf");
}

pub fn state(rig: &Rig<'_>) -> String {
    rig.ok("sinfo --noheader --format '%t %E'")
}

/// Runs two jobs at once, and returns what each printed.
fn two_jobs(rig: &Rig<'_>, gres: &str, script: &str) -> [String; 2] {
    let jobs = [(); 2].map(|()| {
        rig.spawn(&format!(
            "srun -c2 --gres={gres} bash -ec '{script}; echo started; \
             until [ -e done ]; do sleep 0.1; done'"
        ))
    });
    for job in &jobs {
        job.wait_to_say("started");
    }
    rig.node.write("done", "");
    let outputs = jobs.map(|job| {
        job.wait()
            .ok()
            .trim_end_matches("started")
            .trim()
            .to_owned()
    });
    rig.ok("rm done");
    outputs
}

/// Checks that two jobs get disjoint devices, and that each one's variables select the devices that
/// Slurm gave it. Returns for each job the value of `variable` and the names of its devices.
pub fn check_jobs(rig: &Rig<'_>, gres: &str, variable: &str) -> [String; 2] {
    let kind = "$(devagent ls --json | sed -n \"s/.*.kind.: .\\([a-z]*\\).*/\\1/p\" | head -n 1)";
    let outputs = two_jobs(
        rig,
        gres,
        &format!("echo ${{{variable}:-unset}}; devagent alloc --json --dry-run {kind}:all"),
    );

    let mut ids = Vec::new();
    let jobs = outputs.each_ref().map(|output| {
        let (value, grant) = output.split_once('\n').unwrap();
        let grant: Value = serde_json::from_str(grant).unwrap();
        ids.extend(column(&grant["devices"], "id"));
        format!("{value} {}", names(&grant))
    });

    let count: usize = gres.rsplit(':').next().unwrap().parse().unwrap();
    assert_eq!(ids.iter().unique().count(), 2 * count, "{outputs:?}");
    jobs
}

pub fn check_drain(rig: &Rig<'_>, fault: &str, reason: &str, repair: &str) {
    rig.ok(fault);
    wait_for(true, || state(rig).starts_with("drain devagent: "));
    assert_has(&state(rig), &[reason]);
    rig.ok(repair);
    if !rig.node.path("agent.sock").exists() {
        let check = rig.ok("SLURMD_NODENAME=n1 devagent slurm health-check");
        assert_has(&check, &["no agent is running, so n1 stays drained"]);
        // A check that began before the repair may drain the node once more.
        wait_for(true, || {
            rig.run("scontrol update nodename=n1 state=resume");
            rig.run("srun --immediate=3 true").status == 0
        });
    }
    // Slurm 25.11 keeps the reason until the next job.
    wait_for("idle", || rig.ok("sinfo --noheader --format %t"));
}

#[test]
#[ignore = "needs a rig"]
fn gaudi_runs_on_stock_slurm() {
    let node = Node::new("hl205");
    let Some(rig) = start(&node, true) else {
        return;
    };
    let advice = rig.run("devagent doctor").stdout;
    assert_eq!(
        advice.contains("does not isolate `npu`"),
        rig.ok("slurmd -V").contains(" 22."),
        "{advice}"
    );
    let jobs = check_jobs(&rig, "npu:hl205:2", "HABANA_VISIBLE_MODULES");
    for (modules, cards) in jobs.iter().filter_map(|job| job.split_once(' ')) {
        assert_eq!(
            modules,
            cards
                .split(' ')
                .map(|card| node.device(card)["module_id"].to_string())
                .sorted()
                .join(",")
        );
    }
    assert_eq!(
        rig.ok("srun --gres=npu:1 devagent export docker-args | \
                grep -o /dev/accel/accel[0-9]:/ | wc -l"),
        "1"
    );
    rig.fails("devagent alloc habana", 3, &["only inside a job"]);
    rig.fails(
        "srun --gres=npu:1 devagent alloc habana:2",
        3,
        &["habana:2"],
    );

    let status = "root/sys/class/accel/accel3/status";
    // None of these is a reason to drain.
    rig.ok(&format!(
        "echo 1: DOWN >root/sys/class/infiniband/mlx5_0/ports/1/state; \
         echo In reset after device release >{status}; echo >{}",
        status.replace('3', "4")
    ));
    assert_has(
        &rig.ok("SLURMD_NODENAME=n1 devagent slurm health-check --dry-run"),
        &["the devices are well"],
    );
    check_drain(
        &rig,
        &format!("echo Malfunction >{status}"),
        "accel3 unhealthy: the driver reports: malfunction",
        &format!("echo Operational >{status}"),
    );
    check_drain(
        &rig,
        "printf '[[devices]]\\nmatch = \"rdma\"\\nrequired = true' >config.toml",
        "port 1 is DOWN",
        ": >config.toml",
    );

    rig.ok(&format!(
        "scontrol update nodename=n1 state=drain reason=upgrade; echo Malfunction >{status}"
    ));
    rig.ok(&format!(
        "export SLURMD_NODENAME=n1; devagent slurm health-check; \
         echo Operational >{status}; devagent slurm health-check"
    ));
    assert_eq!(state(&rig), "drain upgrade");
}

#[test]
#[ignore = "needs a rig"]
fn neuron_is_isolated_under_the_name_gpu() {
    for constrain in [true, false] {
        let node = Node::new("trn1.32xlarge");
        node.configure("[[devices]]\nmatch = 'npu'\ngres_name = 'gpu'\n");
        let Some(rig) = start(&node, constrain) else {
            return;
        };
        for job in check_jobs(&rig, "gpu:trainium1:1", "NEURON_RT_VISIBLE_CORES") {
            // Under a cgroup the runtime can open only the job's own cores, so it needs no list.
            let first = 2 * job.split("neuron").nth(1).unwrap().parse::<u32>().unwrap();
            let cores = if constrain {
                "unset ".to_owned()
            } else {
                format!("{first},{} ", first + 1)
            };
            assert!(job.starts_with(&cores), "{job}");
        }
        // A step has its own share, whatever its batch script had.
        let cores = "echo ${NEURON_RT_VISIBLE_CORES:-unset}";
        node.write("cores", format!("#!/bin/sh\n{cores}\n"));
        let steps = "./cores; srun -n1 --gres=gpu:1 ./cores; srun -n1 --gres=none ./cores";
        let lists = rig.ok(&format!(
            "sbatch --quiet --wait -o steps --gres=gpu:4 --wrap '{steps}'; \
             grep -v break.the.grouping.rule steps"
        ));
        let width = |list: &str| {
            if list == "unset" {
                0
            } else {
                list.split(',').count()
            }
        };
        assert_eq!(
            lists.lines().map(width).collect_vec(),
            if constrain { [0, 0, 0] } else { [8, 2, 0] },
            "{lists}"
        );
        let ecc = "root/sys/class/neuron_device/neuron3/stats/hardware/sram_ecc_uncorrected";
        check_drain(
            &rig,
            &format!("echo 1 >{ecc}"),
            "neuron3 unhealthy: ECC",
            &format!("echo 0 >{ecc}"),
        );
    }
}

#[test]
#[ignore = "needs a rig"]
fn nvidia_jobs_steps_and_mpi_ranks_keep_to_their_gpus() {
    let Some(mut node) = with_mpi(Node::new("h100")) else {
        return;
    };
    node.use_socket();
    let Some(rig) = start(&node, true) else {
        return;
    };
    let _agent = rig.serve("");
    assert!(
        check_jobs(&rig, "gpu:h100:2", "CUDA_VISIBLE_DEVICES")
            .iter()
            .all(|job| job.starts_with("0,1 "))
    );

    let devices = |report: String| {
        report
            .split_whitespace()
            .filter(|word| word.starts_with("devices="))
            .unique()
            .count()
    };
    let report = "devagent run --report gpu:1";
    assert_eq!(
        devices(rig.ok(&format!("srun -n4 --gres=gpu:4 {report}"))),
        4
    );
    assert_eq!(
        devices(rig.ok(&format!("srun -n2 --gpus-per-task=1 {report} -- sleep 1"))),
        2
    );
    for (mpirun, launcher) in [
        ("mpirun.openmpi --bind-to none", "launcher=openmpi"),
        ("mpirun.mpich", "launcher=hydra"),
        ("mpirun.openmpi --bind-to none -n 1 srun", "launcher=slurm"),
    ] {
        let output = rig.ok(&format!(
            "sbatch --quiet --wait -o ranks -n3 --gres=gpu:3 --wrap '{mpirun} -n 3 {report}' || \
             cat ranks >&2; cat ranks"
        ));
        assert_eq!(
            (output.matches(launcher).count(), devices(output.clone())),
            (3, 3),
            "{output}"
        );
    }
    check_drain(
        &rig,
        "devagent cordon gpu2 --reason 'fan \"2\" [left]'",
        "gpu2 cordoned: fan 2 (left)",
        "devagent uncordon gpu2",
    );
}

#[test]
#[ignore = "needs a rig"]
fn amd_jobs_and_overlapping_steps_need_no_agent() {
    let node = Node::new("mi300x");
    let Some(rig) = start(&node, false) else {
        return;
    };
    let jobs = check_jobs(&rig, "gpu:mi300x:2", "ROCR_VISIBLE_DEVICES");
    assert_ne!(jobs[0].split(' ').next(), jobs[1].split(' ').next());

    node.write(
        "rank",
        "#!/bin/sh\necho $ROCR_VISIBLE_DEVICES >>used; \
         until [ $(wc -l <used) = 6 ]; do sleep 0.1; done\n",
    );
    rig.ok(
        "sbatch --wait -n2 --gres=gpu:2 --wrap 'for i in 1 2 3; do srun --overlap \
         -n2 devagent run gpu:1 --shared=3 --wait -- ./rank & done; wait'",
    );
    assert_eq!(
        node.read("used")
            .lines()
            .counts()
            .into_values()
            .collect_vec(),
        [3, 3]
    );
    check_drain(
        &rig,
        "mv root/dev/dri/renderD128 .",
        "renderD128 is missing",
        "mv renderD128 root/dev/dri/",
    );
}

#[test]
fn slurmd_can_wait_for_the_nodes() {
    let node = Node::new("hl205");
    node.ok(
        "mkdir -p root/etc/slurm; devagent export gres -o root/etc/slurm/gres.conf; \
         mv root/dev/accel/accel3 .",
    );
    node.fails(
        "devagent slurm wait --timeout 10ms",
        1,
        &["still missing", "/dev/accel/accel3"],
    );
    let wait = node.spawn("devagent slurm wait");
    wait.wait_to_say("waiting for /dev/accel/accel3");
    node.ok("mv accel3 root/dev/accel/");
    wait.wait().ok();
}

#[test]
#[ignore = "needs a rig"]
fn slurm_keeps_groups_for_jobs_of_one_size_and_tells_the_others() {
    let as_gpu = "[[devices]]\nmatch = 'npu'\ngres_name = 'gpu'";
    for (machine, config, gres, request) in [
        ("trn1.32xlarge", "", "npu:4", "neuron:4"),
        ("hl205", "", "npu:2", "habana:2"),
        ("gaudi3", as_gpu, "gpu:4", "habana:4"),
    ] {
        let node = Node::new(machine);
        node.configure(config);
        let Some(rig) = start(&node, true) else {
            return;
        };
        let name = &gres[..3];
        let check = |cores: &str| {
            let output = rig.ok(&format!(
                "srun {cores} --gres={gres} devagent alloc --dry-run {request}"
            ));
            assert!(
                output.contains("an aligned group") && !output.contains("warning"),
                "{machine} {cores}: {output}"
            );
        };
        // The second of these has cores on both sockets.
        check("-c2");
        check("--exclusive");
        let first = rig.spawn(&format!(
            "srun -c2 --gres={gres} sh -c 'echo started; sleep 600'"
        ));
        first.wait_to_say("started");
        check("-c2");
        assert_has(
            &rig.ok(&format!("srun -c2 --gres={name}:3 true")),
            &["break the grouping rule"],
        );

        if gres != "gpu:4" {
            let single = rig.spawn(&format!(
                "srun -c2 --gres={name}:1 sh -c 'echo started; sleep 600'"
            ));
            single.wait_to_say("started");
            assert_has(
                &rig.ok(&format!("srun -c2 --gres={gres} true")),
                &["warning: Slurm's choice", "aligned group"],
            );
        }
    }
}

#[test]
#[ignore = "needs a rig"]
fn a_job_holds_its_devices_from_start_to_end() {
    for (demo, gres) in [("h100", "gpu:2"), ("hl205", "npu:2")] {
        let mut node = Node::new(demo);
        node.use_socket();
        node.admit_nobody();
        let Some(rig) = start(&node, false) else {
            return;
        };
        let _agent = rig.serve("");
        let held_by = |job: &str| {
            let devices = rig.json("devagent ls --json")["devices"].clone();
            devices
                .as_array()
                .unwrap()
                .iter()
                .filter(|device| device["holders"][0]["id"] == job)
                .count()
        };
        let batch = rig.ok(&format!(
            "nobody sbatch --parsable -J train -o /dev/null --gres={gres} --wrap 'sleep 600'"
        ));
        wait_for(2, || held_by(&batch));
        // An allocation that runs no step.
        let bare = rig.ok(&format!(
            "salloc --no-shell --gres={gres} 2>&1 | sed -n 's/.*Granted job allocation //p'"
        ));
        wait_for(2, || held_by(&bare));
        assert_has(
            &rig.ok("devagent ls --wide"),
            &[&format!("nobody:job {batch}")],
        );
        assert_has(
            node.http().get("/metrics").as_str().unwrap(),
            &[&format!("user=\"nobody\",job_id=\"{batch}\"")],
        );
        rig.ok(&format!("scancel {batch}"));
        wait_for(0, || held_by(&batch));
        assert_eq!(
            column(
                &crate::history::events(&rig, &format!("--job {batch}")),
                "type"
            ),
            ["held", "released"]
        );
        assert_has(
            &rig.ok(&format!("devagent history --job {batch}")),
            &["(train) of nobody"],
        );
    }
}
