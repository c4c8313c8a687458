//! The facts in which a device is compared with the like devices of other nodes.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::model::device::Device;
use crate::model::family::Kind;
use crate::model::gpudirect::share_switch;
use crate::model::inventory::{Inventory, Node};
use crate::model::problem::ProblemCode;
use crate::text;
use crate::topology::Distance;

/// Each fact's value, by the fact's name. The keys are text, so that a fact which only a newer
/// release knows is compared too. A fact whose value is unknown is left out.
pub type Facts = BTreeMap<String, String>;

/// The facts that this release reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Fact {
    PcieLink,
    PcieSpeed,
    LinkRate,
    Fabric,
    PeerLinks,
    Memory,
    Partitions,
    DriverVersion,
    FirmwareVersion,
    VbiosVersion,
    Iommu,
    PeerMemory,
    PowerLimit,
    Mtu,
    Subnet,
    NumaNode,
    NearestNic,
    NicsOnSwitch,
    NearestAccelerator,
    Kernel,
    Bios,
    Governor,
}

impl Fact {
    /// The fact's key in [`Facts`].
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether many nodes may differ in this fact on purpose: in a rolling upgrade, or as an
    /// InfiniBand island of their own.
    pub(super) fn may_have_stages(name: &str) -> bool {
        matches!(
            name.parse(),
            Ok(Self::DriverVersion
                | Self::FirmwareVersion
                | Self::VbiosVersion
                | Self::Kernel
                | Self::Bios
                | Self::Subnet)
        )
    }

    /// Whether the fact with this name changes when another card is lost.
    pub(super) fn is_about_other_cards(name: &str) -> bool {
        matches!(
            name.parse(),
            Ok(Self::NearestNic | Self::NicsOnSwitch | Self::NearestAccelerator)
        )
    }

    /// The fact that a warning with this code is about, if there is one.
    pub fn of_warning(code: ProblemCode) -> Option<Self> {
        match code {
            ProblemCode::PcieLink => Some(Self::PcieLink),
            ProblemCode::LinkRate => Some(Self::LinkRate),
            ProblemCode::PeerLinks => Some(Self::PeerLinks),
            ProblemCode::Errors
            | ProblemCode::Slowdown
            | ProblemCode::Memory
            | ProblemCode::SramThreshold
            | ProblemCode::LeakedMemory
            | ProblemCode::Fabric
            | ProblemCode::Unlicensed
            | ProblemCode::Slow
            | ProblemCode::Gpudirect
            | ProblemCode::Health
            | ProblemCode::Note
            | ProblemCode::Agent
            | ProblemCode::SetUp
            | ProblemCode::Unrecognised => None,
        }
    }
}

/// `partitions` has all partitions of the device's card, and is empty for a whole card.
pub(super) fn of_device(device: &Device, partitions: &[&Device], inventory: &Inventory) -> Facts {
    let vitals = &device.vitals;
    let mut facts = Facts::new();

    if let Some(width) = vitals.pcie_width() {
        insert(&mut facts, Fact::PcieLink, format!("x{width}"));
    }
    if let Some(speed) = vitals.pcie_speed_gts() {
        insert(&mut facts, Fact::PcieSpeed, format!("{speed} GT/s"));
    }
    if let Some(count) = vitals.live_links {
        insert(&mut facts, Fact::PeerLinks, count);
    }

    if let Some(nic) = &device.nic {
        if let Some(rate) = nic.rate_gbps() {
            insert(&mut facts, Fact::LinkRate, format!("{rate} Gb/s"));
        }
        if let Some(fabric) = nic.fabric {
            insert(&mut facts, Fact::Fabric, fabric);
        }
    }

    if let Some(bytes) = device.memory_bytes
        && partitions.is_empty()
    {
        insert(
            &mut facts,
            Fact::Memory,
            format!("{} GiB", nearest_gib(bytes)),
        );
    }
    if device.kind == Kind::Gpu {
        insert(&mut facts, Fact::Partitions, partition_layout(partitions));
    }

    if let Some(version) = &device.driver_version {
        insert(&mut facts, Fact::DriverVersion, version);
    }
    // Some firmware comes with the driver, and would only repeat the driver's difference.
    if let Some(version) = &vitals.firmware_version
        && vitals.firmware_version != device.driver_version
    {
        insert(&mut facts, Fact::FirmwareVersion, version);
    }
    if let Some(version) = &vitals.vbios_version {
        insert(&mut facts, Fact::VbiosVersion, version);
    }

    add_settings(&mut facts, device, &inventory.node);
    add_place(&mut facts, device, inventory);
    facts
}

pub(super) fn of_node(node: &Node) -> Facts {
    let mut facts = Facts::new();
    for (fact, value) in [
        (Fact::Kernel, &node.kernel),
        (Fact::Bios, &node.bios),
        (Fact::Governor, &node.governor),
    ] {
        if let Some(value) = value {
            insert(&mut facts, fact, value);
        }
    }
    facts
}

fn add_settings(facts: &mut Facts, device: &Device, node: &Node) {
    let settings = &device.vitals.settings;
    if let Some(watts) = settings.power_limit_watts {
        insert(facts, Fact::PowerLimit, format!("{watts} W"));
    }

    if let Some(nic) = &device.nic {
        let ports = nic.ports.iter().map(|port| &port.settings);
        if let Some(mtu) = ports.clone().filter_map(|port| port.mtu).min() {
            insert(facts, Fact::Mtu, mtu);
        }
        let subnets = ports
            .filter_map(|port| port.subnet.as_ref())
            .dedup()
            .join(" and ");
        if !subnets.is_empty() {
            insert(facts, Fact::Subnet, subnets);
        }
    }

    if node.settings_are_unrecorded {
        return;
    }
    if let Some(mode) = settings.iommu {
        insert(facts, Fact::Iommu, mode);
    }
    if let Some(is_loaded) = settings.has_peer_memory {
        insert(
            facts,
            Fact::PeerMemory,
            if is_loaded { "loaded" } else { "absent" },
        );
    }
}

/// A card's NUMA node, and how far a NIC is from its nearest accelerator, or the other way round.
fn add_place(facts: &mut Facts, device: &Device, inventory: &Inventory) {
    if device.pci.is_none() {
        return;
    }
    match device.numa_node {
        Some(number) => insert(facts, Fact::NumaNode, number),
        None => insert(facts, Fact::NumaNode, "none"),
    }

    let nearest = inventory
        .devices
        .iter()
        .filter(|other| other.is_nic() != device.is_nic() && other.is_physical())
        .map(|other| Distance::between(&inventory.node, device, other))
        .min_by_key(|distance| distance.cost());
    if let Some(distance) = nearest
        && distance != Distance::Unknown
    {
        let fact = if device.is_nic() {
            Fact::NearestAccelerator
        } else {
            Fact::NearestNic
        };
        insert(facts, fact, distance.code());
    }

    // With several NICs for each accelerator, the nearest stays as near when another has moved.
    let nics = inventory
        .devices
        .iter()
        .filter(|other| other.is_nic() && other.is_physical() && share_switch(device, other))
        .count();
    if !device.is_nic() && nics > 0 {
        insert(facts, Fact::NicsOnSwitch, nics);
    }
}

fn insert(facts: &mut Facts, fact: Fact, value: impl ToString) {
    facts.insert(fact.name().to_owned(), value.to_string());
}

/// `2x 1g.10gb + 1x 3g.40gb`, or `none`.
fn partition_layout(partitions: &[&Device]) -> String {
    if partitions.is_empty() {
        return "none".to_owned();
    }

    partitions
        .iter()
        .filter_map(|device| device.partition.as_ref())
        .map(|partition| partition.profile.as_deref().unwrap_or("unknown"))
        .sorted_by(|a, b| text::natural(a, b))
        .dedup_with_count()
        .map(|(count, profile)| format!("{count}x {profile}"))
        .join(" + ")
}

pub(super) fn nearest_gib(bytes: u64) -> u64 {
    const GIB: u64 = 1 << 30;
    bytes.saturating_add(GIB / 2) / GIB
}
