//! The labels of AMD's node labeller, in its formats.

use itertools::Itertools;

use crate::family::rules::{Labelling, Labels};
use crate::model::device::Device;

// The vendor facts that discovery notes on a device. Each has the name of its label.
pub(super) const SIMD_COUNT: &str = "simd-count";
pub(super) const CU_COUNT: &str = "cu-count";
pub(super) const SOURCE_VERSION: &str = "driver-src-version";
pub(super) const PARTITIONING: &str = "compute-memory-partition";
pub(super) const CAN_DIVIDE_COMPUTE: &str = "compute-partitioning-supported";
pub(super) const CAN_DIVIDE_MEMORY: &str = "memory-partitioning-supported";

/// The start of a target's name, and libdrm's name for the family of such chips.
const CHIP_FAMILIES: [(&str, &str); 5] = [
    ("gfx9", "AI"),
    ("gfx10", "NV"),
    ("gfx110", "GC_11_0_0"),
    ("gfx115", "GC_11_5_0"),
    ("gfx12", "GC_12_0_0"),
];

pub(super) fn node_labels(labelling: &Labelling<'_>) -> Labels {
    let gpus = &labelling.devices;
    let mut labels = Labels::new();

    add_counted(&mut labels, gpus, "product-name", product_name);
    add_counted(&mut labels, gpus, "device-id", device_id);
    add_counted(&mut labels, gpus, "vram", vram);
    add_counted(&mut labels, gpus, SIMD_COUNT, |gpu| {
        gpu.vendor_fact(SIMD_COUNT)
    });
    add_counted(&mut labels, gpus, CU_COUNT, |gpu| gpu.vendor_fact(CU_COUNT));
    add_counted(&mut labels, gpus, "family", chip_family);

    for name in [
        SOURCE_VERSION,
        PARTITIONING,
        CAN_DIVIDE_COMPUTE,
        CAN_DIVIDE_MEMORY,
    ] {
        labels.push((format!("amd.com/gpu.{name}"), common_fact(gpus, name)));
    }
    labels.push((
        "amd.com/gpu.driver-version".to_owned(),
        gpus[0].driver_version.clone(),
    ));
    labels
}

/// Adds labels that say how many GPUs have each value of a property. Where there is only one value,
/// a plain label gives it.
fn add_counted(
    labels: &mut Labels,
    gpus: &[&Device],
    name: &str,
    value_of: fn(&Device) -> Option<String>,
) {
    let counts = gpus.iter().copied().filter_map(value_of).counts();

    for (value, count) in &counts {
        let count = count.to_string();
        labels.push((
            format!("beta.amd.com/gpu.{name}.{value}"),
            Some(count.clone()),
        ));
        if counts.len() == 1 {
            labels.push((format!("amd.com/gpu.{name}"), Some(value.clone())));
            labels.push((format!("beta.amd.com/gpu.{name}"), Some(value.clone())));
        } else {
            labels.push((format!("amd.com/gpu.{name}.{value}"), Some(count)));
        }
    }
}

/// The value of a vendor fact, if all of the GPUs have the same one.
fn common_fact(gpus: &[&Device], name: &str) -> Option<String> {
    if !gpus.iter().map(|gpu| gpu.vendor_fact(name)).all_equal() {
        return None;
    }
    gpus[0].vendor_fact(name)
}

fn product_name(gpu: &Device) -> Option<String> {
    let model = gpu.label_model()?;
    Some(model.replace(' ', "_").replace(['(', ')'], ""))
}

fn device_id(gpu: &Device) -> Option<String> {
    Some(format!("{:04x}", gpu.pci_id?.device))
}

/// The size of the memory, rounded to the nearest GiB.
fn vram(gpu: &Device) -> Option<String> {
    let gib = gpu.label_memory_bytes()?.saturating_add(1 << 29) >> 30;
    Some(format!("{gib}G"))
}

fn chip_family(gpu: &Device) -> Option<String> {
    let target = gpu.architecture.as_deref()?;
    for (prefix, family) in CHIP_FAMILIES {
        if target.starts_with(prefix) {
            return Some(family.to_owned());
        }
    }
    None
}
