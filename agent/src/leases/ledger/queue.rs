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

/// The waiters that keep devices from the same later requests.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Group {
    /// The lease inside which they wait.
    parent: Option<String>,
    audience: Job,
}

#[derive(Debug, Default)]
pub struct Queue {
    /// The waiter at each place.
    waiters: BTreeMap<u64, Arc<Waiter>>,
    /// The place of each ticket.
    places: HashMap<String, u64>,
    wants: HashMap<Group, Wants>,
    /// The deadline of each waiter that has one, with the waiter's place.
    deadlines: BTreeSet<(Duration, u64)>,
}

/// The waiters that one request must let go first.
pub(super) struct Ahead<'a> {
    /// The wants of each group that the request must respect.
    groups: Vec<&'a Wants>,
    /// The request's own place.
    place: u64,
}

impl Group {
    fn of(waiter: &Waiter) -> Self {
        Self {
            parent: waiter.parent.clone(),
            audience: waiter.audience.clone(),
        }
    }
}

impl Ahead<'_> {
    /// Whether any of these waiters wants the device.
    pub fn wants(&self, device: &DeviceId) -> bool {
        let mut first_places = self
            .groups
            .iter()
            .filter_map(|wants| wants.get(device)?.first());
        first_places.any(|first| *first < self.place)
    }

    /// The place of the last of these waiters that wants the device.
    fn last_to_want(&self, device: &DeviceId) -> Option<u64> {
        let places = self.groups.iter().filter_map(|wants| wants.get(device));
        places
            .filter_map(|places| places.range(..self.place).next_back())
            .max()
            .copied()
    }
}

impl Queue {
    /// The waiters in their order, from this place on.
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
        self.waiters
            .last_key_value()
            .map_or(0, |(place, _)| place + 1)
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// The waiter with the earliest deadline, if that deadline has come.
    pub(super) fn first_due(&self, uptime: Duration) -> Option<&Arc<Waiter>> {
        let (deadline, place) = self.deadlines.first()?;
        if *deadline > uptime {
            return None;
        }
        self.waiters.get(place)
    }

    /// The waiters ahead of a request that has this parent and belongs to these audiences. A
    /// request that is not in the queue comes last.
    pub(super) fn ahead_of(
        &self,
        ticket: Option<&str>,
        parent: Option<&String>,
        audiences: impl IntoIterator<Item = Job>,
    ) -> Ahead<'_> {
        let mut groups = Vec::new();
        for audience in audiences {
            let group = Group {
                parent: parent.cloned(),
                audience,
            };
            if let Some(wants) = self.wants.get(&group) {
                groups.push(wants);
            }
        }

        let place = ticket.and_then(|ticket| self.places.get(ticket));
        Ahead {
            groups,
            place: place.copied().unwrap_or(u64::MAX),
        }
    }

    fn ahead_of_waiter(&self, waiter: &Waiter) -> Ahead<'_> {
        let audiences = [Job::None, waiter.audience.clone()];
        self.ahead_of(Some(&waiter.ticket), waiter.parent.as_ref(), audiences)
    }

    /// Whether earlier waiters want every device that this one does, so that the end of a lease can
    /// give it nothing.
    pub(super) fn is_held_back(&self, waiter: &Waiter) -> bool {
        let ahead = self.ahead_of_waiter(waiter);
        waiter.wanted.iter().all(|device| ahead.wants(device))
    }

    /// The nearest earlier waiter with the same request and limits.
    pub fn previous_identical(&self, waiter: &Waiter) -> Option<&Arc<Waiter>> {
        let mut earlier = self.waiters.range(..waiter.number).map(|(_, other)| other);
        earlier.rfind(|other| other.request_digest == waiter.request_digest)
    }

    /// For each device that a waiter wants, the nearest earlier waiter that wants it too.
    pub fn predecessors(&self, waiter: &Waiter) -> Vec<&Arc<Waiter>> {
        let ahead = self.ahead_of_waiter(waiter);
        let places = waiter
            .wanted
            .iter()
            .filter_map(|device| ahead.last_to_want(device))
            .unique();
        places
            .filter_map(|place| self.waiters.get(&place))
            .collect()
    }

    /// The waiters that are the first to want some device.
    pub fn leaders(&self) -> Vec<&Arc<Waiter>> {
        let places = self
            .wants
            .values()
            .flat_map(Wants::values)
            .filter_map(BTreeSet::first)
            .unique();
        places.filter_map(|place| self.waiters.get(place)).collect()
    }

    pub(super) fn insert(&mut self, mut waiter: Arc<Waiter>) {
        if self.waiters.contains_key(&waiter.number) {
            Arc::make_mut(&mut waiter).number = self.next_place();
        }

        if !waiter.wanted.is_empty() {
            let wants = self.wants.entry(Group::of(&waiter)).or_default();
            for device in &waiter.wanted {
                wants
                    .entry(device.clone())
                    .or_default()
                    .insert(waiter.number);
            }
        }
        if let Some(deadline) = waiter.deadline {
            self.deadlines.insert((deadline, waiter.number));
        }
        self.places.insert(waiter.ticket.clone(), waiter.number);
        self.waiters.insert(waiter.number, waiter);
    }

    pub(super) fn remove(&mut self, ticket: &str) {
        let Some(place) = self.places.remove(ticket) else {
            return;
        };
        let Some(waiter) = self.waiters.remove(&place) else {
            return;
        };

        self.remove_wants(&waiter);
        if let Some(deadline) = waiter.deadline {
            self.deadlines.remove(&(deadline, waiter.number));
        }
    }

    fn remove_wants(&mut self, waiter: &Waiter) {
        let group = Group::of(waiter);
        let Some(wants) = self.wants.get_mut(&group) else {
            return;
        };
        wants.retain(|_, places| {
            places.remove(&waiter.number);
            !places.is_empty()
        });
        if wants.is_empty() {
            self.wants.remove(&group);
        }
    }
}
