use devagent_catalog::{FaultCode, Health, Remedy};

use super::*;
use crate::slurm::testing::{
    ASK_JOB, ASK_STATE, ASK_STATUS, Bench, NO_COMMANDS, REQUEUE, Reply, UNDRAIN, drain_command,
    job_json, variables,
};

const REASON: &str = "devagent: gpu1 unhealthy: it broke";
const FAULT: &str =
    "devagent: hardware fault on n1, gpu1: it broke. This is not an error in your job.";

/// A node that is in service, though gpu1 has a fault. Slurm's index for that GPU is 0.
fn bench(batch_and_requeue: &str) -> Bench {
    let mut bench = Bench::gpus();
    bench.constrain_devices();
    bench.break_device("gpu1", FaultCode::Xid(79), Remedy::Reboot);
    for program in ["scontrol", "scancel", "setpriv"] {
        bench.host.answer(program, "");
    }
    bench.host.answer(ASK_STATE, "mixed none");
    bench.set_job(&format!("RUNNING {batch_and_requeue} 0"));
    bench
}

fn run_with(bench: &Bench, gpus: &str, later: &Inventory) -> Result<Outcome> {
    let prolog = Prolog {
        node: &bench.node(),
        policy: &SlurmPolicy::default(),
        variables: &variables(&format!("SLURM_JOB_UID=7 SLURM_JOB_GID=8 {gpus}")),
        job: 12,
    };
    prolog.run(&bench.inventory, || Ok(later.clone()))
}

fn run(bench: &Bench) -> Result<Outcome> {
    run_with(bench, "SLURM_JOB_GPUS=0,5", &bench.inventory)
}

#[test]
fn a_batch_job_is_requeued_after_the_drain_and_before_the_prolog_fails() {
    let bench = bench("1 1");
    assert_eq!(
        run(&bench),
        Ok(Outcome::Stop(format!("{FAULT} {REQUEUED}")))
    );
    assert_eq!(
        bench.host.take_commands(),
        [ASK_STATE, &drain_command(REASON), ASK_STATUS, REQUEUE]
    );

    bench.host.answer(ASK_STATE, "mixed+drain new fans");
    assert!(matches!(run(&bench), Ok(Outcome::Stop(_))));
    assert_eq!(bench.host.take_commands(), [ASK_STATE, ASK_STATUS, REQUEUE]);
}

#[test]
fn a_job_on_other_devices_costs_the_controller_nothing() {
    let mut bench = bench("1 1");
    bench.cordon("gpu0");
    for gpus in ["", "SLURM_JOB_GPUS=1,2", "SLURM_JOB_GPUS=99"] {
        assert_eq!(run_with(&bench, gpus, &bench.inventory), Ok(Outcome::Pass));
    }
    assert_eq!(bench.host.take_commands(), NO_COMMANDS);
}

#[test]
fn without_a_cgroup_the_job_has_the_gpu_that_its_index_selects() {
    let bench = bench("1 1");
    bench.write("cgroup.conf", "");
    assert_eq!(run(&bench), Ok(Outcome::Pass));
    assert!(matches!(
        run_with(&bench, "SLURM_JOB_GPUS=1", &bench.inventory),
        Ok(Outcome::Stop(_))
    ));
}

#[test]
fn a_device_that_is_gone_is_known_by_its_file() {
    let mut bench = bench("1 1");
    let gpu = bench.device("gpu1");
    gpu.nodes.clear();
    gpu.set_health(Health::missing());
    let Ok(Outcome::Stop(message)) = run(&bench) else {
        panic!("the job starts");
    };
    assert!(
        message.contains("no device has /dev/nvidia0 (missing: gpu1)"),
        "{message}"
    );
}

#[test]
fn the_controller_says_which_devices_of_another_name_the_job_has() {
    let mut bench = Bench::npus();
    bench.break_device("accel3", FaultCode::DriverStatus, Remedy::Reset);
    bench.host.answer(ASK_STATE, "mixed+drain devagent: accel3");
    bench.host.answer(REQUEUE, "");
    bench.set_job("RUNNING 1 1 0");

    bench.host.answer(ASK_JOB, job_json("npu:2(IDX:4-5)"));
    assert_eq!(run_with(&bench, "", &bench.inventory), Ok(Outcome::Pass));
    bench.host.answer(ASK_JOB, job_json("npu:2(IDX:2-3)"));
    assert!(matches!(
        run_with(&bench, "", &bench.inventory),
        Ok(Outcome::Stop(_))
    ));
}

#[test]
fn a_job_that_cannot_be_requeued_is_told_before_it_is_cancelled() {
    let message = format!("{FAULT} {STOPPED}");
    let notify = format!("scontrol notify 12 {message}");

    let interactive = bench("0 1");
    assert_eq!(run(&interactive), Ok(Outcome::Stop(message.clone())));
    assert_eq!(
        interactive.host.take_commands()[3..],
        [&notify, "scancel 12"]
    );

    let batch = bench("1 0");
    batch.host.answer("scontrol show", "   StdErr=/h/out");
    run(&batch).unwrap();
    let commands = batch.host.take_commands();
    assert!(commands[5].starts_with("setpriv --reuid 7 --regid 8 "));
    assert!(commands[5].ends_with(&format!("{message} /h/out")));
    assert_eq!(commands[6..], ["scancel 12"]);

    batch.host.reply("setpriv", Reply::Fails("denied"));
    batch.write(
        "slurm.conf",
        "TaskPlugin=task/cgroup\nPrologFlags=Contain,ForceRequeueOnFail",
    );
    run(&batch).unwrap();
    assert_eq!(
        batch.host.take_commands()[6..],
        [format!("scontrol update jobid=12 admincomment={message}")]
    );
}

#[test]
fn a_job_that_is_no_longer_running_is_not_brought_back() {
    let bench = bench("1 1");
    bench.set_job("COMPLETING 1 1 0");
    assert_eq!(run(&bench), Ok(Outcome::Pass));
    assert_eq!(bench.host.take_commands().last().unwrap(), ASK_STATUS);
}

#[test]
fn the_prolog_fails_only_after_both_the_drain_and_the_requeue() {
    let undrained = bench("1 1");
    undrained.host.reply("sinfo", Reply::Fails("no such node"));
    assert!(run(&undrained).is_err());
    assert_eq!(undrained.host.take_commands().last().unwrap(), REQUEUE);

    let unrequeued = bench("1 1");
    unrequeued.host.reply(REQUEUE, Reply::Hangs);
    assert!(run(&unrequeued).is_err());
}

#[test]
fn a_drain_for_a_fault_that_has_just_cleared_is_undone() {
    let bench = bench("1 1");
    let well = Bench::gpus().inventory;
    assert_eq!(
        run_with(&bench, "SLURM_JOB_GPUS=0", &well),
        Ok(Outcome::Pass)
    );
    assert_eq!(
        bench.host.take_commands(),
        [ASK_STATE, &drain_command(REASON), UNDRAIN]
    );
}
