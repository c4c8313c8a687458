//! The records of the ledger, in the form in which they are saved.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use devagent_catalog::place::Units;
use devagent_catalog::{Device, DeviceId, Held, Holder, HolderKind, Inventory, Owner, PciAddress};
use serde::{Deserialize, Serialize};

use crate::base::process::Process;
use crate::leases::ledger::job::{Job, TakenIn};
use crate::protocol::events::LeaseFacts;
use crate::protocol::leases::{BatchJob, LeaseRequest, LeaseState, Shared};
use crate::protocol::limits::TEXT_LIMIT;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub id: String,
    /// The lease's position in the ledger. An older lease has a lower number.
    #[serde(default)]
    pub(super) number: u64,
    pub role: LeaseState,
    pub uid: u32,
    pub request: String,
    pub holds: Vec<Hold>,
    /// Each rank's part of `holds`, if the lease is a plan for several ranks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<Vec<Hold>>,
    /// How many holds on accelerators it was granted, where each rank's count. An earlier release's
    /// lease has no number.
    pub(super) accelerators: Option<usize>,
    pub sharing: Sharing,
    pub reason: String,
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// The uptime at which the lease ends.
    pub deadline: Option<Duration>,
    pub process: Option<Process>,
    /// When `process` ends, the lease passes to a container that has its mark.
    pub follows_container: bool,
    pub parent: Option<String>,
    #[serde(flatten)]
    pub taken_in: TakenIn,
    pub seat: Option<Seat>,
    /// The client's name for its request, by which a retry finds the lease again.
    pub(super) token: Option<String>,
    /// A digest of what was asked under that token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) token_terms: Option<String>,
    /// The program that `process` runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) command: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// How much of each accelerator's memory the lease has set aside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    /// A digest of the size and the limits that were asked for under `token`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) token_limits: Option<String>,
    /// The devices that the process was given without an agent, although another holder had them.
    /// They do not belong to this lease, but nobody else is granted them either.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub contested: Vec<Hold>,
    /// The node's newest process when the lease was granted. Whatever `process` starts has a later
    /// id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub newest_pid: Option<u32>,
    /// Set once the lease has passed to a program that was left in the background, which must open
    /// a device by this uptime.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) open_by: Option<Duration>,
}

/// The process that a lease passes to when its own has ended.
#[derive(Clone, Copy, Debug)]
pub struct Heir {
    pub process: Process,
    /// The uptime by which the process must open a device. `None` if it need not.
    pub open_by: Option<Duration>,
}

/// One device of a lease.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Hold {
    pub device: DeviceId,
    /// `None` for the whole device.
    pub units: Option<Vec<u32>>,
    /// `pci` and `node` identify the hardware once it has another id, as it does after a
    /// repartition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pci: Option<PciAddress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sharing {
    Exclusive,
    /// Shared among at most this many holders, the lease itself included.
    Shared(Option<NonZeroU32>),
    /// A kind of sharing that only a newer release knows. It counts as exclusive.
    #[serde(other)]
    Unrecognised,
}

/// A lease's place in a gang.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub gang: String,
    pub number: u32,
}

/// The ranks of one job on this node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gang {
    /// A digest of the request and the scope that a rank must have to belong to the gang.
    pub(super) terms: String,
    /// The devices of each seat.
    pub(super) shares: Arc<Vec<Vec<Hold>>>,
    pub(super) warnings: Vec<String>,
}

/// A request in the queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiter {
    pub ticket: String,
    /// The waiter's place in the queue.
    #[serde(default)]
    pub number: u64,
    pub uid: u32,
    pub request: String,
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    pub process: Option<Process>,
    /// Set after a restart of the agent: the uptime by which the waiter must ask again.
    pub deadline: Option<Duration>,
    pub parent: Option<String>,
    /// No later request of `audience` may take these devices.
    pub wanted: Vec<DeviceId>,
    /// The job from whose later requests the `wanted` devices are kept.
    #[serde(default)]
    pub audience: Job,
    pub job: Option<BatchJob>,
    /// The key of the waiter's gang.
    pub gang: Option<String>,
    /// A digest of the request and its limits. Of two waiters with the same digest, the later is
    /// never served first.
    #[serde(default, rename = "likeness")]
    pub request_digest: String,
    /// The request waits for its own user to hold fewer devices.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_capped: bool,
    /// How many later requests have been given a device that this one wants.
    #[serde(default)]
    pub passes: u32,
}

/// Finds the devices that holds are on.
pub struct HeldDevices<'a>(HashMap<&'a DeviceId, &'a Device>);

impl<'a> HeldDevices<'a> {
    pub fn new(inventory: &'a Inventory) -> Self {
        Self(
            inventory
                .devices
                .iter()
                .map(|device| (&device.id, device))
                .collect(),
        )
    }

    /// The hold's own device or, if that id is no longer listed, the accelerators that its hardware
    /// has become.
    pub fn of(&self, hold: &Hold) -> Vec<&'a Device> {
        if let Some(device) = self.0.get(&hold.device) {
            return vec![device];
        }
        let devices = self.0.values().copied();
        devices
            .filter(|device| !device.is_nic() && hold.is_same_hardware(device))
            .collect()
    }
}

impl Hold {
    pub(super) fn of(held: &Held<'_>) -> Self {
        let device = held.device;
        Self {
            device: device.id.clone(),
            units: held.units.clone(),
            pci: device.pci,
            node: device.nodes.first().cloned(),
        }
    }

    /// Looks up the devices of these holds, and leaves out those that are no longer in the
    /// inventory.
    pub fn resolve<'a>(holds: &[Self], inventory: &'a Inventory) -> Vec<Held<'a>> {
        let mut held = Vec::new();
        for hold in holds {
            if let Some(device) = inventory.device(&hold.device) {
                held.push(Held {
                    device,
                    units: hold.units.clone(),
                });
            }
        }
        held
    }

    pub(super) fn count_accelerators(holds: &[Self], inventory: &Inventory) -> usize {
        let devices = holds
            .iter()
            .filter_map(|hold| inventory.device(&hold.device));
        devices.filter(|device| !device.is_nic()).count()
    }

    /// The units of each of these holds that is not on a whole device.
    pub fn units_by_device(holds: &[Self]) -> BTreeMap<DeviceId, Vec<u32>> {
        let mut by_device = BTreeMap::new();
        for hold in holds {
            if let Some(units) = &hold.units {
                by_device.insert(hold.device.clone(), units.clone());
            }
        }
        by_device
    }

    fn is_same_hardware(&self, device: &Device) -> bool {
        let has_same_address = self.pci.is_some() && self.pci == device.pci;
        has_same_address
            || self
                .node
                .as_ref()
                .is_some_and(|node| device.nodes.contains(node))
    }
}

impl Sharing {
    pub fn of(request: &LeaseRequest) -> Self {
        match request.shared {
            None if request.memory_bytes.is_some() => Self::Shared(None),
            None | Some(Shared::Flag(false)) => Self::Exclusive,
            Some(Shared::Flag(true)) => Self::Shared(None),
            Some(Shared::Cap(max_holders)) => Self::Shared(Some(max_holders)),
        }
    }

    pub fn is_shared(self) -> bool {
        matches!(self, Self::Shared(_))
    }

    /// The limit that a shared lease puts on the holders of its devices, or else `u32::MAX`.
    pub(super) fn max_holders(self) -> u32 {
        match self {
            Self::Shared(Some(max_holders)) => max_holders.get(),
            Self::Shared(None) | Self::Exclusive | Self::Unrecognised => u32::MAX,
        }
    }
}

impl Lease {
    /// The lease's units on each device that it does not hold whole.
    pub fn units(&self) -> BTreeMap<DeviceId, Vec<u32>> {
        Hold::units_by_device(&self.holds)
    }

    /// How many holders the lease counts as on a device. Each rank of a plan is one.
    pub(super) fn holders_on(&self, device: &DeviceId) -> u32 {
        let holds = self.shares.iter().flatten();
        let ranks = holds.filter(|hold| hold.device == *device).count();
        u32::try_from(ranks).unwrap_or(u32::MAX).max(1)
    }

    /// How much the lease counts against its user's next turn. A child takes nothing from other
    /// users, and neither does a lease that blocks only its own job.
    pub(super) fn weight(&self) -> u64 {
        if self.parent.is_some() || self.only_blocks().is_some() {
            return 0;
        }
        let mut weight = self.accelerators.unwrap_or(self.holds.len());
        if self.role == LeaseState::Ended {
            weight = weight.min(self.holds.len());
        }
        weight as u64
    }

    /// The lease as a holder. The user's name is left out, because it takes a look-up.
    pub fn holder(&self) -> Holder {
        let mut holder = Holder::new(HolderKind::Lease, self.id.clone());
        holder.owner = self.owner();
        holder.uid = Some(self.uid);
        holder.pid = self.process.map(|process| process.pid);
        holder.since = Some(self.since);
        holder.shared = self.sharing.is_shared();
        holder.command.clone_from(&self.command);
        holder.note.clone_from(&self.note);
        holder.job = self.taken_in.job.name().map(|job| job.id().to_owned());
        holder
    }

    /// The owner from whom the lease has its devices. A lease that a batch job may have left behind
    /// has none, because it keeps its devices from nobody outside that job.
    pub fn owner(&self) -> Option<Owner> {
        if self.only_blocks().is_some() {
            None
        } else if self.taken_in.job.is_slurm() {
            Some(Owner::Slurm)
        } else {
            Some(Owner::Local)
        }
    }

    /// The only job whose callers the lease blocks. `None` if it blocks everyone.
    pub fn only_blocks(&self) -> Option<&BatchJob> {
        self.taken_in.only_blocks()
    }

    /// The uptime at which the lease ends, or its heir is checked again.
    pub(super) fn next_deadline(&self) -> Option<Duration> {
        earliest(self.deadline, self.open_by)
    }

    /// What other users may read of the lease. `None` if it blocks only its own job, and so does
    /// not concern them.
    pub fn public_part(self) -> Option<Self> {
        if self.only_blocks().is_some() {
            return None;
        }
        Some(Self {
            token: None,
            token_terms: None,
            token_limits: None,
            command: None,
            taken_in: TakenIn::default(),
            note: None,
            ..self
        })
    }

    pub fn facts(&self) -> LeaseFacts {
        LeaseFacts {
            holder: self.holder(),
            devices: self.holds.iter().map(|hold| hold.device.clone()).collect(),
            request: self.request.clone(),
            is_reservation: self.role == LeaseState::Reserved,
            parent: self.parent.clone(),
            scheduler: self
                .taken_in
                .job
                .name()
                .and_then(BatchJob::scheduler)
                .map(str::to_owned),
        }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.role, LeaseState::Held | LeaseState::Joined)
    }

    pub fn hold_on(&self, device: &DeviceId) -> Option<&Hold> {
        self.holds.iter().find(|hold| hold.device == *device)
    }

    /// Every hold that the lease keeps from others, the contested ones included.
    pub(super) fn claimed_holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.iter().chain(&self.contested)
    }

    pub(super) fn units_of(&self, device: &Device) -> Units {
        match self.hold_on(&device.id) {
            Some(hold) => Units::of(device, hold.units.as_deref()),
            None => Units::NONE,
        }
    }
}

/// Whether only a caller inside a Slurm job may lease this device.
pub(super) fn is_owned_by_slurm(device: &Device) -> bool {
    device.policy.dedicated && device.policy.owner == Owner::Slurm
}

/// The earlier of two deadlines, where `None` means never.
pub(super) fn earliest(first: Option<Duration>, second: Option<Duration>) -> Option<Duration> {
    match (first, second) {
        (Some(first), Some(second)) => Some(first.min(second)),
        _ => first.or(second),
    }
}

/// Cuts a user's text to the length that a record may hold.
pub(super) fn truncate(text: &str) -> String {
    text.chars().take(TEXT_LIMIT).collect()
}
