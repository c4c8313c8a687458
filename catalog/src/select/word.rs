//! The words that start a selector, such as `gpu`, `npu` or `infiniband`. The families declare
//! them.

use strum::IntoEnumIterator;

use crate::family::registry::specs;
use crate::model::device::Device;
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind};
use crate::model::nic::Fabric;

/// What the first word of a selector stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Word {
    All,
    Kind(Kind),
    Role(DeviceRole),
    Family(Family),
    Fabric(Fabric),
    /// The units of a kind's devices.
    Units(Kind),
}

impl Word {
    /// Every word with its spelling. Where two have one spelling, as the kind and the role `gpu`
    /// do, the first counts.
    pub fn all() -> impl Iterator<Item = (String, Self)> {
        let kinds = specs().map(|spec| (spec.kind.to_string(), Self::Kind(spec.kind)));
        let roles = DeviceRole::iter().map(|role| (role.to_string(), Self::Role(role)));
        let of_families = specs().flat_map(Self::declared_by);
        kinds
            .chain(roles)
            .chain(of_families)
            .chain([("all".to_owned(), Self::All)])
    }

    /// The words that a family declares, with their spellings.
    fn declared_by(spec: &FamilySpec) -> Vec<(String, Self)> {
        let mut words = Vec::new();
        for &spelling in spec.selector_words {
            words.push((spelling.to_owned(), Self::Family(spec.family)));
        }
        for &(spelling, fabric) in spec.fabric_words {
            words.push((spelling.to_owned(), Self::Fabric(fabric)));
        }
        if let Some(spelling) = spec.unit_word {
            words.push((spelling.to_owned(), Self::Units(spec.kind)));
        }
        words
    }

    pub fn parse(text: &str) -> Option<Self> {
        Self::all()
            .find(|(spelling, _)| spelling.eq_ignore_ascii_case(text))
            .map(|(_, word)| word)
    }

    pub fn covers(self, device: &Device) -> bool {
        match self {
            Self::All => true,
            Self::Kind(kind) | Self::Units(kind) => device.kind == kind,
            Self::Role(role) => device.family != Family::Unrecognised && device.role() == role,
            Self::Family(family) => device.family == family,
            Self::Fabric(fabric) => device.fabric() == Some(fabric),
        }
    }

    /// Whether the word could cover a NIC on some node.
    pub fn may_cover_nics(self) -> bool {
        let mut nic_families = specs().filter(|spec| spec.role == DeviceRole::Nic);
        match self {
            Self::All | Self::Fabric(_) => true,
            Self::Kind(kind) | Self::Units(kind) => nic_families.any(|spec| spec.kind == kind),
            Self::Role(role) => role == DeviceRole::Nic,
            Self::Family(family) => nic_families.any(|spec| spec.family == family),
        }
    }
}
