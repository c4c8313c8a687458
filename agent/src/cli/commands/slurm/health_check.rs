//! `slurm health-check`: drains the node while a device is faulty, or is not Slurm's to give.

use crate::base::failure::Result;
use crate::base::process::Variables;
use crate::cli::terminal;
use crate::client::backend::{self, Backend};
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::slurm::drain::{self, NodeState, Step};
use crate::slurm::faults;
use crate::slurm::node::SlurmNode;
use crate::slurm::quiet_memo::QuietMemo;

const WELL: &str = "nothing to do: the devices are well";

/// It never goes around an agent that does not answer.
fn open_backend(global: &Global, variables: &Variables) -> Result<Backend> {
    if backend::find_agent(global)?.is_some() {
        return Backend::for_leases(global, Purpose::Look, terminal::notify);
    }
    // A hook can find a gres.conf by way of its slurmd, where other commands would not.
    let mut config = global.config_file().load()?;
    if config.slurm.gres_conf.is_none() {
        config.slurm.gres_conf = SlurmNode::find(global.root.as_deref(), None, None, variables).gres_path;
    }
    Backend::local(global, config, Purpose::Look, terminal::notify)
}

pub(super) fn health_check(global: &Global, variables: &Variables, dry_run: bool) -> Result<()> {
    let backend = open_backend(global, variables)?;
    let inventory = backend.devices()?;
    if inventory.devices.iter().any(|device| device.health().awaits_first_answer) {
        return terminal::print("nothing to do: a driver's library has yet to answer\n");
    }
    let policy = backend.slurm_policy(global, terminal::notify);
    let node = SlurmNode::find(
        global.root.as_deref(),
        policy.gres_conf.as_deref(),
        inventory.node.hostname.as_deref(),
        variables,
    );
    let wanted = drain::reason(&faults::all(&inventory, &node, &policy, variables));
    let is_well = wanted.is_none();

    let memo = QuietMemo::new(&node.name).filter(|_| !dry_run);
    match &memo {
        Some(memo) if !is_well => memo.forget()?,
        Some(memo) if memo.holds() => return terminal::print(&format!("{WELL}\n")),
        _ => {}
    }

    let state = NodeState::ask(&node)?;
    let step = state.step(wanted);
    // Only the agent knows all that it was drained for.
    if matches!(backend, Backend::Local(_)) && state.is_out() && matches!(step, Step::Resume | Step::Drain(_)) {
        return terminal::print(&format!("nothing to do: no agent is running, so {} stays drained\n", node.name));
    }
    // The agent drains the node too, and may have done so since it was asked.
    if step == Step::Resume && !faults::all(&backend.devices()?, &node, &policy, variables).is_empty() {
        return terminal::print("nothing to do: the devices have just changed\n");
    }
    if !dry_run {
        step.take(&node)?;
    }
    if let Some(memo) = memo.filter(|_| is_well && !step.leaves_own_drain()) {
        memo.renew();
    }
    terminal::print(&format!("{}\n", describe(&step, &node.name, dry_run)))
}

fn describe(step: &Step, node: &str, dry_run: bool) -> String {
    let would = if dry_run { "would " } else { "" };
    match step {
        Step::Drain(reason) => format!("{would}drain {node}: {reason}"),
        Step::Resume => format!("{would}resume {node}"),
        Step::LeaveInService => WELL.to_owned(),
        Step::LeaveDrained(reason) => format!("nothing to do: {node} is already drained: {reason}"),
        Step::LeaveToOthers => format!("nothing to do: someone else has taken {node} out of service"),
        Step::LeaveForReboot => format!("nothing to do: {node} stays drained until it has rebooted"),
    }
}
