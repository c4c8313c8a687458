//! What tells one card from another, whichever slot it is in.

use serde::{Deserialize, Serialize};

use crate::model::device::{Device, Numbering};

/// Each part comes from one source, so that a source which falls silent changes no identity.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardIdentity {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uuid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    procfs_uuid: Option<String>,
}

impl Device {
    /// A partition's own UUID is not its card's.
    pub fn card_identity(&self) -> CardIdentity {
        let is_from_procfs =
            self.procfs_uuid.is_some() && self.number(Numbering::NvmlIndex).is_none();
        let is_own = self.partition.is_none() && !is_from_procfs;

        CardIdentity {
            serial: self.serial.clone(),
            uuid: self.uuid.clone().filter(|_| is_own),
            procfs_uuid: self.procfs_uuid.clone(),
        }
    }
}

impl CardIdentity {
    pub fn is_known(&self) -> bool {
        *self != Self::default()
    }

    /// `None` if the two have nothing by which to compare them. The GPUs of one board may share a
    /// serial.
    pub fn is_same(&self, other: &Self) -> Option<bool> {
        let pairs = [
            (&self.serial, &other.serial),
            (&self.uuid, &other.uuid),
            (&self.procfs_uuid, &other.procfs_uuid),
        ];

        let mut is_same = None;
        for pair in pairs {
            match pair {
                (Some(own), Some(others)) if own != others => return Some(false),
                (Some(_), Some(_)) => is_same = Some(true),
                _ => {}
            }
        }
        is_same
    }

    /// This identity, with what it lacks taken from an earlier one of the same card.
    pub fn or(self, earlier: Self) -> Self {
        Self {
            serial: self.serial.or(earlier.serial),
            uuid: self.uuid.or(earlier.uuid),
            procfs_uuid: self.procfs_uuid.or(earlier.procfs_uuid),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{demo, scan};

    #[test]
    fn partitions_have_their_cards_identity_and_no_other_cards() {
        let inventory = scan(&demo::tree("a100-mig").unwrap().into(), None);
        let [whole, first, second] =
            [0, 3, 4].map(|index| inventory.devices[index].card_identity());

        assert_eq!(first.is_same(&second), Some(true));
        assert_eq!(first.is_same(&whole), Some(false));
        assert_eq!(first.is_same(&Default::default()), None);
    }
}
