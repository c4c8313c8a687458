//! The ledger: who holds what, and who waits. A plain state machine; [`store`] keeps it in a file.

mod decide;
mod gang;
mod offers;
pub mod store;

use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroU32;
use std::time::{Duration, SystemTime};

use devagent_catalog::place::Units;
use devagent_catalog::{Device, DeviceId, Held, Inventory, PciAddress};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::decide::{Ask, Decision, Refused};
use self::gang::Gang;
use crate::process::{self, Process};

/// Where a container that holds a lease has a mount, by which its processes are found.
pub const CONTAINER_MARK: &str = "/run/devagent-lease";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    boot: String,
    pub leases: Vec<Lease>,
    gangs: BTreeMap<String, Gang>,
    /// Oldest first.
    pub queue: Vec<Waiter>,
    /// The devices given to shared leases since there last was none, the latest last. They take turns, or the first
    /// would get every tie.
    #[serde(default)]
    turns: Vec<DeviceId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub id: String,
    pub role: Role,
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
    follows_container: bool,
    pub parent: Option<String>,
    /// It excludes only callers in this batch job.
    pub job: Option<String>,
    pub seat: Option<Seat>,
    /// The client's name for its request, by which a retry finds the lease again.
    token: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Held,
    /// Rides on its parent, and competes with nobody.
    Joined,
    /// Kept for a rank that has not asked yet.
    Reserved,
    /// Over, but keeping held what its children hold.
    Ended,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub device: DeviceId,
    pub units: Option<Vec<u32>>,
    /// With `node`, what tells the same hardware once it has another id, as it does after a repartition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pci: Option<PciAddress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sharing {
    Exclusive,
    /// With at most this many holders, itself included.
    Shared(Option<NonZeroU32>),
}

/// A lease's place in a gang.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub gang: String,
    number: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiter {
    pub ticket: String,
    pub uid: u32,
    pub request: String,
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// Set where there is no agent. An agent's waiters last as long as their connections, and are not saved.
    pub process: Option<Process>,
    /// The uptime by which such a waiter must have asked again, so that one that is stopped holds nobody up.
    pub deadline: Option<Duration>,
    pub parent: Option<String>,
    /// No later request may take these.
    pub wanted: Vec<DeviceId>,
}

impl Hold {
    fn of(held: &Held<'_>) -> Self {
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
    pub fn is_shared(self) -> bool {
        self != Self::Exclusive
    }

    fn cap(self) -> u32 {
        if let Self::Shared(Some(cap)) = self { cap.get() } else { u32::MAX }
    }
}

impl Lease {
    pub fn is_live(&self) -> bool {
        matches!(self.role, Role::Held | Role::Joined)
    }

    pub fn hold_on(&self, device: &DeviceId) -> Option<&Hold> {
        self.holds.iter().find(|hold| hold.device == *device)
    }

    /// Whether it holds this accelerator under an id that is no longer listed.
    pub fn holds_former(&self, device: &Device, inventory: &Inventory) -> bool {
        let is_same = |hold: &&Hold| {
            (hold.pci.is_some() && hold.pci == device.pci)
                || hold.node.as_ref().is_some_and(|node| device.nodes.contains(node))
        };
        !device.is_nic()
            && self
                .holds
                .iter()
                .filter(is_same)
                .any(|hold| hold.device != device.id && inventory.device(&hold.device).is_none())
    }

    fn units_of(&self, device: &Device) -> Units {
        self.hold_on(&device.id).map_or(Units::NONE, |hold| Units::of(device, hold.units.as_deref()))
    }
}

/// Ten hex digits.
pub fn new_id() -> String {
    let mut bytes = [0_u8; 5];
    if rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).is_err() {
        bytes.copy_from_slice(&process::uptime().as_nanos().to_le_bytes()[..5]);
    }
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Ledger {
    pub fn live(&self, id: &str) -> Option<&Lease> {
        self.leases.iter().find(|lease| lease.id == id && lease.is_live())
    }

    pub fn end(&mut self, id: &str) {
        self.leases.iter_mut().filter(|lease| lease.id == id).for_each(|lease| lease.role = Role::Ended);
        self.tidy();
    }

    /// Ends the leases whose time is up or whose process is gone. Returns whether anything changed.
    pub fn reap(&mut self) -> bool {
        let (uptime, waiters, mut has_changed) = (process::uptime(), self.queue.len(), false);
        for lease in self.leases.iter_mut().filter(|lease| lease.role != Role::Ended) {
            let is_due = lease.deadline.is_some_and(|deadline| deadline <= uptime);
            if is_due || lease.process.is_some_and(|process| !process.is_alive()) {
                let container = (lease.follows_container && !is_due)
                    .then(|| Process::with_mount(&format!("{CONTAINER_MARK}/{}", lease.id)));
                match container.flatten() {
                    Some(process) => lease.process = Some(process),
                    None => lease.role = Role::Ended,
                }
                has_changed = true;
            }
        }
        self.queue.retain(|waiter| {
            waiter.deadline.is_none_or(|deadline| deadline > uptime) && waiter.process.is_none_or(Process::is_alive)
        });
        if has_changed {
            self.tidy();
        }
        has_changed || self.queue.len() != waiters
    }

    /// Drops the reservations of gangs that have no live lease, and shrinks each ended lease to its children's devices.
    fn tidy(&mut self) {
        let seats = self.leases.iter().filter(|lease| lease.is_live()).filter_map(|lease| lease.seat.as_ref());
        let live_gangs: HashSet<String> = seats.map(|seat| seat.gang.clone()).collect();
        self.gangs.retain(|key, _| live_gangs.contains(key));
        self.leases.retain(|lease| {
            lease.role != Role::Reserved || lease.seat.as_ref().is_some_and(|seat| live_gangs.contains(&seat.gang))
        });
        // A child comes after its parent, so from the back each is settled before the lease that it keeps.
        for at in (0..self.leases.len()).rev() {
            let (older, younger) = self.leases.split_at_mut(at + 1);
            let lease = &mut older[at];
            if lease.role == Role::Ended {
                let children: Vec<&Lease> =
                    younger.iter().filter(|child| child.parent.as_ref() == Some(&lease.id)).collect();
                lease.holds.retain(|hold| children.iter().any(|child| child.hold_on(&hold.device).is_some()));
                if children.is_empty() {
                    self.leases.remove(at);
                }
            }
        }
        // An idle node answers a request the same way each time.
        if !self.leases.iter().any(|lease| lease.sharing.is_shared()) {
            self.turns.clear();
        }
    }
}
