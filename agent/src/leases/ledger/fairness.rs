//! Whose turn it is among the requests that want a device.
//!
//! The user who holds least goes first, and among equals the one who was served longest ago. A
//! user's own requests keep their order. That alone could starve the request of a user who holds
//! more than the others, so a request that later ones have passed often enough goes before all of
//! them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use devagent_catalog::DeviceId;
use itertools::Itertools;

use crate::leases::ledger::change::Change;
use crate::leases::ledger::job::Job;
use crate::leases::ledger::lease::Waiter;
use crate::leases::ledger::queue::{MAX_PASSES, Queue, Wants};
use crate::leases::ledger::request::RequestContext;
use crate::leases::ledger::state::Ledger;

/// How many users' last turns are remembered. The others count as never served.
const REMEMBERED_USERS: usize = 256;
/// The place of a request that is not in the queue.
const NO_PLACE: u64 = u64::MAX;

/// The lower of two turns comes first. No two waiters have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Overdue {
        place: u64,
    },
    Fair {
        held: u64,
        /// Higher for a user who was served later.
        recency: usize,
        place: u64,
    },
}

/// The waiters that one request must let go first.
pub(super) struct Ahead<'a> {
    ledger: &'a Ledger,
    /// The wants of each group that the request must respect.
    groups: Vec<&'a Wants>,
    uid: u32,
    place: u64,
}

impl<'a> Ahead<'a> {
    /// The places of each user's waiters that want a device.
    fn wanting(&self, device: &DeviceId) -> impl Iterator<Item = (u32, &'a BTreeSet<u64>)> {
        let users = self.groups.iter().filter_map(|wants| wants.get(device));
        users.flatten().map(|(uid, places)| (*uid, places))
    }

    /// Whether any of these waiters wants the device.
    pub fn wants(&self, device: &DeviceId) -> bool {
        if self.groups.is_empty() {
            return false;
        }
        let own = self.ledger.turn(self.uid, self.place, 0);
        self.wanting(device).any(|(uid, places)| {
            let first = places.first();
            first.is_some_and(|first| self.ledger.turn(uid, *first, 0) < own)
        })
    }

    /// The request's likely position, from 1, among the waiters that want these devices.
    pub fn position(&self, devices: &[DeviceId]) -> usize {
        // The longest of a user's lines for these devices stands for them all.
        let mut lines: HashMap<u32, &BTreeSet<u64>> = HashMap::new();
        for (uid, places) in devices.iter().flat_map(|device| self.wanting(device)) {
            let longest = lines.entry(uid).or_insert(places);
            if places.len() > longest.len() {
                *longest = places;
            }
        }

        let own_earlier = match lines.remove(&self.uid) {
            Some(places) => places.len() - places.range(self.place..).count(),
            None => 0,
        };
        let own = self.ledger.turn(self.uid, self.place, own_earlier);
        let mut position = own_earlier + 1;
        for (uid, places) in lines {
            position += places
                .iter()
                .enumerate()
                .take_while(|(earlier, place)| self.ledger.turn(uid, **place, *earlier) < own)
                .count();
        }
        position
    }

    /// The waiters that came before the request, and that it passes if it takes these devices. Only
    /// each user's first for a device counts, since that one holds back the user's others.
    pub fn passed_by_taking<'d>(&self, devices: impl Iterator<Item = &'d DeviceId>) -> Vec<String> {
        let mut passed = BTreeSet::new();
        for (uid, places) in devices.flat_map(|device| self.wanting(device)) {
            if uid != self.uid {
                passed.extend(places.first().filter(|first| **first < self.place));
            }
        }
        let waiters = passed
            .into_iter()
            .filter_map(|place| self.ledger.queue.at(place));
        waiters.map(|waiter| waiter.ticket.clone()).collect()
    }
}

impl Ledger {
    /// The turn of a user's request at this place, once `earlier` of the user's requests have each
    /// been given a device.
    fn turn(&self, uid: u32, place: u64, earlier: usize) -> Turn {
        if self.queue.is_overdue(uid, place) {
            return Turn::Overdue { place };
        }
        Turn::Fair {
            held: self.leases.weight_of(uid).saturating_add(earlier as u64),
            recency: self.queue.recency_of(uid),
            place,
        }
    }

    pub(super) fn ahead_of(
        &self,
        context: &RequestContext<'_>,
        parent: Option<&String>,
    ) -> Ahead<'_> {
        let job = &context.caller.job;
        let audiences = [Job::None, job.as_named(), job.clone()].into_iter().dedup();
        let queued = context.ticket.and_then(|ticket| self.queue.get(ticket));
        Ahead {
            ledger: self,
            groups: self.queue.groups(parent, audiences),
            uid: context.caller.uid,
            place: queued.map_or(NO_PLACE, |waiter| waiter.number),
        }
    }

    /// Whether those before a waiter want every device that it does, so that the end of a lease can
    /// give it nothing.
    pub(super) fn is_held_back(&self, waiter: &Waiter) -> bool {
        let ahead = Ahead {
            ledger: self,
            groups: self.queue.groups_of(waiter),
            uid: waiter.uid,
            place: waiter.number,
        };
        waiter.wanted.iter().all(|device| ahead.wants(device))
    }

    /// The waiters in the order in which they are likely to be served.
    pub fn waiters_in_turn(&self) -> Vec<Arc<Waiter>> {
        let mut counts: HashMap<u32, usize> = HashMap::new();
        let mut turns = Vec::new();
        for waiter in self.queue.from(0) {
            let earlier = counts.entry(waiter.uid).or_default();
            turns.push((self.turn(waiter.uid, waiter.number, *earlier), waiter));
            *earlier += 1;
        }
        turns.sort_by_key(|(turn, _)| *turn);
        turns
            .into_iter()
            .map(|(_, waiter)| waiter.clone())
            .collect()
    }
}

impl Queue {
    /// The changes that record that a user has been served before the `passed` waiters.
    pub(super) fn changes_for_turn(&self, uid: u32, passed: &[String]) -> Vec<Change> {
        let mut changes = Vec::new();
        for waiter in passed.iter().filter_map(|ticket| self.get(ticket)) {
            if waiter.passes < MAX_PASSES {
                changes.push(Change::waiter(Waiter {
                    passes: waiter.passes + 1,
                    ..Waiter::clone(waiter)
                }));
            }
        }

        if self.recency_of(uid) != self.recency.len() || self.recency.is_empty() {
            let others = self.recency.keys().copied().filter(|other| *other != uid);
            let latest_first = others.sorted_by_key(|other| Reverse(self.recency_of(*other)));
            let mut users = vec![uid];
            users.extend(latest_first.take(REMEMBERED_USERS - 1));
            users.reverse();
            changes.push(Change::Users(users));
        }
        changes
    }
}
