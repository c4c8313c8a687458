//! Counts connections against a limit for each user and one for all. It does no I/O.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::failure::{Code, Failure};
use crate::daemon::account::Account;
use crate::daemon::limits::Limits;

/// Which limit on connections a client came in over. Such a client is still answered, so that it
/// can end what is in its way, but it may not stay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Excess {
    OfUser(usize),
    InAll(usize),
}

impl Excess {
    pub fn refusal(self) -> Failure {
        Code::Limit.because(match self {
            Self::OfUser(limit) => format!("a user may have {limit} connections to the agent"),
            Self::InAll(limit) => format!("the agent takes {limit} connections in all"),
        })
    }

    /// Whether such a client may ask for a lease, and wait this long for it.
    pub fn allows_lease(self, wait: Duration) -> bool {
        match self {
            Self::OfUser(_) => false,
            Self::InAll(_) => wait.is_zero(),
        }
    }
}

/// A connection's place within both limits, which is free again once this is dropped.
pub(super) struct Slot {
    _of_user: OwnedSemaphorePermit,
    _in_all: OwnedSemaphorePermit,
}

struct User {
    connections: Arc<Semaphore>,
    account: Arc<Account>,
}

pub(super) struct Admission {
    limits: Limits,
    connections: Arc<Semaphore>,
    users: HashMap<u32, User>,
}

impl Admission {
    pub fn new(limits: Limits) -> Self {
        let connections = Arc::new(Semaphore::new(limits.connections));
        Self {
            limits,
            connections,
            users: HashMap::new(),
        }
    }

    /// Returns the user's account, which the connection must keep, and its slot if there is one.
    pub fn admit(&mut self, uid: u32) -> (Arc<Account>, Result<Slot, Excess>) {
        // A user is forgotten once no connection, turn or answer refers to its account.
        self.users
            .retain(|_, user| Arc::strong_count(&user.account) > 1);
        let user = self.users.entry(uid).or_insert_with(|| User {
            connections: Arc::new(Semaphore::new(self.limits.connections_per_user)),
            account: Arc::default(),
        });
        let account = user.account.clone();

        let Ok(of_user) = user.connections.clone().try_acquire_owned() else {
            return (
                account,
                Err(Excess::OfUser(self.limits.connections_per_user)),
            );
        };
        let Ok(in_all) = self.connections.clone().try_acquire_owned() else {
            return (account, Err(Excess::InAll(self.limits.connections)));
        };
        (
            account,
            Ok(Slot {
                _of_user: of_user,
                _in_all: in_all,
            }),
        )
    }
}

/// Chooses which excess connection to close: the oldest of the user who has the most of them.
/// `uids` has each one's user, oldest first.
pub(super) fn choose_to_close(uids: &[u32]) -> Option<usize> {
    let counts = uids.iter().counts();
    let most = counts.values().max();
    uids.iter().position(|uid| counts.get(uid) == most)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits {
        connections: 3,
        connections_per_user: 2,
        pidfds: 0,
    };

    fn excess_of(admission: &mut Admission, uid: u32) -> Option<Excess> {
        let (_, slot) = admission.admit(uid);
        slot.err()
    }

    #[test]
    fn a_user_at_its_limit_keeps_no_other_user_out_until_the_agent_is_full() {
        let mut admission = Admission::new(LIMITS);
        let first = admission.admit(1000);
        let _second = admission.admit(1000);
        assert_eq!(excess_of(&mut admission, 1000), Some(Excess::OfUser(2)));
        assert_eq!(excess_of(&mut admission, 1001), None);

        let _third = admission.admit(1001);
        assert_eq!(excess_of(&mut admission, 1001), Some(Excess::InAll(3)));

        drop(first);
        assert_eq!(excess_of(&mut admission, 1001), None);
    }

    #[test]
    fn a_user_has_one_account_for_as_long_as_anything_refers_to_it() {
        let mut admission = Admission::new(LIMITS);
        let (first, _) = admission.admit(1000);
        let (second, _) = admission.admit(1000);
        assert!(Arc::ptr_eq(&first, &second));

        drop((first, second));
        let _other = admission.admit(1001);
        assert!(!admission.users.contains_key(&1000));
    }

    #[test]
    fn only_a_client_that_others_have_crowded_out_gets_a_lease_and_it_may_not_wait() {
        assert!(Excess::InAll(3).allows_lease(Duration::ZERO));
        assert!(!Excess::InAll(3).allows_lease(Duration::from_secs(1)));
        assert!(!Excess::OfUser(2).allows_lease(Duration::ZERO));
    }

    #[test]
    fn a_flood_of_excess_connections_pushes_out_only_its_own() {
        assert_eq!(choose_to_close(&[1, 2, 3, 2, 2]), Some(1));
        assert_eq!(choose_to_close(&[3, 2, 1]), Some(0));
        assert_eq!(choose_to_close(&[]), None);
    }
}
