//! Who may open each device while leases are enforced.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{Device, DeviceId, Inventory, Owner};

use crate::leases::ledger::lease::HeldDevices;
use crate::leases::ledger::state::Ledger;
use crate::leases::published::PublishedInventory;

/// The users who hold each leased device.
pub type AllowedUsers = BTreeMap<DeviceId, BTreeSet<u32>>;

/// Closes devices to all but their allowed users, if the policy says so. It returns whether they are closed.
pub type Enforcer = Box<dyn FnMut(&PublishedInventory, &AllowedUsers) -> bool + Send>;

/// A scheduler guards its own devices, and a NIC serves everybody unless the config gives it an owner or slots.
fn is_guarded(device: &Device) -> bool {
    device.policy.owner == Owner::Local && (device.policy.dedicated || device.policy.slots.is_some())
}

pub(super) fn allowed_users(ledger: &Ledger, inventory: &Inventory) -> AllowedUsers {
    let devices = HeldDevices::new(inventory);
    let mut allowed_users = AllowedUsers::new();
    // A lease that a batch job may have left behind keeps nobody from a device, and so opens and closes none.
    for lease in ledger.leases.iter().filter(|lease| lease.owner().is_some()) {
        for device in lease.holds.iter().flat_map(|hold| devices.of(hold)).filter(|device| is_guarded(device)) {
            allowed_users.entry(device.id.clone()).or_default().insert(lease.uid);
        }
    }
    allowed_users
}
