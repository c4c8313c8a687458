//! What the devices did between two rounds of samples.

use devagent_catalog::{Device, DeviceId, Inventory, Sample, Samples};

use crate::protocol::usage::{Interval, ProcessEntry, ProcessWork, Work};

pub(super) fn between(
    inventory: &Inventory,
    before: &Samples,
    after: &Samples,
    seconds: f64,
) -> Interval {
    let mut interval = Interval {
        seconds,
        ..Interval::default()
    };
    let no_sample = Sample::default();
    for device in &inventory.devices {
        if let Some(sample) = after.get(&device.id) {
            let last = before.get(&device.id).unwrap_or(&no_sample);
            interval
                .devices
                .insert(device.id.clone(), work(device, last, sample, seconds));
        }
    }
    interval
}

/// Adds what each holder's processes do. `entries` gives a device's processes with their holders.
pub fn add_processes<'a>(
    interval: &mut Interval,
    samples: &Samples,
    entries: impl Fn(&DeviceId) -> &'a [ProcessEntry],
) {
    for (device, work) in &mut interval.devices {
        let Some(sample) = samples.get(device) else {
            continue;
        };
        for process in sample.processes.iter().flatten() {
            let entry = entries(device)
                .iter()
                .find(|entry| entry.pid == process.pid);
            if let Some(holder) = entry.and_then(|entry| entry.holder.clone()) {
                let load = sample
                    .process_loads
                    .iter()
                    .find(|(pid, _)| *pid == process.pid);
                work.processes.push(ProcessWork {
                    holder,
                    busy: load.map(|(_, busy)| *busy),
                    memory_bytes: process.memory_bytes,
                });
            }
        }
    }
}

/// A device that does not tell its load is taken to be at work while it has a process.
pub(super) fn is_idle(sample: &Sample) -> Option<bool> {
    let processes = sample.processes.as_deref().unwrap_or_default();
    match sample.is_idle() {
        None if !processes.is_empty() => Some(false),
        is_idle => is_idle,
    }
}

fn work(device: &Device, last: &Sample, sample: &Sample, seconds: f64) -> Work {
    // An accelerator's traffic is read only while someone watches, so its sum would have gaps.
    if device.is_nic() {
        return Work {
            sent_bytes: growth(last.sent_bytes, sample.sent_bytes),
            received_bytes: growth(last.received_bytes, sample.received_bytes),
            ..Work::default()
        };
    }

    let known = last.processes.as_deref().unwrap_or_default();
    let mut processes = sample.processes.iter().flatten();
    Work {
        busy: sample.busy,
        is_idle: is_idle(sample),
        memory_bytes: sample.memory_used_bytes,
        joules: joules_used(device, last, sample, seconds),
        throttled: sample.throttled.clone(),
        clock_mhz: sample.clock_mhz,
        has_new_process: processes.any(|process| known.iter().all(|old| old.pid != process.pid)),
        ..Work::default()
    }
}

/// A counter that has fallen was reset, and tells nothing.
fn growth(before: Option<u64>, after: Option<u64>) -> Option<u64> {
    after?.checked_sub(before?)
}

/// The energy since the last round, by the device's counter or else by its power.
fn joules_used(device: &Device, last: &Sample, sample: &Sample, seconds: f64) -> Option<f64> {
    // A partition has no energy of its own.
    if device.partition.is_some() {
        return None;
    }

    if let (Some(before), Some(after)) = (last.energy_joules, sample.energy_joules)
        && after >= before
    {
        return Some(after - before);
    }
    sample.power_watts.map(|watts| watts * seconds)
}
