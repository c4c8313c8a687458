//! All that is compared of one node. Two good nodes of one design have equal reports, apart from
//! their names and their readings.

use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::fleet::cabling::Cabling;
use crate::fleet::definition::Definition;
use crate::fleet::facts::{self, Facts};
use crate::fleet::reading::Reading;
use crate::model::condition::FaultPolicy;
use crate::model::device::Device;
use crate::model::fault::{Fault, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::health::HealthState;
use crate::model::inventory::{Inventory, UnmetExpectation};
use crate::model::problem::{Problem, ProblemsAs, WarningJson};

/// One node's report. A reader can choose another `D` in order to leave the devices unparsed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report<D = Arc<DeviceReport>> {
    pub schema: u32,
    pub node: Option<String>,
    #[serde(default)]
    pub machine: Machine,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmet: Vec<UnmetExpectation>,
    pub devices: Vec<D>,
    /// They are apart from the devices, so that like nodes still have equal devices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub readings: Vec<Reading>,
    #[serde(default, skip_serializing_if = "Cabling::is_empty")]
    pub cabling: Arc<Cabling>,
    /// This is not compared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm: Option<Arc<Definition>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub product: Option<String>,
    pub cpus: Option<u32>,
    pub memory_gib: Option<u64>,
    #[serde(skip_serializing_if = "Facts::is_empty")]
    pub facts: Facts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceReport {
    pub name: String,
    pub kind: String,
    /// Devices with the same design are alike. The PCI id is used, since it needs no driver.
    pub design: String,
    /// What people call the device's card.
    pub label: Option<String>,
    /// The card's PCI address.
    pub slot: Option<String>,
    /// Whether the device is a further partition of a card that is already listed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeats_card: bool,
    pub state: HealthState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The worst comes first. A cordon hides none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<FaultReport>,
    #[serde(default)]
    pub facts: Facts,
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        with = "ProblemsAs::<WarningJson>"
    )]
    pub warnings: Vec<Problem>,
}

/// A fault without its time, so that nodes which have the same fault have equal reports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FaultReport {
    pub code: FaultCode,
    pub remedy: Remedy,
    /// A node's summary may have had no room for it.
    pub reason: Option<String>,
}

impl FaultReport {
    fn of(fault: &Fault) -> Self {
        Self {
            code: fault.code.clone(),
            remedy: fault.remedy,
            reason: Some(fault.reason.clone()),
        }
    }
}

impl<D> Report<D> {
    pub const SCHEMA: u32 = 1;

    pub fn new(node: Option<String>, machine: Machine, devices: Vec<D>) -> Self {
        Self {
            schema: Self::SCHEMA,
            node,
            machine,
            unmet: Vec::new(),
            devices,
            readings: Vec::new(),
            cabling: Arc::default(),
            slurm: None,
        }
    }

    /// The same report, with each of its devices converted.
    pub fn try_map<T, E>(self, convert: impl FnMut(D) -> Result<T, E>) -> Result<Report<T>, E> {
        let devices = self.devices.into_iter().map(convert).try_collect()?;
        Ok(Report {
            schema: self.schema,
            node: self.node,
            machine: self.machine,
            unmet: self.unmet,
            devices,
            readings: self.readings,
            cabling: self.cabling,
            slurm: self.slurm,
        })
    }
}

impl Report {
    /// Virtual functions come and go, so they are left out.
    pub fn of(inventory: &Inventory) -> Self {
        let node = &inventory.node;
        let machine = Machine {
            product: node.instance_type.clone().or_else(|| node.product.clone()),
            cpus: node.cpus,
            memory_gib: node.memory_bytes.map(facts::nearest_gib),
            facts: facts::of_node(node),
        };
        let devices = inventory
            .devices
            .iter()
            .filter(|device| device.is_physical())
            .map(|device| Arc::new(DeviceReport::of(device, inventory)))
            .collect();

        Self {
            unmet: node.unmet.clone(),
            cabling: Arc::new(Cabling::of(inventory)),
            ..Self::new(node.hostname.clone(), machine, devices)
        }
    }

    /// The node's name, which is empty if the report has none.
    pub fn name(&self) -> &str {
        self.node.as_deref().unwrap_or_default()
    }

    /// One device for each card that is there.
    pub(super) fn present_cards(&self) -> impl Iterator<Item = &DeviceReport> {
        self.cards()
            .filter(|card| card.state != HealthState::Missing)
    }

    /// One device for each card, including the cards that have gone missing.
    pub(super) fn cards(&self) -> impl Iterator<Item = &DeviceReport> {
        self.devices
            .iter()
            .map(Arc::as_ref)
            .filter(|device| !device.repeats_card)
    }
}

impl DeviceReport {
    /// A healthy device of which nothing more is known.
    pub fn new(name: String, kind: String, design: String) -> Self {
        Self {
            name,
            kind,
            design,
            label: None,
            slot: None,
            repeats_card: false,
            state: HealthState::Healthy,
            reason: None,
            faults: Vec::new(),
            facts: Facts::new(),
            warnings: Vec::new(),
        }
    }

    fn of(device: &Device, inventory: &Inventory) -> Self {
        let partitions = partitions_of_card(device, inventory);
        let label = device.card_model().map(str::to_owned);
        let design = match device.pci_id {
            Some(id) => id.to_string(),
            None => label.clone().unwrap_or_default(),
        };

        let mut report = Self {
            label,
            slot: device.pci.map(|pci| pci.to_string()),
            repeats_card: partitions
                .first()
                .is_some_and(|first| first.id != device.id),
            warnings: device.warnings.clone(),
            ..Self::new(device.name.clone(), device.kind.to_string(), design)
        };
        if device.is_faulty(FaultPolicy::FLEET) {
            let health = device.health();
            report.state = health.state;
            report.reason = health.reason.clone();
            report.faults = device.faults().iter().map(FaultReport::of).collect();
        }
        if device.sysfs.is_some() {
            report.facts = facts::of_device(device, &partitions, inventory);
        }
        report
    }

    pub fn is_faulty(&self) -> bool {
        !self.state.is_usable()
    }
}

/// All partitions of the card that `device` is a partition of. A whole card has none.
fn partitions_of_card<'a>(device: &Device, inventory: &'a Inventory) -> Vec<&'a Device> {
    if device.partition.is_none() {
        return Vec::new();
    }

    inventory
        .devices
        .iter()
        .filter(|other| other.partition.is_some() && other.pci == device.pci)
        .collect()
}
