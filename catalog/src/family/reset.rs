//! How each family's cards are reset, and what else that hits. Nothing here changes a device.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::model::device::{Device, Link};
use crate::model::inventory::Inventory;
use crate::model::pci::PciAddress;

/// One way to reset a card. Each path is the host's.
#[derive(Clone, Debug, PartialEq)]
pub enum ResetMethod {
    /// The vendor's program.
    Program {
        name: &'static str,
        arguments: Vec<String>,
    },
    /// Writing 1 to the file starts the reset. The write may succeed whatever follows, so the reset
    /// is over only once the second file has this text, in any case of letters.
    Write {
        file: String,
        ready: Option<(String, &'static str)>,
    },
    /// Reading the file resets the card.
    Read { file: String },
}

/// What one reset is for, and what it hits.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResetScope {
    pub card: PciAddress,
    /// All the cards that must be unused, that one among them.
    pub hits: BTreeSet<PciAddress>,
    /// The switches between the cards are reset too.
    pub has_switches: bool,
}

impl ResetScope {
    pub(super) fn of_card(card: PciAddress) -> Self {
        Self {
            card,
            hits: BTreeSet::from([card]),
            has_switches: false,
        }
    }

    /// Adds every card that a chain of such links leads to.
    pub(super) fn add_linked(&mut self, inventory: &Inventory, counts: impl Fn(&Link) -> bool) {
        loop {
            let known = self.hits.len();
            for device in self.devices(inventory) {
                for link in device.links.iter().filter(|link| counts(link)) {
                    let peers = inventory.devices.iter().filter(|peer| link.to.is(peer));
                    self.hits.extend(peers.filter_map(|peer| peer.pci));
                }
            }
            if self.hits.len() == known {
                return;
            }
        }
    }

    /// Adds every card of the device's family.
    pub(super) fn add_family(&mut self, device: &Device, inventory: &Inventory) {
        let family = inventory
            .devices
            .iter()
            .filter(|other| other.family == device.family && other.sysfs.is_some());
        self.hits.extend(family.filter_map(|other| other.pci));
    }

    /// The cards that are hit, or all their partitions.
    pub fn devices<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Device> {
        let devices = inventory.devices.iter().filter(|device| !device.is_nic());
        devices
            .filter(|device| device.pci.is_some_and(|pci| self.hits.contains(&pci)))
            .collect()
    }
}

impl Device {
    /// What a reset of this device's card would hit. `None` if devagent cannot reset it, as it
    /// cannot any NIC, nor a card that a virtual machine may have.
    pub fn reset_scope(&self, inventory: &Inventory) -> Option<ResetScope> {
        if self.is_nic() || self.sysfs.is_none() || self.is_set_aside() || !self.is_physical() {
            return None;
        }
        let mut scope = ResetScope::of_card(self.pci?);
        self.family.rules().widen_reset(self, inventory, &mut scope);
        if self.reset_methods(&scope).is_empty() {
            return None;
        }
        Some(scope)
    }

    /// The ways to reset the device's card. The first that the node has is the one to use.
    pub fn reset_methods(&self, scope: &ResetScope) -> Vec<ResetMethod> {
        self.family.rules().reset_methods(self, scope)
    }

    /// The vendor's daemons that keep such a device open while no job uses it, by the first 15
    /// bytes of their names.
    pub fn vendor_daemons(&self) -> &'static [&'static str] {
        self.family.rules().vendor_daemons()
    }

    /// The files through which a process uses the device's card, and no other card.
    pub fn card_files<'a>(&'a self, inventory: &Inventory) -> Vec<&'a String> {
        let mut files = self.nodes.iter().collect_vec();
        if self.partition.is_none() {
            return files;
        }

        // A partition shares its card's own file with the other partitions.
        let others = inventory.devices.iter();
        let others = others.filter(|other| other.pci != self.pci).collect_vec();
        for file in &self.shared_nodes {
            if others
                .iter()
                .all(|other| !other.shared_nodes.contains(file))
            {
                files.push(file);
            }
        }
        files
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fault::{Fault, Remedy};
    use crate::model::fault_code::FaultCode;

    fn inventory_of(machine: &str) -> Inventory {
        crate::scan(&crate::demo::tree(machine).unwrap().into(), None)
    }

    fn hit_by(name: &str, inventory: &Inventory) -> Option<String> {
        let mut devices = inventory.devices.iter();
        let device = devices.find(|device| device.name == name).unwrap();
        let hit = device.reset_scope(inventory)?.devices(inventory);
        Some(crate::text::folded(hit.iter().map(|it| it.name.as_str())))
    }

    #[test]
    fn a_reset_hits_partitions_and_the_peers_that_depend_on_the_card() {
        for (machine, name, hit) in [
            ("h100", "gpu2", Some("gpu2")),
            ("h100", "mlx5_0", None),
            ("gaudi2", "accel1", Some("accel1")),
            ("mi300x", "gpu1", Some("gpu0-7")),
        ] {
            let found = hit_by(name, &inventory_of(machine));
            assert_eq!(found.as_deref(), hit, "{name} of {machine}");
        }

        let divided = inventory_of("a100-mig");
        let partition = divided.devices.iter().find(|it| it.partition.is_some());
        let partition = partition.unwrap();
        let hit = partition.reset_scope(&divided).unwrap().devices(&divided);
        assert!(hit.iter().filter(|it| it.pci == partition.pci).count() > 1);
    }

    #[test]
    fn a_switchs_fault_takes_a_reset_of_the_whole_board_by_the_vendors_program() {
        let mut inventory = inventory_of("h100");
        let fault = Fault::new(FaultCode::Sxid(20034), Remedy::Reset, "fatal", "a reset");
        inventory.devices[0].add_fault(fault);
        assert_eq!(hit_by("gpu0", &inventory).unwrap(), "gpu0-7");

        let gpu = &inventory.devices[0];
        let whole_board = ResetMethod::Program {
            name: "nvidia-smi",
            arguments: vec!["--gpu-reset".to_owned()],
        };
        let scope = gpu.reset_scope(&inventory).unwrap();
        assert_eq!(gpu.reset_methods(&scope), [whole_board]);
    }
}
