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

/// All that another request needs to know of one hold. A thousand like leases have one claim on each of their devices.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claim {
    pub hold: Hold,
    pub sharing: Sharing,
    pub memory_bytes: Option<u64>,
    pub is_joined: bool,
    pub taken_in: TakenIn,
}

/// Leases, by their numbers.
pub(super) type Numbers = BTreeSet<u64>;

#[derive(Debug, Default)]
pub struct LeaseTable {
    leases: BTreeMap<u64, Arc<Lease>>,
    index: HashMap<Key, Numbers>,
    /// By the parent of the leases that make them.
    claims: HashMap<Option<String>, BTreeMap<Claim, Numbers>>,
    deadlines: BTreeSet<(Duration, u64)>,
}

fn keys(lease: &Lease) -> Vec<Key> {
    let mut keys = vec![Key::Id(lease.id.clone()), Key::User(lease.uid)];
    keys.extend(lease.parent.clone().map(Key::Parent));
    keys.extend(lease.sharing.is_shared().then_some(Key::Shared));
    if lease.role != LeaseState::Ended {
        keys.extend(lease.token.clone().map(|token| Key::Token(lease.uid, token)));
        keys.extend(lease.seat.as_ref().map(|seat| Key::Gang(seat.gang.clone())));
        keys.extend(lease.process.map(Key::Process));
        keys.extend(lease.holds.iter().map(|hold| Key::Device(hold.device.clone())));
    }
    keys
}

fn claims(lease: &Lease) -> impl Iterator<Item = Claim> {
    lease.holds.iter().chain(&lease.contested).map(|hold| Claim {
        hold: hold.clone(),
        sharing: lease.sharing,
        memory_bytes: lease.memory_bytes,
        is_joined: lease.role == LeaseState::Joined,
        taken_in: lease.taken_in.for_claim(),
    })
}

/// Returns whether no number is left.
fn take_out(numbers: Option<&mut Numbers>, number: u64) -> bool {
    numbers.is_some_and(|numbers| numbers.remove(&number) && numbers.is_empty())
}

impl LeaseTable {
    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Lease>> {
        self.leases.values()
    }

    pub fn get(&self, id: &str) -> Option<&Arc<Lease>> {
        self.with(&Key::Id(id.to_owned())).next()
    }

    /// Oldest first.
    pub fn with<'a>(&'a self, key: &Key) -> impl DoubleEndedIterator<Item = &'a Arc<Lease>> + use<'a> {
        self.index.get(key).into_iter().flat_map(|numbers| self.numbered(numbers))
    }

    pub fn count(&self, key: &Key) -> usize {
        self.index.get(key).map_or(0, Numbers::len)
    }

    pub(super) fn numbered<'a>(&'a self, numbers: &'a Numbers) -> impl DoubleEndedIterator<Item = &'a Arc<Lease>> {
        numbers.iter().filter_map(|number| self.leases.get(number))
    }

    /// A lease, its parent, and so on. A child is always younger than its parent.
    pub(super) fn lineage<'a>(&'a self, id: Option<&str>) -> impl Iterator<Item = &'a Arc<Lease>> + use<'a> {
        std::iter::successors(id.and_then(|id| self.get(id)), |lease| {
            self.get(lease.parent.as_ref()?).filter(|parent| parent.number < lease.number)
        })
    }

    pub(super) fn claims_by_parent(&self) -> &HashMap<Option<String>, BTreeMap<Claim, Numbers>> {
        &self.claims
    }

    pub(super) fn next_number(&self) -> u64 {
        self.leases.last_key_value().map_or(0, |(number, _)| number + 1)
    }

    /// The lease whose time is up first, with that uptime.
    pub(super) fn first_deadline(&self) -> Option<(Duration, &Arc<Lease>)> {
        let (deadline, number) = self.deadlines.first()?;
        Some((*deadline, self.leases.get(number)?))
    }

    pub(super) fn insert(&mut self, mut lease: Arc<Lease>) {
        // An edited file must not make one lease hide another.
        if self.leases.contains_key(&lease.number) {
            Arc::make_mut(&mut lease).number = self.next_number();
        }
        for key in keys(&lease) {
            self.index.entry(key).or_default().insert(lease.number);
        }
        for claim in claims(&lease) {
            self.claims.entry(lease.parent.clone()).or_default().entry(claim).or_default().insert(lease.number);
        }
        if let Some(deadline) = lease.next_deadline().filter(|_| lease.role != LeaseState::Ended) {
            self.deadlines.insert((deadline, lease.number));
        }
        self.leases.insert(lease.number, lease);
    }

    pub(super) fn remove(&mut self, id: &str) {
        let Some(lease) = self.get(id).cloned() else { return };
        for key in keys(&lease) {
            if take_out(self.index.get_mut(&key), lease.number) {
                self.index.remove(&key);
            }
        }
        if let Some(siblings) = self.claims.get_mut(&lease.parent) {
            for claim in claims(&lease) {
                if take_out(siblings.get_mut(&claim), lease.number) {
                    siblings.remove(&claim);
                }
            }
            if siblings.is_empty() {
                self.claims.remove(&lease.parent);
            }
        }
        if let Some(deadline) = lease.next_deadline() {
            self.deadlines.remove(&(deadline, lease.number));
        }
        self.leases.remove(&lease.number);
    }

    #[cfg(test)]
    pub(super) fn is_bare(&self) -> bool {
        self.leases.is_empty() && self.index.is_empty() && self.claims.is_empty() && self.deadlines.is_empty()
    }
}
