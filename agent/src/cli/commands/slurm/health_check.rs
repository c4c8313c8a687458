//! `slurm health-check`: drains the node while a device is faulty, or is not Slurm's to give.

use crate::base::failure::Result;
use crate::base::process::Variables;
use crate::cli::terminal;
use crate::client::backend::{self, Backend};
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::slurm::drain::Action;
use crate::slurm::faults;
use crate::slurm::health_check::{HealthCheck, Outcome};
use crate::slurm::node::SlurmNode;

pub(super) fn health_check(global: &Global, variables: &Variables, dry_run: bool) -> Result<()> {
    let backend = open_backend(global, variables)?;
    let inventory = backend.devices()?;
    if faults::is_settling(&inventory) {
        return terminal::print("nothing to do: a driver's library has yet to answer\n");
    }

    let policy = backend.slurm_policy(global, terminal::notify);
    let node = SlurmNode::find(
        global.root.as_deref(),
        policy.gres_conf.as_deref(),
        inventory.node.hostname.as_deref(),
        variables,
    );
    let has_agent = matches!(backend, Backend::Agent(_));
    let check = HealthCheck {
        node: &node,
        policy: &policy,
        variables,
        has_agent,
        dry_run,
    };

    let outcome = check.run(&inventory, || backend.devices())?;
    terminal::print(&format!("{}\n", describe(&outcome, &check)))
}

/// The check scans for itself only where there is no agent, and never because one does not answer.
fn open_backend(global: &Global, variables: &Variables) -> Result<Backend> {
    if backend::find_agent(global)?.is_some() {
        return Backend::for_leases(global, Purpose::Inspect, terminal::notify);
    }

    // A hook can find a gres.conf by way of its slurmd, where other commands would not.
    let mut config = global.config_file().load()?;
    if config.slurm.gres_conf.is_none() {
        config.slurm.gres_conf =
            SlurmNode::find(global.root.as_deref(), None, None, variables).gres_path;
    }
    Backend::local(global, config, Purpose::Inspect, terminal::notify)
}

fn describe(outcome: &Outcome, check: &HealthCheck<'_>) -> String {
    let node = &check.node.name;
    let would = if check.dry_run { "would " } else { "" };
    let why_not = match outcome {
        Outcome::Done(Action::Drain(reason)) => return format!("{would}drain {node}: {reason}"),
        Outcome::Done(Action::Resume) => return format!("{would}resume {node}"),
        Outcome::Done(Action::LeaveInService) => "the devices are well".to_owned(),
        Outcome::Done(Action::LeaveDrained(reason)) => {
            format!("{node} is already drained: {reason}")
        }
        Outcome::Done(Action::LeaveToOthers) => {
            format!("someone else has taken {node} out of service")
        }
        Outcome::Done(Action::LeaveForReboot) => {
            format!("{node} stays drained until it has rebooted")
        }
        Outcome::AwaitsAgent => format!("no agent is running, so {node} stays drained"),
        Outcome::JustChanged => "the devices have just changed".to_owned(),
    };
    format!("nothing to do: {why_not}")
}
