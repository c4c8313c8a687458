//! The labels of Habana's feature discovery.

use crate::family::rules::{Labelling, Labels};

pub(super) fn of(labelling: &Labelling<'_>) -> Labels {
    let first = labelling.devices[0];
    let device_id = first.pci_id.map(|id| format!("{:04x}", id.device));
    let firmware = first.vitals.firmware_version.as_deref();

    let labels = [
        ("device.count", Some(labelling.devices.len().to_string())),
        ("device.name", first.architecture.clone()),
        ("device.id", device_id),
        ("device.type", first.model.clone()),
        ("driver.version", first.driver_version.clone()),
        ("fw.version", firmware.and_then(firmware_version)),
        ("machine.type", labelling.node.product.clone()),
    ];
    labels
        .map(|(name, value)| (format!("habana.ai/{name}"), value))
        .into()
}

/// Finds `50.0.0` in `Zephyr 2.7.2-hl-gaudi2-1.16.0-fw-50.0.0-sec-9 (…)`.
fn firmware_version(description: &str) -> Option<String> {
    let (_, rest) = description.split_once("-fw-")?;
    rest.split(['-', ' ']).next().map(str::to_owned)
}
