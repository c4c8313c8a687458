//! The NVSwitches of an HGX board up to Hopper. Later ones are not on the PCI bus.

use crate::kernel::pci::{Bus, presence};
use crate::model::bus_faults::{self, Presence, SwitchLoss};
use crate::model::device::{Device, LinkKind};
use crate::model::family::Family;
use crate::model::pci::PciAddress;
use crate::root::{Entry, Root};

const VENDOR: u16 = 0x10de;
const OTHER_BRIDGE_CLASS: u32 = 0x0680;
/// The switches for V100, A100 and H100. Old chipsets have the same vendor and class.
const PRODUCTS: [u16; 3] = [0x1ac2, 0x1af1, 0x22a3];

/// Has the root remember each switch, so that one which goes is missed.
pub(crate) fn remember(bus: &Bus<'_>) {
    for function in bus.of_class(OTHER_BRIDGE_CLASS) {
        if function.vendor() == Some(VENDOR)
            && function.product().is_some_and(|id| PRODUCTS.contains(&id))
        {
            function.directory.remember();
        }
    }
}

/// Gives each GPU that depends on the switches a fault if one of them is lost.
pub(crate) fn check(root: &Root, devices: &mut [Device]) {
    if !devices.iter().any(may_use_switches) {
        return;
    }
    let Some(fault) = bus_faults::of_switches(&lost_switches(root)) else {
        return;
    };

    // The links are unknown without NVML, and it may show none once a switch is lost.
    let are_links_known = devices.iter().any(has_switched_link);
    for device in devices {
        if may_use_switches(device) && (has_switched_link(device) || !are_links_known) {
            device.vitals.bus_faults.push(fault.clone());
        }
    }
}

/// A MIG instance has no NVLink, and neither has the card for the console.
fn may_use_switches(device: &Device) -> bool {
    device.family == Family::Nvidia
        && device.sysfs.is_some()
        && device.partition.is_none()
        && !device.drives_screens
}

fn has_switched_link(device: &Device) -> bool {
    device
        .links
        .iter()
        .any(|link| link.kind == LinkKind::NvSwitch)
}

fn lost_switches(root: &Root) -> Vec<(PciAddress, SwitchLoss)> {
    let mut lost = Vec::new();
    let mut is_any_bound = false;
    for switch in root.remembered() {
        let Ok(address) = switch.name().parse() else {
            continue;
        };
        match loss_of(&switch) {
            Some(loss) => lost.push((address, loss)),
            None => is_any_bound = true,
        }
    }

    // Where none has a driver, the switches are another machine's to manage, or not set up yet.
    if !is_any_bound {
        lost.retain(|&(_, loss)| loss != SwitchLoss::Unbound);
    }
    lost
}

fn loss_of(switch: &Entry<'_>) -> Option<SwitchLoss> {
    let Some(driver) = switch.join("driver").link() else {
        return if switch.exists() {
            Some(SwitchLoss::Unbound)
        } else {
            Some(SwitchLoss::Gone)
        };
    };

    // A virtual machine resets its own switches as it likes.
    if !driver.contains("vfio") && presence::read_if_awake(switch) == Presence::OffBus {
        return Some(SwitchLoss::OffBus);
    }
    None
}
