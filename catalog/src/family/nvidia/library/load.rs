//! What shows only beside a GPU's load: memory that no process has, and a link that stays slow.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use itertools::Itertools;
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::PerformanceState;
use nvml_wrapper::error::NvmlError;

use crate::family::nvidia::library::call::{supported, value_or_record};
use crate::family::nvidia::library::mig;
use crate::family::nvidia::library::versioned::{self, Process, ProcessKind};
use crate::family::nvidia::report::{NvmlGpu, Query};
use crate::family::nvidia::signs::{BusyGeneration, Leak};

/// From this utilisation on, a card counts as busy.
const BUSY_PERCENT: u32 = 50;
/// Up to this much memory may be the driver's own.
const DRIVERS_OWN_BYTES: u64 = 1 << 30;
/// A leak is rounded down to a multiple of this, so that it seldom changes the report.
const LEAK_STEP: u64 = 256 << 20;
/// How long the driver may take to free the memory of a process that has ended.
const TIME_TO_FREE: Duration = Duration::from_secs(10);

/// One GPU's load over time.
#[derive(Debug, Default)]
pub(super) struct LoadWatch {
    /// The last leak of the card, or of each GPU instance. It is 0 where there was none.
    leaks: BTreeMap<Option<u32>, u64>,
    last_job: Option<Instant>,
    busy_generation: Option<BusyGeneration>,
}

impl LoadWatch {
    /// The MIG layout and the compute processes must be in `gpu` already.
    pub fn read(&mut self, device: &Device<'_>, gpu: &mut NvmlGpu) {
        let rates = value_or_record(gpu, Query::Load, device.utilization_rates());
        let percent = rates.map(|rates| rates.gpu);
        if !gpu.processes.is_empty() {
            self.last_job = Some(Instant::now());
        }

        let leaks = self.find_leaks(device, gpu, percent);
        gpu.leaks = value_or_record(gpu, Query::Load, leaks).unwrap_or_default();

        if let Some(earlier) = &mut self.busy_generation {
            earlier.is_slow_now = false;
        }
        if percent >= Some(BUSY_PERCENT)
            && let Some(Some(link)) = value_or_record(gpu, Query::Load, busy_generation(device))
        {
            self.busy_generation = Some(link);
        }
        gpu.busy_generation = self.busy_generation;
    }

    fn find_leaks(
        &mut self,
        device: &Device<'_>,
        gpu: &NvmlGpu,
        percent: Option<u32>,
    ) -> Result<Vec<Leak>, NvmlError> {
        let mut in_use = memory_in_use(device, gpu)?;
        self.leaks.retain(|part, _| in_use.contains_key(part));
        for (&part, used) in &in_use {
            if *used <= DRIVERS_OWN_BYTES {
                self.leaks.insert(part, 0);
            }
        }
        in_use.retain(|_, used| *used > DRIVERS_OWN_BYTES);
        // The kernel keeps its page cache in the memory of a GPU that is a NUMA node.
        if in_use.is_empty() || supported(device.numa_node_id())?.is_some() {
            return Ok(Vec::new());
        }

        let mut jobs = versioned::processes(device, ProcessKind::Compute)?;
        if gpu.has_mps_clients {
            jobs.extend(other_processes(device, ProcessKind::Mps)?);
        }
        let mut all = jobs.clone();
        all.extend(other_processes(device, ProcessKind::Graphics)?);
        let is_idle = percent == Some(0)
            && jobs.is_empty()
            && self
                .last_job
                .is_none_or(|time| time.elapsed() > TIME_TO_FREE);

        let mut leaks = Vec::new();
        for (gpu_instance, used) in in_use {
            let has_job = jobs.iter().any(|job| is_on(job, gpu_instance));
            let earlier = self.leaks.get(&gpu_instance).copied();
            let own = all.iter().filter(|process| is_on(process, gpu_instance));
            let Some(bytes) = leak(unaccounted(used, own), earlier, has_job) else {
                continue;
            };

            self.leaks.insert(gpu_instance, bytes);
            if bytes > 0 {
                leaks.push(Leak {
                    gpu_instance,
                    bytes,
                    is_certain: is_idle,
                });
            }
        }
        Ok(leaks)
    }
}

/// The memory in use on the card, or on each of its GPU instances.
fn memory_in_use(
    device: &Device<'_>,
    gpu: &NvmlGpu,
) -> Result<BTreeMap<Option<u32>, u64>, NvmlError> {
    if gpu.mig.is_none() {
        return Ok([(None, versioned::memory(device)?.used)].into());
    }

    let mut in_use = BTreeMap::new();
    for index in 0..device.mig_device_count()? {
        if let Some(instance) = supported(device.mig_device_by_index(index))? {
            let gpu_instance = mig::instance_ids(&instance)?.gpu_instance;
            in_use.insert(Some(gpu_instance), versioned::memory(&instance)?.used);
        }
    }
    Ok(in_use)
}

/// A card that does not support a kind of process has none. A library that lacks the call leaves
/// them unknown.
fn other_processes(device: &Device<'_>, kind: ProcessKind) -> Result<Vec<Process>, NvmlError> {
    match versioned::processes(device, kind) {
        Err(NvmlError::NotSupported) => Ok(Vec::new()),
        answer => answer,
    }
}

fn is_on(process: &Process, gpu_instance: Option<u32>) -> bool {
    gpu_instance.is_none() || process.gpu_instance == gpu_instance
}

/// What is left of `used` beside these processes. `None` if the size of one of them is unknown.
fn unaccounted<'a>(used: u64, processes: impl Iterator<Item = &'a Process>) -> Option<u64> {
    let mut left = used;
    for process in processes.unique_by(|process| process.pid) {
        left = left.saturating_sub(process.memory_bytes?);
    }
    Some(left)
}

/// NVML does not count managed memory as a process's own, so a leak never grows while a job runs.
fn leak(unaccounted: Option<u64>, earlier: Option<u64>, has_job: bool) -> Option<u64> {
    let Some(mut bytes) = unaccounted else {
        return earlier;
    };
    if has_job && let Some(earlier) = earlier {
        bytes = bytes.min(earlier);
    }

    bytes -= bytes % LEAK_STEP;
    Some(if bytes > DRIVERS_OWN_BYTES { bytes } else { 0 })
}

/// Gives `None` for a card that has left its fastest states, in which its link slows down by
/// design. The state is asked after the link, so that a job that ends meanwhile misleads nobody.
fn busy_generation(device: &Device<'_>) -> Result<Option<BusyGeneration>, NvmlError> {
    let generation = device.current_pcie_link_gen()?;
    let best = device.max_pcie_link_gen()?;
    let is_at_speed = matches!(
        supported(device.performance_state())?,
        None | Some(PerformanceState::Zero | PerformanceState::One | PerformanceState::Two)
    );
    if !is_at_speed {
        return Ok(None);
    }

    Ok(Some(BusyGeneration {
        generation,
        best,
        is_slow_now: generation < best,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_process_counts_once_and_one_of_unknown_size_hides_a_leak() {
        let sized = Process {
            pid: 7,
            memory_bytes: Some(GIB),
            gpu_instance: None,
            compute_instance: None,
        };
        let of_unknown_size = Process {
            pid: 8,
            memory_bytes: None,
            ..sized
        };
        assert_eq!(unaccounted(9 * GIB, [sized, sized].iter()), Some(8 * GIB));
        assert_eq!(unaccounted(9 * GIB, [sized, of_unknown_size].iter()), None);
    }

    #[test]
    fn a_leak_is_rounded_and_grows_only_between_jobs() {
        assert_eq!(leak(Some(GIB + 5), None, false), Some(0));
        assert_eq!(leak(Some(8 * GIB + 5), Some(0), false), Some(8 * GIB));
        assert_eq!(leak(Some(8 * GIB), Some(0), true), Some(0));
        assert_eq!(leak(Some(9 * GIB), Some(8 * GIB), true), Some(8 * GIB));
        assert_eq!(leak(None, Some(8 * GIB), true), Some(8 * GIB));
    }
}
