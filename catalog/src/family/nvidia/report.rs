//! What NVML said, as plain data. It crosses from the process that loads the library as JSON, and
//! has the same form under `nvml` in `probes.json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::family::nvidia::signs::{BusyGeneration, Ecc, FabricLimit, Leak, LinkError};
use crate::model::device::Link;
use crate::model::pci::PciAddress;

/// The name of the report's section in `probes.json`.
pub(crate) const SECTION: &str = "nvml";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NvmlReport {
    pub status: NvmlStatus,
    /// The last answer. It outlives a later failure, so that MIG instances do not turn back into
    /// their parent.
    pub(crate) gpus: Vec<NvmlGpu>,
    /// The last answers for the GPUs that NVML could open once, and cannot now.
    #[serde(skip)]
    unopened: Vec<NvmlGpu>,
    /// What procfs has said of each card that can sleep.
    #[serde(skip)]
    pub(super) kept_information: BTreeMap<PciAddress, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NvmlStatus {
    #[default]
    Answered,
    /// The first answer is still to come.
    Pending,
    /// The use of NVML is turned off, or the agent was asked to let go of the driver.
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
    /// The address is unknown for a GPU that NVML cannot reach.
    pub pci: Option<PciAddress>,
    pub lost: bool,
    /// Any other error that says that the GPU cannot be used.
    pub unreachable: Option<String>,
    /// This process may not open the GPU, which is no fault of the GPU.
    pub denied: bool,
    pub uuid: Option<String>,
    /// The board's, so that the GPUs of one board have the same.
    pub serial: Option<String>,
    pub name: Option<String>,
    pub minor: Option<u32>,
    pub memory_bytes: Option<u64>,
    /// The GPU is part of a CPU, and has no memory of its own.
    pub shares_host_memory: bool,
    /// The major and the minor version.
    pub compute_capability: Option<(u32, u32)>,
    /// The newest CUDA version that the driver can run, as in `12.8`.
    pub cuda_version: Option<String>,
    pub is_mig_capable: bool,
    /// Only an agent finds this out.
    pub lacks_xid_events: bool,
    /// The GPU's NVLink domain, and its partition of that domain.
    pub clique: Option<String>,
    pub links: Vec<Link>,
    pub links_up: usize,
    pub links_down: usize,
    /// How many links that were up in earlier answers are down. `None` until one has gone down.
    pub links_lost: Option<usize>,
    /// The kinds of error of which its links have counted too many.
    pub link_errors: BTreeSet<LinkError>,
    /// The instances while MIG mode is on, and `None` while it is off.
    pub mig: Option<Vec<MigInstance>>,
    pub remap_pending: bool,
    pub remap_failed: bool,
    /// The driver does not report remapped rows, which can happen while MIG instances exist.
    pub remap_hidden: bool,
    /// The ECC errors since the last reset. This and `retirement_pending` are read only from a card
    /// that cannot remap rows.
    pub uncorrected_errors: u64,
    pub retirement_pending: bool,
    pub ecc: Ecc,
    pub recovery_action: Option<RecoveryAction>,
    pub fabric_fault: Option<FabricFault>,
    pub fabric_limit: Option<FabricLimit>,
    /// The GPU's compute mode admits no context.
    pub prohibited: bool,
    /// The GPU's compute mode admits one process at a time.
    pub exclusive_process: bool,
    pub has_mps_clients: bool,
    pub hosts_vgpus: bool,
    /// The GPU is a virtual machine's, needs a licence and has none.
    pub unlicensed: bool,
    pub power_brake: bool,
    pub hardware_slowdown: bool,
    pub power_limit_watts: Option<u32>,
    pub processes: Vec<GpuProcess>,
    pub leaks: Vec<Leak>,
    pub busy_generation: Option<BusyGeneration>,
    /// The queries that failed, each with its error. Their fields hold the last values that are
    /// known.
    pub failed: BTreeMap<Query, String>,
}

/// A group of calls that fail or answer together.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Query {
    Identity,
    Serial,
    #[strum(to_string = "MIG layout")]
    Mig,
    #[strum(to_string = "memory errors")]
    Memory,
    #[strum(to_string = "ECC state")]
    Ecc,
    #[strum(to_string = "recovery action")]
    RecoveryAction,
    #[strum(to_string = "fabric state")]
    Fabric,
    #[strum(to_string = "compute mode")]
    ComputeMode,
    #[strum(to_string = "NVLinks' states")]
    Links,
    LinkErrors,
    Peers,
    Virtualisation,
    Throttling,
    #[strum(to_string = "power limit")]
    PowerLimit,
    Processes,
    MpsClients,
    Load,
}

/// What the driver says must happen before the GPU is healthy again. The action is a state and not
/// an event, so it still shows after an XID was missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RecoveryAction {
    Reset,
    Reboot,
    DrainPeerTraffic,
    DrainAndReset,
    RecoverImexDomain,
}

/// Why a GPU on NVSwitches cannot start CUDA.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FabricFault {
    Unfinished,
    Failed(String),
    Unhealthy,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct MigInstance {
    pub gpu_instance: u32,
    pub compute_instance: u32,
    pub uuid: Option<String>,
    pub memory_bytes: Option<u64>,
    pub profile: Option<String>,
    pub multiprocessors: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GpuProcess {
    pub pid: u32,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
}

impl Query {
    /// Whether the answer can show a fault, so that the GPU's health is unknown without it.
    pub fn can_find_fault(self) -> bool {
        !matches!(
            self,
            Self::Identity
                | Self::Serial
                | Self::LinkErrors
                | Self::Peers
                | Self::Virtualisation
                | Self::Throttling
                | Self::PowerLimit
                | Self::Processes
                | Self::MpsClients
                | Self::Load
        )
    }
}

impl NvmlGpu {
    pub(super) fn has_failed(&self, query: Query) -> bool {
        self.failed.contains_key(&query)
    }

    /// Takes from an earlier answer the values that this one failed to give.
    fn keep_unanswered(&mut self, earlier: &Self) {
        let failed: Vec<Query> = self.failed.keys().copied().collect();
        for query in failed {
            self.keep_values_of(query, earlier);
        }
        if self.remap_hidden {
            self.keep_values_of(Query::Memory, earlier);
        }
    }

    fn keep_values_of(&mut self, query: Query, earlier: &Self) {
        match query {
            Query::Identity => {
                self.uuid = self.uuid.take().or_else(|| earlier.uuid.clone());
                self.name = self.name.take().or_else(|| earlier.name.clone());
                self.minor = self.minor.or(earlier.minor);
                self.memory_bytes = self.memory_bytes.or(earlier.memory_bytes);
                self.shares_host_memory |= earlier.shares_host_memory;
                self.compute_capability = self.compute_capability.or(earlier.compute_capability);
            }
            Query::Serial if self.uuid == earlier.uuid => self.serial.clone_from(&earlier.serial),
            // The earlier answer was another card's.
            Query::Serial => {}
            Query::Mig => self.mig.clone_from(&earlier.mig),
            Query::Memory => {
                self.remap_pending |= earlier.remap_pending;
                self.remap_failed |= earlier.remap_failed;
                self.retirement_pending |= earlier.retirement_pending;
                self.uncorrected_errors = self.uncorrected_errors.max(earlier.uncorrected_errors);
            }
            Query::Ecc => self.ecc.clone_from(&earlier.ecc),
            Query::RecoveryAction => self.recovery_action = earlier.recovery_action,
            Query::Fabric => {
                self.fabric_fault.clone_from(&earlier.fabric_fault);
                self.fabric_limit = earlier.fabric_limit;
                self.clique.clone_from(&earlier.clique);
            }
            Query::ComputeMode => {
                self.prohibited = earlier.prohibited;
                self.exclusive_process = earlier.exclusive_process;
            }
            Query::Links => {
                self.links_up = earlier.links_up;
                self.links_down = earlier.links_down;
                self.links.clone_from(&earlier.links);
                self.link_errors.clone_from(&earlier.link_errors);
            }
            Query::LinkErrors => self.link_errors.clone_from(&earlier.link_errors),
            Query::Peers => self.links.clone_from(&earlier.links),
            Query::Virtualisation => {
                self.hosts_vgpus = earlier.hosts_vgpus;
                self.unlicensed = earlier.unlicensed;
            }
            Query::Throttling => {
                self.power_brake = earlier.power_brake;
                self.hardware_slowdown = earlier.hardware_slowdown;
            }
            Query::PowerLimit => self.power_limit_watts = earlier.power_limit_watts,
            Query::Processes => {
                self.processes.clone_from(&earlier.processes);
                self.has_mps_clients = earlier.has_mps_clients;
            }
            // The last clients stay, and hide no process that has started since.
            Query::MpsClients if earlier.has_mps_clients => {
                self.has_mps_clients = true;
                for process in &earlier.processes {
                    if !self.processes.contains(process) {
                        self.processes.push(process.clone());
                    }
                }
            }
            Query::MpsClients => {}
            Query::Load => self.leaks.clone_from(&earlier.leaks),
        }
    }

    fn count_lost_links(&mut self, earlier: &Self) {
        let has_ever_lost_one = self.links_up < earlier.links_up || earlier.links_lost.is_some();
        if self.mig.is_none() && has_ever_lost_one {
            let most_ever_up = earlier.links_up + earlier.links_lost.unwrap_or(0);
            self.links_lost = Some(most_ever_up.saturating_sub(self.links_up));
        }
    }
}

impl NvmlReport {
    /// A report with no answer in it.
    pub fn empty(status: NvmlStatus) -> Self {
        Self {
            status,
            ..Self::default()
        }
    }

    /// Each card's UUID. The inventory does not have the UUID of a card that is divided.
    pub fn card_uuids(&self) -> BTreeMap<PciAddress, String> {
        let mut uuids = BTreeMap::new();
        for gpu in &self.gpus {
            if let (Some(pci), Some(uuid)) = (gpu.pci, &gpu.uuid) {
                uuids.insert(pci, uuid.clone());
            }
        }
        uuids
    }

    /// Replaces this report with a newer one. What the newer one failed to give keeps its last
    /// value.
    pub fn update(&mut self, mut newer: Self) {
        if newer.status != NvmlStatus::Answered {
            self.mark_stale(newer.status);
            return;
        }

        for gpu in &mut newer.gpus {
            if let Some(earlier) = self.last_answer_for(gpu) {
                gpu.keep_unanswered(earlier);
            }
        }

        // MIG mode turns a card's links off, and with them its peers' links to it. Those links are
        // not lost.
        if !newer.gpus.iter().any(|gpu| self.has_entered_mig_mode(gpu)) {
            for gpu in &mut newer.gpus {
                if let Some(earlier) = self.last_answer_for(gpu) {
                    gpu.count_lost_links(earlier);
                }
            }
        }

        newer.unopened = self
            .last_answers()
            .filter(|earlier| !newer.has_gpu_at(earlier.pci))
            .cloned()
            .collect();
        newer.kept_information = std::mem::take(&mut self.kept_information);
        *self = newer;
    }

    /// Sets the status that says why there is no new answer, and keeps the lasting facts of the
    /// last one.
    fn mark_stale(&mut self, status: NvmlStatus) {
        self.status = status;
        for gpu in &mut self.gpus {
            gpu.processes.clear();
            gpu.leaks.clear();
            gpu.busy_generation = None;
            gpu.ecc.is_sram_status_denied = false;
        }
    }

    pub(super) fn has_gpu_at(&self, pci: Option<PciAddress>) -> bool {
        self.gpus.iter().any(|gpu| gpu.pci == pci)
    }

    /// The last answer for each GPU that NVML has ever opened.
    fn last_answers(&self) -> impl Iterator<Item = &NvmlGpu> {
        self.gpus
            .iter()
            .chain(&self.unopened)
            .filter(|gpu| gpu.pci.is_some())
    }

    fn last_answer_for(&self, newer: &NvmlGpu) -> Option<&NvmlGpu> {
        self.last_answers().find(|earlier| earlier.pci == newer.pci)
    }

    fn has_entered_mig_mode(&self, newer: &NvmlGpu) -> bool {
        let was_whole = self
            .last_answer_for(newer)
            .is_some_and(|earlier| earlier.mig.is_none());
        was_whole && newer.mig.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is known of one GPU after these answers for it.
    fn after(answers: impl IntoIterator<Item = NvmlGpu>) -> NvmlGpu {
        let mut report = NvmlReport::default();
        for gpu in answers {
            let gpus = vec![NvmlGpu {
                pci: "01:00.0".parse().ok(),
                ..gpu
            }];
            report.update(NvmlReport {
                gpus,
                ..NvmlReport::default()
            });
        }
        report.gpus.remove(0)
    }

    fn up(links_up: usize) -> NvmlGpu {
        NvmlGpu {
            links_up,
            ..NvmlGpu::default()
        }
    }

    #[test]
    fn only_an_answer_replaces_a_value() {
        let faulty = NvmlGpu {
            remap_failed: true,
            prohibited: true,
            ..NvmlGpu::default()
        };
        let failed = NvmlGpu {
            failed: [(Query::Memory, "error".to_owned())].into(),
            ..NvmlGpu::default()
        };
        let hidden = NvmlGpu {
            remap_hidden: true,
            ..NvmlGpu::default()
        };

        let kept = after([faulty.clone(), failed.clone(), hidden]);
        assert!(kept.remap_failed);
        assert!(!kept.prohibited);
        assert!(!after([faulty, failed, NvmlGpu::default()]).remap_failed);
    }

    #[test]
    fn a_failed_list_of_mps_clients_frees_none_and_hides_no_new_process() {
        let process = |pid| GpuProcess {
            pid,
            ..GpuProcess::default()
        };
        let with_client = NvmlGpu {
            has_mps_clients: true,
            processes: vec![process(7)],
            ..NvmlGpu::default()
        };
        let failed = NvmlGpu {
            failed: [(Query::MpsClients, "error".to_owned())].into(),
            processes: vec![process(8)],
            ..NvmlGpu::default()
        };

        let kept = after([with_client, failed.clone(), failed]);
        assert_eq!(kept.processes, [process(8), process(7)]);
    }

    #[test]
    fn a_link_is_lost_only_if_it_was_up() {
        assert_eq!(after([up(4), up(4), up(8)]).links_lost, None);
        assert_eq!(after([up(0), up(12), up(10), up(11)]).links_lost, Some(1));
        assert_eq!(after([up(12), up(0), up(12)]).links_lost, Some(0));

        let in_mig_mode = NvmlGpu {
            mig: Some(Vec::new()),
            ..up(0)
        };
        assert_eq!(after([up(12), in_mig_mode]).links_lost, None);
    }
}
