//! The facts of each chip that the driver has compiled in, and that sysfs does not show, or shows
//! only to root.

use std::ops::RangeInclusive;

use crate::kernel::pci;
use crate::model::device::Device;
use crate::model::family::Grouping;

pub(super) struct Chip {
    pci_device_ids: RangeInclusive<u16>,
    architecture: &'static str,
    model: &'static str,
    cores: u32,
    memory_gib: u64,
    pub grouping: Grouping,
}

const TORUS: Grouping = Grouping::Aligned(&[1, 4, 8, 16]);

static CHIPS: [Chip; 5] = [
    Chip {
        pci_device_ids: 0x7064..=0x7067,
        architecture: "inf1",
        model: "Inferentia",
        cores: 4,
        memory_gib: 8,
        grouping: Grouping::Consecutive,
    },
    Chip {
        pci_device_ids: 0x7164..=0x7164,
        architecture: "trn1",
        model: "Trainium1",
        cores: 2,
        memory_gib: 32,
        grouping: TORUS,
    },
    Chip {
        pci_device_ids: 0x7264..=0x7264,
        architecture: "inf2",
        model: "Inferentia2",
        cores: 2,
        memory_gib: 32,
        grouping: Grouping::Consecutive,
    },
    Chip {
        pci_device_ids: 0x7364..=0x7364,
        architecture: "trn2",
        model: "Trainium2",
        cores: 8,
        memory_gib: 96,
        grouping: TORUS,
    },
    Chip {
        pci_device_ids: 0x7564..=0x7565,
        architecture: "trn3",
        model: "Trainium3",
        cores: 8,
        memory_gib: 144,
        grouping: Grouping::Consecutive,
    },
];

impl Chip {
    pub fn of(function: &pci::Function<'_>) -> Option<&'static Self> {
        let id = function.id()?;
        CHIPS
            .iter()
            .find(|chip| chip.pci_device_ids.contains(&id.device))
    }

    pub fn by_architecture(architecture: &str) -> Option<&'static Self> {
        CHIPS
            .iter()
            .find(|chip| chip.architecture.eq_ignore_ascii_case(architecture))
    }

    pub fn describe(&self, device: &mut Device) {
        device.architecture = Some(self.architecture.to_owned());
        device.model = Some(self.model.to_owned());
        device.cores = Some(self.cores);
        device.memory_bytes = Some(self.memory_gib << 30);
    }
}
