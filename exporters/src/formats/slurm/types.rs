//! The `Type` of a device: the word by which people know its model, and whatever else is needed to
//! tell it from the node's other devices.

use devagent_catalog::{Device, text};
use itertools::Itertools;

use crate::quote;

/// Words that follow a model's number and make it another product, so that they belong to the type
/// on every node.
const SUFFIXES: [&str; 7] = ["ti", "super", "sff", "ada", "xt", "xtx", "gre"];
/// ECC and firmware take up to an eighth of a card's memory, so a smaller difference is not another
/// model.
const SAME_MEMORY_WITHIN: u64 = 8;

/// `hl205`, `h100`, `a100_80gb` beside another A100, or `a100_1g.5gb` for a partition. `all` are
/// the node's devices, including unhealthy and missing ones, so that under an agent a fault renames
/// nothing.
pub(super) fn detect(device: &Device, all: &[Device]) -> Option<String> {
    let short = short_type(device)?;
    let same_short_type = products_with_short_type(all, &short);
    let own_words = distinct_words(device, &same_short_type);
    let same_words = same_short_type
        .iter()
        .copied()
        .filter(|other| distinct_words(other, &same_short_type) == own_words)
        .collect_vec();

    let mut parts = vec![short];
    parts.extend(own_words);
    if let Some(size) = distinct_size(device, &same_words) {
        parts.push(size);
    } else if let Some(id) = distinct_pci_id(device, &same_words) {
        parts.push(id);
    }
    Some(parts.join("_"))
}

/// The type that a device has where no other is like it: its short model, its suffixes and a
/// partition's profile.
fn short_type(device: &Device) -> Option<String> {
    let model = device.model.as_deref()?;
    let mut parts = vec![quote::short_model(model)?];

    let after_number = text::words(model)
        .skip_while(|word| !word.contains(|c: char| c.is_ascii_digit()))
        .skip(1);
    parts.extend(after_number.take_while(|word| SUFFIXES.contains(&word.as_str())));

    if let Some(partition) = &device.partition {
        parts.push(quote::label(partition.profile.as_deref()?));
    }
    Some(parts.join("_"))
}

/// One device for each distinct product that has this short type.
fn products_with_short_type<'a>(all: &'a [Device], short: &str) -> Vec<&'a Device> {
    all.iter()
        .unique_by(|device| {
            let profile = device
                .partition
                .as_ref()
                .map(|partition| &partition.profile);
            (&device.model, device.pci_id, device.memory_bytes, profile)
        })
        .filter(|device| short_type(device).as_deref() == Some(short))
        .collect()
}

/// The words of a device's model that some of the similar products do not have.
fn distinct_words(device: &Device, similar: &[&Device]) -> Vec<String> {
    let mut words = model_words(device);
    words.retain(|word| {
        similar
            .iter()
            .any(|other| !model_words(other).contains(word))
    });
    words
}

fn model_words(device: &Device) -> Vec<String> {
    text::words(device.model.as_deref().unwrap_or_default()).collect()
}

/// The device's memory, such as `12gb`, if a similar product has another size.
fn distinct_size(device: &Device, similar: &[&Device]) -> Option<String> {
    let own = device.memory_bytes?;
    let (same, different): (Vec<u64>, Vec<u64>) = similar
        .iter()
        .filter_map(|other| other.memory_bytes)
        .partition(|&size| is_same_size(own, size));
    if different.is_empty() {
        return None;
    }

    let largest = same.into_iter().max().unwrap_or(own);
    Some(format!("{}gb", largest.div_ceil(1 << 30)))
}

fn is_same_size(a: u64, b: u64) -> bool {
    a.abs_diff(b) <= a.max(b) / SAME_MEMORY_WITHIN
}

/// The last part of the device's PCI id, if a similar product has another. Where no size is known,
/// or the model is only the chip's name, nothing else tells the products apart.
fn distinct_pci_id(device: &Device, similar: &[&Device]) -> Option<String> {
    let own = device.pci_id?;
    let is_any_size_known = similar.iter().any(|other| other.memory_bytes.is_some());
    if is_any_size_known && device.model != device.architecture {
        return None;
    }
    if similar
        .iter()
        .filter_map(|other| other.pci_id)
        .all(|id| id == own)
    {
        return None;
    }
    text::words(&own.to_string()).last()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::inventory_of;

    fn types(cards: &[(&str, u64)]) -> Vec<String> {
        let sample = inventory_of("h100").devices.remove(0);
        let mut all = Vec::new();
        for &(model, mib) in cards {
            let mut card = sample.clone();
            card.model = Some(model.to_owned());
            card.memory_bytes = Some(mib << 20);
            all.push(card);
        }
        all.iter()
            .map(|device| detect(device, &all).unwrap())
            .collect()
    }

    #[test]
    fn a_product_has_its_own_type_on_any_node() {
        assert_eq!(types(&[("NVIDIA H100 80GB HBM3", 81559)]), ["h100"]);
        assert_eq!(types(&[("Quadro RTX 6000", 24576)]), ["rtx6000"]);
        assert_eq!(
            types(&[("NVIDIA RTX 6000 Ada Generation", 49140)]),
            ["rtx6000_ada"]
        );
        assert_eq!(
            types(&[("NVIDIA RTX 4000 SFF Ada Generation", 20475)]),
            ["rtx4000_sff_ada"]
        );
        assert_eq!(
            types(&[("NVIDIA GeForce RTX 4070 Ti SUPER", 16376)]),
            ["rtx4070_ti_super"]
        );
    }

    #[test]
    fn namesakes_are_told_apart_by_name_and_then_by_memory() {
        let a100s = [
            ("NVIDIA A100-PCIE-40GB", 40960),
            ("NVIDIA A100 80GB PCIe", 81920),
        ];
        assert_eq!(types(&a100s), ["a100_40gb", "a100_80gb"]);
        assert_eq!(
            types(&[("RTX 3060", 12288), ("RTX 3060", 8192)]),
            ["rtx3060_12gb", "rtx3060_8gb"]
        );
        assert_eq!(
            types(&[("NVIDIA A40", 46068), ("NVIDIA A40", 49140)]),
            ["a40", "a40"]
        );
    }
}
