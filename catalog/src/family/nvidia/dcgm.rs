//! NVIDIA's readings under the names, units and labels of dcgm-exporter's default set.

use crate::model::device::{Device, Numbering};
use crate::model::family::Family;
use crate::model::inventory::Inventory;
use crate::model::pci::PciAddress;
use crate::model::sample::Sample;

/// Each series: its name without the prefix `DCGM_FI_`, and its description.
pub const DCGM_SERIES: &[(&str, &str)] = &[
    (
        "DEV_GPU_UTIL",
        "The share of time for which a kernel ran, in percent",
    ),
    (
        "DEV_MEM_COPY_UTIL",
        "The share of time with memory traffic, in percent",
    ),
    ("DEV_ENC_UTIL", "The video encoder's load, in percent"),
    ("DEV_DEC_UTIL", "The video decoder's load, in percent"),
    ("DEV_FB_USED", "Memory in use, in MiB"),
    ("DEV_FB_FREE", "Free memory, in MiB"),
    ("DEV_FB_RESERVED", "Memory that the driver keeps, in MiB"),
    ("DEV_POWER_USAGE", "The card's power, in watts"),
    (
        "DEV_TOTAL_ENERGY_CONSUMPTION",
        "The card's energy since the driver loaded, in millijoules",
    ),
    ("DEV_GPU_TEMP", "The chip's temperature, in degrees Celsius"),
    (
        "DEV_MEMORY_TEMP",
        "The memory's temperature, in degrees Celsius",
    ),
    ("DEV_SM_CLOCK", "The multiprocessors' clock, in MHz"),
    ("DEV_MEM_CLOCK", "The memory's clock, in MHz"),
    (
        "DEV_PCIE_REPLAY_COUNTER",
        "PCIe packets that were sent again",
    ),
    (
        "DEV_XID_ERRORS",
        "The XID behind the present fault, or else the last one, or 0",
    ),
    (
        "DEV_CORRECTABLE_REMAPPED_ROWS",
        "Memory rows remapped after corrected errors",
    ),
    (
        "DEV_UNCORRECTABLE_REMAPPED_ROWS",
        "Memory rows remapped after uncorrected errors",
    ),
    ("DEV_ROW_REMAP_FAILURE", "1 if remapping a row has failed"),
    (
        "DEV_NVLINK_BANDWIDTH_TOTAL",
        "NVLink traffic in both directions, in thousands of KiB a second",
    ),
    (
        "PROF_GR_ENGINE_ACTIVE",
        "The share of time for which the compute engine was active",
    ),
    (
        "PROF_PIPE_TENSOR_ACTIVE",
        "The share of cycles in which the tensor cores were active",
    ),
    (
        "PROF_DRAM_ACTIVE",
        "The share of the memory's bandwidth in use",
    ),
    ("PROF_PCIE_TX_BYTES", "Bytes sent over PCIe each second"),
    ("PROF_PCIE_RX_BYTES", "Bytes received over PCIe each second"),
];

/// The value of one of [`DCGM_SERIES`]. `xid` is the one to show for the device.
pub fn dcgm_value(name: &str, sample: &Sample, is_instance: bool, xid: Option<u32>) -> Option<f64> {
    match name {
        "DEV_GPU_UTIL" if is_instance => None,
        "DEV_GPU_UTIL" => sample.busy.map(|busy| (busy * 100.0).round()),
        "DEV_FB_USED" => sample.memory_used_bytes.map(|bytes| (bytes >> 20) as f64),
        "DEV_GPU_TEMP" => sample.temperature_celsius,
        "DEV_SM_CLOCK" => sample.clock_mhz.map(f64::from),
        "DEV_MEM_CLOCK" => sample.memory_clock_mhz.map(f64::from),
        "DEV_XID_ERRORS" => Some(f64::from(xid.unwrap_or(0))),
        "DEV_NVLINK_BANDWIDTH_TOTAL" => {
            let bytes = sample.sent_bytes_per_second? + sample.received_bytes_per_second?;
            Some((bytes / 1024.0 / 1000.0).floor())
        }
        "DEV_POWER_USAGE" => sample
            .vendor_fields
            .get(name)
            .copied()
            .or(sample.power_watts),
        _ => sample.vendor_fields.get(name).copied(),
    }
}

/// The labels of a device's series. Gives `None` for another vendor's device, and for all but the
/// first compute instance of a GPU instance. `card_uuid` gives the UUID of a card that is divided.
/// `node_name`, which is Kubernetes' name for the node, takes the place of the host name.
pub fn dcgm_labels(
    inventory: &Inventory,
    device: &Device,
    node_name: Option<&str>,
    card_uuid: &dyn Fn(PciAddress) -> Option<String>,
) -> Option<Vec<(&'static str, String)>> {
    if device.family != Family::Nvidia || device.is_set_aside() {
        return None;
    }
    let pci = device.pci?;
    if !is_first_of_its_gpu_instance(inventory, device) {
        return None;
    }
    let index = device.number(Numbering::NvmlIndex)?;

    let gpu_instance = device.number(Numbering::GpuInstance);
    let uuid = match gpu_instance {
        Some(_) => card_uuid(pci),
        None => device.uuid.clone(),
    };
    let hostname = node_name.or(inventory.node.hostname.as_deref());
    let hostname = hostname.unwrap_or_default().to_owned();

    let mut labels = vec![
        ("gpu", index.to_string()),
        ("UUID", uuid.unwrap_or_default()),
        ("pci_bus_id", bus_id(pci)),
        ("device", format!("nvidia{index}")),
        (
            "modelName",
            device.card_model().unwrap_or_default().to_owned(),
        ),
        // dcgm-exporter has used both spellings.
        ("Hostname", hostname.clone()),
        ("hostname", hostname),
        (
            "DCGM_FI_DRIVER_VERSION",
            device.driver_version.clone().unwrap_or_default(),
        ),
    ];
    if let Some(gpu_instance) = gpu_instance {
        let profile = gpu_instance_profile(device).unwrap_or_default();
        labels.push(("GPU_I_PROFILE", profile.to_owned()));
        labels.push(("GPU_I_ID", gpu_instance.to_string()));
    }
    Some(labels)
}

/// The compute instances of one GPU instance share its memory and its counters. A device that is no
/// MIG instance counts as the first.
pub fn is_first_of_its_gpu_instance(inventory: &Inventory, device: &Device) -> bool {
    let gpu_instance = device.number(Numbering::GpuInstance);
    if gpu_instance.is_none() {
        return true;
    }
    let first = inventory.devices.iter().find(|other| {
        other.pci == device.pci && other.number(Numbering::GpuInstance) == gpu_instance
    });
    first.is_some_and(|first| first.id == device.id)
}

fn bus_id(pci: PciAddress) -> String {
    format!(
        "{:08X}:{:02X}:{:02X}.{:X}",
        pci.domain, pci.bus, pci.slot, pci.function
    )
}

/// The profile without its compute slices, so that `1c.3g.40gb` gives `3g.40gb`.
fn gpu_instance_profile(device: &Device) -> Option<&str> {
    let profile = device.partition.as_ref()?.profile.as_deref()?;
    match profile.split_once("c.") {
        Some((_compute_slices, rest)) => Some(rest),
        None => Some(profile),
    }
}
