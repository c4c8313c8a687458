//! The errors that the driver announces.

use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{EventSet, Nvml};
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlEventData_t};

use crate::family::nvidia::library::call::address;
use crate::family::nvidia::xid;
use crate::model::fault::Fault;
use crate::model::pci::PciAddress;

/// The instance id of an event that concerns the whole GPU.
const NO_INSTANCE: u32 = u32::MAX;
const XID_DOUBLE_BIT_ECC: u32 = 48;

#[derive(Debug)]
pub(super) struct Events {
    nvml: &'static Nvml,
    set: Option<EventSet<'static>>,
    /// Kept because a lost GPU can no longer be asked for its address.
    watched: Vec<(nvmlDevice_t, PciAddress)>,
}

impl Events {
    pub fn new(nvml: &'static Nvml) -> Self {
        Self { nvml, set: None, watched: Vec::new() }
    }

    pub fn watch(&mut self) {
        if self.set.is_none() {
            self.set = self.nvml.create_event_set().ok();
        }
        let (Some(events), Ok(register)) = (&self.set, &self.nvml.lib().nvmlDeviceRegisterEvents) else { return };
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

    pub fn next(&self, timeout: Duration) -> Option<Fault> {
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
        let data = match self.set.as_ref().map(wait) {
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
                Some(xid::fault(data.eventData.try_into().ok()?, pci, gpu_instance))
            }
            EventTypes::DOUBLE_BIT_ECC_ERROR => Some(xid::fault(XID_DOUBLE_BIT_ECC, pci, None)),
            _ => None,
        }
    }
}
