//! A function's IOMMU group (`Documentation/ABI/testing/sysfs-kernel-iommu_groups`).

use crate::model::settings::Iommu;
use crate::root::{Entry, Root};

pub(crate) fn mode(function: &Entry<'_>) -> Option<Iommu> {
    let group = function.join("iommu_group");
    match group.join("type").text().as_deref() {
        Some("identity") => Some(Iommu::Passthrough),
        Some("DMA" | "DMA-FQ") => Some(Iommu::Translating),
        None if !group.exists() => Some(Iommu::Off),
        _ => None,
    }
}

/// Whether any function is set aside for virtual machines, which need ACS and the IOMMU.
pub(crate) fn isolates_guests(root: &Root) -> bool {
    let bound = root.sys("bus/pci/drivers/vfio-pci").list_unsorted();
    bound.iter().any(|entry| entry.name().contains(':'))
}
