//! The labels that describe a node.

use std::collections::BTreeMap;

use devagent_catalog::fleet::Cabling;
use devagent_catalog::{Device, HealthState, HolderKind, Inventory, Kind, vendor_labels};
use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::quote;
use crate::settings::kubernetes::{KubernetesSettings, PartitionStrategy, is_key, is_label};
use crate::shared::domain::DOMAIN;
use crate::shared::grouping;

pub(crate) const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

/// The labels that say which nodes are near each other. Both are stable.
const LEAF_GROUP: &str = "devagent.io/leaf-group";
const NVLINK_DOMAIN: &str = "devagent.io/nvlink-domain";

/// The value of a fact in which the devices of a kind differ.
const MIXED: &str = "mixed";

/// The facts that a pod may require of its node. See [`keep_stable`].
const STABLE_FACTS: [&str; 9] = [
    "vendor",
    "model",
    "card",
    "architecture",
    "compute-capability",
    "memory",
    "cores",
    "fabric",
    "largest-free-group",
];
const STABLE_VENDOR_LABELS: [&str; 15] = [
    "nvidia.com/gpu.present",
    "nvidia.com/gpu.product",
    "nvidia.com/gpu.family",
    "nvidia.com/gpu.compute.major",
    "nvidia.com/gpu.compute.minor",
    "nvidia.com/gpu.memory",
    "nvidia.com/gpu.machine",
    "nvidia.com/mig.capable",
    "nvidia.com/mig.strategy",
    "amd.com/gpu.product-name",
    "amd.com/gpu.device-id",
    "amd.com/gpu.family",
    "amd.com/gpu.vram",
    "habana.ai/device.name",
    "habana.ai/device.id",
];

type Labels = BTreeMap<String, String>;

/// devagent's labels for these devices of an inventory, and the vendors' labels if the config asks
/// for them.
pub(crate) fn all(
    inventory: &Inventory,
    devices: &[&Device],
    settings: &KubernetesSettings,
) -> Labels {
    let mut labels = own(devices);
    add_place(&mut labels, inventory);
    if !settings.vendor_labels {
        return labels;
    }

    let counted = without_lesser(devices);
    let is_single = settings.mig_strategy == PartitionStrategy::Single;
    let of_vendors = vendor_labels(&inventory.node, &counted, is_single, &|device| {
        settings.counts_as_card(device, &counted)
    });
    for (key, mut value) in of_vendors {
        if !is_label(&value) {
            value = quote::label(&value);
        }
        if is_key(&key) && !value.is_empty() {
            labels.insert(key, value);
        }
    }
    labels
}

/// devagent's labels for each kind of device. The counts are of usable devices. An unhealthy device
/// still contributes to the other labels, so that a fault does not change the node's type.
pub(crate) fn own(devices: &[&Device]) -> Labels {
    let by_kind = without_lesser(devices)
        .into_iter()
        .into_group_map_by(|device| device.kind);

    let mut labels = Labels::new();
    for (kind, mut devices) in by_kind {
        let installed = devices.iter().filter(|device| device.is_physical()).count();
        if installed > 0 {
            labels.insert(key(kind, "installed"), installed.to_string());
        }

        devices.retain(|device| {
            device.sysfs.is_some() && device.health().state != HealthState::Missing
        });
        // Many NICs have no cable on purpose, and are no part of what the node offers.
        if devices
            .iter()
            .any(|device| device.is_nic() && device.usable())
        {
            devices.retain(|device| device.usable());
        }
        if !devices.is_empty() {
            add_profile_counts(&mut labels, kind, &devices);
            add_facts(&mut labels, kind, &devices);
        }
    }
    labels
}

fn add_place(labels: &mut Labels, inventory: &Inventory) {
    let place = [
        (LEAF_GROUP, Cabling::leaf_group_of(inventory)),
        (NVLINK_DOMAIN, Cabling::of(inventory).nvlink_domain),
    ];
    for (key, value) in place {
        let value = quote::label(&value.unwrap_or_default());
        if !value.is_empty() {
            labels.insert(key.to_owned(), value);
        }
    }
}

fn is_place(label: &str) -> bool {
    [LEAF_GROUP, NVLINK_DOMAIN].contains(&label)
}

/// Leaves out the lesser devices that are beside a real card.
fn without_lesser<'a>(devices: &[&'a Device]) -> Vec<&'a Device> {
    devices
        .iter()
        .copied()
        .filter(|device| !device.is_passed_over(devices.iter().copied()))
        .collect()
}

/// Adds the number of usable partitions of each profile.
fn add_profile_counts(labels: &mut Labels, kind: Kind, devices: &[&Device]) {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for device in devices {
        let Some(profile) = profile(device) else {
            continue;
        };
        let count = counts.entry(quote::label(&profile)).or_default();
        if device.usable() {
            *count += 1;
        }
    }

    for (profile, count) in counts {
        let key = key(kind, &format!("profile.{profile}"));
        if is_key(&key) {
            labels.insert(key, count.to_string());
        }
    }
}

/// Adds a label for each fact that is known of these devices.
fn add_facts(labels: &mut Labels, kind: Kind, devices: &[&Device]) {
    let usable = devices.iter().filter(|device| device.usable()).count();
    let largest_group = grouping::sizes(devices).pop();
    let facts = [
        ("count", Some(usable.to_string())),
        ("vendor", common(devices, |device| device.vendor)),
        ("model", common(devices, Device::label_model)),
        ("memory", common(devices, memory_mib)),
        ("driver", common(devices, |device| device.driver.as_ref())),
        (
            "driver-version",
            common(devices, |device| device.driver_version.as_ref()),
        ),
        ("fabric", common(devices, fabric)),
        ("clique", common(devices, Device::clique)),
        ("profile", common(devices, profile)),
        ("card", common(devices, gpu_card_model)),
        (
            "architecture",
            common(devices, |device| device.architecture.as_ref()),
        ),
        (
            "compute-capability",
            common(devices, |device| device.compute_capability.as_ref()),
        ),
        ("driver-major", common(devices, driver_major)),
        ("slots", common(devices, |device| device.policy.slots)),
        ("cores", common(devices, |device| device.units)),
        (
            "rate-gbps",
            common(devices, |device| device.nic.as_ref()?.rate_gbps()),
        ),
        (
            "largest-free-group",
            largest_group.map(|size| size.to_string()),
        ),
    ];

    for (name, value) in facts {
        let value = quote::label(&value.unwrap_or_default());
        if !value.is_empty() {
            labels.insert(key(kind, name), value);
        }
    }
}

/// The value of a fact among the devices for which it is known, or [`MIXED`] if they differ.
fn common<'a, T: ToString>(
    devices: &[&'a Device],
    fact: impl Fn(&'a Device) -> Option<T>,
) -> Option<String> {
    let mut values = devices
        .iter()
        .copied()
        .filter_map(fact)
        .map(|value| value.to_string());
    let first = values.next()?;
    if values.all(|value| value == first) {
        Some(first)
    } else {
        Some(MIXED.to_owned())
    }
}

fn memory_mib(device: &Device) -> Option<u64> {
    Some(device.label_memory_bytes()? >> 20)
}

fn profile(device: &Device) -> Option<String> {
    device.partition.as_ref()?.profile.clone()
}

fn gpu_card_model(device: &Device) -> Option<&str> {
    if device.kind == Kind::Gpu {
        device.label_card_model()
    } else {
        None
    }
}

fn driver_major(device: &Device) -> Option<u32> {
    let major = device.driver_version.as_ref()?.split('.').next()?;
    major.parse().ok()
}

/// A NIC's fabric, or the kind of link that joins an accelerator to others.
pub(crate) fn fabric(device: &Device) -> Option<String> {
    let name = match device.fabric() {
        Some(fabric) => fabric.to_string(),
        None => device.links.first()?.kind.to_string(),
    };
    Some(name.to_ascii_lowercase().replace('-', ""))
}

pub(crate) fn key(kind: Kind, fact: &str) -> String {
    format!("{DOMAIN}/{kind}.{fact}")
}

/// Whether a key is of the form that devagent gives, so that other labels in the domain are left
/// alone.
pub(crate) fn is_own(label: &str) -> bool {
    is_place(label) || Kind::iter().any(|kind| label.starts_with(&key(kind, "")))
}

/// While a pod holds any device, this gives each stable label the value that the Node has. A
/// kubelet that restarts ends the pods whose affinity no longer holds, and another card's fault or
/// partitions must not cause that. `managed` are the vendors' labels that devagent has written.
pub(crate) fn keep_stable(
    desired: &mut Labels,
    on_node: &Labels,
    managed: &[&str],
    inventory: &Inventory,
) {
    let has_pod = inventory
        .devices
        .iter()
        .flat_map(|device| &device.occupancy.holders)
        .any(|holder| holder.kind == HolderKind::Pod);
    if !has_pod {
        return;
    }

    for (label, value) in on_node {
        let is_ours =
            is_own(label) || managed.contains(&label.as_str()) || desired.contains_key(label);
        if is_ours && is_stable(label) {
            desired.insert(label.clone(), value.clone());
        }
    }
}

fn is_stable(label: &str) -> bool {
    is_place(label)
        || STABLE_VENDOR_LABELS.contains(&label)
        || Kind::iter().any(|kind| STABLE_FACTS.iter().any(|fact| key(kind, fact) == label))
}
