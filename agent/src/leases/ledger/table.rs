//! The leases, with an index for each question that a grant or a release asks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::DeviceId;

use crate::base::process::Process;
use crate::leases::ledger::job::TakenIn;
use crate::leases::ledger::lease::{Hold, Lease, Sharing};
use crate::protocol::leases::LeaseState;

/// Something by which leases are looked up.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Id(String),
    User(u32),
    Token(u32, String),
    Parent(String),
    Gang(String),
    Device(DeviceId),
    Process(Process),
    Shared,
}

/// All that another request needs to know about one hold. Leases that agree in all of this share a
/// claim, so a thousand of them make only one on each of their devices.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claim {
    pub hold: Hold,
    /// How many holders each of the leases counts as.
    pub holders: u32,
    pub sharing: Sharing,
    pub memory_bytes: Option<u64>,
    pub is_joined: bool,
    pub taken_in: TakenIn,
}

impl Claim {
    /// How many holders the leases that make this claim count as.
    pub fn holders_among(&self, leases: &LeaseNumbers) -> u32 {
        let count = u32::try_from(leases.len()).unwrap_or(u32::MAX);
        count.saturating_mul(self.holders)
    }
}

/// A set of leases, each given by its number.
pub(super) type LeaseNumbers = BTreeSet<u64>;

#[derive(Debug, Default)]
pub struct LeaseTable {
    leases: BTreeMap<u64, Arc<Lease>>,
    index: HashMap<Key, LeaseNumbers>,
    /// The claims, grouped by the parent of the leases that make them.
    claims: HashMap<Option<String>, BTreeMap<Claim, LeaseNumbers>>,
    /// The next deadline of each lease that has one, with the lease's number.
    deadlines: BTreeSet<(Duration, u64)>,
    /// The sum of [`Lease::weight`] for each user who has any.
    weights: HashMap<u32, u64>,
}

impl LeaseTable {
    /// All leases, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Lease>> {
        self.leases.values()
    }

    pub fn get(&self, id: &str) -> Option<&Arc<Lease>> {
        self.with(&Key::Id(id.to_owned())).next()
    }

    /// The leases that have this key, oldest first.
    pub fn with<'a>(
        &'a self,
        key: &Key,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<Lease>> + use<'a> {
        static NONE: LeaseNumbers = LeaseNumbers::new();
        self.by_numbers(self.index.get(key).unwrap_or(&NONE))
    }

    pub fn count(&self, key: &Key) -> usize {
        self.index.get(key).map_or(0, LeaseNumbers::len)
    }

    pub(super) fn by_numbers<'a>(
        &'a self,
        numbers: &'a LeaseNumbers,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<Lease>> {
        numbers.iter().filter_map(|number| self.leases.get(number))
    }

    /// The lease that has this id, then its parent, and so on.
    pub(super) fn lineage<'a>(
        &'a self,
        id: Option<&str>,
    ) -> impl Iterator<Item = &'a Lease> + use<'a> {
        let first = id.and_then(|id| self.get(id)).map(Arc::as_ref);
        std::iter::successors(first, |lease| self.parent_of(lease))
    }

    /// A child is always younger than its parent, so a lineage cannot run in a circle.
    fn parent_of(&self, lease: &Lease) -> Option<&Lease> {
        let parent = self.get(lease.parent.as_ref()?)?;
        if parent.number < lease.number {
            Some(parent)
        } else {
            None
        }
    }

    pub(super) fn claims_by_parent(
        &self,
    ) -> &HashMap<Option<String>, BTreeMap<Claim, LeaseNumbers>> {
        &self.claims
    }

    /// Whether some child of the lease `parent` claims this device.
    pub(super) fn has_child_on(&self, parent: &str, device: &DeviceId) -> bool {
        let Some(claims) = self.claims.get(&Some(parent.to_owned())) else {
            return false;
        };
        claims.keys().any(|claim| claim.hold.device == *device)
    }

    /// How much a user holds.
    pub(super) fn weight_of(&self, uid: u32) -> u64 {
        self.weights.get(&uid).copied().unwrap_or(0)
    }

    fn set_weight(&mut self, uid: u32, weight: u64) {
        if weight == 0 {
            self.weights.remove(&uid);
        } else {
            self.weights.insert(uid, weight);
        }
    }

    pub(super) fn next_number(&self) -> u64 {
        self.leases
            .last_key_value()
            .map_or(0, |(number, _)| number + 1)
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// The lease with the earliest deadline, if that deadline has come.
    pub(super) fn first_due(&self, uptime: Duration) -> Option<&Arc<Lease>> {
        let (deadline, number) = self.deadlines.first()?;
        if *deadline > uptime {
            return None;
        }
        self.leases.get(number)
    }

    pub(super) fn insert(&mut self, mut lease: Arc<Lease>) {
        // An edited file must not make one lease hide another.
        if self.leases.contains_key(&lease.number) {
            Arc::make_mut(&mut lease).number = self.next_number();
        }

        for key in keys_of(&lease) {
            self.index.entry(key).or_default().insert(lease.number);
        }
        for claim in claims_of(&lease) {
            let siblings = self.claims.entry(lease.parent.clone()).or_default();
            siblings.entry(claim).or_default().insert(lease.number);
        }
        if lease.role != LeaseState::Ended
            && let Some(deadline) = lease.next_deadline()
        {
            self.deadlines.insert((deadline, lease.number));
        }
        let weight = self.weight_of(lease.uid).saturating_add(lease.weight());
        self.set_weight(lease.uid, weight);
        self.leases.insert(lease.number, lease);
    }

    pub(super) fn remove(&mut self, id: &str) {
        let Some(lease) = self.get(id).cloned() else {
            return;
        };

        self.remove_keys(&lease);
        self.remove_claims(&lease);
        if let Some(deadline) = lease.next_deadline() {
            self.deadlines.remove(&(deadline, lease.number));
        }
        let weight = self.weight_of(lease.uid).saturating_sub(lease.weight());
        self.set_weight(lease.uid, weight);
        self.leases.remove(&lease.number);
    }

    fn remove_keys(&mut self, lease: &Lease) {
        for key in keys_of(lease) {
            let Some(numbers) = self.index.get_mut(&key) else {
                continue;
            };
            numbers.remove(&lease.number);
            if numbers.is_empty() {
                self.index.remove(&key);
            }
        }
    }

    fn remove_claims(&mut self, lease: &Lease) {
        let Some(siblings) = self.claims.get_mut(&lease.parent) else {
            return;
        };
        for claim in claims_of(lease) {
            let Some(numbers) = siblings.get_mut(&claim) else {
                continue;
            };
            numbers.remove(&lease.number);
            if numbers.is_empty() {
                siblings.remove(&claim);
            }
        }
        if siblings.is_empty() {
            self.claims.remove(&lease.parent);
        }
    }

    /// Whether the table has no lease, and nothing is left in any index.
    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.leases.is_empty()
            && self.index.is_empty()
            && self.claims.is_empty()
            && self.deadlines.is_empty()
            && self.weights.is_empty()
    }
}

fn keys_of(lease: &Lease) -> Vec<Key> {
    let mut keys = vec![Key::Id(lease.id.clone()), Key::User(lease.uid)];
    if let Some(parent) = &lease.parent {
        keys.push(Key::Parent(parent.clone()));
    }
    if lease.sharing.is_shared() {
        keys.push(Key::Shared);
    }
    if lease.role == LeaseState::Ended {
        return keys;
    }

    if let Some(token) = &lease.token {
        keys.push(Key::Token(lease.uid, token.clone()));
    }
    if let Some(seat) = &lease.seat {
        keys.push(Key::Gang(seat.gang.clone()));
    }
    if let Some(process) = lease.process {
        keys.push(Key::Process(process));
    }
    for hold in &lease.holds {
        keys.push(Key::Device(hold.device.clone()));
    }
    keys
}

fn claims_of(lease: &Lease) -> impl Iterator<Item = Claim> {
    lease.claimed_holds().map(|hold| Claim {
        hold: hold.clone(),
        holders: lease.holders_on(&hold.device),
        sharing: lease.sharing,
        memory_bytes: lease.memory_bytes,
        is_joined: lease.role == LeaseState::Joined,
        taken_in: lease.taken_in.for_claim(),
    })
}
