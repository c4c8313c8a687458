//! What a NIC is for, to judge by its board and its place.

use crate::model::device::Device;
use crate::model::nic::Fabric;
use crate::model::pci::PciAddress;

/// What tells apart NICs that have the same chip. One that is for storage is on another board,
/// fabric or switch, or has a second function.
#[derive(PartialEq)]
pub(super) struct NicRole<'a> {
    board_id: Option<&'a str>,
    fabric: Option<Fabric>,
    pub has_second_function: bool,
    pub is_beside_accelerator: bool,
}

impl<'a> NicRole<'a> {
    pub fn of(device: &'a Device, all: &[Device]) -> Self {
        Self {
            board_id: device.vitals.board_id.as_deref(),
            fabric: device.fabric(),
            has_second_function: has_second_function(device, all),
            is_beside_accelerator: is_beside_accelerator(device, all),
        }
    }
}

/// Whether another physical device is in the same PCI slot.
pub(crate) fn has_second_function(nic: &Device, all: &[Device]) -> bool {
    let Some(own) = nic.pci else {
        return false;
    };
    all.iter()
        .filter(|other| other.is_physical())
        .filter_map(|other| other.pci)
        .any(|other| {
            other != own
                && PciAddress {
                    function: own.function,
                    ..other
                } == own
        })
}

/// Whether a PCIe switch joins the NIC to an accelerator, as is so for the NICs that carry the
/// jobs' traffic.
pub(crate) fn is_beside_accelerator(nic: &Device, all: &[Device]) -> bool {
    let Some(switch) = pcie_switch(nic) else {
        return false;
    };
    all.iter()
        .any(|other| !other.is_nic() && pcie_switch(other) == Some(switch))
}

/// The first three parts of a device's PCI path: its host bridge, its root port and its topmost
/// switch.
pub(super) fn pcie_switch(device: &Device) -> Option<&str> {
    let path = device.pci_path.as_deref()?;
    let (end, _) = path.match_indices('/').nth(2)?;
    Some(&path[..end])
}
