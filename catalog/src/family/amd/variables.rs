//! The variables that ROCr and HIP read.

use crate::family::environment::{Environment, Inherited, Site, View, Visibility, pick};
use crate::model::family::Family;

pub(super) const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ORDINAL: &str = "GPU_DEVICE_ORDINAL";

/// Each of these selects among the GPUs that ROCr's variable has left. HIP reads CUDA's variable
/// only if its own is not set.
const STACKED: [&str; 3] = [HIP, CUDA, ORDINAL];

pub(super) fn expose(view: &View<'_>, environment: &mut Environment) {
    // In a container the render nodes alone decide, and the host's numbers would be wrong.
    if let Site::Container { .. } = view.site {
        return;
    }

    if !view.preferences.indices
        && let Some(uuids) = view.uuids()
    {
        environment.set_list(ROCR, uuids);
    } else {
        let indices = view.devices().filter_map(|device| view.index(device));
        environment.set_list(ROCR, indices);
    }

    for name in STACKED {
        environment.unset(name);
    }
    // Ray refuses ROCr's variable without HIP's. Setting it also keeps HIP from reading an NVIDIA
    // GPU's variable.
    environment.set_list(HIP, 0..view.held.len());
}

/// Slurm copies ROCr's list into the stacked variables, where it would select a second time. This
/// takes those copies away.
pub(super) fn complete_indices(inherited: &Inherited<'_>, environment: &mut Environment) {
    let Some(list) = inherited.variable(ROCR) else {
        return;
    };
    let stacked = stacked_variables(inherited);

    // Any other value is the user's own choice.
    let has_other_value = stacked
        .iter()
        .filter_map(|name| inherited.variable(name))
        .any(|value| value != list);
    if has_other_value {
        return;
    }

    for name in stacked {
        environment.unset(name);
    }
    environment.set_list(HIP, 0..list.split_terminator(',').count());
}

pub(super) fn inherit(inherited: &Inherited<'_>) -> Vec<Visibility> {
    let rocr_list = inherited.variable(ROCR);
    let mut visible = match &rocr_list {
        Some(list) => pick(list, &inherited.accessible),
        None => inherited.accessible.clone(),
    };

    // By default Slurm sets all of the variables to one list, which is meant to apply once.
    let stacked_list = stacked_variables(inherited)
        .iter()
        .find_map(|name| inherited.variable(name));
    if let Some(list) = &stacked_list
        && stacked_list != rocr_list
    {
        visible = pick(list, &visible);
    }

    visible.into_iter().map(Visibility::whole).collect()
}

/// On a node that also has an NVIDIA GPU, CUDA's variable is about that GPU.
fn stacked_variables(inherited: &Inherited<'_>) -> &'static [&'static str] {
    let devices = &inherited.inventory.devices;
    let has_nvidia = devices.iter().any(|device| device.family == Family::Nvidia);
    if has_nvidia {
        &[HIP, ORDINAL]
    } else {
        &STACKED
    }
}
