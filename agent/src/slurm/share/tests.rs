use super::*;
use crate::slurm::testing::{ASK_JOB, Bench, NO_COMMANDS, Reply, job_json, variables};

const ASK_VERSION: &str = "slurmd -V";

fn share(bench: &Bench, text: &str) -> Share {
    bench
        .caller(&variables(&format!("SLURM_JOB_ID=12 {text}")))
        .share(&bench.inventory)
}

/// The names of the accelerators that a caller in the job 12 gets with these variables.
fn own(bench: &Bench, text: &str) -> String {
    let foreign = share(bench, text).foreign;
    let accelerators = bench
        .inventory
        .devices
        .iter()
        .filter(|device| !device.is_nic());
    accelerators
        .filter(|device| !foreign.contains(&device.id))
        .map(|device| &device.name)
        .join(" ")
}

fn has_nothing(bench: &Bench, text: &str) -> bool {
    bench
        .caller(&variables(&format!("SLURM_JOB_ID=12 {text}")))
        .has_nothing()
}

#[test]
fn a_process_without_a_job_is_no_caller() {
    for text in ["", "SLURM_JOB_ID="] {
        assert!(SlurmCaller::new(None, &variables(text), Duration::ZERO, || panic!()).is_none());
    }
}

#[test]
fn a_cgroup_that_denies_something_wins_over_the_variables() {
    let bench = Bench::gpus();
    bench.deny_all_but(&["gpu2", "gpu5"]);
    assert_eq!(own(&bench, "SLURM_STEP_GPUS=0,1,2,3"), "gpu2 gpu5");
    assert_eq!(bench.host.take_commands(), NO_COMMANDS);
}

#[test]
fn a_device_that_is_closed_for_a_lease_does_not_give_the_job_all_others() {
    let mut bench = Bench::gpus();
    bench.inventory.node.enforces_leases = true;
    bench.inventory.devices[7].policy.owner = Owner::Local;
    bench.deny_all_but(&["gpu0", "gpu1", "gpu2", "gpu3", "gpu4", "gpu5", "gpu6"]);
    assert_eq!(own(&bench, "SLURM_STEP_GPUS=2"), "gpu2");
}

#[test]
fn the_steps_variable_wins_over_the_jobs_and_the_controller_is_not_asked() {
    let bench = Bench::gpus();
    for (text, expected) in [
        ("SLURM_JOB_GPUS=0,2", "gpu0 gpu2"),
        ("SLURM_JOB_GPUS=0,2 SLURM_STEP_ID=4294967290", "gpu0 gpu2"),
        (
            "SLURM_JOB_GPUS=0,2 SLURM_STEP_ID=0 SLURM_STEP_GPUS=2",
            "gpu2",
        ),
        ("SLURM_JOB_GPUS=0,2 SLURM_STEP_ID=0", ""),
        ("SLURMD_NODENAME=n1", ""),
    ] {
        assert_eq!(own(&bench, text), expected, "{text}");
    }
    assert_eq!(bench.host.take_commands(), NO_COMMANDS);
}

#[test]
fn an_index_means_slurms_file_where_the_runtime_is_not_given_it() {
    let bench = Bench::new("h100", "Name=gpu File=/dev/nvidia[0-7] Flags=no_gpu_env");
    assert_eq!(own(&bench, "SLURM_STEP_GPUS=0"), "gpu1");
}

#[test]
fn an_index_that_would_select_an_unlisted_gpu_is_misleading() {
    let bench = Bench::new("h100", "Name=gpu File=/dev/nvidia[4-7]");
    let step = "SLURM_STEP_GPUS=0,1 CUDA_VISIBLE_DEVICES=0,1";
    assert_eq!(own(&bench, step), "gpu4 gpu5");
    assert_eq!(share(&bench, step).misleading, ["CUDA_VISIBLE_DEVICES"]);

    let bound_task = "SLURM_STEP_GPUS=0,1 CUDA_VISIBLE_DEVICES=1";
    assert_eq!(own(&bench, bound_task), "gpu4");

    for replaced in [
        format!("{SET_BY_PROLOG}=CUDA_VISIBLE_DEVICES"),
        format!("{LEASE_VARIABLE}=1f"),
    ] {
        let text = format!("{bound_task} {replaced}");
        assert_eq!(own(&bench, &text), "gpu4 gpu5");
        assert!(share(&bench, &text).misleading.is_empty());
    }
}

#[test]
fn in_a_cgroup_only_the_index_of_a_mig_instance_is_misleading() {
    let bench = Bench::cards_and_partitions();
    bench.deny_all_but(&["gpu1"]);
    assert!(
        share(&bench, "CUDA_VISIBLE_DEVICES=0")
            .misleading
            .is_empty()
    );
    bench.deny_all_but(&["gpu4"]);
    assert_eq!(
        share(&bench, "CUDA_VISIBLE_DEVICES=0").misleading,
        ["CUDA_VISIBLE_DEVICES"]
    );
}

#[test]
fn detected_gpus_are_in_the_runtimes_order_whoever_owns_them() {
    let mut bench = Bench::new("h100", "AutoDetect=nvml");
    bench.device("gpu0").policy.owner = Owner::Local;
    assert_eq!(own(&bench, "SLURM_STEP_GPUS=1,2"), "gpu1 gpu2");
}

#[test]
fn a_login_without_variables_asks_the_controller() {
    let bench = Bench::gpus();
    bench.host.answer(ASK_JOB, job_json("gpu:h100:1(IDX:6)"));
    assert_eq!(own(&bench, ""), "gpu6");
    assert_eq!(bench.host.take_commands(), [ASK_JOB]);
}

#[test]
fn the_controller_is_asked_once_for_all_other_names_and_not_for_a_disk() {
    let gres_conf = "Name=npu File=/dev/accel/accel[0-3]\nName=spare File=/dev/accel/accel[4-7]";
    let bench = Bench::new("hl205", gres_conf);
    bench
        .host
        .answer(ASK_JOB, job_json("npu:1(IDX:1),spare:1(IDX:2)"));
    assert_eq!(own(&bench, "SLURMD_NODENAME=n1"), "accel1 accel6");
    assert_eq!(bench.host.take_commands(), [ASK_JOB]);

    let bench = Bench::new(
        "h100",
        "Name=gpu File=/dev/nvidia[0-7]\nName=disk File=/dev/sdb",
    );
    assert_eq!(own(&bench, "SLURM_JOB_GPUS=3"), "gpu3");
    assert_eq!(bench.host.take_commands(), NO_COMMANDS);
}

#[test]
fn a_cgroup_that_denies_nothing_gives_everything_only_where_slurm_would_deny() {
    let bench = Bench::new("hl205", "Name=npu File=/dev/accel/accel[0-1]");
    bench.constrain_devices();
    bench.host.answer(ASK_JOB, job_json("npu:1(IDX:1)"));
    bench.host.answer(ASK_VERSION, "slurm 23.02.1");
    // The caller has the job's id, but runs outside its cgroup.
    assert_eq!(own(&bench, ""), "accel1");
    assert_eq!(bench.host.take_commands(), [ASK_JOB]);

    bench.host.enter_step("12.0");
    assert_eq!(own(&bench, ""), "accel0 accel1");
    assert_eq!(bench.host.take_commands(), [ASK_VERSION]);

    bench.host.answer(ASK_VERSION, "slurm-wlm 22.05.8");
    assert_eq!(own(&bench, ""), "accel1");

    bench.host.answer(ASK_VERSION, "slurm 23.02.1");
    bench
        .host
        .facts()
        .absent
        .push("/dev/accel/accel0".to_owned());
    assert_eq!(own(&bench, ""), "accel1");
}

#[test]
fn without_an_answer_the_caller_gets_none_of_slurms_devices() {
    let mut bench = Bench::new("hl205", "Name=npu File=/dev/accel/accel[0-5]");
    bench.device("accel7").policy.owner = Owner::Local;
    bench.host.reply("scontrol", Reply::Fails("no controller"));

    assert_eq!(own(&bench, ""), "accel7");
    assert_eq!(
        share(&bench, "").error.unwrap(),
        "the devices of Slurm job 12 are unknown, because scontrol failed: no controller"
    );
}

#[test]
fn a_caller_has_nothing_only_if_that_is_known() {
    let gpus = Bench::gpus();
    assert!(has_nothing(&gpus, "SLURMD_NODENAME=n1"));
    assert!(!has_nothing(&gpus, "SLURMD_NODENAME=n1 SLURM_JOB_GPUS=0"));

    let npus = Bench::npus();
    assert!(!has_nothing(&npus, ""));
    npus.host.answer(ASK_JOB, job_json(""));
    assert!(has_nothing(&npus, ""));
    npus.host.answer(ASK_JOB, job_json("npu:1(IDX:1)"));
    assert!(!has_nothing(&npus, ""));
}
