//! The inventory that a desk answers from, and its devices' holders.

use std::collections::HashMap;
use std::sync::Arc;

use devagent_catalog::{Device, Holder, HolderKind, Inventory, Owner, Tenancy};
use devagent_exporters::Settings;

use crate::ledger::{Lease, Ledger, Role};
use crate::process::{self, Process};

#[derive(Clone)]
pub struct Stock {
    /// Its holders are the pods, and the processes that the drivers list.
    pub inventory: Arc<Inventory>,
    pub settings: Arc<Settings>,
    /// Those processes, where they could be found. The drivers' lists lag, so this tells sooner when one has ended.
    processes: Arc<HashMap<u32, Process>>,
}

impl Stock {
    pub fn new(inventory: Inventory, settings: Arc<Settings>) -> Self {
        let pids = inventory.devices.iter().flat_map(|device| &device.holders).filter_map(|holder| holder.pid);
        let processes = Arc::new(pids.filter_map(|pid| Some((pid, Process::of(pid)?))).collect());
        Self { inventory: Arc::new(inventory), settings, processes }
    }

    pub(super) fn is_running(&self, pid: u32) -> bool {
        self.processes.get(&pid).is_none_or(|process| process.is_alive())
    }

    pub(super) fn with_leases(&self, ledger: Option<&Ledger>) -> Inventory {
        let mut inventory = Inventory::clone(&self.inventory);
        inventory.devices.iter_mut().for_each(|device| self.add_holders(device, ledger));
        inventory
    }

    /// As [`Self::with_leases`], but a device whose owner has changed shows the old one until it is free.
    pub(super) fn view(&self, ledger: Option<&Ledger>) -> Inventory {
        let mut inventory = self.with_leases(ledger);
        for device in inventory.devices.iter_mut().filter(|device| device.dedicated) {
            let has = |kind: HolderKind| device.holders.iter().any(|holder| holder.kind == kind);
            device.owner = match device.owner {
                _ if has(HolderKind::Pod) => Owner::Kubernetes,
                Owner::Kubernetes if has(HolderKind::Lease) => Owner::Local,
                owner => owner,
            };
        }
        inventory
    }

    /// Adds the leases, and keeps only the processes that no lease or pod accounts for.
    pub(super) fn add_holders(&self, device: &mut Device, ledger: Option<&Ledger>) {
        let leases = ledger.iter().flat_map(|ledger| &ledger.leases).filter(|lease| lease.role != Role::Ended);
        let leases: Vec<&Lease> = leases
            .filter(|lease| lease.hold_on(&device.id).is_some() || lease.holds_former(device, &self.inventory))
            .collect();
        let has_pod = device.holders.iter().any(|holder| holder.kind == HolderKind::Pod);
        let is_accounted_for = |pid: u32, uid: Option<u32>| {
            let covers = |lease: &&Lease| match lease.process {
                Some(holder) => process::lineage(pid).any(|ancestor| ancestor == holder.pid),
                None => uid.is_none_or(|uid| uid == lease.uid),
            };
            has_pod || !self.is_running(pid) || leases.iter().any(covers)
        };
        device.holders.retain(|holder| holder.pid.is_none_or(|pid| !is_accounted_for(pid, holder.uid)));
        for lease in leases {
            let mut holder = Holder::new(HolderKind::Lease, lease.id.clone());
            (holder.uid, holder.pid, holder.since) =
                (Some(lease.uid), lease.process.map(|process| process.pid), Some(lease.since));
            holder.shared = lease.sharing.is_shared() || device.tenancy() == Tenancy::Shared;
            holder.units = lease.hold_on(&device.id).and_then(|hold| hold.units.clone());
            device.holders.push(holder);
        }
    }
}
