//! The memory that leases set aside.
//!
//! A lease's size counts against the nearest enclosing lease that has a size, however many leases
//! without one lie between. If there is no such lease, the size counts against the device.

use std::collections::HashMap;

use devagent_catalog::{Device, DeviceId};

use crate::leases::ledger::lease::{HeldDevices, Lease};
use crate::leases::ledger::request::RequestContext;
use crate::leases::ledger::table::LeaseTable;

/// The memory that a request's size counts against.
#[derive(Default)]
pub(super) struct MemoryBudget<'a> {
    /// The size of the nearest lease around the request that has one.
    pub enclosing_size: Option<u64>,
    /// That lease's size on each device where it is a plan with several ranks.
    planned: HashMap<DeviceId, u64>,
    /// What other leases have already taken from the same budget, on each device.
    set_aside: HashMap<&'a DeviceId, u64>,
}

impl<'a> MemoryBudget<'a> {
    pub fn new(table: &LeaseTable, context: &RequestContext<'a>, parent: Option<&Lease>) -> Self {
        if context.request.memory_bytes.is_none() {
            return Self::default();
        }

        let mut ancestors = table.lineage(parent.map(|parent| parent.id.as_str()));
        let enclosing = ancestors.find(|lease| lease.memory_bytes.is_some());
        Self {
            enclosing_size: enclosing.and_then(|lease| lease.memory_bytes),
            planned: enclosing.map(planned_sizes).unwrap_or_default(),
            set_aside: set_aside_within(table, context, enclosing),
        }
    }

    /// The memory that the caller and its competitors may set aside on a device, if that is known.
    pub fn total(&self, device: &Device) -> Option<u64> {
        let planned = self.planned.get(&device.id).copied();
        planned.or(self.enclosing_size).or(device.memory_bytes)
    }

    pub fn remaining(&self, device: &Device) -> u64 {
        let set_aside = self.set_aside.get(&device.id).copied().unwrap_or(0);
        self.total(device).unwrap_or(0).saturating_sub(set_aside)
    }

    /// The device's leak, where it counts against this budget.
    pub fn leaked(&self, device: &Device) -> Option<u64> {
        match self.enclosing_size {
            Some(_) => None,
            None => device.vitals.leaked_memory_bytes,
        }
    }

    pub fn remaining_beside_leak(&self, device: &Device) -> u64 {
        let leaked = self.leaked(device).unwrap_or(0);
        self.remaining(device).saturating_sub(leaked)
    }
}

/// What the ranks of a plan have together set aside on each device.
fn planned_sizes(lease: &Lease) -> HashMap<DeviceId, u64> {
    let mut sizes: HashMap<DeviceId, u64> = HashMap::new();
    for hold in lease.shares.iter().flatten() {
        let sum = sizes.entry(hold.device.clone()).or_default();
        *sum = sum.saturating_add(lease.memory_bytes.unwrap_or(0));
    }
    sizes
}

/// Adds up, for each device, the sizes that count against the lease `enclosing`. With `None`, it
/// adds up those that count against the device itself. Leases that block only another job than the
/// caller's are left out.
fn set_aside_within<'a>(
    table: &LeaseTable,
    context: &RequestContext<'a>,
    enclosing: Option<&Lease>,
) -> HashMap<&'a DeviceId, u64> {
    let devices = HeldDevices::new(context.inventory);
    let mut set_aside: HashMap<&DeviceId, u64> = HashMap::new();
    for (parent, claims) in table.claims_by_parent() {
        let counts_against = table.lineage(parent.as_deref()).find(|lease| {
            lease.memory_bytes.is_some() && !context.is_other_job(lease.only_blocks())
        });
        if counts_against.map(|lease| &lease.id) != enclosing.map(|lease| &lease.id) {
            continue;
        }

        for (claim, leases) in claims {
            if context.is_other_job(claim.taken_in.only_blocks()) {
                continue;
            }
            let Some(size) = claim.memory_bytes else {
                continue;
            };
            let bytes = size.saturating_mul(claim.holders_among(leases).into());
            for device in devices.of(&claim.hold) {
                let sum = set_aside.entry(&device.id).or_default();
                *sum = sum.saturating_add(bytes);
            }
        }
    }
    set_aside
}
