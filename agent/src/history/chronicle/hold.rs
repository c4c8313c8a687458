//! A hold that has not ended, and what its devices have done so far.

use std::time::{Duration, SystemTime};

use devagent_catalog::{DeviceId, Holder, HolderKind};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::protocol::history::HoldUsage;
use crate::protocol::usage::Interval;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct OpenHold {
    pub holder: Holder,
    pub devices: Vec<DeviceId>,
    /// Takes the place of the holder's `since` once the wall clock has been set. This and
    /// `last_seen` move with the clock.
    #[serde(default, with = "humantime_serde")]
    began: Option<SystemTime>,
    /// The latest time at which the hold is known to have existed.
    #[serde(rename = "seen", with = "humantime_serde")]
    pub last_seen: SystemTime,
    /// The time for which it was known how busy a device was, summed over the devices.
    watched_seconds: f64,
    /// The part of `watched_seconds` in which the devices were busy.
    busy_seconds: f64,
    peak_memory_bytes: Option<u64>,
    energy_joules: Option<f64>,
}

/// The key under which a holder's open hold is saved.
pub(super) fn key(kind: HolderKind, id: &str) -> String {
    format!("{kind} {id}")
}

pub(super) fn key_of(holder: &Holder) -> String {
    key(holder.kind, &holder.id)
}

impl OpenHold {
    pub fn new(mut holder: Holder, devices: Vec<DeviceId>, seen: SystemTime) -> Self {
        holder.since.get_or_insert(seen);
        Self {
            holder,
            devices,
            began: None,
            last_seen: seen,
            watched_seconds: 0.0,
            busy_seconds: 0.0,
            peak_memory_bytes: None,
            energy_joules: None,
        }
    }

    pub fn is_lease(&self) -> bool {
        self.holder.kind == HolderKind::Lease
    }

    /// Keeps the hold's duration as it is, after the wall clock has been moved by these seconds.
    pub fn shift(&mut self, seconds: f64) {
        self.began = Some(shifted(self.began(), seconds));
        self.last_seen = shifted(self.last_seen, seconds);
    }

    /// Adds the readings of an interval that has ended at `now`.
    pub fn add_readings(&mut self, interval: &Interval, now: SystemTime) {
        // A hold that began in the middle of the interval gets its share of it.
        let seconds = interval.seconds.min(self.seconds_until(now));
        let share = if interval.seconds > 0.0 {
            seconds / interval.seconds
        } else {
            0.0
        };
        let readings = self
            .devices
            .iter()
            .filter_map(|device| interval.devices.get(device))
            .collect_vec();

        for busy in readings.iter().filter_map(|work| work.busy) {
            self.watched_seconds += seconds;
            self.busy_seconds += seconds * busy;
        }

        let memory_bytes = readings
            .iter()
            .filter_map(|work| work.memory_bytes)
            .reduce(u64::saturating_add);
        self.peak_memory_bytes = self.peak_memory_bytes.max(memory_bytes);

        let joules = readings.iter().filter_map(|work| work.joules);
        if let Some(added) = joules.map(|joules| joules * share).sum1::<f64>() {
            *self.energy_joules.get_or_insert(0.0) += added;
        }

        self.last_seen = now;
    }

    /// The totals of a hold that has ended at this time.
    pub fn usage(&self, ended: SystemTime) -> HoldUsage {
        let mean_busy = if self.watched_seconds > 0.0 {
            Some(to_thousandths(self.busy_seconds / self.watched_seconds))
        } else {
            None
        };

        HoldUsage {
            seconds: to_thousandths(self.seconds_until(ended)),
            mean_busy,
            peak_memory_bytes: self.peak_memory_bytes,
            energy_joules: self.energy_joules.map(to_tenths),
        }
    }

    pub fn began(&self) -> SystemTime {
        self.began.or(self.holder.since).unwrap_or(self.last_seen)
    }

    /// How long the hold has lasted at this time, which is 0 for a time before it began.
    fn seconds_until(&self, time: SystemTime) -> f64 {
        time.duration_since(self.began())
            .unwrap_or_default()
            .as_secs_f64()
    }
}

fn shifted(time: SystemTime, seconds: f64) -> SystemTime {
    let step = Duration::try_from_secs_f64(seconds.abs()).unwrap_or_default();
    let moved = if seconds < 0.0 {
        time.checked_sub(step)
    } else {
        time.checked_add(step)
    };
    moved.unwrap_or(time).max(SystemTime::UNIX_EPOCH)
}

fn to_thousandths(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

fn to_tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}
