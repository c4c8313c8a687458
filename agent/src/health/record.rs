//! The faults of one card or partition, and what it takes to clear them.

use std::time::Duration;

use devagent_catalog::{Counts, Health, HealthState, text};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::time::Moment;

/// A fault within this time of a recovery doubles the wait for the next recovery.
const RELAPSE_WINDOW: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    /// A fault that stands until the device has been well for long enough.
    pub fault: Option<Health>,
    /// A fault that stands until it is acknowledged.
    pub latched: Option<Health>,
    /// The counters that an operator has acknowledged.
    #[serde(default, skip_serializing_if = "Counts::is_empty")]
    acknowledged_counts: Counts,
    /// The reason that went with those counters. The first release saved only this.
    #[serde(rename = "acknowledged")]
    acknowledged_reason: Option<String>,
}

/// The uptimes that decide when a fault clears.
#[derive(Clone, Default)]
pub(super) struct RecoveryTimer {
    well_since: Option<Duration>,
    last_recovery: Option<Duration>,
}

impl RecoveryTimer {
    /// How long the device must stay well.
    pub fn required_wait(&self, recovery: Duration, now: Moment) -> Duration {
        match self.last_recovery {
            Some(last) if now.uptime.saturating_sub(last) < RELAPSE_WINDOW => recovery * 2,
            _ => recovery,
        }
    }

    pub fn restart(&mut self) {
        self.well_since = None;
    }
}

impl Record {
    /// Follows what a scan or a poll has found.
    pub fn update(
        &mut self,
        reading: &Health,
        timer: &mut RecoveryTimer,
        recovery: Duration,
        now: Moment,
    ) {
        if reading.disproves(&Health::healthy()) {
            self.acknowledged_reason = None;
            self.acknowledged_counts.clear();
        } else if self.is_acknowledged(reading) {
            // This gives an acknowledgement of the first release its counters.
            self.acknowledged_counts.clone_from(&reading.counts);
        }

        let mut reading = self.unacknowledged(reading);
        self.advance_recovery(&reading, timer, recovery, now);

        if reading.state == HealthState::Unhealthy {
            let since = self.fault.as_ref().and_then(|fault| fault.since);
            reading.since = Some(since.unwrap_or(now.time));
            self.fault = Some(reading);
        }
    }

    /// Drops the fault once readings have disproved it for long enough. A failed or blind probe
    /// starts the wait again.
    pub fn advance_recovery(
        &mut self,
        reading: &Health,
        timer: &mut RecoveryTimer,
        recovery: Duration,
        now: Moment,
    ) {
        let is_disproved = self
            .fault
            .as_ref()
            .is_some_and(|fault| reading.disproves(fault));
        if !is_disproved {
            timer.restart();
            return;
        }

        let well_since = *timer.well_since.get_or_insert(now.uptime);
        if now.uptime.saturating_sub(well_since) >= timer.required_wait(recovery, now) {
            self.fault = None;
            timer.well_since = None;
            timer.last_recovery = Some(now.uptime);
        }
    }

    fn is_acknowledged(&self, reading: &Health) -> bool {
        if !reading.latched {
            return false;
        }
        if !self.acknowledged_counts.is_empty() {
            return self.acknowledged_counts == reading.counts;
        }

        // An acknowledgement of the first release is matched by the numbers in its reason, whatever
        // the words around them.
        let Some(reason) = &self.acknowledged_reason else {
            return false;
        };
        let numbers = text::words(reason).filter_map(|word| word.parse::<u64>().ok());
        let counts = reading.counts.values().copied();
        numbers.sorted().eq(counts.sorted())
    }

    /// The reading, or a healthy one if an operator has acknowledged what the reading shows.
    pub fn unacknowledged(&self, reading: &Health) -> Health {
        if self.is_acknowledged(reading) {
            Health::healthy()
        } else {
            reading.clone()
        }
    }

    /// The fault as it is to be shown beside this reading.
    pub fn standing_fault(&self, reading: &Health, wait: Duration) -> Option<Health> {
        let mut fault = self.fault.clone()?;
        if reading.disproves(&fault) {
            let wait = humantime::format_duration(wait);
            fault.clears = Some(format!("it has stayed well for {wait}"));
        } else if reading.is_usable() {
            fault.clears =
                Some("a probe finds it well, or `devagent forget` acknowledges it".to_owned());
        }
        Some(fault)
    }

    /// Clears the faults, and accepts the latched one that the present reading shows.
    pub fn acknowledge(&mut self, reading: Option<&Health>) {
        let remembered = self.fault.take();
        self.latched = None;

        // While a probe is blind, the reading does not show the fault that the operator means.
        let fault = match (reading, &remembered) {
            (Some(reading), _) if reading.latched => reading,
            (_, Some(remembered)) if remembered.latched => remembered,
            _ => return,
        };
        self.acknowledged_counts.clone_from(&fault.counts);
        self.acknowledged_reason.clone_from(&fault.reason);
    }
}
