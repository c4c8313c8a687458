//! An immutable copy of who holds what. Reading it needs no lock, no file and no `/proc`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use devagent_catalog::{
    Device, DeviceId, Holder, HolderKind, Inventory, Occupancy, Owner, Tenancy,
};
use itertools::Itertools;

use crate::base::failure::{Code, Failure, Result};
use crate::base::time::Moment;
use crate::base::users;
use crate::leases::attribution::{attribute, listed_holder};
use crate::leases::ledger::lease::{HeldDevices, Hold, Lease, Waiter};
use crate::leases::published::PublishedInventory;
use crate::occupancy::sightings::LedgerReport;
use crate::protocol::leases::{LeaseEntry, LeaseList, WaitEntry};
use crate::protocol::usage::ProcessEntry;

/// The processes that the last samples found on each device.
pub type SampledProcesses = BTreeMap<DeviceId, Vec<u32>>;

#[derive(Clone, Default)]
pub struct Holdings {
    /// The leases that have not ended, oldest first.
    leases: Vec<Arc<Lease>>,
    waiters: Vec<Arc<Waiter>>,
    /// Why the ledger cannot be read.
    failure: Option<Failure>,
    /// The processes on each device that are still running.
    processes: HashMap<DeviceId, Vec<ProcessEntry>>,
    user_names: HashMap<u32, String>,
    /// The inventory that the ledger was working with. `None` where there is no ledger.
    published: Option<PublishedInventory>,
}

impl Holdings {
    /// For a node that has no ledger, and for an answer that shows no holders.
    pub fn none() -> Self {
        Self::default()
    }

    /// For a node whose ledger cannot be read.
    pub fn unknown(failure: Failure, published: &PublishedInventory) -> Self {
        Self {
            failure: Some(failure),
            published: Some(published.clone()),
            ..Self::default()
        }
    }

    pub(super) fn new(
        leases: Vec<Arc<Lease>>,
        waiters: Vec<Arc<Waiter>>,
        published: &PublishedInventory,
        sampled: &SampledProcesses,
    ) -> Self {
        let holder_uids = leases.iter().map(|lease| lease.uid);
        let waiter_uids = waiters.iter().map(|waiter| waiter.uid);
        let user_names = holder_uids
            .chain(waiter_uids)
            .unique()
            .filter_map(|uid| Some((uid, users::name(uid)?)))
            .collect();

        Self {
            processes: processes_by_device(&leases, published, sampled),
            leases,
            waiters,
            failure: None,
            user_names,
            published: Some(published.clone()),
        }
    }

    /// The inventory that the ledger was working with when this copy was made.
    pub fn published(&self) -> Option<&PublishedInventory> {
        self.published.as_ref()
    }

    pub fn processes(&self, device: &DeviceId) -> &[ProcessEntry] {
        self.processes.get(device).map_or(&[], Vec::as_slice)
    }

    /// Each process that uses another user's lease, with its device.
    pub fn trespassers(&self) -> impl Iterator<Item = (&DeviceId, Holder)> {
        self.processes.iter().flat_map(|(device, processes)| {
            processes
                .iter()
                .filter(|process| process.trespass_on.is_some())
                .map(move |process| (device, process_holder(process)))
        })
    }

    /// How many leases and how many waiters there are, if the ledger can be read.
    pub fn counts(&self) -> Option<(usize, usize)> {
        if self.failure.is_some() {
            return None;
        }
        Some((self.leases.len(), self.waiters.len()))
    }

    pub fn leased_devices(&self) -> HashSet<&DeviceId> {
        self.leases
            .iter()
            .flat_map(|lease| &lease.holds)
            .map(|hold| &hold.device)
            .collect()
    }

    fn check_readable(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    fn user_name(&self, uid: u32) -> Option<String> {
        self.user_names.get(&uid).cloned()
    }

    pub fn find(&self, id: &str) -> Result<&Lease> {
        self.check_readable()?;
        match self.leases.iter().find(|lease| lease.id == id) {
            Some(lease) => Ok(lease),
            None => Err(no_such_lease(id)),
        }
    }

    /// Who uses the devices, leases included.
    pub fn occupancy(&self) -> Option<Occupancy> {
        let published = self.published.as_ref()?;
        let inventory = &published.inventory;

        let mut leases = leases_by_device(&self.leases, inventory);
        let mut holders = HashMap::new();
        for device in &inventory.devices {
            let leases = leases.remove(&device.id).unwrap_or_default();
            let processes = self.processes(&device.id);
            let local = local_holders(device, &leases, processes, |uid| self.user_name(uid));
            holders.insert(device.id.clone(), local);
        }
        for lease in &self.leases {
            for hold in &lease.contested {
                self.add_contender(holders.entry(hold.device.clone()).or_default(), lease);
            }
        }

        let report = LedgerReport {
            generation: published.generation(),
            failure: self.failure.as_ref().map(ToString::to_string),
            holders,
        };
        Some(published.sightings.occupancy(inventory, Some(report)))
    }

    /// Adds the process of a lease that was given a device which `holders` already had.
    fn add_contender(&self, holders: &mut Vec<Holder>, lease: &Lease) {
        let Some(process) = lease.process else { return };
        let rightful = holders
            .iter()
            .find(|holder| holder.kind == HolderKind::Lease);

        let mut contender = Holder::new(HolderKind::Process, process.pid.to_string());
        contender.owner = Some(Owner::Local);
        contender.pid = Some(process.pid);
        contender.uid = Some(lease.uid);
        contender.user = self.user_name(lease.uid);
        contender.command = lease.holder().command;
        contender.trespass_on = rightful.map(|holder| holder.id.clone());

        holders.retain(|holder| holder.kind != HolderKind::Process || holder.pid != contender.pid);
        holders.push(contender);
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
        self.check_readable()?;
        let leases = self
            .leases
            .iter()
            .map(|lease| self.lease_entry(lease, inventory, now));
        let waiting = self.waiters.iter().map(|waiter| self.wait_entry(waiter));
        Ok(LeaseList {
            schema: 1,
            leases: leases.collect(),
            waiting: waiting.collect(),
        })
    }

    fn lease_entry(&self, lease: &Lease, inventory: &Inventory, now: Moment) -> LeaseEntry {
        LeaseEntry {
            id: lease.id.clone(),
            state: lease.role,
            uid: lease.uid,
            pid: lease.process.map(|process| process.pid),
            request: lease.request.clone(),
            devices: lease.holds.iter().map(|hold| hold.device.clone()).collect(),
            names: lease
                .holds
                .iter()
                .map(|hold| device_name(hold, inventory))
                .collect(),
            units: lease.units(),
            shared: lease.sharing.is_shared(),
            since: lease.since,
            expires: lease
                .deadline
                .map(|deadline| now.time + deadline.saturating_sub(now.uptime)),
            parent: lease.parent.clone(),
            job: lease.only_blocks().cloned(),
            gang: lease.seat.as_ref().map(|seat| seat.gang.clone()),
            user: self.user_name(lease.uid),
            note: lease.note.clone(),
            memory_bytes: lease.memory_bytes,
        }
    }

    fn wait_entry(&self, waiter: &Waiter) -> WaitEntry {
        WaitEntry {
            id: Some(waiter.ticket.clone()),
            pid: waiter.process.map(|process| process.pid),
            job: waiter.job.clone(),
            uid: waiter.uid,
            user: self.user_name(waiter.uid),
            request: waiter.request.clone(),
            since: waiter.since,
        }
    }
}

pub(super) fn no_such_lease(id: &str) -> Failure {
    Code::Unknown.because(format!(
        "there is no lease {id:?}; `devagent leases` lists them"
    ))
}

/// Adds these leases, and no others, to a device's holders. This reads `/proc`.
pub(super) fn add_leases(
    device: &mut Device,
    leases: &[Arc<Lease>],
    published: &PublishedInventory,
) {
    let processes = processes_on(device, leases, &[], published);
    let local = local_holders(device, leases, &processes, users::name);

    let holders = &mut device.occupancy.holders;
    holders.retain(|holder| holder.kind != HolderKind::Process);
    holders.extend(local);
}

/// The name of a held device, or its id if it is no longer in the inventory.
fn device_name(hold: &Hold, inventory: &Inventory) -> String {
    match inventory.device(&hold.device) {
        Some(device) => device.name.clone(),
        None => hold.device.to_string(),
    }
}

fn leases_by_device<'a>(
    leases: &[Arc<Lease>],
    inventory: &'a Inventory,
) -> HashMap<&'a DeviceId, Vec<Arc<Lease>>> {
    let devices = HeldDevices::new(inventory);
    let mut by_device = HashMap::<_, Vec<Arc<Lease>>>::new();
    for lease in leases {
        for device in lease.holds.iter().flat_map(|hold| devices.of(hold)) {
            let on_device = by_device.entry(&device.id).or_default();
            if on_device.last().is_none_or(|last| last.id != lease.id) {
                on_device.push(lease.clone());
            }
        }
    }
    by_device
}

/// The running processes on each device. This reads `/proc`.
fn processes_by_device(
    leases: &[Arc<Lease>],
    published: &PublishedInventory,
    sampled: &SampledProcesses,
) -> HashMap<DeviceId, Vec<ProcessEntry>> {
    let devices = &published.inventory.devices;
    if sampled.is_empty()
        && devices
            .iter()
            .all(|device| device.occupancy.holders.is_empty())
    {
        return HashMap::new();
    }

    let mut leases = leases_by_device(leases, &published.inventory);
    let mut by_device = HashMap::new();
    for device in devices {
        let leases = leases.remove(&device.id).unwrap_or_default();
        let sampled = sampled
            .get(&device.id)
            .map(Vec::as_slice)
            .unwrap_or_default();
        by_device.insert(
            device.id.clone(),
            processes_on(device, &leases, sampled, published),
        );
    }
    by_device
}

/// The running processes on one device. Those that its driver lists come before those that only a
/// sample has found.
fn processes_on(
    device: &Device,
    leases: &[Arc<Lease>],
    sampled: &[u32],
    published: &PublishedInventory,
) -> Vec<ProcessEntry> {
    let listed = device
        .occupancy
        .holders
        .iter()
        .filter_map(|holder| holder.pid)
        .collect_vec();

    let mut entries = Vec::new();
    for &pid in listed.iter().chain(sampled).unique() {
        if !published.is_running(pid) {
            continue;
        }
        let mut entry = attribute(pid, device, leases);
        // A process that only a sample finds may be a display server, which may use any GPU.
        if !listed.contains(&pid) && device.tenancy() == Tenancy::Shareable {
            entry.trespass_on = None;
        }
        entries.push(entry);
    }
    entries
}

/// The processes on a device that no lease, job or pod accounts for, and then its leases.
fn local_holders(
    device: &Device,
    leases: &[Arc<Lease>],
    processes: &[ProcessEntry],
    user_name: impl Fn(u32) -> Option<String>,
) -> Vec<Holder> {
    let has_pod = device
        .occupancy
        .holders
        .iter()
        .any(|holder| holder.kind == HolderKind::Pod);

    let mut holders = Vec::new();
    for process in processes {
        let is_unaccounted =
            process.holder.is_none() && !has_pod && listed_holder(device, process.pid).is_some();
        if is_unaccounted || process.trespass_on.is_some() {
            holders.push(process_holder(process));
        }
    }
    for lease in leases {
        let mut holder = lease.holder();
        holder.user = user_name(lease.uid);
        holder.shared |= device.tenancy() == Tenancy::Shared;
        holder.units = lease
            .hold_on(&device.id)
            .and_then(|hold| hold.units.clone());
        holders.push(holder);
    }
    holders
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
