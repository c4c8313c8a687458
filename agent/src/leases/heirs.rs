//! Finds the process that a lease passes to when its own has ended: a container, or a program that was left in the
//! background. This reads `/proc`.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs;
use std::time::{Duration, SystemTime};

use devagent_catalog::Inventory;

use crate::base::process::{self, Process};
use crate::leases::ledger::lease::{Heir, Lease};
use crate::protocol::leases::{AWAIT_CONTAINER, CONTAINER_MARK, LEASE_VARIABLE};

/// How long after its start a program in the background may take to open a device. A daemon that the command happened to
/// start, such as ssh's or a compiler's, keeps the lease no longer.
const TIME_TO_OPEN: Duration = Duration::from_secs(60);
/// Within this time, the kernel's process ids do not go all the way round.
const SHORT_LEASE: Duration = Duration::from_secs(5);
/// Up to so many ids are tried one by one, which is cheaper than a walk of `/proc`.
const FEW_PIDS: u32 = 256;

/// For one moment. It walks `/proc` at most once for containers and once for programs, however many leases end.
pub(super) struct Heirs<'a> {
    inventory: &'a Inventory,
    containers: OnceCell<HashMap<String, Process>>,
    programs: OnceCell<HashMap<String, Vec<u32>>>,
}

/// The processes among these that run under each lease.
fn by_lease(pids: impl Iterator<Item = u32>) -> HashMap<String, Vec<u32>> {
    let mut programs = HashMap::<String, Vec<u32>>::new();
    for pid in pids {
        if let Some(lease) = process::environment(pid).and_then(|mut variables| variables.remove(LEASE_VARIABLE)) {
            programs.entry(lease).or_default().push(pid);
        }
    }
    programs
}

impl<'a> Heirs<'a> {
    pub fn new(inventory: &'a Inventory) -> Self {
        Self { inventory, containers: OnceCell::new(), programs: OnceCell::new() }
    }

    pub fn of(&self, lease: &Lease) -> Option<Heir> {
        if lease.follows_container
            && let Some(process) = self.container_of(lease)
        {
            return Some(Heir { process, open_by: None });
        }

        // A command that hands its leases over has not scanned, and so cannot rule any device out.
        let mut devices = lease.holds.iter().map(|hold| self.inventory.device(&hold.device));
        if devices.all(|device| device.is_some_and(|device| !device.policy.dedicated)) {
            return None;
        }
        let programs = self.programs_under(lease);
        if let Some(&process) = programs.iter().find(|program| self.has_open(program.pid, lease)) {
            return Some(Heir { process, open_by: None });
        }
        let youngest = programs.last()?;
        Some(Heir { process: *programs.first()?, open_by: Some(youngest.uptime_at_start() + TIME_TO_OPEN) })
    }

    /// The container's first process or, between two of its runs, the one that `run` has left to wait for the next.
    fn container_of(&self, lease: &Lease) -> Option<Process> {
        let containers = self.containers.get_or_init(|| Process::with_mounts_in(CONTAINER_MARK));
        if let Some(container) = containers.get(&lease.id) {
            return Some(*container);
        }
        let is_waiter =
            |program: &Process| process::arguments(program.pid).get(1).is_some_and(|word| word == AWAIT_CONTAINER);
        self.programs_under(lease).into_iter().find(is_waiter)
    }

    fn has_open(&self, pid: u32, lease: &Lease) -> bool {
        let mut nodes: Vec<&String> = Vec::new();
        for hold in &lease.holds {
            match self.inventory.device(&hold.device) {
                Some(device) if device.occupancy.holders.iter().any(|holder| holder.pid == Some(pid)) => return true,
                Some(device) if device.policy.dedicated => nodes.extend(&device.nodes),
                Some(_) => {}
                None => nodes.extend(&hold.node),
            }
        }
        let Ok(descriptors) = fs::read_dir(format!("/proc/{pid}/fd")) else { return false };
        let mut files = descriptors.flatten().filter_map(|entry| fs::read_link(entry.path()).ok());
        files.any(|file| nodes.iter().any(|node| file.ends_with(node.trim_start_matches('/'))))
    }

    /// The processes of a lease's user that have its id in their environment, oldest first.
    fn programs_under(&self, lease: &Lease) -> Vec<Process> {
        let is_short = SystemTime::now().duration_since(lease.since).is_ok_and(|age| age < SHORT_LEASE);
        let pids = match lease.newest_pid.filter(|_| is_short).zip(process::newest()) {
            Some((then, now)) if (then..then.saturating_add(FEW_PIDS)).contains(&now) => {
                by_lease(then + 1..=now).remove(&lease.id)
            }
            _ => self.programs.get_or_init(|| by_lease(process::all().into_iter().flatten())).get(&lease.id).cloned(),
        };
        let own = pids.into_iter().flatten().filter(|&pid| process::is_lasting_process_of(pid, lease.uid));
        let mut programs: Vec<Process> = own.filter_map(Process::of).collect();
        programs.sort_by_key(|program| (program.start, program.pid));
        programs
    }
}
