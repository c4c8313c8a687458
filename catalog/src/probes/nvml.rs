//! What NVML said, as plain data. It crosses from the process that loads the library as JSON, and has the same form
//! under `nvml` in `probes.json`.

use serde::{Deserialize, Serialize};

use crate::{Link, PciAddress};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NvmlReport {
    pub status: NvmlStatus,
    /// The last answer. It outlives a later failure, so that MIG instances do not turn back into their parent.
    pub(crate) gpus: Vec<NvmlGpu>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NvmlStatus {
    #[default]
    Answered,
    /// The first answer is still to come.
    Pending,
    /// Turned off, or asked to let go of the driver.
    Off,
    NoLibrary(String),
    /// The library's version is not the loaded driver's.
    Mismatch,
    Failed(String),
}

/// One of the GPUs that NVML counts, in its index order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NvmlGpu {
    /// Unknown for a GPU that NVML cannot reach.
    pub pci: Option<PciAddress>,
    pub lost: bool,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub minor: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub compute_capability: Option<(u32, u32)>,
    pub links: Vec<Link>,
    /// `Some` while MIG mode is on.
    pub mig: Option<Vec<MigInstance>>,
    pub remap_pending: bool,
    pub remap_failed: bool,
    pub processes: Vec<GpuProcess>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct MigInstance {
    pub gpu_instance: u32,
    pub compute_instance: u32,
    pub uuid: Option<String>,
    pub memory_bytes: Option<u64>,
    pub profile: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GpuProcess {
    pub pid: u32,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
}

/// An error that the driver reported. A double-bit ECC event counts as its XID, 48.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct XidEvent {
    pub pci: PciAddress,
    pub xid: u32,
    /// Set where only one MIG instance is affected.
    pub gpu_instance: Option<u32>,
}

impl NvmlReport {
    /// A report with no answer in it.
    pub fn empty(status: NvmlStatus) -> Self {
        Self { status, gpus: Vec::new() }
    }

    /// Keeps the lasting facts of this answer under a new status.
    pub fn lapse(&mut self, status: NvmlStatus) {
        self.status = status;
        for gpu in &mut self.gpus {
            gpu.processes.clear();
        }
    }
}
