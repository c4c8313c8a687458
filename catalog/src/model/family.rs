//! The kinds, vendors and families of devices, and the plain facts that each family declares.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::nic::Fabric;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::EnumIter,
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Nvidia,
    Amd,
    Intel,
    Neuron,
    Habana,
    /// Everything under `/sys/class/infiniband`.
    Verbs,
    Slingshot,
    Tenstorrent,
    Tpu,
    /// Everything under `/sys/class/accel` that is no other family's.
    Accel,
    /// One that only a newer release knows.
    #[serde(other)]
    #[strum(disabled)]
    Unrecognised,
}

/// Which sets of a family's devices work together. A position is a device number or a module id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    Any,
    /// Any run of consecutive positions.
    Consecutive,
    /// A run of one of these sizes that starts at a multiple of its size.
    Aligned(&'static [u32]),
    /// Any set of one of these sizes, and an aligned run if one is free.
    PreferAligned(&'static [u32]),
}

/// How many holders the hardware can serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenancy {
    /// One holder, for the given reason.
    Single(&'static str),
    /// One holder, unless all of them ask to share.
    Shareable,
    /// Many holders, whether they ask to share or not.
    Shared,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::EnumIter,
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Gpu,
    Neuron,
    Habana,
    Rdma,
    Tenstorrent,
    Tpu,
    Accel,
    /// One that only a newer release knows.
    #[serde(other)]
    #[strum(disabled)]
    Unrecognised,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Vendor {
    Amd,
    Aws,
    Broadcom,
    Chelsio,
    Habana,
    Hpe,
    Intel,
    Mellanox,
    Nvidia,
    Qlogic,
    Google,
    Qualcomm,
    Tenstorrent,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

impl Kind {
    /// What people call a device of this kind: `GPU`, `Neuron device`.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Gpu => "GPU",
            Self::Neuron => "Neuron device",
            Self::Habana => "Habana card",
            Self::Rdma => "NIC",
            Self::Tenstorrent => "Tenstorrent card",
            Self::Tpu => "TPU",
            Self::Accel => "accelerator",
            Self::Unrecognised => "unrecognised device",
        }
    }

    /// One word selects all kinds of a role, so a lesser device of one kind must not stand in for a
    /// card of another kind.
    pub fn role(self) -> DeviceRole {
        match self {
            Self::Gpu => DeviceRole::Gpu,
            Self::Rdma => DeviceRole::Nic,
            _ => DeviceRole::Npu,
        }
    }
}

impl Vendor {
    pub(crate) fn from_pci(id: u16) -> Option<Self> {
        let vendor = match id {
            0x1002 | 0x1022 | 0x1dd8 => Self::Amd,
            0x1077 => Self::Qlogic,
            0x10de => Self::Nvidia,
            0x1425 => Self::Chelsio,
            0x14e4 => Self::Broadcom,
            0x1590 | 0x17db => Self::Hpe,
            0x15b3 => Self::Mellanox,
            0x17cb => Self::Qualcomm,
            0x1ae0 => Self::Google,
            0x1d0f => Self::Aws,
            0x1da3 => Self::Habana,
            0x1e52 => Self::Tenstorrent,
            0x8086 => Self::Intel,
            _ => return None,
        };
        Some(vendor)
    }
}

/// What a family's devices are for.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumIter,
)]
#[strum(serialize_all = "lowercase")]
pub enum DeviceRole {
    Gpu,
    /// Any other accelerator.
    Npu,
    #[strum(to_string = "rdma")]
    Nic,
}

/// The plain facts of a family. Its module declares them, and the registry joins them into lists.
#[derive(Debug)]
pub(crate) struct FamilySpec {
    pub family: Family,
    pub kind: Kind,
    /// `None` where the vendor comes from each device's PCI id.
    pub vendor: Option<Vendor>,
    pub role: DeviceRole,
    /// The words that select this family, beside the names of its kind and its role.
    pub selector_words: &'static [&'static str],
    /// The words that select those of its NICs that are on one fabric.
    pub fabric_words: &'static [(&'static str, Fabric)],
    /// The word that asks for its devices' units.
    pub unit_word: Option<&'static str>,
    /// The folders below `/dev` in which its device files appear.
    pub node_folders: &'static [&'static str],
    /// The udev subsystems whose events can change its devices.
    pub udev_subsystems: &'static [&'static str],
    /// PCI drivers that bind only NICs. A scan need not read the class of their functions.
    pub nic_drivers: &'static [&'static str],
    /// The flag of gres.conf that has Slurm set this family's index variable.
    pub slurm_env_flag: Option<&'static str>,
    /// The name of the vendor's own DRA driver.
    pub dra_driver: Option<&'static str>,
    /// Whether consumers that have only a count of GPUs mean this family's whole cards.
    pub is_plain_gpu: bool,
    /// Whether the family's runtime locks more memory than a container may by default.
    pub locks_memory: bool,
}

impl FamilySpec {
    /// A family with no words, folders or flags of its own.
    pub const fn new(family: Family, kind: Kind, vendor: Option<Vendor>, role: DeviceRole) -> Self {
        Self {
            family,
            kind,
            vendor,
            role,
            selector_words: &[],
            fabric_words: &[],
            unit_word: None,
            node_folders: &[],
            udev_subsystems: &[],
            nic_drivers: &[],
            slurm_env_flag: None,
            dra_driver: None,
            is_plain_gpu: false,
            locks_memory: false,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
