//! Catches a fault that has come between the job's `Prolog` and its program's start.

use devagent_catalog::Device;
use itertools::Itertools;

use crate::base::failure::Result;
use crate::slurm::harm::{self, FaultyDevice};
use crate::slurm::job_control::{JobState, JobStatus};
use crate::slurm::prolog::{REQUEUED, STOPPED};
use crate::slurm::share::SlurmCaller;
use crate::slurm::step::{self, StepKind, StepTitle};

/// The message for a task that must not start, because it is the start of its job and one of its
/// `devices` has a fault. A batch job has been requeued by then, if it can be.
///
/// A later step always starts, since it may be there to save the job's work.
pub(super) fn why_stop(caller: &SlurmCaller<'_>, devices: &[&Device]) -> Result<Option<String>> {
    let faulty = devices
        .iter()
        .copied()
        .filter_map(FaultyDevice::of)
        .collect_vec();
    if faulty.is_empty() {
        return Ok(None);
    }

    let Some(step) = own_step(caller) else {
        return Ok(None);
    };
    let is_script = step.kind == StepKind::Script;
    let is_first_step = caller
        .variables
        .get("SLURM_STEP_ID")
        .is_some_and(|id| id == "0");
    if !is_script && !is_first_step {
        return Ok(None);
    }

    let node = &caller.node;
    let status = JobStatus::ask(node, step.job)?;
    if status.is_batch && !is_script {
        return Ok(None);
    }

    let advice = if status.can_be_requeued {
        if status.state == JobState::Running {
            status.requeue(node)?;
        }
        REQUEUED
    } else {
        STOPPED
    };
    let faults = harm::describe(&faulty);
    Ok(Some(harm::message(&node.name, &faults, advice)))
}

fn own_step(caller: &SlurmCaller<'_>) -> Option<StepTitle> {
    let host = caller.node.host();
    let stepd = step::find(host, host.own_pid())?.stepd?;
    StepTitle::read(host, stepd.pid)
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{FaultCode, Remedy};

    use super::*;
    use crate::slurm::testing::{ASK_STATUS, Bench, REQUEUE, variables};

    #[test]
    fn only_the_start_of_a_job_is_stopped() {
        for (step, job, advice, commands) in [
            ("batch", "1 1", Some(REQUEUED), &[ASK_STATUS, REQUEUE][..]),
            ("batch", "1 0", Some(STOPPED), &[ASK_STATUS]),
            ("0", "0 1", Some(STOPPED), &[ASK_STATUS]),
            ("0", "1 1", None, &[ASK_STATUS]),
            ("1", "0 1", None, &[]),
        ] {
            let mut bench = Bench::gpus();
            bench.break_device("gpu0", FaultCode::Xid(79), Remedy::Reboot);
            bench.host.enter_step(&format!("12.{step}"));
            bench.host.answer(REQUEUE, "");
            bench.set_job(&format!("RUNNING {job} 0"));
            let variables = variables(&format!("SLURM_JOB_ID=12 SLURM_STEP_ID={step}"));
            let caller = bench.caller(&variables);
            let devices = &bench.inventory.devices;

            assert_eq!(why_stop(&caller, &[&devices[1]]), Ok(None));
            let message = why_stop(&caller, &[&devices[0]]).unwrap();
            let expected = advice.map(|advice| harm::message("n1", "gpu0: it broke", advice));
            assert_eq!(message, expected, "{step} {job}");
            assert_eq!(bench.host.take_commands(), commands);
        }
    }
}
