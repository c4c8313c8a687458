//! Which card is in which slot, by its serial and its UUID, so that a card's past goes with the
//! card. A slot is named by the id that its card has while it is whole.

use std::collections::BTreeMap;

use devagent_catalog::{CardIdentity, Device, DeviceId, HealthState};
use serde::{Deserialize, Serialize};

use crate::health::card::reading_of_card;
use crate::health::past::Past;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Cards {
    pub in_slots: BTreeMap<DeviceId, Card>,
    /// The cards with a past that have been taken out. They may come back.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    removed: Vec<Card>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Card {
    #[serde(flatten)]
    pub identity: CardIdentity,
    /// Whether the card has told its identity in this boot.
    pub is_of_this_boot: bool,
    #[serde(flatten)]
    pub past: Past,
}

/// A slot that has another card than before.
pub(super) struct Swap {
    pub slot: DeviceId,
    /// The old card was there in this boot, so the slot's faults of this boot are its own.
    pub was_live: bool,
}

impl Card {
    fn learn(&mut self, identity: CardIdentity) {
        self.is_of_this_boot |= identity.is_known();
        self.identity = identity.or(std::mem::take(&mut self.identity));
    }
}

impl Cards {
    pub fn reboot(&mut self) {
        for card in self.in_slots.values_mut() {
            card.is_of_this_boot = false;
        }
    }

    pub fn past_mut(&mut self, slot: &DeviceId) -> &mut Past {
        &mut self.in_slots.entry(slot.clone()).or_default().past
    }

    /// The slots whose card says that it is another one.
    pub fn find_swaps(&self, listed: &BTreeMap<DeviceId, Vec<&Device>>) -> Vec<Swap> {
        let mut swaps = Vec::new();
        for (slot, devices) in listed {
            if let Some(card) = self.in_slots.get(slot)
                && card.identity.is_same(&identity_of(devices)) == Some(false)
            {
                swaps.push(Swap {
                    slot: slot.clone(),
                    was_live: card.is_of_this_boot,
                });
            }
        }
        swaps
    }

    pub fn take_out(&mut self, slot: &DeviceId) {
        if let Some(card) = self.in_slots.remove(slot)
            && card.identity.is_known()
        {
            self.removed.push(card);
        }
    }

    /// Records what the listed cards say of themselves, and gives one that has moved its past.
    pub fn follow(&mut self, listed: &BTreeMap<DeviceId, Vec<&Device>>) {
        for (slot, devices) in listed {
            let identity = identity_of(devices);
            let is_known = self
                .in_slots
                .get(slot)
                .is_some_and(|card| card.identity.is_same(&identity).is_some());
            if !is_known && let Some(card) = self.take_from_elsewhere(&identity, listed) {
                self.in_slots.insert(slot.clone(), card);
            }
            self.in_slots
                .entry(slot.clone())
                .or_default()
                .learn(identity);
        }
    }

    /// Takes a card from among the removed ones, or from a slot that is now empty.
    fn take_from_elsewhere(
        &mut self,
        identity: &CardIdentity,
        listed: &BTreeMap<DeviceId, Vec<&Device>>,
    ) -> Option<Card> {
        let is_wanted = |card: &Card| card.identity.is_same(identity) == Some(true);
        if let Some(position) = self.removed.iter().position(is_wanted) {
            return Some(self.removed.remove(position));
        }

        let (_, card) = self
            .in_slots
            .extract_if(.., |slot, card| is_wanted(card) && is_empty(slot, listed))
            .next()?;
        Some(card)
    }

    /// Empties the slots that are not listed, and drops the removed cards that have no past.
    pub fn drop_unlisted(&mut self, is_listed: impl Fn(&DeviceId) -> bool) {
        let unlisted: Vec<DeviceId> = self
            .in_slots
            .keys()
            .filter(|slot| !is_listed(slot))
            .cloned()
            .collect();
        for slot in unlisted {
            self.take_out(&slot);
        }
        self.removed.retain(|card| !card.past.is_clean());
    }

    pub fn pasts_mut(&mut self) -> impl Iterator<Item = &mut Past> {
        let cards = self.in_slots.values_mut().chain(&mut self.removed);
        cards.map(|card| &mut card.past)
    }
}

/// What a card says of itself. A failing card may say anything.
fn identity_of(devices: &[&Device]) -> CardIdentity {
    let state = reading_of_card(devices).state;
    match devices.first() {
        Some(device) if !matches!(state, HealthState::Unhealthy | HealthState::Missing) => {
            device.card_identity()
        }
        _ => CardIdentity::default(),
    }
}

fn is_empty(slot: &DeviceId, listed: &BTreeMap<DeviceId, Vec<&Device>>) -> bool {
    listed
        .get(slot)
        .is_none_or(|devices| reading_of_card(devices).state == HealthState::Missing)
}
