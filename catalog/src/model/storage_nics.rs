//! Which InfiniBand NICs are for storage, and cannot reach the NICs that a job has on other nodes.
//!
//! A subnet alone does not tell, since rails and planes may each be one.

use itertools::Itertools;

use crate::model::device::Device;
use crate::model::form::DeviceForm;
use crate::model::nic::{Fabric, Nic};
use crate::model::nic_role::{NicRole, pcie_switch};

/// Gives the storage NICs their form, and takes it from any other.
pub(crate) fn mark(devices: &mut [Device]) {
    let storage = find(devices);
    for (index, device) in devices.iter_mut().enumerate() {
        if storage.contains(&index) {
            device.form = Some(DeviceForm::Storage);
        } else if device.form == Some(DeviceForm::Storage) {
            device.form = None;
        }
    }
}

fn find(all: &[Device]) -> Vec<usize> {
    if all.iter().flat_map(subnets).all_equal() {
        return Vec::new();
    }

    let for_jobs = nics_for_jobs(all);
    all.iter()
        .positions(|nic| is_infiniband(nic) && is_for_storage(nic, &for_jobs, all))
        .collect()
}

fn is_infiniband(device: &Device) -> bool {
    let fabric = device.fabric();
    fabric == Some(Fabric::InfiniBand) && device.is_physical() && !device.is_set_aside()
}

fn subnets(device: &Device) -> impl Iterator<Item = &str> {
    let ports = device.nic.iter().flat_map(|nic| &nic.ports);
    ports.filter_map(|port| port.settings.subnet.as_deref())
}

fn share_subnet(a: &Device, b: &Device) -> bool {
    subnets(a).any(|subnet| subnets(b).contains(subnet))
}

fn has_known_subnet(nic: &Device) -> bool {
    subnets(nic).next().is_some()
}

/// How likely a set of like NICs is to carry the jobs' traffic. It is compared field by field.
#[derive(PartialEq, PartialOrd)]
struct Claim {
    is_beside_accelerator: bool,
    total_gbps: f64,
    fastest_gbps: f64,
}

/// The like NICs that have the best claim. Of two sets with the same claim, both count.
fn nics_for_jobs(all: &[Device]) -> Vec<&Device> {
    // The board is left out, since a spare part may have another.
    let nics = all.iter().filter(|device| is_infiniband(device));
    let sets = nics.into_group_map_by(|nic| {
        let role = NicRole::of(nic, all);
        (
            role.is_beside_accelerator,
            role.has_second_function,
            nic.pci_id,
        )
    });

    let mut best = None;
    let mut for_jobs = Vec::new();
    for ((is_beside_accelerator, ..), set) in sets {
        let rates = set.iter().filter_map(|nic| nic.nic.as_ref());
        let fastest_gbps = rates.filter_map(Nic::rate_gbps).fold(0.0, f64::max);
        let claim = Some(Claim {
            is_beside_accelerator,
            total_gbps: fastest_gbps * set.len() as f64,
            fastest_gbps,
        });

        if claim > best {
            (best, for_jobs) = (claim, set);
        } else if claim == best {
            for_jobs.extend(set);
        }
    }
    for_jobs
}

fn is_for_storage(nic: &Device, for_jobs: &[&Device], all: &[Device]) -> bool {
    if !has_known_subnet(nic) {
        return false;
    }
    let (fellows, others): (Vec<&Device>, Vec<&Device>) = for_jobs
        .iter()
        .copied()
        .partition(|other| share_subnet(nic, other));

    // An accelerator's only NIC is its rail, whatever the subnet.
    if NicRole::of(nic, all).is_beside_accelerator
        && !others
            .iter()
            .any(|other| pcie_switch(other) == pcie_switch(nic))
    {
        return false;
    }

    let largest_subnet = others
        .iter()
        .flat_map(|other| subnets(other).unique())
        .counts()
        .into_values()
        .max()
        .unwrap_or(0);
    if fellows.is_empty() {
        return largest_subnet > 0;
    }

    // It may be just like the jobs' NICs. Planes are of one size, even with some links down.
    let unknown = others.iter().filter(|other| !has_known_subnet(other));
    2 * (fellows.len() + unknown.count()) <= largest_subnet
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::inventory_of;

    /// The storage NICs of an H100 node. Each of its eight NICs and then each further one is on the
    /// subnet that its letter names, or on an unknown one for a `?`. `place` moves a further one.
    fn storage_of(subnets: &str, place: fn(&mut Device)) -> Vec<usize> {
        let mut devices = inventory_of("h100").devices;
        for number in 8..subnets.len() {
            let mut nic = devices[number].clone();
            nic.pci = Some(format!("0001:{number:02x}:00.0").parse().unwrap());
            place(&mut nic);
            devices.push(nic);
        }
        for (device, subnet) in devices[8..].iter_mut().zip(subnets.chars()) {
            let port = &mut device.nic.as_mut().unwrap().ports[0];
            port.settings.subnet = (subnet != '?').then(|| subnet.to_string());
        }
        find(&devices).iter().map(|index| index - 8).collect()
    }

    fn apart(nic: &mut Device) {
        nic.pci_path = Some("pci0001:00/0001:00:01.0/0001:01:00.0".to_owned());
    }

    fn beside_gpu(_nic: &mut Device) {}

    #[test]
    fn a_further_nic_on_a_subnet_of_its_own_is_for_storage() {
        assert_eq!(storage_of("aaaaaaaass", apart), [8, 9]);
        assert_eq!(storage_of("abcdefghs", apart), [8]);
        assert_eq!(storage_of("aaa?aaaas", apart), [8]);
        assert_eq!(storage_of("aaaaaaaas", beside_gpu), [8]);
    }

    #[test]
    fn rails_planes_and_unknown_subnets_split_nothing() {
        for subnets in ["abcdefgh", "aaaabbbb", "aaaaaaab", "aaaaaaaa?", "????????s"] {
            assert!(storage_of(subnets, apart).is_empty(), "{subnets}");
        }
        for planes in ["aaaaaaaabbbbbbbb", "aaaaaaaabbb?????"] {
            assert!(storage_of(planes, beside_gpu).is_empty(), "{planes}");
        }
    }
}
