//! What a job did with its devices on one node.
//!
//! A [`JobPart`] is made when a hold ends, and is stored in the hold's `released` record and in the
//! shared folder. No device time is in two parts, so they can simply be summed, after
//! [`JobPart::sums_between`] has cut them to a time range. A part that comes by two ways has one
//! [`JobPart::key`].

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::AddAssign;
use std::time::SystemTime;

use devagent_catalog::{DeviceId, Holder, HolderKind, Kind, Throttle};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::base::time::{seconds_between, stamp};
use crate::protocol::leases::BatchJob;

/// The most slices that a device's series has.
pub const MAX_SLICES: usize = 32;
const KUBERNETES: &str = "kubernetes";

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PartsQuery {
    /// Only the parts that end at or after this date, or this time back from now.
    pub since: Option<String>,
    /// Only the parts that start at or before this time.
    pub until: Option<String>,
    /// A job's id, a pod as `namespace/name`, or a lease's id.
    pub job: Option<String>,
    /// The `next` of the page before.
    pub page: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct PartList {
    pub schema: u32,
    pub parts: Vec<JobPart>,
    /// The `page` that has more. `null` on the last one.
    pub next: Option<String>,
    /// What could not be read.
    pub warnings: Vec<String>,
    /// The site hides other users' parts from the caller.
    #[serde(default)]
    pub own_only: bool,
}

/// One node's part of one run of one job. A job whose scheduler does not hand out the devices, as
/// under PBS, has a part for each of its leases.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobPart {
    /// As the scheduler shows it: `4711`, `4711_3`, `4711+1` or `namespace/name`. A lease that was
    /// taken in no job has its own id here. A user may have chosen this text.
    pub job: String,
    /// Slurm's own number for an array's task or a heterogeneous job's component.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<String>,
    /// `slurm`, `pbs`, `lsf`, `flux`, `htcondor` or `kubernetes`. `None` for a plain lease.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduler: Option<String>,
    /// The lease that this part is of. `None` for the hold of a Slurm job or a pod itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<String>,
    /// How often the job had been requeued before this run.
    #[serde(default)]
    pub run: u32,
    pub uid: Option<u32>,
    pub user: Option<String>,
    /// Slurm's account, or a pod's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    /// The name of the job, or of a lease's program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub node: String,
    #[schema(value_type = String, format = DateTime)]
    #[serde(with = "humantime_serde")]
    pub start: SystemTime,
    /// While the part is running, the time up to which its figures go.
    #[schema(value_type = String, format = DateTime)]
    #[serde(with = "humantime_serde")]
    pub end: SystemTime,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub running: bool,
    /// The length of each slice of the devices' series. The first begins at `start`, and the last
    /// stops at `end`.
    pub slice_seconds: f64,
    pub devices: Vec<DevicePart>,
}

/// What a device cannot tell is left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DevicePart {
    pub id: DeviceId,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<Kind>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// A NIC has only traffic and faults, and counts toward no device hours.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nic: bool,
    /// Another holder had the device too, for some of the time.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
    /// The job or the lease around this lease counts the device. Only a query for this lease by its
    /// id gives such a device.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nested: bool,
    /// The job's share of the device, which is the sum of `series`.
    #[schema(value_type = Vec<Option<f64>>)]
    pub sums: Sums,
    /// For how long the device told how busy it was. This is not split among sharers.
    #[serde(default)]
    pub measured_seconds: f64,
    /// How many readings have told whether the device was at work.
    #[serde(default)]
    pub readings: u32,
    /// Whether a reading has found the job at work on the device.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub used: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_memory_bytes: Option<u64>,
    /// The size of the device's memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slowed: Option<Slowed>,
    /// The clock, averaged over the time at work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mean_clock_mhz: Option<f64>,
    /// A NIC's own traffic, or that of an accelerator's direct links.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub received_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<JobFault>,
    /// The sums of each slice of time, oldest first. It is empty if they are not known.
    #[schema(value_type = Vec<Vec<Option<f64>>>)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub series: Vec<Sums>,
}

/// Device time and energy. A device that is 90% busy for 10 s has 9 busy and 1 idle second. It is
/// stored as `[busy, idle, unknown, joules]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredSums", into = "StoredSums")]
pub struct Sums {
    pub busy_seconds: f64,
    pub idle_seconds: f64,
    /// The device was held while the agent was down, or while it did not tell its load.
    pub unknown_seconds: f64,
    pub energy_joules: Option<f64>,
}

type StoredSums = (f64, f64, f64, Option<f64>);

/// For how long a device ran slower than it could.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Slowed {
    /// The time for which the device told whether it was slowed.
    pub watched_seconds: f64,
    pub seconds: f64,
    /// The seconds for each reason, such as `thermal`. Two reasons can hold at once.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub reasons: BTreeMap<String, f64>,
}

/// A fault that began while the job had the device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobFault {
    pub code: String,
    pub reason: String,
    #[schema(value_type = String, format = DateTime)]
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
}

impl JobPart {
    /// A part that has no devices yet. Of a lease, the holder does not tell the scheduler.
    pub fn of_holder(holder: &Holder, node: String, start: SystemTime, end: SystemTime) -> Self {
        let mut part = Self {
            job: holder.id.clone(),
            number: holder.number.clone(),
            scheduler: None,
            lease: None,
            run: holder.restarts.unwrap_or(0),
            uid: holder.uid,
            user: holder.user.clone(),
            account: holder.account.clone(),
            name: holder.command.clone(),
            node,
            start,
            end,
            running: false,
            slice_seconds: seconds_between(start, end),
            devices: Vec::new(),
        };

        match holder.kind {
            HolderKind::Job => part.scheduler = Some(BatchJob::SLURM.to_owned()),
            HolderKind::Pod => {
                part.scheduler = Some(KUBERNETES.to_owned());
                part.account = holder
                    .id
                    .split_once('/')
                    .map(|(namespace, _)| namespace.to_owned());
            }
            _ => {
                part.lease = Some(holder.id.clone());
                if let Some(job) = &holder.job {
                    part.job.clone_from(job);
                }
            }
        }
        part
    }

    pub fn is_of_pod(&self) -> bool {
        self.lease.is_none() && self.scheduler.as_deref() == Some(KUBERNETES)
    }

    /// The part with the devices that no other part counts. `None` if it has none.
    pub fn without_nested(mut self) -> Option<Self> {
        self.devices.retain(|device| !device.nested);
        (!self.devices.is_empty()).then_some(self)
    }

    /// Tells this part from every other. It stays the same when a running part ends.
    pub fn key(&self) -> String {
        let hold = self.lease.as_ref().unwrap_or(&self.job);
        format!("{} {hold} {}", self.node, stamp(self.start))
    }

    pub fn seconds(&self) -> f64 {
        self.offset_of(self.end)
    }

    /// Whether its id is from the scheduler, and not from a lease's variables.
    pub fn is_vouched_for(&self) -> bool {
        self.lease.is_none()
    }

    /// Of a part that has come by two ways, this keeps the later state.
    pub fn latest_states(mut parts: Vec<Self>) -> Vec<Self> {
        parts.sort_by_key(|part| (part.running, Reverse(part.end)));
        parts.into_iter().unique_by(Self::key).collect()
    }

    pub fn is_of_job(&self, id: &str) -> bool {
        names_job(id, &self.job, self.number.as_deref())
    }

    /// The part of a device's sums that lies between two times. A slice that one of them cuts counts
    /// in proportion.
    pub fn sums_between(
        &self,
        device: &DevicePart,
        since: Option<SystemTime>,
        until: Option<SystemTime>,
    ) -> Sums {
        let starts_inside = since.is_none_or(|since| since <= self.start);
        if starts_inside && until.is_none_or(|until| until >= self.end) {
            return device.sums;
        }

        let length = self.seconds();
        let from = since.map_or(0.0, |since| self.offset_of(since));
        let to = until.map_or(length, |until| self.offset_of(until));
        if device.series.is_empty() {
            return device.sums.scaled(overlap(0.0, length, from, to));
        }

        let mut sums = Sums::default();
        for (index, slice) in device.series.iter().enumerate() {
            let begin = index as f64 * self.slice_seconds;
            let end = length.min(begin + self.slice_seconds);
            sums += slice.scaled(overlap(begin, end, from, to));
        }
        sums
    }

    /// The seconds from the start to this time, which is 0 for an earlier one.
    fn offset_of(&self, time: SystemTime) -> f64 {
        seconds_between(self.start, time)
    }
}

impl DevicePart {
    pub fn new(id: DeviceId, name: String) -> Self {
        Self {
            id,
            name,
            kind: None,
            model: None,
            nic: false,
            shared: false,
            nested: false,
            sums: Sums::default(),
            measured_seconds: 0.0,
            readings: 0,
            used: false,
            peak_memory_bytes: None,
            memory_bytes: None,
            slowed: None,
            mean_clock_mhz: None,
            sent_bytes: None,
            received_bytes: None,
            faults: Vec::new(),
            series: Vec::new(),
        }
    }

    /// Adds sums whose readings are not known.
    pub fn add_sums(&mut self, sums: Sums) {
        self.sums += sums;
        self.measured_seconds += sums.known_seconds();
        self.used |= sums.busy_seconds > 0.0;
    }
}

/// Whether `asked` names a job: by its own id, by Slurm's `number`, as the array or the heterogeneous
/// job that it belongs to, or without the server that PBS appends.
pub fn names_job(asked: &str, id: &str, number: Option<&str>) -> bool {
    if number.is_some() {
        return id == asked || number == Some(asked) || whole_job(id) == asked;
    }
    let is_pbs = id.starts_with(|first: char| first.is_ascii_digit()) && !id.contains('/');
    id == asked || (is_pbs && id.split_once('.').is_some_and(|(short, _)| short == asked))
}

/// `4711` for the array's task `4711_3`, and for the component `4711+1`.
pub fn whole_job(id: &str) -> &str {
    id.split_once(['_', '+']).map_or(id, |(whole, _)| whole)
}

/// The share of `begin..end` that lies in `from..to`.
fn overlap(begin: f64, end: f64, from: f64, to: f64) -> f64 {
    if end <= begin {
        return 0.0;
    }
    ((end.min(to) - begin.max(from)) / (end - begin)).max(0.0)
}

impl Sums {
    pub fn held_seconds(&self) -> f64 {
        self.busy_seconds + self.idle_seconds + self.unknown_seconds
    }

    pub fn known_seconds(&self) -> f64 {
        self.busy_seconds + self.idle_seconds
    }

    pub fn scaled(&self, factor: f64) -> Self {
        Self {
            busy_seconds: self.busy_seconds * factor,
            idle_seconds: self.idle_seconds * factor,
            unknown_seconds: self.unknown_seconds * factor,
            energy_joules: self.energy_joules.map(|joules| joules * factor),
        }
    }
}

impl AddAssign for Sums {
    fn add_assign(&mut self, other: Self) {
        self.busy_seconds += other.busy_seconds;
        self.idle_seconds += other.idle_seconds;
        self.unknown_seconds += other.unknown_seconds;
        if let Some(joules) = other.energy_joules {
            *self.energy_joules.get_or_insert(0.0) += joules;
        }
    }
}

impl Sum for Sums {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        for part in parts {
            total += part;
        }
        total
    }
}

impl From<StoredSums> for Sums {
    fn from((busy_seconds, idle_seconds, unknown_seconds, energy_joules): StoredSums) -> Self {
        Self {
            busy_seconds,
            idle_seconds,
            unknown_seconds,
            energy_joules,
        }
    }
}

impl From<Sums> for StoredSums {
    fn from(sums: Sums) -> Self {
        (
            sums.busy_seconds,
            sums.idle_seconds,
            sums.unknown_seconds,
            sums.energy_joules,
        )
    }
}

impl Slowed {
    pub fn add(&mut self, reasons: &[Throttle], seconds: f64) {
        self.watched_seconds += seconds;
        if !reasons.is_empty() {
            self.seconds += seconds;
        }
        for reason in reasons {
            *self.reasons.entry(reason.to_string()).or_default() += seconds;
        }
    }
}
