//! The requests that wait, and the devices that are kept for them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::DeviceId;
use itertools::Itertools;

use crate::leases::ledger::job::Job;
use crate::leases::ledger::lease::Waiter;

/// The places of the waiters that want each device.
type Wants = HashMap<DeviceId, BTreeSet<u64>>;

#[derive(Debug, Default)]
pub struct Queue {
    waiters: BTreeMap<u64, Arc<Waiter>>,
    places: HashMap<String, u64>,
    /// By the waiters' parent lease and audience.
    wants: HashMap<(Option<String>, Job), Wants>,
    deadlines: BTreeSet<(Duration, u64)>,
}

/// The waiters that one request must let go first.
pub(super) struct Ahead<'a> {
    wants: Vec<&'a Wants>,
    place: u64,
}

impl Ahead<'_> {
    /// The place of the last of them that wants this device.
    fn last_to_want(&self, device: &DeviceId) -> Option<u64> {
        self.wants.iter().filter_map(|wants| wants.get(device)?.range(..self.place).next_back().copied()).max()
    }

    pub fn wants(&self, device: &DeviceId) -> bool {
        self.wants
            .iter()
            .any(|wants| wants.get(device).and_then(BTreeSet::first).is_some_and(|first| *first < self.place))
    }
}

impl Queue {
    /// In their order, from this place on.
    pub fn from(&self, place: u64) -> impl Iterator<Item = &Arc<Waiter>> {
        self.waiters.range(place..).map(|(_, waiter)| waiter)
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn get(&self, ticket: &str) -> Option<&Arc<Waiter>> {
        self.waiters.get(self.places.get(ticket)?)
    }

    pub(super) fn next_place(&self) -> u64 {
        self.waiters.last_key_value().map_or(0, |(place, _)| place + 1)
    }

    pub(super) fn first_deadline(&self) -> Option<(Duration, &Arc<Waiter>)> {
        let (deadline, place) = self.deadlines.first()?;
        Some((*deadline, self.waiters.get(place)?))
    }

    /// For a request that has this parent and belongs to these audiences. Without a ticket, it comes last.
    pub(super) fn ahead_of(
        &self,
        ticket: Option<&str>,
        parent: Option<&String>,
        audiences: impl IntoIterator<Item = Job>,
    ) -> Ahead<'_> {
        let wants = audiences.into_iter().filter_map(|audience| self.wants.get(&(parent.cloned(), audience)));
        Ahead {
            wants: wants.collect(),
            place: ticket.and_then(|ticket| self.places.get(ticket).copied()).unwrap_or(u64::MAX),
        }
    }

    fn ahead_of_waiter(&self, waiter: &Waiter) -> Ahead<'_> {
        self.ahead_of(Some(&waiter.ticket), waiter.parent.as_ref(), [Job::None, waiter.audience.clone()])
    }

    /// Whether the end of a lease can give a waiter nothing, because earlier ones want all that it does.
    pub fn is_held_back(&self, waiter: &Waiter) -> bool {
        let ahead = self.ahead_of_waiter(waiter);
        waiter.wanted.iter().all(|device| ahead.wants(device))
    }

    /// The nearest earlier waiter with the same request and limits.
    pub fn twin_of(&self, waiter: &Waiter) -> Option<&Arc<Waiter>> {
        self.waiters
            .range(..waiter.number)
            .rev()
            .map(|(_, other)| other)
            .find(|other| other.request_digest == waiter.request_digest)
    }

    /// For each device that a waiter wants, the nearest earlier one that wants it too.
    pub fn predecessors(&self, waiter: &Waiter) -> Vec<&Arc<Waiter>> {
        let ahead = self.ahead_of_waiter(waiter);
        let places = waiter.wanted.iter().filter_map(|device| ahead.last_to_want(device)).unique();
        places.filter_map(|place| self.waiters.get(&place)).collect()
    }

    /// The waiters that are the first to want some device.
    pub fn leaders(&self) -> Vec<&Arc<Waiter>> {
        let places = self.wants.values().flat_map(Wants::values).filter_map(BTreeSet::first).unique();
        places.filter_map(|place| self.waiters.get(place)).collect()
    }

    pub(super) fn insert(&mut self, mut waiter: Arc<Waiter>) {
        if self.waiters.contains_key(&waiter.number) {
            Arc::make_mut(&mut waiter).number = self.next_place();
        }
        if !waiter.wanted.is_empty() {
            let wants = self.wants.entry((waiter.parent.clone(), waiter.audience.clone())).or_default();
            for device in &waiter.wanted {
                wants.entry(device.clone()).or_default().insert(waiter.number);
            }
        }
        self.deadlines.extend(waiter.deadline.map(|deadline| (deadline, waiter.number)));
        self.places.insert(waiter.ticket.clone(), waiter.number);
        self.waiters.insert(waiter.number, waiter);
    }

    pub(super) fn remove(&mut self, ticket: &str) {
        let Some(waiter) = self.places.remove(ticket).and_then(|place| self.waiters.remove(&place)) else { return };
        let key = (waiter.parent.clone(), waiter.audience.clone());
        if let Some(wants) = self.wants.get_mut(&key) {
            wants.retain(|_, places| {
                places.remove(&waiter.number);
                !places.is_empty()
            });
            if wants.is_empty() {
                self.wants.remove(&key);
            }
        }
        if let Some(deadline) = waiter.deadline {
            self.deadlines.remove(&(deadline, waiter.number));
        }
    }
}
