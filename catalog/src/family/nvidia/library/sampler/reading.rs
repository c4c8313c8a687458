//! The calls that tell what a GPU is doing. Most GPUs lack some of them, so a call that fails just
//! gives no reading.
//!
//! `pcie_throughput` is never called, because it measures for 20 ms.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::error::NvmlError;

use crate::family::nvidia::library::call::{OpenGpu, field_u64, is_absent};
use crate::family::nvidia::library::gpm::{self, Gpm, Target};
use crate::family::nvidia::library::mig::{self, InstanceIds};
use crate::family::nvidia::library::state::remapped_rows;
use crate::family::nvidia::library::versioned::{self, Process, ProcessKind};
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

/// The parts of a card's sample. Each is taken by itself, so that it can hang by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Reading {
    Power,
    Energy,
    Temperature,
    Clocks,
    Throttling,
    Memory,
    Load,
    Processes,
    #[strum(to_string = "load of each process")]
    ProcessLoads,
    #[strum(to_string = "engine activity")]
    Activity,
    #[strum(to_string = "video load")]
    Video,
    #[strum(to_string = "NVLink traffic")]
    Traffic,
    #[strum(to_string = "PCIe replays")]
    Replays,
    #[strum(to_string = "remapped rows")]
    RemappedRows,
    #[strum(to_string = "ECC errors")]
    EccErrors,
    #[strum(to_string = "memory temperature")]
    MemoryTemperature,
}

/// A MIG instance.
struct Instance<'a> {
    device: Device<'a>,
    ids: InstanceIds,
}

impl Reading {
    /// The least effort at which the reading is taken.
    pub fn effort(self) -> Effort {
        match self {
            Self::Power
            | Self::Energy
            | Self::Temperature
            | Self::Clocks
            | Self::Throttling
            | Self::Memory
            | Self::Load
            | Self::Processes => Effort::Cheap,
            Self::Activity | Self::ProcessLoads => Effort::Held,
            Self::Video
            | Self::Traffic
            | Self::Replays
            | Self::RemappedRows
            | Self::EccErrors
            | Self::MemoryTemperature => Effort::Full,
        }
    }

    /// Whether rates are worked out from the reading.
    pub fn gives_rates(self) -> bool {
        matches!(self, Self::Energy | Self::Traffic)
    }

    /// Returns samples that have only this reading: one for the card, or one for each instance.
    pub fn take(self, card: &OpenGpu, effort: Effort, gpm: &Gpm) -> Vec<ProbedSample> {
        let device = &card.device;
        let mut sample = Sample::default();
        match self {
            Self::Power => read_power(device, &mut sample),
            Self::Energy => read_energy(device, &mut sample),
            Self::Temperature => read_temperature(device, &mut sample),
            Self::Clocks => read_clocks(device, &mut sample),
            Self::Throttling => read_throttling(device, &mut sample),
            Self::Traffic => read_traffic(device, &mut sample),
            Self::Replays => read_replays(device, &mut sample),
            Self::RemappedRows => read_remapped_rows(device, &mut sample),
            Self::EccErrors => read_ecc_errors(device, &mut sample),
            Self::MemoryTemperature => read_memory_temperature(device, &mut sample),

            Self::Activity if !device.gpm_support().unwrap_or(false) => {}
            Self::Activity if is_divided(card) => return activity_of_instances(card, gpm),
            Self::Memory if is_divided(card) => return memory_of_instances(card),
            Self::Processes if is_divided(card) => return processes_of_instances(card),
            Self::Load | Self::Video | Self::ProcessLoads if is_divided(card) => {}

            // A whole card tells its load itself, so only someone who watches needs its activity.
            Self::Activity if effort < Effort::Full => {}
            Self::Activity => sample = read_activity(card, None, gpm),
            Self::Memory => read_memory(device, &mut sample),
            Self::Processes => sample.processes = processes_of_card(device),
            Self::Load => read_load(device, &mut sample),
            Self::ProcessLoads => sample.process_loads = process_loads(device),
            Self::Video => read_video_load(device, &mut sample),
        }

        vec![ProbedSample {
            pci: card.pci,
            partition: None,
            sample,
        }]
    }
}

impl Instance<'_> {
    fn with(&self, card: &OpenGpu, sample: Sample) -> ProbedSample {
        ProbedSample {
            pci: card.pci,
            partition: Some([self.ids.gpu_instance, self.ids.compute_instance]),
            sample,
        }
    }

    fn runs(&self, process: &Process) -> bool {
        process.gpu_instance == Some(self.ids.gpu_instance)
            && process.compute_instance == Some(self.ids.compute_instance)
    }
}

fn is_divided(card: &OpenGpu) -> bool {
    mig::is_enabled(&card.device).unwrap_or(false)
}

fn instances(card: &OpenGpu) -> Vec<Instance<'_>> {
    let mut instances = Vec::new();
    for index in 0..card.device.mig_device_count().unwrap_or(0) {
        if let Ok(device) = card.device.mig_device_by_index(index)
            && let Ok(ids) = mig::instance_ids(&device)
        {
            instances.push(Instance { device, ids });
        }
    }
    instances
}

fn set_dcgm_field(sample: &mut Sample, name: &str, value: impl Into<f64>) {
    sample.vendor_fields.insert(name.to_owned(), value.into());
}

/// Power and energy are also kept as DCGM's fields, because DCGM gives them on each MIG instance.
fn read_power(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(milliwatts) = device.power_usage() {
        let watts = f64::from(milliwatts) / 1000.0;
        sample.power_watts = Some(watts);
        set_dcgm_field(sample, "DEV_POWER_USAGE", watts);
    }
}

fn read_energy(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(millijoules) = device.total_energy_consumption() {
        sample.energy_joules = Some(millijoules as f64 / 1000.0);
        set_dcgm_field(sample, "DEV_TOTAL_ENERGY_CONSUMPTION", millijoules as f64);
    }
}

fn read_temperature(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(celsius) = device.temperature(TemperatureSensor::Gpu) {
        sample.temperature_celsius = Some(f64::from(celsius));
    }
}

fn read_clocks(device: &Device<'_>, sample: &mut Sample) {
    sample.clock_mhz = device.clock_info(Clock::SM).ok();
    sample.memory_clock_mhz = device.clock_info(Clock::Memory).ok();
}

fn read_throttling(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(reasons) = device.current_throttle_reasons() {
        sample.throttled = Some(Throttle::from_bits(reasons.bits(), &THROTTLE_BITS));
    }
}

/// A driver before 510 does not tell what it reserves, and counts that as in use.
fn read_memory(device: &Device<'_>, sample: &mut Sample) {
    let (used, free) = match device.memory_info() {
        Ok(memory) => {
            set_dcgm_field(sample, "DEV_FB_RESERVED", (memory.reserved >> 20) as f64);
            (memory.used, memory.free)
        }
        Err(error) if is_absent(&error) => match versioned::memory(device) {
            Ok(memory) => (memory.used, memory.total.saturating_sub(memory.used)),
            Err(_) => return,
        },
        Err(_) => return,
    };
    sample.memory_used_bytes = Some(used);
    set_dcgm_field(sample, "DEV_FB_FREE", (free >> 20) as f64);
}

fn memory_of_instances(card: &OpenGpu) -> Vec<ProbedSample> {
    let mut samples = Vec::new();
    for instance in instances(card) {
        let mut sample = Sample::default();
        read_memory(&instance.device, &mut sample);
        samples.push(instance.with(card, sample));
    }
    samples
}

fn read_load(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(rates) = device.utilization_rates() {
        sample.busy = Some(f64::from(rates.gpu) / 100.0);
        set_dcgm_field(sample, "DEV_MEM_COPY_UTIL", rates.memory);
    }
}

/// Only a GPU with several processes is asked. NVML may give several recent samples of each.
fn process_loads(device: &Device<'_>) -> Vec<(u32, f64)> {
    const WINDOW: Duration = Duration::from_secs(5);

    if compute_processes(device).is_none_or(|processes| processes.len() < 2) {
        return Vec::new();
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let since = u64::try_from(now.saturating_sub(WINDOW).as_micros()).unwrap_or(0);

    let samples = device.process_utilization_stats(since).unwrap_or_default();
    let valid = samples.iter().filter(|sample| sample.sm_util <= 100);
    let loads = valid.map(|sample| (sample.pid, f64::from(sample.sm_util) / 100.0));
    let by_pid = loads.into_group_map().into_iter();
    by_pid
        .map(|(pid, loads)| (pid, loads.iter().sum::<f64>() / loads.len() as f64))
        .collect()
}

fn read_video_load(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(encoder) = device.encoder_utilization() {
        set_dcgm_field(sample, "DEV_ENC_UTIL", encoder.utilization);
    }
    if let Ok(decoder) = device.decoder_utilization() {
        set_dcgm_field(sample, "DEV_DEC_UTIL", decoder.utilization);
    }
}

fn read_activity(card: &OpenGpu, gpu_instance: Option<u32>, gpm: &Gpm) -> Sample {
    let target = Target {
        pci: card.pci,
        gpu_instance,
    };
    let mut sample = Sample::default();
    gpm.read(&card.device, target, &mut sample);
    sample
}

fn activity_of_instances(card: &OpenGpu, gpm: &Gpm) -> Vec<ProbedSample> {
    // The compute instances of one GPU instance share its counters.
    let mut by_gpu_instance = HashMap::<u32, Sample>::new();
    let mut samples = Vec::new();
    for instance in instances(card) {
        let id = instance.ids.gpu_instance;
        let mut sample = by_gpu_instance
            .entry(id)
            .or_insert_with(|| read_activity(card, Some(id), gpm))
            .clone();
        sample.busy = sample.vendor_fields.get(gpm::ENGINE_ACTIVE).copied();
        samples.push(instance.with(card, sample));
    }
    samples
}

fn read_traffic(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(kib) = field_u64(device, NVLINK_SENT_FIELD, ALL_LINKS) {
        sample.sent_bytes = kib.checked_mul(1024);
    }
    if let Ok(kib) = field_u64(device, NVLINK_RECEIVED_FIELD, ALL_LINKS) {
        sample.received_bytes = kib.checked_mul(1024);
    }
}

fn read_replays(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(replays) = device.pcie_replay_counter() {
        sample
            .errors
            .insert("pcie_replays".to_owned(), u64::from(replays));
        set_dcgm_field(sample, "DEV_PCIE_REPLAY_COUNTER", replays);
    }
}

fn read_remapped_rows(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(rows) = remapped_rows(device) {
        let total = u64::from(rows.corrected) + u64::from(rows.uncorrected);
        sample.errors.insert("remapped_rows".to_owned(), total);
        set_dcgm_field(sample, "DEV_CORRECTABLE_REMAPPED_ROWS", rows.corrected);
        set_dcgm_field(sample, "DEV_UNCORRECTABLE_REMAPPED_ROWS", rows.uncorrected);
        set_dcgm_field(sample, "DEV_ROW_REMAP_FAILURE", u8::from(rows.failed));
    }
}

fn read_ecc_errors(device: &Device<'_>, sample: &mut Sample) {
    for (name, kind) in [
        ("ecc_corrected", MemoryError::Corrected),
        ("ecc_uncorrected", MemoryError::Uncorrected),
    ] {
        if let Ok(count) = device.total_ecc_errors(kind, EccCounter::Volatile) {
            sample.errors.insert(name.to_owned(), count);
        }
    }
}

/// A card that has no sensor on its memory answers with 0.
fn read_memory_temperature(device: &Device<'_>, sample: &mut Sample) {
    if let Ok(celsius) = field_u64(device, MEMORY_TEMPERATURE_FIELD, 0)
        && let Ok(celsius) = u16::try_from(celsius)
        && celsius > 0
    {
        set_dcgm_field(sample, "DEV_MEMORY_TEMP", celsius);
    }
}

/// Gives `None` if NVML refuses the list of compute processes. An MPS server is on that list, so
/// one that lacks the server's clients still shows that the GPU is in use.
fn compute_processes(device: &Device<'_>) -> Option<Vec<Process>> {
    let mut processes = versioned::processes(device, ProcessKind::Compute).ok()?;
    if let Ok(clients) = versioned::processes(device, ProcessKind::Mps) {
        processes.extend(clients);
    }
    Some(processes)
}

/// A card has no process only if the list of graphics processes says so too.
fn processes_of_card(device: &Device<'_>) -> Option<Vec<ProcessUse>> {
    let mut processes = compute_processes(device)?;
    match versioned::processes(device, ProcessKind::Graphics) {
        Ok(graphics) => processes.extend(graphics),
        Err(NvmlError::NotSupported) => {}
        Err(_) if processes.is_empty() => return None,
        Err(_) => {}
    }
    Some(process_uses(processes.iter()))
}

fn processes_of_instances(card: &OpenGpu) -> Vec<ProbedSample> {
    let Some(mut processes) = compute_processes(&card.device) else {
        return Vec::new();
    };
    // The oldest form of the list does not say which instance a process is on.
    let has_unplaced = processes
        .iter()
        .any(|process| process.gpu_instance.is_none());
    if let Ok(graphics) = versioned::processes(&card.device, ProcessKind::Graphics) {
        processes.extend(graphics);
    }

    let mut samples = Vec::new();
    for instance in instances(card) {
        let own = process_uses(processes.iter().filter(|process| instance.runs(process)));
        if own.is_empty() && has_unplaced {
            continue;
        }
        let sample = Sample {
            processes: Some(own),
            ..Sample::default()
        };
        samples.push(instance.with(card, sample));
    }
    samples
}

fn process_uses<'a>(processes: impl Iterator<Item = &'a Process>) -> Vec<ProcessUse> {
    processes
        .unique_by(|process| process.pid)
        .map(|process| ProcessUse {
            pid: process.pid,
            memory_bytes: process.memory_bytes,
        })
        .collect()
}
