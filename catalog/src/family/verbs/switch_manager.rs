//! The ConnectX functions of an HGX B200 or B300 board, through which Fabric Manager reaches the
//! NVSwitches.
//!
//! They look like InfiniBand NICs with an active port. Only their vital product data tells them
//! apart.

use std::io::ErrorKind;

use crate::family::rules::Scan;
use crate::family::verbs::products::MELLANOX;
use crate::model::device::Device;
use crate::model::form::DeviceForm;
use crate::model::nic::{Fabric, NicForm};
use crate::model::pci::PciId;

/// The text that such a function has in its `vpd` file.
pub(super) const MARKER: &str = "SMDL=SW_MNG";
/// The kernel fetches the `vpd` file from the card four bytes at a time, and the marker is near its
/// start.
const READ_LIMIT: usize = 1024;

pub(super) fn set_aside(scan: &Scan<'_>, devices: &mut [Device]) {
    let has_efa = devices
        .iter()
        .any(|device| device.fabric() == Some(Fabric::Efa));

    for device in devices {
        if !could_be_manager(device) {
            continue;
        }
        let Some(address) = device.pci else { continue };

        let vpd = scan.pci.function(address).directory.join("vpd");
        let is_manager = match vpd.head(READ_LIMIT) {
            Ok(data) => String::from_utf8_lossy(&data).contains(MARKER),
            // Only root may read the file. An instance with EFAs has no InfiniBand network, so
            // there the function can only be a manager.
            Err(error) => has_efa && error.kind() == ErrorKind::PermissionDenied,
        };
        if is_manager {
            device.set_aside(DeviceForm::SwitchManager, "it only manages the NVSwitches");
            device.sysfs = None;
            device.nodes.clear();
            device.shared_nodes.clear();
        }
    }
}

fn could_be_manager(device: &Device) -> bool {
    let Some(nic) = &device.nic else { return false };
    let is_connectx_7_or_later = matches!(
        device.pci_id,
        Some(PciId {
            vendor: MELLANOX,
            device: 0x1021..=0x10ff
        })
    );
    is_connectx_7_or_later
        && nic.fabric == Some(Fabric::InfiniBand)
        && nic.form == NicForm::Physical
}
