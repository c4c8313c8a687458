//! The facts in which devices of one model can differ: their links, firmware and errors.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::fault::{Counts, Fault};
use crate::model::pci::PciAddress;
use crate::model::problem::Problem;
use crate::model::settings::Settings;

pub(crate) const AER_FATAL: &str = "aer_fatal";
pub(crate) const AER_NONFATAL: &str = "aer_nonfatal";
pub(crate) const AER_CORRECTABLE: &str = "aer_correctable";
/// A root port's count of the fatal errors that any of several cards below it may have had.
pub(crate) const AER_FATAL_BELOW: &str = "aer_fatal_below";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Vitals {
    /// The links from the device up to the root. There are none in a virtual machine, or while the
    /// card sleeps.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pcie: Vec<PcieHop>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub firmware_version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vbios_version: Option<String>,
    /// Tells boards with the same chip apart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub board_id: Option<String>,
    /// The NVLinks or XGMI links that are up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live_links: Option<u32>,
    /// The counters of its link's and its ports' errors that are not 0.
    #[serde(skip_serializing_if = "Counts::is_empty")]
    #[schema(value_type = HashMap<String, u64>)]
    pub errors: Counts,
    /// The counters of PCIe errors that are not 0, for each bridge above it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = HashMap<String, HashMap<String, u64>>)]
    pub bridge_errors: BTreeMap<PciAddress, Counts>,
    /// What makes the hardware slow the chip down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slowdown: Option<String>,
    /// Memory that is in use, and that none of its processes accounts for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leaked_memory_bytes: Option<u64>,
    /// Its compute mode lets only one process use it at a time.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub admits_one_process: bool,
    /// It is an NVIDIA GPU that is part of the CPU, and works in the machine's memory.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shares_host_memory: bool,
    /// The driver has refused a check that it allows only to a root with all capabilities.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_root_only_facts: bool,
    #[serde(skip_serializing_if = "Settings::is_empty")]
    pub settings: Settings,
    #[serde(skip)]
    pub(crate) busy_speed: Option<BusySpeed>,
    /// The faults that the PCI bus shows. They become part of the device's.
    #[serde(skip)]
    pub(crate) bus_faults: Vec<Fault>,
    /// The warnings that the device has once its latched faults are acknowledged.
    #[serde(skip)]
    pub hidden_warnings: Vec<Problem>,
}

/// The speed of a GPU's own link when the GPU was last busy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BusySpeed {
    pub speed_gts: f64,
    pub best_speed_gts: f64,
    /// The GPU is still busy. This need not be set for a link at its best speed.
    pub is_current: bool,
}

/// One PCIe link. The best width and speed are those that both of its ends can do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PcieHop {
    /// Its end that is further from the root.
    pub from: PciAddress,
    pub width: u32,
    pub best_width: u32,
    /// Unknown for a GPU's own link, which slows down while the GPU is idle.
    pub speed_gts: Option<f64>,
    pub best_speed_gts: Option<f64>,
}

impl Vitals {
    pub fn is_empty(&self) -> bool {
        let nothing_to_show = Self {
            bus_faults: self.bus_faults.clone(),
            hidden_warnings: self.hidden_warnings.clone(),
            ..Self::default()
        };
        *self == nothing_to_show
    }

    /// The narrowest width on the way to the root.
    pub fn pcie_width(&self) -> Option<u32> {
        self.pcie.iter().map(|hop| hop.width).min()
    }

    /// The lowest speed on the way to the root, leaving out a GPU's own link.
    pub fn pcie_speed_gts(&self) -> Option<f64> {
        self.pcie
            .iter()
            .filter_map(|hop| hop.speed_gts)
            .reduce(f64::min)
    }
}
