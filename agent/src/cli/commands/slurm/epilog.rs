//! `slurm epilog`: ends a job's report, so that it is in the shared folder when the job is over.

use std::time::Duration;

use hyper::Method;

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::base::sync;
use crate::cli::terminal;
use crate::client::backend;
use crate::config::global::Global;
use crate::slurm::step::SLURM_JOB_ID;

/// After this long the epilog succeeds, whatever it is waiting for.
const TIMEOUT: Duration = Duration::from_millis(1650);

/// Slurm drains a node whose epilog fails, so a failure is only a warning. No report is lost by
/// one: the agent also notices a job's end by itself, and so does the next agent.
pub(super) fn epilog(global: &Global, variables: Variables) -> Result<()> {
    if let Err(failure) = report_in_time(global.clone(), variables) {
        terminal::warn(format_args!(
            "the epilog does not wait for the job's report: {failure}"
        ));
    }
    Ok(())
}

fn report_in_time(global: Global, variables: Variables) -> Result<()> {
    sync::within(TIMEOUT, "it has run out of time", move || {
        report(&global, &variables)
    })
}

/// Reads neither the config nor the shared folder, either of which may be on a disk that hangs.
fn report(global: &Global, variables: &Variables) -> Result<()> {
    let Some(Ok(job)) = variables.get(SLURM_JOB_ID).map(|id| id.parse()) else {
        return Err(Code::Usage.because(format!("{SLURM_JOB_ID} names no job")));
    };

    let agent = backend::need_agent(global, "it")?.impatient();
    if agent.close_job(job)?.is_empty() {
        return Ok(());
    }
    agent.send(&Method::POST, "/v1/reports/flush", &())
}
