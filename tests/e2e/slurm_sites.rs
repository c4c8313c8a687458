//! Real Slurm as sites have it: their own files, mixed nodes, mistakes and size.

use devagent_tests::*;
use itertools::Itertools;

use crate::slurm::{check_drain, start, start_with, state};

const GRES: &str = "root/etc/slurm/gres.conf";
const VISIBLE: &str = "printenv CUDA_VISIBLE_DEVICES";

fn uuid(node: &Node, name: &str) -> String {
    node.device(name)["uuid"].as_str().unwrap().to_owned()
}

#[test]
fn an_export_keeps_a_sites_lines_and_comments() {
    let node = Node::demo("h100");
    let own = node.ok("devagent export gres");
    for theirs in [
        "Name = gpu Type = h100 \\ \r\n File = /dev/nvidia[0-15]".to_owned(),
        format!("{own}\nName=shard Count=32"),
    ] {
        node.write("gres.conf", &theirs);
        node.fails(
            "devagent export gres -o gres.conf",
            1,
            &["is left as it is", "--force"],
        );
        assert_eq!(node.read("gres.conf"), theirs);
    }
    node.write(
        "gres.conf",
        format!("# rack 4\n{}", own.lines().next().unwrap()),
    );
    node.ok("devagent export gres -o gres.conf; devagent export gres -o gres.conf --check");
    assert_eq!(node.read("gres.conf"), format!("# rack 4\n{own}\n"));
}

#[test]
fn slurmd_need_not_wait_for_a_file_that_it_will_make() {
    let node = Node::new("hl205");
    node.ok("devagent slurm wait; mv root/dev/accel/accel3 .");
    node.fails(
        "devagent slurm wait --timeout 10ms",
        1,
        &["the device files of accel3"],
    );
}

#[test]
fn the_prolog_fails_no_task() {
    let node = Node::new("hl205");
    node.ok(&format!(
        "mkdir -p root/etc/slurm; devagent export gres -o {GRES}"
    ));
    assert_eq!(node.ok("devagent slurm task-prolog"), "");
    node.write("bin/scontrol", "#!/bin/sh\nexec sleep 600\n");
    assert_has(
        &node.ok("SLURM_JOB_ID=1 devagent slurm task-prolog"),
        &["print devagent: warning: the devices of Slurm job 1 are unknown"],
    );
    assert_has(
        &node.ok("SLURM_JOB_ID=1 DEVAGENT_ROOT=nowhere devagent slurm task-prolog"),
        &["print devagent: warning:", "nowhere"],
    );
}

#[test]
#[ignore = "needs a rig"]
fn a_sites_own_file_works_with_odd_minors_and_no_cgroups_or_prolog() {
    let node = Node::new("h100");
    assert_ne!(node.device("gpu0")["nodes"][0], "/dev/nvidia0");
    let edit = format!(
        "echo 'name = gpu type = h100 file = /dev/nvidia[0-7]' >{GRES}; \
         sed -i /^TaskProlog/d node.conf"
    );
    let Some(rig) = start_with(&node, false, &edit) else {
        return;
    };
    let job = format!("srun --gres=gpu:1 sh -c '{VISIBLE}; devagent run gpu -- {VISIBLE}'");
    assert_eq!(rig.ok(&job), format!("0\n{}", uuid(&node, "gpu0")));
}

#[test]
#[ignore = "needs a rig"]
fn a_mig_job_gets_its_uuid_and_a_dropped_variable_loses_no_job() {
    let mut node = Node::new("a100-mig");
    node.use_socket();
    node.admit_nobody();
    let wanted = uuid(&node, "gpu4");
    for constrain in [false, true] {
        node.ok("rm -rf root/etc/slurm agent.sock state");
        let Some(rig) = start(&node, constrain) else {
            return;
        };
        let _agent = rig.serve("");
        let srun = "nobody srun --chdir $PWD --gres=gpu:a100_2g.10gb:1";
        assert_eq!(rig.ok(&format!("{srun} {VISIBLE}")), wanted);
        // All seven include the partitions, which this job has not named.
        assert_has(
            &rig.ok("srun --gres=gpu:7 true"),
            &["has got partitions of GPUs", "--gres=gpu:a100:N"],
        );
        // As Flux does for the programs that it starts.
        node.write(
            "bare",
            format!(
                "#!/bin/bash\n\
                 (unset ${{!SLURM@}} CUDA_VISIBLE_DEVICES; devagent run gpu -- {VISIBLE})\n"
            ),
        );
        assert_eq!(rig.ok(&format!("{srun} ./bare")), wanted);
    }
}

#[test]
#[ignore = "needs a rig"]
fn each_task_of_an_array_gets_only_its_own() {
    let node = Node::new("hl205");
    let Some(rig) = start(&node, false) else {
        return;
    };
    node.write(
        "task",
        "#!/bin/sh\necho $HABANA_VISIBLE_MODULES >>used; \
         until [ $(wc -l <used) -ge $1 ]; do sleep 0.1; done\n",
    );
    rig.ok("sbatch --wait -a 0-3 -c2 --gres=npu:2 task 4");
    let used = node.read("used");
    assert!(
        used.lines().all(|line| line.split(',').count() == 2),
        "{used}"
    );
    assert_eq!(used.trim().split([',', '\n']).unique().count(), 8, "{used}");
}

#[test]
#[ignore = "needs a rig"]
fn a_typo_in_the_config_ends_no_task() {
    let node = Node::new("hl205");
    let Some(rig) = start(&node, false) else {
        return;
    };
    node.configure("[helth]");
    assert_eq!(
        rig.ok("srun echo cpu; srun --no-allocate -w n1 echo bare"),
        "cpu\nbare"
    );
    assert_has(
        &rig.ok("srun --gres=npu:1 env"),
        &[
            "warning:",
            "did you mean \"health\"",
            "HABANA_VISIBLE_MODULES=",
        ],
    );
}

#[test]
#[ignore = "needs a rig"]
fn the_hooks_follow_the_agents_config_and_mostly_ask_nothing() {
    let mut node = Node::new("hl205");
    node.use_socket();
    let Some(rig) = start(&node, true) else {
        return;
    };
    node.write(
        "agent.toml",
        format!(
            "{FAST}[slurm]\ngres_conf = '{}'\n[[devices]]\nmatch = 'rdma'\nrequired = true\n",
            node.path("opt/gres.conf").display()
        ),
    );
    rig.ok(&format!(
        "mkdir opt; mv {GRES} opt/; : >/etc/slurm/gres.conf"
    ));
    let _agent = rig.serve("--config agent.toml");
    let port = "root/sys/class/infiniband/mlx5_0/ports/1/state";
    check_drain(
        &rig,
        &format!("echo 1: DOWN >{port}"),
        "mlx5_0 unhealthy",
        &format!("echo 4: ACTIVE >{port}"),
    );
    check_drain(
        &rig,
        "mv root/dev/accel/accel3 .",
        "accel3",
        "mv accel3 root/dev/accel/",
    );
    let asked = || rig.ok("sdiag | grep -o 'REQUEST_NODE_INFO.* count:[0-9]*' || true");
    rig.ok("SLURMD_NODENAME=n1 devagent slurm health-check");
    let before = asked();
    rig.ok("for i in 1 2 3; do SLURMD_NODENAME=n1 devagent slurm health-check; done");
    assert_eq!(asked(), before);
}

#[test]
#[ignore = "needs a rig"]
fn unlike_nodes_make_one_cluster() {
    let node = Node::new("h100");
    let others = ["mi300x", "gaudi2"].map(|demo| {
        let export = format!("devagent --demo {demo} export --node-name {demo}");
        format!(
            "{export} slurm-node | sed '2s/$/ NodeAddr=127.0.0.3/' >>node.conf; \
             {export} gres --prefix >>{GRES}"
        )
    });
    let edit = format!(
        "devagent export gres --prefix --node-name n1 >all; mv all {GRES}; {}",
        others.join("; ")
    );
    let Some(rig) = start_with(&node, true, &edit) else {
        return;
    };
    assert_eq!(
        rig.ok("srun --gres=gpu:2 --constraint 'nvidia&infiniband' printenv SLURMD_NODENAME"),
        "n1"
    );
    for (name, gres) in [("mi300x", "gpu:mi300x:8"), ("gaudi2", "npu:hl225:8")] {
        assert_has(&rig.ok(&format!("sinfo -h -n {name} -o '%G %f'")), &[gres]);
        assert_has(
            &rig.ok(&format!("slurmd -G -N {name} 2>&1")),
            &[&format!("Gres Name={}", &gres[..3])],
        );
    }
}

#[test]
#[ignore = "needs a rig"]
fn no_hook_fetches_the_table_of_all_nodes() {
    let node = Node::new("hl205");
    let Some(rig) = start(&node, false) else {
        return;
    };
    // Each of these but the last stands for a hook, and the last shows that the count sees such a
    // fetch.
    let fetches = |line: &str| {
        let count = rig.ok(&format!(
            "sdiag --reset >/dev/null; {line} >/dev/null; \
             sdiag | grep -c 'REQUEST_NODE_INFO ' || true"
        ));
        count.parse::<u32>().unwrap()
    };
    assert_eq!(
        fetches("SLURMD_NODENAME=n1 devagent slurm health-check --dry-run"),
        0
    );
    let job = rig.ok("sbatch --parsable --gres=npu:2 --wrap 'sleep 600'");
    wait_for("RUNNING", || rig.ok("squeue -h -o %T"));
    assert_eq!(
        fetches(&format!(
            "SLURM_JOB_ID={job} SLURMD_NODENAME=n1 devagent slurm task-prolog | grep HABANA"
        )),
        0
    );
    assert_eq!(fetches("scontrol show node n1"), 1);
    assert!(state(&rig).starts_with("mix"));
}
