//! Cores and memory for each rank, and ranks that their launcher has bound.

use devagent_tests::*;
use itertools::Itertools;

use crate::gangs::{divide_cpus, variable};
use crate::launchers::open_mpi;
use crate::mpi::{MPICH, OPEN_MPI, field, with_mpi};

const SECOND_SOCKET: &str = "0000:[9a-f]?:00.0";

/// The cores that each of `ranks` would get on the whole of the demo machine.
fn plan(node: &Node, ranks: u32, request: &str, is_gang: bool) -> Vec<String> {
    let mut plan = Vec::new();
    for rank in 0..ranks {
        let mut body =
            json!({"request": [request], "bind": {"cpus": "0-223", "rank": rank, "size": ranks}});
        if is_gang {
            body["gang"] = json!({"key": "job", "local_rank": rank, "local_size": ranks});
        }
        let (_, grant) = node.http().call("POST", "/v1/leases", &body.to_string());
        plan.push(grant["binding"]["cpus"].as_str().unwrap().to_owned());
    }

    node.ok("for lease in $(devagent leases | \
             awk 'NR > 1 { print $1 }'); do devagent release $lease; done");
    plan
}

#[test]
fn ranks_divide_the_cores_near_their_devices() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    let eighths = (0..8)
        .map(|rank| {
            format!(
                "{}-{},{}-{}",
                rank * 14,
                rank * 14 + 13,
                112 + rank * 14,
                125 + rank * 14
            )
        })
        .collect_vec();
    for is_gang in [true, false] {
        assert_eq!(plan(&node, 8, "gpu:1", is_gang), eighths);
        assert_eq!(
            plan(&node, 2, "gpu:1", is_gang),
            ["0-27,112-139", "28-55,140-167"]
        );
    }
    assert_eq!(
        plan(&node, 2, "gpu:4", true),
        ["0-55,112-167", "56-111,168-223"]
    );
}

#[test]
fn a_rank_moves_to_its_cores_and_keeps_the_users_openmp_variables() {
    let node = Node::new("h100");
    let Some([_, first, last]) = divide_cpus(&node, "0000:ca:00.0") else {
        return;
    };
    let run = |variables: &str, arguments: &str| {
        node.run(&format!(
            "env {variables} taskset -c {first},{last} devagent run --bind cores {arguments}"
        ))
    };
    assert_has(
        &run("", "--report gpu6").stdout,
        &[&format!("cpus={last} cores=1")],
    );
    let openmp = "gpu6 -- sh -c 'echo $OMP_NUM_THREADS $OMP_PLACES $OMP_PROC_BIND'";
    assert_eq!(run("", openmp).ok(), "1");
    let pinned = format!("--bind threads {openmp}");
    assert_eq!(run("", &pinned).ok(), "1 cores spread");
    assert_eq!(
        run("OMP_NUM_THREADS=7 OMP_PROC_BIND=close", &pinned).ok(),
        "7 cores close"
    );
    let alone = node.ok(&format!(
        "taskset -c {first},{last} devagent run --bind threads --report gpu6"
    ));
    assert_has(&alone, &[&format!("cpus={last} cores=1")]);
    // An outer run's count is not the user's.
    assert_eq!(
        run(
            "",
            "-- devagent run --bind cores gpu6 -- printenv OMP_NUM_THREADS"
        )
        .ok(),
        "1"
    );

    for (rank, cpu) in [(0, &first), (1, &last)] {
        assert_has(
            &run(&open_mpi("a", rank, 2), "--report").stdout,
            &[&format!("cpus={cpu} ")],
        );
    }
    assert_has(
        &run(&open_mpi("a", 0, 3), "--report").stderr,
        &["overlap", "fewer cores than ranks"],
    );
    assert_has(
        &run("PMIX_RANK=1 PALS_RANKID=1 PALS_LOCAL_RANKID=1", "-- true").stderr,
        &["--local-size"],
    );
    assert_has(&run("PMIX_RANK=1", "-- true").stderr, &["--local-size"]);
    run("JOB_COMPLETION_INDEX=1", "-- true").ok();
    node.fails("devagent run --bind sockets -- true", 125, &["cores"]);
}

#[test]
#[ignore = "needs a rig"]
fn a_pytorch_rank_keeps_all_of_its_cores() {
    let Some(node) = with_mpi(Node::demo("h100")) else {
        return;
    };
    node.write(
        "train.py",
        "import os\nbefore = os.sched_getaffinity(0)\nimport torch\ntorch.ones(99, 99).sum()\n\
         print(os.sched_getaffinity(0) == before)",
    );
    let python = "$(dirname $(command -v torchrun))/../../torch/bin/python";
    let launch = format!(
        "torchrun --nproc-per-node 1 --no-python devagent run --bind cores -- {python} train.py"
    );
    assert_eq!(node.ok(&launch), "True");
}

#[test]
fn ranks_that_are_bound_in_turn_get_one_local_map_in_any_order() {
    let node = Node::new("h100");
    let Some([_, first, last]) = divide_cpus(&node, SECOND_SOCKET) else {
        return;
    };
    let uuids = column(&json!(node.devices()), "uuid");
    for (order, visible) in [
        ([0, 1, 2, 3, 4, 5, 6, 7], "rank"),
        ([6, 3, 7, 4, 1, 0, 5, 2], "rank"),
        ([3, 6, 1, 4, 0, 2, 7, 5], "job"),
    ] {
        let mut holders = Vec::new();
        let mut gpu_of_rank = [0; 8];
        for rank in order {
            let cpu = if rank % 2 == 0 { &first } else { &last };
            let launch = format!("{} taskset -c {cpu}", open_mpi("a", rank, 8));
            let holder = node.hold(&launch, &format!("--visible={visible} gpu"));

            let list = variable(&holder, "CUDA_VISIBLE_DEVICES");
            let index = if visible == "job" { rank as usize } else { 0 };
            let uuid = list.split(',').nth(index).unwrap();
            gpu_of_rank[rank as usize] = uuids.iter().position(|other| other == uuid).unwrap();
            holders.push(holder);
        }
        assert_eq!(gpu_of_rank, [0, 4, 2, 6, 1, 5, 3, 7]);
    }
}

#[test]
fn a_nic_is_chosen_near_the_gpus_that_the_caller_has() {
    let node = Node::demo("h100");
    for gpu in [4, 5] {
        assert_eq!(
            names(&node.json(&format!(
                "CUDA_VISIBLE_DEVICES={gpu} devagent alloc --json --dry-run rdma:1"
            ))),
            format!("mlx5_{gpu}")
        );
    }
    assert_has(
        &node.ok("CUDA_VISIBLE_DEVICES=5 devagent run --report"),
        &["devices=gpu5 nic=-"],
    );
    assert_has(&node.ok("devagent run --report"), &["devices=- nic=-"]);
}

#[test]
#[ignore = "needs a rig"]
fn real_launchers_bound_ranks_get_local_gpus_in_device_order() {
    let Some(node) = with_mpi(Node::new("h100")) else {
        return;
    };
    let Some([_, first, last]) = divide_cpus(&node, SECOND_SOCKET) else {
        return;
    };
    let uuids = column(&json!(node.devices()), "uuid");
    node.write(
        "app",
        "#!/bin/sh\necho $DEVAGENT_RANK $CUDA_VISIBLE_DEVICES\n",
    );
    for (bound, gpus) in [
        ("01010101", &[0, 4, 1, 5, 2, 6, 3, 7][..]),
        ("1101", &[4, 5, 0, 6]),
    ] {
        let cpus = bound
            .chars()
            .map(|socket| if socket == '0' { &first } else { &last })
            .join(",");
        let launch = format!(
            "{MPICH} -bind-to user:{cpus} -n {} devagent run gpu:1",
            gpus.len()
        );
        let job = gpus.iter().map(|&gpu| &uuids[gpu]).join(",");
        for _ in 0..3 {
            assert_eq!(
                node.ok(&format!(
                    "{launch} -- ./app | sort | cut -d' ' -f2 | paste -sd,"
                )),
                job
            );
        }
        assert_eq!(
            node.ok(&format!(
                "{launch} --visible job -- ./app | cut -d' ' -f2 | sort -u"
            )),
            job
        );
    }
    let audit = node.run(&format!(
        "CUDA_VISIBLE_DEVICES=4 {MPICH} -bind-to user:{first},{first} -n 2 devagent run --report"
    ));
    assert_has(
        &audit.stderr,
        &[
            "gpu4 is remote",
            "its CPUs overlap: 2 ranks",
            "gpu4 overlaps",
        ],
    );
    // The launcher's own binding gives way.
    let report = node.ok(&format!(
        "taskset -c {first},{last} {MPICH} -bind-to user:{first},{first} \
         -n 2 devagent run --bind cores --report"
    ));
    assert_eq!(field(&report, "cpus=").iter().unique().count(), 2);
}

#[test]
#[ignore = "needs a rig"]
fn a_line_with_several_programs_works_under_each_mpi() {
    let Some(mut node) = with_mpi(Node::demo("h100")) else {
        return;
    };
    if !programs("hpc", &mut node) {
        return;
    }
    assert_has(&node.ok("mpirun --version"), &["Open MPI) 5."]);
    for mpirun in [MPICH, OPEN_MPI, "mpirun --oversubscribe"] {
        let launch = format!("{mpirun} -n 1 true : -n 8 devagent run --report gpu:1");
        assert_has(
            &node.run(&launch).stderr,
            &["9 ranks", "--local-size", "--no-gang"],
        );
        let report = node.ok(&format!("{launch} --local-size 8"));
        assert!(
            field(&report, "devices=")
                .into_iter()
                .eq((0..8).map(|gpu| format!("gpu{gpu}"))),
            "{report}"
        );
        let worker = "-n 1 devagent run --local-size 2 --indices --visible job gpu:1 -- \
                      sh -c 'echo $DEVAGENT_RANK $DEVAGENT_LOCAL_RANK $CUDA_VISIBLE_DEVICES'";
        assert_eq!(
            node.ok(&format!(
                "{mpirun} -n 1 true : {worker} : -n 1 true : {worker} | sort"
            )),
            "1 0 0,1\n3 1 0,1"
        );
        let report = node.ok(&format!(
            "{mpirun} -n 4 devagent run --no-gang --report gpu:1"
        ));
        assert_eq!(
            field(&report, "devices=").iter().unique().count(),
            4,
            "{report}"
        );
        let report = node.ok(&format!(
            "{mpirun} -n 2 devagent run --bind cores --report gpu:1"
        ));
        assert_eq!(
            field(&report, "cpus=").iter().unique().count(),
            2,
            "{report}"
        );
    }
}
