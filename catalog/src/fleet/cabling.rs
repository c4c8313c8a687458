//! One node's place in the network: where the cables of its jobs' NICs lead, and its NVLink domain.

use std::cmp::Reverse;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::model::device::Device;
use crate::model::digest::Digest;
use crate::model::form::DeviceForm;
use crate::model::inventory::Inventory;
use crate::model::neighbour::Neighbour;
use crate::model::nic::Port;
use crate::model::nic_rank::is_ethernet;
use crate::model::nic_role::{has_second_function, is_beside_accelerator};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cabling {
    /// Only the cables whose other end is known.
    pub cables: Vec<Cable>,
    /// `UUID.CLIQUE`, if NVLink joins the node's GPUs to those of other nodes.
    pub nvlink_domain: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cable {
    pub device: String,
    /// The NIC's PCI address. Unlike its name, that is the same on like nodes.
    pub slot: Option<String>,
    pub port: u32,
    pub neighbour: Neighbour,
}

impl Cabling {
    pub fn of(inventory: &Inventory) -> Self {
        let mut cables = Vec::new();
        for nic in compute_nics(&inventory.devices) {
            for port in nic.ports() {
                if let Some(neighbour) = &port.neighbour {
                    cables.push(Cable {
                        device: nic.name.clone(),
                        slot: nic.pci.map(|pci| pci.to_string()),
                        port: port.number,
                        neighbour: neighbour.clone(),
                    });
                }
            }
        }

        let mut domains = inventory.devices.iter().filter_map(Device::clique);
        let first = domains.next();
        let is_one_domain = domains.all(|other| Some(&other) == first.as_ref());
        Self {
            cables,
            nvlink_domain: if is_one_domain { first } else { None },
        }
    }

    pub fn is_empty(&self) -> bool {
        self.cables.is_empty() && self.nvlink_domain.is_none()
    }

    /// The name that a node gives its own leaves. A live node has none while a link is up and its
    /// switch is yet to be heard, since the name would then change.
    pub fn leaf_group_of(inventory: &Inventory) -> Option<String> {
        let cables = Self::of(inventory).cables;
        let is_waiting = !inventory.node.recorded
            && compute_nics(&inventory.devices)
                .into_iter()
                .flat_map(Device::ports)
                .any(|port| port.active == Some(true) && port.neighbour.is_none());
        if cables.is_empty() || is_waiting {
            return None;
        }
        Some(leaf_group_name(cables.iter().map(Cable::switch)))
    }
}

impl Cable {
    pub(super) fn switch(&self) -> &str {
        &self.neighbour.switch
    }
}

/// A name that depends only on the set of the switches' ids. Sites keep it in Slurm's files and in
/// labels, so every release must compute the same one.
pub(super) fn leaf_group_name<'a>(switches: impl Iterator<Item = &'a str>) -> String {
    let ids = switches.sorted().dedup().join("\n");
    format!("leaf-{}", Digest::new(ids.as_bytes()))
}

/// The NICs that carry the jobs' traffic: the like ones that are beside the accelerators, or else
/// the largest set of like ones. A storage NIC's switch says nothing of which nodes are near.
fn compute_nics(devices: &[Device]) -> Vec<&Device> {
    let alike = devices
        .iter()
        .filter(|device| device.is_physical() && !device.is_set_aside())
        .filter(|device| device.form != Some(DeviceForm::Storage))
        .filter(|device| device.ports().iter().any(is_cabled))
        .into_group_map_by(|nic| {
            let fabric = nic.fabric();
            let is_beside = is_beside_accelerator(nic, devices);
            (
                is_beside,
                fabric,
                has_second_function(nic, devices),
                nic.pci_id,
            )
        });

    let best = alike
        .into_iter()
        .max_by_key(|((is_beside, fabric, is_dual, _), nics)| {
            // Each port of a card with two is a device of its own.
            let cards = if *is_dual {
                nics.len().div_ceil(2)
            } else {
                nics.len()
            };
            (
                *is_beside,
                cards,
                !is_ethernet(*fabric),
                !is_dual,
                Reverse(nics[0].id.clone()),
            )
        });
    best.map(|(_, nics)| nics).unwrap_or_default()
}

fn is_cabled(port: &Port) -> bool {
    port.active == Some(true) || port.neighbour.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{demo, scan};

    /// An h100 whose NIC number N is cabled to the switch N.
    fn cabled() -> Inventory {
        let mut inventory = scan(&demo::tree("h100").unwrap().into(), None);
        for (number, nic) in inventory
            .devices
            .iter_mut()
            .flat_map(|device| &mut device.nic)
            .enumerate()
        {
            nic.ports[0].neighbour = Neighbour::new(&number.to_string(), None, None);
        }
        inventory
    }

    #[test]
    fn the_name_depends_on_the_set_of_switches_alone() {
        let name = leaf_group_name(["b", "a", "b"].into_iter());
        assert_eq!(name, "leaf-e5beb1190415e670");
        assert_ne!(name, leaf_group_name(["ab"].into_iter()));
    }

    #[test]
    fn a_nic_that_is_beside_no_accelerator_is_no_rail() {
        let mut inventory = cabled();
        assert_eq!(Cabling::of(&inventory).cables.len(), 8);

        inventory.devices[15].pci_path = Some("pci0000:f0/0000:f0:01.0/0000:f1:00.0".to_owned());
        let cables = Cabling::of(&inventory).cables;
        assert_eq!(cables.iter().map(Cable::switch).join(""), "0123456");
    }

    #[test]
    fn a_storage_nic_beside_an_accelerator_is_no_rail() {
        let mut inventory = cabled();
        inventory.devices[15].form = Some(DeviceForm::Storage);
        assert_eq!(Cabling::of(&inventory).cables.len(), 7);
    }

    #[test]
    fn a_live_node_names_its_leaves_only_once_every_link_has_its_neighbour() {
        let mut inventory = cabled();
        inventory.node.recorded = false;
        assert!(Cabling::leaf_group_of(&inventory).is_some());

        inventory.devices[8].nic.as_mut().unwrap().ports[0].neighbour = None;
        assert_eq!(Cabling::leaf_group_of(&inventory), None);
    }
}
