//! The facts in which a device is compared with the like devices of other nodes.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::model::device::Device;
use crate::model::family::Kind;
use crate::model::problem::ProblemCode;
use crate::text;

/// Each fact's value, by the fact's name. The keys are text, so that a fact which only a newer
/// release knows is compared too. A fact whose value is unknown is left out.
pub type Facts = BTreeMap<String, String>;

/// The facts that this release reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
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
}

impl Fact {
    /// The fact's key in [`Facts`].
    pub fn name(self) -> &'static str {
        self.into()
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
            | ProblemCode::Health
            | ProblemCode::Note
            | ProblemCode::Agent
            | ProblemCode::SetUp
            | ProblemCode::Unrecognised => None,
        }
    }
}

/// `partitions` has all partitions of the device's card, and is empty for a whole card.
pub(super) fn of_device(device: &Device, partitions: &[&Device]) -> Facts {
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

    facts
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
