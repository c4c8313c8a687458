//! The errors that the driver announces as events.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, EventSet, Nvml};
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlEventData_t};

use crate::family::nvidia::library::call::OpenGpu;
use crate::family::nvidia::xid;
use crate::model::announcement::Announcement;
use crate::model::pci::PciAddress;

/// The instance id of an event that concerns the whole GPU.
const NO_INSTANCE: u32 = u32::MAX;
const XID_DOUBLE_BIT_ECC: u32 = 48;

/// The subscription to the GPUs' errors. It is apart from the library, so that a report can be made
/// while another thread waits here.
#[derive(Debug)]
pub struct NvmlEvents {
    nvml: &'static Nvml,
    /// The set, or why it could not be made.
    set: Result<EventSet<'static>, NvmlError>,
    watched: Vec<WatchedGpu>,
    /// The GPUs for which NVML has no XID events.
    pub(super) unsupported: BTreeSet<PciAddress>,
    /// The GPUs whose last registration has failed.
    refused: BTreeMap<PciAddress, NvmlError>,
    /// Why the last wait has failed.
    wait_error: Option<NvmlError>,
}

#[derive(Debug)]
struct WatchedGpu {
    handle: nvmlDevice_t,
    /// The address is kept because a lost GPU can no longer be asked for it.
    pci: PciAddress,
}

impl NvmlEvents {
    pub(super) fn new(nvml: &'static Nvml) -> Self {
        Self {
            nvml,
            set: nvml.create_event_set(),
            watched: Vec::new(),
            unsupported: BTreeSet::new(),
            refused: BTreeMap::new(),
            wait_error: None,
        }
    }

    /// Subscribes to the errors of each GPU that is not watched yet, but for those with the
    /// `resting` indices. A step that has failed is tried again.
    pub(super) fn watch(&mut self, resting: &[u32]) {
        if self.set.is_err() {
            self.set = self.nvml.create_event_set();
        }
        let Ok(set) = &self.set else { return };

        // The report tells of a failure to count the GPUs, or to open one of them.
        let count = self.nvml.device_count().unwrap_or(0);
        for index in (0..count).filter(|index| !resting.contains(index)) {
            let Ok(OpenGpu { device, pci }) = OpenGpu::open(self.nvml, index) else {
                continue;
            };
            if self.watched.iter().any(|gpu| gpu.pci == pci) || self.unsupported.contains(&pci) {
                continue;
            }

            self.refused.remove(&pci);
            match register(&device, set) {
                Ok(handle) => self.watched.push(WatchedGpu { handle, pci }),
                Err(NvmlError::NotSupported) => {
                    self.unsupported.insert(pci);
                }
                Err(error) => {
                    self.refused.insert(pci, error);
                }
            }
        }
    }

    /// Says for each step that fails at present which XIDs it costs.
    pub fn failures(&self) -> Vec<String> {
        let mut failures = Vec::new();
        if let Err(error) = &self.set {
            failures.push(format!(
                "XIDs are not watched through NVML, which cannot create an event set: {error}"
            ));
        }
        for (pci, error) in &self.refused {
            failures.push(format!(
                "the XIDs of GPU {pci} are not watched through NVML, which cannot register it: \
                 {error}"
            ));
        }
        if let Some(error) = &self.wait_error {
            failures.push(format!(
                "XIDs are not watched through NVML, which cannot wait for events: {error}"
            ));
        }
        failures
    }

    /// Waits up to `timeout` for an error of a watched GPU. Where NVML cannot wait, this sleeps
    /// instead, so that the caller's loop does not spin.
    pub fn wait(&mut self, timeout: Duration) -> Option<Announcement> {
        self.wait_error = None;
        if let Ok(set) = &self.set
            && !self.watched.is_empty()
        {
            match wait(self.nvml, set, timeout) {
                Ok(event) => return self.announcement_of(&event),
                Err(NvmlError::Timeout) => return None,
                Err(error) => self.wait_error = Some(error),
            }
        }
        std::thread::sleep(timeout);
        None
    }

    fn announcement_of(&self, event: &nvmlEventData_t) -> Option<Announcement> {
        let gpu = self.watched.iter().find(|gpu| gpu.handle == event.device)?;

        match EventTypes::from_bits_truncate(event.eventType) {
            EventTypes::CRITICAL_XID_ERROR => {
                let xid = u32::try_from(event.eventData).ok()?;
                let gpu_instance = match event.gpuInstanceId {
                    NO_INSTANCE => None,
                    id => Some(id),
                };
                Some(xid::announcement(xid, gpu.pci, gpu_instance))
            }
            EventTypes::DOUBLE_BIT_ECC_ERROR => {
                Some(xid::announcement(XID_DOUBLE_BIT_ECC, gpu.pci, None))
            }
            _ => None,
        }
    }
}

/// Adds a GPU to the set, and returns the handle that its events will carry. The crate's own call
/// frees the whole set when one GPU refuses.
fn register(device: &Device<'_>, set: &EventSet<'_>) -> Result<nvmlDevice_t, NvmlError> {
    let register_events = nvml_sym(device.nvml().lib().nvmlDeviceRegisterEvents.as_ref())?;
    let mut types = EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR;
    if let Ok(supported) = device.supported_event_types() {
        types &= supported;
    }
    if !types.contains(EventTypes::CRITICAL_XID_ERROR) {
        return Err(NvmlError::NotSupported);
    }
    let types = types.bits();

    // SAFETY: NVML is never shut down, so the handle stays live.
    let handle = unsafe { device.handle() };
    // SAFETY: both handles are live.
    let status = unsafe { register_events(handle, types, set.handle()) };
    nvml_try(status)?;
    Ok(handle)
}

/// Waits for the set's next event. The crate's own call drops the instance ids.
fn wait(nvml: &Nvml, set: &EventSet<'_>, timeout: Duration) -> Result<nvmlEventData_t, NvmlError> {
    let wait_for_event = nvml_sym(nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    let milliseconds = u32::try_from(timeout.as_millis()).unwrap_or(u32::MAX);
    let mut event = nvmlEventData_t {
        device: std::ptr::null_mut(),
        eventType: 0,
        eventData: 0,
        gpuInstanceId: 0,
        computeInstanceId: 0,
    };

    // SAFETY: the set is live and `event` is writable.
    let status = unsafe { wait_for_event(set.handle(), &raw mut event, milliseconds) };
    nvml_try(status)?;
    Ok(event)
}
