//! The part of the chronicle that outlives the agent: the open holds, and the devices' names.

use std::collections::{BTreeMap, HashMap};
use std::time::SystemTime;

use devagent_catalog::{DeviceId, Fault, Holder, HolderKind, Inventory};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::time::Moment;
use crate::history::chronicle::hold::{OpenHold, key_of};
use crate::history::chronicle::idle::IdleSpells;
use crate::history::chronicle::meter::{Holds, Meter};
use crate::history::device_facts::DeviceFacts;
use crate::history::log::Position;
use crate::protocol::history::{EndCause, Record, RecordKind};
use crate::protocol::job_report::JobPart;
use crate::protocol::usage::Interval;

/// A smaller change of the offset between the two clocks comes from reading one after the other.
const MIN_CLOCK_STEP_SECONDS: f64 = 0.1;

pub(super) type DeviceNames = BTreeMap<DeviceId, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Saved {
    pub(super) boot: String,
    /// The open holds, by their holders' types and ids.
    pub(super) holds: Holds,
    /// The name of each device that is listed. This is `None` before the first inventory.
    pub(super) devices: Option<DeviceNames>,
    pub facts: DeviceFacts,
    idle: IdleSpells,
    /// This is made anew from the holds.
    #[serde(skip)]
    pub(super) meter: Meter,
    /// The wall clock less the uptime, in seconds. It changes when the wall clock is set.
    clock_offset: Option<f64>,
    /// The end of the log when this was saved. A file of the first release has none.
    pub position: Option<Position>,
}

impl Saved {
    pub fn knows_devices(&self) -> bool {
        self.devices.is_some()
    }

    pub fn has_holds(&self) -> bool {
        !self.holds.is_empty()
    }

    /// Catches up with a record that was written after this was saved.
    pub fn replay(&mut self, record: Record) {
        let Some(holder) = record.holders.into_iter().next() else {
            return;
        };

        match record.kind {
            RecordKind::Held => {
                self.holds
                    .entry(key_of(&holder))
                    .or_insert_with(|| OpenHold::new(holder, record.devices, record.time));
            }
            RecordKind::Released => {
                self.holds.remove(&key_of(&holder));
            }
            _ => {}
        }
    }

    /// Notes that the open leases still existed at this time.
    pub fn note_leases_alive(&mut self, time: SystemTime) {
        for hold in self.holds.values_mut().filter(|hold| hold.is_lease()) {
            hold.last_seen = hold.last_seen.max(time);
        }
    }

    /// Returns the held devices that have been idle for too long, each once in a spell.
    pub(super) fn follow_idleness(
        &mut self,
        interval: &Interval,
        now: SystemTime,
    ) -> Vec<DeviceId> {
        let mut held_since = HashMap::new();
        for hold in self.holds.values() {
            for device in &hold.devices {
                let since = held_since.entry(device).or_insert(hold.began());
                *since = hold.began().min(*since);
            }
        }
        self.idle.follow(interval, &held_since, now)
    }

    /// Shifts the open holds if the wall clock has been set, and returns whether it has.
    pub(super) fn follow_clock(&mut self, now: Moment) -> bool {
        let wall = now
            .time
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let offset = wall.as_secs_f64() - now.uptime.as_secs_f64();
        let old_offset = *self.clock_offset.get_or_insert(offset);
        let step = offset - old_offset;
        if step.abs() < MIN_CLOCK_STEP_SECONDS {
            return false;
        }

        for hold in self.holds.values_mut() {
            hold.shift(step);
        }
        self.clock_offset = Some(offset);
        true
    }

    /// A record with the devices' present names, and with none of the optional fields.
    pub(super) fn new_record(
        &self,
        kind: RecordKind,
        devices: Vec<DeviceId>,
        holders: Vec<Holder>,
        time: SystemTime,
    ) -> Record {
        Record {
            time,
            kind,
            names: devices.iter().map(|device| self.name_of(device)).collect(),
            devices,
            holders,
            reason: None,
            cause: None,
            usage: None,
            by: None,
            code: None,
            source: None,
            remedy: None,
            serial: None,
            uuid: None,
            results: Vec::new(),
            repair: None,
            part: None,
        }
    }

    /// A device that is not listed goes by its id.
    fn name_of(&self, device: &DeviceId) -> String {
        if let Some(names) = &self.devices
            && let Some(name) = names.get(device)
        {
            return name.clone();
        }
        device.to_string()
    }

    /// Takes what an inventory says of the held devices.
    pub(super) fn update_facts(&mut self, inventory: &Inventory) {
        self.facts = DeviceFacts::of(inventory);
        for tally in self
            .holds
            .values_mut()
            .flat_map(|hold| hold.tallies.values_mut())
        {
            self.facts.fill_in(&mut tally.part);
        }
    }

    /// Adds a fault to the holds that had the device when it began.
    pub(super) fn add_fault(&mut self, device: &DeviceId, fault: &Fault, since: SystemTime) {
        for hold in self.holds.values_mut().filter(|hold| hold.began() <= since) {
            if let Some(tally) = hold.tallies.get_mut(device) {
                tally.add_fault(fault, since);
            }
        }
    }

    /// Has a hold's devices counted, after the hold has begun or changed.
    pub(super) fn enter(&mut self, key: &str, now: SystemTime) {
        self.meter.enter(&mut self.holds, key, &self.facts, now);

        // A job may be found after its first leases.
        if self
            .holds
            .get(key)
            .is_some_and(|hold| hold.holder.kind == HolderKind::Job)
        {
            let inner = self
                .holds
                .iter()
                .filter(|(_, hold)| hold.job_key().as_deref() == Some(key));
            for lease in inner.map(|(key, _)| key.clone()).collect_vec() {
                self.meter.enter(&mut self.holds, &lease, &self.facts, now);
            }
        }
    }

    /// Opens a hold, and returns the record of its beginning, which has this time.
    pub(super) fn begin_hold(
        &mut self,
        hold: OpenHold,
        time: SystemTime,
        now: SystemTime,
    ) -> Record {
        let key = key_of(&hold.holder);
        let mut record = self.new_record(RecordKind::Held, hold.devices.clone(), Vec::new(), time);
        if let Some(mut earlier) = self.holds.insert(key.clone(), hold) {
            self.meter.leave(&mut self.holds, &mut earlier, now, now);
        }

        self.enter(&key, now);
        record
            .holders
            .extend(self.holds.get(&key).map(|hold| hold.holder.clone()));
        record
    }

    /// Closes a hold that has lasted until now, and returns the record of its end.
    pub(super) fn end_hold(
        &mut self,
        key: &str,
        cause: EndCause,
        now: SystemTime,
    ) -> Option<Record> {
        self.end_hold_at(key, cause, now, now)
    }

    /// Closes a hold whose end no agent saw, so that it counts only for as long as it was seen.
    pub(super) fn end_hold_as_last_seen(
        &mut self,
        key: &str,
        cause: EndCause,
        now: SystemTime,
    ) -> Option<Record> {
        let end = self.holds.get(key)?.last_seen;
        self.end_hold_at(key, cause, end, now)
    }

    fn end_hold_at(
        &mut self,
        key: &str,
        cause: EndCause,
        end: SystemTime,
        now: SystemTime,
    ) -> Option<Record> {
        // A hold that was read from the log may have no tallies yet.
        self.meter.enter(&mut self.holds, key, &self.facts, now);
        let mut hold = self.holds.remove(key)?;
        self.meter.leave(&mut self.holds, &mut hold, end, now);

        let holders = vec![hold.holder.clone()];
        let record = self.new_record(RecordKind::Released, hold.devices.clone(), holders, now);
        Some(Record {
            cause: Some(cause),
            usage: Some(hold.usage(end)),
            part: Some(Box::new(hold.into_part(self.facts.node(), end))),
            ..record
        })
    }

    /// The part of an open hold, with its figures up to `end`.
    pub(super) fn running_part(
        &mut self,
        key: &str,
        end: SystemTime,
        now: SystemTime,
    ) -> Option<JobPart> {
        let mut hold = self.holds.get(key)?.clone();
        self.meter.count_rest(&mut hold, end, now);
        Some(JobPart {
            running: true,
            ..hold.into_part(self.facts.node(), end)
        })
    }
}
