//! The calls that tell what a GPU is doing. Most GPUs lack some of them, so a call that fails just
//! gives no reading.
//!
//! `pcie_throughput` is never called, because it measures for 20 ms.

use std::collections::HashMap;

use itertools::Itertools;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};

use crate::family::nvidia::library::call::{OpenGpu, field_u64};
use crate::family::nvidia::library::gpm::{self, Gpm, Target};
use crate::family::nvidia::library::mig::{self, InstanceIds};
use crate::family::nvidia::library::state::remapped_rows;
use crate::model::pci::PciAddress;
use crate::model::sample::{Effort, ProbedSample, ProcessUse, Sample, Throttle};

const MEMORY_TEMPERATURE_FIELD: u32 = 82;
const NVLINK_SENT_FIELD: u32 = 138;
const NVLINK_RECEIVED_FIELD: u32 = 139;
const ALL_LINKS: u32 = u32::MAX;
const THROTTLE_BITS: [(u64, Throttle); 4] = [
    (0x4, Throttle::Power),
    (0x60, Throttle::Thermal),
    (0x8, Throttle::Hardware),
    (0x80, Throttle::PowerBrake),
];

pub struct NvmlSampler {
    nvml: &'static Nvml,
    open_gpus: HashMap<PciAddress, OpenGpu>,
    gpm: Gpm,
}

impl std::fmt::Debug for NvmlSampler {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("NvmlSampler")
            .finish_non_exhaustive()
    }
}

impl NvmlSampler {
    pub(super) fn new(nvml: &'static Nvml) -> Self {
        Self {
            nvml,
            open_gpus: HashMap::new(),
            gpm: Gpm::default(),
        }
    }

    /// Samples these cards and their MIG instances, and touches no other.
    pub fn take(&mut self, cards: &[(PciAddress, Effort)]) -> Vec<ProbedSample> {
        let mut samples = Vec::new();
        for &(pci, effort) in cards {
            let Some(card) = self.open_gpus.remove(&pci).or_else(|| self.open(pci)) else {
                continue;
            };
            samples.extend(self.sample_card(&card, effort));
            self.open_gpus.insert(pci, card);
        }
        samples
    }

    fn open(&self, pci: PciAddress) -> Option<OpenGpu> {
        // The report tells of a failure to count the GPUs, or to open one of them.
        let count = self.nvml.device_count().unwrap_or(0);
        for index in 0..count {
            if let Ok(gpu) = OpenGpu::open(self.nvml, index)
                && gpu.pci == pci
            {
                return Some(gpu);
            }
        }
        None
    }

    /// Returns a sample for each of the card's MIG instances, and then one for the card.
    fn sample_card(&mut self, card: &OpenGpu, effort: Effort) -> Vec<ProbedSample> {
        let device = &card.device;
        let mut sample = read_sensors(device);
        let processes = running_processes(device);
        let has_gpm = effort >= Effort::Held && device.gpm_support().unwrap_or(false);
        if effort == Effort::Full {
            read_traffic(device, &mut sample);
            read_error_counters(device, &mut sample);
            read_memory_temperature(device, &mut sample);
        }

        let mut samples = Vec::new();
        if mig::is_enabled(device).unwrap_or(false) {
            samples = self.sample_instances(card, processes.as_deref(), has_gpm);
        } else {
            read_memory(device, &mut sample);
            read_load(device, effort, &mut sample);
            sample.processes = processes.map(|processes| process_uses(processes.iter()));
            if has_gpm && effort == Effort::Full {
                let target = Target {
                    pci: card.pci,
                    gpu_instance: None,
                };
                self.gpm.read(device, target, &mut sample);
            }
        }

        samples.push(ProbedSample {
            pci: card.pci,
            partition: None,
            sample,
        });
        samples
    }

    fn sample_instances(
        &mut self,
        card: &OpenGpu,
        processes: Option<&[ProcessInfo]>,
        has_gpm: bool,
    ) -> Vec<ProbedSample> {
        // The compute instances of one GPU instance share its counters.
        let mut by_gpu_instance = HashMap::<u32, Sample>::new();
        let mut samples = Vec::new();

        for index in 0..card.device.mig_device_count().unwrap_or(0) {
            let Ok(instance) = card.device.mig_device_by_index(index) else {
                continue;
            };
            let Ok(ids) = mig::instance_ids(&instance) else {
                continue;
            };

            let mut sample = by_gpu_instance
                .entry(ids.gpu_instance)
                .or_insert_with(|| self.sample_gpu_instance(card, &instance, ids, has_gpm))
                .clone();
            if let Some(processes) = processes {
                let own = processes.iter().filter(|process| runs_on(process, ids));
                sample.processes = Some(process_uses(own));
            }

            samples.push(ProbedSample {
                pci: card.pci,
                partition: Some([ids.gpu_instance, ids.compute_instance]),
                sample,
            });
        }
        samples
    }

    fn sample_gpu_instance(
        &mut self,
        card: &OpenGpu,
        instance: &Device<'_>,
        ids: InstanceIds,
        has_gpm: bool,
    ) -> Sample {
        let mut sample = Sample::default();
        read_memory(instance, &mut sample);

        if has_gpm {
            let target = Target {
                pci: card.pci,
                gpu_instance: Some(ids.gpu_instance),
            };
            self.gpm.read(&card.device, target, &mut sample);
        }
        if let Some(active) = sample.vendor_fields.get(gpm::ENGINE_ACTIVE) {
            sample.busy = Some(active.clamp(0.0, 1.0));
        }
        sample
    }
}

fn set_dcgm_field(sample: &mut Sample, name: &str, value: impl Into<f64>) {
    sample.vendor_fields.insert(name.to_owned(), value.into());
}

/// Reads what belongs to the card, whether it is divided or not.
fn read_sensors(device: &Device<'_>) -> Sample {
    let mut sample = Sample::default();

    // Power and energy are also kept as DCGM's fields, because DCGM gives them on each MIG
    // instance.
    if let Ok(milliwatts) = device.power_usage() {
        let watts = f64::from(milliwatts) / 1000.0;
        sample.power_watts = Some(watts);
        set_dcgm_field(&mut sample, "DEV_POWER_USAGE", watts);
    }
    if let Ok(millijoules) = device.total_energy_consumption() {
        let joules = millijoules as f64 / 1000.0;
        sample.energy_joules = Some(joules);
        set_dcgm_field(
            &mut sample,
            "DEV_TOTAL_ENERGY_CONSUMPTION",
            (joules * 1000.0).round(),
        );
    }

    if let Ok(celsius) = device.temperature(TemperatureSensor::Gpu) {
        sample.temperature_celsius = Some(f64::from(celsius));
    }
    sample.clock_mhz = device.clock_info(Clock::SM).ok();
    sample.memory_clock_mhz = device.clock_info(Clock::Memory).ok();
    if let Ok(reasons) = device.current_throttle_reasons() {
        sample.throttled = Some(Throttle::from_bits(reasons.bits(), &THROTTLE_BITS));
    }
    sample
}

fn read_memory(device: &Device<'_>, sample: &mut Sample) {
    let Ok(memory) = device.memory_info() else {
        return;
    };
    sample.memory_used_bytes = Some(memory.used);
    set_dcgm_field(sample, "DEV_FB_FREE", (memory.free >> 20) as f64);
    set_dcgm_field(sample, "DEV_FB_RESERVED", (memory.reserved >> 20) as f64);
}

fn read_load(device: &Device<'_>, effort: Effort, sample: &mut Sample) {
    if let Ok(rates) = device.utilization_rates() {
        sample.busy = Some(f64::from(rates.gpu.min(100)) / 100.0);
        set_dcgm_field(sample, "DEV_MEM_COPY_UTIL", rates.memory);
    }

    if effort == Effort::Full {
        if let Ok(encoder) = device.encoder_utilization() {
            set_dcgm_field(sample, "DEV_ENC_UTIL", encoder.utilization);
        }
        if let Ok(decoder) = device.decoder_utilization() {
            set_dcgm_field(sample, "DEV_DEC_UTIL", decoder.utilization);
        }
    }
}

fn read_traffic(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(kib) = field_u64(device, NVLINK_SENT_FIELD, ALL_LINKS) {
        sample.sent_bytes = kib.checked_mul(1024);
    }
    if let Ok(kib) = field_u64(device, NVLINK_RECEIVED_FIELD, ALL_LINKS) {
        sample.received_bytes = kib.checked_mul(1024);
    }
}

fn read_error_counters(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(replays) = device.pcie_replay_counter() {
        sample
            .errors
            .insert("pcie_replays".to_owned(), u64::from(replays));
        set_dcgm_field(sample, "DEV_PCIE_REPLAY_COUNTER", replays);
    }

    if let Ok(rows) = remapped_rows(device) {
        let total = u64::from(rows.corrected) + u64::from(rows.uncorrected);
        sample.errors.insert("remapped_rows".to_owned(), total);
        set_dcgm_field(sample, "DEV_CORRECTABLE_REMAPPED_ROWS", rows.corrected);
        set_dcgm_field(sample, "DEV_UNCORRECTABLE_REMAPPED_ROWS", rows.uncorrected);
        set_dcgm_field(sample, "DEV_ROW_REMAP_FAILURE", u8::from(rows.failed));
    }

    for (name, kind) in [
        ("ecc_corrected", MemoryError::Corrected),
        ("ecc_uncorrected", MemoryError::Uncorrected),
    ] {
        if let Ok(count) = device.total_ecc_errors(kind, EccCounter::Volatile) {
            sample.errors.insert(name.to_owned(), count);
        }
    }
}

fn read_memory_temperature(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(celsius) = field_u64(device, MEMORY_TEMPERATURE_FIELD, 0)
        && let Ok(celsius) = u16::try_from(celsius)
    {
        set_dcgm_field(sample, "DEV_MEMORY_TEMP", celsius);
    }
}

/// Joins NVML's three lists of processes. Gives `None` if NVML refuses the list of compute
/// processes, which is the main one.
fn running_processes(device: &Device<'_>) -> Option<Vec<ProcessInfo>> {
    let graphics = device.running_graphics_processes().unwrap_or_default();
    let mps = device.mps_running_compute_processes().unwrap_or_default();
    let mut processes = device.running_compute_processes().ok()?;

    processes.extend(graphics);
    processes.extend(mps);
    Some(processes)
}

fn runs_on(process: &ProcessInfo, ids: InstanceIds) -> bool {
    process.gpu_instance_id == Some(ids.gpu_instance)
        && process.compute_instance_id == Some(ids.compute_instance)
}

fn process_uses<'a>(processes: impl Iterator<Item = &'a ProcessInfo>) -> Vec<ProcessUse> {
    processes
        .unique_by(|process| process.pid)
        .map(process_use)
        .collect()
}

fn process_use(process: &ProcessInfo) -> ProcessUse {
    let memory_bytes = match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(bytes),
        UsedGpuMemory::Unavailable => None,
    };
    ProcessUse {
        pid: process.pid,
        memory_bytes,
    }
}
