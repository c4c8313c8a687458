//! What a claim's selectors and constraints can see of a device.

use std::collections::BTreeMap;

use devagent_catalog::{Device, Grouping, PciAddress, Peer};
use k8s_openapi::api::resource::v1::DeviceAttribute;

use crate::shared::labels;

const MAX_STRING_LENGTH: usize = 64;
/// Where any run of consecutive devices will do, an aligned group is one. These sizes are offered.
const CONSECUTIVE_GROUP_SIZES: [u32; 3] = [2, 4, 8];

type Attributes = BTreeMap<String, DeviceAttribute>;

/// `class` and `resource` are the names under which the device, or its unit, is offered.
pub(super) fn of(
    device: &Device,
    unit: Option<u32>,
    class: String,
    resource: String,
) -> Attributes {
    let mut attributes = Attributes::new();
    add_strings(&mut attributes, device, class, resource);
    add_numbers(&mut attributes, device);
    for (name, group) in groups(device, unit) {
        attributes.insert(name, int_attribute(group));
    }
    add_versions(&mut attributes, device);
    attributes
}

fn add_strings(attributes: &mut Attributes, device: &Device, class: String, resource: String) {
    let pci = device.pci.map(|pci| pci.to_string());
    let pcie_root = device
        .pci_path
        .as_deref()
        .and_then(|path| path.split('/').next());
    let profile = device
        .partition
        .as_ref()
        .and_then(|partition| partition.profile.clone());
    let strings = [
        ("id", Some(device.id.to_string())),
        ("name", Some(device.name.clone())),
        ("kind", Some(device.kind.to_string())),
        ("class", Some(class)),
        ("resource", Some(resource)),
        ("vendor", device.vendor.map(|vendor| vendor.to_string())),
        ("model", device.label_model().map(str::to_owned)),
        ("architecture", device.architecture.clone()),
        ("uuid", device.uuid.clone()),
        ("pci", pci.clone()),
        ("driver_version", device.driver_version.clone()),
        ("fabric", labels::fabric(device)),
        ("clique", device.clique()),
        // A selector fails if it reads an attribute that a device lacks, so this is always there.
        ("profile", Some(profile.unwrap_or_default())),
        ("grade", device.grade().map(|grade| grade.to_string())),
        ("link_group", link_group(device).map(|pci| pci.to_string())),
        ("resource.kubernetes.io/pciBusID", pci),
        (
            "resource.kubernetes.io/pcieRoot",
            pcie_root.map(str::to_owned),
        ),
    ];

    for (name, value) in strings {
        let Some(mut value) = value else { continue };
        value.truncate(value.floor_char_boundary(MAX_STRING_LENGTH));
        let attribute = DeviceAttribute {
            string: Some(value),
            ..DeviceAttribute::default()
        };
        attributes.insert(name.to_owned(), attribute);
    }
}

/// The lowest address among a device and those that it is linked to. `None` if it has no such link.
fn link_group(device: &Device) -> Option<PciAddress> {
    let peers = device.links.iter().filter_map(|link| match link.to {
        Peer::Pci(address) => Some(address),
        Peer::Name(_) => None,
    });
    let lowest_peer = peers.min()?;
    match device.pci {
        Some(own) => Some(own.min(lowest_peer)),
        None => Some(lowest_peer),
    }
}

fn add_numbers(attributes: &mut Attributes, device: &Device) {
    let rate = device.nic.as_ref().and_then(|nic| nic.rate_gbps());
    #[expect(
        clippy::cast_possible_truncation,
        reason = "a rate is far below the type's limit"
    )]
    let numbers = [
        ("numa_node", device.numa_node.map(i64::from)),
        // The scalar form needs no feature gate, and matches another driver's list that has it.
        (
            "resource.kubernetes.io/numaNode",
            device.numa_node.map(i64::from),
        ),
        ("module_id", device.module_id.map(i64::from)),
        (
            "memory_bytes",
            device
                .label_memory_bytes()
                .and_then(|bytes| bytes.try_into().ok()),
        ),
        ("rate_gbps", rate.map(|rate| rate as i64)),
    ];

    for (name, value) in numbers {
        if let Some(value) = value {
            attributes.insert(name.to_owned(), int_attribute(value));
        }
    }
}

fn int_attribute(value: i64) -> DeviceAttribute {
    DeviceAttribute {
        int: Some(value),
        ..DeviceAttribute::default()
    }
}

fn add_versions(attributes: &mut Attributes, device: &Device) {
    let versions = [
        ("driver_semver", &device.driver_version),
        ("compute_capability", &device.compute_capability),
    ];
    for (name, version) in versions {
        if let Some(version) = version.as_deref().and_then(to_semver) {
            let attribute = DeviceAttribute {
                version: Some(version),
                ..DeviceAttribute::default()
            };
            attributes.insert(name.to_owned(), attribute);
        }
    }
}

/// Strict semver, as the API wants it: `550.54.5` for `550.54.05`, and `9.0.0` for `9.0`.
fn to_semver(version: &str) -> Option<String> {
    let mut parts = version
        .split(['.', '-'])
        .map_while(|part| part.parse::<u32>().ok());
    let major = parts.next()?;
    let minor = parts.next().unwrap_or(0);
    let patch = parts.next().unwrap_or(0);
    Some(format!("{major}.{minor}.{patch}"))
}

/// Attributes such as `group4`, or `cores4` for a unit. Each has the same value for all members of
/// an aligned group of that size.
pub(super) fn groups(device: &Device, unit: Option<u32>) -> BTreeMap<String, i64> {
    let mut groups = BTreeMap::new();
    let Some(position) = device.position().map(i64::from) else {
        return groups;
    };

    if let Some(unit) = unit
        && let Some(units_per_device) = device.units
    {
        let unit_position = position * i64::from(units_per_device) + i64::from(unit);
        for size in unit_group_sizes(device, units_per_device) {
            groups.insert(format!("cores{size}"), unit_position / i64::from(size));
        }
    } else {
        for size in device_group_sizes(device) {
            groups.insert(format!("group{size}"), position / i64::from(size));
        }
    }
    groups
}

/// The sizes above 1 of the aligned groups of devices that work.
fn device_group_sizes(device: &Device) -> impl Iterator<Item = u32> {
    let sizes = match device.grouping() {
        Grouping::Aligned(sizes) | Grouping::PreferAligned(sizes) => sizes,
        Grouping::Consecutive => &CONSECUTIVE_GROUP_SIZES,
        Grouping::Any => &[],
    };
    sizes.iter().copied().filter(|&size| size > 1)
}

/// The powers of two that divide a device's units, and then the units of each group of devices.
fn unit_group_sizes(device: &Device, units_per_device: u32) -> Vec<u32> {
    let powers_of_two = (1..=units_per_device.max(1).ilog2()).map(|power| 1_u32 << power);
    let within_device = powers_of_two.filter(|&size| units_per_device.is_multiple_of(size));
    let of_devices = device_group_sizes(device).map(|size| size * units_per_device);
    within_device.chain(of_devices).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::inventory_of;

    #[test]
    fn versions_become_strict_semver() {
        for (version, expected) in [
            ("550.54.05", Some("550.54.5")),
            ("9.0", Some("9.0.0")),
            ("1.16.0-abc", Some("1.16.0")),
            ("2.24.7.0", Some("2.24.7")),
            ("x", None),
        ] {
            assert_eq!(to_semver(version).as_deref(), expected);
        }
    }

    #[test]
    fn the_model_and_the_size_are_those_of_the_labels() {
        let mut json = serde_json::json!(inventory_of("mi300x").devices[0]);
        json["vendor_facts"]["label-model"] = "gfx1103".into();
        json["vendor_facts"]["label-memory"] = "4096".into();
        let device = serde_json::from_value(json).unwrap();

        let attributes = of(&device, None, String::new(), String::new());
        assert_eq!(attributes["model"].string.as_deref(), Some("gfx1103"));
        assert_eq!(attributes["memory_bytes"].int, Some(4096));
    }
}
