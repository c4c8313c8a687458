//! Splits a device among the holds that have it at the same time.

use std::collections::HashMap;
use std::time::SystemTime;

use crate::base::time::seconds_between;
use crate::protocol::usage::ProcessWork;

/// Counts the time that each of a device's sharers has had of it, if all get the same. A sharer that
/// comes or goes thus costs the same however many there are.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ShareClock {
    pub sharers: u32,
    /// Whether a sharer has come or gone since the last round of readings.
    pub has_changed: bool,
    last: Mark,
}

/// A reading of a [`ShareClock`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Mark {
    time: SystemTime,
    seconds: f64,
}

/// The parts of a device's figures that are one hold's, each from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Share {
    pub of_busy: f64,
    pub of_idle: f64,
    /// The share of all else, such as traffic and unknown time.
    pub equal: f64,
}

/// What one sharer's own processes do on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Claim {
    /// Its part of the device's work, from 0 to 1.
    pub weight: f64,
    pub memory_bytes: Option<u64>,
}

/// The claims on one device, by the keys of the holds. A sharer with no process has none.
pub(super) struct Claims {
    by_hold: HashMap<String, Claim>,
    sharers: f64,
    busy: f64,
    /// The sum of [`Self::slack`] over all sharers.
    total_slack: f64,
}

impl ShareClock {
    pub fn new(time: SystemTime) -> Self {
        Self {
            sharers: 0,
            has_changed: false,
            last: Mark { time, seconds: 0.0 },
        }
    }

    /// A time before the last one, as after the clock was set back, adds nothing.
    pub fn read(&mut self, time: SystemTime) -> Mark {
        self.last.seconds += seconds_between(self.last.time, time) * self.present_share();
        self.last.time = time;
        self.last
    }

    pub fn join(&mut self, time: SystemTime) -> Mark {
        let mark = self.read(time);
        self.sharers += 1;
        self.has_changed = true;
        mark
    }

    pub fn leave(&mut self, time: SystemTime) {
        self.read(time);
        self.sharers = self.sharers.saturating_sub(1);
        self.has_changed = true;
    }

    pub fn present_share(&self) -> f64 {
        1.0 / f64::from(self.sharers.max(1))
    }

    /// The share of the device that a sharer has had since its mark, which is then moved to `time`.
    pub fn take_share(&mut self, mark: &mut Mark, time: SystemTime) -> f64 {
        let before = std::mem::replace(mark, self.read(time));
        let elapsed = seconds_between(before.time, time);
        if elapsed == 0.0 || !self.has_changed {
            return self.present_share();
        }
        ((mark.seconds - before.seconds) / elapsed).clamp(0.0, 1.0)
    }
}

impl Share {
    pub fn equal(share: f64) -> Self {
        Self {
            of_busy: share,
            of_idle: share,
            equal: share,
        }
    }
}

impl Claims {
    /// `processes` are those that belong to a sharer, each with the key of that hold. `None` if there
    /// are none, since then the driver does not tell who works.
    pub fn new(processes: &[(String, &ProcessWork)], sharers: u32, busy: f64) -> Option<Self> {
        if processes.is_empty() {
            return None;
        }

        let total_load: f64 = processes.iter().filter_map(|(_, work)| work.busy).sum();
        let mut by_hold = HashMap::<String, Claim>::new();
        for (key, process) in processes {
            let claim = by_hold.entry(key.clone()).or_default();
            claim.weight += process.busy.unwrap_or(0.0);
            if let Some(bytes) = process.memory_bytes {
                claim.memory_bytes = Some(claim.memory_bytes.unwrap_or(0).saturating_add(bytes));
            }
        }

        let working = by_hold.len() as f64;
        for claim in by_hold.values_mut() {
            claim.weight = if total_load > 0.0 {
                claim.weight / total_load
            } else {
                1.0 / working
            };
        }

        let mut claims = Self {
            by_hold,
            sharers: f64::from(sharers).max(working),
            busy,
            total_slack: 0.0,
        };
        let of_working: f64 = claims
            .by_hold
            .values()
            .map(|claim| claims.slack(claim.weight))
            .sum();
        claims.total_slack = of_working + (claims.sharers - working) * claims.slack(0.0);
        Some(claims)
    }

    pub fn of(&self, key: &str) -> Claim {
        let no_process = Claim {
            weight: 0.0,
            memory_bytes: Some(0),
        };
        self.by_hold.get(key).copied().unwrap_or(no_process)
    }

    /// The busy time goes to those who work. The idle time goes to those who have used less than an
    /// equal share, so that all have held the same wherever that can be.
    pub fn share_of(&self, key: &str) -> Share {
        let weight = self.of(key).weight;
        let of_idle = if self.total_slack > 0.0 {
            self.slack(weight) / self.total_slack
        } else {
            0.0
        };
        Share {
            of_busy: weight,
            of_idle,
            equal: 1.0 / self.sharers,
        }
    }

    /// What a sharer of this weight leaves unused of an equal share.
    fn slack(&self, weight: f64) -> f64 {
        (1.0 / self.sharers - self.busy * weight).max(0.0)
    }
}
