//! Which devices the model in a selector means. That model is in lower case, with nothing between
//! its words.

use itertools::Itertools;

use crate::model::device::Device;
use crate::text;

/// A selector's model may be a device's model, architecture, partition profile, fabric or vendor.
pub(super) fn is_of_model(device: &Device, model: &str) -> bool {
    let profile = device
        .partition
        .as_ref()
        .and_then(|partition| partition.profile.as_deref());
    let fabric = device
        .nic
        .as_ref()
        .and_then(|nic| nic.fabric)
        .map(|fabric| fabric.to_string());
    let vendor = device.vendor.map(|vendor| vendor.to_string());
    let names = [
        device.architecture.as_deref(),
        profile,
        fabric.as_deref(),
        vendor.as_deref(),
    ];
    has_model_name(device, model)
        || names
            .iter()
            .any(|name| name.is_some_and(|name| text::has_words(name, model)))
}

/// A device with a name from a database still answers to the one from its driver.
pub(super) fn has_model_name(device: &Device, model: &str) -> bool {
    if device
        .label_model()
        .is_some_and(|name| text::has_words(name, model))
    {
        return true;
    }
    match &device.model {
        Some(name) if device.has_looked_up_model() => text::has_words(&certain_part(name), model),
        _ => false,
    }
}

/// What is true of a card whose name may list several products: `Radeon RX 7900` for `Radeon RX
/// 7900 XT/7900 XTX`. Such a card must not be granted as the best of them.
fn certain_part(name: &str) -> String {
    let Some((first, others)) = name.split_once('/') else {
        return name.to_owned();
    };

    let mut certain = Vec::new();
    for word in text::words(first) {
        if !word.contains(|c: char| c.is_ascii_digit()) {
            certain.push(word);
            continue;
        }
        if others
            .split('/')
            .all(|other| other.to_ascii_lowercase().contains(&word))
        {
            certain.push(word);
        }
        break;
    }
    certain.iter().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::inventory_of;

    fn selecting(name: &str) -> String {
        let mut card = inventory_of("mi300x").devices.remove(0);
        card.model = Some("gfx1100".to_owned());
        card.show_model(name.to_owned());
        ["gfx1100", "radeon", "rx7900", "7900xt", "7900xtx", "7700"]
            .into_iter()
            .filter(|model| is_of_model(&card, model))
            .join(" ")
    }

    #[test]
    fn a_card_answers_to_its_chip_and_to_what_is_certain_of_its_product() {
        assert_eq!(
            selecting("AMD Radeon RX 7900 XTX"),
            "gfx1100 radeon rx7900 7900xtx"
        );
        assert_eq!(
            selecting("AMD Radeon RX 7900 XT/7900 XTX/7900M"),
            "gfx1100 radeon rx7900"
        );
        assert_eq!(selecting("AMD Radeon RX 7700 / 7900 XT"), "gfx1100 radeon");
    }
}
