//! Tells apart the jobs that have had one id. Slurm's ids wrap around, start again when its state
//! is lost, and under other schedulers a user can claim any id for a lease.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime};

use itertools::Itertools;

use crate::protocol::job_report::JobPart;

/// Parts that lie further apart are of two jobs, unless the job was requeued between them.
const LONGEST_GAP: Duration = Duration::from_secs(30 * 86_400);

#[derive(Debug, Default)]
pub struct Choice {
    pub parts: Vec<JobPart>,
    /// The last end of the parts that are of other jobs.
    pub other_job_ended: Option<SystemTime>,
}

/// Chooses the latest job of the user with this uid. If that user has none, it chooses the latest
/// for which a scheduler vouches.
pub fn latest_job(parts: Vec<JobPart>, uid: u32) -> Choice {
    let mut by_owner: BTreeMap<Option<u32>, Vec<JobPart>> = BTreeMap::new();
    for part in JobPart::latest_states(parts) {
        by_owner.entry(part.uid).or_default().push(part);
    }
    // A node may not have learnt whose job it ran, if that was short.
    if let Some(unowned) = by_owner.remove(&None) {
        for part in unowned {
            let owner = owner_at_the_time(&by_owner, &part);
            by_owner.entry(owner).or_default().push(part);
        }
    }

    let owner = by_owner.iter().max_by_key(|(owner, parts)| {
        let is_own = uid != 0 && **owner == Some(uid);
        let is_vouched_for = parts.iter().any(|part| part.is_vouched_for());
        (is_own, is_vouched_for, last_end(parts))
    });
    let Some((&owner, _)) = owner else {
        return Choice::default();
    };

    let own = by_owner.remove(&owner).unwrap_or_default();
    let mut others = by_owner.into_values().flatten().collect_vec();
    let own = since_last(own, &mut others, follows_long_gap);

    let mut parts = Vec::new();
    for (_, task) in own.into_iter().into_group_map_by(|part| part.job.clone()) {
        parts.extend(since_last(task, &mut others, repeats_a_run));
    }
    parts.sort_by_cached_key(|part| (part.start, part.key()));
    Choice {
        parts,
        other_job_ended: last_end(&others),
    }
}

fn owner_at_the_time(
    by_owner: &BTreeMap<Option<u32>, Vec<JobPart>>,
    part: &JobPart,
) -> Option<u32> {
    by_owner
        .values()
        .flatten()
        .filter(|other| {
            other.is_vouched_for() && other.start <= part.end && part.start <= other.end
        })
        .find_map(|other| other.uid)
}

fn last_end(parts: &[JobPart]) -> Option<SystemTime> {
    parts.iter().map(|part| part.end).max()
}

/// Splits the parts into stretches that overlap in time. Returns those from the last stretch on
/// that begins a new job, and adds the earlier ones to `others`.
fn since_last(
    mut parts: Vec<JobPart>,
    others: &mut Vec<JobPart>,
    is_new_job: fn(&[JobPart], &[JobPart]) -> bool,
) -> Vec<JobPart> {
    parts.sort_by_key(|part| part.start);
    let mut starts = Vec::new();
    let mut end = None;
    for (index, part) in parts.iter().enumerate() {
        if end.is_none_or(|end| end < part.start) {
            starts.push(index);
        }
        end = end.max(Some(part.end));
    }
    starts.push(parts.len());

    let mut first = 0;
    for (&before, &start, &stop) in starts.iter().tuple_windows() {
        if is_new_job(&parts[before..start], &parts[start..stop]) {
            first = start;
        }
    }
    others.extend(parts.drain(..first));
    parts
}

fn run_of(parts: &[JobPart]) -> Option<u32> {
    parts.iter().map(|part| part.run).max()
}

fn follows_long_gap(earlier: &[JobPart], later: &[JobPart]) -> bool {
    let (Some(end), Some(next)) = (last_end(earlier), later.first()) else {
        return false;
    };
    next.start > end + LONGEST_GAP && run_of(later) <= run_of(earlier)
}

/// A job's count of requeues only grows, and each run holds a node once.
fn repeats_a_run(earlier: &[JobPart], later: &[JobPart]) -> bool {
    let nodes: HashSet<&str> = slurm_holds(earlier).map(|part| &*part.node).collect();
    let has_same_node = slurm_holds(later).any(|part| nodes.contains(&*part.node));
    has_same_node && run_of(later) <= run_of(earlier)
}

fn slurm_holds(parts: &[JobPart]) -> impl Iterator<Item = &JobPart> {
    parts
        .iter()
        .filter(|part| part.is_vouched_for() && part.scheduler.as_deref() == Some("slurm"))
}
