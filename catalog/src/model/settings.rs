//! How the host has set a device up. None of this is a fault, but it can make a job slow.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::pci::PciAddress;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Settings {
    /// Unknown in a virtual machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iommu: Option<Iommu>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_limit_watts: Option<u32>,
    /// Whether the module is loaded by which a NIC reaches an NVIDIA GPU's memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub has_peer_memory: Option<bool>,
    /// Whether the driver and the kernel have dma-buf, which stands in for that module.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub has_dma_buf: Option<bool>,
    /// Only a GPU and a NIC that share a PCIe switch have this, and not in a virtual machine or on
    /// the host of one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<PathSettings>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct PathSettings {
    /// For each bridge between it and its topmost switch, whether ACS redirects there. A bridge
    /// that could not be read is left out.
    #[schema(value_type = HashMap<String, bool>)]
    pub acs_redirects: BTreeMap<PciAddress, bool>,
    /// A NIC's MaxReadReq.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_request_bytes: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Iommu {
    Off,
    Passthrough,
    Translating,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

/// Only an active port of a physical NIC has these.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct PortSettings {
    /// An InfiniBand port's subnet prefix, and the LID of its subnet manager.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subnet: Option<String>,
    /// The MTU of its network interface.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u32>,
    /// The indices of a RoCE port's GIDs that are for RoCE v2, and that are not link-local.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routable_gids: Option<Vec<u32>>,
}

impl Settings {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
