//! Relates partitions to their card, under whose id their common faults and cordons are kept.

use std::collections::BTreeMap;

use devagent_catalog::{Device, DeviceId, Fault, FaultCode, Health, HealthState, TestLevel};
use itertools::Itertools;

/// The `counts` of a `test-failed` have each test that has failed, with its level as one of these.
pub(super) const FAILED_QUICK: u64 = 1;
pub(super) const FAILED_FULL: u64 = 2;

/// The id that a device's card has while it is whole.
pub fn card_of(device: &Device) -> DeviceId {
    device.card_id().unwrap_or_else(|| device.id.clone())
}

/// Whether a cordon or a fault under this id holds for the device. That of a card holds for the
/// partitions that the card is later divided into.
pub(super) fn covers(id: &DeviceId, device: &Device) -> bool {
    device.id == *id || device.card_id().as_ref() == Some(id)
}

/// Whether a device would be in service but for a fence.
pub fn is_only_fenced(device: &Device) -> bool {
    device.health().state == HealthState::Cordoned
        && device.cordon.is_none()
        && device.faults().is_empty()
}

/// The level of the tests that a card with these faults has to pass after its cure.
pub fn level_to_pass<'a>(faults: impl IntoIterator<Item = &'a Fault>) -> TestLevel {
    for fault in faults {
        if fault.code == FaultCode::TestFailed
            && fault.counts.values().any(|&level| level >= FAILED_FULL)
        {
            return TestLevel::Full;
        }
    }
    TestLevel::Quick
}

/// The devices of each card, under the card's id.
pub fn by_card<'a>(
    devices: impl IntoIterator<Item = &'a Device>,
) -> BTreeMap<DeviceId, Vec<&'a Device>> {
    let mut cards: BTreeMap<DeviceId, Vec<&Device>> = BTreeMap::new();
    for device in devices {
        cards.entry(card_of(device)).or_default().push(device);
    }
    cards
}

/// The reading of a card's first device that is not incomplete, or else that of its first device.
pub(super) fn reading_of_card(devices: &[&Device]) -> Health {
    let device = devices
        .iter()
        .find_or_first(|device| device.health().state != HealthState::Incomplete);
    match device {
        Some(device) => device.reading(),
        None => Health::missing(),
    }
}
