//! The labels of NVIDIA's GPU Feature Discovery, in its formats. Its timestamp is left out, since
//! that would cause writes.

use itertools::Itertools;

use crate::family::rules::{Labelling, Labels};
use crate::model::device::Device;

// The names of the vendor facts that discovery notes on a device for these labels.
pub(super) const CUDA_VERSION: &str = "cuda_version";
pub(super) const MIG_CAPABLE: &str = "mig_capable";
pub(super) const CLIQUE: &str = "clique";
pub(super) const MULTIPROCESSORS: &str = "multiprocessors";

pub(super) fn node_labels(labelling: &Labelling<'_>) -> Labels {
    let first = labelling.devices[0];
    let mut labels = Labels::new();

    add_hardware(&mut labels, labelling);
    add_sharing(&mut labels, labelling);
    if let Some(version) = &first.driver_version {
        add_driver_version(&mut labels, version);
    }
    if let Some(version) = first.vendor_fact(CUDA_VERSION) {
        add_cuda_version(&mut labels, &version);
    }

    if labelling.counts_partitions_as_cards {
        add_resource(&mut labels, "gpu", &labelling.devices);
    } else {
        add_mixed_resources(&mut labels, &labelling.devices);
    }
    labels
}

fn add(labels: &mut Labels, name: &str, value: Option<impl ToString>) {
    let value = value.map(|value| value.to_string());
    labels.push((format!("nvidia.com/{name}"), value));
}

fn add_hardware(labels: &mut Labels, labelling: &Labelling<'_>) {
    let first = labelling.devices[0];
    let machine = match &labelling.node.product {
        Some(product) => sanitise(product),
        None => "unknown".to_owned(),
    };
    add(labels, "gpu.present", Some(true));
    add(labels, "gpu.machine", Some(machine));

    if let Some(capability) = &first.compute_capability
        && let Some((major, minor)) = capability.split_once('.')
    {
        add(labels, "gpu.family", architecture_name(major, minor));
        add(labels, "gpu.compute.major", Some(major));
        add(labels, "gpu.compute.minor", Some(minor));
    }

    let mode = if first.drives_screens {
        "graphics"
    } else {
        "compute"
    };
    add(labels, "gpu.mode", Some(mode));
    add(labels, "gpu.clique", first.vendor_fact(CLIQUE));
}

fn add_sharing(labels: &mut Labels, labelling: &Labelling<'_>) {
    let is_mig_capable = labelling
        .devices
        .iter()
        .any(|device| device.partition.is_some() || device.vendor_fact(MIG_CAPABLE).is_some());

    // Feature discovery writes its setting, also on a node with no instances. Where `single` cannot
    // be kept to, the label says which names the instances have instead.
    let has_instances = labelling
        .devices
        .iter()
        .any(|device| device.partition.is_some());
    let is_single = if has_instances {
        labelling.counts_partitions_as_cards
    } else {
        labelling.has_single_strategy
    };
    let strategy = if is_single { "single" } else { "mixed" };

    add(labels, "mig.capable", Some(is_mig_capable));
    add(labels, "mig.strategy", Some(strategy));
    add(labels, "mps.capable", Some(false));
}

fn add_driver_version(labels: &mut Labels, version: &str) {
    add_version_parts(
        labels,
        "cuda.driver-version",
        &["major", "minor", "revision"],
        version,
    );
    add_version_parts(labels, "cuda.driver", &["major", "minor", "rev"], version);
    add(labels, "cuda.driver-version.full", Some(version));
}

fn add_cuda_version(labels: &mut Labels, version: &str) {
    add_version_parts(labels, "cuda.runtime-version", &["major", "minor"], version);
    add_version_parts(labels, "cuda.runtime", &["major", "minor"], version);
    add(labels, "cuda.runtime-version.full", Some(version));
}

fn add_version_parts(labels: &mut Labels, prefix: &str, names: &[&str], version: &str) {
    for (name, part) in names.iter().zip(version.split('.')) {
        add(labels, &format!("{prefix}.{name}"), Some(part));
    }
}

/// Under the mixed strategy, the whole cards are one resource, and each MIG profile is another.
fn add_mixed_resources(labels: &mut Labels, devices: &[&Device]) {
    let whole_cards = devices
        .iter()
        .copied()
        .filter(|device| device.partition.is_none())
        .collect_vec();
    if whole_cards.is_empty() {
        add(labels, "gpu.product", devices[0].card_model().map(sanitise));
    } else {
        add_resource(labels, "gpu", &whole_cards);
    }

    // The count is of all cards, divided or not.
    let card_count = devices.iter().unique_by(|device| device.pci).count();
    add(labels, "gpu.count", Some(card_count));

    let by_profile = devices
        .iter()
        .filter_map(|&device| Some((profile(device)?, device)))
        .into_group_map();
    for (profile, instances) in by_profile {
        add_resource(labels, &format!("mig-{profile}"), &instances);
    }
}

/// Adds the labels of one resource, such as `gpu` or `mig-1g.5gb`.
fn add_resource(labels: &mut Labels, resource: &str, devices: &[&Device]) {
    let first = devices[0];
    let replicas = first.policy.slots.unwrap_or(1);
    let strategy = if replicas > 1 { "time-slicing" } else { "none" };
    let memory_mib = first.memory_bytes.map(|bytes| bytes >> 20);
    let gpu_slices = slice_count(first, 'g');
    let compute_slices = slice_count(first, 'c').or(gpu_slices);

    add(labels, &format!("{resource}.product"), product(first));
    add(labels, &format!("{resource}.count"), Some(devices.len()));
    add(labels, &format!("{resource}.memory"), memory_mib);
    add(labels, &format!("{resource}.replicas"), Some(replicas));
    add(
        labels,
        &format!("{resource}.sharing-strategy"),
        Some(strategy),
    );
    add(labels, &format!("{resource}.slices.gi"), gpu_slices);
    add(labels, &format!("{resource}.slices.ci"), compute_slices);
    add(
        labels,
        &format!("{resource}.multiprocessors"),
        first.vendor_fact(MULTIPROCESSORS),
    );
}

/// A name such as `NVIDIA-A100-SXM4-40GB-MIG-1g.5gb-SHARED`.
fn product(device: &Device) -> Option<String> {
    let mut product = sanitise(device.card_model()?);
    if let Some(profile) = profile(device) {
        product.push_str("-MIG-");
        product.push_str(&profile);
    }
    if device.policy.slots.is_some_and(|slots| slots > 1) {
        product.push_str("-SHARED");
    }
    Some(product)
}

/// A MIG instance's profile as labels and resource names spell it, with a dot for each `+`.
pub(super) fn profile(device: &Device) -> Option<String> {
    let profile = device.partition.as_ref()?.profile.as_ref()?;
    Some(profile.replace('+', "."))
}

/// The number before `unit` in the profile. `1c.3g.40gb` has one compute slice of three GPU slices.
fn slice_count(device: &Device, unit: char) -> Option<u32> {
    profile(device)?
        .split('.')
        .find_map(|part| part.strip_suffix(unit)?.parse().ok())
}

/// Drops the characters that a label cannot have, and joins the words with hyphens.
fn sanitise(name: &str) -> String {
    let allowed: String = name
        .chars()
        .filter(|&c| c.is_ascii_alphanumeric() || "-_. ".contains(c))
        .collect();
    allowed.split_whitespace().join("-")
}

/// The name of the architecture that has this compute capability.
fn architecture_name(major: &str, minor: &str) -> Option<&'static str> {
    let (Ok(major), Ok(minor)) = (major.parse::<u32>(), minor.parse::<u32>()) else {
        return None;
    };

    let name = match (major, minor) {
        (3, _) => "kepler",
        (5, _) => "maxwell",
        (6, _) => "pascal",
        (7, ..5) => "volta",
        (7, _) => "turing",
        (8, ..9) => "ampere",
        (8, _) => "ada-lovelace",
        (9, _) => "hopper",
        (10 | 12, _) => "blackwell",
        (13, _) => "rubin",
        _ => "undefined",
    };
    Some(name)
}
