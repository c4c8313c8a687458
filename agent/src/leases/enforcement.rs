//! Who may open each device while leases are enforced.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{Device, DeviceId, Inventory, Owner};

use crate::config::leases::LeasePolicy;
use crate::leases::ledger::lease::HeldDevices;
use crate::leases::ledger::request::Decision;
use crate::leases::ledger::state::Ledger;
use crate::leases::published::PublishedInventory;

/// The users who hold each leased device.
pub type AllowedUsers = BTreeMap<DeviceId, BTreeSet<u32>>;

/// Closes devices to all but their allowed users, if the policy says so. It returns whether they
/// are closed.
pub type Enforcer = Box<dyn FnMut(&PublishedInventory, &AllowedUsers) -> bool + Send>;

/// What the kernel enforces at present.
#[derive(Default)]
pub(super) struct Enforcement {
    /// Empty where leases are not enforced.
    allowed_users: AllowedUsers,
}

impl Enforcement {
    /// Has the kernel follow the ledger. Returns whether it now does what the policy asks.
    pub fn update(
        &mut self,
        enforcer: &mut Enforcer,
        ledger: &Ledger,
        published: &PublishedInventory,
    ) -> bool {
        let is_wanted = published.policy.enforce;
        self.allowed_users = if is_wanted {
            allowed_users(ledger, &published.inventory)
        } else {
            AllowedUsers::new()
        };

        let is_in_force = enforcer(published, &self.allowed_users);
        if !is_in_force {
            self.allowed_users.clear();
        }
        is_in_force == is_wanted
    }

    /// The devices that a user will not be able to open once this decision is recorded.
    pub fn closed_devices(&self, decision: &Decision, policy: &LeasePolicy) -> Vec<DeviceId> {
        let uid = decision.lease.uid;
        if uid == 0 || policy.exempt_uids.contains(&uid) {
            return Vec::new();
        }

        self.allowed_users
            .iter()
            .filter(|(device, uids)| !uids.contains(&uid) && !is_granted(decision, device))
            .map(|(device, _)| device.clone())
            .collect()
    }
}

/// Whether a decision gives a device to the caller or to another rank of its gang.
fn is_granted(decision: &Decision, device: &DeviceId) -> bool {
    let mut holds = decision
        .lease
        .holds
        .iter()
        .chain(decision.shares.iter().flatten());
    holds.any(|hold| hold.device == *device)
}

/// A scheduler guards its own devices, and a NIC serves everybody unless the config gives it an
/// owner or slots.
fn is_guarded(device: &Device) -> bool {
    let policy = &device.policy;
    policy.owner == Owner::Local && (policy.dedicated || policy.slots.is_some())
}

pub(super) fn allowed_users(ledger: &Ledger, inventory: &Inventory) -> AllowedUsers {
    let devices = HeldDevices::new(inventory);
    let mut allowed_users = AllowedUsers::new();
    for lease in ledger.leases.iter() {
        // A lease that a batch job may have left behind keeps nobody from a device, and so opens
        // and closes none.
        if lease.owner().is_none() {
            continue;
        }
        for device in lease.holds.iter().flat_map(|hold| devices.of(hold)) {
            if is_guarded(device) {
                allowed_users
                    .entry(device.id.clone())
                    .or_default()
                    .insert(lease.uid);
            }
        }
    }
    allowed_users
}
