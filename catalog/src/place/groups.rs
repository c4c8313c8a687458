//! Finds the groups of devices that are worth keeping whole for a later, larger request.

use std::collections::HashMap;

use itertools::Itertools;

use crate::model::device::{Device, Peer};
use crate::model::family::Grouping;
use crate::model::pci::PciAddress;
use crate::place::attempt::{Attempt, Index};

/// What the devices of a group have in common.
#[derive(PartialEq, Eq, Hash)]
enum GroupKey<'a> {
    /// One of the aligned groups of this size, which are numbered from 0.
    Aligned {
        size: u32,
        ordinal: u32,
    },
    Card(PciAddress),
    /// Devices with direct links, named by the lowest address that the links reach.
    Linked(PciAddress),
    /// The PCI path of a bridge above the devices.
    Bridge(&'a str),
    NumaNode(u32),
}

impl Attempt<'_, '_> {
    /// The distinct groups of two or more devices that nobody uses.
    pub(super) fn free_groups(&self, pool: &[Index]) -> Vec<Vec<Index>> {
        let mut groups: HashMap<GroupKey<'_>, Vec<Index>> = HashMap::new();
        for &index in pool {
            for key in group_keys(self.device(index)) {
                groups.entry(key).or_default().push(index);
            }
        }

        groups
            .into_values()
            .filter(|group| group.len() > 1 && group.iter().all(|&index| self.is_idle(index)))
            .sorted()
            .dedup()
            .collect()
    }

    fn is_idle(&self, index: Index) -> bool {
        self.is_free(index) && self.offers[index].load == 0
    }
}

/// The groups that a device is in. Where its family has aligned groups, only those count.
fn group_keys(device: &Device) -> Vec<GroupKey<'_>> {
    if let Grouping::Aligned(sizes) | Grouping::PreferAligned(sizes) = device.grouping()
        && let Some(position) = device.position()
    {
        return sizes
            .iter()
            .map(|&size| GroupKey::Aligned {
                size,
                ordinal: position / size,
            })
            .collect();
    }

    let mut keys = Vec::new();
    if let Some(path) = &device.pci_path {
        for (end, _) in path.match_indices('/') {
            keys.push(GroupKey::Bridge(&path[..end]));
        }
    }
    if let Some(address) = device.pci {
        keys.push(GroupKey::Card(address));
    }
    if let Some(address) = lowest_linked_address(device) {
        keys.push(GroupKey::Linked(address));
    }
    if let Some(node) = device.numa_node {
        keys.push(GroupKey::NumaNode(node));
    }
    keys
}

/// The lowest address of the device itself and of those that it has links to.
fn lowest_linked_address(device: &Device) -> Option<PciAddress> {
    let mut lowest = device.pci;
    for link in &device.links {
        if let Peer::Pci(address) = link.to
            && lowest.is_none_or(|lowest| address < lowest)
        {
            lowest = Some(address);
        }
    }
    lowest
}
