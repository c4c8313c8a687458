//! The part of a scan that reads how the host has set the devices up.

use std::collections::HashMap;

use crate::kernel::iommu;
use crate::kernel::pci::{capabilities, function_directory};
use crate::model::device::Device;
use crate::model::inventory::Inventory;
use crate::model::nic::Fabric;
use crate::model::pci::PciAddress;
use crate::model::settings::PathSettings;
use crate::model::{gpudirect, storage_nics};
use crate::root::Root;
use crate::scan::pcie;

/// Reads the PCIe links and their errors, and the settings on a second thread, so that those add
/// nothing to the time of a scan.
pub(super) fn read_beside_links(
    root: &Root,
    devices: Vec<Device>,
    is_virtual: bool,
) -> Vec<Device> {
    if devices.is_empty() || (is_virtual && !devices.iter().any(has_ports_to_read)) {
        return devices;
    }

    let unread = devices.clone();
    let wait_for_settings = root.start_guarded(move |root| {
        let mut devices = unread.clone();
        read(root, &mut devices, is_virtual);
        devices
    });
    if is_virtual {
        return wait_for_settings();
    }

    let mut devices = root.guarded(move |root| {
        let mut devices = devices.clone();
        pcie::read_links(root, &mut devices);
        pcie::read_errors(root, &mut devices);
        devices
    });
    for (device, read) in devices.iter_mut().zip(wait_for_settings()) {
        device.nic = read.nic;
        device.vitals.settings = read.vitals.settings;
    }
    devices
}

fn has_ports_to_read(device: &Device) -> bool {
    let fabric = device.fabric();
    matches!(fabric, Some(Fabric::InfiniBand | Fabric::Roce))
}

/// Reads the settings of an inventory's devices again, with the rights of this process. An agent
/// lacks those that the config space takes. The devices' warnings stay as they are.
pub fn read_settings(root: &Root, inventory: Inventory) -> Inventory {
    root.guarded(move |root| {
        let mut inventory = inventory.clone();
        read(root, &mut inventory.devices, inventory.node.is_virtual);
        inventory
    })
}

/// Reads the settings of the NICs whose ports have gone up or down since `earlier`.
pub(super) fn follow_links(root: &Root, devices: &mut [Device], earlier: &[Device]) {
    let mut has_changed = false;
    for (device, earlier) in devices.iter_mut().zip(earlier) {
        if device.nic != earlier.nic {
            read_from_driver(root, device);
            has_changed = true;
        }
    }
    if has_changed {
        storage_nics::mark(devices);
    }
}

fn read(root: &Root, devices: &mut [Device], is_virtual: bool) {
    for device in devices.iter_mut() {
        read_from_driver(root, device);
        if !is_virtual && let Some(address) = device.pci {
            device.vitals.settings.iommu = iommu::mode(&function_directory(root, address));
        }
    }
    if !is_virtual {
        read_paths(root, devices);
    }
}

fn read_from_driver(root: &Root, device: &mut Device) {
    if let Some(directory) = device.sysfs.clone() {
        let rules = device.family.rules();
        rules.read_settings(root, &root.at(directory), device);
    }
}

fn read_paths(root: &Root, devices: &mut [Device]) {
    let ends: Vec<usize> = (0..devices.len())
        .filter(|&index| gpudirect::may_have_path(&devices[index], devices))
        .collect();
    if ends.is_empty()
        || devices.iter().any(Device::is_passed_through)
        || iommu::isolates_guests(root)
    {
        return;
    }

    let mut bridges = HashMap::new();
    for index in ends {
        let device = &mut devices[index];
        device.vitals.settings.path = Some(read_path(root, device, &mut bridges));
    }
}

/// `bridges` has what is known of the bridges that were read for other devices.
fn read_path(
    root: &Root,
    device: &Device,
    bridges: &mut HashMap<PciAddress, Option<bool>>,
) -> PathSettings {
    let mut path = PathSettings::default();
    for bridge in gpudirect::bridges_in_switch(device) {
        let redirects = bridges
            .entry(bridge)
            .or_insert_with(|| capabilities::redirects_peers(&function_directory(root, bridge)));
        if let Some(redirects) = *redirects {
            path.acs_redirects.insert(bridge, redirects);
        }
    }

    if device.is_nic()
        && let Some(address) = device.pci
    {
        let function = function_directory(root, address);
        path.read_request_bytes = capabilities::read_request_bytes(&function);
    }
    path
}
