//! The IOMMU group of a device that is bound to vfio for a virtual machine.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::pci::PciAddress;

/// The functions that the IOMMU cannot keep apart. Whoever opens the group has them all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct VfioGroup {
    pub number: u32,
    #[schema(value_type = Vec<String>)]
    pub members: Vec<PciAddress>,
    /// Why the group cannot be opened, if it cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
}

impl VfioGroup {
    /// The device files that a virtual machine's monitor opens.
    pub fn files(&self) -> [String; 2] {
        [
            "/dev/vfio/vfio".to_owned(),
            format!("/dev/vfio/{}", self.number),
        ]
    }
}
