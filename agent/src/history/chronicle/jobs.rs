//! Records the beginnings and ends of jobs and pods, which show only in the inventory.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::{Duration, SystemTime};

use devagent_catalog::{Holder, HolderKind, Inventory};
use devagent_exporters::kubernetes::PodAllocation;
use itertools::Itertools;

use crate::base::time::Moment;
use crate::history::chronicle::hold::{self, OpenHold, key_of};
use crate::history::chronicle::saved::Saved;
use crate::protocol::history::{EndCause, Record};

/// How long a new agent takes to learn of the jobs and pods that are still there.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Jobs {
    /// The keys of the last agent's jobs and pods that this agent has not seen yet.
    unconfirmed: BTreeSet<String>,
    /// The uptime from which the unconfirmed ones are taken to have ended.
    deadline: Duration,
    /// When each job was closed that an inventory may still list.
    closed: BTreeMap<String, SystemTime>,
}

impl Jobs {
    pub fn new(saved: &Saved, now: Moment) -> Self {
        let unconfirmed = saved
            .holds
            .iter()
            .filter(|(_, hold)| !hold.is_lease())
            .map(|(key, _)| key.clone())
            .collect();
        Self {
            unconfirmed,
            deadline: now.uptime + CONFIRMATION_TIMEOUT,
            closed: BTreeMap::new(),
        }
    }

    pub fn is_unconfirmed(&self, key: &str) -> bool {
        self.unconfirmed.contains(key)
    }

    pub fn is_past_deadline(&self, now: Moment) -> bool {
        now.uptime >= self.deadline
    }

    /// Ends the last agent's jobs and pods that this agent has not seen.
    pub fn end_unconfirmed(
        &mut self,
        saved: &mut Saved,
        cause: EndCause,
        now: SystemTime,
    ) -> Vec<Record> {
        mem::take(&mut self.unconfirmed)
            .iter()
            .filter_map(|key| saved.end_hold_as_last_seen(key, cause_for(saved, key, cause), now))
            .collect()
    }

    /// Ends a Slurm job now, though its processes may still be listed for a moment.
    pub fn close(&mut self, saved: &mut Saved, number: u64, now: SystemTime) -> Option<Record> {
        let key = hold::key(HolderKind::Job, &number.to_string());
        let record = saved.end_hold(&key, EndCause::Exited, now)?;
        self.unconfirmed.remove(&key);
        self.closed.insert(key, now);
        Some(record)
    }

    /// Makes the open jobs and pods those of the inventory.
    pub fn update(
        &mut self,
        saved: &mut Saved,
        inventory: &Inventory,
        now: SystemTime,
    ) -> Vec<Record> {
        let mut present = holds_in(inventory, now);
        self.closed
            .retain(|key, closed| present.get(key).is_some_and(|hold| hold.began() <= *closed));
        present.retain(|key, _| !self.closed.contains_key(key));
        self.unconfirmed.retain(|key| !present.contains_key(key));

        let gone = saved
            .holds
            .iter()
            .filter(|(_, hold)| !hold.is_lease())
            .map(|(key, _)| key)
            .filter(|key| !present.contains_key(*key) && !self.is_unconfirmed(key))
            .cloned()
            .collect_vec();
        let mut records = gone
            .iter()
            .filter_map(|key| saved.end_hold(key, cause_for(saved, key, EndCause::Exited), now))
            .collect_vec();

        for (key, mut hold) in present {
            if saved
                .holds
                .get(&key)
                .is_some_and(|known| is_later_run(&hold, known))
            {
                records.extend(saved.end_hold_as_last_seen(&key, EndCause::Exited, now));
            }

            let Some(known) = saved.holds.get_mut(&key) else {
                saved.meter.avoid_counted_time(&mut hold, now);
                records.push(saved.begin_hold(hold, now, now));
                continue;
            };
            hold.holder.since = known.holder.since;
            if known.holder != hold.holder || known.devices != hold.devices {
                known.holder = hold.holder;
                known.devices = hold.devices;
                saved.enter(&key, now);
            }
        }
        records
    }
}

/// Whether the job was requeued, and came back to this node while no agent ran.
fn is_later_run(present: &OpenHold, known: &OpenHold) -> bool {
    present.holder.restarts > known.holder.restarts && present.began() > known.last_seen
}

/// Of a pod, it is known only that it has ended, and not that its process exited.
fn cause_for(saved: &Saved, key: &str, cause: EndCause) -> EndCause {
    let hold = saved.holds.get(key);
    let is_pod = hold.is_some_and(|hold| hold.holder.kind == HolderKind::Pod);
    if is_pod && cause == EndCause::Exited {
        EndCause::Ended
    } else {
        cause
    }
}

/// A plain process has no hold, and a pod's begins once its name is known.
fn is_recorded(holder: &Holder) -> bool {
    match holder.kind {
        HolderKind::Process => false,
        HolderKind::Pod => holder.id != PodAllocation::STARTING_POD,
        _ => true,
    }
}

/// A new hold for each of the inventory's recorded holders, by its key.
fn holds_in(inventory: &Inventory, now: SystemTime) -> BTreeMap<String, OpenHold> {
    let mut holds = BTreeMap::new();
    for device in &inventory.devices {
        for holder in &device.occupancy.holders {
            if !is_recorded(holder) {
                continue;
            }
            let hold = holds
                .entry(key_of(holder))
                .or_insert_with(|| OpenHold::new(holder.clone(), Vec::new(), now));
            hold.devices.push(device.id.clone());
        }
    }
    holds
}
