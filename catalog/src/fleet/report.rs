//! All that is compared of one node. It has nothing that differs between good nodes of one design, but their names.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::model::condition::FaultPolicy;
use crate::model::device::Device;
use crate::model::family::Kind;
use crate::model::health::HealthState;
use crate::model::inventory::{Inventory, UnmetExpectation};
use crate::model::nic::Nic;
use crate::model::problem::{Problem, ProblemsAs, WarningJson};
use crate::text;

/// By name, so that a fact that only a newer release knows is compared too. An unknown one is left out.
pub type Facts = BTreeMap<String, String>;

/// `D` lets a reader leave the devices unparsed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report<D = Arc<DeviceReport>> {
    pub schema: u32,
    pub node: Option<String>,
    #[serde(default)]
    pub machine: Machine,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmet: Vec<UnmetExpectation>,
    pub devices: Vec<D>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub product: Option<String>,
    pub cpus: Option<u32>,
    pub memory_gib: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceReport {
    pub name: String,
    pub kind: String,
    /// Devices with the same value are alike. It is the PCI id, since that needs no driver.
    pub design: String,
    /// What people call its card.
    pub label: Option<String>,
    /// Its card's PCI address.
    pub slot: Option<String>,
    /// It is a further partition of a card that is already listed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeats_card: bool,
    pub state: HealthState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default)]
    pub facts: Facts,
    #[serde(default, skip_serializing_if = "Vec::is_empty", with = "ProblemsAs::<WarningJson>")]
    pub warnings: Vec<Problem>,
}

impl<D> Report<D> {
    pub const SCHEMA: u32 = 1;

    pub fn new(node: Option<String>, machine: Machine, devices: Vec<D>) -> Self {
        Self { schema: Self::SCHEMA, node, machine, unmet: Vec::new(), devices }
    }

    pub fn try_map<T, E>(self, convert: impl FnMut(D) -> Result<T, E>) -> Result<Report<T>, E> {
        let devices = self.devices.into_iter().map(convert).try_collect()?;
        Ok(Report { schema: self.schema, node: self.node, machine: self.machine, unmet: self.unmet, devices })
    }
}

impl Report {
    /// Virtual functions come and go, so they are left out.
    pub fn of(inventory: &Inventory) -> Self {
        let node = &inventory.node;
        let machine = Machine {
            product: node.instance_type.clone().or_else(|| node.product.clone()),
            cpus: node.cpus,
            memory_gib: node.memory_bytes.map(|bytes| bytes.saturating_add(1 << 29) >> 30),
        };
        let devices = inventory.devices.iter().filter(|device| device.is_physical());
        let devices = devices.map(|device| Arc::new(DeviceReport::of(device, &inventory.devices))).collect();
        Self { unmet: node.unmet.clone(), ..Self::new(node.hostname.clone(), machine, devices) }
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
            facts: Facts::new(),
            warnings: Vec::new(),
        }
    }

    fn of(device: &Device, all: &[Device]) -> Self {
        let siblings = all
            .iter()
            .filter(|other| device.partition.is_some() && other.partition.is_some() && other.pci == device.pci)
            .collect_vec();
        let label = device.card_model().map(str::to_owned);
        let design = device.pci_id.map(|id| id.to_string()).or_else(|| label.clone()).unwrap_or_default();
        let is_faulty = device.is_faulty(FaultPolicy::FLEET);
        Self {
            label,
            slot: device.pci.map(|pci| pci.to_string()),
            repeats_card: siblings.first().is_some_and(|first| first.id != device.id),
            state: if is_faulty { device.health().state } else { HealthState::Healthy },
            reason: device.health().reason.clone().filter(|_| is_faulty),
            facts: if device.sysfs.is_some() { facts(device, &siblings) } else { Facts::new() },
            warnings: device.warnings.clone(),
            ..Self::new(device.name.clone(), device.kind.to_string(), design)
        }
    }

    pub fn is_faulty(&self) -> bool {
        !matches!(self.state, HealthState::Healthy | HealthState::Unknown)
    }

    /// Whether it stands for a card that is there.
    pub fn counts(&self) -> bool {
        !self.repeats_card && self.state != HealthState::Missing
    }
}

fn facts(device: &Device, partitions: &[&Device]) -> Facts {
    let vitals = &device.vitals;
    let profiles = partitions
        .iter()
        .filter_map(|part| part.partition.as_ref())
        .map(|part| part.profile.as_deref().unwrap_or("unknown"));
    let layout = profiles
        .sorted_by(|a, b| text::natural(a, b))
        .dedup_with_count()
        .map(|(count, profile)| format!("{count}x {profile}"))
        .join(" + ");
    let facts = [
        ("pcie_link", vitals.pcie_width().map(|width| format!("x{width}"))),
        ("pcie_speed", vitals.pcie_speed_gts().map(|speed| format!("{speed} GT/s"))),
        ("link_rate", device.nic.as_ref().and_then(Nic::rate_gbps).map(|rate| format!("{rate} Gb/s"))),
        ("fabric", device.nic.as_ref().and_then(|nic| nic.fabric).map(|fabric| fabric.to_string())),
        ("peer_links", vitals.live_links.map(|count| count.to_string())),
        (
            "memory",
            device
                .memory_bytes
                .filter(|_| partitions.is_empty())
                .map(|bytes| format!("{} GiB", bytes.saturating_add(1 << 29) >> 30)),
        ),
        ("partitions", (device.kind == Kind::Gpu).then(|| if layout.is_empty() { "none".to_owned() } else { layout })),
        ("driver_version", device.driver_version.clone()),
        // Some firmware comes with the driver, and would only repeat its difference.
        (
            "firmware_version",
            vitals.firmware_version.clone().filter(|version| Some(version) != device.driver_version.as_ref()),
        ),
        ("vbios_version", vitals.vbios_version.clone()),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}
