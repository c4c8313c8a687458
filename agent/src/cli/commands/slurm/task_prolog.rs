//! `slurm task-prolog`: the variables for a task's devices.

use std::time::Duration;

use devagent_catalog::{Device, Environment, Held, Preferences, Site, place, text};
use itertools::Itertools;

use crate::base::failure::Result;
use crate::base::process::Variables;
use crate::caller::scope::{Leased, Scope, User};
use crate::cli::terminal;
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::slurm::node::SlurmNode;
use crate::slurm::share::{SET_BY_HOOK, SlurmCaller};

/// How long the controller may hold up a task.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Slurm ends a task whose prolog fails, so this only ever warns.
pub(super) fn task_prolog(global: &Global, variables: &Variables) {
    let lines = lines(global, variables)
        .unwrap_or_else(|failure| warning(variables, &format!("the devices' variables are not set: {failure}")));
    let _ = terminal::print(&lines); // The task has gone.
}

/// Slurm shows a task nothing of its prolog but such lines. One task speaks for the node.
fn warning(variables: &Variables, message: &str) -> String {
    let speaks = variables.get("SLURM_LOCALID").is_none_or(|id| id == "0");
    if speaks { format!("print devagent: warning: {}\n", text::printable(message)) } else { String::new() }
}

fn lines(global: &Global, variables: &Variables) -> Result<String> {
    let config = global.config_file().load();
    let own_path = config.as_ref().ok().and_then(|config| config.slurm.gres_conf.clone());
    let node = || SlurmNode::find(global.root.as_deref(), own_path.as_deref(), None, variables);
    // `srun --no-allocate` has no job.
    let Some(mut slurm) = SlurmCaller::new(global, variables, TIMEOUT, node) else { return Ok(String::new()) };
    let by_hook = variables.get(SET_BY_HOOK).into_iter().flat_map(|list| list.split_terminator(',')).collect_vec();
    if by_hook.is_empty() && variables.contains_key("SLURMD_NODENAME") && slurm.has_nothing() {
        return Ok(String::new());
    }
    let silent = |_| ();
    let (backend, inventory) =
        Backend::for_reading_with(global, Purpose::Use, silent, || Ok(config.clone().unwrap_or_default()))?;
    let agents_path = backend.slurm_policy(global, silent).gres_conf;
    slurm.node =
        SlurmNode::find(global.root.as_deref(), agents_path.as_deref(), inventory.node.hostname.as_deref(), variables);
    // Visibility variables do not count here: a step inherits those that this hook gave its batch script.
    let scope = Scope::granted(global, &inventory, Some(&slurm), User::Caller, Leased::Hidden);
    let all = slurm.node.gres(&inventory, variables).into_iter().filter_map(|gres| gres.device).collect_vec();
    // Slurm's own index variables are finer where it binds GPUs to tasks.
    let is_set_by_slurm = |device: &&Device| {
        device.index_variable().is_some_and(|name| {
            variables.contains_key(name) && !by_hook.contains(&name) && !scope.misleading.contains(&name)
        })
    };
    let own = all.into_iter().filter(|device| scope.within.iter().any(|one| one.device == device.id));
    let own = own.collect_vec();
    let rule = place::broken_group(&own.iter().copied().map(Held::whole).collect_vec());
    let (done, left): (Vec<&Device>, Vec<&Device>) = own.into_iter().partition(is_set_by_slurm);
    let left = left.into_iter().map(Held::whole).collect_vec();
    let preferences = Preferences::of_caller(&inventory, &|name| variables.get(name).cloned());
    let mut own = Environment::new(&inventory, &left, &left, Site::Host { hidden: &scope.hidden }, &preferences);
    own.complete_indices(&inventory, &done, &|name| variables.get(name).filter(|_| !by_hook.contains(&name)).cloned());
    let rule = rule.map(|rule| format!("Slurm's choice may not work as one job: {rule}"));
    let bad_config =
        config.err().filter(|_| matches!(backend, Backend::Local(_)) && !(done.is_empty() && left.is_empty()));
    let bad_config = bad_config.map(|failure| format!("{failure}; the defaults are used instead"));
    let warnings = [rule, scope.slurm_error.clone(), bad_config].into_iter().flatten().chain(own.warnings.clone());
    let warnings = warnings.map(|message| warning(variables, &message));
    let inherited = by_hook.into_iter().filter(|name| !own.set.contains_key(*name));
    let unset = own.unset.iter().map(String::as_str).chain(inherited).unique().map(|name| format!("unset {name}\n"));
    let list = (SET_BY_HOOK.to_owned(), own.set.keys().join(","));
    let set = own
        .set
        .iter()
        .chain([(&list.0, &list.1)])
        .map(|(name, value)| format!("export {name}={}\n", text::printable(value)));
    Ok(warnings.chain(unset).chain(set).join(""))
}
