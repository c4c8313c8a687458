//! An error that a driver announces once, and that no later reading shows.

use serde::{Deserialize, Serialize};

use crate::model::device::{Device, Numbering};
use crate::model::pci::PciAddress;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub code: FaultCode,
    pub pci: PciAddress,
    /// The number that identifies the affected partitions. `None` if the whole card is affected.
    pub partition: Option<(Numbering, u32)>,
    pub reason: String,
    /// `None` for an error that harms no later job, and so is only a notice.
    pub remedy: Option<Remedy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultCode {
    /// An error of NVIDIA's driver, by its number.
    Xid(u32),
}

/// What brings a faulty device back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remedy {
    /// The fault clears once the device has stayed quiet.
    Wait,
    /// The fault stands until a reboot, or until an operator acknowledges it.
    Reboot,
}

impl Fault {
    /// Whether the fault concerns this device. A partition's fault concerns the whole card if the
    /// card is not divided in that way.
    pub fn concerns(&self, device: &Device) -> bool {
        if device.pci != Some(self.pci) {
            return false;
        }
        match self.partition {
            Some((numbering, number)) => device.number(numbering).is_none_or(|own| own == number),
            None => true,
        }
    }
}
