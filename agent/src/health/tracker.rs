//! Adds to each scan what only the past can tell: since when a device has been as it is, whether it
//! has been well for long enough, what an operator has said, and what is gone. The tracker does no
//! I/O: it is handed the time, and its caller saves its state.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use devagent_catalog::{
    Device, DeviceId, Fault, FaultCode, Health, HealthState, Inventory, Remedy, Selector,
};
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::time::Moment;
use crate::health::card::{card_of, covers};
use crate::health::record::{Record, RecoveryTimer};
use crate::health::saved::{History, SavedHealth};
use crate::protocol::events::{Event, HealthChange};
use crate::protocol::history::RecordKind;

const NODE_CORDON_REASON: &str = "the Node's annotation devagent.io/cordon names it";
/// How many changes of health are kept for each device.
const HISTORY_LENGTH: usize = 20;

#[derive(Clone, Debug)]
pub enum OperatorAction {
    Cordon(Option<String>),
    Uncordon,
    Forget,
}

#[derive(Clone)]
pub struct Tracker {
    saved: SavedHealth,
    timers: HashMap<DeviceId, RecoveryTimer>,
}

/// The time and the settings by which one scan is judged.
#[derive(Clone, Copy)]
pub struct Round {
    pub now: Moment,
    /// How long a device must stay well before it is offered again.
    pub recovery: Duration,
    /// A probe has yet to say which devices there are, so nothing is remembered or forgotten.
    pub is_settling: bool,
}

impl Tracker {
    /// Drops what belongs to another boot.
    pub fn new(mut saved: SavedHealth, boot: String) -> Self {
        if saved.boot != boot {
            saved.boot = boot;
            saved.records.clear();
            saved.known.reboot();
        }
        Self {
            saved,
            timers: HashMap::new(),
        }
    }

    pub fn saved(&self) -> &SavedHealth {
        &self.saved
    }

    pub fn history(&self) -> History {
        self.saved.history.clone()
    }

    /// Whether time alone can change what [`Self::observe`] gives.
    pub fn awaits_recovery(&self) -> bool {
        self.saved
            .records
            .values()
            .any(|record| record.fault.is_some())
    }

    /// Turns a scan into the inventory that is to be published.
    #[must_use]
    pub fn observe(&mut self, inventory: &mut Inventory, round: Round) -> Vec<Event> {
        self.saved.known.complete(inventory, round.is_settling);
        self.saved.links.complete(inventory, round.is_settling);
        if !round.is_settling {
            self.move_latched_faults_to_cards(inventory);
        }

        self.update_records(inventory, round);
        let events = self.set_health(inventory, round);

        if !round.is_settling {
            self.drop_unlisted(inventory);
        }
        events
    }

    /// Destroying a partition repairs nothing, so its latched fault becomes its card's.
    fn move_latched_faults_to_cards(&mut self, inventory: &Inventory) {
        let records = &mut self.saved.records;
        let cards = inventory
            .devices
            .iter()
            .filter(|device| !device.is_nic())
            .map(card_of)
            .unique();
        for card in cards {
            let destroyed = records.extract_if(.., |id, _| {
                id.is_part_of(&card) && inventory.device(id).is_none()
            });
            let last_latched = destroyed.filter_map(|(_, record)| record.latched).last();
            if let Some(fault) = last_latched {
                records
                    .entry(card)
                    .or_default()
                    .latched
                    .get_or_insert(fault);
            }
        }
    }

    /// What a scan finds wrong with a partition is wrong with its card. Only a fault that the
    /// driver announces can concern one partition alone.
    fn update_records(&mut self, inventory: &Inventory, round: Round) {
        let by_card = inventory
            .devices
            .iter()
            .into_group_map_by(|device| card_of(device));
        for (card, devices) in by_card {
            let Some(reading) = reading_of_card(&devices) else {
                continue;
            };

            let timer = self.timers.entry(card.clone()).or_default();
            let record = self.saved.records.entry(card).or_default();
            record.update(reading, timer, round.recovery, round.now);

            for device in devices {
                if device.partition.is_some()
                    && let Some(record) = self.saved.records.get_mut(&device.id)
                {
                    let timer = self.timers.entry(device.id.clone()).or_default();
                    record.advance_recovery(reading, timer, round.recovery, round.now);
                }
            }
        }
    }

    /// Gives each device the health that is to be published, and returns the changes.
    fn set_health(&mut self, inventory: &mut Inventory, round: Round) -> Vec<Event> {
        let cordoned_by_node = self.cordoned_by_node(inventory);
        let mut events = Vec::new();
        for device in &mut inventory.devices {
            let cordon = self.cordon_of(device, &cordoned_by_node);
            let mut health = self.judge(device, cordon, round);

            let is_transient = round.is_settling && health.state == HealthState::Incomplete;
            if !is_transient {
                if let Some(event) = self.add_to_history(device, &health, round.now) {
                    events.push(event);
                }
                if health.since.is_none() {
                    health.since = self.in_state_since(&device.id, health.state);
                }
            }
            device.set_health(health);
        }
        events
    }

    /// The devices that the Node's annotation names.
    fn cordoned_by_node(&self, inventory: &Inventory) -> Vec<DeviceId> {
        // A term that does not parse names no device of this inventory.
        let selectors = self
            .saved
            .node_cordons
            .iter()
            .filter_map(|term| Selector::parse(term, inventory).ok())
            .collect_vec();
        inventory
            .devices
            .iter()
            .filter(|device| selectors.iter().any(|selector| selector.matches(device)))
            .map(|device| device.id.clone())
            .collect()
    }

    /// An operator's cordon, or else the Node's.
    fn cordon_of(&self, device: &Device, cordoned_by_node: &[DeviceId]) -> Option<Health> {
        if let Some(cordon) = self.saved.cordons.of(device) {
            return Some(cordon.clone());
        }
        if !cordoned_by_node.contains(&device.id) {
            return None;
        }
        Some(Health::new(
            HealthState::Cordoned,
            NODE_CORDON_REASON,
            "the annotation no longer names it",
        ))
    }

    /// Chooses the health to publish. A cordon hides a latched fault, which hides any other fault,
    /// which hides the present reading.
    fn judge(&self, device: &Device, cordon: Option<Health>, round: Round) -> Health {
        let card = card_of(device);
        let reading = match self.saved.records.get(&card) {
            Some(record) => record.unacknowledged(device.health()),
            None => device.health().clone(),
        };
        if reading.state == HealthState::Missing {
            return reading;
        }
        if let Some(cordon) = cordon {
            return cordon;
        }

        let ids = [&card, &device.id];
        if let Some(fault) = ids.iter().find_map(|id| self.latched_fault(id)) {
            return fault.clone();
        }
        if reading.state != HealthState::Incomplete
            && let Some(fault) = ids
                .iter()
                .find_map(|id| self.standing_fault(id, &reading, round))
        {
            return fault;
        }
        reading
    }

    fn latched_fault(&self, id: &DeviceId) -> Option<&Health> {
        self.saved.records.get(id)?.latched.as_ref()
    }

    fn standing_fault(&self, id: &DeviceId, reading: &Health, round: Round) -> Option<Health> {
        let record = self.saved.records.get(id)?;
        let wait = match self.timers.get(id) {
            Some(timer) => timer.required_wait(round.recovery, round.now),
            None => round.recovery,
        };
        record.standing_fault(reading, wait)
    }

    /// Records a device's health if that has changed.
    fn add_to_history(&mut self, device: &Device, health: &Health, now: Moment) -> Option<Event> {
        let state = health.state;
        let reason = if state == HealthState::Healthy {
            None
        } else {
            health.reason.clone()
        };

        let history = self.saved.history.entry(device.id.clone()).or_default();
        let is_unchanged = match history.back() {
            Some(last) => last.state == state && last.reason == reason,
            None => state == HealthState::Healthy,
        };
        if is_unchanged {
            return None;
        }

        let was = history.back().map(|last| last.state);
        let change = HealthChange {
            time: now.time,
            state,
            reason,
        };
        history.push_back(change.clone());
        while history.len() > HISTORY_LENGTH {
            history.pop_front();
        }
        Some(Event::HealthChanged {
            device: device.id.clone(),
            name: device.name.clone(),
            was,
            change,
        })
    }

    /// When a device entered its present state.
    fn in_state_since(&self, id: &DeviceId, state: HealthState) -> Option<SystemTime> {
        let newest_first = self.saved.history.get(id)?.iter().rev();
        let entry = newest_first
            .take_while(|change| change.state == state)
            .last()?;
        Some(entry.time)
    }

    /// Drops what is kept of devices that are not listed. A latched fault stays, in case its card
    /// returns.
    fn drop_unlisted(&mut self, inventory: &Inventory) {
        self.saved
            .history
            .retain(|id, _| inventory.device(id).is_some());
        self.saved.records.retain(|id, record| {
            let is_empty = *record == Record::default();
            !is_empty && (is_listed(id, inventory) || record.latched.is_some())
        });
        self.timers.retain(|id, _| is_listed(id, inventory));
    }

    /// Takes the selectors in the Node's annotation. An operator's own cordons are kept apart from
    /// them.
    #[must_use]
    pub fn follow_node(&mut self, selectors: Vec<String>, inventory: &Inventory) -> Vec<Event> {
        let before = self.cordoned_by_node(inventory);
        self.saved.node_cordons = selectors;
        let after = self.cordoned_by_node(inventory);

        let mut events = Vec::new();
        for device in &inventory.devices {
            let is_cordoned = after.contains(&device.id);
            if is_cordoned == before.contains(&device.id) {
                continue;
            }
            let (kind, reason) = if is_cordoned {
                (RecordKind::Cordoned, Some(NODE_CORDON_REASON.to_owned()))
            } else {
                (RecordKind::Uncordoned, None)
            };
            events.push(Event::OperatorActed {
                kind,
                device: device.id.clone(),
                name: device.name.clone(),
                reason,
                by: None,
            });
        }
        events
    }

    /// Takes a fault that a driver has announced. A mere notice changes nothing.
    pub fn note_fault(&mut self, fault: &Fault, inventory: &Inventory, now: Moment) {
        let Some(remedy) = fault.remedy else { return };
        let FaultCode::Xid(xid) = fault.code;
        for id in subjects_of(fault, inventory) {
            let record = self.saved.records.entry(id.clone()).or_default();
            match remedy {
                Remedy::Reboot => {
                    let mut health = Health::latched(&fault.reason, "the node reboots");
                    health.xid = Some(xid);
                    record.latched.get_or_insert(dated(health, now));
                }
                Remedy::Wait => {
                    // A fault that a scan found must not give way to one that mere silence clears.
                    let mut health = Health::unhealthy(&fault.reason, "no error follows");
                    health.xid = Some(xid);
                    record.fault.get_or_insert(dated(health, now));
                    self.timers.entry(id).or_default().restart();
                }
            }
        }
    }

    /// Carries out an operator's action on a published device. `reading` is how the last scan found
    /// the device.
    pub fn apply(
        &mut self,
        action: OperatorAction,
        device: &Device,
        inventory: &Inventory,
        reading: Option<&Health>,
        now: Moment,
    ) -> Result<()> {
        match action {
            OperatorAction::Cordon(reason) => {
                let reason = reason.unwrap_or_else(|| "cordoned by an operator".to_owned());
                let cordon =
                    Health::new(HealthState::Cordoned, reason, "`devagent uncordon` is run");
                self.saved
                    .cordons
                    .add(device, inventory, dated(cordon, now));
            }
            OperatorAction::Uncordon => self.saved.cordons.lift(device, inventory),
            OperatorAction::Forget => self.forget(device, inventory, reading)?,
        }
        Ok(())
    }

    fn forget(
        &mut self,
        device: &Device,
        inventory: &Inventory,
        reading: Option<&Health>,
    ) -> Result<()> {
        let has_retired_link = self.saved.links.retire(device, inventory);
        if !has_retired_link
            && !self.has_latched_fault(device)
            && let Some(reading) = reading
        {
            check_forgettable(device, reading)?;
        }

        if device.partition.is_some() {
            self.saved.records.remove(&device.id);
        }
        self.saved
            .records
            .entry(card_of(device))
            .or_default()
            .acknowledge(reading);

        if device.health().state == HealthState::Missing {
            self.saved.known.forget(&device.id);
            self.saved.cordons.forget(&device.id);
        }
        Ok(())
    }

    fn has_latched_fault(&self, device: &Device) -> bool {
        self.saved
            .records
            .iter()
            .any(|(id, record)| covers(id, device) && record.latched.is_some())
    }
}

fn dated(mut health: Health, now: Moment) -> Health {
    health.since = Some(now.time);
    health
}

/// Whether the inventory has the device of this id, or a partition of it.
fn is_listed(id: &DeviceId, inventory: &Inventory) -> bool {
    inventory.devices.iter().any(|device| covers(id, device))
}

/// The reading of a card's first device that is not incomplete, or else that of its first device.
fn reading_of_card<'a>(devices: &[&'a Device]) -> Option<&'a Health> {
    devices
        .iter()
        .map(|device| device.health())
        .find_or_first(|reading| reading.state != HealthState::Incomplete)
}

/// A fault that the reading still shows cannot be forgotten, unless it is latched.
fn check_forgettable(device: &Device, reading: &Health) -> Result<()> {
    if reading.is_usable() || reading.latched {
        return Ok(());
    }
    let (Some(reason), Some(clears)) = (&reading.reason, &reading.clears) else {
        return Ok(());
    };
    Err(Code::Busy.because(format!(
        "{} still has its fault ({reason}), which clears when {clears}",
        device.name
    )))
}

/// The partitions that a fault names, or else its card.
fn subjects_of(fault: &Fault, inventory: &Inventory) -> Vec<DeviceId> {
    let on_card = inventory
        .devices
        .iter()
        .filter(|device| device.pci == Some(fault.pci))
        .collect_vec();

    if let Some((numbering, number)) = fault.partition {
        let partitions = on_card
            .iter()
            .filter(|device| device.number(numbering) == Some(number))
            .map(|device| device.id.clone())
            .collect_vec();
        if !partitions.is_empty() {
            return partitions;
        }
    }

    match on_card.first() {
        Some(device) => vec![card_of(device)],
        None => Vec::new(),
    }
}
