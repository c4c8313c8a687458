//! What one hold has done with one device so far.
//!
//! A reading stands for the time before it. The last one also stands for the time up to the hold's
//! end. All other time is unknown.

use std::time::SystemTime;

use devagent_catalog::{Fault, Throttle};
use serde::{Deserialize, Serialize};

use crate::history::chronicle::series::Series;
use crate::history::chronicle::sharing::{Claim, Mark, Share};
use crate::history::rounding::{to_tenths, to_thousandths};
use crate::protocol::job_report::{DevicePart, JobFault, Sums};
use crate::protocol::usage::{Interval, Work};

const MAX_FAULTS: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Tally {
    pub part: DevicePart,
    series: Series,
    /// The seconds from the hold's start up to which the time has been counted.
    counted: f64,
    /// The weight of `part.mean_clock_mhz`.
    clock_seconds: f64,
    /// Is set while the hold is one of the device's sharers.
    #[serde(skip)]
    pub mark: Option<Mark>,
    /// This agent's last reading.
    #[serde(skip)]
    last: Option<Reading>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Reading {
    busy: Option<f64>,
    is_idle: Option<bool>,
    watts: Option<f64>,
    throttled: Option<Vec<Throttle>>,
    clock_mhz: Option<u32>,
    /// The longest time that it may stand for.
    reach: f64,
}

impl Reading {
    fn new(work: &Work, interval: &Interval) -> Self {
        let joules = work.joules.filter(|_| interval.seconds > 0.0);
        Self {
            busy: work.busy,
            is_idle: work.is_idle,
            watts: joules.map(|joules| joules / interval.seconds),
            throttled: work.throttled.clone(),
            clock_mhz: work.clock_mhz,
            reach: interval.reach(),
        }
    }

    /// What one second adds to the sums of a hold with this share.
    fn rate(&self, share: Share) -> Sums {
        let mut rate = Sums::default();
        match (self.busy, self.is_idle) {
            (Some(busy), _) => {
                rate.busy_seconds = busy * share.of_busy;
                rate.idle_seconds = (1.0 - busy) * share.of_idle;
            }
            (None, Some(true)) => rate.idle_seconds = share.equal,
            (None, _) => rate.unknown_seconds = share.equal,
        }

        let of_energy = if self.is_idle == Some(false) {
            share.of_busy
        } else {
            share.equal
        };
        rate.energy_joules = self.watts.map(|watts| watts * of_energy);
        rate
    }
}

impl Tally {
    /// The time before `from`, in seconds from the hold's start, is not this tally's.
    pub fn new(part: DevicePart, from: f64) -> Self {
        Self {
            part,
            series: Series::default(),
            counted: from,
            clock_seconds: 0.0,
            mark: None,
            last: None,
        }
    }

    /// Starts again from nothing, and keeps what is known of the device itself.
    pub fn restart(&mut self, from: f64) {
        let part = DevicePart {
            kind: self.part.kind,
            model: self.part.model.take(),
            nic: self.part.nic,
            memory_bytes: self.part.memory_bytes,
            ..DevicePart::new(self.part.id.clone(), self.part.name.clone())
        };
        *self = Self::new(part, from);
    }

    /// Takes sums for the first `seconds` of the hold, of which no more is known.
    pub fn add_sums(&mut self, sums: Sums, seconds: f64) {
        if seconds > 0.0 {
            self.series.add(0.0, seconds, sums.scaled(1.0 / seconds));
        }
        self.part.add_sums(sums);
        self.counted = seconds;
    }

    /// Counts the time up to a round of readings, `now` seconds after the hold's start. `claim` is
    /// what the hold's own processes do, if the device is shared and its driver tells.
    pub fn add_round(&mut self, interval: &Interval, now: f64, share: Share, claim: Option<Claim>) {
        let no_work = Work::default();
        let work = interval.devices.get(&self.part.id).unwrap_or(&no_work);
        let reading = Reading::new(work, interval);

        // A hold that began in the middle of the interval gets its part of it.
        let mut known = reading.reach;
        let mut of_interval = 1.0;
        if self.last.is_none() {
            known = interval.measured_seconds();
            of_interval = ((now - self.counted) / interval.seconds).clamp(0.0, 1.0);
        }
        self.count(now - known, &Reading::default(), share);
        self.count(now, &reading, share);

        add_bytes(
            &mut self.part.sent_bytes,
            work.sent_bytes,
            of_interval * share.equal,
        );
        add_bytes(
            &mut self.part.received_bytes,
            work.received_bytes,
            of_interval * share.equal,
        );
        self.note_use(work, share, claim);
        self.last = Some(reading);
    }

    /// Counts the time since the last round, up to `end` seconds after the hold's start.
    pub fn add_rest(&mut self, end: f64, share: Share) {
        if let Some(last) = self.last.clone() {
            self.count(end.min(self.counted + last.reach), &last, share);
        }
        self.count(end, &Reading::default(), share);
    }

    fn count(&mut self, until: f64, reading: &Reading, share: Share) {
        let seconds = until - self.counted;
        if seconds <= 0.0 {
            return;
        }
        let from = std::mem::replace(&mut self.counted, until);

        let part = &mut self.part;
        part.shared |= share.equal < 0.999;
        if part.nic {
            return;
        }
        let rate = reading.rate(share);
        part.sums += rate.scaled(seconds);
        self.series.add(from, until, rate);

        if reading.busy.is_some() {
            part.measured_seconds += seconds;
        }
        if let Some(reasons) = &reading.throttled {
            part.slowed.get_or_insert_default().add(reasons, seconds);
        }
        if let Some(mhz) = reading.clock_mhz
            && reading.is_idle == Some(false)
        {
            self.clock_seconds += seconds;
            let mean = part.mean_clock_mhz.get_or_insert(0.0);
            *mean += (f64::from(mhz) - *mean) * seconds / self.clock_seconds;
        }
    }

    fn note_use(&mut self, work: &Work, share: Share, claim: Option<Claim>) {
        // Whose a new process is, is known only in the next round.
        if work.has_new_process && share.equal < 1.0 {
            return;
        }

        let part = &mut self.part;
        if let Some(is_idle) = work.is_idle {
            part.readings = part.readings.saturating_add(1);
            part.used |= !is_idle && claim.is_none_or(|claim| claim.weight > 0.0);
        }

        let own = claim.and_then(|claim| claim.memory_bytes);
        let equal = work.memory_bytes.map(|bytes| part_of(bytes, share.equal));
        part.peak_memory_bytes = part.peak_memory_bytes.max(own.or(equal));
    }

    pub fn add_fault(&mut self, fault: &Fault, since: SystemTime) {
        let code = fault.code.to_string();
        let faults = &mut self.part.faults;
        if faults.len() < MAX_FAULTS && faults.iter().all(|known| known.code != code) {
            faults.push(JobFault {
                code,
                reason: fault.reason.clone(),
                since,
            });
        }
    }

    /// The figures of a hold that has lasted this long, rounded so that they take little room.
    pub fn into_part(self, length: f64) -> DevicePart {
        let mut part = self.part;
        let slices = self.series.into_slices(length);
        // Of a hold that is one slice long, the sums tell all.
        if length > 1.0 {
            part.series = slices.into_iter().map(rounded).collect();
        }

        part.sums = rounded(part.sums);
        part.measured_seconds = to_thousandths(part.measured_seconds);
        part.mean_clock_mhz = part.mean_clock_mhz.map(f64::round);
        if let Some(slowed) = &mut part.slowed {
            let totals = [&mut slowed.seconds, &mut slowed.watched_seconds];
            for seconds in slowed.reasons.values_mut().chain(totals) {
                *seconds = to_thousandths(*seconds);
            }
        }
        part
    }
}

/// A share that is no number, as that of an interval with no length, gives 0.
#[expect(clippy::cast_possible_truncation, reason = "the share is at most 1")]
fn part_of(bytes: u64, share: f64) -> u64 {
    (bytes as f64 * share).round() as u64
}

fn add_bytes(total: &mut Option<u64>, bytes: Option<u64>, share: f64) {
    if let Some(bytes) = bytes {
        *total = Some(total.unwrap_or(0).saturating_add(part_of(bytes, share)));
    }
}

fn rounded(sums: Sums) -> Sums {
    Sums {
        busy_seconds: to_thousandths(sums.busy_seconds),
        idle_seconds: to_thousandths(sums.idle_seconds),
        unknown_seconds: to_thousandths(sums.unknown_seconds),
        energy_joules: sums.energy_joules.map(to_tenths),
    }
}
