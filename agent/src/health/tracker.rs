//! Adds to each scan what only its past can tell: since when a device has been as it is, whether it has been well for
//! long enough, what an operator has said, and what is gone. It does no I/O: it is handed the time, and its caller saves.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use devagent_catalog::{Device, DeviceId, Fault, Health, HealthState, Inventory, Remedy, Selector};
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::time::Moment;
use crate::health::record::{Clock, Record};
use crate::health::saved::{History, SavedHealth};
use crate::protocol::events::{Event, HealthChange};
use crate::protocol::history::RecordKind;

const NODE_CORDON: &str = "the Node's annotation devagent.io/cordon names it";
const HISTORY: usize = 20;

#[derive(Clone, Debug)]
pub enum OperatorAction {
    Cordon(Option<String>),
    Uncordon,
    Forget,
}

#[derive(Clone)]
pub struct Tracker {
    saved: SavedHealth,
    clocks: HashMap<DeviceId, Clock>,
}

/// The terms on which one scan is judged.
#[derive(Clone, Copy)]
pub struct Round {
    pub now: Moment,
    /// How long a device must stay well before it is offered again.
    pub recovery: Duration,
    /// A probe has yet to say which devices there are, so nothing is remembered or forgotten.
    pub is_settling: bool,
}

fn dated(mut health: Health, now: Moment) -> Health {
    health.since = Some(now.time);
    health
}

impl Tracker {
    /// Drops what belongs to another boot.
    pub fn new(mut saved: SavedHealth, boot: String) -> Self {
        if saved.boot != boot {
            saved.boot = boot;
            saved.records.clear();
            saved.known.reboot();
        }
        Self { saved, clocks: HashMap::new() }
    }

    pub fn saved(&self) -> &SavedHealth {
        &self.saved
    }

    /// Whether time alone can change what [`Self::observe`] gives.
    pub fn awaits_recovery(&self) -> bool {
        self.saved.records.values().any(|record| record.fault.is_some())
    }

    /// Turns a scan into the inventory that is to be published.
    #[must_use]
    pub fn observe(&mut self, inventory: &mut Inventory, round: Round) -> Vec<Event> {
        self.saved.known.complete(inventory, round.is_settling);
        self.saved.links.complete(inventory, round.is_settling);
        if !round.is_settling {
            self.pass_latches_to_cards(inventory);
        }
        self.take_readings(inventory, round);
        let mut events = Vec::new();
        let annotated = self.cordoned_by_node(inventory);
        for device in &mut inventory.devices {
            let mut health = self.judge(device, annotated.contains(&device.id), round);
            let is_passing = round.is_settling && health.state == HealthState::Incomplete;
            if !is_passing {
                events.extend(self.add_to_history(device, &health, round.now));
                health.since = health.since.or_else(|| self.entered(&device.id, health.state));
            }
            device.set_health(health);
        }
        if !round.is_settling {
            self.drop_unlisted(inventory);
        }
        events
    }

    fn cordoned_by_node(&self, inventory: &Inventory) -> Vec<DeviceId> {
        let selectors =
            self.saved.node_cordons.iter().filter_map(|term| Selector::parse(term, inventory).ok()).collect_vec();
        let named = inventory.devices.iter().filter(|device| selectors.iter().any(|selector| selector.matches(device)));
        named.map(|device| device.id.clone()).collect()
    }

    /// Takes the selectors in the Node's annotation. An operator's own cordons are kept apart from them.
    #[must_use]
    pub fn follow_node(&mut self, selectors: Vec<String>, inventory: &Inventory) -> Vec<Event> {
        let before = self.cordoned_by_node(inventory);
        self.saved.node_cordons = selectors;
        let after = self.cordoned_by_node(inventory);
        let event = |device: &Device| {
            let is_cordoned = after.contains(&device.id);
            let kind = if is_cordoned { RecordKind::Cordoned } else { RecordKind::Uncordoned };
            let reason = is_cordoned.then(|| NODE_CORDON.to_owned());
            (is_cordoned != before.contains(&device.id)).then(|| Event::OperatorActed {
                kind,
                device: device.id.clone(),
                name: device.name.clone(),
                reason,
                by: None,
            })
        };
        inventory.devices.iter().filter_map(event).collect()
    }

    /// A latched fault stays, in case its card returns.
    fn drop_unlisted(&mut self, inventory: &Inventory) {
        let is_listed = |id: &DeviceId| inventory.devices.iter().any(|device| covers(id, device));
        self.saved.history.retain(|id, _| inventory.device(id).is_some());
        self.saved
            .records
            .retain(|id, record| *record != Record::default() && (is_listed(id) || record.latched.is_some()));
        self.clocks.retain(|id, _| is_listed(id));
    }

    /// Destroying a partition repairs nothing, so its latched fault becomes its card's.
    fn pass_latches_to_cards(&mut self, inventory: &Inventory) {
        let records = &mut self.saved.records;
        for card in inventory.devices.iter().filter(|device| !device.is_nic()).map(card_of).unique() {
            let former = records.extract_if(.., |id, _| id.is_part_of(&card) && inventory.device(id).is_none());
            if let Some(latched) = former.filter_map(|(_, record)| record.latched).last() {
                records.entry(card).or_default().latched.get_or_insert(latched);
            }
        }
    }

    /// What a scan finds wrong with a partition is wrong with its card. Only a reported fault can concern one partition alone.
    fn take_readings(&mut self, inventory: &Inventory, Round { now, recovery, .. }: Round) {
        let by_card = inventory.devices.iter().into_group_map_by(|device| card_of(device));
        for (card, devices) in by_card {
            let readings = devices.iter().map(|device| device.health());
            let Some(reading) = readings.min_by_key(|reading| reading.state == HealthState::Incomplete) else {
                continue;
            };
            let clock = self.clocks.entry(card.clone()).or_default();
            self.saved.records.entry(card).or_default().take(reading, clock, recovery, now);
            for partition in devices.iter().filter(|device| device.partition.is_some()) {
                if let Some(record) = self.saved.records.get_mut(&partition.id) {
                    record.recover(reading, self.clocks.entry(partition.id.clone()).or_default(), recovery, now);
                }
            }
        }
    }

    fn judge(&self, device: &Device, is_annotated: bool, Round { now, recovery, .. }: Round) -> Health {
        let card = card_of(device);
        let records = [&card, &device.id].into_iter().filter_map(|id| Some((id, self.saved.records.get(id)?)));
        let reading = match self.saved.records.get(&card) {
            Some(record) => record.unacknowledged(device.health()),
            None => device.health().clone(),
        };
        let latched = records.clone().find_map(|(_, record)| record.latched.clone());
        let fault = records.clone().find_map(|(id, record)| {
            let wait = self.clocks.get(id).map_or(recovery, |clock| clock.wait(recovery, now));
            record.standing_fault(&reading, wait)
        });
        let cordon = self.saved.cordons.iter().find(|(id, _)| covers(id, device)).map(|(_, cordon)| cordon.clone());
        let cordon = cordon.or_else(|| {
            is_annotated.then(|| Health::new(HealthState::Cordoned, NODE_CORDON, "the annotation no longer names it"))
        });
        match reading.state {
            HealthState::Missing => reading,
            HealthState::Incomplete => cordon.or(latched).unwrap_or(reading),
            _ => cordon.or(latched).or(fault).unwrap_or(reading),
        }
    }

    /// Records a device's health if that has changed.
    fn add_to_history(&mut self, device: &Device, health: &Health, now: Moment) -> Option<Event> {
        let history = self.saved.history.entry(device.id.clone()).or_default();
        let state = health.state;
        let reason = health.reason.clone().filter(|_| state != HealthState::Healthy);
        let is_new =
            history.back().map_or(state != HealthState::Healthy, |last| last.state != state || last.reason != reason);
        if !is_new {
            return None;
        }
        let was = history.back().map(|last| last.state);
        let change = HealthChange { time: now.time, state, reason };
        history.push_back(change.clone());
        history.drain(..history.len().saturating_sub(HISTORY));
        Some(Event::HealthChanged { device: device.id.clone(), name: device.name.clone(), was, change })
    }

    /// When a device entered its present state.
    fn entered(&self, id: &DeviceId, state: HealthState) -> Option<SystemTime> {
        let in_state = self.saved.history.get(id)?.iter().rev().take_while(|past| past.state == state);
        in_state.last().map(|first| first.time)
    }

    pub fn history(&self) -> History {
        self.saved.history.clone()
    }

    /// Takes a fault that a driver has announced. A mere notice changes nothing.
    pub fn note_fault(&mut self, fault: &Fault, inventory: &Inventory, now: Moment) {
        let Some(remedy) = fault.remedy else { return };
        for id in subjects_of(fault, inventory) {
            let record = self.saved.records.entry(id.clone()).or_default();
            match remedy {
                Remedy::Reboot => {
                    record
                        .latched
                        .get_or_insert_with(|| dated(Health::latched(&fault.reason, "the node reboots"), now));
                }
                Remedy::Wait => {
                    // A fault that a scan found must not give way to one that mere silence clears.
                    record
                        .fault
                        .get_or_insert_with(|| dated(Health::unhealthy(&fault.reason, "no error follows"), now));
                    self.clocks.entry(id).or_default().restart();
                }
            }
        }
    }

    /// Carries out an operator's action on a published device. `reading` is how the last scan found it.
    pub fn apply(
        &mut self,
        action: OperatorAction,
        device: &Device,
        inventory: &Inventory,
        reading: Option<&Health>,
        now: Moment,
    ) -> Result<()> {
        let is_sibling = |other: &&Device| {
            device.partition.is_some() && other.card_id() == device.card_id() && other.id != device.id
        };
        let siblings = inventory.devices.iter().filter(is_sibling).collect_vec();
        match action {
            OperatorAction::Cordon(reason) => self.cordon(device, &siblings, reason, now),
            OperatorAction::Uncordon => self.uncordon(device, &siblings),
            OperatorAction::Forget => return self.forget(device, inventory, reading),
        }
        Ok(())
    }

    fn cordon(&mut self, device: &Device, siblings: &[&Device], reason: Option<String>, now: Moment) {
        let cordons = &mut self.saved.cordons;
        let reason = reason.unwrap_or_else(|| "cordoned by an operator".to_owned());
        let cordon = dated(Health::new(HealthState::Cordoned, reason, "`devagent uncordon` is run"), now);
        // With its last partition it is the card that is cordoned, however it is divided later.
        if siblings.iter().all(|other| cordons.keys().any(|id| covers(id, other))) {
            cordons.retain(|id, _| *id != device.id && siblings.iter().all(|other| other.id != *id));
            cordons.insert(card_of(device), cordon);
        } else {
            cordons.insert(device.id.clone(), cordon);
        }
    }

    /// The other partitions of a cordoned card stay cordoned.
    fn uncordon(&mut self, device: &Device, siblings: &[&Device]) {
        let cordons = &mut self.saved.cordons;
        if let Some(cordon) = cordons.remove(&card_of(device)) {
            cordons.extend(siblings.iter().map(|other| (other.id.clone(), cordon.clone())));
        }
        cordons.remove(&device.id);
    }

    fn forget(&mut self, device: &Device, inventory: &Inventory, reading: Option<&Health>) -> Result<()> {
        let saved = &mut self.saved;
        let has_retired_link = saved.links.retire(device, inventory);
        let is_latched = saved.records.iter().any(|(id, record)| covers(id, device) && record.latched.is_some());
        let standing = reading.filter(|reading| !reading.is_usable() && !reading.latched && !is_latched);
        if let Some(Health { reason: Some(reason), clears: Some(clears), .. }) = standing
            && !has_retired_link
        {
            return Err(Code::Busy
                .because(format!("{} still has its fault ({reason}), which clears when {clears}", device.name)));
        }
        if device.partition.is_some() {
            saved.records.remove(&device.id);
        }
        saved.records.entry(card_of(device)).or_default().acknowledge(reading);
        if device.health().state == HealthState::Missing {
            saved.known.forget(&device.id);
            saved.cordons.remove(&device.id);
        }
        Ok(())
    }
}

/// The partitions that a fault names, or else its card.
fn subjects_of(fault: &Fault, inventory: &Inventory) -> Vec<DeviceId> {
    let mut on_card = inventory.devices.iter().filter(|device| device.pci == Some(fault.pci));
    if let Some((numbering, number)) = fault.partition {
        let named = on_card.clone().filter(|device| device.number(numbering) == Some(number));
        let partitions = named.map(|device| device.id.clone()).collect_vec();
        if !partitions.is_empty() {
            return partitions;
        }
    }
    Vec::from_iter(on_card.next().map(card_of))
}

/// The id that a device's card has while it is whole.
fn card_of(device: &Device) -> DeviceId {
    device.card_id().unwrap_or_else(|| device.id.clone())
}

/// A cordon or a fault of a card holds for the partitions that it is later divided into.
fn covers(id: &DeviceId, device: &Device) -> bool {
    device.id == *id || device.card_id().as_ref() == Some(id)
}
