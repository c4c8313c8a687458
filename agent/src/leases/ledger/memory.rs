//! The memory that leases set aside. A size counts against the nearest lease around it that has one, or else against the
//! device, however many leases without a size lie between.

use std::collections::HashMap;

use devagent_catalog::{Device, DeviceId};

use crate::leases::ledger::lease::{HeldDevices, Lease};
use crate::leases::ledger::request::RequestContext;
use crate::leases::ledger::table::LeaseTable;

/// What a request's size counts against.
#[derive(Default)]
pub(super) struct Budget<'a> {
    /// The size of the nearest lease around the request that has one.
    pub of_lease: Option<u64>,
    set_aside: HashMap<&'a DeviceId, u64>,
}

fn nearest_sized<'a>(table: &'a LeaseTable, parent: Option<&str>) -> Option<&'a Lease> {
    table.lineage(parent).find(|lease| lease.memory_bytes.is_some()).map(AsRef::as_ref)
}

impl<'a> Budget<'a> {
    pub fn new(table: &LeaseTable, context: &RequestContext<'a>, parent: Option<&Lease>) -> Self {
        if context.request.memory_bytes.is_none() {
            return Self::default();
        }
        let own = nearest_sized(table, parent.map(|parent| parent.id.as_str()));
        let mut budget = Self { of_lease: own.and_then(|lease| lease.memory_bytes), set_aside: HashMap::new() };

        let devices = HeldDevices::new(context.inventory);
        for (above, claims) in table.claims_by_parent() {
            let mut counting =
                table.lineage(above.as_deref()).filter(|lease| !context.is_other_job(lease.only_blocks()));
            let around = counting.find(|lease| lease.memory_bytes.is_some());
            if around.map(|lease| &lease.id) != own.map(|lease| &lease.id) {
                continue;
            }
            for (claim, leases) in
                claims.iter().filter(|(claim, _)| !context.is_other_job(claim.taken_in.only_blocks()))
            {
                let Some(size) = claim.memory_bytes else { continue };
                for device in devices.of(&claim.hold) {
                    let sum = budget.set_aside.entry(&device.id).or_default();
                    *sum = sum.saturating_add(size.saturating_mul(leases.len() as u64));
                }
            }
        }
        budget
    }

    pub fn total(&self, device: &Device) -> Option<u64> {
        self.of_lease.or(device.memory_bytes)
    }

    pub fn left(&self, device: &Device) -> u64 {
        self.total(device).unwrap_or(0).saturating_sub(self.set_aside.get(&device.id).copied().unwrap_or(0))
    }
}
