//! Which of the node's devices a Slurm job or step was given.
//!
//! A device cgroup knows best. Without one, Slurm's variables name the `gpu` devices, and only the
//! controller knows those of any other name.

#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use devagent_catalog::{Device, DeviceId, Inventory, Owner};
use devagent_exporters::slurm::confines_every_name;
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::config::launcher::FIRST_RESERVED_STEP;
use crate::protocol::leases::LEASE_VARIABLE;
use crate::slurm::gres::{self, GPU, Gres, SLURM_JOB_GPUS, SLURM_STEP_GPUS};
use crate::slurm::node::{SLURMD_NODENAME, SlurmNode};
use crate::slurm::report::{self, JobReport};
use crate::slurm::step;

/// Lists the variables that the task prolog has set, so that they can be told from Slurm's.
pub(super) const SET_BY_PROLOG: &str = "DEVAGENT_SLURM_VARIABLES";

/// The Slurm job that the caller runs in.
pub struct SlurmCaller<'a> {
    pub node: SlurmNode,
    /// The folder from which the machine is read.
    root: Option<&'a Path>,
    pub(super) variables: &'a Variables,
    job: &'a str,
    pid: u32,
    cgroup: Cgroup<'a>,
    /// How long the controller may take.
    timeout: Duration,
    report: OnceCell<Result<JobReport>>,
}

/// What is known of the caller's device cgroup.
#[derive(Clone, Copy, PartialEq)]
pub enum Cgroup<'a> {
    /// The caller is this process, which can try each file.
    Own,
    Denies(&'a HashSet<String>),
    Unreadable,
}

#[derive(Default)]
pub struct Share {
    /// The devices that an unreadable cgroup must deny the caller, by Slurm's config.
    pub denied: Vec<DeviceId>,
    /// The devices that are Slurm's to give, and that it has not given to the caller.
    pub foreign: Vec<DeviceId>,
    /// The variables in which Slurm has put indices that mean other devices to their runtime.
    pub misleading: Vec<&'static str>,
    /// Set where Slurm could not be asked, so that none of its devices counts as the caller's.
    pub error: Option<String>,
}

/// The places of the caller's devices among the gres of one name.
enum Given {
    ByCgroup(Vec<usize>),
    ByIndex(Vec<usize>),
}

/// A runtime's variable, such as `CUDA_VISIBLE_DEVICES`, that Slurm has set to its own indices.
#[derive(Clone, PartialEq, Eq, Hash)]
struct IndexVariable {
    name: &'static str,
    indices: Vec<usize>,
}

/// The names of the variables that the task prolog has set for this process or for an ancestor.
pub(super) fn set_by_prolog(variables: &Variables) -> Vec<&str> {
    match variables.get(SET_BY_PROLOG) {
        Some(list) => list.split_terminator(',').collect(),
        None => Vec::new(),
    }
}

/// The devices of all gres but those at these places.
fn devices_outside(named: &[&Gres<'_>], places: &[usize]) -> Vec<DeviceId> {
    let others = (0..named.len()).filter(|place| !places.contains(place));
    let devices = others.filter_map(|place| named[place].device);
    devices.map(|device| device.id.clone()).collect()
}

impl<'a> SlurmCaller<'a> {
    /// `None` outside a job. `find_node` is then not called.
    pub fn new(
        root: Option<&'a Path>,
        variables: &'a Variables,
        timeout: Duration,
        find_node: impl FnOnce() -> SlurmNode,
    ) -> Option<Self> {
        let job = step::named_job(variables)?;
        let node = find_node();
        Some(Self {
            pid: node.host().own_pid(),
            cgroup: Cgroup::Own,
            node,
            root,
            variables,
            job,
            timeout,
            report: OnceCell::new(),
        })
    }

    /// For a caller that is another process than this one.
    pub fn of_process(self, pid: u32, cgroup: Cgroup<'a>) -> Self {
        Self {
            pid,
            cgroup,
            ..self
        }
    }

    pub fn share(&self, inventory: &Inventory) -> Share {
        let all = self.node.gres(inventory, self.variables);
        let mut share = Share::default();
        let mut own = Vec::new();
        for (name, named) in all.iter().into_group_map_by(|gres| &gres.name) {
            // A gres may be anything, such as a scratch disk.
            if named.iter().all(|gres| gres.device.is_none()) {
                continue;
            }
            match self.given(name, &named, Some(inventory)) {
                Ok(Given::ByCgroup(places)) => {
                    if self.cgroup == Cgroup::Unreadable {
                        share.denied.extend(devices_outside(&named, &places));
                    }
                    own.extend(self.devices_in_cgroup(inventory, &named, &places, &mut share));
                }
                Ok(Given::ByIndex(indices)) => {
                    own.extend(self.devices_at(inventory, &named, indices, &mut share));
                }
                Err(failure) => {
                    let job = self.job;
                    share.error = Some(format!(
                        "the devices of Slurm job {job} are unknown, because {failure}"
                    ));
                }
            }
        }

        for device in &inventory.devices {
            let is_slurms = gres::lists(&all, device) || gres::is_slurms(device);
            if is_slurms && own.iter().all(|other| other.id != device.id) {
                share.foreign.push(device.id.clone());
            }
        }
        share
    }

    /// Whether the caller is known to have no device. This needs no inventory.
    pub(super) fn has_nothing(&self) -> bool {
        if self.node.gres_path.is_none() || gres::has_gpu_variables(self.variables) {
            return false;
        }

        let listed = self.node.listed(&[]);
        for (name, named) in listed.iter().into_group_map_by(|gres| &gres.name) {
            match self.given(name, &named, None) {
                Ok(Given::ByCgroup(places) | Given::ByIndex(places)) if places.is_empty() => {}
                _ => return false,
            }
        }
        true
    }

    /// The controller's report of the job. The controller is asked at most once.
    pub(super) fn report(&self) -> Result<&JobReport> {
        let answer = self
            .report
            .get_or_init(|| report::of_own_job(&self.node, self.pid, self.job, self.timeout));
        answer.as_ref().map_err(Clone::clone)
    }

    /// Takes the first source that knows. `named` are all the gres that have this name.
    fn given(
        &self,
        name: &str,
        named: &[&Gres<'_>],
        inventory: Option<&Inventory>,
    ) -> Result<Given> {
        if self.cgroup == Cgroup::Unreadable && self.is_confined(name) {
            return Ok(Given::ByCgroup(self.infer_cgroup(name)?));
        }

        let permitted = named
            .iter()
            .positions(|gres| !self.is_denied(gres))
            .collect_vec();
        // A device that the agent has closed for a lease says nothing of the job's own cgroup.
        let enforces_leases = inventory.is_some_and(|inventory| inventory.node.enforces_leases);
        let has_cgroup = named.iter().enumerate().any(|(place, gres)| {
            let is_local = gres
                .device
                .is_some_and(|device| device.policy.owner == Owner::Local);
            let may_be_leased = enforces_leases && is_local && !self.is_confined(name);
            !permitted.contains(&place) && !may_be_leased
        });
        if has_cgroup {
            return Ok(Given::ByCgroup(permitted));
        }

        if name == GPU
            && let Some(indices) = self.gpus_in_variables()
        {
            return Ok(Given::ByIndex(indices));
        }

        // A cgroup that denies nothing has given the caller everything. It cannot deny a file that
        // is not there, though.
        let mut files = named.iter().flat_map(|gres| &gres.files);
        if files.all(|file| self.node.host().has_device_file(file)) && self.is_confined(name) {
            return Ok(Given::ByCgroup(permitted));
        }

        Ok(Given::ByIndex(report::indices_named(
            &self.report()?.indices,
            name,
        )))
    }

    /// The places of the gres that Slurm says that it has put into a cgroup which cannot be read.
    fn infer_cgroup(&self, name: &str) -> Result<Vec<usize>> {
        let places = match self.gpus_in_variables() {
            Some(indices) if name == GPU => indices,
            _ => report::indices_named(&self.report()?.indices, name),
        };

        // Where each task is bound to some of its step's GPUs, all are told the first task's.
        let of_step = self.variables.get("SLURM_GPUS_ON_NODE");
        let is_bound = of_step.is_some_and(|count| count.parse() != Ok(places.len()));
        if name == GPU && is_bound && self.variables.contains_key(SLURM_STEP_GPUS) {
            return Err(Code::Failed.because(
                "only the task's cgroup says which of the step's it has, and the agent cannot read \
                 that; use the `devagent` command, or send the ids of the devices as `within`",
            ));
        }
        Ok(places)
    }

    fn is_denied(&self, gres: &Gres<'_>) -> bool {
        gres.files.iter().any(|file| match self.cgroup {
            Cgroup::Own => self.node.host().is_denied(file, self.root),
            Cgroup::Denies(denied) => denied.contains(file),
            Cgroup::Unreadable => false,
        })
    }

    /// Whether a cgroup would deny the caller any device of this name that is not its own.
    fn is_confined(&self, name: &str) -> bool {
        let host = self.node.host();
        if !self.node.constrains_devices() || step::find(host, self.pid).is_none() {
            return false;
        }
        if name == GPU {
            return true;
        }
        let Some(version) = self.node.tools.version(self.timeout) else {
            return false;
        };
        confines_every_name(&version) == Some(true)
    }

    /// The indices of the caller's `gpu` devices, or `None` if its variables do not tell.
    fn gpus_in_variables(&self) -> Option<Vec<usize>> {
        if let Some(list) = self.variables.get(SLURM_STEP_GPUS) {
            return gres::parse_indices(list);
        }
        if let Some(list) = self.variables.get(SLURM_JOB_GPUS) {
            // A step inherits the job's variable even when it has asked for no GPU.
            if self.is_numbered_step() {
                return Some(Vec::new());
            }
            return gres::parse_indices(list);
        }
        // Only a process that slurmd did not start, such as an ssh login, can have GPUs and no
        // variable.
        if self.variables.contains_key(SLURMD_NODENAME) {
            return Some(Vec::new());
        }
        None
    }

    /// Whether the caller runs in a step of srun's, and not in the job's script or shell.
    fn is_numbered_step(&self) -> bool {
        let Some(id) = self.variables.get("SLURM_STEP_ID") else {
            return false;
        };
        id.parse::<u32>().is_ok_and(|id| id < FIRST_RESERVED_STEP)
    }

    /// In a cgroup, a runtime counts only what it can open, and so does Slurm. The indices are thus
    /// right, except for a partition that no index can select.
    fn devices_in_cgroup<'d>(
        &self,
        inventory: &Inventory,
        named: &[&Gres<'d>],
        places: &[usize],
        share: &mut Share,
    ) -> Vec<&'d Device> {
        let own = gres::devices_by_file(named, places);
        let mut partitions = own.iter().filter(|device| device.partition.is_some());
        if partitions.any(|device| gres::runtime_index(inventory, device).is_none()) {
            let variables = self.index_variables(named);
            share
                .misleading
                .extend(variables.iter().map(|variable| variable.name));
        }
        own
    }

    /// The devices that Slurm's indices give a caller that no cgroup confines.
    fn devices_at<'d>(
        &self,
        inventory: &Inventory,
        named: &[&Gres<'d>],
        mut indices: Vec<usize>,
        share: &mut Share,
    ) -> Vec<&'d Device> {
        // A job that does not use devagent opens the GPU that its index selects, so one that does
        // must take the same.
        if let Some(devices) = gres::devices_by_runtime(inventory, named, &indices) {
            return devices;
        }

        for variable in self.index_variables(named) {
            share.misleading.push(variable.name);
            // Slurm may have bound fewer devices to this task than its step has.
            if variable.indices.iter().all(|index| indices.contains(index)) {
                indices = variable.indices;
            }
        }
        gres::devices_by_file(named, &indices)
    }

    fn index_variables(&self, named: &[&Gres<'_>]) -> Vec<IndexVariable> {
        named
            .iter()
            .filter_map(|gres| self.index_variable(gres))
            .unique()
            .collect()
    }

    /// The index variable of a device, if Slurm has set it and devagent has not replaced it since.
    fn index_variable(&self, gres: &Gres<'_>) -> Option<IndexVariable> {
        if !gres.has_index_variable || self.variables.contains_key(LEASE_VARIABLE) {
            return None;
        }
        let name = gres.device?.index_variable()?;
        let indices = gres::parse_indices(self.variables.get(name)?)?;

        // A step gets Slurm's indices anew, whatever the prolog gave its batch script.
        let is_from_prolog = set_by_prolog(self.variables).contains(&name)
            && self.gpus_in_variables().as_ref() != Some(&indices);
        if is_from_prolog {
            return None;
        }
        Some(IndexVariable { name, indices })
    }
}
