//! The requests that wait, and the devices that are kept for them. `fairness.rs` has their order.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::DeviceId;
use itertools::Itertools;

use crate::leases::ledger::job::Job;
use crate::leases::ledger::lease::Waiter;

/// A request that later ones have passed this often is overdue, and is passed no more.
pub const MAX_PASSES: u32 = 8;

/// The places of the waiters that want each device, by their user.
pub(super) type Wants = HashMap<DeviceId, HashMap<u32, BTreeSet<u64>>>;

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
    /// The user and the place of each waiter that has been passed [`MAX_PASSES`] times.
    overdue: BTreeSet<(u32, u64)>,
    /// For each user who has been served, a number from 1 that is highest for the latest.
    pub(super) recency: HashMap<u32, usize>,
}

impl Group {
    fn of(waiter: &Waiter) -> Self {
        Self {
            parent: waiter.parent.clone(),
            audience: waiter.audience.clone(),
        }
    }
}

impl Queue {
    /// The waiters in the order in which they came, from this place on.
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

    pub(super) fn at(&self, place: u64) -> Option<&Arc<Waiter>> {
        self.waiters.get(&place)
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

    /// The wants that a request must respect which has this parent and belongs to these audiences.
    pub(super) fn groups(
        &self,
        parent: Option<&String>,
        audiences: impl IntoIterator<Item = Job>,
    ) -> Vec<&Wants> {
        let mut groups = Vec::new();
        for audience in audiences {
            let group = Group {
                parent: parent.cloned(),
                audience,
            };
            groups.extend(self.wants.get(&group));
        }
        groups
    }

    pub(super) fn groups_of(&self, waiter: &Waiter) -> Vec<&Wants> {
        let audiences = [Job::None, waiter.audience.clone()].into_iter().dedup();
        self.groups(waiter.parent.as_ref(), audiences)
    }

    /// Whether a user's request at this place has been passed too often, or a later one of the
    /// user's has, which must not go first.
    pub(super) fn is_overdue(&self, uid: u32, place: u64) -> bool {
        self.overdue
            .range((uid, place)..=(uid, u64::MAX))
            .next()
            .is_some()
    }

    /// 0 for a user who has not been served, and higher for one who was served later.
    pub(super) fn recency_of(&self, uid: u32) -> usize {
        self.recency.get(&uid).copied().unwrap_or(0)
    }

    /// Sets the users who have been served, the latest last.
    pub(super) fn set_served(&mut self, users: Vec<u32>) {
        self.recency = users.into_iter().zip(1..).collect();
    }

    /// Whether a grant can change the order of the waiters.
    pub fn has_several_users(&self) -> bool {
        let by_device = self.wants.values().flat_map(Wants::values);
        !by_device.flat_map(HashMap::keys).all_equal()
    }

    /// The nearest earlier waiter with the same request and limits.
    pub fn previous_identical(&self, waiter: &Waiter) -> Option<&Arc<Waiter>> {
        let mut earlier = self.waiters.range(..waiter.number).map(|(_, other)| other);
        earlier.rfind(|other| other.request_digest == waiter.request_digest)
    }

    /// For each device that a waiter wants, its user's nearest earlier waiter that wants it too.
    pub fn predecessors(&self, waiter: &Waiter) -> Vec<&Arc<Waiter>> {
        let groups = self.groups_of(waiter);
        let mut places = BTreeSet::new();
        for device in &waiter.wanted {
            let nearest = groups
                .iter()
                .filter_map(|wants| wants.get(device)?.get(&waiter.uid))
                .filter_map(|places| places.range(..waiter.number).next_back())
                .max();
            places.extend(nearest);
        }
        places
            .into_iter()
            .filter_map(|place| self.at(place))
            .collect()
    }

    /// The waiters that are their user's first to want some device.
    pub fn leaders(&self) -> Vec<&Arc<Waiter>> {
        let places = self
            .wants
            .values()
            .flat_map(Wants::values)
            .flat_map(HashMap::values)
            .filter_map(BTreeSet::first)
            .sorted()
            .dedup();
        places.filter_map(|place| self.at(*place)).collect()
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
                    .entry(waiter.uid)
                    .or_default()
                    .insert(waiter.number);
            }
        }
        if waiter.passes >= MAX_PASSES {
            self.overdue.insert((waiter.uid, waiter.number));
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
        self.overdue.remove(&(waiter.uid, waiter.number));
        if let Some(deadline) = waiter.deadline {
            self.deadlines.remove(&(deadline, waiter.number));
        }
    }

    fn remove_wants(&mut self, waiter: &Waiter) {
        let group = Group::of(waiter);
        let Some(wants) = self.wants.get_mut(&group) else {
            return;
        };
        wants.retain(|_, users| {
            if let Some(places) = users.get_mut(&waiter.uid) {
                places.remove(&waiter.number);
                if places.is_empty() {
                    users.remove(&waiter.uid);
                }
            }
            !users.is_empty()
        });
        if wants.is_empty() {
            self.wants.remove(&group);
        }
    }
}
