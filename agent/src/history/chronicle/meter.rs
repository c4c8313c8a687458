//! Gives each second of each held device to the holds' tallies, so that none is counted twice.
//!
//! A lease's device is *nested* while the lease or the Slurm job around it has that device too. The
//! holds in which a device is not nested are its sharers.

use std::collections::{BTreeMap, HashMap};
use std::time::SystemTime;

use devagent_catalog::{DeviceId, HolderKind};
use itertools::Itertools;

use crate::history::chronicle::hold::{self, OpenHold};
use crate::history::chronicle::sharing::{Claims, Share, ShareClock};
use crate::history::chronicle::tally::Tally;
use crate::history::device_facts::DeviceFacts;
use crate::protocol::usage::Interval;

/// Bounds the search for the outermost hold, whatever a damaged file says.
const MAX_NESTING: usize = 64;

pub(super) type Holds = BTreeMap<String, OpenHold>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Meter {
    clocks: HashMap<DeviceId, ShareClock>,
    /// When each device's last sharer has left.
    counted_until: HashMap<DeviceId, SystemTime>,
}

impl Meter {
    /// A job is found some time after its start. Its hold then does not reach back into time that
    /// another has been counted for, such as a short lease of the job's own.
    pub fn avoid_counted_time(&self, hold: &mut OpenHold, now: SystemTime) {
        let ends = hold
            .devices
            .iter()
            .filter_map(|id| self.counted_until.get(id));
        if let Some(&latest) = ends.max() {
            hold.begin_no_earlier_than(latest.min(now));
        }
    }

    /// Makes the tallies of a hold agree with its devices, and with the holds around it.
    pub fn enter(&mut self, holds: &mut Holds, key: &str, facts: &DeviceFacts, now: SystemTime) {
        let Some(mut hold) = holds.remove(key) else {
            return;
        };
        if let Some(parent) = hold.parent_key().and_then(|key| holds.get_mut(&key)) {
            parent.has_children = true;
        }
        if let Some(job) = hold.job_key().and_then(|key| holds.get(&key)) {
            hold.take_job(&job.holder);
        }

        for device in hold.devices.clone() {
            let is_nested = outer_key(holds, &hold, &device).is_some();
            let tally = hold.tallies.entry(device.clone());
            let tally = tally.or_insert_with(|| Tally::new(facts.new_part(&device), 0.0));
            tally.part.nested |= is_nested;
        }
        hold.spread_totals();

        let seconds = hold.seconds_until(now);
        for (device, tally) in &mut hold.tallies {
            let is_sharer = !tally.part.nested && hold.devices.contains(device);
            if is_sharer && tally.mark.is_none() {
                tally.mark = Some(self.clock(device, now).join(now));
            } else if !is_sharer && tally.mark.is_some() {
                self.stop_sharing(tally, seconds, now);
            }
        }
        holds.insert(key.to_owned(), hold);
    }

    /// Counts the rest of a hold that has been taken out of `holds`, and that lasted until `end`.
    pub fn leave(
        &mut self,
        holds: &mut Holds,
        hold: &mut OpenHold,
        end: SystemTime,
        now: SystemTime,
    ) {
        self.count_rest(hold, end, now);
        for (device, tally) in &mut hold.tallies {
            if tally.mark.take().is_some() {
                self.clock(device, now).leave(now);
                self.counted_until.insert(device.clone(), end);
            }
        }

        if hold.has_children {
            self.pass_on_children(holds, hold, end, now);
        }
    }

    /// Counts the time from a hold's last round up to `end`.
    pub fn count_rest(&mut self, hold: &mut OpenHold, end: SystemTime, now: SystemTime) {
        let seconds = hold.seconds_until(end);
        for (device, tally) in &mut hold.tallies {
            if hold.devices.contains(device) {
                let share = self.take_equal_share(tally, now);
                tally.add_rest(seconds, Share::equal(share));
            }
        }
    }

    /// Adds a round of readings to the holds for which `is_present` is true.
    pub fn add_round(
        &mut self,
        holds: &mut Holds,
        interval: &Interval,
        is_present: impl Fn(&str) -> bool,
        now: SystemTime,
    ) {
        let claims = self.claims(holds, interval);
        let mut sharer_of = HashMap::new();
        for (key, hold) in holds.iter() {
            for device in hold
                .devices
                .iter()
                .filter(|device| claims.contains_key(device))
            {
                sharer_of.insert(
                    (key.clone(), device.clone()),
                    sharer_key(holds, key, device),
                );
            }
        }

        for (key, hold) in holds.iter_mut().filter(|(key, _)| is_present(key)) {
            let seconds = hold.seconds_until(now);
            for device in &hold.devices {
                let Some(tally) = hold.tallies.get_mut(device) else {
                    continue;
                };
                let mut share = Share::equal(self.take_equal_share(tally, now));
                let mut claim = None;
                if let Some(claims) = claims.get(device)
                    && let Some(sharer) = sharer_of.get(&(key.clone(), device.clone()))
                {
                    claim = Some(claims.of(sharer));
                    // The processes tell nothing of a sharer that was there for a part of the round.
                    if !self.clock(device, now).has_changed {
                        share = claims.share_of(sharer);
                    }
                }
                tally.add_round(interval, seconds, share, claim);
            }
            hold.note_round(interval, now);
        }

        self.clocks.retain(|_, clock| clock.sharers > 0);
        for clock in self.clocks.values_mut() {
            clock.has_changed = false;
        }
    }

    /// The claims on each shared device whose driver lists the sharers' processes.
    fn claims<'i>(&self, holds: &Holds, interval: &'i Interval) -> HashMap<&'i DeviceId, Claims> {
        let mut by_device = HashMap::new();
        for (device, work) in &interval.devices {
            let sharers = self.clocks.get(device).map_or(0, |clock| clock.sharers);
            if sharers < 2 {
                continue;
            }

            let mut processes = Vec::new();
            for process in &work.processes {
                if let Some(key) = find_holder(holds, &process.holder, device) {
                    processes.push((sharer_key(holds, &key, device), process));
                }
            }
            if let Some(claims) = Claims::new(&processes, sharers, work.busy.unwrap_or(0.0)) {
                by_device.insert(device, claims);
            }
        }
        by_device
    }

    /// A lease may outlast the one that it was taken in. It is then counted from that one's end.
    fn pass_on_children(
        &mut self,
        holds: &mut Holds,
        ended: &OpenHold,
        end: SystemTime,
        now: SystemTime,
    ) {
        let ended_key = Some(hold::key_of(&ended.holder));
        let children = holds
            .iter()
            .filter(|(_, hold)| hold.parent_key() == ended_key);
        for key in children.map(|(key, _)| key.clone()).collect_vec() {
            let Some(mut child) = holds.remove(&key) else {
                continue;
            };
            if let Some(origin) = &mut child.origin {
                origin.parent = ended.origin.as_ref().and_then(|outer| outer.parent.clone());
            }

            let from = child.seconds_until(end);
            for (device, _) in ended.tallies.iter().filter(|(_, tally)| !tally.part.nested) {
                if let Some(tally) = child.tallies.get_mut(device)
                    && tally.part.nested
                {
                    tally.restart(from);
                    tally.mark = Some(self.clock(device, now).join(now));
                }
            }
            holds.insert(key, child);
        }
    }

    fn stop_sharing(&mut self, tally: &mut Tally, seconds: f64, now: SystemTime) {
        // A lease whose job has just been found has not shared the device with it.
        if !tally.part.nested {
            let share = self.take_equal_share(tally, now);
            tally.add_rest(seconds, Share::equal(share));
        }
        tally.mark = None;
        self.clock(&tally.part.id, now).leave(now);
    }

    /// A nested lease has the share of the hold around it.
    fn take_equal_share(&mut self, tally: &mut Tally, now: SystemTime) -> f64 {
        let Some(clock) = self.clocks.get_mut(&tally.part.id) else {
            return 1.0;
        };
        match &mut tally.mark {
            Some(mark) => clock.take_share(mark, now),
            None => clock.present_share(),
        }
    }

    fn clock(&mut self, device: &DeviceId, now: SystemTime) -> &mut ShareClock {
        let clock = self.clocks.entry(device.clone());
        clock.or_insert_with(|| ShareClock::new(now))
    }
}

/// The key of the lease or the job around this hold that has the device too.
fn outer_key(holds: &Holds, hold: &OpenHold, device: &DeviceId) -> Option<String> {
    [hold.parent_key(), hold.job_key()]
        .into_iter()
        .flatten()
        .find(|key| has_device(holds, key, device))
}

/// The key of the outermost hold that has the device, from this one outward.
fn sharer_key(holds: &Holds, key: &str, device: &DeviceId) -> String {
    let mut key = key.to_owned();
    for _ in 0..MAX_NESTING {
        match holds
            .get(&key)
            .and_then(|hold| outer_key(holds, hold, device))
        {
            Some(outer) => key = outer,
            None => break,
        }
    }
    key
}

/// The key of the device's holder that has this id.
fn find_holder(holds: &Holds, id: &str, device: &DeviceId) -> Option<String> {
    let as_lease = hold::key(HolderKind::Lease, id);
    if has_device(holds, &as_lease, device) {
        return Some(as_lease);
    }
    let (key, _) = holds
        .iter()
        .find(|(_, hold)| hold.holder.id == id && hold.devices.contains(device))?;
    Some(key.clone())
}

fn has_device(holds: &Holds, key: &str, device: &DeviceId) -> bool {
    holds
        .get(key)
        .is_some_and(|hold| hold.devices.contains(device))
}
