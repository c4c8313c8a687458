//! The driver's device nodes. They appear only on first use, or when `nvidia-modprobe` makes them.

use itertools::Itertools;

use crate::family::nvidia::card::driven_devices;
use crate::family::nvidia::mounts::find_program;
use crate::model::device::{Device, Numbering};
use crate::model::inventory::Inventory;
use crate::root::Root;

/// The nodes that a process needs whichever GPU it uses.
pub(super) fn shared_nodes(root: &Root) -> Vec<String> {
    let mut nodes = vec![
        root.dev("nvidiactl").into_path(),
        root.dev("nvidia-uvm").into_path(),
    ];

    let tools = root.dev("nvidia-uvm-tools");
    if tools.exists() {
        nodes.push(tools.into_path());
    }
    nodes
}

/// The nodes for which the kernel raises no event, so that udev makes no link in `/dev/char`.
pub fn unannounced_nodes(inventory: &Inventory) -> impl Iterator<Item = &String> {
    driven_devices(inventory)
        .flat_map(Device::all_nodes)
        .unique()
}

/// The host path of `nvidia-modprobe`.
pub fn modprobe_path(root: &Root) -> Option<String> {
    find_program(root, "nvidia-modprobe")
}

/// The arguments of each `nvidia-modprobe` call that would create a missing node.
pub fn modprobe_calls(inventory: &Inventory) -> Vec<Vec<String>> {
    driven_devices(inventory)
        .flat_map(calls_for_missing_nodes)
        .unique()
        .map(|call| call.split(' ').map(str::to_owned).collect())
        .collect()
}

/// Tells an operator how to create a device's missing nodes.
pub(super) fn repair_advice(device: &Device) -> Option<String> {
    let steps = calls_for_missing_nodes(device)
        .unique()
        .map(|call| format!("run `nvidia-modprobe {call}`"))
        .collect_vec();
    if steps.is_empty() {
        return None;
    }
    Some(steps.join(", and "))
}

fn calls_for_missing_nodes(device: &Device) -> impl Iterator<Item = String> {
    device
        .missing_nodes
        .iter()
        .filter_map(|node| call_for_node(device, node))
}

/// The arguments, joined by spaces, with which `nvidia-modprobe` creates one of a device's nodes.
fn call_for_node(device: &Device, node: &str) -> Option<String> {
    let minor = device.number(Numbering::Minor)?;
    let name = node.rsplit('/').next()?;

    let call = match name {
        "nvidia-uvm" | "nvidia-uvm-tools" => "-u -c 0".to_owned(),
        "nvidiactl" => "-c 255".to_owned(),
        name if name.starts_with("nvidia-cap") => {
            let gi = device.number(Numbering::GpuInstance)?;
            let ci = device.number(Numbering::ComputeInstance)?;
            let folder = format!("/proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{gi}");
            format!("-f {folder}/access -f {folder}/ci{ci}/access")
        }
        _ => format!("-c {minor}"),
    };
    Some(call)
}
