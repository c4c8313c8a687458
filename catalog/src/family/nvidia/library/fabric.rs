//! A GPU's registration with its NVLink fabric. The crate does not wrap these calls.

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_HEALTH_SUMMARY_LIMITED_CAPACITY, NVML_GPU_FABRIC_HEALTH_SUMMARY_NOT_SUPPORTED,
    NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY, NVML_GPU_FABRIC_STATE_COMPLETED,
    NVML_GPU_FABRIC_STATE_IN_PROGRESS, NVML_GPU_FABRIC_STATE_NOT_STARTED, nvmlGpuFabricInfo_t,
    nvmlGpuFabricInfo_v2_t, nvmlGpuFabricInfo_v3_t,
};

use crate::family::nvidia::library::call::{struct_version, supported, value_or_record};
use crate::family::nvidia::report::{FabricFault, NvmlGpu, Query};
use crate::family::nvidia::signs::FabricLimit;

/// The places of the health mask's flags. Each has two bits, in which 1 is true.
const DEGRADED_BANDWIDTH: u32 = 0;
const ROUTE_RECOVERY: u32 = 2;
const ROUTE_UNHEALTHY: u32 = 4;
const ACCESS_TIMEOUT_RECOVERY: u32 = 6;

/// What the driver says of the fabric's health. Drivers before 580 give no summary, and those
/// before 550 no mask.
#[derive(Clone, Copy, Default)]
struct FabricHealth {
    mask: u32,
    summary: u32,
}

struct Registration {
    fault: Option<FabricFault>,
    limit: Option<FabricLimit>,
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
    fn tag(self) -> u32 {
        match self {
            Self::V2 => struct_version::<nvmlGpuFabricInfo_v2_t>(2),
            Self::V3 => struct_version::<nvmlGpuFabricInfo_v3_t>(3),
        }
    }
}

impl FabricHealth {
    fn has(self, flag: u32) -> bool {
        (self.mask >> flag) & 0b11 == 1
    }

    fn is_unhealthy(self) -> bool {
        self.summary == NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY || self.has(ROUTE_UNHEALTHY)
    }

    fn limit(self) -> Option<FabricLimit> {
        let is_recovering = self.has(ROUTE_RECOVERY) || self.has(ACCESS_TIMEOUT_RECOVERY);
        if self.has(DEGRADED_BANDWIDTH) {
            Some(FabricLimit::Bandwidth)
        } else if self.summary == NVML_GPU_FABRIC_HEALTH_SUMMARY_LIMITED_CAPACITY {
            Some(FabricLimit::Capacity)
        } else if is_recovering && self.summary == NVML_GPU_FABRIC_HEALTH_SUMMARY_NOT_SUPPORTED {
            Some(FabricLimit::Recovery)
        } else {
            None
        }
    }
}

pub(super) fn read(device: &Device<'_>, gpu: &mut NvmlGpu) {
    if let Some(registration) = value_or_record(gpu, Query::Fabric, query(device)) {
        gpu.clique = registration.clique();
        gpu.fabric_fault = registration.fault;
        gpu.fabric_limit = registration.limit;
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

    let health = FabricHealth {
        mask: info.healthMask,
        summary: info.healthSummary.into(),
    };
    let is_registered =
        u32::from(info.state) == NVML_GPU_FABRIC_STATE_COMPLETED && nvml_try(info.status).is_ok();
    Ok(Registration {
        fault: fault(info.state, info.status, health),
        limit: if is_registered { health.limit() } else { None },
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
        fault: fault(info.state, info.status, FabricHealth::default()),
        limit: None,
        cluster_uuid: info.clusterUuid,
        clique_id: info.cliqueId,
    })
}

/// The status and the health mean nothing until the registration is complete.
fn fault(state: u8, status: u32, health: FabricHealth) -> Option<FabricFault> {
    match u32::from(state) {
        NVML_GPU_FABRIC_STATE_NOT_STARTED | NVML_GPU_FABRIC_STATE_IN_PROGRESS => {
            Some(FabricFault::Unfinished)
        }
        NVML_GPU_FABRIC_STATE_COMPLETED => match nvml_try(status) {
            Ok(()) if health.is_unhealthy() => Some(FabricFault::Unhealthy),
            Ok(()) | Err(NvmlError::NotSupported) => None,
            Err(error) => Some(FabricFault::Failed(error.to_string())),
        },
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(summary: u32) -> FabricHealth {
        FabricHealth { mask: 0, summary }
    }

    fn mask(mask: u32) -> FabricHealth {
        FabricHealth { mask, summary: 0 }
    }

    #[test]
    fn the_mask_tells_the_health_where_there_is_no_summary() {
        let all_false = 0b10_10_10_10;
        assert_eq!(fault(3, 0, mask(all_false)), None);
        assert_eq!(mask(all_false).limit(), None);
        assert_eq!(
            fault(3, 0, mask(0b10_01_10_10)),
            Some(FabricFault::Unhealthy)
        );
        assert_eq!(mask(0b10_10_10_01).limit(), Some(FabricLimit::Bandwidth));
        assert_eq!(mask(0b10_10_01_10).limit(), Some(FabricLimit::Recovery));
        assert_eq!(mask(0b01_10_10_10).limit(), Some(FabricLimit::Recovery));
        assert_eq!(summary(3).limit(), Some(FabricLimit::Capacity));
    }

    #[test]
    fn only_a_completed_and_successful_registration_is_ready() {
        assert_eq!(fault(0, 999, summary(0)), None);
        assert_eq!(fault(1, 0, summary(0)), Some(FabricFault::Unfinished));
        assert_eq!(fault(2, 0, summary(1)), Some(FabricFault::Unfinished));
        assert!(matches!(
            fault(3, 999, summary(0)),
            Some(FabricFault::Failed(_))
        ));
        assert_eq!(fault(3, 0, summary(2)), Some(FabricFault::Unhealthy));
        assert_eq!(fault(3, 0, summary(1)), None);
        assert_eq!(fault(3, 0, summary(3)), None);
    }
}
