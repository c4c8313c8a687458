//! What a repair does to health. A fence keeps a device that has no fault out of service.

use std::time::SystemTime;

use devagent_catalog::{
    Device, DeviceId, Fault, FaultCode, FaultSource, Health, HealthState, Inventory, Remedy,
    TestLevel,
};

use crate::health::card::{by_card, is_only_fenced, reading_of_card};
use crate::health::saved::{Fence, Fences, SavedHealth};

/// A change that only the agent's own repairs may make. Each id is a card's.
#[derive(Clone, Debug, PartialEq)]
pub enum RepairChange {
    /// Replaces all the fences.
    Fence(Fences),
    /// These cards have been reset.
    Reset(Vec<DeviceId>),
    /// Gives the card the fault `repair-failed`, with this reason.
    GiveUp(DeviceId, String),
    /// Ends that fault.
    Acquit(DeviceId),
}

impl Fence {
    /// The summary of a fenced device. Every consumer takes `cordoned` as out of service on purpose.
    pub(super) fn health(self) -> Health {
        let (reason, clears) = match self {
            Self::Untested(_) => ("fenced until it has been tested", "the agent has tested it"),
            Self::PeerReset => ("fenced for the reset of another card", "that is over"),
            Self::Reboot => ("fenced for a reboot", "the node has rebooted"),
        };
        Health::new(HealthState::Cordoned, reason, clears)
    }
}

/// Whether a device lacks nothing but a test.
pub fn is_untested(device: &Device) -> bool {
    is_only_fenced(device)
        && device.health().reason == Fence::Untested(TestLevel::Quick).health().reason
}

impl RepairChange {
    /// `reading` has the health that the last poll found.
    pub(super) fn apply(self, saved: &mut SavedHealth, reading: &Inventory, now: SystemTime) {
        match self {
            Self::Fence(fences) => saved.fences = fences,
            Self::Reset(cards) => {
                let listed = by_card(&reading.devices);
                for card in &cards {
                    let health = listed.get(card).map(|devices| reading_of_card(devices));
                    for (id, record) in &mut saved.records {
                        if id == card || id.is_part_of(card) {
                            record.note_reset(health.as_ref());
                        }
                    }
                }
            }
            Self::GiveUp(card, reason) => {
                let lasting = &mut saved.cards.past_mut(&card).lasting;
                lasting.retain(|fault| fault.code != FaultCode::RepairFailed);
                lasting.push(repair_failed(reason, now));
            }
            Self::Acquit(card) => {
                let lasting = &mut saved.cards.past_mut(&card).lasting;
                lasting.retain(|fault| fault.code != FaultCode::RepairFailed);
            }
        }
    }
}

fn repair_failed(reason: String, now: SystemTime) -> Fault {
    let clears = "the card is replaced, `devagent repair` succeeds";
    let mut fault = Fault::new(FaultCode::RepairFailed, Remedy::Inspect, reason, clears);
    fault.since = Some(now);
    fault.with_source(FaultSource::Agent).latched()
}
