//! The labels that describe a node.

use std::collections::BTreeMap;

use devagent_catalog::{Device, HealthState, Inventory, Kind, vendor_labels};
use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::quote;
use crate::settings::kubernetes::{KubernetesSettings, is_key, is_label};
use crate::shared::domain::DOMAIN;
use crate::shared::grouping;

/// The value where a kind's devices differ.
const MIXED: &str = "mixed";

/// Our labels for these devices of an inventory, and the vendors' if the config asks for them.
pub(crate) fn all(
    inventory: &Inventory,
    devices: &[&Device],
    settings: &KubernetesSettings,
) -> BTreeMap<String, String> {
    let mut labels = of(devices.iter().copied());
    if settings.vendor_labels {
        let counted =
            devices.iter().copied().filter(|device| !device.is_passed_over(devices.iter().copied())).collect_vec();
        let theirs = vendor_labels(&inventory.node, &counted, &|device| settings.counts_as_card(device, &counted));
        let theirs =
            theirs.into_iter().map(|(key, value)| (key, if is_label(&value) { value } else { quote::label(&value) }));
        labels.extend(theirs.filter(|(key, value)| is_key(key) && !value.is_empty()));
    }
    labels
}

/// Labels for each kind. `count` is of the usable devices; a sick one still has a say in the rest, so that a fault does
/// not change the node's type.
pub(crate) fn of<'a>(devices: impl Iterator<Item = &'a Device>) -> BTreeMap<String, String> {
    let mut labels = BTreeMap::new();
    let all = devices.collect_vec();
    let counted = all.iter().copied().filter(|device| !device.is_passed_over(all.iter().copied()));
    let installed = counted.clone().filter(|device| device.is_physical()).counts_by(|device| device.kind);
    labels.extend(installed.into_iter().map(|(kind, count)| (key(kind, "installed"), count.to_string())));
    let present = counted.filter(|device| device.sysfs.is_some() && device.health().state != HealthState::Missing);
    for (kind, mut devices) in present.into_group_map_by(|device| device.kind) {
        // Many a NIC has no cable on purpose, and is no part of what the node offers.
        if devices.iter().any(|device| device.is_nic() && device.usable()) {
            devices.retain(|device| device.usable());
        }
        let common = |fact: fn(&Device) -> Option<String>| match devices
            .iter()
            .filter_map(|device| fact(device))
            .all_equal_value()
        {
            Ok(value) => Some(value),
            Err(differing) => differing.map(|_| MIXED.to_owned()),
        };
        let facts = [
            ("count", Some(devices.iter().filter(|device| device.usable()).count().to_string())),
            ("vendor", common(|device| device.vendor.map(|vendor| vendor.to_string()))),
            ("model", common(|device| device.model.clone())),
            ("memory", common(|device| device.memory_bytes.map(|bytes| (bytes >> 20).to_string()))),
            ("driver", common(|device| device.driver.clone())),
            ("driver-version", common(|device| device.driver_version.clone())),
            ("fabric", common(fabric)),
            ("clique", common(Device::clique)),
            ("profile", common(|device| device.partition.as_ref()?.profile.clone())),
            ("card", common(|device| device.card_model().map(str::to_owned)).filter(|_| kind == Kind::Gpu)),
            ("architecture", common(|device| device.architecture.clone())),
            ("compute-capability", common(|device| device.compute_capability.clone())),
            (
                "driver-major",
                common(|device| {
                    Some(device.driver_version.as_ref()?.split('.').next()?.parse::<u32>().ok()?.to_string())
                }),
            ),
            ("slots", common(|device| device.policy.slots.map(|slots| slots.to_string()))),
            ("cores", common(|device| device.units.map(|units| units.to_string()))),
            ("rate-gbps", common(|device| device.nic.as_ref()?.rate_gbps().map(|rate| rate.to_string()))),
            ("largest-free-group", grouping::sizes(&devices).last().map(u32::to_string)),
        ];
        let profiles = devices
            .iter()
            .filter_map(|device| Some((quote::label(device.partition.as_ref()?.profile.as_ref()?), device.usable())))
            .into_group_map();
        let counts = profiles.into_iter().map(|(profile, usable)| {
            (
                key(kind, &format!("profile.{profile}")),
                usable.into_iter().filter(|&is_usable| is_usable).count().to_string(),
            )
        });
        labels.extend(counts.filter(|(key, _)| is_key(key)));
        let values = facts.into_iter().filter_map(|(name, value)| Some((key(kind, name), quote::label(&value?))));
        labels.extend(values.filter(|(_, value)| !value.is_empty()));
    }
    labels
}

pub(crate) fn key(kind: Kind, fact: &str) -> String {
    format!("{DOMAIN}/{kind}.{fact}")
}

/// Whether a key is of the form that [`of`] gives, so that other labels in the domain are left alone.
pub(crate) fn is_own(label: &str) -> bool {
    Kind::iter().any(|kind| label.starts_with(&key(kind, "")))
}

/// A NIC's fabric, or what joins accelerators.
pub(crate) fn fabric(device: &Device) -> Option<String> {
    let of_nic = device.nic.as_ref().and_then(|nic| nic.fabric).map(|fabric| fabric.to_string());
    let name = of_nic.or_else(|| device.links.first().map(|link| link.kind.to_string()))?;
    Some(name.to_ascii_lowercase().replace('-', ""))
}

pub(crate) const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
