//! The memory errors and repairs that the remapping of rows does not cover.

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, MemoryLocation};
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{
    nvmlDevice_t, nvmlEccSramErrorStatus_v1_t, nvmlRepairStatus_v1_t, nvmlReturn_t,
};

use crate::family::nvidia::library::call::{struct_version, supported, value_or_record};
use crate::family::nvidia::library::state::remapped_rows;
use crate::family::nvidia::report::{NvmlGpu, Query};
use crate::family::nvidia::signs::{Ecc, rounded};

/// This many corrected errors since a reset are a storm. Sound cards have a handful.
const STORM: u64 = 10_000_000;

pub(super) fn read(device: &Device<'_>, gpu: &mut NvmlGpu) {
    let ecc = query(device, gpu.remap_hidden);
    gpu.ecc = value_or_record(gpu, Query::Ecc, ecc).unwrap_or_default();
}

fn query(device: &Device<'_>, are_rows_hidden: bool) -> Result<Ecc, NvmlError> {
    let mut ecc = Ecc::default();

    let corrected = device.total_ecc_errors(MemoryError::Corrected, EccCounter::Volatile);
    if let Some(count @ STORM..) = supported(corrected)? {
        ecc.storm = rounded(count);
    }
    if let Some(repairs) = supported(repair_status(device))? {
        ecc.channel_repair_pending = repairs.bChannelRepairPending != 0;
        ecc.tpc_repair_pending = repairs.bTpcRepairPending != 0;
    }
    ecc.is_unrepairable = supported(is_unrepairable(device))? == Some(true);

    let status = sram_status(device);
    ecc.is_sram_status_denied = matches!(status, Err(NvmlError::NoPermission));
    if let Some(status) = supported(status)? {
        ecc.is_over_sram_threshold = status.bThresholdExceeded != 0;
        let errors = status
            .volatileUncParity
            .saturating_add(status.volatileUncSecDed);
        ecc.sram_errors = rounded(errors);
    }
    if ecc.sram_errors == 0 {
        place_uncorrected_errors(device, are_rows_hidden, &mut ecc)?;
    }
    Ok(ecc)
}

/// Finds out where the uncorrected errors were, with the calls that need no privilege. Remapping
/// repairs only those in DRAM.
fn place_uncorrected_errors(
    device: &Device<'_>,
    are_rows_hidden: bool,
    ecc: &mut Ecc,
) -> Result<(), NvmlError> {
    let total = device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile);
    let Some(total @ 1..) = supported(total)? else {
        return Ok(());
    };
    // On a card that cannot remap rows, every uncorrected error is a fault already.
    let rows = supported(remapped_rows(device))?;
    if rows.is_none() && !are_rows_hidden {
        return Ok(());
    }

    if let Some(count @ 1..) = uncorrected_in(device, MemoryLocation::SRAM)? {
        ecc.sram_errors = rounded(count);
        return Ok(());
    }
    let in_dram = uncorrected_in(device, MemoryLocation::Device)?;
    let has_some_elsewhere = in_dram.is_some_and(|count| count < total);
    let lacks_repair = match rows {
        Some(rows) => rows.uncorrected == 0,
        // A hidden row may have repaired an error that is known to be in DRAM.
        None => in_dram.is_none(),
    };
    ecc.has_unplaced_errors = has_some_elsewhere || lacks_repair;
    Ok(())
}

fn uncorrected_in(device: &Device<'_>, place: MemoryLocation) -> Result<Option<u64>, NvmlError> {
    supported(device.memory_error_counter(MemoryError::Uncorrected, EccCounter::Volatile, place))
}

/// The call came with driver 550, and needs `CAP_SYS_ADMIN`.
fn sram_status(device: &Device<'_>) -> Result<nvmlEccSramErrorStatus_v1_t, NvmlError> {
    let get_status = nvml_sym(device.nvml().lib().nvmlDeviceGetSramEccErrorStatus.as_ref())?;
    // SAFETY: the struct has only integers.
    let mut answer: nvmlEccSramErrorStatus_v1_t = unsafe { std::mem::zeroed() };
    answer.version = struct_version::<nvmlEccSramErrorStatus_v1_t>(1);

    // SAFETY: the handle is live and `answer` is writable.
    let status = unsafe { get_status(device.handle(), &raw mut answer) };
    nvml_try(status)?;
    Ok(answer)
}

/// The call came with driver 580.
fn repair_status(device: &Device<'_>) -> Result<nvmlRepairStatus_v1_t, NvmlError> {
    let get_status = nvml_sym(device.nvml().lib().nvmlDeviceGetRepairStatus.as_ref())?;
    let mut answer = nvmlRepairStatus_v1_t {
        version: struct_version::<nvmlRepairStatus_v1_t>(1),
        bChannelRepairPending: 0,
        bTpcRepairPending: 0,
    };

    // SAFETY: the handle is live and `answer` is writable.
    let status = unsafe { get_status(device.handle(), &raw mut answer) };
    nvml_try(status)?;
    Ok(answer)
}

/// The call is newer than the crate's bindings. Its struct is one integer, with no version.
fn is_unrepairable(device: &Device<'_>) -> Result<bool, NvmlError> {
    type GetFlag = unsafe extern "C" fn(nvmlDevice_t, *mut u32) -> nvmlReturn_t;

    let library = &device.nvml().lib().__library;
    // SAFETY: the type is the one that nvml.h declares.
    let symbol = unsafe { library.get::<GetFlag>(b"nvmlDeviceGetUnrepairableMemoryFlag_v1\0") };
    let get_flag = nvml_sym(symbol.as_ref())?;
    let mut flag = 0;

    // SAFETY: the handle is live and `flag` is writable.
    let status = unsafe { get_flag(device.handle(), &raw mut flag) };
    nvml_try(status)?;
    Ok(flag != 0)
}
