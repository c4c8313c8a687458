//! The faults that a node's files do not show, as a snapshot records them: those that a driver has
//! announced or that an agent remembers, and the devices that are missing.

use serde::{Deserialize, Serialize};

use crate::kernel::recording::{Answers, Recording};
use crate::model::device::Device;
use crate::model::family::{Family, Kind};
use crate::model::fault::{Fault, FaultSource};
use crate::model::health::{Health, HealthState};
use crate::model::inventory::Inventory;
use crate::model::pci::{PciAddress, PciId};

const SECTION: &str = "faults";

/// It has nothing that identifies the machine, so an anonymous snapshot keeps it as it is.
#[derive(Serialize, Deserialize)]
struct FaultyDevice {
    name: String,
    family: Family,
    kind: Kind,
    model: Option<String>,
    pci: Option<PciAddress>,
    pci_id: Option<PciId>,
    partition: Option<u32>,
    #[serde(default)]
    is_missing: bool,
    faults: Vec<Fault>,
}

impl FaultyDevice {
    /// An agent keeps its GPUs' names when one goes, so a name counts only without an address.
    fn is(&self, device: &Device) -> bool {
        let partition = device.partition.as_ref().map(|partition| partition.index);
        let is_in_place = match self.pci {
            Some(pci) => device.pci == Some(pci) && partition == self.partition,
            None => device.name == self.name,
        };
        device.family == self.family && is_in_place
    }

    fn into_missing_device(self) -> Device {
        let identity = match self.pci {
            Some(pci) => pci.to_string(),
            None => self.name.clone(),
        };
        let mut device = Device::new(self.family.rules().spec(), identity);
        device.name = self.name;
        device.kind = self.kind;
        device.model = self.model;
        device.pci = self.pci;
        device.pci_id = self.pci_id;
        device.set_health(Health::missing().with_faults(self.faults));
        device
    }
}

/// Records the faults of an inventory, which is an agent's if there is one.
pub(crate) fn record(answers: &mut Answers, known: &Inventory) {
    let mut recorded = Vec::new();
    for device in &known.devices {
        let mut faults = device.faults().to_vec();
        faults.retain(|fault| fault.source != FaultSource::Sysfs);
        if faults.is_empty() {
            continue;
        }

        recorded.push(FaultyDevice {
            name: device.name.clone(),
            family: device.family,
            kind: device.kind,
            model: device.model.clone(),
            pci: device.pci,
            pci_id: device.pci_id,
            partition: device.partition.as_ref().map(|partition| partition.index),
            is_missing: device.health().state == HealthState::Missing,
            faults,
        });
    }

    if !recorded.is_empty() {
        answers.set_section(SECTION, recorded);
    }
}

/// Gives the devices of these families their recorded faults, and adds the missing ones.
pub(super) fn replay(recording: &Recording<'_>, families: &[Family], devices: &mut Vec<Device>) {
    let recorded: Vec<FaultyDevice> = recording.section(SECTION).unwrap_or_default();
    for faulty in recorded {
        if let Some(device) = devices.iter_mut().find(|device| faulty.is(device)) {
            device.recorded_faults = faulty.faults;
        } else if faulty.is_missing && families.contains(&faulty.family) {
            devices.push(faulty.into_missing_device());
        }
    }
    restore(devices);
}

/// Adds the recorded faults to what the devices' files have shown.
pub(super) fn restore(devices: &mut [Device]) {
    for device in devices {
        for fault in device.recorded_faults.clone() {
            if device.faults().iter().all(|own| own.code != fault.code) {
                device.add_fault(fault);
            }
        }
    }
}
