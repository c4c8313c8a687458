//! The kernel's interfaces that several families read. Nothing here knows a family.

pub(crate) mod counters;
mod cpus;
pub(crate) mod drm;
pub(crate) mod hwmon;
pub(crate) mod ioctl;
pub(crate) mod iommu;
pub(crate) mod link;
pub(crate) mod lldp;
pub(crate) mod log;
pub(crate) mod node;
mod numa;
pub(crate) mod open_files;
pub(crate) mod pci;
pub(crate) mod pci_names;
pub(crate) mod power;
pub(crate) mod recording;
pub(crate) mod umad;
pub(crate) mod vfio;
