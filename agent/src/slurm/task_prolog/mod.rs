//! The task prolog's output: the variables for a task's devices, and warnings for the job's user.
//!
//! Slurm obeys the lines of a prolog that start with `export`, `unset` or `print`.

mod last_check;
mod partitions;
#[cfg(test)]
mod tests;

use std::time::Duration;

use devagent_catalog::{
    Device, DeviceId, Environment, Held, Inventory, Occupancy, Preferences, Site, Visibility,
    place, text,
};
use itertools::Itertools;

use crate::base::failure::Failure;
use crate::base::process::Variables;
use crate::config::launcher::FIRST_RESERVED_STEP;
use crate::slurm::faults;
use crate::slurm::harm::{self, FaultyDevice};
use crate::slurm::node::SLURMD_NODENAME;
use crate::slurm::share::{SET_BY_PROLOG, SlurmCaller, set_by_prolog};

/// How long the controller may hold up a task.
pub const TIMEOUT: Duration = Duration::from_secs(3);

/// One task that is about to start, with what the kernel and Slurm leave it.
pub struct Task<'a> {
    pub caller: &'a SlurmCaller<'a>,
    pub inventory: &'a Inventory,
    /// The devices that the task may use.
    pub within: &'a [Visibility],
    /// The devices that it cannot open.
    pub hidden: &'a [DeviceId],
    /// The variables in which Slurm has put indices that mean other devices to their runtime.
    pub misleading: &'a [&'static str],
    /// Why Slurm could not be asked for the task's devices.
    pub slurm_error: Option<&'a str>,
    /// Why the scan was made with the default config.
    pub config_error: Option<&'a Failure>,
    /// Finds out who holds the devices. That may take a request to the agent.
    pub occupancy: &'a dyn Fn() -> Occupancy,
}

/// Whether the task has no device and inherits no variable of the prolog's. Such a task needs no
/// inventory.
pub fn has_nothing_to_do(caller: &SlurmCaller<'_>) -> bool {
    set_by_prolog(caller.variables).is_empty()
        && caller.variables.contains_key(SLURMD_NODENAME)
        && caller.has_nothing()
}

/// The line that puts a warning into the job's output. It is empty for all but a step's first task
/// on the node.
pub fn warning(variables: &Variables, message: &str) -> String {
    if !is_first_task(variables) {
        return String::new();
    }
    format!("print devagent: warning: {}\n", text::printable(message))
}

fn is_first_task(variables: &Variables) -> bool {
    variables.get("SLURM_LOCALID").is_none_or(|id| id == "0")
}

impl<'a> Task<'a> {
    /// What the prolog prints in place of its output, if the task must not start. This may requeue
    /// the job.
    pub fn refusal(&self) -> Option<String> {
        let message = match last_check::why_stop(self.caller, &self.devices()) {
            Ok(message) => message?,
            Err(failure) => {
                tracing::debug!("the task starts in spite of a fault: {failure}");
                return None;
            }
        };
        if !is_first_task(self.caller.variables) {
            return Some(String::new());
        }
        Some(format!("print {message}\n"))
    }

    /// All that the prolog prints.
    pub fn output(&self) -> String {
        let variables = self.caller.variables;
        let devices = self.devices();
        let environment = self.environment(&devices);

        let mut output = String::new();
        // The other tasks print no warning, so they need not ask what there is to warn of.
        if is_first_task(variables) {
            for message in self.warnings(&devices).iter().chain(&environment.warnings) {
                output += &warning(variables, message);
            }
        }

        // A step inherits what the prolog gave its batch script, which may have had other devices.
        let stale = set_by_prolog(variables)
            .into_iter()
            .filter(|name| !environment.set.contains_key(*name));
        for name in environment
            .unset
            .iter()
            .map(String::as_str)
            .chain(stale)
            .unique()
        {
            output += &format!("unset {name}\n");
        }

        for (name, value) in &environment.set {
            output += &export(name, value);
        }
        output += &export(SET_BY_PROLOG, &environment.set.keys().join(","));
        output
    }

    /// The devices that Slurm has given the task, in the order of Slurm's indices.
    fn devices(&self) -> Vec<&'a Device> {
        let all = self.caller.node.gres(self.inventory, self.caller.variables);
        all.into_iter()
            .filter_map(|gres| gres.device)
            .filter(|device| {
                self.within
                    .iter()
                    .any(|visible| visible.device == device.id)
            })
            .collect()
    }

    /// An index variable that Slurm has set is kept, because Slurm's is the finer one where it
    /// binds GPUs to tasks. It only gets the variables that must go with it.
    fn environment(&self, devices: &[&Device]) -> Environment {
        let mut indexed_by_slurm = Vec::new();
        let mut others = Vec::new();
        for &device in devices {
            if self.has_index_from_slurm(device) {
                indexed_by_slurm.push(device);
            } else {
                others.push(Held::whole(device));
            }
        }

        let variables = self.caller.variables;
        let preferences =
            Preferences::of_caller(self.inventory, &|name| variables.get(name).cloned());
        let site = Site::Host {
            hidden: self.hidden,
        };
        let mut environment =
            Environment::new(self.inventory, &others, &others, site, &preferences);
        environment.complete_indices(self.inventory, &indexed_by_slurm, &|name| {
            self.variable_not_from_prolog(name)
        });
        environment
    }

    fn has_index_from_slurm(&self, device: &Device) -> bool {
        let Some(name) = device.index_variable() else {
            return false;
        };
        self.variable_not_from_prolog(name).is_some() && !self.misleading.contains(&name)
    }

    fn variable_not_from_prolog(&self, name: &str) -> Option<String> {
        let variables = self.caller.variables;
        if set_by_prolog(variables).contains(&name) {
            return None;
        }
        variables.get(name).cloned()
    }

    fn warnings(&self, devices: &[&Device]) -> Vec<String> {
        let mut warnings = Vec::new();
        let held = devices.iter().copied().map(Held::whole).collect_vec();
        if let Some(rule) = place::broken_group(&held) {
            warnings.push(format!("Slurm's choice may not work as one job: {rule}"));
        }
        let faulty = devices
            .iter()
            .copied()
            .filter_map(FaultyDevice::of)
            .collect_vec();
        if !faulty.is_empty() {
            warnings.push(format!("hardware fault: {}", harm::describe(&faulty)));
        }
        if let Some(message) = self.shared_devices(devices) {
            warnings.push(message);
        }
        if !self.is_later_step()
            && let Some(message) = partitions::warning(self.caller, self.inventory, devices)
        {
            warnings.push(message);
        }
        if let Some(error) = self.slurm_error {
            warnings.push(error.to_owned());
        }
        if let Some(failure) = self.config_error
            && !devices.is_empty()
        {
            warnings.push(format!("{failure}; the defaults are used instead"));
        }
        warnings
    }

    /// What holds for the whole job is said once, so that a thousand steps ask the controller no
    /// more than one.
    fn is_later_step(&self) -> bool {
        let Some(step) = self.caller.variables.get("SLURM_STEP_ID") else {
            return false;
        };
        step.parse()
            .is_ok_and(|step: u32| (1..FIRST_RESERVED_STEP).contains(&step))
    }

    /// A job gets a device that is held under another owner if an operator resumes a contested node
    /// by hand. The holder is not named, since the site may hide its users from each other.
    fn shared_devices(&self, devices: &[&Device]) -> Option<String> {
        if devices.is_empty() {
            return None;
        }

        let occupancy = (self.occupancy)();
        let shared = devices
            .iter()
            .filter(|device| faults::is_held_outside_slurm(device, &occupancy));
        let names = shared
            .map(|device| device.name.as_str())
            .sorted_by(|a, b| text::natural(a, b));
        let names = text::folded(names);
        if names.is_empty() {
            return None;
        }
        Some(format!(
            "this job shares {names} with a holder outside Slurm"
        ))
    }
}

fn export(name: &str, value: &str) -> String {
    format!("export {name}={}\n", text::printable(value))
}
