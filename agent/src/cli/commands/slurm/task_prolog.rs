//! `slurm task-prolog`: the variables for a task's devices.

use devagent_catalog::{Inventory, Occupancy};

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::caller::scope::{Leased, Scope, User};
use crate::cli::terminal;
use crate::client::backend::{self, Backend};
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::slurm::node::SlurmNode;
use crate::slurm::share::SlurmCaller;
use crate::slurm::task_prolog::{self, Task};

enum Output {
    /// The task is to start with what these lines give it.
    Start(String),
    Stop(String),
}

/// Slurm ends a task whose prolog fails. So this fails only to keep a job off a faulty device, and
/// otherwise warns.
pub(super) fn task_prolog(global: &Global, variables: &Variables) -> Result<()> {
    let (lines, result) = match output(global, variables) {
        Ok(Output::Start(lines)) => (lines, Ok(())),
        Ok(Output::Stop(lines)) => {
            let stop = Code::Busy.because("a device of this job has a fault");
            (lines, Err(stop))
        }
        Err(failure) => {
            let message = format!("the devices' variables are not set: {failure}");
            (task_prolog::warning(variables, &message), Ok(()))
        }
    };
    // This fails only if the task has gone.
    let _ = terminal::print(&lines);
    result
}

fn output(global: &Global, variables: &Variables) -> Result<Output> {
    let root = global.root.as_deref();
    let config = global.config_file().load();
    let own_gres_conf = match &config {
        Ok(config) => config.slurm.gres_conf.as_deref(),
        Err(_) => None,
    };

    let caller = SlurmCaller::new(root, variables, task_prolog::TIMEOUT, || {
        SlurmNode::find(root, own_gres_conf, None, variables)
    });
    // `srun --no-allocate` has no job.
    let Some(mut caller) = caller else {
        return Ok(Output::Start(String::new()));
    };
    if task_prolog::has_nothing_to_do(&caller) {
        return Ok(Output::Start(String::new()));
    }

    // A mistake in the config must not leave the task without its variables.
    let (backend, inventory) = Backend::for_reading_with(
        global,
        Purpose::Use,
        |_| (),
        || Ok(config.clone().unwrap_or_default()),
    )?;
    let config_error = match backend {
        Backend::Local(_) => config.as_ref().err(),
        Backend::Agent(_) => None,
    };

    // A running agent's config may name another gres.conf than the one that was read above.
    let gres_conf = backend.slurm_policy(global, |_| ()).gres_conf;
    caller.node = SlurmNode::find(
        root,
        gres_conf.as_deref(),
        inventory.node.hostname.as_deref(),
        variables,
    );
    caller.node.tools.limit_time(task_prolog::TIMEOUT);

    // Visibility variables do not count here, because a step inherits those that this hook gave its
    // batch script.
    let scope = Scope::granted(
        global,
        &inventory,
        Some(&caller),
        User::Caller,
        Leased::Hidden,
    );
    let task = Task {
        caller: &caller,
        inventory: &inventory,
        within: &scope.within,
        hidden: &scope.hidden,
        misleading: &scope.misleading,
        slurm_error: scope.slurm_error.as_deref(),
        config_error,
        occupancy: &|| occupancy(global, &backend, &inventory),
    };
    if matches!(backend, Backend::Agent(_))
        && let Some(lines) = task.refusal()
    {
        return Ok(Output::Stop(lines));
    }
    Ok(Output::Start(task.output()))
}

/// Who holds the devices. A scan's inventory has all holders, but the short one that the agent
/// gives to a launch lacks the leases.
fn occupancy(global: &Global, backend: &Backend, inventory: &Inventory) -> Occupancy {
    if matches!(backend, Backend::Agent(_)) {
        match full_inventory(global) {
            Ok(full) => return Occupancy::from_inventory(&full),
            Err(failure) => tracing::debug!("the devices' leases are unknown: {failure}"),
        }
    }
    Occupancy::from_inventory(inventory)
}

fn full_inventory(global: &Global) -> Result<Inventory> {
    backend::need_agent(global, "the list of leases")?
        .impatient()
        .get("/v1/devices")
}
