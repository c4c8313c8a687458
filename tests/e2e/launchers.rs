//! Launchers by their variables.

use devagent_tests::*;

const APRUN: &str = "PMI_RANK=0 PMI_SIZE=2 PMI_LOCAL_RANK=0 PMI_LOCAL_SIZE=1 PALS_NODEID=0 \
                     PALS_RANKID=0 PALS_DEPTH=1 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1";
const BATCH_SCRIPT: &str =
    "SLURM_JOB_ID=7 SLURM_NTASKS=3 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0";

pub fn open_mpi(job: &str, rank: u32, size: u32) -> String {
    format!(
        "PMIX_NAMESPACE={job} OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={size} \
         OMPI_COMM_WORLD_LOCAL_RANK={rank} OMPI_COMM_WORLD_LOCAL_SIZE={size}"
    )
}

#[test]
fn each_launcher_is_known_by_its_variables() {
    let node = Node::empty();
    let srun = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 \
                SLURM_LOCALID=0 SLURM_NODEID=3 'SLURM_STEP_TASKS_PER_NODE=2(x3),1'";
    for (variables, wanted) in [
        (APRUN, json!(["pals", 0, 2, 0, 1])),
        (srun, json!(["slurm", 6, 7, 0, 1])),
        (BATCH_SCRIPT, json!([null, null, null, null, null])),
        (
            "SLURM_STEP_ID=4294967290 SLURM_PROCID=0",
            json!([null, null, null, null, null]),
        ),
        (
            "PBS_NODENUM=0 PBS_JOBID=1 PMI_RANK=3",
            json!([null, null, null, null, null]),
        ),
        (
            &format!("{BATCH_SCRIPT} {}", open_mpi("a", 1, 2)),
            json!(["openmpi", 1, 2, 1, 2]),
        ),
        (
            "PMI_ID=3 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
            json!(["hydra", 3, null, 1, 2]),
        ),
        (
            "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 \
             MV2_COMM_WORLD_LOCAL_SIZE=2",
            json!(["mvapich", 3, 4, 1, 2]),
        ),
        ("PMIX_RANK=5", json!(["pmix", 5, null, null, null])),
        ("ALPS_APP_PE=5", json!(["alps", 5, null, null, null])),
        (
            "PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2",
            json!(["cray-pmi", 3, 4, 1, 2]),
        ),
        (
            "FLUX_JOB_ID=ƒ1 FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 PMI_RANK=3",
            json!(["flux", 3, 4, 1, null]),
        ),
        (
            "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1",
            json!(["jsrun", 3, 4, 1, null]),
        ),
        (
            &format!("{srun} RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"),
            json!(["torchrun", 3, 4, 1, 2]),
        ),
        (
            "HOROVOD_RANK=3 HOROVOD_SIZE=4 HOROVOD_LOCAL_RANK=1 HOROVOD_LOCAL_SIZE=2",
            json!(["horovod", 3, 4, 1, 2]),
        ),
        (
            "AWS_BATCH_JOB_NODE_INDEX=1 AWS_BATCH_JOB_NUM_NODES=2",
            json!(["aws-batch", 1, 2, null, null]),
        ),
        (
            "VK_TASK_INDEX=1 VC_WORKER_NUM=2",
            json!(["volcano", 1, 2, null, null]),
        ),
        (
            "JOB_COMPLETION_INDEX=1",
            json!(["indexed-job", 1, null, null, null]),
        ),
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
        node.ok(&format!(
            "env {} sh -c 'FLUX_TASK_RANK=5 devagent {command}; true'",
            open_mpi("a", 0, 1)
        ))
    };
    assert_has(
        &nested("rank"),
        &[
            "launcher flux",
            "openmpi are set too, but those were inherited",
            "5, from FLUX_TASK_RANK",
        ],
    );
    assert_has(&nested("rank --launcher openmpi"), &["launcher openmpi"]);
    node.fails("devagent rank --launcher opnempi", 2, &["\"openmpi\""]);
    node.fails("devagent rank --launcher mpich", 2, &["PMI_RANK or PMI_ID"]);
}

#[test]
fn ranks_are_translated_and_the_table_can_be_extended() {
    let node = Node::empty();
    let line = "devagent run --rank-env SLURM_NTASKS=size -- \
                printenv SLURM_NTASKS DEVAGENT_RANK DEVAGENT_LOCAL_SIZE";
    assert_eq!(node.ok(&format!("env {APRUN} {line}")), "2\n0\n1");
    node.configure("[[launchers]]\nname = 'own'\nrank = 'MY_RANK'\nsize = 'MY_SIZE'\n");
    assert_eq!(
        node.run(&format!("DEVAGENT_LOCAL_SIZE=9 MY_RANK=4 MY_SIZE=8 {line}"))
            .stdout,
        "8\n4\n"
    );
}
