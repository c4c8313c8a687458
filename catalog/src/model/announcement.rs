//! What a driver or the kernel says once, and what no later reading may show.

use serde::{Deserialize, Serialize};

use crate::model::device::{Device, LinkKind, Numbering};
use crate::model::family::Family;
use crate::model::fault::{FaultSource, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::inventory::Inventory;
use crate::model::pci::PciAddress;
use crate::model::problem::ProblemCode;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    pub subject: Subject,
    pub code: FaultCode,
    pub source: FaultSource,
    /// In devagent's own words. It has no text that a user could have written.
    pub reason: String,
    pub verdict: Verdict,
}

/// The devices that an announcement is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Subject {
    /// The card at this address, with all its partitions.
    Card(PciAddress),
    /// The partitions that have this number, or the whole card if it is not divided in that way.
    Partition(PciAddress, Numbering, u32),
    /// The device at this address, or all those below the bridge at this address.
    Path(PciAddress),
    /// The device of this family that has this number.
    Numbered(Family, Numbering, u32),
    /// Every device of the family.
    Family(Family),
    /// Every GPU that is joined to the node's NVSwitches.
    SwitchedGpus,
}

/// What an announcement means for the device's next user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// It goes only to the history. An application's own error is such a one.
    Notice,
    /// The device stays usable, and has this warning for a while.
    Warning(ProblemCode),
    /// A bad program can cause it, so it is a notice until different jobs have met it.
    Suspect(Remedy),
    /// A fault of those devices whose present reading shows one too, and otherwise a notice.
    IfConfirmed(Remedy),
    Fault(Remedy),
    /// A fault from which the driver is recovering by itself, and whose end it will announce.
    Recovering,
    /// The driver has recovered from the fault that has this code.
    Recovered,
}

impl Subject {
    /// The devices that are meant.
    pub fn devices<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Device> {
        let all = &inventory.devices;
        let devices: Vec<&Device> = all.iter().filter(|device| self.includes(device)).collect();
        if *self != Self::SwitchedGpus || !devices.is_empty() {
            return devices;
        }

        // Only NVML tells the links. A board with NVSwitches joins all its whole GPUs to them.
        all.iter()
            .filter(|device| device.family == Family::Nvidia && device.partition.is_none())
            .filter(|device| !device.is_set_aside())
            .collect()
    }

    fn includes(&self, device: &Device) -> bool {
        match *self {
            Self::Card(pci) => device.pci == Some(pci),
            Self::Partition(pci, numbering, number) => {
                device.pci == Some(pci) && device.number(numbering).is_none_or(|own| own == number)
            }
            Self::Path(pci) => device.pci == Some(pci) || is_below(device, pci),
            Self::Numbered(family, numbering, number) => {
                device.family == family && device.number(numbering) == Some(number)
            }
            Self::Family(family) => device.family == family,
            Self::SwitchedGpus => device
                .links
                .iter()
                .any(|link| link.kind == LinkKind::NvSwitch),
        }
    }

    /// The address of the one card that is meant, if the subject gives it.
    pub fn card(&self) -> Option<PciAddress> {
        match *self {
            Self::Card(pci) | Self::Partition(pci, ..) => Some(pci),
            Self::Path(_) | Self::Numbered(..) | Self::Family(_) | Self::SwitchedGpus => None,
        }
    }
}

fn is_below(device: &Device, bridge: PciAddress) -> bool {
    let Some(path) = &device.pci_path else {
        return false;
    };
    let bridge = bridge.to_string();
    path.split('/').any(|hop| hop == bridge)
}

impl Verdict {
    /// The verdict on an announcement that may have been dealt with long ago.
    pub fn when_old(self) -> Self {
        match self {
            Self::Fault(remedy) | Self::IfConfirmed(remedy) => Self::IfConfirmed(remedy),
            Self::Recovering => Self::IfConfirmed(Remedy::Wait),
            Self::Notice | Self::Warning(_) | Self::Suspect(_) => Self::Notice,
            Self::Recovered => Self::Recovered,
        }
    }
}
