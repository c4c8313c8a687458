//! The leases that a command with no agent must reckon with beside its user's own: those of the
//! other users, and those that an agent left when it went away. They are in the command's ledger
//! while it decides, and are never saved.

use std::collections::{HashMap, HashSet};

use devagent_catalog::DeviceId;

use crate::leases::ledger::change::Change;
use crate::leases::ledger::standing::Standing;
use crate::leases::ledger::state::Ledger;

/// Whose ledger a neighbour's lease is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Home {
    User(u32),
    AbsentAgent,
}

#[derive(Default)]
pub struct Neighbours {
    /// The home of each lease that has been copied from a neighbour's ledger, by its id.
    homes: HashMap<String, Home>,
    /// The ids of all leases that those ledgers had when they were read, copied or not.
    seen: HashSet<String>,
    /// Each other user's standing, with only the waiters that still run.
    pub(super) standings: Vec<(u32, Standing)>,
}

impl Neighbours {
    pub(super) fn mark_seen(&mut self, ledger: &Ledger) {
        self.seen
            .extend(ledger.current().map(|lease| lease.id.clone()));
    }

    pub(super) fn add_lease(&mut self, id: String, home: Home) {
        self.homes.insert(id, home);
    }

    pub(super) fn add_standing(&mut self, uid: u32, standing: &Standing) {
        let mut standing = standing.clone().within_limits();
        standing
            .leaders
            .retain(|leader| leader.process.is_running());
        self.standings.push((uid, standing));
    }

    /// Whether one of the other users' waiters has ended or been suspended since it was read.
    pub fn has_lost_waiter(&self) -> bool {
        let mut leaders = self
            .standings
            .iter()
            .flat_map(|(_, standing)| &standing.leaders);
        leaders.any(|leader| !leader.process.is_running())
    }

    /// Who keeps a lease, if it is a neighbour's.
    pub fn home_of(&self, id: &str) -> Option<Home> {
        self.homes.get(id).copied()
    }

    /// The changes among these that are not to a neighbour's lease.
    pub(super) fn own_changes(&self, changes: &[Change]) -> Vec<Change> {
        changes
            .iter()
            .filter(|change| !matches!(change, Change::Lease(id, _) if self.homes.contains_key(id)))
            .cloned()
            .collect()
    }

    /// Whether a neighbour's ledger has got a lease on one of these devices since it was first
    /// read.
    pub fn has_new_lease_on(&self, ledger: &Ledger, devices: &HashSet<&DeviceId>) -> bool {
        ledger
            .current()
            .filter(|lease| !self.seen.contains(&lease.id))
            .flat_map(|lease| &lease.holds)
            .any(|hold| devices.contains(&hold.device))
    }
}
