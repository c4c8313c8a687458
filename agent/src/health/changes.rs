//! What has been published of each device, so that a change is one event, also across a restart.

use std::collections::{BTreeMap, VecDeque};
use std::time::SystemTime;

use devagent_catalog::{Device, DeviceId, FaultCode, HealthState, Inventory};
use serde::{Deserialize, Serialize};

use crate::health::card::is_only_fenced;
use crate::health::round::Round;
use crate::protocol::events::{Event, HealthChange, NamedDevice};

/// How many changes of health are kept for each device.
const HISTORY_LENGTH: usize = 20;

/// Each device's last changes of health, oldest first.
pub type History = BTreeMap<DeviceId, VecDeque<HealthChange>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Changes {
    pub history: History,
    /// The faults whose beginning has been an event.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    reported: BTreeMap<DeviceId, Vec<Reported>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Reported {
    code: FaultCode,
    #[serde(with = "humantime_serde")]
    since: SystemTime,
}

impl Changes {
    /// Returns the events of a device that is about to be published, and dates its health and its
    /// faults.
    pub fn follow(&mut self, device: &mut Device, round: Round<'_>) -> Vec<Event> {
        let mut events = Vec::new();
        if let Some(change) = self.add_to_history(device, round.now.time)
            && device.faults().is_empty()
        {
            events.push(Event::HealthChanged {
                name: device.name.clone(),
                change,
            });
        }

        let before = self.reported.remove(&device.id).unwrap_or_default();
        self.date(device, &before, round.now.time);

        for fault in device.faults() {
            let reported = Reported {
                code: fault.code.clone(),
                since: fault.since.unwrap_or(round.now.time),
            };
            if !before.contains(&reported) {
                events.push(Event::FaultBegan {
                    device: NamedDevice::of(device),
                    fault: fault.clone(),
                    holders: (round.holders_of)(&device.id),
                });
            }
            self.reported
                .entry(device.id.clone())
                .or_default()
                .push(reported);
        }

        if !before.is_empty() && is_only_fenced(device) {
            // It has not recovered until it is back in service.
            self.reported.insert(device.id.clone(), before);
        } else if !before.is_empty() && device.faults().is_empty() {
            events.push(Event::Recovered(NamedDevice::of(device)));
        }
        events
    }

    fn date(&self, device: &mut Device, before: &[Reported], now: SystemTime) {
        let mut health = device.reading();
        if health.since.is_none() {
            health.since = self.in_state_since(&device.id, health.state);
        }
        for fault in &mut health.faults {
            let reported = before.iter().find(|reported| reported.code == fault.code);
            if fault.since.is_none() {
                fault.since = Some(reported.map_or(now, |reported| reported.since));
            }
        }
        device.set_health(health);
    }

    /// When a fault with this code began, if the device was last published with one.
    pub fn since(&self, id: &DeviceId, code: &FaultCode) -> Option<SystemTime> {
        let faults = self.reported.get(id)?;
        Some(faults.iter().find(|fault| fault.code == *code)?.since)
    }

    /// Records a device's health if that has changed.
    fn add_to_history(&mut self, device: &Device, now: SystemTime) -> Option<HealthChange> {
        let state = device.health().state;
        let reason = if state == HealthState::Healthy {
            None
        } else {
            device.health().reason.clone()
        };

        let history = self.history.entry(device.id.clone()).or_default();
        let is_unchanged = match history.back() {
            Some(last) => last.state == state && last.reason == reason,
            None => state == HealthState::Healthy,
        };
        if is_unchanged {
            return None;
        }

        let change = HealthChange {
            time: now,
            state,
            reason,
        };
        history.push_back(change.clone());
        while history.len() > HISTORY_LENGTH {
            history.pop_front();
        }
        Some(change)
    }

    /// When a device entered its present state.
    fn in_state_since(&self, id: &DeviceId, state: HealthState) -> Option<SystemTime> {
        let newest_first = self.history.get(id)?.iter().rev();
        let entry = newest_first
            .take_while(|change| change.state == state)
            .last()?;
        Some(entry.time)
    }

    pub fn drop_unlisted(&mut self, inventory: &Inventory) {
        self.history.retain(|id, _| inventory.device(id).is_some());
        self.reported.retain(|id, _| inventory.device(id).is_some());
    }
}
