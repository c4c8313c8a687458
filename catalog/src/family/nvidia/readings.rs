//! Gives each GPU and MIG instance its part of what NVML has read.

use crate::family::rules::Sampling;
use crate::model::device::{Device, Numbering};
use crate::model::sample::Sample;

pub(super) fn take(sampling: &Sampling<'_>, devices: &[&Device]) -> Vec<Sample> {
    let mut samples = Vec::new();
    for (position, device) in devices.iter().enumerate() {
        let card = probed_sample(sampling, device, None);
        let Some(ids) = instance_ids(device) else {
            samples.push(card);
            continue;
        };

        let own = probed_sample(sampling, device, Some(ids));
        let is_first = position == 0;
        let mut sample = card.for_partition(is_first);
        sample.busy = own.busy;
        sample.memory_used_bytes = own.memory_used_bytes;
        sample.processes = own.processes;
        sample.vendor_fields = card.vendor_fields;
        sample.vendor_fields.extend(own.vendor_fields);
        samples.push(sample);
    }
    samples
}

fn instance_ids(device: &Device) -> Option<[u32; 2]> {
    let gpu_instance = device.number(Numbering::GpuInstance)?;
    let compute_instance = device.number(Numbering::ComputeInstance)?;
    Some([gpu_instance, compute_instance])
}

/// What NVML has read of the device's card, or of one partition of that card. The sample is empty
/// if NVML has read nothing.
fn probed_sample(sampling: &Sampling<'_>, device: &Device, partition: Option<[u32; 2]>) -> Sample {
    for probed in sampling.probed {
        if Some(probed.pci) == device.pci && probed.partition == partition {
            return probed.sample.clone();
        }
    }
    Sample::default()
}
