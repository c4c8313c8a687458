//! The variables by which a vendor's container runtime or hook adds devices, such as
//! `NVIDIA_VISIBLE_DEVICES`.

use devagent_catalog::{Device, DeviceId, Inventory};
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;

/// Whether this value of such a variable adds no device.
pub fn is_off(value: &str) -> bool {
    ["", "void", "none"].contains(&value)
}

/// Whether the value names only these devices, and does so by ids that can mean no others.
pub fn names_only(value: &str, devices: &[&Device]) -> bool {
    let ids = devices
        .iter()
        .filter_map(|device| device.vendor_id())
        .collect_vec();
    value
        .split(',')
        .all(|entry| ids.iter().any(|id| id == entry.trim()))
}

/// The variables that the node's devices have, each with its value for no device.
pub fn switches(inventory: &Inventory) -> impl Iterator<Item = (&'static str, &'static str)> {
    inventory
        .devices
        .iter()
        .filter_map(Device::runtime_switch)
        .unique()
}

/// New values for the variables that the caller has set, so that a container which the command
/// starts gets no devices but the `granted` ones.
pub fn narrowed(
    inventory: &Inventory,
    granted: &[Device],
    variables: &Variables,
) -> Vec<(&'static str, String)> {
    let mut narrowed = Vec::new();
    for (name, off) in switches(inventory) {
        if variables.get(name).is_none_or(|value| is_off(value)) {
            continue;
        }

        let ids = granted
            .iter()
            .filter(|device| device.runtime_switch() == Some((name, off)))
            .filter_map(Device::vendor_id)
            .join(",");
        let value = if ids.is_empty() { off.to_owned() } else { ids };
        narrowed.push((name, value));
    }
    narrowed
}

/// Fails if one of the caller's variables would add devices other than the `exported` ones.
/// enroot's hooks obey that variable rather than an option, so no export can overrule it.
///
/// `hidden` are the devices that the caller cannot open, which no hook can add.
pub fn check_for_enroot(
    inventory: &Inventory,
    exported: &[&Device],
    hidden: &[DeviceId],
    variables: &Variables,
) -> Result<()> {
    for device in &inventory.devices {
        let Some((name, _)) = device.runtime_switch() else {
            continue;
        };
        let Some(value) = variables.get(name) else {
            continue;
        };
        let is_exported = exported.iter().any(|other| other.id == device.id);
        if is_exported || hidden.contains(&device.id) {
            continue;
        }

        if !is_off(value) && !names_only(value, exported) {
            return Err(Code::Never.because(format!(
                "{name}={value} would have enroot's hook add other GPUs, whatever the options \
                 say; unset it"
            )));
        }
    }
    Ok(())
}
