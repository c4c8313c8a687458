//! What a Neuron device is doing: the counters of its cores. The driver gives neither power nor
//! temperature.
//!
//! The driver's ioctl for each process's memory is not used, because every open takes one of the
//! device's 16 places for processes.

use crate::family::rules::{Sampling, complete_sum};
use crate::kernel::counters;
use crate::model::device::Device;
use crate::model::health::HealthState;
use crate::model::sample::{Effort, Sample};
use crate::root::Entry;

/// Before this version, the driver adds a process's busy time only when the process exits.
const FIRST_VERSION_WITH_LIVE_BUSY_TIME: [u32; 3] = [2, 30, 2];
const ECC_ERRORS: [&str; 5] = [
    "mem_ecc_uncorrected",
    "sram_ecc_uncorrected",
    "mem_ecc_repairable_uncorrected",
    "mem_ecc_corrected",
    "sram_ecc_corrected",
];
const CORE_ERRORS: [&str; 2] = ["hw_error", "timeout"];

pub(super) fn sample(sampling: &Sampling<'_>, directory: &Entry<'_>, device: &Device) -> Sample {
    let cores: Vec<Entry<'_>> = directory
        .numbered("neuron_core")
        .into_iter()
        .map(|(_, core)| core)
        .collect();

    let memory_used_bytes = sum_over_cores(&cores, "memory_usage/device_mem");
    let mut sample = Sample {
        memory_used_bytes,
        busy_seconds: busy_seconds(&cores, device),
        processes: sampling.open_files.users(&device.nodes, memory_used_bytes),
        ..Sample::default()
    };

    // Each read of an ECC counter asks the device, and gives 0 while the device is being reset.
    if sampling.effort == Effort::Full && device.health().state != HealthState::Unknown {
        sample.errors = counters::read(&directory.join("stats/hardware"), &ECC_ERRORS);
        for name in CORE_ERRORS {
            if let Some(count) = sum_over_cores(&cores, &format!("status/{name}")) {
                sample.errors.insert(name.to_owned(), count);
            }
        }
    }
    sample
}

/// The time for which the device's logical cores have been busy, on average.
fn busy_seconds(cores: &[Entry<'_>], device: &Device) -> Option<f64> {
    if !has_live_busy_time(device) {
        return None;
    }

    let microseconds = sum_over_cores(cores, "other_info/nc_time_in_use")?;
    let units = device.units.unwrap_or(1).max(1);
    Some(microseconds as f64 / 1e6 / f64::from(units))
}

/// A driver of unknown version is taken for a new one.
fn has_live_busy_time(device: &Device) -> bool {
    let Some(version) = &device.driver_version else {
        return true;
    };
    let parts: Vec<u32> = version
        .split('.')
        .map_while(|part| part.parse().ok())
        .collect();
    parts.is_empty() || parts[..] >= FIRST_VERSION_WITH_LIVE_BUSY_TIME[..]
}

fn sum_over_cores(cores: &[Entry<'_>], counter: &str) -> Option<u64> {
    complete_sum(cores.iter().map(|core| read_core_counter(core, counter)))
}

/// Newer drivers have moved some counters to another folder.
fn read_core_counter(core: &Entry<'_>, counter: &str) -> Option<u64> {
    ["stats", "stats/application"]
        .iter()
        .find_map(|folder| core.join(format_args!("{folder}/{counter}/total")).parse())
}
