//! `pod`: the `resources` and `nodeSelector` of a job that takes a whole node of this type.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{Device, Inventory, Owner};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::quote;
use crate::render::{RenderContext, RenderError};
use crate::settings::kubernetes::{Allocatable, KubernetesSettings};
use crate::shared::labels::{self, INSTANCE_TYPE};
use crate::shared::resources::Division;

/// The counts for which the Helm chart has a claim template of each class. A claim can have no more
/// devices than the first.
const TEMPLATE_COUNTS: [u32; 6] = [32, 16, 8, 4, 2, 1];

pub(crate) fn render(context: &mut RenderContext<'_>) -> Result<String, RenderError> {
    let inventory = context.subject.inventory;
    let settings = &context.settings.kubernetes;
    let size = node_size(context)?;

    let usable = context.usable_by_count();
    let mut devices = usable.iter().map(|held| held.device).collect_vec();
    let owner = owner_for_pods(&devices);
    devices.retain(|device| device.serves(owner));

    // Under DRA, a pod asks for devices with claims, and not among its limits.
    let counts = if settings.is_dra {
        BTreeMap::new()
    } else {
        device_counts(&devices, owner, inventory, settings)
    };

    let megabytes = size.memory_bytes / 1_000_000;
    let limits = quantities(&counts, size.millicpu, megabytes);
    let requests = quantities(
        &counts,
        size.millicpu.saturating_sub(settings.reserve_millicpu),
        megabytes.saturating_sub(settings.reserve_megabytes),
    );

    let mut spec = json!({
        "nodeSelector": node_selector(inventory, &devices),
        "resources": {"limits": limits, "requests": requests},
    });
    if settings.is_dra && !devices.is_empty() {
        add_claims(&mut spec, &devices, settings);
    }
    Ok(quote::yaml(&spec))
}

/// The CPU and memory that the kubelet leaves to pods or, if that is unknown, all that the node
/// has.
fn node_size(context: &mut RenderContext<'_>) -> Result<Allocatable, RenderError> {
    let node = &context.subject.inventory.node;
    let (Some(cpus), Some(memory_bytes)) = (node.cpus, node.memory_bytes) else {
        return Err(RenderError(
            "the node's CPUs or memory are unknown".to_owned(),
        ));
    };
    let millicpu = u64::from(cpus) * 1000;

    let Some(allocatable) = context.options.allocatable else {
        context.warn(
            "the node's allocatable resources could not be read, so the reserve may be too small \
             for this pod to fit",
        );
        return Ok(Allocatable {
            millicpu,
            memory_bytes,
        });
    };
    Ok(Allocatable {
        millicpu: millicpu.min(allocatable.millicpu),
        memory_bytes: memory_bytes.min(allocatable.memory_bytes),
    })
}

/// The owner whose devices the pod asks for. Without an agent that serves Kubernetes, devices are
/// local.
fn owner_for_pods(devices: &[&Device]) -> Owner {
    let serves_kubernetes = devices
        .iter()
        .any(|device| device.policy.dedicated && device.policy.owner == Owner::Kubernetes);
    if serves_kubernetes {
        Owner::Kubernetes
    } else {
        Owner::Local
    }
}

/// How much of each extended resource a pod must ask for in order to get these devices.
fn device_counts(
    devices: &[&Device],
    owner: Owner,
    inventory: &Inventory,
    settings: &KubernetesSettings,
) -> BTreeMap<String, u32> {
    let served = inventory
        .devices
        .iter()
        .filter(|device| device.serves(owner))
        .collect_vec();

    let mut counts = BTreeMap::new();
    for device in devices {
        if let Some(pool) = settings.pool_of(device, inventory) {
            counts.insert(pool.name.0.clone(), 1);
            continue;
        }

        let count = match settings.division(device) {
            Division::Units(units) => units,
            // One slot of a shared NIC gives the NIC, and other pods keep theirs.
            Division::Slots(_) if device.is_nic() => 1,
            Division::Slots(slots) => slots,
        };
        let resource = settings.resource(device, &served);
        *counts.entry(resource).or_default() += count;
    }
    counts
}

/// The value of `limits` or of `requests`.
fn quantities(
    device_counts: &BTreeMap<String, u32>,
    millicpu: u64,
    megabytes: u64,
) -> BTreeMap<String, String> {
    let mut quantities = BTreeMap::new();
    for (name, count) in device_counts {
        quantities.insert(name.clone(), count.to_string());
    }
    quantities.insert("cpu".to_owned(), format!("{millicpu}m"));
    quantities.insert("memory".to_owned(), format!("{megabytes}M"));
    quantities
}

/// Selects nodes by their instance type or, where there is none, by the model and profile of these
/// accelerators.
fn node_selector(inventory: &Inventory, devices: &[&Device]) -> BTreeMap<String, String> {
    if let Some(instance_type) = &inventory.node.instance_type {
        return BTreeMap::from([(INSTANCE_TYPE.to_owned(), quote::label(instance_type))]);
    }

    let mut wanted_keys = BTreeSet::new();
    for device in devices.iter().filter(|device| !device.is_nic()) {
        wanted_keys.insert(labels::key(device.kind, "model"));
        wanted_keys.insert(labels::key(device.kind, "profile"));
    }

    let mut selector = labels::own(&inventory.devices.iter().collect_vec());
    selector.retain(|key, _| wanted_keys.contains(key));
    selector
}

/// Claims the devices of each DeviceClass by count, with the templates that the Helm chart has.
/// Kueue admits no claim for all devices of a class.
fn add_claims(spec: &mut Value, devices: &[&Device], settings: &KubernetesSettings) {
    let mut counts = BTreeMap::<String, u32>::new();
    for device in devices {
        let count = match settings.division(device) {
            Division::Units(units) => units,
            Division::Slots(_) => 1,
        };
        *counts.entry(settings.device_class(device)).or_default() += count;
    }

    let mut claims = Vec::new();
    let mut uses = Vec::new();
    for (class, count) in counts {
        for (number, size) in template_counts(count).into_iter().enumerate() {
            let name = match number {
                0 => class.clone(),
                _ => format!("{class}-part{}", number + 1),
            };
            let template = format!("{class}-{size}");
            claims.push(json!({"name": name, "resourceClaimTemplateName": template}));
            uses.push(json!({"name": name}));
        }
    }
    spec["resourceClaims"] = claims.into();
    spec["resources"]["claims"] = uses.into();
}

/// The fewest templates that add up to `count`. The largest comes first, so that it finds an
/// aligned group.
fn template_counts(mut count: u32) -> Vec<u32> {
    let mut sizes = Vec::new();
    for size in TEMPLATE_COUNTS {
        while count >= size {
            sizes.push(size);
            count -= size;
        }
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, rendered};

    #[test]
    fn no_claim_has_more_than_32_devices() {
        assert_eq!(template_counts(8), [8]);
        assert_eq!(template_counts(7), [4, 2, 1]);
        assert_eq!(template_counts(56), [32, 16, 8]);
        assert_eq!(template_counts(128), [32; 4]);
    }

    #[test]
    fn requests_are_the_limits_less_the_reserve() {
        let pod = rendered(&inventory_of("inf1.6xlarge"), "all", render).unwrap();
        let cpus = pod
            .lines()
            .filter(|line| line.contains("cpu:"))
            .map(str::trim)
            .collect_vec();
        assert_eq!(cpus, ["cpu: \"24000m\"", "cpu: \"23900m\""]);
        assert_eq!(pod.matches("aws.amazon.com/neuron: \"4\"").count(), 2);
    }
}
