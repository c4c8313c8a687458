//! The devices that Slurm gives out on this node, and the indices by which it names them.

use devagent_catalog::{
    Device, DeviceRole, Environment, Held, Inventory, Owner, Preferences, Site,
};
use devagent_exporters::slurm::GresDevice;

use crate::base::process::Variables;
use crate::slurm::node::SlurmNode;

pub(super) const GPU: &str = "gpu";
const NPU: &str = "npu";

/// The variables in which Slurm lists the indices of a job's and of a step's `gpu` devices.
pub(super) const SLURM_JOB_GPUS: &str = "SLURM_JOB_GPUS";
pub(super) const SLURM_STEP_GPUS: &str = "SLURM_STEP_GPUS";

/// One device that Slurm gives out.
pub struct Gres<'a> {
    pub name: String,
    pub gres_type: Option<String>,
    pub files: Vec<String>,
    /// `None` if no device has its files.
    pub device: Option<&'a Device>,
    /// Slurm puts its own index of this device into the variable that the device's runtime reads.
    pub has_index_variable: bool,
}

impl<'a> Gres<'a> {
    fn of_line(listed: &GresDevice, devices: &'a [Device]) -> Self {
        let device = devices
            .iter()
            .find(|device| device.nodes.iter().any(|file| listed.files.contains(file)));
        let flag = device.and_then(Device::slurm_env_flag);
        Self {
            name: listed.name.clone(),
            gres_type: listed.gres_type.clone(),
            files: listed.files.clone(),
            device,
            has_index_variable: listed.name == GPU
                && flag.is_some_and(|flag| listed.has_env_flag(flag)),
        }
    }

    fn unlisted(name: &str, device: &'a Device) -> Self {
        Self {
            name: name.to_owned(),
            gres_type: None,
            files: device.nodes.clone(),
            device: Some(device),
            has_index_variable: device.slurm_env_flag().is_some(),
        }
    }
}

impl SlurmNode {
    /// What gres.conf lists for this node, each with the one of `devices` that has its files.
    pub fn listed<'a>(&self, devices: &'a [Device]) -> Vec<Gres<'a>> {
        let lines = self.gres_conf.devices_of(&self.name);
        lines
            .into_iter()
            .map(|listed| Gres::of_line(listed, devices))
            .collect()
    }

    /// The accelerators that gres.conf gives to Slurm, by their files or by `AutoDetect`.
    pub(super) fn accelerators<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Device> {
        let gres = if self.has_autodetect() {
            self.gres(inventory, &Variables::new())
        } else {
            self.listed(&inventory.devices)
        };
        gres.into_iter()
            .filter_map(|gres| gres.device)
            .filter(|device| !device.is_nic())
            .collect()
    }

    /// The node's gres, in the order of Slurm's indices. The devices that slurmd detects, or that
    /// no file lists, are in their runtime's order.
    pub fn gres<'a>(&self, inventory: &'a Inventory, variables: &Variables) -> Vec<Gres<'a>> {
        let mut all = self.listed(&inventory.devices);
        if self.has_autodetect() {
            if all.iter().all(|gres| gres.name != GPU) {
                add_detected(&mut all, inventory);
            }
            all.sort_by_key(|gres| {
                if gres.name == GPU {
                    gres.device.map(runtime_key)
                } else {
                    None
                }
            });
        } else if all.is_empty() {
            all = owned_by_slurm(inventory, variables);
            all.sort_by_key(|gres| gres.device.map(runtime_key));
        }
        all
    }
}

/// Sorts devices as their runtimes count them. Those that have no device file come last.
fn runtime_key(device: &Device) -> impl Ord + use<> {
    (
        device.nodes.is_empty(),
        device.family,
        device.runtime_order(),
    )
}

fn accelerators_for_jobs(inventory: &Inventory) -> impl Iterator<Item = &Device> {
    inventory
        .devices
        .iter()
        .filter(|device| !device.is_nic() && !device.is_set_aside())
}

fn has_gpus(inventory: &Inventory) -> bool {
    inventory
        .devices
        .iter()
        .any(|device| device.role() == DeviceRole::Gpu)
}

/// Adds what `AutoDetect` finds. On a node with no GPU, it calls the other accelerators `gpu`.
fn add_detected<'a>(all: &mut Vec<Gres<'a>>, inventory: &'a Inventory) {
    let has_gpus = has_gpus(inventory);
    for device in accelerators_for_jobs(inventory) {
        let is_gpu = device.role() == DeviceRole::Gpu || !has_gpus;
        if is_gpu
            && device.policy.owner != Owner::None
            && is_of_main_family(device, inventory)
            && !lists(all, device)
        {
            all.push(Gres::unlisted(GPU, device));
        }
    }
}

/// A plugin finds one vendor's GPUs, and so not the graphics of another vendor's CPU.
fn is_of_main_family(device: &Device, inventory: &Inventory) -> bool {
    let devices = &inventory.devices;
    devices
        .iter()
        .any(|other| other.family == device.family && !other.is_passed_over(devices))
}

/// The gres of a node for which no gres.conf lists a device. On a node with no GPU, the caller's
/// variables show whether the site calls the other accelerators `gpu`.
fn owned_by_slurm<'a>(inventory: &'a Inventory, variables: &Variables) -> Vec<Gres<'a>> {
    let all_are_gpus = !has_gpus(inventory) && has_gpu_variables(variables);
    let mut all = Vec::new();
    for device in accelerators_for_jobs(inventory) {
        if device.policy.owner == Owner::Slurm {
            let is_gpu = all_are_gpus || device.role() == DeviceRole::Gpu;
            all.push(Gres::unlisted(if is_gpu { GPU } else { NPU }, device));
        }
    }
    all
}

/// Whether one of these gres is the device.
pub fn lists(all: &[Gres<'_>], device: &Device) -> bool {
    all.iter()
        .filter_map(|gres| gres.device)
        .any(|other| other.id == device.id)
}

/// Whether a device serves Slurm alone.
pub fn is_slurms(device: &Device) -> bool {
    device.policy.dedicated && device.policy.owner == Owner::Slurm
}

pub fn slurm_owns_devices(inventory: &Inventory) -> bool {
    inventory.devices.iter().any(is_slurms)
}

/// Whether Slurm has given the caller's job something under the name `gpu`.
pub fn has_gpu_variables(variables: &Variables) -> bool {
    variables.contains_key(SLURM_JOB_GPUS) || variables.contains_key(SLURM_STEP_GPUS)
}

/// Parses a list such as `0,2`.
pub(super) fn parse_indices(list: &str) -> Option<Vec<usize>> {
    list.split_terminator(',')
        .map(|index| index.parse().ok())
        .collect()
}

/// The number that selects a device in its runtime's variable. A MIG instance has none.
pub(super) fn runtime_index(inventory: &Inventory, device: &Device) -> Option<usize> {
    let preferences = Preferences {
        indices: true,
        ..Preferences::default()
    };
    let held = [Held::whole(device)];
    let environment = Environment::new(
        inventory,
        &held,
        &held,
        Site::Host { hidden: &[] },
        &preferences,
    );
    environment.set.get(device.index_variable()?)?.parse().ok()
}

/// The same GPUs, each at the index by which its runtime selects it. `None` unless Slurm's indices
/// then still give every job a GPU of its own and of its type.
pub fn in_runtime_order<'a>(inventory: &Inventory, gpus: &[&Gres<'a>]) -> Option<Vec<&'a Device>> {
    let mut ordered = vec![None; gpus.len()];
    for gres in gpus {
        let index = runtime_index(inventory, gres.device?)?;
        if gpus.get(index)?.gres_type != gres.gres_type {
            return None;
        }
        ordered[index] = gres.device;
    }
    ordered.into_iter().collect()
}

/// The devices that Slurm means by these indices. `named` are all the gres of one name.
pub(super) fn devices_by_file<'a>(named: &[&Gres<'a>], indices: &[usize]) -> Vec<&'a Device> {
    indices
        .iter()
        .filter_map(|&index| named.get(index)?.device)
        .collect()
}

/// The devices that a runtime opens when Slurm hands it these indices, whichever files Slurm meant.
/// `None` where Slurm does not hand them over, or where they would not keep jobs apart.
pub(super) fn devices_by_runtime<'a>(
    inventory: &Inventory,
    named: &[&Gres<'a>],
    indices: &[usize],
) -> Option<Vec<&'a Device>> {
    if !named.iter().all(|gres| gres.has_index_variable) {
        return None;
    }
    let ordered = in_runtime_order(inventory, named)?;
    Some(
        indices
            .iter()
            .filter_map(|&index| ordered.get(index).copied())
            .collect(),
    )
}

/// The devices that a job with these indices uses. Without a cgroup, those are the GPUs that its
/// runtime takes the indices for. `named` are all the gres of one name.
pub(super) fn devices_at<'a>(
    inventory: &Inventory,
    node: &SlurmNode,
    named: &[&Gres<'a>],
    indices: &[usize],
) -> Vec<&'a Device> {
    if named.iter().all(|gres| gres.has_index_variable)
        && !node.constrains_devices()
        && let Some(devices) = devices_by_runtime(inventory, named, indices)
    {
        return devices;
    }
    devices_by_file(named, indices)
}
