//! Tells display adapters from cards that compute. No driver says which is which, so size and name
//! decide.

use crate::model::device::Device;
use crate::model::family::Kind;
use crate::model::form::DeviceForm;
use crate::model::grade::Grade;
use crate::model::health::HealthState;
use crate::model::inventory::Inventory;
use crate::text;

/// Words in the names of cards that are sold to drive screens. A name counts even where the card's
/// memory is unknown.
const DISPLAY_MODELS: [&str; 24] = [
    "display", "nvs", "gt", "k420", "k600", "k620", "k1200", "p400", "p600", "p620", "p1000",
    "t400", "t600", "t1000", "a400", "a1000", "k2200", "m2000", "p2000", "p2200", "1630", "1650",
    "a310", "a380",
];
/// Up to this size, a card is small whatever is beside it.
const ALWAYS_SMALL: u64 = 4 << 30;
/// Up to this size, a card is small beside one with `LARGER_BY` times its memory.
const SMALL_BY_COMPARISON: u64 = 8 << 30;
const LARGER_BY: u64 = 4;

impl Inventory {
    /// Marks the small graphics cards of a node that also has a real one. Call it again after
    /// adding devices.
    pub fn mark_display_adapters(&mut self) {
        let sizes = CardSizes::of(&self.devices);
        let has_real_card = self
            .devices
            .iter()
            .any(|device| is_card(device) && !sizes.is_small(device));
        if !has_real_card {
            return;
        }

        for device in &mut self.devices {
            if device.grade() == Some(Grade::Whole) && sizes.is_small(device) {
                device.form = Some(DeviceForm::Display);
            }
        }
    }
}

/// What is known of the memory of a node's cards.
struct CardSizes {
    largest_known: u64,
    /// The models of the cards whose size is unknown, and which count as large.
    presumed_large: Vec<Option<String>>,
}

impl CardSizes {
    fn of(devices: &[Device]) -> Self {
        let mut largest_known = 0;
        let mut presumed_large = Vec::new();
        for card in devices.iter().filter(|device| is_card(device)) {
            if let Some(bytes) = card.memory_bytes {
                largest_known = largest_known.max(bytes);
            } else if is_presumed_large(card) {
                presumed_large.push(card.model.clone());
            }
        }
        Self {
            largest_known,
            presumed_large,
        }
    }

    fn is_small(&self, card: &Device) -> bool {
        if !card.drives_screens || card.partition.is_some() {
            return false;
        }
        if has_display_name(card) {
            return true;
        }

        let Some(bytes) = card.memory_bytes else {
            return false;
        };
        bytes <= ALWAYS_SMALL || (bytes <= SMALL_BY_COMPARISON && self.has_much_larger(card, bytes))
    }

    /// Whether the node has a card with `LARGER_BY` times the `bytes` of this one, or presumably
    /// has.
    fn has_much_larger(&self, card: &Device, bytes: u64) -> bool {
        if self.presumed_large.iter().any(|model| *model != card.model) {
            return true;
        }

        // Cards report a little less than the size that they are sold with.
        (bytes - bytes / 16) * LARGER_BY <= self.largest_known
    }
}

fn is_card(device: &Device) -> bool {
    device.kind == Kind::Gpu
        && !device.is_passed_through()
        && matches!(device.grade(), Some(Grade::Whole | Grade::Partition))
}

/// A card whose size is unknown counts as large if it only computes, or if a fault hides that size.
fn is_presumed_large(card: &Device) -> bool {
    if !card.drives_screens {
        return true;
    }
    card.health().state == HealthState::Unhealthy && !has_display_name(card)
}

fn has_display_name(card: &Device) -> bool {
    let Some(model) = &card.model else {
        return false;
    };
    text::words(model).any(|word| DISPLAY_MODELS.contains(&word.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::family::{DeviceRole, Family, FamilySpec};
    use crate::model::health::Health;
    use crate::model::inventory::Node;

    /// The models that are marked as display adapters. Each card is given as its model, its GiB,
    /// and whether its PCI class is VGA. One with no size has a fault.
    fn displays(cards: &[(&str, Option<u64>, bool)]) -> Vec<String> {
        let spec = FamilySpec::new(Family::Amd, Kind::Gpu, None, DeviceRole::Gpu);
        let mut devices = Vec::new();
        for (number, &(model, gib, is_vga)) in cards.iter().enumerate() {
            let mut card = Device::new(&spec, number);
            card.model = Some(model.to_owned());
            card.memory_bytes = gib.map(|gib| gib << 30);
            card.drives_screens = is_vga;
            if gib.is_none() {
                card.set_health(Health::unhealthy("it is lost", "it is found"));
            }
            devices.push(card);
        }

        let mut inventory = Inventory::new(Node::default(), devices);
        inventory.mark_display_adapters();
        inventory
            .devices
            .into_iter()
            .filter(|card| card.form == Some(DeviceForm::Display))
            .filter_map(|card| card.model)
            .collect()
    }

    #[test]
    fn a_small_graphics_card_beside_a_real_one_is_a_display_adapter() {
        assert_eq!(
            displays(&[("A100", Some(80), false), ("DGX Display", Some(4), true)]),
            ["DGX Display"]
        );
        assert_eq!(
            displays(&[("A100", None, false), ("GeForce GT 710", None, true)]),
            ["GeForce GT 710"]
        );
        assert_eq!(
            displays(&[("RTX A6000", Some(48), true), ("RTX 3050", Some(8), true)]),
            ["RTX 3050"]
        );
        assert_eq!(
            displays(&[("A100", None, false), ("RTX 3050", Some(8), true)]),
            ["RTX 3050"]
        );
        assert_eq!(
            displays(&[("RTX A6000", None, true), ("RTX 3050", Some(8), true)]),
            ["RTX 3050"]
        );
        assert_eq!(
            displays(&[("RTX 5090", Some(31), true), ("RTX 4060", Some(8), true)]),
            ["RTX 4060"]
        );
    }

    #[test]
    fn other_cards_are_real() {
        assert!(displays(&[("T400", Some(4), true)]).is_empty());
        assert!(displays(&[("T400", Some(4), true), ("T600", Some(4), true)]).is_empty());
        assert!(displays(&[("RTX 4090", Some(24), true), ("RTX 3070", Some(8), true)]).is_empty());
        assert!(displays(&[("RTX 3070", None, true), ("RTX 3070", Some(8), true)]).is_empty());
        assert!(displays(&[("A100", Some(80), false), ("Tesla P4", Some(8), false)]).is_empty());
        assert!(displays(&[("H100", Some(80), false), ("RTX A4000", Some(16), true)]).is_empty());
    }
}
