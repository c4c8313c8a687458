//! Real Open MPI, MPICH and CTest.

use devagent_tests::*;
use itertools::Itertools;

pub const OPEN_MPI: &str = "mpirun.openmpi --oversubscribe --bind-to none";
pub const MPICH: &str = "mpirun.mpich -launcher fork -iface lo";

pub fn with_mpi(mut node: Node) -> Option<Node> {
    for name in ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"] {
        node.set(name, 1);
    }
    node.set("OMPI_MCA_oob_tcp_if_include", "lo");
    node.set("OMPI_MCA_orte_tmpdir_base", node.path("local").display());
    if !tools(&mut node) {
        return None;
    }
    Some(node)
}

pub fn field(report: &str, name: &str) -> Vec<String> {
    report
        .split_whitespace()
        .filter_map(|word| word.strip_prefix(name))
        .map(str::to_owned)
        .sorted()
        .collect()
}

#[test]
#[ignore = "needs a rig"]
fn each_rank_reports_its_own_gpu_and_nic() {
    let Some(node) = with_mpi(Node::demo("h100")) else {
        return;
    };
    for (mpirun, launcher) in [(OPEN_MPI, "openmpi"), (MPICH, "hydra")] {
        let report = node.ok(&format!("{mpirun} -n 8 devagent run --report gpu:1 rdma:1"));
        assert_eq!(field(&report, "launcher="), [launcher; 8]);
        for rank in 0..8 {
            assert_has(
                &report,
                &[&format!(
                    "rank={rank}/8 local={rank}/8 devices=gpu{rank} nic=mlx5_{rank}"
                )],
            );
        }
        let output = node.run(&format!("{mpirun} -n 9 devagent run gpu:1 -- echo ran"));
        assert!(
            output.status != 0
                && !output.stdout.contains("ran\n")
                && output.stderr.contains("9 ranks"),
            "{output}"
        );
    }
}

#[test]
#[ignore = "needs a rig"]
fn uneven_nodes_have_their_own_local_sizes() {
    let Some(node) = with_mpi(Node::demo("h100")) else {
        return;
    };
    let report = node.ok(&format!(
        "{MPICH} -hosts a:2,b:1 -n 3 devagent run --report"
    ));
    assert_eq!(field(&report, "local="), ["0/1", "0/2", "1/2"]);
}

#[test]
#[ignore = "needs a rig"]
fn ctest_hands_out_the_exported_resources() {
    let Some(node) = with_mpi(Node::demo("h100")) else {
        return;
    };
    node.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.16)\nproject(suite NONE)\nenable_testing()\n\
         add_test(NAME pair COMMAND mpirun.mpich -launcher fork -iface lo -n 2 devagent run \
         --report gpu:1)\nset_property(TEST pair PROPERTY RESOURCE_GROUPS 2,gpus:1)\n",
    );
    let log = node.ok(
        "export CUDA_VISIBLE_DEVICES=5,7; devagent export ctest -o spec.json; cmake -B build; \
         ctest --test-dir build -V --resource-spec-file $PWD/spec.json",
    );
    assert_eq!(field(&log, "devices="), ["gpu5", "gpu7"]);
}

#[test]
#[ignore = "needs a rig"]
fn an_oversubscribed_suite_loads_four_gpus_evenly() {
    let Some(mut node) = with_mpi(Node::demo("h100")) else {
        return;
    };
    node.set("CUDA_VISIBLE_DEVICES", "0,1,2,3");
    node.write(
        "app",
        "#!/bin/sh\necho in $CUDA_VISIBLE_DEVICES >>$LOG; sleep 0.2; \
         echo out $CUDA_VISIBLE_DEVICES >>$LOG\n",
    );
    node.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.16)\nproject(suite NONE)\nenable_testing()\n\
         foreach(n RANGE 1 100)\nforeach(ranks 1 4)\n\
         add_test(NAME test${n}_${ranks} COMMAND mpirun.mpich -launcher fork -iface lo \
         -n ${ranks} ${MPIEXEC_PREFLAGS} ${CMAKE_SOURCE_DIR}/app)\nendforeach()\nendforeach()\n",
    );
    let summary = node.ok("cmake \
                           -B build '-DMPIEXEC_PREFLAGS=devagent;run;gpu:1;--shared=3;--wait;--'; \
                           LOG=$PWD/log ctest --test-dir build -j 12 --output-on-failure");
    assert_has(&summary, &["100% tests passed, 0 tests failed out of 200"]);
    let log = node.read("log");
    let by_gpu = log
        .lines()
        .map(|line| line.split_once(' ').unwrap())
        .into_group_map_by(|(_, gpu)| *gpu);
    assert_eq!(by_gpu.len(), 4);
    for events in by_gpu.values() {
        let loads = events.iter().scan(0, |load, (event, _)| {
            *load += if *event == "in" { 1 } else { -1 };
            Some(*load)
        });
        assert_eq!(loads.max(), Some(3));
        assert!(
            (100..=150).contains(&(events.len() / 2)),
            "{} of 500 ranks ran on one GPU",
            events.len() / 2
        );
    }
}
