//! The part of a scan and of a poll that asks the PCI bus, and no driver.

use std::collections::HashMap;

use crate::family::nvidia::switches;
use crate::kernel::link::LinkReader;
use crate::kernel::pci::aer::ErrorReader;
use crate::kernel::pci::{function_directory, presence};
use crate::kernel::power::may_sleep;
use crate::model::bus_faults::{self, Presence};
use crate::model::degradation;
use crate::model::device::Device;
use crate::model::family::{Kind, Vendor};
use crate::model::fault_code::FaultCode;
use crate::model::health::HealthState;
use crate::model::inventory::Inventory;
use crate::root::Root;

/// What to do about an idle card that a read would keep from falling asleep.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IdleCards {
    Read,
    Skip,
}

/// Reads the bus again, and adds the faults that it shows. `None` if an earlier one has ended or
/// changed, since only a scan tells how the device is without it.
pub(super) fn poll(root: &Root, inventory: &mut Inventory) -> Option<()> {
    let devices = &mut inventory.devices;
    let mut earlier = Vec::new();
    for device in devices.iter_mut() {
        earlier.push(std::mem::take(&mut device.vitals.bus_faults));
    }

    // Only another read can tell whether a card is back.
    let is_any_silent = earlier.iter().flatten().any(|fault| !fault.latched);
    let idle_cards = if is_any_silent {
        IdleCards::Read
    } else {
        IdleCards::Skip
    };
    read_presence(root, devices, idle_cards);
    if !inventory.node.is_virtual {
        read_errors(root, devices);
    }

    for (device, earlier) in devices.iter().zip(earlier) {
        let present = &device.vitals.bus_faults;
        if !earlier.iter().all(|fault| present.contains(fault)) {
            return None;
        }
    }
    add_faults(devices);
    Some(())
}

/// Finds the cards and the NVSwitches that are off the bus.
pub(super) fn read_presence(root: &Root, devices: &mut [Device], idle_cards: IdleCards) {
    let mut by_address = HashMap::new();
    for device in devices.iter_mut() {
        let Some(address) = device.pci else {
            continue;
        };
        if device.sysfs.is_none() || is_being_reset(device) {
            continue;
        }

        let presence = *by_address.entry(address).or_insert_with(|| {
            let function = function_directory(root, address);
            if device.is_nic() {
                // No RDMA driver lets its card sleep, and NICs are many.
                presence::read(&function)
            } else if idle_cards == IdleCards::Skip && would_stay_awake(root, device) {
                Presence::Unknown
            } else {
                presence::read_if_awake(&function)
            }
        });
        let fault = bus_faults::of_presence(presence);
        device.vitals.bus_faults.extend(fault);
    }
    switches::check(root, devices);
}

/// Whether the driver says so. A healthy device has a reason only during a routine reset.
fn is_being_reset(device: &Device) -> bool {
    let health = device.health();
    let is_routine = health.state == HealthState::Healthy && health.reason.is_some();
    let own_guess = bus_faults::of_presence(Presence::JustSilent);
    is_routine
        || device
            .faults()
            .iter()
            .any(|fault| fault.code == FaultCode::Resetting && Some(fault) != own_guess.as_ref())
}

/// Whether a read of the config space would start the card's wait for sleep again. NVIDIA's driver
/// times that wait by itself, and sees no such read.
fn would_stay_awake(root: &Root, device: &Device) -> bool {
    device.vendor != Some(Vendor::Nvidia) && may_fall_asleep(root, device)
}

/// Whether the device is a GPU that has no known user, and that the kernel suspends when it is
/// idle.
fn may_fall_asleep(root: &Root, device: &Device) -> bool {
    device.kind == Kind::Gpu
        && device.processes.is_empty()
        && device
            .pci
            .is_some_and(|address| may_sleep(&function_directory(root, address)))
}

/// Reads the error counters along each device's path.
pub(super) fn read_errors(root: &Root, devices: &mut [Device]) {
    let mut reader = ErrorReader::new(root);
    for device in devices {
        reader.read(device);
        let fault = bus_faults::of_errors(&device.vitals);
        device.vitals.bus_faults.extend(fault);
    }
}

/// Adds what the bus shows to each device's own faults.
pub(super) fn add_faults(devices: &mut [Device]) {
    for device in devices {
        for fault in device.vitals.bus_faults.clone() {
            device.add_fault(fault);
        }
    }
}

pub(super) fn read_links(root: &Root, devices: &mut [Device]) {
    let mut reader = LinkReader::new(root);
    for device in devices {
        reader.read(device);
    }
}

/// Reads the PCIe links of a scan's devices again. That takes many reads of the hardware, so it is
/// kept apart from a poll.
pub fn poll_links(root: &Root, inventory: Inventory) -> Inventory {
    if inventory.node.is_virtual {
        return inventory;
    }
    root.guarded(move |root| {
        let mut inventory = inventory.clone();
        let mut reader = LinkReader::new(root);
        for device in &mut inventory.devices {
            // Each read would keep such a card awake for longer.
            if !device.drives_screens && !may_fall_asleep(root, device) {
                reader.read(device);
            }
        }
        degradation::judge(&mut inventory.devices);
        inventory
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::demo;
    use crate::root::tree::Item;
    use crate::scan::scan;

    #[test]
    fn the_links_of_a_gpu_that_may_fall_asleep_are_not_polled() {
        let mut tree = demo::tree("mi300x").unwrap();
        let mut inventory = scan(&tree.clone().into(), None);
        for (gpu, control) in inventory.devices.iter_mut().zip(["auto", "on"]) {
            let path = gpu.pci_path.as_ref().unwrap();
            let file = format!("/sys/devices/{path}/power/control");
            tree.insert(&file, Item::File(control.into()));
            gpu.vitals.pcie.clear();
        }

        let polled = poll_links(&tree.into(), inventory).devices;
        assert_eq!(polled[0].vitals.pcie_width(), None);
        assert_eq!(polled[1].vitals.pcie_width(), Some(16));
    }
}
