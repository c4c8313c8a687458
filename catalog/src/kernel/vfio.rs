//! A function's IOMMU group: `iommu_group/devices` (`Documentation/driver-api/vfio.rst`).

use crate::kernel::pci::Bus;
use crate::model::device::Device;
use crate::model::vfio_group::VfioGroup;
use crate::root::Root;

/// Beside vfio's own, the drivers that start no DMA, and so leave a group open to vfio.
const HARMLESS_DRIVERS: [&str; 2] = ["pci-stub", "pcieport"];

/// `None` for a device that is not passed through, or is in no group, as where the IOMMU is off.
pub(crate) fn read_group(root: &Root, bus: &Bus<'_>, device: &Device) -> Option<VfioGroup> {
    if !device.is_passed_through() {
        return None;
    }

    let directory = bus.function(device.pci?).directory.join("iommu_group");
    let number = directory.link()?.rsplit('/').next()?.parse().ok()?;
    let members = directory
        .join("devices")
        .list()
        .iter()
        .filter_map(|entry| entry.name().parse().ok())
        .collect();

    let mut group = VfioGroup {
        number,
        members,
        obstacle: None,
    };
    group.obstacle = find_obstacle(root, bus, &group);
    Some(group)
}

fn find_obstacle(root: &Root, bus: &Bus<'_>, group: &VfioGroup) -> Option<String> {
    let number = group.number;
    if group.members.is_empty() {
        return Some(format!("IOMMU group {number} cannot be listed"));
    }

    for &member in &group.members {
        if let Some(driver) = bus.function(member).driver()
            && !driver.contains("vfio")
            && !HARMLESS_DRIVERS.contains(&driver.as_str())
        {
            return Some(format!(
                "{member} is in IOMMU group {number} too, and is bound to {driver}"
            ));
        }
    }

    let missing = group.files().into_iter().find(|file| !root.exists(file))?;
    Some(format!("{missing} is missing"))
}
