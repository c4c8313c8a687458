//! An immutable copy of who holds what. Reading it needs no lock, no file and no `/proc`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use devagent_catalog::{Device, DeviceId, Holder, HolderKind, Inventory, Occupancy, Owner, Tenancy};
use itertools::Itertools;

use crate::base::failure::{Code, Failure, Result};
use crate::base::time::Moment;
use crate::base::users;
use crate::leases::attribution::attribute;
use crate::leases::ledger::lease::{HeldDevices, Hold, Lease, Waiter};
use crate::leases::published::PublishedInventory;
use crate::occupancy::sightings::LedgerReport;
use crate::protocol::leases::{LeaseEntry, LeaseList, WaitEntry};
use crate::protocol::usage::ProcessEntry;

#[derive(Clone, Default)]
pub struct Holdings {
    /// Those that have not ended, oldest first.
    leases: Vec<Arc<Lease>>,
    waiters: Vec<Arc<Waiter>>,
    /// Why the ledger cannot be read.
    failure: Option<Failure>,
    /// The processes on each device that are still running.
    processes: HashMap<DeviceId, Vec<ProcessEntry>>,
    user_names: HashMap<u32, String>,
    /// What the ledger was following. `None` where there is no ledger.
    published: Option<PublishedInventory>,
}

pub type SampledProcesses = BTreeMap<DeviceId, Vec<u32>>;

pub(super) fn no_such_lease(id: &str) -> Failure {
    Code::Unknown.because(format!("there is no lease {id:?}; `devagent leases` lists them"))
}

/// Those that a driver lists come first. This reads `/proc`.
fn processes_on(
    device: &Device,
    leases: &[Arc<Lease>],
    sampled: &[u32],
    published: &PublishedInventory,
) -> Vec<ProcessEntry> {
    let listed = device.occupancy.holders.iter().filter_map(|holder| holder.pid).collect_vec();
    let entry = |&pid: &u32| {
        let entry = attribute(pid, device, leases);
        // Only a sample finds a display server, which is at home on any GPU.
        let may_trespass = listed.contains(&pid) || device.tenancy() != Tenancy::Shareable;
        ProcessEntry { trespass_on: entry.trespass_on.clone().filter(|_| may_trespass), ..entry }
    };
    listed.iter().chain(sampled).unique().filter(|&&pid| published.is_running(pid)).map(entry).collect()
}

fn process_holder(process: &ProcessEntry) -> Holder {
    let mut holder = Holder::new(HolderKind::Process, process.pid.to_string());
    holder.pid = Some(process.pid);
    holder.uid = process.uid;
    holder.user.clone_from(&process.user);
    holder.command.clone_from(&process.command);
    holder.trespass_on.clone_from(&process.trespass_on);
    holder
}

/// The processes on a device that no lease, job or pod accounts for, and then its leases.
fn local_holders(
    device: &Device,
    leases: &[Arc<Lease>],
    processes: &[ProcessEntry],
    name: impl Fn(u32) -> Option<String>,
) -> Vec<Holder> {
    let has_pod = device.occupancy.holders.iter().any(|holder| holder.kind == HolderKind::Pod);
    let is_listed = |pid: u32| device.occupancy.holders.iter().any(|holder| holder.pid == Some(pid));
    let is_own_holder = |process: &&ProcessEntry| {
        process.trespass_on.is_some() || (process.holder.is_none() && !has_pod && is_listed(process.pid))
    };
    let mut holders = processes.iter().filter(is_own_holder).map(process_holder).collect_vec();
    for lease in leases {
        let mut holder = lease.holder();
        holder.user = name(lease.uid);
        holder.shared |= device.tenancy() == Tenancy::Shared;
        holder.units = lease.hold_on(&device.id).and_then(|hold| hold.units.clone());
        holders.push(holder);
    }
    holders
}

/// The process of a lease that was given a device which `others` already had.
fn contender(lease: &Lease, others: &[Holder], user: Option<String>) -> Option<Holder> {
    let pid = lease.process?.pid;
    let mut holder = Holder::new(HolderKind::Process, pid.to_string());
    holder.owner = Some(Owner::Local);
    holder.pid = Some(pid);
    holder.uid = Some(lease.uid);
    holder.user = user;
    holder.command = lease.holder().command;
    holder.trespass_on = others.iter().find(|other| other.kind == HolderKind::Lease).map(|other| other.id.clone());
    Some(holder)
}

impl Holdings {
    /// For a node that has no ledger, and for an answer that shows no holders.
    pub fn none() -> Self {
        Self::default()
    }

    pub(super) fn new(
        leases: Vec<Arc<Lease>>,
        waiters: Vec<Arc<Waiter>>,
        published: &PublishedInventory,
        sampled: &SampledProcesses,
    ) -> Self {
        let uids = leases.iter().map(|lease| lease.uid).chain(waiters.iter().map(|waiter| waiter.uid));
        let user_names = uids.unique().filter_map(|uid| Some((uid, users::name(uid)?))).collect();
        let mut holdings = Self { leases, waiters, user_names, published: Some(published.clone()), ..Self::default() };
        let inventory = &published.inventory;
        if !sampled.is_empty() || inventory.devices.iter().any(|device| !device.occupancy.holders.is_empty()) {
            let leases = holdings.by_device(inventory);
            let of_device = |device: &Device| {
                let sampled = sampled.get(&device.id).map_or(&[][..], Vec::as_slice);
                (
                    device.id.clone(),
                    processes_on(device, leases.get(&device.id).map_or(&[], Vec::as_slice), sampled, published),
                )
            };
            holdings.processes = inventory.devices.iter().map(of_device).collect();
        }
        holdings
    }

    pub fn processes(&self, device: &DeviceId) -> &[ProcessEntry] {
        self.processes.get(device).map_or(&[], Vec::as_slice)
    }

    /// Each process that uses another user's lease, with its device.
    pub fn trespassers(&self) -> impl Iterator<Item = (&DeviceId, Holder)> {
        let all = self
            .processes
            .iter()
            .flat_map(|(device, processes)| processes.iter().map(move |process| (device, process)));
        all.filter(|(_, process)| process.trespass_on.is_some())
            .map(|(device, process)| (device, process_holder(process)))
    }

    /// How many leases and how many waiters there are, if the ledger can be read.
    pub fn counts(&self) -> Option<(usize, usize)> {
        self.failure.is_none().then_some((self.leases.len(), self.waiters.len()))
    }

    pub fn leased_devices(&self) -> HashSet<&DeviceId> {
        self.leases.iter().flat_map(|lease| &lease.holds).map(|hold| &hold.device).collect()
    }

    pub fn unknown(failure: Failure, published: &PublishedInventory) -> Self {
        Self { failure: Some(failure), published: Some(published.clone()), ..Self::default() }
    }

    /// Adds these leases, and no others, to a device's holders.
    pub(super) fn add_only(leases: &[Arc<Lease>], device: &mut Device, published: &PublishedInventory) {
        let processes = processes_on(device, leases, &[], published);
        let local = local_holders(device, leases, &processes, users::name);
        device.occupancy.holders.retain(|holder| holder.kind != HolderKind::Process);
        device.occupancy.holders.extend(local);
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn by_device<'a>(&self, inventory: &'a Inventory) -> HashMap<&'a DeviceId, Vec<Arc<Lease>>> {
        let devices = HeldDevices::new(inventory);
        let mut by_device = HashMap::<_, Vec<Arc<Lease>>>::new();
        for lease in &self.leases {
            for device in lease.holds.iter().flat_map(|hold| devices.of(hold)) {
                let leases = by_device.entry(&device.id).or_default();
                if leases.last().is_none_or(|last| last.id != lease.id) {
                    leases.push(lease.clone());
                }
            }
        }
        by_device
    }

    pub fn find(&self, id: &str) -> Result<&Lease> {
        self.check()?;
        self.leases.iter().find(|lease| lease.id == id).map(AsRef::as_ref).ok_or_else(|| no_such_lease(id))
    }

    /// What the ledger was following when this copy was made.
    pub fn published(&self) -> Option<&PublishedInventory> {
        self.published.as_ref()
    }

    /// Who uses the devices, leases included.
    pub fn occupancy(&self) -> Option<Occupancy> {
        let published = self.published.as_ref()?;
        let inventory = &published.inventory;
        let name = |uid: u32| self.user_names.get(&uid).cloned();
        let leases = self.by_device(inventory);
        let mut holders = HashMap::new();
        for device in &inventory.devices {
            let own = leases.get(&device.id).map_or(&[][..], Vec::as_slice);
            holders.insert(device.id.clone(), local_holders(device, own, self.processes(&device.id), name));
        }
        for lease in &self.leases {
            for hold in &lease.contested {
                let others = holders.entry(hold.device.clone()).or_default();
                let Some(contender) = contender(lease, others, name(lease.uid)) else { continue };
                others.retain(|other| other.kind != HolderKind::Process || other.pid != contender.pid);
                others.push(contender);
            }
        }

        let failure = self.failure.as_ref().map(ToString::to_string);
        let report = LedgerReport { generation: published.generation(), failure, holders };
        Some(published.sightings.occupancy(inventory, Some(report)))
    }

    /// The inventory as clients see it.
    pub fn devices(&self, inventory: &Inventory) -> Inventory {
        let mut joined = inventory.clone();
        if let Some(occupancy) = self.occupancy() {
            occupancy.join(&mut joined);
        }
        joined
    }

    pub fn list(&self, inventory: &Inventory, now: Moment) -> Result<LeaseList> {
        self.check()?;
        let name =
            |hold: &Hold| inventory.device(&hold.device).map_or(hold.device.to_string(), |device| device.name.clone());
        let entry = |lease: &Arc<Lease>| LeaseEntry {
            id: lease.id.clone(),
            state: lease.role,
            uid: lease.uid,
            pid: lease.process.map(|process| process.pid),
            request: lease.request.clone(),
            devices: lease.holds.iter().map(|hold| hold.device.clone()).collect(),
            names: lease.holds.iter().map(name).collect(),
            units: lease.units(),
            shared: lease.sharing.is_shared(),
            since: lease.since,
            expires: lease.deadline.map(|deadline| now.time + deadline.saturating_sub(now.uptime)),
            parent: lease.parent.clone(),
            job: lease.only_blocks().cloned(),
            gang: lease.seat.as_ref().map(|seat| seat.gang.clone()),
            user: self.user_names.get(&lease.uid).cloned(),
            note: lease.note.clone(),
            memory_bytes: lease.memory_bytes,
        };
        let waiting = self.waiters.iter().map(|waiter| WaitEntry {
            id: Some(waiter.ticket.clone()),
            pid: waiter.process.map(|process| process.pid),
            job: waiter.job.clone(),
            uid: waiter.uid,
            user: self.user_names.get(&waiter.uid).cloned(),
            request: waiter.request.clone(),
            since: waiter.since,
        });
        Ok(LeaseList { schema: 1, leases: self.leases.iter().map(entry).collect(), waiting: waiting.collect() })
    }
}
