//! `/v1/leases`: requests, grants and the list of leases.

use std::collections::{BTreeMap, BTreeSet};
use std::num::{NonZeroU32, NonZeroU64};
use std::time::SystemTime;

use devagent_catalog::place::Binding;
use devagent_catalog::{CpuList, Device, DeviceId, Held, Preferences};
use devagent_exporters::{Format, HpcRuntime, Output};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The variable that names the lease which a process runs under.
pub const LEASE_VARIABLE: &str = "DEVAGENT_LEASE";
/// A request with this header has all of its caller's limits, even if it has no `within`. It is no
/// field, because an older agent would refuse that.
pub const LIMITS_HEADER: &str = "devagent-limits";
pub const LIMITS_GIVEN: &str = "given";
/// Where a container that holds a lease has a mount, by which its processes are found.
pub const CONTAINER_MARK: &str = "/run/devagent-lease";
/// The command of the process that keeps a lease while an engine restarts its container.
pub const AWAIT_CONTAINER: &str = "internal-await-container";

/// The options of `docker run` by which a container is known to hold a lease.
pub fn container_mark(lease: &str) -> [String; 2] {
    let mount = format!("type=bind,source=/dev/null,target={CONTAINER_MARK}/{lease},readonly");
    ["--mount".to_owned(), mount]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[schema(as = Role)]
pub enum LeaseState {
    Held,
    /// Rides on its parent, and competes with nobody.
    Joined,
    /// Kept for a rank that has not asked yet.
    Reserved,
    /// Over, but keeping held what its children hold.
    Ended,
    /// One that only a newer release knows. Its devices count as held.
    #[serde(other)]
    Unrecognised,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LeaseRequest {
    /// Terms such as `gpu:2`.
    #[serde(rename = "request")]
    pub terms: Vec<String>,
    pub dry_run: bool,
    pub shared: Option<Shared>,
    /// How long to queue if the devices are busy.
    pub wait_seconds: Option<f64>,
    pub ttl_seconds: Option<f64>,
    /// The lease ends with this process.
    pub pid: Option<u32>,
    /// The caller's environment, in place of the one that its process started with.
    pub variables: Option<BTreeMap<String, String>>,
    /// The devices among which to choose. Without it, the agent finds the caller's limits.
    pub within: Option<Vec<DeviceId>>,
    /// The units among which to choose, for devices of which the caller has only part.
    pub within_units: BTreeMap<DeviceId, Vec<u32>>,
    /// The devices that the caller cannot open, which its runtimes do not count.
    pub hidden: Vec<DeviceId>,
    pub near_cpus: Option<CpuList>,
    pub parent: Option<String>,
    pub join: Option<String>,
    /// Takes one device that has no holder, whatever its health and its owner. For operators only.
    pub maintenance: bool,
    pub gang: Option<GangRequest>,
    /// Takes one lease for this many ranks, each of which gets the request.
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub ranks: Option<NonZeroU32>,
    /// What each of the `ranks` sees.
    pub visible: Option<Visible>,
    /// The caller's batch job, as in `slurm:1234`. By default it is read from the caller's
    /// environment.
    pub job: Option<BatchJob>,
    /// A second request with the same token gets the first one's lease.
    pub token: Option<String>,
    /// Also renders the grant.
    pub format: Option<Format>,
    /// Also gives the options for `docker run`, and lets the lease pass from `pid` to that
    /// container.
    pub container: bool,
    /// Also gives the options for this runtime. The grant's variables are then those of the
    /// container.
    pub runtime: Option<HpcRuntime>,
    pub preferences: Preferences,
    /// Shown to whoever lists the lease or is refused because of it.
    pub note: Option<String>,
    /// Shares each accelerator, and sets this much of its memory aside.
    #[schema(value_type = Option<u64>, minimum = 1)]
    pub memory_bytes: Option<NonZeroU64>,
    /// Also chooses cores for the holder.
    pub bind: Option<BindRequest>,
    /// With `dry_run`, also counts how many such requests could be granted now.
    pub count_fits: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BindRequest {
    /// The CPUs that the job may use.
    pub cpus: CpuList,
    /// The caller's place among the ranks that share those CPUs. A gang's own places count instead.
    pub rank: Option<u32>,
    /// How many such ranks there are, if that is known.
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub size: Option<NonZeroU32>,
}

impl BindRequest {
    /// For a plan, which knows its own ranks.
    pub fn within(cpus: CpuList) -> Self {
        Self {
            cpus,
            rank: None,
            size: None,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RenewRequest {
    /// The lease ends this long from now.
    pub ttl_seconds: f64,
}

/// A scheduler and its id for a job, as in `slurm:1234`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
pub struct BatchJob(pub String);

impl BatchJob {
    pub const SLURM: &str = "slurm";

    pub fn new(scheduler: &str, id: &str) -> Self {
        Self(format!("{scheduler}:{id}"))
    }

    /// The scheduler's own id.
    pub fn id(&self) -> &str {
        match self.0.split_once(':') {
            Some((_scheduler, id)) => id,
            None => &self.0,
        }
    }

    pub fn scheduler(&self) -> Option<&str> {
        self.0.split_once(':').map(|(scheduler, _)| scheduler)
    }

    pub fn is_slurm(&self) -> bool {
        self.scheduler() == Some(Self::SLURM)
    }
}

/// `true`, or the most holders that the caller will share a device with, itself included.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "shared must be true, false or a number from 1 up"
)]
pub enum Shared {
    Flag(bool),
    #[schema(value_type = u32)]
    Cap(NonZeroU32),
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GangRequest {
    /// The same for all of a job's ranks on the node.
    pub key: String,
    pub local_rank: u32,
    #[schema(value_type = u32, minimum = 1)]
    pub local_size: NonZeroU32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub visible: Option<Visible>,
    /// The CPUs that each local rank is bound to, where all are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rank_cpus: Vec<CpuList>,
    /// The launcher's own local rank, where only some of its ranks ask and `local_rank` counts
    /// among those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launcher_rank: Option<u32>,
}

impl GangRequest {
    /// The number that distinguishes this rank from every other rank of its launch.
    pub fn identity(&self) -> u32 {
        self.launcher_rank.unwrap_or(self.local_rank)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Visible {
    /// Its own devices
    Rank,
    /// All of the job's devices on the node, in local-rank order
    Job,
}

impl Visible {
    /// The caller's choice, or else the default for the devices that are held.
    pub fn resolve(chosen: Option<Self>, held: &[Held<'_>]) -> Self {
        if let Some(chosen) = chosen {
            return chosen;
        }
        if held.iter().any(|held| held.device.ranks_see_job()) {
            Self::Job
        } else {
            Self::Rank
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Grant {
    /// `None` for a dry run.
    pub lease: Option<String>,
    pub devices: Vec<Device>,
    /// For devices that are held by the unit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub units: BTreeMap<DeviceId, Vec<u32>>,
    pub nodes: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Variables to remove, because they would stack on those in `env`.
    pub unset: BTreeSet<String>,
    pub cpus: Option<CpuList>,
    pub reason: String,
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Output>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub container_args: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binding: Option<Binding>,
    /// How many such requests could be granted now, up to 1,024.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fits: Option<usize>,
    /// Each rank's part of the grant, if the request had `ranks`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<RankPlan>,
}

/// What a launcher gives one of its ranks.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RankPlan {
    /// Their holders are listed only in the grant's own `devices`.
    pub devices: Vec<Device>,
    /// For devices that are held by the unit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub units: BTreeMap<DeviceId, Vec<u32>>,
    pub nodes: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub unset: BTreeSet<String>,
    /// The rank's own cores. `None` if the machine lists none that the caller may use.
    pub cpus: Option<CpuList>,
    /// The NUMA nodes whose memory is near those cores.
    pub numa_nodes: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LeaseList {
    pub schema: u32,
    pub leases: Vec<LeaseEntry>,
    pub waiting: Vec<WaitEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LeaseEntry {
    pub id: String,
    pub state: LeaseState,
    pub uid: u32,
    pub pid: Option<u32>,
    pub request: String,
    pub devices: Vec<DeviceId>,
    /// The devices' names, in the same order.
    pub names: Vec<String>,
    pub units: BTreeMap<DeviceId, Vec<u32>>,
    pub shared: bool,
    #[schema(value_type = String, format = DateTime)]
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    #[schema(value_type = Option<String>, format = DateTime)]
    #[serde(with = "humantime_serde")]
    pub expires: Option<SystemTime>,
    pub parent: Option<String>,
    pub job: Option<BatchJob>,
    pub gang: Option<String>,
    pub user: Option<String>,
    pub note: Option<String>,
    /// How much of each accelerator's memory it has set aside.
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct WaitEntry {
    /// Releasing this ends the wait.
    pub id: Option<String>,
    pub uid: u32,
    pub user: Option<String>,
    pub pid: Option<u32>,
    pub job: Option<BatchJob>,
    pub request: String,
    #[schema(value_type = String, format = DateTime)]
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
}

/// Leases that a user took while there was no agent. Only the `devagent` command sends this.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HandOver {
    /// The root or the demo that the leases are for.
    pub machine: String,
    /// As the user's own ledger stores them, oldest first.
    #[schema(value_type = Vec<Object>)]
    pub leases: Vec<serde_json::Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TakenOver {
    /// The ids of those that are now the agent's concern.
    pub leases: Vec<String>,
    /// Which of them have lost a device, because it had another holder.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}
