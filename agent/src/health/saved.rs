//! What the tracker knows that must outlive the agent.

use std::collections::BTreeMap;

use devagent_catalog::{Announcement, DeviceId, Remedy, TestLevel};
use serde::{Deserialize, Serialize};

use crate::health::card::level_to_pass;
use crate::health::cards::Cards;
use crate::health::changes::Changes;
pub use crate::health::changes::History;
use crate::health::cordons::Cordons;
use crate::health::known_devices::KnownDevices;
use crate::health::links::KnownLinks;
use crate::health::neighbours::KnownNeighbours;
use crate::health::node_cordons::NodeCordons;
use crate::health::record::Record;
use crate::health::startups::Startups;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedHealth {
    pub(super) boot: String,
    #[serde(rename = "roster")]
    pub(super) known: KnownDevices,
    #[serde(default)]
    pub(super) cards: Cards,
    #[serde(default, skip_serializing_if = "KnownLinks::is_empty")]
    pub(super) links: KnownLinks,
    #[serde(default, skip_serializing_if = "KnownNeighbours::is_empty")]
    pub(super) neighbours: KnownNeighbours,
    pub(super) cordons: Cordons,
    #[serde(flatten)]
    pub(super) node_cordons: NodeCordons,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub fences: Fences,
    /// The text of the Node's forget annotation, from when it is carried out until it is gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) node_forget: Option<String>,
    #[serde(default, skip_serializing_if = "Startups::is_empty")]
    pub(super) startups: Startups,
    /// The faults of this boot. A card's record is under the id that the card has while it is
    /// whole, so that the record outlives the card's partitions.
    pub(super) records: BTreeMap<DeviceId, Record>,
    /// The announcements that have yet to take effect.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) pending: Vec<Announcement>,
    #[serde(default)]
    pub log_cursor: LogCursor,
    #[serde(flatten)]
    pub(super) changes: Changes,
}

/// The cards that repairs keep out of service.
pub type Fences = BTreeMap<DeviceId, Fence>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fence {
    /// Another card's reset is to hit it.
    PeerReset,
    Reboot,
    /// It is in repair, or a reboot has cleared its fault. This one alone outlasts a reboot.
    Untested(TestLevel),
}

/// How far the kernel's log has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogCursor {
    /// No agent has read it, in any boot.
    #[default]
    Never,
    /// The sequence number of the last record of this boot that has been handled.
    At(Option<u64>),
}

impl SavedHealth {
    /// Drops what belongs to the earlier boot.
    pub(super) fn reboot(&mut self, boot: String) {
        self.boot = boot;
        self.fences
            .retain(|_, fence| matches!(fence, Fence::Untested(_)));
        let slots: Vec<DeviceId> = self.records.keys().cloned().collect();
        for slot in slots {
            self.fence_until_tested(&slot);
            self.end_record(&slot);
        }
        self.pending.clear();
        self.startups = Startups::default();
        self.known.reboot();
        self.cards.reboot();
        if self.log_cursor != LogCursor::Never {
            self.log_cursor = LogCursor::At(None);
        }
    }

    /// A reboot makes a bad card look well.
    fn fence_until_tested(&mut self, id: &DeviceId) {
        let Some(record) = self.records.get(id).filter(|record| record.has_failure()) else {
            return;
        };
        let card = self.slot_of(id);
        let mut level = level_to_pass(&record.announced);
        if let Some(Fence::Untested(earlier)) = self.fences.get(&card) {
            level = level.max(*earlier);
        }
        self.fences.insert(card, Fence::Untested(level));
    }

    /// The id of the card that a record is of.
    fn slot_of(&self, id: &DeviceId) -> DeviceId {
        let mut slots = self.cards.in_slots.keys();
        slots.find(|slot| id.is_part_of(slot)).unwrap_or(id).clone()
    }

    /// Removes a record. The announced faults that only a new card mends stay with the card.
    pub(super) fn end_record(&mut self, id: &DeviceId) {
        let Some(record) = self.records.remove(id) else {
            return;
        };
        let slot = self.slot_of(id);
        for fault in record.announced {
            if fault.remedy != Remedy::Replace {
                continue;
            }
            let lasting = &mut self.cards.past_mut(&slot).lasting;
            if lasting.iter().all(|other| other.code != fault.code) {
                lasting.push(fault);
            }
        }
    }
}
