//! The calls into NVML. Any of them can hang or crash, so only a child process should make them.
#![allow(unsafe_code)]

mod call;
mod events;
mod links;
mod mig;
pub(crate) mod sampler;
mod state;

use std::collections::HashMap;
use std::error::Error;
use std::path::Path;
use std::time::Duration;

use itertools::Itertools;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use self::call::{address, ask};
use self::events::Events;
use self::links::LinkCache;
use self::sampler::NvmlSampler;
use crate::family::nvidia::report::{NvmlGpu, NvmlReport, NvmlStatus, Query};
use crate::model::fault::Fault;
use crate::model::pci::PciAddress;

/// The loaded library. It holds the driver open until the process ends.
#[derive(Debug)]
pub struct NvmlLibrary {
    nvml: &'static Nvml,
    events: Events,
    /// The facts that never change, of each GPU that has given all of them.
    identities: HashMap<PciAddress, NvmlGpu>,
    links: LinkCache,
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
                let nvml = Box::leak(Box::new(nvml));
                Ok(Self { nvml, events: Events::new(nvml), identities: HashMap::new(), links: LinkCache::default() })
            }
            Err(NvmlError::LibloadingError(error)) => {
                Err(NvmlStatus::NoLibrary(error.source().map_or_else(|| error.to_string(), ToString::to_string)))
            }
            Err(NvmlError::LibRmVersionMismatch) => Err(NvmlStatus::Mismatch),
            Err(error) => Err(NvmlStatus::Failed(error.to_string())),
        }
    }

    /// Asks about every GPU. A call that fails leaves only its own field unknown, and is made again the next time.
    pub fn report(&mut self) -> NvmlReport {
        let nvml = self.nvml;
        let count = match nvml.device_count() {
            Ok(count) => count,
            Err(error) => return NvmlReport::empty(NvmlStatus::Failed(error.to_string())),
        };
        let open = |index: u32| -> Result<(Device<'_>, PciAddress), NvmlError> {
            let device = nvml.device_by_index(index)?;
            let pci = address(&device)?;
            Ok((device, pci))
        };
        let handles = (0..count).map(open).collect_vec();
        let opened = handles.iter().flatten().collect_vec();
        let describe = |handle: &Result<(Device<'_>, PciAddress), NvmlError>| match handle {
            Ok((device, pci)) => {
                let mut gpu = self.identity(device, *pci);
                mig::read(device, &mut gpu);
                state::read(device, &mut gpu);
                self.links.read(device, *pci, &opened, &mut gpu);
                gpu
            }
            Err(error) => call::unopened(error),
        };
        let mut report = NvmlReport::empty(NvmlStatus::Answered);
        report.gpus = handles.iter().map(describe).collect();
        report
    }

    fn identity(&mut self, device: &Device<'_>, pci: PciAddress) -> NvmlGpu {
        if let Some(known) = self.identities.get(&pci) {
            return known.clone();
        }
        let mut gpu = NvmlGpu { pci: Some(pci), ..NvmlGpu::default() };
        gpu.uuid = ask(&mut gpu, Query::Identity, device.uuid());
        gpu.name = ask(&mut gpu, Query::Identity, device.name());
        gpu.minor = ask(&mut gpu, Query::Identity, device.minor_number());
        gpu.memory_bytes = ask(&mut gpu, Query::Identity, device.memory_info()).map(|memory| memory.total);
        gpu.compute_capability = ask(&mut gpu, Query::Identity, device.cuda_compute_capability())
            .and_then(|capability| Some((capability.major.try_into().ok()?, capability.minor.try_into().ok()?)));
        gpu.cuda_version = self
            .nvml
            .sys_cuda_driver_version()
            .ok()
            .map(|version| format!("{}.{}", version / 1000, version % 1000 / 10));
        gpu.is_mig_capable = device.mig_mode().is_ok();
        if gpu.failed.is_empty() {
            self.identities.insert(pci, gpu.clone());
        }
        gpu
    }

    /// NVML may be called from several threads, so samples can be taken beside the wait for errors.
    pub fn sampler(&self) -> impl FnOnce() -> NvmlSampler + Send + use<> {
        let nvml = self.nvml;
        move || NvmlSampler::new(nvml)
    }

    /// Subscribes to the errors of each GPU that is not watched yet.
    pub fn watch(&mut self) {
        self.events.watch();
    }

    /// Waits up to `timeout` for an error of a watched GPU.
    pub fn next_event(&self, timeout: Duration) -> Option<Fault> {
        self.events.next(timeout)
    }
}
