//! Gives each GPU and MIG instance its part of what NVML has read.

use crate::family::rules::Sampling;
use crate::model::device::{Device, Numbering};
use crate::model::sample::Sample;
use crate::root::Root;
use crate::text;

pub(super) fn take(sampling: &Sampling<'_>, devices: &[&Device]) -> Vec<Sample> {
    let mut samples = Vec::new();
    for (position, device) in devices.iter().enumerate() {
        let mut card = probed_sample(sampling, device, None);
        let Some(ids) = instance_ids(device) else {
            add_machine_memory(sampling.root, device.memory_bytes, &mut card);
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

/// NVML has no figures for a GPU that works in the machine's memory. Such a GPU has that memory's
/// size, and all that is in use there is lost to it.
fn add_machine_memory(root: &Root, size: Option<u64>, card: &mut Sample) {
    if size.is_none() || card.memory_used_bytes.is_some_and(|used| used > 0) {
        return;
    }
    let Ok(meminfo) = root.proc("meminfo").contents() else {
        return;
    };
    if let Some(total) = meminfo_bytes(&meminfo, "MemTotal")
        && size == Some(total)
        && let Some(available) = meminfo_bytes(&meminfo, "MemAvailable")
    {
        card.memory_used_bytes = total.checked_sub(available);
        card.vendor_fields
            .insert("DEV_FB_FREE".to_owned(), (available >> 20) as f64);
    }
}

fn meminfo_bytes(meminfo: &str, name: &str) -> Option<u64> {
    let kibibytes = text::field(meminfo, ':', name)?.strip_suffix(" kB")?;
    kibibytes.parse::<u64>().ok()?.checked_mul(1024)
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_gpu_with_the_machines_memory_has_the_machines_use() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("proc")).unwrap();
        let meminfo = "MemTotal:  8192 kB\nMemFree:  1024 kB\nMemAvailable:  3072 kB\n";
        fs::write(folder.path().join("proc/meminfo"), meminfo).unwrap();
        let root = Root::open(folder.path()).unwrap();

        let used = [Some(8 << 20), Some(4 << 20), None].map(|size| {
            let mut card = Sample::default();
            add_machine_memory(&root, size, &mut card);
            card.memory_used_bytes
        });
        assert_eq!(used, [Some(5 << 20), None, None]);
    }
}
