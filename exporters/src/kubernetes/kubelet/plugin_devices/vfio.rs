//! Offers KubeVirt the devices that are bound to vfio, where the config names them.
//!
//! Whoever opens an IOMMU group has all of its devices, so a token is a group. Its id is that of
//! the group's first device, so a pod's hold is still seen if that device gets another driver.

use std::collections::BTreeMap;

use devagent_catalog::{Device, HealthState, Inventory, Owner, VfioGroup};
use itertools::Itertools;

use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::plugin_devices::groups;
use crate::kubernetes::kubelet::plugin_devices::token::Token;
use crate::kubernetes::source::{PodHold, PodReport, View};
use crate::shared::bundle::Bundle;

/// The devices of one IOMMU group that the config offers under one name.
struct Group<'a> {
    resource: &'a str,
    iommu: &'a VfioGroup,
    /// The index of the first device in the inventory.
    first: usize,
    devices: Vec<&'a Device>,
}

impl Group<'_> {
    /// Whether the allocation is this group's token. KubeVirt's own plugin names a group by its
    /// number, and others by a device's address.
    fn is_named_by(&self, allocation: &PodAllocation) -> bool {
        if allocation.resource != self.resource {
            return false;
        }
        let mut addresses = self.iommu.members.iter();
        allocation.id == self.iommu.number.to_string()
            || addresses.any(|address| address.to_string() == allocation.id)
            || self.devices.iter().any(|device| allocation.is_for(device))
    }
}

/// The tokens of each resource for virtual machines. The report gains their holds, and the reasons
/// why devices are withheld.
pub(super) fn resources(view: &View, report: &mut PodReport) -> BTreeMap<String, Vec<Token>> {
    let groups = find_groups(view, report);

    let mut resources = BTreeMap::<String, Vec<Token>>::new();
    for group in &groups {
        let obstacle = obstacle_in_devices(view, group)
            .or_else(|| obstacle_in_pods(view, group, &groups, report));
        if let Some(obstacle) = &obstacle {
            for device in &group.devices {
                withhold(report, device, group.resource, obstacle);
            }
        }

        let id = match report_holds(group, report) {
            Some(held_id) => held_id,
            None => group.devices[0].id.to_string(),
        };
        let mut token = Token::new(id, group.first);
        token.is_offered = obstacle.is_none()
            && group
                .devices
                .iter()
                .all(|device| is_available(view, device));
        let tokens = resources.entry(group.resource.to_owned()).or_default();
        tokens.push(token);
    }
    resources
}

fn find_groups<'a>(view: &'a View, report: &mut PodReport) -> Vec<Group<'a>> {
    let settings = &view.settings.kubernetes;
    let mut groups: Vec<Group<'a>> = Vec::new();
    for (index, device) in view.inventory.devices.iter().enumerate() {
        let Some(resource) = settings.vfio_resource(device, &view.inventory) else {
            continue;
        };
        if device.serves(Owner::Kubernetes) {
            let named = (device.id.clone(), resource.to_owned());
            report.vfio_resources.push(named);
        }
        if is_for_containers(view, resource) {
            let obstacle = "containers ask for that name, so choose another in `kubernetes.vfio`";
            withhold(report, device, resource, obstacle);
            continue;
        }
        let Some(iommu) = &device.vfio_group else {
            let obstacle = "it is in no IOMMU group; turn the IOMMU on";
            withhold(report, device, resource, obstacle);
            continue;
        };

        let known = groups
            .iter_mut()
            .find(|group| group.iommu.number == iommu.number && group.resource == resource);
        match known {
            Some(group) => group.devices.push(device),
            None => groups.push(Group {
                resource,
                iommu,
                first: index,
                devices: vec![device],
            }),
        }
    }
    groups
}

fn is_for_containers(view: &View, resource: &str) -> bool {
    let settings = &view.settings.kubernetes;
    let mut of_devices = view
        .inventory
        .devices
        .iter()
        .flat_map(|device| settings.possible_resources(device));
    groups::is_resource(resource)
        || settings.pools.iter().any(|pool| pool.name.0 == resource)
        || of_devices.any(|name| name == resource)
}

/// A device that another owner has is no concern of Kubernetes, and needs no reason.
fn withhold(report: &mut PodReport, device: &Device, resource: &str, obstacle: &str) {
    if device.serves(Owner::Kubernetes) {
        let why = format!("{resource} is withheld: {obstacle}");
        report.withheld.push((device.id.clone(), why));
    }
}

/// Reports that each pod with the group's token holds all of its devices, and returns the id under
/// which the token is held.
fn report_holds(group: &Group<'_>, report: &mut PodReport) -> Option<String> {
    let mut held_id = None;
    for allocation in &report.allocations {
        if !group.is_named_by(allocation) {
            continue;
        }
        held_id = Some(allocation.id.clone());
        for device in &group.devices {
            report.holds.push(PodHold {
                pod: allocation.pod.clone(),
                container: Some(allocation.container.clone()).filter(|name| !name.is_empty()),
                device: device.id.clone(),
                units: None,
                shared: false,
            });
        }
    }
    held_id
}

/// A device that is bound to vfio is `incomplete`, unless it is cordoned, missing or faulty.
fn is_available(view: &View, device: &Device) -> bool {
    device.health().state == HealthState::Incomplete
        && device.faults().is_empty()
        && device.serves(Owner::Kubernetes)
        && view.occupancy.is_free_for(device, Owner::Kubernetes)
}

/// The inventory's devices that are in this group, with the partitions that its cards once had.
pub(super) fn members<'a>(inventory: &'a Inventory, iommu: &VfioGroup) -> Vec<&'a Device> {
    inventory
        .devices
        .iter()
        .filter(|device| device.pci.is_some_and(|pci| iommu.members.contains(&pci)))
        .collect()
}

fn obstacle_in_devices(view: &View, group: &Group<'_>) -> Option<String> {
    if view.settings.kubernetes.is_dra {
        return Some("only the device plugin offers devices to virtual machines".to_owned());
    }
    if let Some(obstacle) = &group.iommu.obstacle {
        return Some(obstacle.clone());
    }

    let number = group.iommu.number;
    for member in members(&view.inventory, group.iommu) {
        let is_in_the_way = if group.devices.iter().any(|device| device.id == member.id) {
            group.devices.len() > 1 && !is_available(view, member)
        } else {
            member.health().state != HealthState::Missing
                || !view.occupancy.is_free_for(member, Owner::Kubernetes)
        };
        if is_in_the_way {
            return Some(format!(
                "IOMMU group {number} has {}, which cannot be offered under that name",
                member.name
            ));
        }
    }
    None
}

/// Finds a pod that has, or may have, one of the group's devices in a way that the kubelet does not
/// see as this token.
fn obstacle_in_pods(
    view: &View,
    group: &Group<'_>,
    all_groups: &[Group<'_>],
    report: &PodReport,
) -> Option<String> {
    let devices = &view.inventory.devices;
    let members = members(&view.inventory, group.iommu);

    for allocation in &report.allocations {
        if group.is_named_by(allocation) {
            continue;
        }
        let has_member = members.iter().any(|member| {
            allocation.is_for(member)
                || member
                    .pci
                    .is_some_and(|pci| pci.to_string() == allocation.id)
        });
        let is_unknown = allocation.resource == group.resource
            && !all_groups.iter().any(|other| other.is_named_by(allocation))
            && !devices.iter().any(|device| allocation.is_for(device));
        if has_member || is_unknown {
            return Some(format!(
                "pod {} holds {} under the id {:?}",
                allocation.pod, allocation.resource, allocation.id
            ));
        }
    }

    let (_, pod) = report
        .possible_holds
        .iter()
        .find(|(id, _)| members.iter().any(|member| member.id == *id))?;
    Some(format!(
        "pod {pod} may hold it, under an id that devagent does not know"
    ))
}

/// What KubeVirt's launcher needs, given the first device of each group. It takes one address from
/// the variable for each device that the virtual machine has asked for.
pub(super) fn bundle(resource: &str, devices: &[&Device]) -> Bundle {
    let groups = devices
        .iter()
        .filter_map(|device| device.vfio_group.as_ref());
    let addresses = devices.iter().filter_map(|device| device.pci).join(",");
    Bundle {
        nodes: groups.flat_map(VfioGroup::files).unique().collect(),
        env: BTreeMap::from([(variable_name(resource), addresses)]),
        ..Bundle::default()
    }
}

/// KubeVirt leaves a hyphen as it is.
fn variable_name(resource: &str) -> String {
    let name = resource.to_ascii_uppercase().replace(['/', '.'], "_");
    format!("PCI_RESOURCE_{name}")
}
