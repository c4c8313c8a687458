//! One accelerator, partition of an accelerator, or NIC.

mod faults;

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::cpu_list::CpuList;
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Vendor};
use crate::model::fault::{Cordon, Fault};
use crate::model::form::DeviceForm;
use crate::model::health::{Health, HealthState};
use crate::model::holder::{DeviceOccupancy, Holder};
use crate::model::nic::{Fabric, Nic, NicForm, Port};
use crate::model::owner::Owner;
use crate::model::pci::{PciAddress, PciId};
use crate::model::policy::DevicePolicy;
use crate::model::problem::{NoteJson, Problem, ProblemsAs, WarningJson};
use crate::model::startup::Startup;
use crate::model::vfio_group::VfioGroup;
use crate::model::vitals::Vitals;
use crate::text;

/// An opaque lower-case DNS label that survives a reboot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
pub struct DeviceId(String);

/// The ways in which drivers and runtimes number devices. None can be computed from another.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    ToSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Numbering {
    /// The N of `neuronN`, `accelN`, `hlN` or `cxiN`, or of a file in `/dev/tenstorrent` or
    /// `/dev/vfio`.
    Index,
    /// The minor number of its device file.
    Minor,
    NvmlIndex,
    GpuInstance,
    ComputeInstance,
    KfdNode,
    KfdGpuId,
    Card,
    Render,
    Uverbs,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum LinkKind {
    #[strum(to_string = "NVLink")]
    NvLink,
    /// NVLink by way of a switch.
    #[strum(to_string = "NVSwitch")]
    NvSwitch,
    #[strum(to_string = "XGMI")]
    Xgmi,
    NeuronLink,
    /// One that only a newer release knows.
    #[serde(other)]
    #[strum(to_string = "unrecognised")]
    Unrecognised,
}

/// The far end of a link: a card with all its partitions, or a device whose address may be unknown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Peer {
    Pci(PciAddress),
    Name(String),
}

/// A direct connection to another accelerator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Link {
    #[serde(rename = "type")]
    pub kind: LinkKind,
    /// A PCI address, or a device's name.
    #[schema(value_type = String)]
    pub to: Peer,
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Partition {
    /// Its place among the partitions of its card.
    pub index: u32,
    /// `1g.10gb` or `cpx_nps4`.
    pub profile: Option<String>,
}

/// The facts that a scan has found, with the device's health, its policy and its occupancy. The
/// JSON is one flat object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Device {
    pub id: DeviceId,
    pub name: String,
    pub kind: Kind,
    pub family: Family,
    pub vendor: Option<Vendor>,
    pub model: Option<String>,
    /// `trn1`, `gaudi2`, `gfx90a` or `sm_90`.
    pub architecture: Option<String>,
    pub memory_bytes: Option<u64>,
    pub pci: Option<PciAddress>,
    pub pci_id: Option<PciId>,
    /// From the host bridge down: `pci0000:00/0000:00:01.0/0000:01:00.0`.
    pub pci_path: Option<String>,
    pub numa_node: Option<u32>,
    pub cpus: Option<CpuList>,
    pub driver: Option<String>,
    pub driver_version: Option<String>,
    /// Where its attributes are, once a driver has made them.
    pub sysfs: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    /// The UUID that NVIDIA's kernel driver gives the card, which its partitions share.
    #[serde(skip)]
    pub(crate) procfs_uuid: Option<String>,
    /// The card's serial number, which its partitions share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module_id: Option<u32>,
    /// How many parts can be leased one by one: logical NeuronCores.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub units: Option<u32>,
    /// Physical NeuronCores, or the tiles of an Intel GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_capability: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<Partition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub form: Option<DeviceForm>,
    /// Whether the PCI class is VGA, which cards made only to compute do not have.
    #[serde(skip)]
    pub(crate) drives_screens: bool,
    /// The RDMA device that is part of an accelerator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdma_device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nic: Option<Nic>,
    /// Only for a device that is bound to vfio for a virtual machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vfio_group: Option<VfioGroup>,
    pub numbers: BTreeMap<Numbering, u32>,
    pub links: Vec<Link>,
    pub nodes: Vec<String>,
    /// Needed but not owned, such as `/dev/kfd`.
    pub shared_nodes: Vec<String>,
    /// Those of both lists that do not exist.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_nodes: Vec<String>,
    /// The groups that a user other than root must be in to open the nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<u32>,
    /// The processes that the driver lists as using the device.
    #[serde(skip)]
    pub processes: Vec<Holder>,
    /// The warnings that its family has found in what the driver says. They become part of
    /// `warnings`.
    #[serde(skip)]
    pub(crate) driver_warnings: Vec<Problem>,
    /// The faults that a snapshot has recorded. Each poll adds them to what the files show.
    #[serde(skip)]
    pub(crate) recorded_faults: Vec<Fault>,
    usable: bool,
    health: Health,
    /// Those whose remedy takes the most come first. A cordon hides none.
    #[serde(default)]
    faults: Vec<Fault>,
    #[serde(default)]
    pub cordon: Option<Cordon>,
    #[serde(skip)]
    pub startup: Startup,
    /// A scan leaves this at its default, and the config sets it.
    #[serde(flatten)]
    #[schema(inline)]
    pub policy: DevicePolicy,
    /// A scan leaves this empty, and the node's occupancy fills it in.
    #[serde(flatten)]
    #[schema(inline)]
    pub occupancy: DeviceOccupancy,
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        with = "ProblemsAs::<NoteJson>"
    )]
    #[schema(value_type = Vec<NoteJson>)]
    pub notes: Vec<Problem>,
    #[serde(default, skip_serializing_if = "Vitals::is_empty")]
    pub vitals: Vitals,
    /// What only its vendor's own labels tell.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) vendor_facts: BTreeMap<String, String>,
    #[serde(default, with = "ProblemsAs::<WarningJson>")]
    #[schema(value_type = Vec<WarningJson>)]
    pub warnings: Vec<Problem>,
}

impl DeviceId {
    /// This leaves room for a suffix within the 63 characters of a DNS label.
    const MAX_LENGTH: usize = 56;

    /// Joins the kind and the words of `text` with hyphens.
    pub(crate) fn new(kind: Kind, text: impl fmt::Display) -> Self {
        let mut label = text::words(&format!("{kind} {text}")).join("-");
        label.truncate(Self::MAX_LENGTH);
        Self(label.trim_end_matches('-').to_owned())
    }

    pub(crate) fn numbered(&self, number: usize) -> Self {
        Self(format!("{}-{number}", self.0))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is the id of a partition of `card`, present or past.
    pub fn is_part_of(&self, card: &Self) -> bool {
        self.0
            .strip_prefix(&card.0)
            .is_some_and(|rest| rest.starts_with('-'))
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Peer {
    pub fn is(&self, device: &Device) -> bool {
        match self {
            Self::Pci(address) => device.pci == Some(*address),
            Self::Name(name) => device.name == *name,
        }
    }
}

impl Device {
    /// A healthy device of which nothing is known yet. Its id is made from `identity`.
    pub(crate) fn new(spec: &FamilySpec, identity: impl fmt::Display) -> Self {
        Self {
            id: DeviceId::new(spec.kind, identity),
            name: String::new(),
            kind: spec.kind,
            family: spec.family,
            vendor: spec.vendor,
            model: None,
            architecture: None,
            memory_bytes: None,
            pci: None,
            pci_id: None,
            pci_path: None,
            numa_node: None,
            cpus: None,
            driver: None,
            driver_version: None,
            sysfs: None,
            uuid: None,
            procfs_uuid: None,
            serial: None,
            module_id: None,
            units: None,
            cores: None,
            compute_capability: None,
            partition: None,
            form: None,
            drives_screens: false,
            rdma_device: None,
            nic: None,
            vfio_group: None,
            numbers: BTreeMap::new(),
            links: Vec::new(),
            nodes: Vec::new(),
            shared_nodes: Vec::new(),
            missing_nodes: Vec::new(),
            driver_warnings: Vec::new(),
            processes: Vec::new(),
            groups: Vec::new(),
            recorded_faults: Vec::new(),
            usable: true,
            health: Health::healthy(),
            faults: Vec::new(),
            cordon: None,
            startup: Startup::default(),
            policy: DevicePolicy::new(spec.role != DeviceRole::Nic),
            occupancy: DeviceOccupancy::default(),
            notes: Vec::new(),
            vitals: Vitals::default(),
            warnings: Vec::new(),
            vendor_facts: BTreeMap::new(),
        }
    }

    /// The model of the device's card, without a partition's profile.
    pub fn card_model(&self) -> Option<&str> {
        self.model.as_deref()?.split(" MIG ").next()
    }

    pub(crate) fn set_vendor_fact(&mut self, name: &str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.vendor_facts.insert(name.to_owned(), value.to_string());
        }
    }

    pub(crate) fn vendor_fact(&self, name: &str) -> Option<String> {
        self.vendor_facts.get(name).cloned()
    }

    /// For a partition, the id that its card has while it is whole.
    pub fn card_id(&self) -> Option<DeviceId> {
        match (&self.partition, self.pci) {
            (Some(_), Some(address)) => Some(DeviceId::new(self.kind, address)),
            _ => None,
        }
    }

    /// Whether the device is hardware, as opposed to something that an administrator makes and
    /// unmakes.
    pub fn is_physical(&self) -> bool {
        self.form != Some(DeviceForm::VirtualFunction)
            && self
                .nic
                .as_ref()
                .is_none_or(|nic| nic.form == NicForm::Physical)
    }

    /// Whether this release knows the device's kind, family, vendor and state of health. A device
    /// that it does not know is never granted.
    pub fn is_recognised(&self) -> bool {
        self.kind != Kind::Unrecognised
            && self.family != Family::Unrecognised
            && self.vendor != Some(Vendor::Unrecognised)
            && self.health.state != HealthState::Unrecognised
    }

    pub fn usable(&self) -> bool {
        self.usable && self.is_recognised()
    }

    /// Whether so much of its memory has leaked that many jobs would not fit.
    pub fn has_large_leak(&self) -> bool {
        match (self.vitals.leaked_memory_bytes, self.memory_bytes) {
            (Some(leaked), Some(total)) => leaked >= total / 8,
            _ => false,
        }
    }

    pub fn is_nic(&self) -> bool {
        self.kind == Kind::Rdma
    }

    /// Whether the device is named `gpuN`. Virtual functions come and go by the dozen, so they are
    /// named after their addresses.
    pub fn is_numbered_gpu(&self) -> bool {
        self.kind == Kind::Gpu && self.is_physical()
    }

    /// The owner that the config names, whether or not an earlier owner still has the device.
    pub fn configured_owner(&self) -> Owner {
        self.policy.next_owner.unwrap_or(self.policy.owner)
    }

    /// Whether `consumer` may hand the device out.
    pub fn serves(&self, consumer: Owner) -> bool {
        self.policy.owner == consumer || !self.policy.dedicated
    }

    /// The fabric that a NIC's ports are on, if it is known.
    pub fn fabric(&self) -> Option<Fabric> {
        self.nic.as_ref()?.fabric
    }

    /// A device that is no NIC has none.
    pub fn ports(&self) -> &[Port] {
        self.nic.as_ref().map_or(&[], |nic| &nic.ports)
    }

    pub fn number(&self, numbering: Numbering) -> Option<u32> {
        self.numbers.get(&numbering).copied()
    }

    /// The device's own nodes, then the shared ones.
    pub fn all_nodes(&self) -> impl Iterator<Item = &String> {
        self.nodes.iter().chain(&self.shared_nodes)
    }

    /// Whether the device is bound to vfio for a virtual machine, and not because its own runtime
    /// works through vfio.
    pub fn is_passed_through(&self) -> bool {
        self.sysfs.is_none()
            && self
                .driver
                .as_ref()
                .is_some_and(|driver| driver.contains("vfio"))
    }

    /// Marks the device as one that is not meant for jobs. A fault stays in view, since it harms
    /// the virtual machines too.
    pub(crate) fn set_aside(&mut self, form: DeviceForm, reason: &str) {
        self.form = Some(form);
        if self.health.state == HealthState::Unhealthy {
            return;
        }

        let mut health = Health::incomplete(reason, "");
        health.clears = None;
        self.set_health(health);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_json_is_one_flat_object() {
        let card = Device::new(
            &FamilySpec::new(Family::Amd, Kind::Gpu, None, DeviceRole::Gpu),
            0,
        );
        let json = serde_json::json!(card);
        assert_eq!(json["owner"], "local");
        assert_eq!(json["holders"], serde_json::json!([]));
    }
}
