//! Adds to each scan what only the past can tell: since when a device has been as it is, whether it
//! has been well for long enough, what an operator has said, and what is gone. The tracker does no
//! I/O: it is handed the time, and its caller saves its state.

use std::collections::HashMap;
use std::time::Duration;

use devagent_catalog::{
    Announcement, Cordon, Device, DeviceId, Fault, Health, HealthState, Inventory, Verdict,
};
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::time::Moment;
use crate::health::announced;
use crate::health::card::{by_card, card_of, covers, reading_of_card};
use crate::health::fences::RepairChange;
use crate::health::node_cordons::NodeCordons;
use crate::health::past::{Failure, is_failure};
use crate::health::record::{Record, RecoveryTimer};
use crate::health::round::Round;
use crate::health::saved::{History, LogCursor, SavedHealth};
use crate::health::startups::Startups;
use crate::health::tested;
use crate::protocol::events::Event;
use crate::protocol::history::Actor;
use crate::protocol::selftest::TestReport;

/// Past this many pending announcements, notices are dropped.
const MAX_PENDING: usize = 1024;

#[derive(Clone, Debug)]
pub enum OperatorAction {
    Cordon(Option<String>),
    Uncordon,
    Forget,
    Tested(TestReport),
}

#[derive(Clone)]
pub struct Tracker {
    saved: SavedHealth,
    timers: HashMap<DeviceId, RecoveryTimer>,
    /// The uptime at which the next grace time ends.
    next_grace_end: Option<Duration>,
}

impl Tracker {
    /// Drops what belongs to another boot.
    pub fn new(mut saved: SavedHealth, boot: String) -> Self {
        if saved.boot != boot {
            saved.reboot(boot);
        } else if saved.startups.is_empty() {
            // An upgrade from a release that did not record this must not excuse standing faults.
            saved.startups = Startups::having_worked(saved.changes.history.keys());
        }
        for record in saved.records.values_mut() {
            record.restart();
        }
        Self {
            saved,
            timers: HashMap::new(),
            next_grace_end: None,
        }
    }

    pub fn saved(&self) -> &SavedHealth {
        &self.saved
    }

    pub fn history(&self) -> History {
        self.saved.changes.history.clone()
    }

    /// Whether time alone can change what [`Self::observe`] gives.
    pub fn awaits_recovery(&self) -> bool {
        !self.saved.pending.is_empty() || self.saved.records.values().any(Record::is_waiting)
    }

    /// Whether a grace time has ended since the last [`Self::observe`].
    pub fn has_grace_ended(&self, now: Moment) -> bool {
        self.next_grace_end.is_some_and(|end| end <= now.uptime)
    }

    /// Takes what a driver has announced, for the next [`Self::observe`].
    pub fn announce(&mut self, announcement: Announcement) {
        let pending = &mut self.saved.pending;
        // Only the last of equal ones counts, since another between them may have undone the first.
        pending.retain(|other| *other != announcement);
        if pending.len() < MAX_PENDING || announcement.verdict != Verdict::Notice {
            pending.push(announcement);
        }
    }

    pub fn advance_log_cursor(&mut self, sequence: Option<u64>) {
        self.saved.log_cursor = LogCursor::At(sequence);
    }

    /// Turns a scan into the inventory that is to be published.
    #[must_use]
    pub fn observe(&mut self, inventory: &mut Inventory, round: Round<'_>) -> Vec<Event> {
        self.saved.known.complete(inventory, round.is_settling);
        self.saved
            .links
            .complete(inventory, round.now.time, round.is_settling);
        self.saved
            .neighbours
            .complete(inventory, round.now.time, round.is_settling);
        self.follow_cards(inventory, round);
        if !round.is_settling {
            self.move_latched_faults_to_cards(inventory);
            self.saved.node_cordons.bind(inventory);
        }

        let effects = announced::apply_pending(&mut self.saved, inventory, round);
        for id in effects.disturbed {
            self.timers.entry(id).or_default().restart();
        }
        self.update_records(inventory, round);

        let mut events = effects.notices;
        let cordoned_by_node = self.saved.node_cordons.devices(inventory);
        inventory.node.cordon_terms = self.saved.node_cordons.terms_in_force(inventory);
        for device in &mut inventory.devices {
            let is_transient =
                round.is_settling && device.health().state == HealthState::Incomplete;
            self.judge(device, &cordoned_by_node, round);
            if !is_transient || device.faults().iter().any(|fault| fault.latched) {
                events.extend(self.saved.changes.follow(device, round));
            }
        }

        if !round.is_settling {
            self.drop_unlisted(inventory);
        }
        self.next_grace_end = self.saved.startups.next_grace_end(round);
        events
    }

    /// A new card in an old slot starts clean, and an old card in a new slot does not.
    fn follow_cards(&mut self, inventory: &Inventory, round: Round<'_>) {
        let listed = by_card(&inventory.devices);
        for swap in self.saved.cards.find_swaps(&listed) {
            if swap.was_live {
                let ids = self.saved.records.keys();
                let ids = ids.filter(|id| **id == swap.slot || id.is_part_of(&swap.slot));
                for id in ids.cloned().collect_vec() {
                    self.saved.end_record(&id);
                }
            }
            self.saved.cards.take_out(&swap.slot);
        }

        self.saved.cards.follow(&listed);
        for past in self.saved.cards.pasts_mut() {
            past.expire(round.config, round.now.time);
        }
    }

    /// Destroying a partition repairs nothing, so its latched faults become its card's.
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
            let faults = destroyed
                .flat_map(|(_, record)| record.announced)
                .collect_vec();
            for fault in faults.into_iter().filter(|fault| fault.latched) {
                records
                    .entry(card.clone())
                    .or_default()
                    .add_announced(fault);
            }
        }
    }

    /// What a scan finds wrong with a partition is wrong with its card. Only a fault that the
    /// driver announces can concern one partition alone.
    fn update_records(&mut self, inventory: &Inventory, round: Round<'_>) {
        let recovery = round.config.recovery.0;
        for (card, devices) in by_card(&inventory.devices) {
            let mut reading = reading_of_card(&devices);
            // A fault that a reading shows both before and after a reboot is the same fault.
            for fault in &mut reading.faults {
                let mut ids = devices.iter().map(|device| &device.id);
                let reported = ids.find_map(|id| self.saved.changes.since(id, &fault.code));
                fault.since = reported.or(fault.since);
            }

            let timer = self.timers.entry(card.clone()).or_default();
            let record = self.saved.records.entry(card.clone()).or_default();
            record.update(&reading, timer, recovery, round.now);
            let reading = record.unacknowledged(&reading);

            for device in &devices {
                if device.partition.is_some()
                    && let Some(record) = self.saved.records.get_mut(&device.id)
                {
                    let timer = self.timers.entry(device.id.clone()).or_default();
                    record.advance(&reading, timer, recovery, round.now);
                }
            }

            if !round.is_settling {
                self.count_failure(&card, &devices, &reading, round);
            }
        }
    }

    /// Counts a card's failure toward `health.repeats`, once however long it lasts and however many
    /// faults it brings.
    fn count_failure(
        &mut self,
        card: &DeviceId,
        devices: &[&Device],
        reading: &Health,
        round: Round<'_>,
    ) {
        let saved = &mut self.saved;
        let ids = devices.iter().map(|device| &device.id).chain([card]);
        let records = ids.filter_map(|id| saved.records.get(id)).collect_vec();
        let announced = records.iter().flat_map(|record| &record.announced);
        let announced = announced.map(|fault| (fault, true));
        let polled = records.iter().flat_map(|record| &record.polled);
        let mut faults = announced.chain(polled.map(|fault| (fault, false)));

        let past = saved.cards.past_mut(card);
        let Some((fault, is_announced)) = faults.find(|(fault, _)| is_failure(fault)) else {
            // A cure that has yet to pass its test does not end the failure.
            if reading.state == HealthState::Healthy && !saved.fences.contains_key(card) {
                past.note_well();
            }
            return;
        };

        let failure = Failure {
            fault,
            is_announced,
            boot: &saved.boot,
        };
        if past.note_failing(&failure) {
            past.count(
                &failure,
                &round.holders(devices),
                round.config,
                round.now.time,
            );
        }
    }

    /// Gives a device the faults, the warnings and the cordon that are to be published.
    fn judge(&mut self, device: &mut Device, cordoned_by_node: &[DeviceId], round: Round<'_>) {
        device.startup.awaits_answer = device.health().awaits_first_answer;
        device.set_health(self.health_of(device, round));
        self.saved.startups.follow(device, round);

        let card = card_of(device);
        if !device.usable()
            && device.serial.is_none()
            && let Some(known) = self.saved.cards.in_slots.get(&card)
        {
            device.serial.clone_from(&known.identity.serial);
        }

        if let Some(cordon) = self.saved.cordons.of(device) {
            device.set_cordon(cordon.clone(), "`devagent uncordon` is run");
        } else if cordoned_by_node.contains(&device.id) {
            NodeCordons::mark(device);
        } else if device.usable()
            && let Some(fence) = self.saved.fences.get(&card)
        {
            device.set_health(fence.health());
        }

        if !device.usable() {
            return;
        }
        device.warnings.append(&mut device.vitals.hidden_warnings);
        for warning in self
            .records_of(device)
            .iter()
            .flat_map(|(_, record)| record.warnings())
        {
            if device
                .warnings
                .iter()
                .all(|other| other.code != warning.code)
            {
                device.warnings.push(warning);
            }
        }
    }

    /// The summary names what is likeliest to be the cause: a missing device, then a fault that is
    /// latched, then a missing driver, and then any other fault.
    fn health_of(&self, device: &Device, round: Round<'_>) -> Health {
        let reading = match self.saved.records.get(&card_of(device)) {
            Some(record) => record.unacknowledged(&device.reading()),
            None => device.reading(),
        };

        let mut faults = self.latched_faults(device);
        let has_latched = !faults.is_empty();
        for (id, record) in self.records_of(device) {
            let recovery = round.config.recovery.0;
            let wait = match self.timers.get(&id) {
                Some(timer) => timer.required_wait(recovery, round.now),
                None => recovery,
            };
            faults.extend(record.passing_faults(&reading, wait));
        }
        faults.extend(reading.faults.iter().cloned());
        let faults = faults
            .into_iter()
            .unique_by(|fault| fault.code.clone())
            .collect_vec();

        let keeps_summary = match reading.state {
            HealthState::Missing => true,
            HealthState::Incomplete => !has_latched,
            _ => faults.is_empty(),
        };
        if keeps_summary {
            reading.with_faults(faults)
        } else {
            Health::of_faults(faults)
        }
    }

    /// The records of a device's card and of the device itself, with their ids.
    fn records_of(&self, device: &Device) -> Vec<(DeviceId, &Record)> {
        let mut records = Vec::new();
        for id in [card_of(device), device.id.clone()].into_iter().dedup() {
            if let Some(record) = self.saved.records.get(&id) {
                records.push((id, record));
            }
        }
        records
    }

    /// The faults that no reading can end.
    fn latched_faults(&self, device: &Device) -> Vec<Fault> {
        let mut faults = match self.saved.cards.in_slots.get(&card_of(device)) {
            Some(card) => card.past.lasting.clone(),
            None => Vec::new(),
        };
        for (_, record) in self.records_of(device) {
            faults.extend(
                record
                    .announced
                    .iter()
                    .filter(|fault| fault.latched)
                    .cloned(),
            );
        }
        faults
    }

    /// Drops what is kept of devices that are not listed. A latched fault stays, in case its card
    /// returns.
    fn drop_unlisted(&mut self, inventory: &Inventory) {
        self.saved.changes.drop_unlisted(inventory);
        self.saved.startups.drop_unlisted(inventory);
        self.saved
            .cards
            .drop_unlisted(|slot| is_listed(slot, inventory));
        self.saved.records.retain(|id, record| {
            let is_empty = *record == Record::default();
            !is_empty && (is_listed(id, inventory) || record.has_latched())
        });
        self.timers.retain(|id, _| is_listed(id, inventory));
    }

    /// Takes the selectors in the Node's cordon annotation.
    #[must_use]
    pub fn follow_node(&mut self, selectors: Vec<String>, inventory: &Inventory) -> Vec<Event> {
        self.saved.node_cordons.replace(selectors, inventory)
    }

    /// Takes the text of the Node's forget annotation. Returns whether it differs from the last.
    pub fn note_node_forget(&mut self, text: Option<String>) -> bool {
        std::mem::replace(&mut self.saved.node_forget, text) != self.saved.node_forget
    }

    /// Carries out an operator's action on a published device. `reading` is how the last scan found
    /// the device.
    pub fn apply(
        &mut self,
        action: OperatorAction,
        actor: &Actor,
        device: &Device,
        inventory: &Inventory,
        reading: Option<&Health>,
        now: Moment,
    ) -> Result<()> {
        match action {
            OperatorAction::Cordon(reason) => {
                let cordon = Cordon {
                    reason: reason.unwrap_or_else(|| "cordoned by an operator".to_owned()),
                    by: Some(actor.name()),
                    since: Some(now.time),
                };
                self.saved.cordons.add(device, inventory, cordon);
            }
            OperatorAction::Uncordon => self.saved.cordons.lift(device, inventory),
            OperatorAction::Forget => self.forget(device, reading)?,
            OperatorAction::Tested(report) => tested::apply(&mut self.saved, device, &report, now),
        }
        Ok(())
    }

    pub fn apply_repair(&mut self, change: RepairChange, reading: &Inventory, now: Moment) {
        change.apply(&mut self.saved, reading, now.time);
    }

    pub fn forget(&mut self, device: &Device, reading: Option<&Health>) -> Result<()> {
        let has_retired_link = self.saved.links.retire(device);
        if !has_retired_link
            && self.latched_faults(device).is_empty()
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
        self.saved.cards.past_mut(&card_of(device)).forget();

        if device.health().state == HealthState::Missing {
            self.saved.known.forget(&device.id);
            self.saved.cordons.forget(&device.id);
        }
        Ok(())
    }
}

/// Whether the inventory has the device of this id, or a partition of it.
fn is_listed(id: &DeviceId, inventory: &Inventory) -> bool {
    inventory.devices.iter().any(|device| covers(id, device))
}

/// A fault that the reading still shows cannot be forgotten, unless it is latched.
fn check_forgettable(device: &Device, reading: &Health) -> Result<()> {
    if reading.is_usable() || reading.faults.iter().any(|fault| fault.latched) {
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
