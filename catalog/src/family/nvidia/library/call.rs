//! What all NVML calls share: opening a GPU, and sorting a call's outcome into a value, "not
//! supported" or a failure.

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    nvmlFieldValue_t,
    nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH as UNKNOWN_STRUCT_VERSION, nvmlValue_t,
};

use crate::family::nvidia::report::{NvmlGpu, Query};
use crate::model::pci::PciAddress;

/// A GPU for which NVML has given a handle and an address.
#[derive(Debug)]
pub(super) struct OpenGpu {
    pub device: Device<'static>,
    pub pci: PciAddress,
}

impl OpenGpu {
    pub fn open(nvml: &'static Nvml, index: u32) -> Result<Self, NvmlError> {
        let device = nvml.device_by_index(index)?;
        let bus_id = device.pci_info()?.bus_id;
        let pci = bus_id.parse().map_err(|_| NvmlError::GetPciInfoFailed)?;
        Ok(Self { device, pci })
    }
}

/// Describes a GPU that NVML counts, but for which it gives no handle or no address.
pub(super) fn describe_unopened(error: &NvmlError) -> NvmlGpu {
    let mut gpu = NvmlGpu::default();
    match error {
        NvmlError::GpuLost => gpu.lost = true,
        NvmlError::NoPermission | NvmlError::OperatingSystem => gpu.denied = true,
        _ => gpu.unreachable = Some(error.to_string()),
    }
    gpu
}

/// Whether the library lacks the call, or this version of its struct.
pub(super) fn is_absent(error: &NvmlError) -> bool {
    matches!(
        error,
        NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound
            | NvmlError::UnexpectedVariant(UNKNOWN_STRUCT_VERSION)
    )
}

/// Gives `None` where this GPU, this driver or this user has no such answer, which asking again
/// would not change.
pub(super) fn supported<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(
            NvmlError::NotSupported
            | NvmlError::VgpuEccNotSupported
            | NvmlError::InvalidArg
            | NvmlError::NotFound
            | NvmlError::NoPermission,
        ) => Ok(None),
        Err(error) if is_absent(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

/// As `supported`, but a call that the library lacks stays an error.
pub(super) fn required<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(error) if is_absent(&error) => Err(error),
        result => supported(result),
    }
}

/// Returns the value of a call. A failure is recorded in `gpu`, so that it is not taken for "no
/// fault".
pub(super) fn value_or_record<T>(
    gpu: &mut NvmlGpu,
    query: Query,
    result: Result<T, NvmlError>,
) -> Option<T> {
    let error = match supported(result) {
        Ok(value) => return value,
        Err(error) => error,
    };

    match error {
        NvmlError::GpuLost => gpu.lost = true,
        NvmlError::ResetRequired | NvmlError::InsufficientPower | NvmlError::IrqIssue => {
            gpu.unreachable = Some(error.to_string());
        }
        _ => {}
    }
    gpu.failed.insert(query, error.to_string());
    None
}

/// As `value_or_record`, for a call that every supported driver has. A library that lacks it has
/// failed to answer.
pub(super) fn required_or_record<T>(
    gpu: &mut NvmlGpu,
    query: Query,
    result: Result<T, NvmlError>,
) -> Option<T> {
    if result.as_ref().is_err_and(is_absent) {
        gpu.failed
            .insert(query, "the library has no call for it".to_owned());
    }
    value_or_record(gpu, query, result)
}

/// The value of the `version` field of a struct `T`, which has the version's number above the size.
pub(super) fn struct_version<T>(number: u32) -> u32 {
    (number << 24) | u32::try_from(size_of::<T>()).unwrap_or_default()
}

/// Reads a field whose value fits in 32 bits. For a link's field, `scope` is the link.
pub(super) fn field_u32(device: &Device<'_>, id: u32, scope: u32) -> Result<u32, NvmlError> {
    let low_half = field_u64(device, id, scope)? & u64::from(u32::MAX);
    Ok(u32::try_from(low_half).unwrap_or(u32::MAX))
}

/// Reads a field whose value is an unsigned number of any width. The crate's own call takes no
/// scope.
pub(super) fn field_u64(device: &Device<'_>, id: u32, scope: u32) -> Result<u64, NvmlError> {
    let get_field_values = nvml_sym(device.nvml().lib().nvmlDeviceGetFieldValues.as_ref())?;
    let mut field = nvmlFieldValue_t {
        fieldId: id,
        scopeId: scope,
        timestamp: 0,
        latencyUsec: 0,
        valueType: 0,
        nvmlReturn: 0,
        value: nvmlValue_t { ullVal: 0 },
    };

    // SAFETY: the handle is live, and `field` is one writable entry.
    let status = unsafe { get_field_values(device.handle(), 1, &raw mut field) };
    nvml_try(status)?;
    nvml_try(field.nvmlReturn)?;

    // SAFETY: the whole union is initialised. NVML runs only on little-endian machines, where a
    // narrower integer is the low part of this one.
    Ok(unsafe { field.value.ullVal })
}
