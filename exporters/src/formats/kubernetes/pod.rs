//! `pod`: the `resources` and `nodeSelector` of a job that takes a whole node of this type.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::Owner;
use itertools::Itertools;
use serde_json::json;

use crate::quote;
use crate::render::{RenderContext, RenderError};
use crate::shared::labels::{self, INSTANCE_TYPE};
use crate::shared::resources::Division;

pub(crate) fn render(context: &mut RenderContext<'_>) -> Result<String, RenderError> {
    let node = &context.subject.inventory.node;
    let settings = &context.settings.kubernetes;
    let (cpus, memory) = node
        .cpus
        .zip(node.memory_bytes)
        .ok_or_else(|| RenderError("the node's CPUs or memory are unknown".to_owned()))?;
    let mut millicpu = u64::from(cpus) * 1000;
    let mut bytes = memory;
    match context.options.allocatable {
        Some(allocatable) => {
            millicpu = millicpu.min(allocatable.millicpu);
            bytes = bytes.min(allocatable.memory_bytes);
        }
        None => context.warnings.push(
            "the node's allocatable resources could not be read, so the reserve may be too small for this pod to fit"
                .to_owned(),
        ),
    }

    let mut devices = context.usable_by_count().into_iter().map(|held| held.device).collect_vec();
    // Without an agent that serves Kubernetes, devices are local.
    let owner = if devices.iter().any(|device| device.policy.dedicated && device.policy.owner == Owner::Kubernetes) {
        Owner::Kubernetes
    } else {
        Owner::Local
    };
    devices.retain(|device| device.serves(owner));
    let served = context.subject.inventory.devices.iter().filter(|device| device.serves(owner)).collect_vec();
    let mut counts: BTreeMap<String, u32> = BTreeMap::new();
    let mut classes = BTreeSet::new();
    for device in &devices {
        if settings.is_dra {
            classes.insert(settings.device_class(device));
            continue;
        }
        if let Some(pool) = settings.pool_of(device, context.subject.inventory) {
            counts.insert(pool.name.0.clone(), 1);
            continue;
        }
        *counts.entry(settings.resource(device, &served)).or_default() += match settings.division(device) {
            Division::Units(units) => units,
            // One slot of a shared NIC gives the NIC, and other pods keep theirs.
            Division::Slots(_) if device.is_nic() => 1,
            Division::Slots(slots) => slots,
        };
    }
    let amounts = |millicpu: u64, megabytes: u64| {
        let devices = counts.iter().map(|(name, count)| (name.clone(), count.to_string()));
        BTreeMap::from_iter(
            devices.chain([("cpu".to_owned(), format!("{millicpu}m")), ("memory".to_owned(), format!("{megabytes}M"))]),
        )
    };
    let megabytes = bytes / 1_000_000;
    let requests = amounts(
        millicpu.saturating_sub(settings.reserve_millicpu),
        megabytes.saturating_sub(settings.reserve_megabytes),
    );

    let mut selector = labels::of(context.subject.inventory.devices.iter());
    selector.retain(|key, _| {
        devices.iter().any(|device| {
            !device.is_nic() && ["model", "profile"].iter().any(|fact| *key == labels::key(device.kind, fact))
        })
    });
    if let Some(name) = &node.instance_type {
        selector = BTreeMap::from([(INSTANCE_TYPE.to_owned(), quote::label(name))]);
    }
    let mut spec =
        json!({"nodeSelector": selector, "resources": {"limits": amounts(millicpu, megabytes), "requests": requests}});
    if !classes.is_empty() {
        // The chart has these templates.
        spec["resourceClaims"] = classes
            .iter()
            .map(|class| json!({"name": class, "resourceClaimTemplateName": format!("all-{class}")}))
            .collect();
        spec["resources"]["claims"] = classes.iter().map(|class| json!({"name": class})).collect();
    }
    Ok(quote::yaml(&spec))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, rendered};

    #[test]
    fn requests_are_the_limits_less_the_reserve() {
        let pod = rendered(&inventory_of("inf1.6xlarge"), "all", render).unwrap();
        let cpus = pod.lines().filter(|line| line.contains("cpu:")).map(str::trim).collect_vec();
        assert_eq!(cpus, ["cpu: \"24000m\"", "cpu: \"23900m\""]);
        assert_eq!(pod.matches("aws.amazon.com/neuron: \"4\"").count(), 2);
    }
}
