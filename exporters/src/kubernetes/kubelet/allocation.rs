//! One token that a pod holds, and the form of a token's id.
//!
//! An id is a stem that names the device, and may go on with `::` and a suffix. The suffix is a
//! slot's number, as in `ID::2`, or a unit, as in `ID::core1`.

use devagent_catalog::Device;
use serde::{Deserialize, Serialize};

use crate::shared::domain::DOMAIN;

pub(crate) const SUFFIX_SEPARATOR: &str = "::";
/// What comes before a unit's number in a suffix.
pub(crate) const UNIT_PREFIX: &str = "core";

/// A token of any device plugin, or a device of any DRA driver, that a pod holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodAllocation {
    /// `namespace/name`
    pub pod: String,
    /// The name of the extended resource, or of the DRA driver.
    pub resource: String,
    pub id: String,
    pub container: String,
}

impl PodAllocation {
    /// `Allocate` does not name the pod, so this stands for it until the kubelet lists it.
    pub const STARTING_POD: &str = "(starting)";

    /// Whether the pod has it from devagent's DRA driver.
    pub(crate) fn is_claim(&self) -> bool {
        self.resource == DOMAIN
    }

    pub(crate) fn is_same_token(&self, other: &Self) -> bool {
        self.resource == other.resource && self.id == other.id
    }

    pub(crate) fn stem(&self) -> &str {
        match self.id.split_once(SUFFIX_SEPARATOR) {
            Some((stem, _)) => stem,
            None => &self.id,
        }
    }

    /// Empty if the id has none.
    pub(crate) fn suffix(&self) -> &str {
        match self.id.split_once(SUFFIX_SEPARATOR) {
            Some((_, suffix)) => suffix,
            None => "",
        }
    }

    /// Whether it is of a whole device or one of its slots, as opposed to a unit.
    pub(crate) fn is_slot(&self) -> bool {
        self.suffix().bytes().all(|byte| byte.is_ascii_digit())
    }

    pub(crate) fn is_for(&self, device: &Device) -> bool {
        let stem = self.stem();
        stem == device.id.as_str() || device.vendor_id().as_deref() == Some(stem)
    }
}

/// The unit that a suffix names, if it names one.
pub(crate) fn parse_unit(suffix: &str) -> Option<u32> {
    suffix.strip_prefix(UNIT_PREFIX)?.parse().ok()
}
