//! Relates partitions to their card, under whose id their common faults and cordons are kept.

use devagent_catalog::{Device, DeviceId};

/// The id that a device's card has while it is whole.
pub(super) fn card_of(device: &Device) -> DeviceId {
    device.card_id().unwrap_or_else(|| device.id.clone())
}

/// Whether a cordon or a fault under this id holds for the device. That of a card holds for the
/// partitions that the card is later divided into.
pub(super) fn covers(id: &DeviceId, device: &Device) -> bool {
    device.id == *id || device.card_id().as_ref() == Some(id)
}
