//! The calls that give a GPU's MIG layout.

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::struct_wrappers::device::DeviceAttributes;
use nvml_wrapper_sys::bindings::NVML_DEVICE_MIG_ENABLE;

use crate::family::nvidia::library::call::{
    required, required_or_record, supported, value_or_record,
};
use crate::family::nvidia::library::versioned;
use crate::family::nvidia::report::{MigInstance, NvmlGpu, Query};

/// What identifies a MIG device within its card.
#[derive(Clone, Copy)]
pub(super) struct InstanceIds {
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

pub(super) fn read(device: &Device<'_>, gpu: &mut NvmlGpu) {
    if value_or_record(gpu, Query::Mig, is_enabled(device)) == Some(true) {
        let instances = instances(device, gpu.memory_bytes);
        gpu.mig = required_or_record(gpu, Query::Mig, instances);
    }
}

pub(super) fn is_enabled(card: &Device<'_>) -> Result<bool, NvmlError> {
    Ok(card.mig_mode()?.current == NVML_DEVICE_MIG_ENABLE)
}

/// Half a layout is no answer, so one call that fails or is absent makes all of it fail.
fn instances(card: &Device<'_>, card_memory: Option<u64>) -> Result<Vec<MigInstance>, NvmlError> {
    // The count is the most that there can be, and the indices have holes.
    let count = required(card.mig_device_count())?.unwrap_or(0);
    let mut instances = Vec::new();
    for index in 0..count {
        if let Some(instance) = required(read_instance(card, index, card_memory))? {
            instances.push(instance);
        }
    }
    Ok(instances)
}

fn read_instance(
    card: &Device<'_>,
    index: u32,
    card_memory: Option<u64>,
) -> Result<MigInstance, NvmlError> {
    let device = card.mig_device_by_index(index)?;
    let ids = instance_ids(&device)?;
    let attributes = supported(device.attributes())?;
    let memory = supported(versioned::memory(&device))?;
    let name = supported(device.name())?;
    let uuid = supported(device.uuid())?;

    let mut instance = MigInstance {
        gpu_instance: ids.gpu_instance,
        compute_instance: ids.compute_instance,
        uuid,
        memory_bytes: memory.map(|memory| memory.total),
        profile: name.as_deref().and_then(profile_in_name),
        multiprocessors: None,
    };
    if let Some(attributes) = attributes {
        complete_from_attributes(&mut instance, &attributes, card_memory);
    }
    Ok(instance)
}

/// The crate does not wrap these two calls.
pub(super) fn instance_ids(device: &Device<'_>) -> Result<InstanceIds, NvmlError> {
    let gpu_instance = gpu_instance_id(device);
    let compute_instance = compute_instance_id(device);
    Ok(InstanceIds {
        gpu_instance: gpu_instance?,
        compute_instance: compute_instance?,
    })
}

fn gpu_instance_id(device: &Device<'_>) -> Result<u32, NvmlError> {
    let get_id = nvml_sym(device.nvml().lib().nvmlDeviceGetGpuInstanceId.as_ref())?;
    let mut id = 0;
    // SAFETY: the handle is live and `id` is writable.
    let status = unsafe { get_id(device.handle(), &raw mut id) };
    nvml_try(status)?;
    Ok(id)
}

fn compute_instance_id(device: &Device<'_>) -> Result<u32, NvmlError> {
    let get_id = nvml_sym(device.nvml().lib().nvmlDeviceGetComputeInstanceId.as_ref())?;
    let mut id = 0;
    // SAFETY: the handle is live and `id` is writable.
    let status = unsafe { get_id(device.handle(), &raw mut id) };
    nvml_try(status)?;
    Ok(id)
}

/// An instance's name ends in its profile, suffixes included: `NVIDIA A100-SXM4-40GB MIG
/// 1g.5gb+me`.
fn profile_in_name(name: &str) -> Option<String> {
    let (_model, profile) = name.split_once(" MIG ")?;
    Some(profile.to_owned())
}

/// Fills in what the other calls have not given.
fn complete_from_attributes(
    instance: &mut MigInstance,
    attributes: &DeviceAttributes,
    card_memory: Option<u64>,
) {
    if attributes.multiprocessor_count > 0 {
        instance.multiprocessors = Some(attributes.multiprocessor_count);
    }

    let memory = instance
        .memory_bytes
        .unwrap_or(attributes.memory_size_mb << 20);
    instance.memory_bytes = Some(memory);

    if instance.profile.is_none()
        && let Some(card_memory) = card_memory
    {
        instance.profile = derive_profile(
            attributes.gpu_instance_slice_count,
            attributes.compute_instance_slice_count,
            memory,
            card_memory,
        );
    }
}

/// Makes a name such as `1g.10gb`, or `1c.3g.40gb` for part of a GPU instance. The size is a whole
/// number of eighths of the card's memory, which is counted in whole GiB.
fn derive_profile(
    gpu_slices: u32,
    compute_slices: u32,
    memory: u64,
    card_memory: u64,
) -> Option<String> {
    let eighths = memory.checked_mul(8)?.div_ceil(card_memory.max(1));
    let card_gib = card_memory.div_ceil(1 << 30);
    let size = (eighths.checked_mul(card_gib)? + 4) / 8;

    if compute_slices == gpu_slices {
        Some(format!("{gpu_slices}g.{size}gb"))
    } else {
        Some(format!("{compute_slices}c.{gpu_slices}g.{size}gb"))
    }
}

#[cfg(test)]
mod tests {
    use super::derive_profile;

    #[test]
    fn profiles_are_named_as_the_vendor_names_them() {
        assert_eq!(
            derive_profile(1, 1, 4864 << 20, 40960 << 20).unwrap(),
            "1g.5gb"
        );
        assert_eq!(
            derive_profile(3, 3, 40192 << 20, 81559 << 20).unwrap(),
            "3g.40gb"
        );
        assert_eq!(
            derive_profile(3, 1, 19968 << 20, 40960 << 20).unwrap(),
            "1c.3g.20gb"
        );
    }
}
