//! The variables that the Neuron runtime and its frameworks read.
//!
//! These variables list logical cores. On trn2 and trn3 a logical core is one or two physical
//! cores, and that number is its width. A device's units have the node's width, but a process may
//! choose another. Units and logical cores are therefore compared by their physical cores.

use std::ops::Range;

use itertools::Itertools;

use crate::family::environment::{Environment, Inherited, Site, View, Visibility};
use crate::model::cpu_list::CpuList;
use crate::model::device::{Device, Numbering};

const RUNTIME_CORES: &str = "NEURON_RT_VISIBLE_CORES";
/// AWS's vLLM plugin takes its cores from this, and stops if the runtime's variable is set.
const VLLM_CORES: &str = "NEURON_VISIBLE_DEVICES";
/// A caller sets this to [`RUNTIME_CORES`] or [`VLLM_CORES`], to choose which of them is written.
const CHOICE: &str = "DEVAGENT_NEURON_VARIABLE";
/// The width of a logical core.
pub(super) const LOGICAL_CORES: &str = "NEURON_LOGICAL_NC_CONFIG";
/// Another name for [`LOGICAL_CORES`].
const CORE_SIZE: &str = "NEURON_RT_VIRTUAL_CORE_SIZE";

/// Whether the runtime can pair physical cores into logical ones.
pub(super) fn can_pair_cores(device: &Device) -> bool {
    matches!(device.architecture.as_deref(), Some("trn2" | "trn3"))
}

/// The number of physical cores in each of a device's units.
fn unit_width(device: &Device) -> u32 {
    match (device.cores, device.units) {
        (Some(cores), Some(units)) if units > 0 => (cores / units).max(1),
        _ => 1,
    }
}

/// The width that the node is set to, or `None` if none of its devices can pair cores.
fn node_width(devices: &[&Device]) -> Option<u32> {
    let device = devices.iter().find(|device| can_pair_cores(device))?;
    Some(unit_width(device))
}

/// The width that a process with these variables runs with.
fn process_width(devices: &[&Device], variable: impl Fn(&str) -> Option<String>) -> u32 {
    let Some(node_width) = node_width(devices) else {
        return 1;
    };

    for name in [LOGICAL_CORES, CORE_SIZE] {
        if let Some(value) = variable(name)
            && let Ok(width @ (1 | 2)) = value.trim().parse::<u32>()
        {
            return width;
        }
    }
    node_width
}

/// The physical cores of one unit. The runtime numbers cores consecutively, through all the devices
/// that it can open.
fn physical_cores(accessible: &[&Device], device: &Device, unit: u32) -> Range<u32> {
    let earlier_devices = accessible.iter().take_while(|other| other.id != device.id);
    let earlier_cores: u32 = earlier_devices.filter_map(|other| other.cores).sum();

    let width = unit_width(device);
    let first = earlier_cores + unit * width;
    first..first + width
}

/// The cores that a caller's [`RUNTIME_CORES`] lists. A garbled list has none.
fn runtime_cores(inherited: &Inherited<'_>) -> Option<CpuList> {
    let list = inherited.variable(RUNTIME_CORES)?;
    Some(list.parse().unwrap_or_default())
}

/// The cores that a caller's [`VLLM_CORES`] lists. Images preset this variable to `all` or to
/// nothing, which is no limit.
fn vllm_cores(inherited: &Inherited<'_>) -> Option<CpuList> {
    let list = inherited.variable(VLLM_CORES)?;
    match list.parse::<CpuList>() {
        Ok(cores) if !cores.is_empty() => Some(cores),
        _ => None,
    }
}

pub(super) fn preferences(inherited: &Inherited<'_>) -> Vec<(&'static str, String)> {
    let mut preferences = Vec::new();

    if let Some(node_width) = node_width(&inherited.accessible) {
        let width = process_width(&inherited.accessible, inherited.variables);
        if width != node_width {
            preferences.push((LOGICAL_CORES, width.to_string()));
        }
        if inherited.variable(CORE_SIZE).is_some() {
            preferences.push((CORE_SIZE, width.to_string()));
        }
    }

    if wants_vllm_variable(inherited) {
        preferences.push((CHOICE, VLLM_CORES.to_owned()));
    }
    preferences
}

fn wants_vllm_variable(inherited: &Inherited<'_>) -> bool {
    match inherited.variable(CHOICE) {
        Some(choice) => choice == VLLM_CORES,
        None => vllm_cores(inherited).is_some() && inherited.variable(RUNTIME_CORES).is_none(),
    }
}

pub(super) fn expose(view: &View<'_>, environment: &mut Environment) {
    if let Site::Container { .. } = view.site {
        let numbers = view
            .devices()
            .filter_map(|device| device.number(Numbering::Index));
        environment.set_list("AWS_NEURON_VISIBLE_DEVICES", numbers);
    }

    let physical = granted_physical_cores(view);
    let width = expose_width(view, &physical, environment);
    // Each core is listed by itself. Ray counts the entries between commas, so it would take a
    // range for one core.
    let logical = physical.iter().map(|core| core / width).dedup();

    for name in [RUNTIME_CORES, VLLM_CORES, "NEURON_RT_NUM_CORES"] {
        environment.unset(name);
    }
    if view.preferences.variable(CHOICE) == Some(VLLM_CORES) {
        environment.set_list(VLLM_CORES, logical);
    } else if !holds_every_core(view) {
        environment.set_list(RUNTIME_CORES, logical);
    }
}

fn granted_physical_cores(view: &View<'_>) -> CpuList {
    let mut cores = Vec::new();
    for held in &view.held {
        for unit in held.unit_indices() {
            cores.extend(physical_cores(&view.accessible, held.device, unit));
        }
    }
    cores.into_iter().collect()
}

fn holds_every_core(view: &View<'_>) -> bool {
    view.held.len() == view.accessible.len() && view.held.iter().all(|held| held.is_whole())
}

/// Sets the width's variables, and returns the width. A model runs only with the width that it was
/// compiled for, so the caller's width is kept wherever the granted cores allow that.
fn expose_width(view: &View<'_>, physical: &CpuList, environment: &mut Environment) -> u32 {
    let Some(node_width) = node_width(&view.accessible) else {
        return 1;
    };

    let mut width = process_width(&view.accessible, |name| {
        view.preferences.variable(name).map(str::to_owned)
    });
    if width == 2 && !are_whole_pairs(physical) {
        environment.warn(format!(
            "{LOGICAL_CORES} is {node_width}, not 2, because the granted cores are not whole pairs"
        ));
        width = node_width;
    }

    // The width is always set, because a container does not have the file that holds the node's.
    environment.set_constant(LOGICAL_CORES, width);
    if view.preferences.variable(CORE_SIZE).is_some() {
        environment.set_constant(CORE_SIZE, width);
    }
    width
}

/// Physical cores are paired 0 with 1, 2 with 3, and so on.
fn are_whole_pairs(physical: &CpuList) -> bool {
    physical.iter().all(|core| physical.contains(core ^ 1))
}

pub(super) fn inherit(inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
    let listed = match (runtime_cores(inherited), vllm_cores(inherited)) {
        (Some(runtime), Some(vllm)) => runtime.intersection(&vllm),
        (Some(cores), None) | (None, Some(cores)) => cores,
        (None, None) => return None,
    };
    let width = process_width(&inherited.accessible, inherited.variables);

    let mut visible = Vec::new();
    for device in &inherited.accessible {
        let unit_count = device.units.unwrap_or(0);
        let mut units = Vec::new();
        for unit in 0..unit_count {
            let mut cores = physical_cores(&inherited.accessible, device, unit);
            if cores.all(|core| listed.contains(core / width)) {
                units.push(unit);
            }
        }

        if units.is_empty() {
            continue;
        }
        if units.len() == unit_count as usize {
            visible.push(Visibility::whole(device));
        } else {
            visible.push(Visibility {
                device: device.id.clone(),
                units: Some(units),
            });
        }
    }
    Some(visible)
}
