//! Joins the parts of one job, from all of its nodes and runs, into its report. These are plain
//! functions of the parts.

mod device;
mod remarks;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::SystemTime;

use devagent_catalog::text;
use itertools::Itertools;
use serde::Serialize;

pub use self::device::DeviceReport;
use self::device::{Piece, Span, covered_seconds};
use crate::history::rounding::to_thousandths;
use crate::protocol::job_report::JobPart;

/// What `job --json` prints.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub schema: u32,
    pub job: String,
    /// The report is of one lease, and `job` is that lease's id.
    #[serde(skip)]
    pub is_of_lease: bool,
    pub scheduler: Option<String>,
    pub name: Option<String>,
    pub uid: Option<u32>,
    pub user: Option<String>,
    pub account: Option<String>,
    #[serde(with = "humantime_serde")]
    pub start: SystemTime,
    #[serde(with = "humantime_serde")]
    pub end: SystemTime,
    /// The time for which the job had a device. That between two runs does not count.
    pub seconds: f64,
    pub running: bool,
    pub devices: Vec<DeviceReport>,
    pub remarks: Vec<String>,
}

/// The report of the job or the lease `id`. `None` if no part is of it.
///
/// A user can give a lease any job's id, so the parts of only one user are joined. See [`owner`].
pub fn join(id: &str, mut parts: Vec<JobPart>, reader: Option<u32>) -> Option<Report> {
    parts.retain(|part| part.is_of_job(id) || part.lease.as_deref() == Some(id));
    let uid = owner(&parts, reader)?;
    parts.retain(|part| part.uid == uid || part.is_vouched_for());

    let mut parts = JobPart::latest_states(parts);
    parts.sort_by_key(|part| part.start);
    number_runs_of_pods(&mut parts);

    let first = parts
        .iter()
        .find(|part| part.is_vouched_for())
        .or(parts.first())?;
    let is_of_lease = first.lease.as_deref() == Some(id);
    let is_one_job = parts.iter().map(|part| &part.job).all_equal();
    let devices = join_devices(&parts);
    Some(Report {
        schema: 1,
        job: if is_one_job && !is_of_lease {
            first.job.clone()
        } else {
            id.to_owned()
        },
        is_of_lease,
        scheduler: first.scheduler.clone(),
        name: first.name.clone(),
        uid,
        user: parts.iter().find_map(|part| part.user.clone()),
        account: parts.iter().find_map(|part| part.account.clone()),
        start: parts.first()?.start,
        end: parts.iter().map(|part| part.end).max()?,
        seconds: to_thousandths(covered_seconds(parts.iter().map(Span::of))),
        running: parts.iter().any(|part| part.running),
        remarks: remarks::of(&devices),
        devices,
    })
}

/// The uid whose job it is: by the scheduler's word, or else the reader, or else the first to use the
/// id. `None` if there is no part.
fn owner(parts: &[JobPart], reader: Option<u32>) -> Option<Option<u32>> {
    let best = parts.iter().min_by_key(|part| {
        (
            !part.is_vouched_for(),
            part.uid.is_none(),
            part.uid != reader,
            part.start,
        )
    })?;
    Some(best.uid)
}

/// A pod's name comes back with the next pod of a StatefulSet, which is like another run.
fn number_runs_of_pods(parts: &mut [JobPart]) {
    for (part, run) in parts.iter_mut().filter(|part| part.is_of_pod()).zip(0..) {
        part.run = run;
    }
}

/// One entry for each device in each run of each task.
fn join_devices(parts: &[JobPart]) -> Vec<DeviceReport> {
    let mut runs = BTreeMap::<_, Vec<&JobPart>>::new();
    for part in parts {
        runs.entry((&part.job, part.run)).or_default().push(part);
    }

    let mut devices = Vec::new();
    for run in runs.values() {
        let Some(whole_run) = run.iter().map(|part| Span::of(part)).reduce(Span::hull) else {
            continue;
        };
        let mut by_device = BTreeMap::<_, Vec<Piece<'_>>>::new();
        for &part in run {
            for device in &part.devices {
                by_device
                    .entry((&part.node, &device.id))
                    .or_default()
                    .push(Piece { part, device });
            }
        }
        devices.extend(
            by_device
                .values()
                .filter_map(|pieces| DeviceReport::join(pieces, whole_run)),
        );
    }

    devices.sort_by(|a, b| {
        text::natural(&a.job, &b.job)
            .then(a.run.cmp(&b.run))
            .then_with(|| text::natural(&a.node, &b.node))
            .then(a.nic.cmp(&b.nic))
            .then_with(|| text::natural(&a.name, &b.name))
    });
    devices
}
