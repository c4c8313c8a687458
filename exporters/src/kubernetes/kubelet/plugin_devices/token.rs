//! One entry in the list that the kubelet gets for a resource.

use std::collections::BTreeSet;

use crate::kubernetes::kubelet::allocation::{SUFFIX_SEPARATOR, UNIT_PREFIX};
use crate::shared::resources::Division;

#[derive(Clone, Debug)]
pub struct Token {
    pub id: String,
    /// The index of its device in the inventory. A pool or a group gives its first device.
    pub device: usize,
    pub(super) unit: Option<u32>,
    /// The kubelet is told that a token which is not offered is unhealthy.
    pub is_offered: bool,
}

impl Token {
    /// The token is not yet offered.
    pub(super) fn new(id: String, device: usize) -> Self {
        Self {
            id,
            device,
            unit: None,
            is_offered: false,
        }
    }

    /// A token for each of a device's slots or units. None is offered yet.
    pub(super) fn all_of_device(device: usize, stem: &str, division: Division) -> Vec<Self> {
        match division {
            Division::Slots(count) => (0..count)
                .map(|slot| Self::for_slot(device, stem, slot))
                .collect(),
            Division::Units(count) => (0..count)
                .map(|unit| Self::for_unit(device, stem, unit))
                .collect(),
        }
    }

    pub(super) fn stem(&self) -> &str {
        self.id.split(SUFFIX_SEPARATOR).next().unwrap_or_default()
    }

    fn for_slot(device: usize, stem: &str, slot: u32) -> Self {
        let id = match slot {
            0 => stem.to_owned(),
            _ => format!("{stem}{SUFFIX_SEPARATOR}{slot}"),
        };
        Self::new(id, device)
    }

    fn for_unit(device: usize, stem: &str, unit: u32) -> Self {
        let id = format!("{stem}{SUFFIX_SEPARATOR}{UNIT_PREFIX}{unit}");
        Self {
            unit: Some(unit),
            ..Self::new(id, device)
        }
    }
}

/// Gives one device's slots their `old` ids, unless their number has changed or a pod holds one
/// that is not among the old.
pub(super) fn keep_ids(slots: &mut [Token], old: &[&Token], held_ids: &BTreeSet<&String>) {
    let fits = old.len() == slots.len()
        && slots.iter().all(|slot| {
            let is_lost = held_ids.contains(&slot.id) && !old.iter().any(|old| old.id == slot.id);
            slot.unit.is_none() && !is_lost
        });
    if !fits {
        return;
    }
    for (slot, old) in slots.iter_mut().zip(old) {
        slot.id.clone_from(&old.id);
    }
}
