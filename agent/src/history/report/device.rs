//! One device's line of a report.

use std::collections::BTreeMap;
use std::time::SystemTime;

use devagent_catalog::{DeviceId, Kind};
use itertools::Itertools;
use serde::Serialize;

use crate::base::time::seconds_between;
use crate::history::rounding::to_thousandths;
use crate::protocol::job_report::{DevicePart, JobFault, JobPart, Slowed, Sums};

/// How many points a graph has.
const GRAPH_POINTS: u32 = 16;

/// What a device cannot tell is `null`.
#[derive(Clone, Debug, Serialize)]
pub struct DeviceReport {
    pub node: String,
    pub name: String,
    pub id: DeviceId,
    pub kind: Option<Kind>,
    pub model: Option<String>,
    /// The task or the component, in the report of a whole array or heterogeneous job.
    pub job: String,
    pub run: u32,
    pub shared: bool,
    pub mean_busy: Option<f64>,
    pub held_seconds: f64,
    pub busy_seconds: f64,
    pub idle_seconds: f64,
    pub unknown_seconds: f64,
    pub peak_memory_bytes: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub energy_joules: Option<f64>,
    pub mean_clock_mhz: Option<f64>,
    pub slowed_share: Option<f64>,
    /// The reason that held longest comes first.
    pub slowed_by: Vec<String>,
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    pub faults: Vec<JobFault>,
    /// How busy it was in each of equal parts of the run.
    pub busy_over_time: Vec<Option<f64>>,
    #[serde(skip)]
    pub nic: bool,
    #[serde(skip)]
    pub(super) readings: u32,
    #[serde(skip)]
    pub(super) used: bool,
}

/// A device in one of a job's parts.
pub(super) struct Piece<'a> {
    pub part: &'a JobPart,
    pub device: &'a DevicePart,
}

#[derive(Clone, Copy)]
pub(super) struct Span {
    start: SystemTime,
    end: SystemTime,
}

impl Span {
    pub fn of(part: &JobPart) -> Self {
        Self {
            start: part.start,
            end: part.end,
        }
    }

    /// The shortest span that has both.
    pub fn hull(self, other: Self) -> Self {
        Self {
            start: self.start.min(other.start),
            end: self.end.max(other.end),
        }
    }

    /// This has no length if the two do not overlap.
    fn cut_to(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        Self {
            start,
            end: self.end.min(other.end).max(start),
        }
    }

    fn has(self, time: SystemTime) -> bool {
        self.start == time || (self.start..self.end).contains(&time)
    }
}

/// The time that at least one of the spans covers.
pub(super) fn covered_seconds(spans: impl Iterator<Item = Span>) -> f64 {
    let mut seconds = 0.0;
    let mut counted_until = SystemTime::UNIX_EPOCH;
    for span in spans.sorted_by_key(|span| span.start) {
        seconds += seconds_between(span.start.max(counted_until), span.end);
        counted_until = counted_until.max(span.end);
    }
    seconds
}

impl DeviceReport {
    /// Joins what one device did in several leases of one run, oldest first.
    pub(super) fn join(pieces: &[Piece<'_>], run: Span) -> Option<Self> {
        let Piece { part, device: last } = pieces.last()?;
        let devices = pieces.iter().map(|piece| piece.device);
        let sums: Sums = devices.clone().map(|device| device.sums).sum();
        let slowed = join_slowed(devices.clone());
        let mean_busy = mean_busy(pieces, sums);

        Some(Self {
            node: part.node.clone(),
            name: last.name.clone(),
            id: last.id.clone(),
            kind: last.kind,
            model: last.model.clone(),
            job: part.job.clone(),
            run: part.run,
            shared: devices.clone().any(|device| device.shared),
            mean_busy,
            held_seconds: to_thousandths(sums.held_seconds()),
            busy_seconds: to_thousandths(sums.busy_seconds),
            idle_seconds: to_thousandths(sums.idle_seconds),
            unknown_seconds: to_thousandths(sums.unknown_seconds),
            peak_memory_bytes: peak_memory(pieces),
            memory_bytes: last.memory_bytes,
            energy_joules: sums.energy_joules.map(to_thousandths),
            mean_clock_mhz: mean_clock(devices.clone()),
            slowed_share: ratio(slowed.seconds, slowed.watched_seconds),
            slowed_by: longest_first(slowed.reasons),
            sent_bytes: devices
                .clone()
                .filter_map(|device| device.sent_bytes)
                .reduce(u64::saturating_add),
            received_bytes: devices
                .clone()
                .filter_map(|device| device.received_bytes)
                .reduce(u64::saturating_add),
            faults: devices
                .clone()
                .flat_map(|device| device.faults.clone())
                .unique_by(|fault| fault.code.clone())
                .collect(),
            busy_over_time: if mean_busy.is_some() {
                graph(pieces, run)
            } else {
                Vec::new()
            },
            nic: last.nic,
            readings: devices
                .clone()
                .map(|device| device.readings)
                .fold(0, u32::saturating_add),
            used: devices.clone().any(|device| device.used),
        })
    }
}

/// A share from 0 to 1. `None` if the whole is nothing.
fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| to_thousandths((part / whole).min(1.0)))
}

/// Time in which two of the job's leases had the device was measured by both, and counts once.
fn mean_busy(pieces: &[Piece<'_>], sums: Sums) -> Option<f64> {
    let measured: f64 = pieces
        .iter()
        .map(|piece| piece.device.measured_seconds)
        .sum();
    let lengths: f64 = pieces.iter().map(|piece| piece.part.seconds()).sum();
    let covered = covered_seconds(pieces.iter().map(|piece| Span::of(piece.part)));
    ratio(sums.busy_seconds, measured * covered / lengths)
}

/// The peaks of leases that had the device at the same time are added.
fn peak_memory(pieces: &[Piece<'_>]) -> Option<u64> {
    let mut peak = None;
    let mut open: Vec<&Piece<'_>> = Vec::new();
    for piece in pieces {
        open.retain(|earlier| Span::of(earlier.part).has(piece.part.start));
        open.push(piece);
        let peaks = open
            .iter()
            .filter_map(|piece| piece.device.peak_memory_bytes);
        peak = peak.max(peaks.reduce(u64::saturating_add));
    }

    let size = pieces.last()?.device.memory_bytes;
    Some(peak?.min(size.unwrap_or(u64::MAX)))
}

fn mean_clock<'a>(devices: impl Iterator<Item = &'a DevicePart>) -> Option<f64> {
    let mut cycles = 0.0;
    let mut seconds = 0.0;
    for device in devices {
        if let Some(mhz) = device.mean_clock_mhz {
            cycles += mhz * device.sums.held_seconds();
            seconds += device.sums.held_seconds();
        }
    }
    (seconds > 0.0).then(|| (cycles / seconds).round())
}

fn join_slowed<'a>(devices: impl Iterator<Item = &'a DevicePart>) -> Slowed {
    let mut total = Slowed::default();
    for slowed in devices.filter_map(|device| device.slowed.as_ref()) {
        total.watched_seconds += slowed.watched_seconds;
        total.seconds += slowed.seconds;
        for (reason, seconds) in &slowed.reasons {
            *total.reasons.entry(reason.clone()).or_default() += seconds;
        }
    }
    total
}

fn longest_first(reasons: BTreeMap<String, f64>) -> Vec<String> {
    let sorted = reasons
        .into_iter()
        .sorted_by(|(_, a), (_, b)| b.total_cmp(a));
    sorted.map(|(reason, _)| reason).collect()
}

fn graph(pieces: &[Piece<'_>], run: Span) -> Vec<Option<f64>> {
    let step = run.end.duration_since(run.start).unwrap_or_default() / GRAPH_POINTS;
    let spans = (0..GRAPH_POINTS).map(|index| Span {
        start: run.start + step * index,
        end: run.start + step * (index + 1),
    });
    spans.map(|span| busy_during(pieces, span)).collect()
}

/// `None` if the job did not have the device then, or if most of that time is unknown.
fn busy_during(pieces: &[Piece<'_>], span: Span) -> Option<f64> {
    let mut sums = Sums::default();
    for Piece { part, device } in pieces {
        sums += part.sums_between(device, Some(span.start), Some(span.end));
    }
    if sums.known_seconds() <= sums.unknown_seconds {
        return None;
    }

    let held = covered_seconds(pieces.iter().map(|piece| Span::of(piece.part).cut_to(span)));
    ratio(
        sums.busy_seconds,
        held * sums.known_seconds() / sums.held_seconds(),
    )
}
