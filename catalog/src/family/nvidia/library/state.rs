//! The calls that tell whether a GPU can run a job now, and who uses it.

use nvml_wrapper::Device;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{
    ComputeMode, EccCounter, GpuVirtualizationMode, MemoryError,
};
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper_sys::bindings::nvmlGridLicensableFeatures_t;

use crate::family::nvidia::library::call::{field_u32, required_or_record, value_or_record};
use crate::family::nvidia::library::fabric;
use crate::family::nvidia::library::versioned::{self, ProcessKind};
use crate::family::nvidia::report::{GpuProcess, NvmlGpu, Query, RecoveryAction};

pub(super) struct RemappedRows {
    pub corrected: u32,
    pub uncorrected: u32,
    pending: bool,
    pub failed: bool,
}

/// Fills in the present state. The MIG layout must be in `gpu` already.
pub(super) fn read(device: &Device<'_>, gpu: &mut NvmlGpu) {
    read_memory_faults(device, gpu);
    read_recovery_action(device, gpu);
    fabric::read(device, gpu);
    read_modes(device, gpu);
    read_slowdowns(device, gpu);
    read_power_limit(device, gpu);
    read_processes(device, gpu);
}

/// From Ampere on, a card repairs its memory by remapping rows, and says when that is due. An older
/// one only counts errors, and retires pages at its next reset.
fn read_memory_faults(device: &Device<'_>, gpu: &mut NvmlGpu) {
    if let Some(rows) = value_or_record(gpu, Query::Memory, remapped_rows(device)) {
        gpu.remap_pending = rows.pending;
        gpu.remap_failed = rows.failed;
    } else if gpu.mig.is_some() || gpu.has_failed(Query::Mig) {
        gpu.remap_hidden = true;
    } else if !gpu.has_failed(Query::Memory) {
        let errors = device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile);
        gpu.uncorrected_errors = value_or_record(gpu, Query::Memory, errors).unwrap_or(0);

        let is_pending = device.are_pages_pending_retired();
        gpu.retirement_pending = value_or_record(gpu, Query::Memory, is_pending) == Some(true);
    }
}

/// The crate does not wrap this call.
pub(super) fn remapped_rows(device: &Device<'_>) -> Result<RemappedRows, NvmlError> {
    let get_remapped_rows = nvml_sym(device.nvml().lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let mut corrected = 0;
    let mut uncorrected = 0;
    let mut pending = 0;
    let mut failed = 0;

    // SAFETY: the handle is live, and the four pointers are to writable integers.
    let status = unsafe {
        get_remapped_rows(
            device.handle(),
            &raw mut corrected,
            &raw mut uncorrected,
            &raw mut pending,
            &raw mut failed,
        )
    };
    nvml_try(status)?;

    Ok(RemappedRows {
        corrected,
        uncorrected,
        pending: pending != 0,
        failed: failed != 0,
    })
}

fn read_recovery_action(device: &Device<'_>, gpu: &mut NvmlGpu) {
    let code = field_u32(device, NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, 0);

    // The codes are those of `nvmlDeviceGpuRecoveryAction_t`, where 0 is no action.
    gpu.recovery_action = match value_or_record(gpu, Query::RecoveryAction, code) {
        Some(1) => Some(RecoveryAction::Reset),
        Some(2) => Some(RecoveryAction::Reboot),
        Some(3) => Some(RecoveryAction::DrainPeerTraffic),
        Some(4) => Some(RecoveryAction::DrainAndReset),
        Some(5) => Some(RecoveryAction::RecoverImexDomain),
        _ => None,
    };
}

fn read_modes(device: &Device<'_>, gpu: &mut NvmlGpu) {
    let compute_mode = value_or_record(gpu, Query::ComputeMode, device.compute_mode());
    gpu.prohibited = compute_mode == Some(ComputeMode::Prohibited);
    gpu.exclusive_process = compute_mode == Some(ComputeMode::ExclusiveProcess);

    let virtualisation = value_or_record(gpu, Query::Virtualisation, device.virtualization_mode());
    gpu.hosts_vgpus = virtualisation == Some(GpuVirtualizationMode::HostVgpu);
    if let Some(GpuVirtualizationMode::Vgpu | GpuVirtualizationMode::PassThrough) = virtualisation {
        let is_unlicensed = value_or_record(gpu, Query::Virtualisation, is_unlicensed(device));
        gpu.unlicensed = is_unlicensed == Some(true);
    }
}

/// Whether the driver has turned on a feature that needs a licence, and has a licence for none.
fn is_unlicensed(device: &Device<'_>) -> Result<bool, NvmlError> {
    let library = device.nvml().lib();
    let get_features = nvml_sym(library.nvmlDeviceGetGridLicensableFeatures_v4.as_ref())?;
    // SAFETY: the struct has only integers, and arrays of them.
    let mut answer: nvmlGridLicensableFeatures_t = unsafe { std::mem::zeroed() };

    // SAFETY: the handle is live and `answer` is writable.
    let status = unsafe { get_features(device.handle(), &raw mut answer) };
    nvml_try(status)?;

    let all = &answer.gridLicensableFeatures;
    let features = &all[..all.len().min(answer.licensableFeaturesCount as usize)];
    Ok(answer.isGridLicenseSupported != 0
        && features.iter().any(|feature| feature.featureEnabled != 0)
        && features.iter().all(|feature| feature.featureState == 0))
}

fn read_slowdowns(device: &Device<'_>, gpu: &mut NvmlGpu) {
    let reasons = value_or_record(gpu, Query::Throttling, device.current_throttle_reasons());
    let reasons = reasons.unwrap_or(ThrottleReasons::empty());
    gpu.power_brake = reasons.contains(ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN);

    // An idle card also reports a slowdown for a moment while it changes its clocks.
    let slowdowns = ThrottleReasons::HW_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN;
    gpu.hardware_slowdown =
        reasons.intersects(slowdowns) && !reasons.contains(ThrottleReasons::GPU_IDLE);
}

/// This is the limit that was set. The enforced one moves with the load on some boards.
fn read_power_limit(device: &Device<'_>, gpu: &mut NvmlGpu) {
    let milliwatts = value_or_record(gpu, Query::PowerLimit, device.power_management_limit());
    gpu.power_limit_watts = milliwatts.map(|milliwatts| milliwatts / 1000);
}

/// Graphics processes are left out: a display server has a context on every GPU, and would make all
/// of them busy. MPS clients count, whether or not their server is listed.
fn read_processes(device: &Device<'_>, gpu: &mut NvmlGpu) {
    let processes = versioned::processes(device, ProcessKind::Compute);
    let processes = required_or_record(gpu, Query::Processes, processes);
    let clients = versioned::processes(device, ProcessKind::Mps);
    let clients = value_or_record(gpu, Query::MpsClients, clients).unwrap_or_default();
    gpu.has_mps_clients = !clients.is_empty();

    for process in processes.unwrap_or_default().into_iter().chain(clients) {
        gpu.processes.push(GpuProcess {
            pid: process.pid,
            gpu_instance: process.gpu_instance,
            compute_instance: process.compute_instance,
        });
    }
}
