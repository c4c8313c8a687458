//! `slurm prolog`: keeps a job from starting on a faulty device.

use std::time::{Duration, Instant};

use devagent_catalog::Inventory;

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::base::sync;
use crate::cli::terminal;
use crate::client::backend::{self, Backend};
use crate::config::global::Global;
use crate::slurm::node::SlurmNode;
use crate::slurm::prolog::{self, Outcome, Prolog};
use crate::slurm::step::SLURM_JOB_ID;

/// Slurm's programs are ended this long after the prolog's start.
const PROGRAMS_TIMEOUT: Duration = Duration::from_millis(1500);
/// After this long the prolog succeeds, whatever it is waiting for.
const TIMEOUT: Duration = Duration::from_millis(1650);

/// Slurm drains a node whose prolog fails, so a failure of the prolog's own is only a warning.
pub(super) fn prolog(global: &Global, variables: Variables) -> Result<()> {
    match check_in_time(global.clone(), variables) {
        Ok(Outcome::Pass) => Ok(()),
        Ok(Outcome::Stop(message)) => {
            let message = message.trim_start_matches("devagent: ");
            Err(Code::Busy.because(message))
        }
        Err(failure) => {
            terminal::warn(format_args!("the prolog lets the job pass: {failure}"));
            Ok(())
        }
    }
}

/// Works on another thread, since even a read of a config file can hang.
fn check_in_time(global: Global, variables: Variables) -> Result<Outcome> {
    sync::within(TIMEOUT, "it has run out of time", move || {
        check(&global, &variables)
    })
}

/// Only the agent knows the faults, so the prolog never scans.
fn check(global: &Global, variables: &Variables) -> Result<Outcome> {
    let start = Instant::now();
    let Some(Ok(job)) = variables.get(SLURM_JOB_ID).map(|id| id.parse()) else {
        return Err(Code::Usage.because(format!("{SLURM_JOB_ID} names no job")));
    };

    let agent = backend::need_agent(global, "it")?.impatient();
    let inventory: Inventory = agent.get("/v1/devices")?;
    if !prolog::has_faults(&inventory) {
        return Ok(Outcome::Pass);
    }

    let policy = Backend::Agent(agent.clone()).slurm_policy(global, |_| ());
    let mut node = SlurmNode::find(
        global.root.as_deref(),
        policy.gres_conf.as_deref(),
        inventory.node.hostname.as_deref(),
        variables,
    );
    node.tools
        .limit_time(PROGRAMS_TIMEOUT.saturating_sub(start.elapsed()));

    let prolog = Prolog {
        node: &node,
        policy: &policy,
        variables,
        job,
    };
    prolog.run(&inventory, || agent.get("/v1/devices"))
}
