//! The `Type` of a device: the word by which people know its model, and whatever else is needed to
//! tell it from the node's other devices.

use devagent_catalog::{Device, Family, PciId, text};
use itertools::Itertools;

use crate::quote;

/// Words that follow a model's number and make it another product, so that they belong to the type
/// on every node.
const SUFFIXES: [&str; 7] = ["ti", "super", "sff", "ada", "xt", "xtx", "gre"];
/// ECC and firmware take up to an eighth of a card's memory, so a smaller difference is not another
/// model.
const SAME_MEMORY_WITHIN: u64 = 8;
/// The words by which a name from a database is known to be a product's, and not a chip's.
const PRODUCT_LINES: [&str; 3] = ["radeon", "instinct", "firepro"];

/// What a type is named after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Naming {
    /// A Radeon's product, and a vGPU's profile. A new file gets these types.
    Product,
    /// A Radeon's chip, and a vGPU's whole card. An installed file may have these types.
    Chip,
}

/// All that a device's type is made from.
#[derive(PartialEq, Eq, Hash, Clone)]
struct Product<'a> {
    short_type: String,
    model: &'a str,
    is_chip_name: bool,
    pci_id: Option<PciId>,
    memory_bytes: Option<u64>,
}

/// `hl205`, `h100`, `a100_80gb` beside another A100, or `a100_1g.5gb` for a partition. `all` are
/// the node's devices, including unhealthy and missing ones, so that under an agent a fault renames
/// nothing.
pub(super) fn detect(device: &Device, all: &[Device], naming: Naming) -> Option<String> {
    let product = Product::of(device, naming)?;
    let same_short_type = all
        .iter()
        .filter_map(|other| Product::of(other, naming))
        .filter(|other| other.short_type == product.short_type)
        .unique()
        .collect_vec();
    let own_words = distinct_words(&product, &same_short_type);
    let same_words = same_short_type
        .iter()
        .filter(|other| distinct_words(other, &same_short_type) == own_words)
        .collect_vec();

    let mut parts = vec![product.short_type.clone()];
    parts.extend(own_words);
    if let Some(size) = distinct_size(&product, &same_words) {
        parts.push(size);
    } else if let Some(id) = distinct_pci_id(&product, &same_words) {
        parts.push(id);
    }
    Some(parts.join("_"))
}

impl<'a> Product<'a> {
    fn of(device: &'a Device, naming: Naming) -> Option<Self> {
        let model = match device.model.as_deref() {
            Some(model) if naming == Naming::Product && names_one_product(model) => model,
            _ => device.label_model()?,
        };
        Some(Self {
            short_type: short_type(device, model, naming)?,
            model,
            is_chip_name: device.architecture.as_deref() == Some(model),
            pci_id: device.pci_id,
            memory_bytes: device.label_memory_bytes(),
        })
    }
}

/// Whether the type that a Radeon's name would give is that of one product. It is not for a list
/// such as `Radeon RX 6800/6900 XT`, nor for `Radeon R9 290`, whose first number is a series.
fn names_one_product(model: &str) -> bool {
    let digits_of_number = text::words(model)
        .map(|word| word.chars().filter(char::is_ascii_digit).count())
        .find(|&digits| digits > 0);
    !model.contains('/')
        && digits_of_number.is_some_and(|digits| digits > 1)
        && text::words(model).any(|word| PRODUCT_LINES.contains(&word.as_str()))
}

/// The type that a device has where no other is like it: its short model, its suffixes, and the
/// profile of a vGPU or a partition.
fn short_type(device: &Device, model: &str, naming: Naming) -> Option<String> {
    let mut parts = vec![quote::short_model(model)?];

    let after_number = text::words(model)
        .skip_while(|word| !word.contains(|c: char| c.is_ascii_digit()))
        .skip(1);
    parts.extend(after_number.take_while(|word| SUFFIXES.contains(&word.as_str())));

    if naming == Naming::Product && device.family == Family::Nvidia {
        parts.extend(device.card_model().and_then(vgpu_profile));
    }
    if let Some(partition) = &device.partition {
        parts.push(quote::label(partition.profile.as_deref()?));
    }
    Some(parts.join("_"))
}

/// `2q` for `NVIDIA A16-2Q`, and `3_20c` for `GRID A100-3-20C`, which has 3 slices of a card in MIG
/// mode.
fn vgpu_profile(model: &str) -> Option<String> {
    let (card, size) = model.rsplit_once('-')?;
    let series = size.trim_start_matches(|c: char| c.is_ascii_digit());
    if series == size || !series.starts_with(['A', 'B', 'C', 'Q']) {
        return None;
    }

    let size = text::words(size).join("_");
    match card.rsplit_once('-') {
        Some((_, slices)) if slices.parse::<u8>().is_ok() => Some(format!("{slices}_{size}")),
        _ => Some(size),
    }
}

/// The words of a product's model that some of the similar products do not have.
fn distinct_words(product: &Product<'_>, similar: &[Product<'_>]) -> Vec<String> {
    let mut words = text::words(product.model).collect_vec();
    words.retain(|word| {
        similar
            .iter()
            .any(|other| !text::words(other.model).contains(word))
    });
    words
}

/// The product's memory, such as `12gb`, if a similar product has another size.
fn distinct_size(product: &Product<'_>, similar: &[&Product<'_>]) -> Option<String> {
    let own = product.memory_bytes?;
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

/// The last part of the product's PCI id, if a similar product has another. Where no size is known,
/// or the model is only the chip's name, nothing else tells the products apart.
fn distinct_pci_id(product: &Product<'_>, similar: &[&Product<'_>]) -> Option<String> {
    let own = product.pci_id?;
    let is_any_size_known = similar.iter().any(|other| other.memory_bytes.is_some());
    if is_any_size_known && !product.is_chip_name {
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
            .map(|device| detect(device, &all, Naming::Product).unwrap())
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

    #[test]
    fn a_vgpu_has_its_profile_in_its_type() {
        for (model, expected) in [
            ("NVIDIA A16-2Q", "a16_2q"),
            ("NVIDIA A16-16Q", "a16_16q"),
            ("GRID T4-1B4", "t4_1b4"),
            ("GRID A100D-3-40C", "a100d_3_40c"),
            ("GRID A100-1-5CME", "a100_1_5cme"),
            ("NVIDIA RTX6000-Ada-8A", "rtx6000_ada_8a"),
            ("Tesla V100-SXM2-16GB", "v100"),
            ("NVIDIA P106-100", "p106"),
        ] {
            assert_eq!(types(&[(model, 2048)]), [expected]);
        }
    }

    #[test]
    fn only_the_name_of_one_product_gives_a_radeon_its_type() {
        assert!(names_one_product("AMD Radeon RX 7900 XTX"));
        assert!(names_one_product("AMD Instinct MI210"));
        for name in [
            "AMD Radeon RX 6800/6900 XT",
            "AMD Radeon R9 290",
            "AMD Radeon VII",
            "AMD Navi 22",
        ] {
            assert!(!names_one_product(name), "{name}");
        }
    }
}
