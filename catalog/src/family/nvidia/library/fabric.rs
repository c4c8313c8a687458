//! A GPU's registration with its NVLink fabric. The crate does not wrap these calls.

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY, NVML_GPU_FABRIC_STATE_COMPLETED,
    NVML_GPU_FABRIC_STATE_IN_PROGRESS, NVML_GPU_FABRIC_STATE_NOT_STARTED, nvmlGpuFabricInfo_t,
    nvmlGpuFabricInfo_v2_t, nvmlGpuFabricInfo_v3_t,
};

use crate::family::nvidia::library::call::{supported, value_or_record};
use crate::family::nvidia::report::{FabricFault, NvmlGpu, Query};

struct Registration {
    fault: Option<FabricFault>,
    cluster_uuid: [u8; 16],
    clique_id: u32,
}

/// The versions of the struct that `nvmlDeviceGetGpuFabricInfoV` fills.
#[derive(Clone, Copy)]
enum InfoVersion {
    V2,
    V3,
}

impl Registration {
    fn clique(&self) -> Option<String> {
        // Only a fabric that spans nodes has a UUID.
        if self.fault.is_some() || self.cluster_uuid == [0; 16] {
            return None;
        }

        let digits = format!("{:032x}", u128::from_be_bytes(self.cluster_uuid));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
        Some(format!("{}.{}", groups.join("-"), self.clique_id))
    }
}

impl InfoVersion {
    /// The value of the struct's `version` field, which has the number above the size.
    fn tag(self) -> u32 {
        let (number, size) = match self {
            Self::V2 => (2, size_of::<nvmlGpuFabricInfo_v2_t>()),
            Self::V3 => (3, size_of::<nvmlGpuFabricInfo_v3_t>()),
        };
        (number << 24) | u32::try_from(size).unwrap_or_default()
    }
}

pub(super) fn read(device: &Device<'_>, gpu: &mut NvmlGpu) {
    if let Some(registration) = value_or_record(gpu, Query::Fabric, query(device)) {
        gpu.clique = registration.clique();
        gpu.fabric_fault = registration.fault;
    }
}

/// Asks in the newest form that the driver knows.
fn query(device: &Device<'_>) -> Result<Registration, NvmlError> {
    for version in [InfoVersion::V3, InfoVersion::V2] {
        if let Some(registration) = supported(query_versioned(device, version))? {
            return Ok(registration);
        }
    }
    query_unversioned(device)
}

fn query_versioned(device: &Device<'_>, version: InfoVersion) -> Result<Registration, NvmlError> {
    let get_info = nvml_sym(device.nvml().lib().nvmlDeviceGetGpuFabricInfoV.as_ref())?;
    // Version 2 of the struct is the start of version 3.
    let mut info = nvmlGpuFabricInfo_v3_t {
        version: version.tag(),
        clusterUuid: [0; 16],
        status: 0,
        cliqueId: 0,
        state: 0,
        healthMask: 0,
        healthSummary: 0,
    };

    // SAFETY: the handle is live, and `info` is writable and at least as large as its version says.
    let status = unsafe { get_info(device.handle(), &raw mut info) };
    nvml_try(status)?;

    Ok(Registration {
        fault: fault(info.state, info.status, info.healthSummary),
        cluster_uuid: info.clusterUuid,
        clique_id: info.cliqueId,
    })
}

fn query_unversioned(device: &Device<'_>) -> Result<Registration, NvmlError> {
    let get_info = nvml_sym(device.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref())?;
    let mut info = nvmlGpuFabricInfo_t {
        clusterUuid: [0; 16],
        status: 0,
        cliqueId: 0,
        state: 0,
    };

    // SAFETY: the handle is live and `info` is writable.
    let status = unsafe { get_info(device.handle(), &raw mut info) };
    nvml_try(status)?;

    Ok(Registration {
        fault: fault(info.state, info.status, 0),
        cluster_uuid: info.clusterUuid,
        clique_id: info.cliqueId,
    })
}

/// The status and the health summary mean nothing until the registration is complete.
fn fault(state: u8, status: u32, health_summary: u8) -> Option<FabricFault> {
    let is_unhealthy = u32::from(health_summary) == NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY;

    match u32::from(state) {
        NVML_GPU_FABRIC_STATE_NOT_STARTED | NVML_GPU_FABRIC_STATE_IN_PROGRESS => {
            Some(FabricFault::Unfinished)
        }
        NVML_GPU_FABRIC_STATE_COMPLETED => match nvml_try(status) {
            Ok(()) if is_unhealthy => Some(FabricFault::Unhealthy),
            Ok(()) | Err(NvmlError::NotSupported) => None,
            Err(error) => Some(FabricFault::Failed(error.to_string())),
        },
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_completed_and_successful_registration_is_ready() {
        assert_eq!(fault(0, 999, 0), None);
        assert_eq!(fault(1, 0, 0), Some(FabricFault::Unfinished));
        assert_eq!(fault(2, 0, 1), Some(FabricFault::Unfinished));
        assert!(matches!(fault(3, 999, 0), Some(FabricFault::Failed(_))));
        assert_eq!(fault(3, 0, 2), Some(FabricFault::Unhealthy));
        assert_eq!(fault(3, 0, 1), None);
        assert_eq!(fault(3, 0, 3), None);
    }
}
