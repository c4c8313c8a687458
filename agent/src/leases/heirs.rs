//! Finds the process that a lease passes to when its own has ended: a container, or a program that
//! was left in the background. This reads `/proc`.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs;
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use devagent_catalog::Inventory;

use crate::base::process::{self, Process};
use crate::leases::attribution::listed_holder;
use crate::leases::ledger::lease::{Heir, Lease};
use crate::protocol::leases::{AWAIT_CONTAINER, CONTAINER_MARK, LEASE_VARIABLE};

/// How long after its start a program in the background may take to open a device. A daemon that
/// the command happened to start, such as ssh's or a compiler's, keeps the lease no longer.
const TIME_TO_OPEN: Duration = Duration::from_secs(60);
/// Within this time, the kernel's process ids do not go all the way round.
const SHORT_LEASE: Duration = Duration::from_secs(5);
/// Up to so many ids are tried one by one, which is cheaper than a walk of `/proc`.
const FEW_PIDS: u32 = 256;

/// A search for heirs at one moment. It walks `/proc` at most once for containers and once for
/// programs, however many leases end.
pub(super) struct Heirs<'a> {
    inventory: &'a Inventory,
    /// The first process of each container, by the id of its lease.
    containers: OnceCell<HashMap<String, Process>>,
    /// The processes that run under each lease, by its id.
    programs: OnceCell<HashMap<String, Vec<u32>>>,
}

impl<'a> Heirs<'a> {
    pub fn new(inventory: &'a Inventory) -> Self {
        Self {
            inventory,
            containers: OnceCell::new(),
            programs: OnceCell::new(),
        }
    }

    pub fn of(&self, lease: &Lease) -> Option<Heir> {
        if lease.follows_container
            && let Some(process) = self.container_of(lease)
        {
            return Some(Heir {
                process,
                open_by: None,
            });
        }
        if !self.may_hold_dedicated_device(lease) {
            return None;
        }

        let programs = self.programs_under(lease);
        if let Some(&process) = programs
            .iter()
            .find(|program| self.has_device_open(program.pid, lease))
        {
            return Some(Heir {
                process,
                open_by: None,
            });
        }

        let oldest = programs.first()?;
        let youngest = programs.last()?;
        Some(Heir {
            process: *oldest,
            open_by: Some(youngest.uptime_at_start() + TIME_TO_OPEN),
        })
    }

    /// A command that hands its leases over has not scanned, and so cannot rule any device out.
    fn may_hold_dedicated_device(&self, lease: &Lease) -> bool {
        let mut devices = lease
            .holds
            .iter()
            .map(|hold| self.inventory.device(&hold.device));
        devices.any(|device| device.is_none_or(|device| device.policy.dedicated))
    }

    /// The container's first process or, between two of its runs, the one that `run` has left to
    /// wait for the next.
    fn container_of(&self, lease: &Lease) -> Option<Process> {
        let containers = self
            .containers
            .get_or_init(|| Process::with_mounts_in(CONTAINER_MARK));
        if let Some(container) = containers.get(&lease.id) {
            return Some(*container);
        }
        self.programs_under(lease)
            .into_iter()
            .find(|program| awaits_container(program.pid))
    }

    fn has_device_open(&self, pid: u32, lease: &Lease) -> bool {
        let mut nodes: Vec<&String> = Vec::new();
        for hold in &lease.holds {
            if let Some(device) = self.inventory.device(&hold.device) {
                if listed_holder(device, pid).is_some() {
                    return true;
                }
                if device.policy.dedicated {
                    nodes.extend(&device.nodes);
                }
            } else if let Some(node) = &hold.node {
                nodes.push(node);
            }
        }
        has_any_open(pid, &nodes)
    }

    /// The processes of a lease's user that have its id in their environment, oldest first.
    fn programs_under(&self, lease: &Lease) -> Vec<Process> {
        let pids = match few_pids_since_grant(lease) {
            Some(pids) => search(pids.clone(), Some(*pids.end())).remove(&lease.id),
            None => self
                .programs
                .get_or_init(all_by_lease)
                .get(&lease.id)
                .cloned(),
        };

        let mut programs: Vec<Process> = pids
            .unwrap_or_default()
            .into_iter()
            .filter(|&pid| process::is_lasting_process_of(pid, lease.uid))
            .filter_map(Process::of)
            .collect();
        programs.sort_by_key(|program| (program.start, program.pid));
        programs
    }
}

fn awaits_container(pid: u32) -> bool {
    process::arguments(pid)
        .get(1)
        .is_some_and(|word| word == AWAIT_CONTAINER)
}

/// Whether a process has one of these device files open. One that has gone has none.
fn has_any_open(pid: u32, nodes: &[&String]) -> bool {
    let Ok(descriptors) = fs::read_dir(format!("/proc/{pid}/fd")) else {
        return false;
    };
    let mut files = descriptors
        .flatten()
        .filter_map(|entry| fs::read_link(entry.path()).ok());
    files.any(|file| {
        nodes
            .iter()
            .any(|node| file.ends_with(node.trim_start_matches('/')))
    })
}

/// The ids of all processes that have started since a lease was granted, if they are known and few.
fn few_pids_since_grant(lease: &Lease) -> Option<RangeInclusive<u32>> {
    let age = SystemTime::now().duration_since(lease.since).ok()?;
    if age >= SHORT_LEASE {
        return None;
    }

    let then = lease.newest_pid?;
    let now = process::newest()?;
    if now < then || now >= then.saturating_add(FEW_PIDS) {
        return None;
    }
    Some(then + 1..=now)
}

fn all_by_lease() -> HashMap<String, Vec<u32>> {
    let newest = process::newest();
    search(process::all().into_iter().flatten(), newest)
}

/// Searches these processes, and then those that have started after `newest`. A program that makes
/// itself a daemon hands over to a new process and exits, which it may do during the search.
fn search(pids: impl Iterator<Item = u32>, newest: Option<u32>) -> HashMap<String, Vec<u32>> {
    let mut programs = group_by_lease(pids);

    if let (Some(before), Some(after)) = (newest, process::newest()) {
        let newcomers = (before + 1..=after).take(FEW_PIDS as usize);
        for (lease, pids) in group_by_lease(newcomers) {
            programs.entry(lease).or_default().extend(pids);
        }
    }
    programs
}

/// The processes among these that run under each lease.
fn group_by_lease(pids: impl Iterator<Item = u32>) -> HashMap<String, Vec<u32>> {
    let mut programs = HashMap::<String, Vec<u32>>::new();
    for pid in pids {
        if let Some(mut variables) = process::environment(pid)
            && let Some(lease) = variables.remove(LEASE_VARIABLE)
        {
            programs.entry(lease).or_default().push(pid);
        }
    }
    programs
}
