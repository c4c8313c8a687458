//! The calls into NVML. Any of them can hang or crash, so only a child process should make them.
#![allow(unsafe_code)]

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use itertools::Itertools;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, EventSet, Nvml};
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlEventData_t};

use super::nvml::{GpuProcess, MigInstance, NvmlGpu, NvmlReport, NvmlStatus, XidEvent};
use crate::{Link, LinkKind, PciAddress, Peer};

/// `NVML_NVLINK_MAX_LINKS` in the newest header; the crate stops at 18.
const MOST_LINKS: u32 = 36;
/// `NVML_NVLINK_DEVICE_TYPE_SWITCH`.
const REMOTE_IS_SWITCH: u32 = 2;
/// The instance id of an event or process that concerns the whole GPU.
const NO_INSTANCE: u32 = u32::MAX;
const XID_DOUBLE_BIT_ECC: u32 = 48;

/// The loaded library. It holds the driver open until the process ends.
#[derive(Debug)]
pub struct NvmlLibrary {
    nvml: &'static Nvml,
    events: Option<EventSet<'static>>,
    /// Kept because a lost GPU can no longer be asked for its address.
    watched: Vec<(nvmlDevice_t, PciAddress)>,
    /// The GPUs of the last full answer.
    known: Vec<NvmlGpu>,
}

impl NvmlLibrary {
    /// Loads `path`, or else the system's `libnvidia-ml.so.1`.
    pub fn load(path: Option<&Path>) -> Result<Self, NvmlStatus> {
        let mut builder = Nvml::builder();
        if let Some(path) = path {
            builder.lib_path(path.as_os_str());
        }
        match builder.init() {
            Ok(nvml) => {
                Ok(Self { nvml: Box::leak(Box::new(nvml)), events: None, watched: Vec::new(), known: Vec::new() })
            }
            Err(NvmlError::LibloadingError(error)) => {
                Err(NvmlStatus::NoLibrary(error.source().map_or_else(|| error.to_string(), ToString::to_string)))
            }
            Err(NvmlError::LibRmVersionMismatch) => Err(NvmlStatus::Mismatch),
            Err(error) => Err(NvmlStatus::Failed(error.to_string())),
        }
    }

    /// Asks about every GPU. A call that fails leaves only its own field unknown.
    pub fn report(&mut self) -> NvmlReport {
        let count = match self.nvml.device_count() {
            Ok(count) => count,
            Err(error) => return NvmlReport::empty(NvmlStatus::Failed(error.to_string())),
        };
        let handles = (0..count).map(|index| self.nvml.device_by_index(index)).collect_vec();
        let reachable =
            handles.iter().flatten().filter_map(|device| Some((device, address(device).ok()?))).collect_vec();
        let describe = |handle: &Result<Device<'_>, NvmlError>| match handle
            .as_ref()
            .map(|device| (device, address(device)))
        {
            Ok((device, Ok(pci))) => {
                let known = self.known.iter().find(|gpu| gpu.pci == Some(pci));
                let gpu = known.cloned().unwrap_or_else(|| lasting_facts(device, pci, &reachable));
                with_present_state(device, gpu)
            }
            Err(NvmlError::GpuLost) | Ok((_, Err(NvmlError::GpuLost))) => NvmlGpu { lost: true, ..NvmlGpu::default() },
            _ => NvmlGpu::default(),
        };
        let gpus = handles.iter().map(describe).collect_vec();
        self.known.retain(|old| gpus.iter().all(|new| new.pci != old.pci));
        self.known.extend(gpus.iter().filter(|gpu| gpu.pci.is_some()).cloned());
        NvmlReport { status: NvmlStatus::Answered, gpus }
    }

    /// Subscribes to the errors of each GPU that is not watched yet.
    pub fn watch(&mut self) {
        if self.events.is_none() {
            self.events = self.nvml.create_event_set().ok();
        }
        let (Some(events), Ok(register)) = (&self.events, &self.nvml.lib().nvmlDeviceRegisterEvents) else { return };
        for device in
            (0..self.nvml.device_count().unwrap_or(0)).filter_map(|index| self.nvml.device_by_index(index).ok())
        {
            let Ok(pci) = address(&device) else { continue };
            if self.watched.iter().any(|&(_, watched)| watched == pci) {
                continue;
            }
            let wanted = EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR;
            let types = device.supported_event_types().map_or(wanted, |supported| supported & wanted);
            // SAFETY: both handles are live. The crate's own call frees the whole set when one GPU refuses.
            let (handle, status) =
                unsafe { (device.handle(), register(device.handle(), types.bits(), events.handle())) };
            if nvml_try(status).is_ok() {
                self.watched.push((handle, pci));
            }
        }
    }

    /// Waits up to `timeout` for an error of a watched GPU.
    pub fn next_event(&self, timeout: Duration) -> Option<XidEvent> {
        let wait = |events: &EventSet<'_>| {
            let wait = nvml_sym(self.nvml.lib().nvmlEventSetWait_v2.as_ref())?;
            let mut data = nvmlEventData_t {
                device: std::ptr::null_mut(),
                eventType: 0,
                eventData: 0,
                gpuInstanceId: 0,
                computeInstanceId: 0,
            };
            let milliseconds = timeout.as_millis().try_into().unwrap_or(u32::MAX);
            // SAFETY: the set is live and `data` is writable. The crate's own call drops the instance ids.
            nvml_try(unsafe { wait(events.handle(), &raw mut data, milliseconds) }).map(|()| data)
        };
        let data = match self.events.as_ref().map(wait) {
            Some(Ok(data)) => data,
            Some(Err(NvmlError::Timeout)) => return None,
            _ => {
                std::thread::sleep(timeout);
                return None;
            }
        };
        let &(_, pci) = self.watched.iter().find(|(handle, _)| *handle == data.device)?;
        match EventTypes::from_bits_truncate(data.eventType) {
            EventTypes::CRITICAL_XID_ERROR => {
                let gpu_instance = Some(data.gpuInstanceId).filter(|&id| id != NO_INSTANCE);
                Some(XidEvent { pci, xid: data.eventData.try_into().ok()?, gpu_instance })
            }
            EventTypes::DOUBLE_BIT_ECC_ERROR => Some(XidEvent { pci, xid: XID_DOUBLE_BIT_ECC, gpu_instance: None }),
            _ => None,
        }
    }
}

fn address(device: &Device<'_>) -> Result<PciAddress, NvmlError> {
    device.pci_info()?.bus_id.parse().map_err(|_| NvmlError::GetPciInfoFailed)
}

fn lasting_facts(device: &Device<'_>, pci: PciAddress, all: &[(&Device<'_>, PciAddress)]) -> NvmlGpu {
    let capability = device.cuda_compute_capability().ok();
    NvmlGpu {
        pci: Some(pci),
        uuid: device.uuid().ok(),
        name: device.name().ok(),
        minor: device.minor_number().ok(),
        memory_bytes: device.memory_info().ok().map(|memory| memory.total),
        compute_capability: capability.and_then(|c| Some((c.major.try_into().ok()?, c.minor.try_into().ok()?))),
        links: links(device, pci, all),
        ..NvmlGpu::default()
    }
}

fn with_present_state(device: &Device<'_>, gpu: NvmlGpu) -> NvmlGpu {
    let (mode, remap, processes) = (device.mig_mode(), remapped_rows(device), device.running_compute_processes());
    let errors = [mode.as_ref().err(), remap.as_ref().err(), processes.as_ref().err()];
    if errors.iter().any(|error| matches!(error, Some(NvmlError::GpuLost))) {
        return NvmlGpu { lost: true, processes: Vec::new(), ..gpu };
    }
    let (remap_pending, remap_failed) = remap.unwrap_or_default();
    let processes = processes.into_iter().flatten().map(|process| GpuProcess {
        pid: process.pid,
        gpu_instance: process.gpu_instance_id,
        compute_instance: process.compute_instance_id,
    });
    let mig = mode.is_ok_and(|mode| mode.current == 1).then(|| mig_instances(device, gpu.memory_bytes));
    NvmlGpu { lost: false, mig, remap_pending, remap_failed, processes: processes.collect(), ..gpu }
}

/// Whether a row remapping is pending, and whether one has failed.
fn remapped_rows(device: &Device<'_>) -> Result<(bool, bool), NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let (mut corrected, mut uncorrected, mut pending, mut failed) = (0, 0, 0, 0);
    // SAFETY: the handle is live, and the four pointers are to writable integers. The crate does not wrap this call.
    nvml_try(unsafe {
        call(device.handle(), &raw mut corrected, &raw mut uncorrected, &raw mut pending, &raw mut failed)
    })?;
    Ok((pending != 0, failed != 0))
}

fn links(device: &Device<'_>, own: PciAddress, all: &[(&Device<'_>, PciAddress)]) -> Vec<Link> {
    let leads_to_switch = |link: u32| {
        let mut remote = 0;
        let call = device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref();
        // SAFETY: the handle is live and `remote` is writable. The crate's own call always answers "unknown".
        call.is_ok_and(|call| nvml_try(unsafe { call(device.handle(), link, &raw mut remote) }).is_ok())
            && remote == REMOTE_IS_SWITCH
    };
    let active = (0..MOST_LINKS).filter(|&link| device.link_wrapper_for(link).is_active().unwrap_or(false));
    let (switched, direct): (Vec<u32>, Vec<u32>) = active.partition(|&link| leads_to_switch(link));
    let remote = |&link: &u32| device.link_wrapper_for(link).remote_pci_info().ok()?.bus_id.parse::<PciAddress>().ok();
    let remotes = direct.iter().filter_map(remote).collect_vec();
    let link_to = |&(other, pci): &(&Device<'_>, PciAddress)| {
        let over_switch = || matches!(device.p2p_status(other, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok));
        let (kind, count) = match remotes.iter().filter(|&&remote| remote == pci).count() {
            0 if !switched.is_empty() && over_switch() => (LinkKind::NvSwitch, switched.len()),
            0 => return None,
            count => (LinkKind::NvLink, count),
        };
        Some(Link { kind, to: Peer::Pci(pci), count: count.try_into().ok()? })
    };
    all.iter().filter(|(_, pci)| *pci != own).filter_map(link_to).collect()
}

fn mig_instances(parent: &Device<'_>, parent_memory: Option<u64>) -> Vec<MigInstance> {
    let library = parent.nvml().lib();
    let instance = |device: Device<'_>| {
        let [gpu_instance, compute_instance] =
            [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId].map(|call| {
                let (call, mut id) = (call.as_ref().ok()?, 0);
                // SAFETY: the handle is live and `id` is writable. The crate does not wrap these calls.
                nvml_try(unsafe { call(device.handle(), &raw mut id) }).ok().map(|()| id)
            });
        let shape = device.attributes().ok();
        let memory_bytes =
            device.memory_info().ok().map(|memory| memory.total).or(shape.as_ref().map(|s| s.memory_size_mb << 20));
        // The name ends in the profile, suffixes included: `NVIDIA A100-SXM4-40GB MIG 1g.5gb+me`.
        let named = device.name().ok().and_then(|name| Some(name.split_once(" MIG ")?.1.to_owned()));
        let derived = || {
            let shape = shape.as_ref()?;
            mig_profile(
                shape.gpu_instance_slice_count,
                shape.compute_instance_slice_count,
                memory_bytes?,
                parent_memory?,
            )
        };
        let profile = named.or_else(derived);
        Some(MigInstance {
            gpu_instance: gpu_instance?,
            compute_instance: compute_instance?,
            uuid: device.uuid().ok(),
            memory_bytes,
            profile,
        })
    };
    // The count is the most that there can be, and the indices have holes.
    let indices = 0..parent.mig_device_count().unwrap_or(0);
    indices.filter_map(|index| parent.mig_device_by_index(index).ok()).filter_map(instance).collect()
}

/// `1g.10gb`, or `1c.3g.40gb` for part of a GPU instance. The size is in eighths of the card's memory in whole GiB.
fn mig_profile(gpu_slices: u32, compute_slices: u32, memory: u64, parent_memory: u64) -> Option<String> {
    let eighths = memory.checked_mul(8)?.div_ceil(parent_memory.max(1));
    let size = (eighths.checked_mul(parent_memory.div_ceil(1 << 30))? + 4) / 8;
    let part = if compute_slices == gpu_slices { String::new() } else { format!("{compute_slices}c.") };
    Some(format!("{part}{gpu_slices}g.{size}gb"))
}

#[cfg(test)]
mod tests {
    use super::mig_profile;

    #[test]
    fn profiles_are_named_as_the_vendor_names_them() {
        assert_eq!(mig_profile(1, 1, 4864 << 20, 40960 << 20).unwrap(), "1g.5gb");
        assert_eq!(mig_profile(3, 3, 40192 << 20, 81559 << 20).unwrap(), "3g.40gb");
        assert_eq!(mig_profile(3, 1, 19968 << 20, 40960 << 20).unwrap(), "1c.3g.20gb");
    }
}
