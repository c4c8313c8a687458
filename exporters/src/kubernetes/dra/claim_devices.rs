//! Checks the devices that the scheduler has allocated to a claim, and works out what a container
//! gets for them. This module does no I/O.

use std::collections::{BTreeSet, HashMap};

use devagent_catalog::{Device, DeviceId, Family, HealthState, Held, HolderKind, Inventory, Owner};
use itertools::Itertools;
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult as AllocatedDevice;

use crate::kubernetes::dra::attributes;
use crate::kubernetes::dra::claim_error::ClaimError;
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::{dra_name, grouping_rule};
use crate::kubernetes::source::View;
use crate::shared::bundle::Bundle;
use crate::shared::domain::DOMAIN;

/// The request's name as a container gives it, which is without the alternative that was chosen.
pub(super) fn request_name(allocated: &AllocatedDevice) -> &str {
    allocated.request.split('/').next().unwrap_or_default()
}

pub(super) fn is_admin_access(allocated: &AllocatedDevice) -> bool {
    allocated.admin_access == Some(true)
}

/// Refuses a device that is not Kubernetes' to give, unless one of the claim's own `pods` has it
/// already. `plugin_tokens` are what the device plugin has given out beside the driver.
pub(super) fn check_free(
    allocated: &[AllocatedDevice],
    pods: &[String],
    plugin_tokens: &[PodAllocation],
    view: &View,
) -> Result<(), ClaimError> {
    for entry in allocated {
        let device = find_device(entry, &view.inventory)?;
        if !is_admin_access(entry)
            && let Some(token) = plugin_tokens.iter().find(|token| token.is_for(device))
            && !pods.contains(&token.pod)
        {
            return Err(ClaimError::TakenFromPlugin {
                device: device.name.clone(),
                pod: token.pod.clone(),
            });
        }

        let holders = view.occupancy.holders(&device.id);
        if holders
            .iter()
            .any(|holder| holder.kind == HolderKind::Pod && pods.contains(&holder.id))
        {
            continue;
        }

        if !device.serves(Owner::Kubernetes) {
            return Err(ClaimError::OtherOwner {
                device: device.name.clone(),
                owner: device.policy.owner,
            });
        }
        if let Some(obstacle) = view.occupancy.obstacles(device, Owner::Kubernetes).first() {
            return Err(ClaimError::Occupied {
                device: device.name.clone(),
                obstacle: obstacle.to_string(),
            });
        }
    }
    Ok(())
}

/// The files for one request's devices. The variables also cover those of the container's other
/// devices that are of the same families.
pub(super) fn bundle(
    of_request: &[AllocatedDevice],
    of_container: &[AllocatedDevice],
    view: &View,
) -> Result<Bundle, ClaimError> {
    let inventory = &*view.inventory;
    let own = held_devices(of_request, inventory)?;
    check_one_slot_each(&own, of_request)?;

    let mut together = held_devices(of_container, inventory)?;
    together.retain(|held| {
        own.iter()
            .any(|other| other.device.family == held.device.family)
    });
    // Another pod may use the request by itself, so it is refused only if both sets break the
    // grouping rule.
    if check_grouping(&together).is_err() {
        check_grouping(&own)?;
    }

    let mut bundle = Bundle::for_pod(inventory, &own, &view.settings);
    bundle.env = Bundle::for_pod(inventory, &together, &view.settings).env;
    Ok(bundle)
}

/// Each family, once for each request that has a device of it.
pub(super) fn families_by_request(
    allocated: &[AllocatedDevice],
    inventory: &Inventory,
) -> Vec<Family> {
    let mut pairs = Vec::new();
    for entry in allocated {
        // A device that is absent is refused later.
        if let Ok(device) = find_device(entry, inventory) {
            pairs.push((request_name(entry), device.family));
        }
    }
    pairs
        .into_iter()
        .unique()
        .map(|(_, family)| family)
        .collect()
}

/// Only an absent device is refused. A fault or a cordon does not stop a pod that already has the
/// device from starting again.
fn find_device<'a>(
    allocated: &AllocatedDevice,
    inventory: &'a Inventory,
) -> Result<&'a Device, ClaimError> {
    let id = dra_name::device_id(&allocated.device);
    let Some(device) = inventory
        .devices
        .iter()
        .find(|device| device.id.as_str() == id)
    else {
        return Err(ClaimError::UnknownDevice(id.to_owned()));
    };

    let health = device.health();
    if matches!(health.state, HealthState::Missing | HealthState::Incomplete) {
        return Err(ClaimError::Absent {
            device: device.name.clone(),
            state: health.state,
            reason: health.reason.clone().unwrap_or_default(),
        });
    }
    Ok(device)
}

/// The allocated devices and their units, in the inventory's order.
fn held_devices<'a>(
    allocated: &[AllocatedDevice],
    inventory: &'a Inventory,
) -> Result<Vec<Held<'a>>, ClaimError> {
    let mut units_by_device = HashMap::<&DeviceId, BTreeSet<Option<u32>>>::new();
    for entry in allocated {
        let device = find_device(entry, inventory)?;
        let units = units_by_device.entry(&device.id).or_default();
        units.insert(dra_name::unit(&entry.device));
    }

    let mut held = Vec::new();
    for device in &inventory.devices {
        if let Some(units) = units_by_device.get(&device.id) {
            // If any of a device's entries is not a unit, the whole device is held.
            let units = units.iter().copied().collect();
            held.push(Held { device, units });
        }
    }
    Ok(held)
}

/// Refuses a request that has got two slots of one device in place of two devices.
fn check_one_slot_each(
    held: &[Held<'_>],
    of_request: &[AllocatedDevice],
) -> Result<(), ClaimError> {
    for Held { device, units } in held {
        if units.is_some() {
            continue;
        }

        let slots = of_request
            .iter()
            .filter(|entry| !is_admin_access(entry))
            .filter(|entry| dra_name::device_id(&entry.device) == device.id.as_str());
        if slots.count() > 1 {
            return Err(ClaimError::SameDevice(device.name.clone()));
        }
    }
    Ok(())
}

fn check_grouping(held: &[Held<'_>]) -> Result<(), ClaimError> {
    let accelerators = held
        .iter()
        .filter(|held| !held.device.is_nic())
        .cloned()
        .collect_vec();
    match grouping_rule::violation(&accelerators) {
        Some(rule) => Err(ClaimError::BrokenRule {
            rule,
            advice: grouping_advice(&accelerators),
        }),
        None => Ok(()),
    }
}

/// Names the constraint that makes the scheduler choose a valid set. A set that breaks a rule is
/// never empty.
fn grouping_advice(held: &[Held<'_>]) -> String {
    let units: usize = held
        .iter()
        .filter_map(|held| held.units.as_ref())
        .map(Vec::len)
        .sum();
    let (prefix, count, sample_unit) = if units > 0 {
        ("cores", units, Some(0))
    } else {
        ("group", held.len(), None)
    };

    let attribute = format!("{prefix}{count}");
    if attributes::groups(held[0].device, sample_unit).contains_key(&attribute) {
        format!(
            "use a claim with the constraint `matchAttribute: {DOMAIN}/{attribute}`, as in the \
             chart's templates"
        )
    } else {
        format!(
            "ask for a count that works, with the constraint `matchAttribute: \
             {DOMAIN}/{prefix}COUNT`"
        )
    }
}
