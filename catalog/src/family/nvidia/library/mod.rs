//! The calls into NVML. Any of them can hang or crash, so only a child process should make them.
#![allow(unsafe_code)]

mod call;
mod ecc;
pub(super) mod events;
mod fabric;
mod gpm;
mod link_errors;
mod links;
mod load;
mod mig;
pub(super) mod sampler;
mod state;
mod versioned;

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::path::Path;

use itertools::Itertools;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use self::call::{OpenGpu, required_or_record, value_or_record};
use self::events::NvmlEvents;
use self::links::LinkCache;
use self::load::LoadWatch;
use self::sampler::NvmlSampler;
use crate::family::nvidia::report::{NvmlGpu, NvmlReport, NvmlStatus, Query};
use crate::model::pci::PciAddress;

/// The compute capabilities of the GPUs that are part of a CPU: those of the Jetsons, and GB10's.
const INTEGRATED: [(u32, u32); 7] = [(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0), (12, 1)];
const NEWEST_KNOWN_CAPABILITY: (u32, u32) = (12, 1);

/// The loaded library. It holds the driver open until the process ends.
#[derive(Debug)]
pub struct NvmlLibrary {
    nvml: &'static Nvml,
    /// The GPUs for which NVML has no XID events, once a subscription has shown that.
    without_events: BTreeSet<PciAddress>,
    /// The facts that never change, for each GPU that has given all of them.
    identities: HashMap<PciAddress, NvmlGpu>,
    links: LinkCache,
    loads: HashMap<PciAddress, LoadWatch>,
    /// The cards that are not to be asked, so that they can sleep.
    resting: BTreeSet<PciAddress>,
    /// The GPUs that the last report has opened, by their indices, and their answers.
    opened: HashMap<u32, OpenGpu>,
    answers: HashMap<PciAddress, NvmlGpu>,
}

impl NvmlLibrary {
    /// Loads `path`, or else the system's `libnvidia-ml.so.1`.
    pub fn load(path: Option<&Path>) -> Result<Self, NvmlStatus> {
        let mut builder = Nvml::builder();
        if let Some(path) = path {
            builder.lib_path(path.as_os_str());
        }
        let nvml = builder.init().map_err(load_failure)?;
        let nvml = Box::leak(Box::new(nvml));

        Ok(Self {
            nvml,
            without_events: BTreeSet::new(),
            identities: HashMap::new(),
            links: LinkCache::default(),
            loads: HashMap::new(),
            resting: BTreeSet::new(),
            opened: HashMap::new(),
            answers: HashMap::new(),
        })
    }

    /// From now on, makes no call for these cards, and repeats their last answers. A card that has
    /// given no answer yet is asked once.
    pub fn leave_alone(&mut self, cards: BTreeSet<PciAddress>) {
        self.resting = cards;
    }

    /// Asks about every GPU. A call that fails leaves only its own field unknown, and is made again
    /// for the next report.
    pub fn report(&mut self) -> NvmlReport {
        let count = match self.nvml.device_count() {
            Ok(count) => count,
            Err(error) => return NvmlReport::empty(NvmlStatus::Failed(error.to_string())),
        };
        let attempts = (0..count).map(|index| self.open(index)).collect_vec();
        let open_gpus = attempts.iter().flatten().collect_vec();

        let mut report = NvmlReport::empty(NvmlStatus::Answered);
        for attempt in &attempts {
            let gpu = match attempt {
                Ok(open) => self.describe(open, &open_gpus),
                Err(error) => call::describe_unopened(error),
            };
            report.gpus.push(gpu);
        }

        for (index, attempt) in (0..).zip(attempts) {
            if let Ok(open) = attempt {
                self.opened.insert(index, open);
            }
        }
        report
    }

    fn open(&mut self, index: u32) -> Result<OpenGpu, NvmlError> {
        match self.opened.remove(&index) {
            Some(open) if self.resting.contains(&open.pci) => Ok(open),
            _ => OpenGpu::open(self.nvml, index),
        }
    }

    fn describe(&mut self, open: &OpenGpu, all: &[&OpenGpu]) -> NvmlGpu {
        if self.resting.contains(&open.pci)
            && let Some(last) = self.answers.get(&open.pci)
        {
            return last.clone();
        }

        let mut gpu = self.identity(open);
        gpu.lacks_xid_events = self.without_events.contains(&open.pci);
        mig::read(&open.device, &mut gpu);
        state::read(&open.device, &mut gpu);
        ecc::read(&open.device, &mut gpu);
        self.links.read(open, all, &mut gpu);
        let load = self.loads.entry(open.pci).or_default();
        load.read(&open.device, &mut gpu);

        self.answers.insert(open.pci, gpu.clone());
        gpu
    }

    fn identity(&mut self, open: &OpenGpu) -> NvmlGpu {
        if let Some(known) = self.identities.get(&open.pci) {
            return known.clone();
        }

        let gpu = read_identity(open);
        if gpu.failed.is_empty() {
            self.identities.insert(open.pci, gpu.clone());
        }
        gpu
    }

    /// Returns a function that makes a sampler on another thread. NVML may be called from several
    /// threads, so samples can be taken while this one waits for errors.
    pub fn sampler(&self) -> impl FnOnce() -> NvmlSampler + Send + use<> {
        let nvml = self.nvml;
        move || NvmlSampler::new(nvml)
    }

    /// A subscription to no GPU's errors yet.
    pub fn events(&self) -> NvmlEvents {
        NvmlEvents::new(self.nvml)
    }

    /// Subscribes to the errors of each GPU that is not watched yet.
    pub fn watch(&mut self, events: &mut NvmlEvents) {
        let mut resting = Vec::new();
        for (&index, open) in &self.opened {
            if self.resting.contains(&open.pci) {
                resting.push(index);
            }
        }
        events.watch(&resting);
        self.without_events.clone_from(&events.unsupported);
    }
}

fn load_failure(error: NvmlError) -> NvmlStatus {
    match error {
        NvmlError::LibloadingError(error) => match error.source() {
            Some(cause) => NvmlStatus::NoLibrary(cause.to_string()),
            None => NvmlStatus::NoLibrary(error.to_string()),
        },
        NvmlError::LibRmVersionMismatch => NvmlStatus::Mismatch,
        error => NvmlStatus::Failed(error.to_string()),
    }
}

fn read_identity(open: &OpenGpu) -> NvmlGpu {
    let device = &open.device;
    let mut gpu = NvmlGpu {
        pci: Some(open.pci),
        ..NvmlGpu::default()
    };

    gpu.uuid = value_or_record(&mut gpu, Query::Identity, device.uuid());
    gpu.serial = value_or_record(&mut gpu, Query::Serial, device.serial());
    gpu.name = value_or_record(&mut gpu, Query::Identity, device.name());
    gpu.minor = value_or_record(&mut gpu, Query::Identity, device.minor_number());

    let memory = versioned::memory(device);
    let has_no_memory = matches!(memory, Err(NvmlError::NotSupported));
    let memory = required_or_record(&mut gpu, Query::Identity, memory);
    gpu.memory_bytes = memory.map(|memory| memory.total);

    let capability = value_or_record(&mut gpu, Query::Identity, device.cuda_compute_capability());
    if let Some(capability) = capability
        && let Ok(major) = u32::try_from(capability.major)
        && let Ok(minor) = u32::try_from(capability.minor)
    {
        gpu.compute_capability = Some((major, minor));
    }
    gpu.shares_host_memory = has_no_memory && gpu.compute_capability.is_some_and(may_be_integrated);

    if let Ok(version) = device.nvml().sys_cuda_driver_version() {
        gpu.cuda_version = Some(format!("{}.{}", version / 1000, version % 1000 / 10));
    }
    gpu.is_mig_capable = device.mig_mode().is_ok();
    gpu
}

fn may_be_integrated(capability: (u32, u32)) -> bool {
    INTEGRATED.contains(&capability) || capability > NEWEST_KNOWN_CAPABILITY
}
