//! Which users may open which device files.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{DeviceId, Inventory};

/// The number of a character device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

/// For each file that is closed, the users beside root who may still open it.
pub type Rules = BTreeMap<DeviceNumber, BTreeSet<u32>>;

/// The rules that close the files of the leased devices. `number_of` gives `None` for a file that
/// is not a character device.
pub fn wanted(
    inventory: &Inventory,
    allowed_users: &BTreeMap<DeviceId, BTreeSet<u32>>,
    exempt: &[u32],
    number_of: impl Fn(&str) -> Option<DeviceNumber>,
) -> Rules {
    let mut rules = Rules::new();
    for device in &inventory.devices {
        if !allowed_users.contains_key(&device.id) {
            continue;
        }
        for file in &device.nodes {
            let Some(mut uids) = users_of(file, inventory, allowed_users) else {
                continue;
            };
            let Some(number) = number_of(file) else {
                continue;
            };
            uids.extend(exempt);
            rules.insert(number, uids);
        }
    }
    rules
}

/// The allowed users of all devices that need this file. `None` if one of those devices is not
/// leased, so that the file must stay open.
fn users_of(
    file: &str,
    inventory: &Inventory,
    allowed_users: &BTreeMap<DeviceId, BTreeSet<u32>>,
) -> Option<BTreeSet<u32>> {
    let mut uids = BTreeSet::new();
    for device in &inventory.devices {
        if device.all_nodes().any(|node| node == file) {
            uids.extend(allowed_users.get(&device.id)?);
        }
    }
    Some(uids)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;

    /// Numbers the files of an inventory by their order in it.
    fn number_in(inventory: &Inventory, file: &str) -> Option<DeviceNumber> {
        let mut files = inventory
            .devices
            .iter()
            .flat_map(|device| device.all_nodes());
        let minor = files.position(|other| other == file)?.try_into().unwrap();
        Some(DeviceNumber { major: 1, minor })
    }

    #[test]
    fn only_a_leased_devices_own_files_are_closed() {
        let inventory = inventory_of("a100-mig");
        for device in inventory.devices.iter().filter(|device| !device.is_nic()) {
            let allowed_users = BTreeMap::from([(device.id.clone(), BTreeSet::from([1000]))]);
            let rules = wanted(&inventory, &allowed_users, &[7], |file| {
                number_in(&inventory, file)
            });

            assert!(!rules.is_empty(), "{}", device.name);
            for uids in rules.values() {
                assert_eq!(*uids, BTreeSet::from([7, 1000]), "{}", device.name);
            }

            let others = inventory
                .devices
                .iter()
                .filter(|other| other.id != device.id);
            for file in others.flat_map(|other| other.all_nodes()) {
                let number = number_in(&inventory, file).unwrap();
                assert!(!rules.contains_key(&number), "{}", device.name);
            }
        }
    }
}
