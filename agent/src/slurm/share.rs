//! Which of the node's devices a Slurm job or step was given.
//!
//! A device cgroup knows best. Without one, `gpu` has variables, and for any other name only the controller knows.

use std::cell::OnceCell;
use std::path::Path;
use std::time::Duration;

use devagent_catalog::{Barrier, Device, DeviceId, Environment, Held, Inventory, Owner, Preferences, Site};
use devagent_exporters::slurm::confines_every_name;
use itertools::Itertools;

use crate::base::failure::Result;
use crate::base::process::Variables;
use crate::config::global::Global;
use crate::config::launcher::FIRST_RESERVED_STEP;
use crate::protocol::leases::LEASE_VARIABLE;
use crate::slurm::node::{GPU, Gres, SlurmNode, has_gpu_variables};
use crate::slurm::report::{self, JobReport};
use crate::slurm::step::{self, SLURM_JOB_ID};

/// The variables that the task prolog has set, so that they can be told from Slurm's.
pub const SET_BY_HOOK: &str = "DEVAGENT_SLURM_VARIABLES";

/// The Slurm job that the caller runs in.
pub struct SlurmCaller<'a> {
    global: &'a Global,
    pub node: SlurmNode,
    variables: &'a Variables,
    job: &'a str,
    /// How long the controller may take.
    timeout: Duration,
    report: OnceCell<Result<JobReport>>,
}

#[derive(Default)]
pub struct Share {
    /// The devices that are Slurm's to give, and that it has not given to the caller.
    pub foreign: Vec<DeviceId>,
    /// The variables in which Slurm has put indices that mean other devices to their runtime.
    pub misleading: Vec<&'static str>,
    /// Set where Slurm could not be asked, so that none of its devices counts as the caller's.
    pub error: Option<String>,
}

/// The places of the caller's devices among those of one name.
enum Given {
    ByCgroup(Vec<usize>),
    ByIndex(Vec<usize>),
}

/// The number that selects a device in its runtime's variable. A MIG instance has none.
fn runtime_index(inventory: &Inventory, device: &Device) -> Option<usize> {
    let preferences = Preferences { indices: true, ..Preferences::default() };
    let held = [Held::whole(device)];
    let environment = Environment::new(inventory, &held, &held, Site::Host { hidden: &[] }, &preferences);
    environment.set.get(device.index_variable()?)?.parse().ok()
}

/// The same GPUs, each at the index by which its runtime selects it. `None` unless Slurm's indices then still give every
/// job a GPU of its own and of its type.
pub fn in_runtime_order<'a>(inventory: &Inventory, gpus: &[&Gres<'a>]) -> Option<Vec<&'a Device>> {
    let mut ordered = vec![None; gpus.len()];
    for gres in gpus {
        let index = runtime_index(inventory, gres.device?)?;
        gpus.get(index).filter(|other| other.gres_type == gres.gres_type)?;
        ordered[index] = gres.device;
    }
    ordered.into_iter().collect()
}

pub(super) fn numbers(list: &str) -> Option<Vec<usize>> {
    list.split_terminator(',').map(|index| index.parse().ok()).collect()
}

impl<'a> SlurmCaller<'a> {
    /// `None` outside a job.
    pub fn new(
        global: &'a Global,
        variables: &'a Variables,
        timeout: Duration,
        node: impl FnOnce() -> SlurmNode,
    ) -> Option<Self> {
        let job = variables.get(SLURM_JOB_ID).filter(|job| !job.is_empty())?;
        Some(Self { global, node: node(), variables, job, timeout, report: OnceCell::new() })
    }

    fn is_denied(&self, file: &str) -> bool {
        let barrier = match (Barrier::of(Path::new(file)), &self.global.root) {
            (Some(Barrier::Absent), Some(root)) => Barrier::under(root, file),
            (barrier, _) => barrier,
        };
        barrier == Some(Barrier::Cgroup)
    }

    /// Whether a cgroup would deny the caller any device of this name that is not its own.
    fn is_confined(&self, name: &str) -> bool {
        self.node.constrains_devices()
            && step::slurm_step(std::process::id()).is_some()
            && (name == GPU
                || self.node.tools.version(self.timeout).and_then(|version| confines_every_name(&version))
                    == Some(true))
    }

    /// A step inherits the job's variable even when it has asked for no GPU. Only a process that slurmd did not start, such
    /// as an ssh login, can have GPUs and no variable.
    fn gpu_indices(&self) -> Option<Vec<usize>> {
        let variables = self.variables;
        let is_step = variables
            .get("SLURM_STEP_ID")
            .and_then(|id| id.parse().ok())
            .is_some_and(|id: u32| id < FIRST_RESERVED_STEP);
        let of_job = variables.get("SLURM_JOB_GPUS").map(|list| if is_step { "" } else { list });
        let none = variables.contains_key("SLURMD_NODENAME").then_some("");
        numbers(variables.get("SLURM_STEP_GPUS").map(String::as_str).or(of_job).or(none)?)
    }

    fn given(&self, name: &str, all: &[&Gres<'_>]) -> Result<Given> {
        let permitted = all.iter().positions(|gres| !gres.files.iter().any(|file| self.is_denied(file))).collect_vec();
        if permitted.len() < all.len() {
            return Ok(Given::ByCgroup(permitted));
        }
        if let Some(indices) = self.gpu_indices().filter(|_| name == GPU) {
            return Ok(Given::ByIndex(indices));
        }
        // A cgroup cannot deny a file that is not there.
        if all.iter().flat_map(|gres| &gres.files).all(|file| Path::new(file).exists()) && self.is_confined(name) {
            return Ok(Given::ByCgroup(permitted));
        }
        let report = self.report.get_or_init(|| report::job_indices(&self.node, self.job, self.timeout)).clone()?;
        Ok(Given::ByIndex(
            report.indices.into_iter().filter(|(other, _)| other == name).map(|(_, index)| index).collect(),
        ))
    }

    /// Whether the caller is known to have no device, which takes no look at the devices themselves.
    pub fn has_nothing(&self) -> bool {
        let listed = self.node.listed(&[]);
        let is_empty = |(name, all): (&String, Vec<&Gres<'_>>)| matches!(self.given(name, &all), Ok(Given::ByCgroup(own) | Given::ByIndex(own)) if own.is_empty());
        self.node.gres_path.is_some()
            && !has_gpu_variables(self.variables)
            && listed.iter().into_group_map_by(|gres| &gres.name).into_iter().all(is_empty)
    }

    /// The index variable of a device, if Slurm has set it and devagent has not replaced it since.
    fn slurms_variable(&self, gres: &Gres<'_>) -> Option<(&'static str, Vec<usize>)> {
        let name = gres
            .device?
            .index_variable()
            .filter(|_| gres.has_index_variable && !self.variables.contains_key(LEASE_VARIABLE))?;
        let is_hooks = self.variables.get(SET_BY_HOOK).is_some_and(|list| list.split(',').contains(&name));
        let indices = numbers(self.variables.get(name)?)?;
        // A step gets Slurm's indices anew, whatever the hook gave its batch script.
        (!is_hooks || self.gpu_indices().is_some_and(|own| own == indices)).then_some((name, indices))
    }

    fn own<'d>(&self, inventory: &Inventory, all: &[&Gres<'d>], given: Given, share: &mut Share) -> Vec<&'d Device> {
        let by_file = |indices: &[usize]| indices.iter().filter_map(|index| all.get(*index)?.device).collect_vec();
        let variables = all.iter().filter_map(|gres| self.slurms_variable(gres)).unique().collect_vec();
        match given {
            // The runtime counts only what it can open, as Slurm then does.
            Given::ByCgroup(indices) => {
                let own = by_file(&indices);
                if own.iter().any(|device| device.partition.is_some() && runtime_index(inventory, device).is_none()) {
                    share.misleading.extend(variables.iter().map(|(name, _)| name));
                }
                own
            }
            Given::ByIndex(mut indices) => {
                // A job that does not use devagent opens the GPU that its index names, whichever file Slurm meant.
                let ordered =
                    all.iter().all(|gres| gres.has_index_variable).then(|| in_runtime_order(inventory, all)).flatten();
                if let Some(ordered) = ordered {
                    return indices.iter().filter_map(|index| ordered.get(*index).copied()).collect();
                }
                for (name, bound) in variables {
                    share.misleading.push(name);
                    // Slurm may have bound fewer to this task.
                    if bound.iter().all(|index| indices.contains(index)) {
                        indices = bound;
                    }
                }
                by_file(&indices)
            }
        }
    }

    pub fn share(&self, inventory: &Inventory) -> Share {
        let all = self.node.gres(inventory, self.variables);
        let mut share = Share::default();
        let mut own = Vec::new();
        for (name, named) in all.iter().into_group_map_by(|gres| &gres.name) {
            // A gres may be anything, such as a scratch disk.
            match named.iter().any(|gres| gres.device.is_some()).then(|| self.given(name, &named)) {
                Some(Ok(given)) => own.extend(self.own(inventory, &named, given, &mut share)),
                Some(Err(failure)) => {
                    share.error = Some(format!("the devices of Slurm job {} are unknown, because {failure}", self.job))
                }
                None => {}
            }
        }
        let is_listed = |device: &Device| all.iter().any(|gres| gres.device.is_some_and(|other| other.id == device.id));
        let slurms = inventory
            .devices
            .iter()
            .filter(|device| is_listed(device) || (device.policy.dedicated && device.policy.owner == Owner::Slurm));
        share.foreign = slurms
            .filter(|device| own.iter().all(|other| other.id != device.id))
            .map(|device| device.id.clone())
            .collect();
        share
    }
}
