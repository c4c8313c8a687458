//! A hold that has not ended, and what its devices have done so far.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, SystemTime};

use devagent_catalog::{DeviceId, Holder, HolderKind};
use serde::{Deserialize, Serialize};

use crate::base::time::seconds_between;
use crate::history::chronicle::series;
use crate::history::chronicle::tally::Tally;
use crate::history::rounding::{to_tenths, to_thousandths};
use crate::protocol::events::LeaseFacts;
use crate::protocol::history::HoldUsage;
use crate::protocol::job_report::{JobPart, Sums, names_job};
use crate::protocol::leases::BatchJob;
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
    /// The most that the devices had in use together.
    peak_memory_bytes: Option<u64>,
    #[serde(flatten)]
    totals: Totals,
    /// `None` for a job or a pod, and for a lease of which only its record has been read.
    #[serde(default)]
    pub origin: Option<Origin>,
    /// Whether a lease has been taken inside this one.
    #[serde(default)]
    pub has_children: bool,
    /// A device that the hold no longer has keeps its tally.
    #[serde(default)]
    pub tallies: BTreeMap<DeviceId, Tally>,
}

/// The sums over all devices, which is all that earlier releases have saved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Totals {
    watched_seconds: f64,
    busy_seconds: f64,
    energy_joules: Option<f64>,
}

/// What a lease was taken in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Origin {
    /// The id of the nearest lease around it that has not ended.
    pub parent: Option<String>,
    pub scheduler: Option<String>,
}

/// The key under which a holder's open hold is saved.
pub(super) fn key(kind: HolderKind, id: &str) -> String {
    format!("{kind} {id}")
}

/// A job goes by its number, which is known before the id that `squeue` shows.
pub(super) fn key_of(holder: &Holder) -> String {
    match (holder.kind, &holder.number) {
        (HolderKind::Job, Some(number)) => key(holder.kind, number),
        _ => key(holder.kind, &holder.id),
    }
}

impl Origin {
    pub fn of(lease: &LeaseFacts) -> Self {
        Self {
            parent: lease.parent.clone(),
            scheduler: lease.scheduler.clone(),
        }
    }
}

impl OpenHold {
    pub fn new(mut holder: Holder, devices: Vec<DeviceId>, seen: SystemTime) -> Self {
        holder.since.get_or_insert(seen);
        Self {
            holder,
            devices,
            began: None,
            last_seen: seen,
            peak_memory_bytes: None,
            totals: Totals::default(),
            origin: None,
            has_children: false,
            tallies: BTreeMap::new(),
        }
    }

    pub fn is_lease(&self) -> bool {
        self.holder.kind == HolderKind::Lease
    }

    /// Whether `id` names the holder, or the job that it is in.
    pub fn may_be_of(&self, id: &str) -> bool {
        let holder = &self.holder;
        let job = holder.job.as_ref().unwrap_or(&holder.id);
        holder.id == id || names_job(id, job, holder.number.as_deref())
    }

    pub fn parent_key(&self) -> Option<String> {
        let parent = self.origin.as_ref()?.parent.as_ref()?;
        Some(key(HolderKind::Lease, parent))
    }

    /// The key of the Slurm job that this lease was taken in.
    pub fn job_key(&self) -> Option<String> {
        if self.origin.as_ref()?.scheduler.as_deref() != Some(BatchJob::SLURM) {
            return None;
        }
        Some(key(HolderKind::Job, self.holder.job_number()?))
    }

    /// Takes what is known of the Slurm job that this lease was taken in.
    pub fn take_job(&mut self, job: &Holder) {
        let holder = &mut self.holder;
        holder.job = Some(job.id.clone());
        holder.number.clone_from(&job.number);
        holder.account.clone_from(&job.account);
        holder.restarts = job.restarts;
    }

    /// Keeps the hold's duration as it is, after the wall clock has been moved by these seconds.
    pub fn shift(&mut self, seconds: f64) {
        self.began = Some(shifted(self.began(), seconds));
        self.last_seen = shifted(self.last_seen, seconds);
    }

    pub fn begin_no_earlier_than(&mut self, time: SystemTime) {
        if self.began() < time {
            self.began = Some(time);
        }
    }

    /// Divides the totals that an earlier release has saved among the accelerators' new tallies.
    pub fn spread_totals(&mut self) {
        let totals = mem::take(&mut self.totals);
        if totals == Totals::default() {
            return;
        }

        let seconds = self.seconds_until(self.last_seen);
        let count = self
            .tallies
            .values()
            .filter(|tally| !tally.part.nic)
            .count() as f64;
        let sums = Sums {
            busy_seconds: totals.busy_seconds,
            idle_seconds: (totals.watched_seconds - totals.busy_seconds).max(0.0),
            unknown_seconds: (seconds * count - totals.watched_seconds).max(0.0),
            energy_joules: totals.energy_joules,
        };
        for tally in self.tallies.values_mut().filter(|tally| !tally.part.nic) {
            tally.add_sums(sums.scaled(1.0 / count), seconds);
        }
    }

    /// Notes a round of readings, which the tallies have been given.
    pub fn note_round(&mut self, interval: &Interval, now: SystemTime) {
        let mut together = None;
        for device in &self.devices {
            let in_use = interval
                .devices
                .get(device)
                .and_then(|work| work.memory_bytes);
            let own_peak = self
                .tallies
                .get(device)
                .and_then(|tally| tally.part.peak_memory_bytes);
            if let Some(bytes) = in_use.min(own_peak) {
                together = Some(bytes.saturating_add(together.unwrap_or(0)));
            }
        }

        self.peak_memory_bytes = self.peak_memory_bytes.max(together);
        self.last_seen = now;
    }

    /// The totals of a hold whose tallies have been counted up to its end.
    pub fn usage(&self, ended: SystemTime) -> HoldUsage {
        let parts = self.tallies.values().map(|tally| &tally.part);
        let sums: Sums = parts.clone().map(|part| part.sums).sum();
        let measured: f64 = parts.clone().map(|part| part.measured_seconds).sum();

        HoldUsage {
            seconds: to_thousandths(self.seconds_until(ended)),
            mean_busy: (measured > 0.0).then(|| to_thousandths(sums.busy_seconds / measured)),
            peak_memory_bytes: self.peak_memory_bytes,
            energy_joules: sums.energy_joules.map(to_tenths),
            nested: parts.clone().any(|part| part.nested && !part.nic),
        }
    }

    /// The report of a hold whose tallies have been counted up to `end`.
    pub fn into_part(self, node: String, end: SystemTime) -> JobPart {
        let start = self.began();
        let length = self.seconds_until(end);
        let mut part = JobPart::of_holder(&self.holder, node, start, end.max(start));
        if let Some(origin) = self.origin {
            part.scheduler = origin.scheduler;
        }

        part.slice_seconds = series::slice_seconds(length);
        let tallies = self.tallies.into_values();
        part.devices = tallies.map(|tally| tally.into_part(length)).collect();
        part
    }

    pub fn began(&self) -> SystemTime {
        self.began.or(self.holder.since).unwrap_or(self.last_seen)
    }

    /// How long the hold has lasted at this time, which is 0 for a time before it began.
    pub fn seconds_until(&self, time: SystemTime) -> f64 {
        seconds_between(self.began(), time)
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
