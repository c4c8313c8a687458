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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub id: String,
    /// Its place among the leases, oldest first.
    #[serde(default)]
    pub(super) number: u64,
    pub role: LeaseState,
    pub uid: u32,
    pub request: String,
    pub holds: Vec<Hold>,
    pub sharing: Sharing,
    pub reason: String,
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// The uptime at which it ends.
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
    /// The program of its process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) command: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// How much of each accelerator's memory it has set aside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    /// A digest of the size and the limits that were asked for under its token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) token_limits: Option<String>,
    /// What its process was given without an agent, though another holder had it. It is not this lease's, but nobody
    /// else gets it either.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub contested: Vec<Hold>,
    /// The node's newest process when it was granted. Whatever its process starts has a later id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub newest_pid: Option<u32>,
    /// It has passed to a program that was left in the background, which must open a device by this uptime.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) open_by: Option<Duration>,
}

/// The process that a lease passes to when its own has ended.
#[derive(Clone, Copy, Debug)]
pub struct Heir {
    pub process: Process,
    /// The uptime by which it must have opened a device, if it has yet to.
    pub open_by: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Hold {
    pub device: DeviceId,
    pub units: Option<Vec<u32>>,
    /// With `node`, what tells the same hardware once it has another id, as it does after a repartition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pci: Option<PciAddress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sharing {
    Exclusive,
    /// With at most this many holders, itself included.
    Shared(Option<NonZeroU32>),
    /// A way that only a newer release knows, which counts as exclusive.
    #[serde(other)]
    Unrecognised,
}

/// A lease's place in a gang.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub gang: String,
    pub number: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiter {
    pub ticket: String,
    /// Its place in the queue.
    #[serde(default)]
    pub number: u64,
    pub uid: u32,
    pub request: String,
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    pub process: Option<Process>,
    /// Set after a restart of the agent: the uptime by which it must have asked again.
    pub deadline: Option<Duration>,
    pub parent: Option<String>,
    /// No later request of its audience may take these.
    pub wanted: Vec<DeviceId>,
    /// The job from whose later requests it keeps those devices.
    #[serde(default)]
    pub audience: Job,
    pub job: Option<BatchJob>,
    /// The key of its gang.
    pub gang: Option<String>,
    /// A digest of its request and its limits. Of two that are alike, the later is never served first.
    #[serde(default, rename = "likeness")]
    pub request_digest: String,
    /// It waits for its own user to hold fewer devices.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_capped: bool,
}

/// Finds the devices that holds are on.
pub struct HeldDevices<'a>(HashMap<&'a DeviceId, &'a Device>);

impl<'a> HeldDevices<'a> {
    pub fn new(inventory: &'a Inventory) -> Self {
        Self(inventory.devices.iter().map(|device| (&device.id, device)).collect())
    }

    /// The hold's own device. If that id is no longer listed, the accelerators that its hardware has become.
    pub fn of(&self, hold: &Hold) -> Vec<&'a Device> {
        if let Some(device) = self.0.get(&hold.device) {
            return vec![device];
        }
        let is_same_hardware = |device: &&Device| {
            (hold.pci.is_some() && hold.pci == device.pci)
                || hold.node.as_ref().is_some_and(|node| device.nodes.contains(node))
        };
        self.0.values().copied().filter(|device| !device.is_nic()).filter(is_same_hardware).collect()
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

    /// Those that are still in the inventory.
    pub fn resolve<'a>(holds: &[Self], inventory: &'a Inventory) -> Vec<Held<'a>> {
        holds
            .iter()
            .filter_map(|hold| Some(Held { device: inventory.device(&hold.device)?, units: hold.units.clone() }))
            .collect()
    }
}

impl Sharing {
    pub fn of(request: &LeaseRequest) -> Self {
        match request.shared {
            None if request.memory_bytes.is_some() => Self::Shared(None),
            None | Some(Shared::Flag(false)) => Self::Exclusive,
            Some(Shared::Flag(true)) => Self::Shared(None),
            Some(Shared::Cap(cap)) => Self::Shared(Some(cap)),
        }
    }

    pub fn is_shared(self) -> bool {
        matches!(self, Self::Shared(_))
    }

    pub(super) fn cap(self) -> u32 {
        if let Self::Shared(Some(cap)) = self { cap.get() } else { u32::MAX }
    }
}

impl Lease {
    /// The units that it has of each device that it does not have whole.
    pub fn units(&self) -> BTreeMap<DeviceId, Vec<u32>> {
        self.holds.iter().filter_map(|hold| Some((hold.device.clone(), hold.units.clone()?))).collect()
    }

    /// Without the user's name, which takes a look-up.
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

    /// The owner from whom it has its devices. One that a batch job may have left behind keeps them from nobody else.
    pub fn owner(&self) -> Option<Owner> {
        if self.only_blocks().is_some() {
            None
        } else if self.taken_in.job.is_slurm() {
            Some(Owner::Slurm)
        } else {
            Some(Owner::Local)
        }
    }

    /// The only job whose callers it blocks. `None` if it blocks everyone.
    pub fn only_blocks(&self) -> Option<&BatchJob> {
        self.taken_in.only_blocks()
    }

    /// The uptime at which it ends, or is looked at again.
    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.deadline.into_iter().chain(self.open_by).min()
    }

    /// What other users may read of it. `None` if it blocks only its own job, and so none of them.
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
        }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.role, LeaseState::Held | LeaseState::Joined)
    }

    pub fn hold_on(&self, device: &DeviceId) -> Option<&Hold> {
        self.holds.iter().find(|hold| hold.device == *device)
    }

    pub(super) fn units_of(&self, device: &Device) -> Units {
        self.hold_on(&device.id).map_or(Units::NONE, |hold| Units::of(device, hold.units.as_deref()))
    }
}

/// The ranks of one job on this node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gang {
    /// A digest of the request and scope that a rank must have to belong.
    pub(super) terms: String,
    /// By seat.
    pub(super) shares: Arc<Vec<Vec<Hold>>>,
    pub(super) warnings: Vec<String>,
}

/// Whether only a caller inside a Slurm job may lease this device.
pub fn is_slurms(device: &Device) -> bool {
    device.policy.dedicated && device.policy.owner == Owner::Slurm
}
