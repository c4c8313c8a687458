//! The labels of NVIDIA's GPU Feature Discovery, in its formats. Its timestamp is left out, since that would cause writes.

use itertools::Itertools;

use crate::family::rules::{Labelling, Labels};
use crate::model::device::Device;

pub(super) const CUDA_VERSION: &str = "cuda_version";
pub(super) const MIG_CAPABLE: &str = "mig_capable";
pub(super) const CLIQUE: &str = "clique";
pub(super) const MULTIPROCESSORS: &str = "multiprocessors";

fn reduced(name: &str) -> String {
    name.chars()
        .filter(|&c| c.is_ascii_alphanumeric() || "-_. ".contains(c))
        .collect::<String>()
        .split_whitespace()
        .join("-")
}

fn profile(device: &Device) -> Option<String> {
    Some(device.partition.as_ref()?.profile.as_ref()?.replace('+', "."))
}

fn family(capability: &str) -> Option<&'static str> {
    let (major, minor) = capability.split_once('.')?;
    Some(match (major.parse::<u32>().ok()?, minor.parse::<u32>().ok()?) {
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
    })
}

/// The labels of one resource, which `stem` names.
fn of_resource(stem: &str, devices: &[&Device]) -> Labels {
    let first = devices[0];
    let slots = first.policy.slots.unwrap_or(1);
    let ends = [profile(first).map(|profile| format!("MIG-{profile}")), (slots > 1).then(|| "SHARED".to_owned())];
    // `1c.3g.40gb` has one compute slice of three.
    let slices = |unit: char| {
        profile(first)?
            .split('.')
            .find_map(|part| part.strip_suffix(unit)?.parse::<u32>().ok())
            .map(|count| count.to_string())
    };
    let labels = [
        (
            "product",
            first.card_model().map(|model| [reduced(model)].into_iter().chain(ends.into_iter().flatten()).join("-")),
        ),
        ("count", Some(devices.len().to_string())),
        ("memory", first.memory_bytes.map(|bytes| (bytes >> 20).to_string())),
        ("replicas", Some(slots.to_string())),
        ("sharing-strategy", Some(if slots > 1 { "time-slicing" } else { "none" }.to_owned())),
        ("slices.gi", slices('g')),
        ("slices.ci", slices('c').or_else(|| slices('g'))),
        ("multiprocessors", first.vendor_fact(MULTIPROCESSORS)),
    ];
    labels.map(|(name, value)| (format!("{stem}.{name}"), value)).into()
}

fn of_version(version: Option<String>, stems: &[(&str, &[&str])]) -> Labels {
    let Some(version) = version else { return Vec::new() };
    let parts = stems.iter().flat_map(|(stem, names)| {
        names.iter().zip(version.split('.')).map(move |(name, part)| (format!("{stem}.{name}"), Some(part.to_owned())))
    });
    parts.chain(stems.first().map(|(stem, _)| (format!("{stem}.full"), Some(version.clone())))).collect()
}

pub(super) fn of(labelling: &Labelling<'_>) -> Labels {
    let devices = &labelling.devices;
    let first = devices[0];
    let (instances, whole): (Vec<&Device>, Vec<&Device>) =
        devices.iter().partition(|device| device.partition.is_some());
    let capability = first.compute_capability.as_deref();
    let (major, minor) = capability.and_then(|capability| capability.split_once('.')).unzip();
    let strategy = if labelling.counts_partitions_as_cards { "single" } else { "mixed" };
    let is_mig_capable =
        !instances.is_empty() || devices.iter().any(|device| device.vendor_fact(MIG_CAPABLE).is_some());
    let machine = labelling.node.product.as_deref().map_or("unknown".to_owned(), reduced);
    let plain = [
        ("gpu.present", Some("true")),
        ("gpu.machine", Some(&machine)),
        ("gpu.family", capability.and_then(family)),
        ("gpu.compute.major", major),
        ("gpu.compute.minor", minor),
        ("gpu.mode", Some(if first.drives_screens { "graphics" } else { "compute" })),
        ("gpu.clique", first.vendor_facts.get(CLIQUE).map(String::as_str)),
        ("mig.capable", Some(if is_mig_capable { "true" } else { "false" })),
        ("mig.strategy", Some(strategy)),
        ("mps.capable", Some("false")),
    ];
    let mut labels: Labels = plain.map(|(name, value)| (name.to_owned(), value.map(str::to_owned))).into();
    labels.extend(of_version(
        first.driver_version.clone(),
        &[("cuda.driver-version", &["major", "minor", "revision"]), ("cuda.driver", &["major", "minor", "rev"])],
    ));
    labels.extend(of_version(
        first.vendor_fact(CUDA_VERSION),
        &[("cuda.runtime-version", &["major", "minor"]), ("cuda.runtime", &["major", "minor"])],
    ));
    if labelling.counts_partitions_as_cards {
        labels.extend(of_resource("gpu", devices));
    } else {
        // The count is of all cards, divided or not.
        let cards = devices.iter().unique_by(|device| device.pci).count();
        labels.extend(if whole.is_empty() {
            vec![("gpu.product".to_owned(), first.card_model().map(reduced))]
        } else {
            of_resource("gpu", &whole)
        });
        labels.push(("gpu.count".to_owned(), Some(cards.to_string())));
        let by_profile = instances.iter().filter_map(|&device| Some((profile(device)?, device))).into_group_map();
        labels.extend(
            by_profile.iter().flat_map(|(profile, instances)| of_resource(&format!("mig-{profile}"), instances)),
        );
    }
    labels.into_iter().map(|(name, value)| (format!("nvidia.com/{name}"), value)).collect()
}
