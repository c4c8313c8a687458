//! Launchers by their variables, and the gangs that their ranks form.

use devagent_tests::*;
use itertools::Itertools;

const APRUN: &str = "PMI_RANK=0 PMI_SIZE=2 PMI_LOCAL_RANK=0 PMI_LOCAL_SIZE=1 PALS_NODEID=0 PALS_RANKID=0 PALS_DEPTH=1 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1";
const BATCH_SCRIPT: &str = "SLURM_JOB_ID=7 SLURM_NTASKS=3 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0";

fn open_mpi(job: &str, rank: u32, size: u32) -> String {
    format!(
        "PMIX_NAMESPACE={job} OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={size} OMPI_COMM_WORLD_LOCAL_RANK={rank} OMPI_COMM_WORLD_LOCAL_SIZE={size}"
    )
}

fn variable(holder: &Background, name: &str) -> String {
    holder.stdout().lines().find_map(|line| line.strip_prefix(&format!("{name}="))).unwrap_or_default().to_owned()
}

/// This process's CPU list, and the first and last of it. The test is skipped if they are one.
fn own_cpus(node: &Node) -> Option<[String; 3]> {
    let own = node.ok("sed -n 's/^Cpus_allowed_list:\\s*//p' /proc/self/status");
    let (first, last) = (own.split([',', '-']).next().unwrap(), own.rsplit([',', '-']).next().unwrap());
    if first == last {
        skip("this process has only one CPU");
        return None;
    }
    Some([&own, first, last].map(str::to_owned))
}

#[test]
fn each_launcher_is_known_by_its_variables() {
    let node = Node::empty();
    let srun = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_NODEID=3 'SLURM_STEP_TASKS_PER_NODE=2(x3),1'";
    for (variables, wanted) in [
        (APRUN, json!(["pals", 0, 2, 0, 1])),
        (srun, json!(["slurm", 6, 7, 0, 1])),
        (BATCH_SCRIPT, json!([null, null, null, null, null])),
        ("SLURM_STEP_ID=4294967290 SLURM_PROCID=0", json!([null, null, null, null, null])),
        ("PBS_NODENUM=0 PBS_JOBID=1 PMI_RANK=3", json!([null, null, null, null, null])),
        (&format!("{BATCH_SCRIPT} {}", open_mpi("a", 1, 2)), json!(["openmpi", 1, 2, 1, 2])),
        ("PMI_ID=3 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", json!(["hydra", 3, null, 1, 2])),
        (
            "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 MV2_COMM_WORLD_LOCAL_SIZE=2",
            json!(["mvapich", 3, 4, 1, 2]),
        ),
        ("PMIX_RANK=5", json!(["pmix", 5, null, null, null])),
        ("ALPS_APP_PE=5", json!(["alps", 5, null, null, null])),
        ("PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2", json!(["cray-pmi", 3, 4, 1, 2])),
        (
            "FLUX_JOB_ID=ƒ1 FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 PMI_RANK=3",
            json!(["flux", 3, 4, 1, null]),
        ),
        ("JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1", json!(["jsrun", 3, 4, 1, null])),
        (&format!("{srun} RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"), json!(["torchrun", 3, 4, 1, 2])),
        ("HOROVOD_RANK=3 HOROVOD_SIZE=4 HOROVOD_LOCAL_RANK=1 HOROVOD_LOCAL_SIZE=2", json!(["horovod", 3, 4, 1, 2])),
        ("AWS_BATCH_JOB_NODE_INDEX=1 AWS_BATCH_JOB_NUM_NODES=2", json!(["aws-batch", 1, 2, null, null])),
        ("VK_TASK_INDEX=1 VC_WORKER_NUM=2", json!(["volcano", 1, 2, null, null])),
        ("JOB_COMPLETION_INDEX=1", json!(["indexed-job", 1, null, null, null])),
    ] {
        let found = node.json(&format!("env {variables} devagent rank --json"));
        assert_eq!(
            json!(["launcher", "rank", "size", "local_rank", "local_size"].map(|key| &found[key])),
            wanted,
            "{variables}"
        );
    }
}

#[test]
fn the_innermost_launcher_wins_unless_one_is_named() {
    let node = Node::empty();
    let nested = |command: &str| {
        node.ok(&format!("env {} sh -c 'FLUX_TASK_RANK=5 devagent {command}; true'", open_mpi("a", 0, 1)))
    };
    assert_has(
        &nested("rank"),
        &["launcher flux", "openmpi are set too, but those were inherited", "5, from FLUX_TASK_RANK"],
    );
    assert_has(&nested("rank --launcher openmpi"), &["launcher openmpi"]);
    node.fails("devagent rank --launcher opnempi", 2, &["\"openmpi\""]);
    node.fails("devagent rank --launcher mpich", 2, &["PMI_RANK or PMI_ID"]);
}

#[test]
fn ranks_are_translated_and_the_table_can_be_extended() {
    let node = Node::empty();
    let line = "devagent run --rank-env SLURM_NTASKS=size -- printenv SLURM_NTASKS DEVAGENT_RANK DEVAGENT_LOCAL_SIZE";
    assert_eq!(node.ok(&format!("env {APRUN} {line}")), "2\n0\n1");
    node.configure("[[launchers]]\nname = 'own'\nrank = 'MY_RANK'\nsize = 'MY_SIZE'\n");
    assert_eq!(node.run(&format!("DEVAGENT_LOCAL_SIZE=9 MY_RANK=4 MY_SIZE=8 {line}")).stdout, "8\n4\n");
}

#[test]
fn two_jobs_cannot_hold_half_each() {
    let node = Node::demo("h100");
    let first = node.hold(&open_mpi("a", 3, 6), "gpu");
    node.fails(&format!("env {} devagent run gpu -- true", open_mpi("b", 0, 6)), 125, &["there is room for 2 now"]);
    let peers = [0, 1, 2, 4, 5].map(|rank| node.hold(&open_mpi("a", rank, 6), "gpu"));
    assert_eq!(peers.iter().chain([&first]).map(|rank| variable(rank, "CUDA_VISIBLE_DEVICES")).unique().count(), 6);
    drop((first, peers));
    // Devices that no rank has claimed return with the gang's last lease.
    node.ok(&format!("env {} devagent run gpu -- true", open_mpi("b", 0, 6)));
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
    assert!(node.devices().iter().take(8).all(|gpu| gpu["holders"].as_array().unwrap().len() == 2));
}

#[test]
fn sharing_ranks_part_where_the_load_allows() {
    let node = Node::demo("h100");
    node.alloc("--shared gpu1");
    let ranks =
        [0, 1].map(|rank| node.hold(&format!("CUDA_VISIBLE_DEVICES=0,1 {}", open_mpi("a", rank, 2)), "--shared gpu"));
    assert_eq!(ranks.iter().map(|rank| variable(rank, "CUDA_VISIBLE_DEVICES")).unique().count(), 2);
}

#[test]
fn a_sharing_job_keeps_together_and_in_order_whoever_has_the_turn() {
    let node = Node::demo("h100");
    let job = |size: u32| {
        let rank = node.hold(&open_mpi("a", 0, size), "--shared --visible=job gpu");
        let devices = node.devices();
        let gpu = |uuid: &str| devices.iter().position(|device| device["uuid"] == uuid).unwrap();
        variable(&rank, "CUDA_VISIBLE_DEVICES").split(',').map(gpu).collect_vec()
    };
    node.alloc("--shared gpu:all");
    assert_eq!(job(2), [0, 1]);
    assert_eq!([job(8), job(16)], [(); 2].map(|()| (0..8).collect_vec()));
}

#[test]
fn a_sharing_job_stays_near_its_first_ranks_cpus() {
    let node = Node::new("h100");
    let Some([_, first, last]) = own_cpus(&node) else { return };
    node.ok(&format!("cd root/sys/bus/pci/devices; for d in *; do echo {first} >$d/local_cpulist; done; echo {last} | tee 0000:[bc]a:00.0/local_cpulist"));
    node.alloc("--shared gpu:all");
    let near = ["gpu5", "gpu6"].map(|gpu| node.device(gpu)["uuid"].as_str().unwrap().to_owned()).join(",");
    let job = format!(
        "env {} taskset -c {last} devagent run --shared --visible=job gpu -- printenv CUDA_VISIBLE_DEVICES",
        open_mpi("a", 0, 2)
    );
    assert_eq!([node.ok(&job), node.ok(&job)], [near.as_str(); 2]);
}

#[test]
fn torchrun_and_gaudi_ranks_see_the_whole_job() {
    let node = Node::demo("h100");
    let torchrun =
        |rank: u32| format!("RANK={rank} LOCAL_RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none");
    let ranks = [1, 0].map(|rank| node.hold(&torchrun(rank), "gpu"));
    let own = |rank: &Background| {
        node.devices().into_iter().find(|gpu| gpu["holders"][0]["pid"] == rank.pid()).unwrap()["uuid"].clone()
    };
    let in_order = [own(&ranks[1]), own(&ranks[0])].iter().map(|uuid| uuid.as_str().unwrap()).join(",");
    assert!(ranks.iter().all(|rank| variable(rank, "CUDA_VISIBLE_DEVICES") == in_order));
    drop(ranks);
    assert!(!variable(&node.hold(&torchrun(0), "--visible=rank gpu"), "CUDA_VISIBLE_DEVICES").contains(','));

    let node = Node::demo("gaudi2");
    let ranks = [0, 1].map(|rank| node.hold(&open_mpi("a", rank, 2), "habana"));
    let modules = ranks.iter().map(|rank| variable(rank, "HLS_MODULE_ID")).join(",");
    assert!(ranks.iter().all(|rank| variable(rank, "HABANA_VISIBLE_MODULES") == modules), "{modules}");
    assert_has(&node.hold(&open_mpi("b", 0, 3), "habana").stderr(), &["warning", "sets of 1, 2, 4 or 8"]);
}

#[test]
fn a_rank_gets_devices_near_its_cpus_and_moves_only_on_request() {
    let node = Node::new("h100");
    let Some([own, first, last]) = own_cpus(&node) else { return };
    node.ok(&format!("cd root/sys/bus/pci/devices; for d in *; do echo {first} >$d/local_cpulist; done; echo {last} >0000:ca:00.0/local_cpulist"));
    assert_has(&node.ok(&format!("taskset -c {last} devagent run --report gpu rdma")), &["devices=gpu6 nic=mlx5_6"]);
    assert!(node.ok("devagent run --report gpu6").ends_with(&format!("cpus={own}")));
    assert!(node.ok("devagent run --report --bind-cpus gpu6").ends_with(&format!("cpus={last}")));
    assert_has(&node.run(&format!("taskset -c {first} devagent run --report gpu6 mlx5_0")).stderr, &["gpu6 is remote"]);
    node.alloc("--shared gpu0");
    assert_has(&node.run("devagent run --report --shared gpu0").stderr, &["gpu0 overlaps"]);
}

#[test]
fn a_ctest_group_narrows_and_is_not_applied_twice() {
    let node = Node::demo("h100");
    let spec = node.json("CUDA_VISIBLE_DEVICES=6,2 devagent export ctest --slots 3");
    assert_eq!(spec["local"], json!([{"gpus": [{"id": "0", "slots": 3}, {"id": "1", "slots": 3}]}]));
    let group = "CTEST_KOKKOS_DEVICE_TYPE=gpus CTEST_RESOURCE_GROUP_COUNT=1 CTEST_RESOURCE_GROUP_0=gpus CTEST_RESOURCE_GROUP_0_GPUS=id:1,slots:1";
    let test = node.hold(&format!("CUDA_VISIBLE_DEVICES=6,2 {group}"), "gpu");
    assert_eq!(variable(&test, "CUDA_VISIBLE_DEVICES"), node.device("gpu2")["uuid"]);
    assert_eq!(
        [variable(&test, "CTEST_KOKKOS_DEVICE_TYPE"), variable(&test, "CTEST_RESOURCE_GROUP_0_GPUS")],
        ["", "id:0,slots:1"]
    );
}

#[test]
fn jobs_whose_long_names_differ_at_the_end_are_two_gangs() {
    let node = Node::demo("h100");
    let _ranks = ["a", "b"]
        .map(|end| node.hold(&open_mpi(&format!("{}{end}", "x".repeat(300)), u32::from(end == "b"), 2), "gpu"));
    assert_eq!(node.leases().len(), 4);
}

#[test]
fn ranks_that_their_launcher_has_bound_are_granted_one_by_one() {
    let node = Node::demo("h100");
    let srun = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=8 CUDA_VISIBLE_DEVICES=0,1,2,3";
    node.fails(&format!("env {srun} devagent run gpu -- true"), 125, &["8 ranks"]);
    node.ok(&format!("env {srun} SLURM_GPU_BIND=closest devagent run gpu -- true"));

    let rank = |rank: u32| format!("{} CUDA_VISIBLE_DEVICES=5", open_mpi("a", rank, 4));
    let _pair = [0, 1].map(|number| node.hold(&rank(number), "--shared=2 gpu"));
    node.fails(&format!("env {} devagent run --shared=2 --wait gpu -- true", rank(2)), 125, &["3 ranks", "room for 2"]);
}

#[test]
fn a_rank_that_runs_again_sees_the_same_job() {
    let node = Node::demo("h100");
    let peer = node.hold(&open_mpi("a", 0, 2), "--visible=job gpu");
    let again = format!("env {} devagent run --visible=job gpu -- printenv CUDA_VISIBLE_DEVICES", open_mpi("a", 1, 2));
    assert_eq!([node.ok(&again), node.ok(&again)], [(); 2].map(|()| variable(&peer, "CUDA_VISIBLE_DEVICES")));
}
