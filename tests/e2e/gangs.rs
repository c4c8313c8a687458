//! The devices that a job's ranks get, one by one and as a gang.

use devagent_tests::*;
use itertools::Itertools;

use crate::launchers::open_mpi;

pub fn variable(holder: &Background, name: &str) -> String {
    holder
        .stdout()
        .lines()
        .find_map(|line| line.strip_prefix(&format!("{name}=")))
        .unwrap_or_default()
        .to_owned()
}

/// Makes the devices at the addresses `apart` local to this process's last CPU, and all others to
/// its first. Returns the process's CPU list, its first CPU and its last. The test is skipped if it
/// has only one.
pub fn divide_cpus(node: &Node, apart: &str) -> Option<[String; 3]> {
    let own = node.ok("sed -n 's/^Cpus_allowed_list:\\s*//p' /proc/self/status");
    let (first, last) = (
        own.split([',', '-']).next().unwrap(),
        own.rsplit([',', '-']).next().unwrap(),
    );
    if first == last {
        skip("this process has only one CPU");
        return None;
    }
    node.ok(&format!(
        "cd root/sys/bus/pci/devices; echo {first} | tee */local_cpulist; \
         echo {last} | tee {apart}/local_cpulist"
    ));
    Some([&own, first, last].map(str::to_owned))
}

#[test]
fn two_jobs_cannot_hold_half_each() {
    let node = Node::demo("h100");
    let first = node.hold(&open_mpi("a", 3, 6), "gpu");
    node.fails(
        &format!("env {} devagent run gpu -- true", open_mpi("b", 0, 6)),
        125,
        &["there is room for 2 now"],
    );
    let peers = [0, 1, 2, 4, 5].map(|rank| node.hold(&open_mpi("a", rank, 6), "gpu"));
    assert_eq!(
        peers
            .iter()
            .chain([&first])
            .map(|rank| variable(rank, "CUDA_VISIBLE_DEVICES"))
            .unique()
            .count(),
        6
    );
    drop((first, peers));
    // Devices that no rank has claimed return with the gang's last lease.
    node.ok(&format!(
        "env {} devagent run gpu -- true",
        open_mpi("b", 0, 6)
    ));
    assert_eq!(node.leases().len(), 0);
}

#[test]
fn more_ranks_than_devices_need_sharing() {
    let node = Node::demo("h100");
    node.fails(
        &format!("env {} devagent run gpu -- true", open_mpi("a", 0, 9)),
        125,
        &["9 ranks", "room for 8", "--shared"],
    );
    let _rank = node.hold(&open_mpi("a", 0, 16), "--shared gpu");
    assert!(
        node.devices()
            .iter()
            .take(8)
            .all(|gpu| gpu["holders"].as_array().unwrap().len() == 2)
    );
}

#[test]
fn sharing_ranks_part_where_the_load_allows() {
    let node = Node::demo("h100");
    node.alloc("--shared gpu1");
    let ranks = [0, 1].map(|rank| {
        node.hold(
            &format!("CUDA_VISIBLE_DEVICES=0,1 {}", open_mpi("a", rank, 2)),
            "--shared gpu",
        )
    });
    assert_eq!(
        ranks
            .iter()
            .map(|rank| variable(rank, "CUDA_VISIBLE_DEVICES"))
            .unique()
            .count(),
        2
    );
}

#[test]
fn a_sharing_job_keeps_together_and_in_order_whoever_has_the_turn() {
    let node = Node::demo("h100");
    let job = |size: u32| {
        let rank = node.hold(&open_mpi("a", 0, size), "--shared --visible=job gpu");
        let devices = node.devices();
        let gpu = |uuid: &str| {
            devices
                .iter()
                .position(|device| device["uuid"] == uuid)
                .unwrap()
        };
        variable(&rank, "CUDA_VISIBLE_DEVICES")
            .split(',')
            .map(gpu)
            .collect_vec()
    };
    node.alloc("--shared gpu:all");
    assert_eq!(job(2), [0, 1]);
    assert_eq!([job(8), job(16)], [(); 2].map(|()| (0..8).collect_vec()));
    let second = format!(
        "env {} devagent run --report --shared --visible=job gpu",
        open_mpi("a", 1, 16)
    );
    assert_has(&node.ok(&second), &["devices=gpu1 "]);
}

#[test]
fn a_sharing_job_stays_near_its_first_ranks_cpus() {
    let node = Node::new("h100");
    let Some([_, _, last]) = divide_cpus(&node, "0000:[bc]a:00.0") else {
        return;
    };
    node.alloc("--shared gpu:all");
    let near = ["gpu5", "gpu6"]
        .map(|gpu| node.device(gpu)["uuid"].as_str().unwrap().to_owned())
        .join(",");
    let job = format!(
        "env {} taskset -c {last} devagent run --shared --visible=job gpu -- \
         printenv CUDA_VISIBLE_DEVICES",
        open_mpi("a", 0, 2)
    );
    assert_eq!([node.ok(&job), node.ok(&job)], [near.as_str(); 2]);
}

#[test]
fn torchrun_and_gaudi_ranks_see_the_whole_job() {
    let node = Node::demo("h100");
    let torchrun = |rank: u32| {
        format!(
            "RANK={rank} LOCAL_RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none"
        )
    };
    let ranks = [1, 0].map(|rank| node.hold(&torchrun(rank), "gpu"));
    let own = |rank: &Background| {
        node.devices()
            .into_iter()
            .find(|gpu| gpu["holders"][0]["pid"] == rank.pid())
            .unwrap()["uuid"]
            .clone()
    };
    let in_order = [own(&ranks[1]), own(&ranks[0])]
        .iter()
        .map(|uuid| uuid.as_str().unwrap())
        .join(",");
    assert!(
        ranks
            .iter()
            .all(|rank| variable(rank, "CUDA_VISIBLE_DEVICES") == in_order)
    );
    drop(ranks);
    assert!(
        !variable(
            &node.hold(&torchrun(0), "--visible=rank gpu"),
            "CUDA_VISIBLE_DEVICES"
        )
        .contains(',')
    );

    let node = Node::demo("gaudi2");
    let ranks = [0, 1].map(|rank| node.hold(&open_mpi("a", rank, 2), "habana"));
    let modules = ranks
        .iter()
        .map(|rank| variable(rank, "HLS_MODULE_ID"))
        .join(",");
    assert!(
        ranks
            .iter()
            .all(|rank| variable(rank, "HABANA_VISIBLE_MODULES") == modules),
        "{modules}"
    );
    assert_has(
        &node.hold(&open_mpi("b", 0, 3), "habana").stderr(),
        &["warning", "sets of 1, 2, 4 or 8"],
    );
}

#[test]
fn a_rank_gets_devices_near_its_cpus_and_moves_only_on_request() {
    let node = Node::new("h100");
    let Some([own, first, last]) = divide_cpus(&node, "0000:ca:00.0") else {
        return;
    };
    assert_has(
        &node.ok(&format!("taskset -c {last} devagent run --report gpu rdma")),
        &["devices=gpu6 nic=mlx5_6"],
    );
    assert!(
        node.ok("devagent run --report gpu6")
            .ends_with(&format!("cpus={own}"))
    );
    assert!(
        node.ok("devagent run --report --bind-cpus gpu6")
            .ends_with(&format!("cpus={last}"))
    );
    assert_has(
        &node
            .run(&format!(
                "taskset -c {first} devagent run --report gpu6 mlx5_0"
            ))
            .stderr,
        &["gpu6 is remote"],
    );
    node.alloc("--shared gpu0");
    assert_has(
        &node.run("devagent run --report --shared gpu0").stderr,
        &["gpu0 overlaps"],
    );
}

#[test]
fn a_ctest_group_narrows_and_is_not_applied_twice() {
    let node = Node::demo("h100");
    let spec = node.json("CUDA_VISIBLE_DEVICES=6,2 devagent export ctest --slots 3");
    assert_eq!(
        spec["local"],
        json!([{"gpus": [{"id": "0", "slots": 3}, {"id": "1", "slots": 3}]}])
    );
    let group = "CTEST_KOKKOS_DEVICE_TYPE=gpus CTEST_RESOURCE_GROUP_COUNT=1 \
                 CTEST_RESOURCE_GROUP_0=gpus CTEST_RESOURCE_GROUP_0_GPUS=id:1,slots:1";
    let test = node.hold(&format!("CUDA_VISIBLE_DEVICES=6,2 {group}"), "gpu");
    assert_eq!(
        variable(&test, "CUDA_VISIBLE_DEVICES"),
        node.device("gpu2")["uuid"]
    );
    assert_eq!(
        [
            variable(&test, "CTEST_KOKKOS_DEVICE_TYPE"),
            variable(&test, "CTEST_RESOURCE_GROUP_0_GPUS")
        ],
        ["", "id:0,slots:1"]
    );
}

#[test]
fn jobs_whose_long_names_differ_at_the_end_are_two_gangs() {
    let node = Node::demo("h100");
    let stem = "x".repeat(300);
    let _first = node.hold(&open_mpi(&format!("{stem}a"), 0, 2), "gpu");
    let _second = node.hold(&open_mpi(&format!("{stem}b"), 1, 2), "gpu");
    assert_eq!(node.leases().len(), 4);
}

#[test]
fn ranks_that_their_launcher_has_bound_are_granted_one_by_one() {
    let node = Node::demo("h100");
    let srun = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_LOCALID=0 \
                SLURM_STEP_TASKS_PER_NODE=8 CUDA_VISIBLE_DEVICES=0,1,2,3";
    node.fails(
        &format!("env {srun} devagent run gpu -- true"),
        125,
        &["8 ranks"],
    );
    node.ok(&format!(
        "env {srun} SLURM_GPU_BIND=closest devagent run gpu -- true"
    ));

    let rank = |rank: u32| format!("{} CUDA_VISIBLE_DEVICES=5", open_mpi("a", rank, 4));
    let _pair = [0, 1].map(|number| node.hold(&rank(number), "--shared=2 gpu"));
    node.fails(
        &format!("env {} devagent run --shared=2 --wait gpu -- true", rank(2)),
        125,
        &["3 ranks", "room for 2"],
    );
}

#[test]
fn a_rank_that_runs_again_sees_the_same_job() {
    let node = Node::demo("h100");
    let peer = node.hold(&open_mpi("a", 0, 2), "--visible=job gpu");
    let again = format!(
        "env {} devagent run --visible=job gpu -- printenv CUDA_VISIBLE_DEVICES",
        open_mpi("a", 1, 2)
    );
    assert_eq!(
        [node.ok(&again), node.ok(&again)],
        [(); 2].map(|()| variable(&peer, "CUDA_VISIBLE_DEVICES"))
    );
}

#[test]
fn ranks_with_gpus_of_their_own_choose_among_those_in_any_order() {
    let node = Node::demo("h100");
    for (each, order, gpus) in [
        (2, &[2, 0, 3, 1][..], "gpu4 gpu0 gpu6 gpu2"),
        (4, &[0, 1], "gpu0 gpu5"),
        (4, &[1, 0], "gpu5 gpu0"),
    ] {
        let start = |&rank: &u32| {
            let own = (rank * each..(rank + 1) * each).join(",");
            node.hold(
                &format!(
                    "CUDA_VISIBLE_DEVICES={own} {}",
                    open_mpi("a", rank, 8 / each)
                ),
                "--report gpu",
            )
        };
        let ranks = order.iter().map(start).collect_vec();
        assert_eq!(
            ranks
                .iter()
                .flat_map(|rank| crate::mpi::field(&rank.stdout(), "devices="))
                .join(" "),
            gpus
        );
    }
    node.ok(&format!(
        "env {} devagent run --no-gang gpu -- true",
        open_mpi("a", 11, 12)
    ));
}

#[test]
fn the_local_size_is_learnt_or_given() {
    let node = Node::demo("h100");
    let seen = |variables: &str, options: &str| {
        let output = node.run(&format!(
            "env {variables} devagent run {options} gpu -- printenv CUDA_VISIBLE_DEVICES"
        ));
        (
            output.stdout.split(',').count(),
            output.stderr.contains("--local-size"),
        )
    };
    let torch = "RANK=0 LOCAL_RANK=0 WORLD_SIZE=4";
    assert_eq!(seen(torch, ""), (1, true));
    assert_eq!(seen(torch, "--local-size 4"), (4, false));
    assert_eq!(
        seen(&format!("{torch} LOCAL_SIZE=2 CROSS_RANK=0"), ""),
        (2, false)
    );
    assert_eq!(
        seen(&format!("{torch} {}", open_mpi("a", 0, 4)), ""),
        (4, false)
    );
    // One rank of the outer launcher has started them all.
    assert_eq!(
        seen(&format!("{torch} {}", open_mpi("a", 0, 1)), ""),
        (1, true)
    );

    let flux =
        "FLUX_TASK_RANK=5 FLUX_TASK_LOCAL_ID=0 FLUX_JOB_SIZE=8 FLUX_JOB_ID=f1 FLUX_JOB_TMPDIR=$PWD";
    assert_eq!(
        seen(&format!("{flux} FLUX_JOB_NNODES=1"), "--visible=job"),
        (8, false)
    );
    node.write(
        "bin/flux",
        "#!/bin/sh\necho $* >>asked; case $3 in --nodeid=5) echo 1 ;; --ntasks=1) echo 3 ;; esac",
    );
    let two_nodes = format!("{flux} FLUX_JOB_NNODES=2");
    assert_eq!(
        [
            seen(&two_nodes, "--visible=job"),
            seen(&two_nodes, "--visible=job")
        ],
        [(3, false); 2]
    );
    assert_eq!(
        node.read("asked"),
        "job taskmap --nodeid=5 f1\njob taskmap --ntasks=1 f1\n"
    );
}
