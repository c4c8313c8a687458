//! The steps in which the ledger changes. Only these steps are saved, so a grant costs the same
//! however many leases there are.

use std::sync::Arc;

use devagent_catalog::DeviceId;

use crate::leases::ledger::lease::{Gang, Lease, Waiter};
use crate::leases::ledger::standing::Standing;
use crate::protocol::events::Event;

/// Sets one record of the ledger. `None` removes it.
#[derive(Clone, Debug)]
pub enum Change {
    Lease(String, Option<Arc<Lease>>),
    Waiter(String, Option<Arc<Waiter>>),
    Gang(String, Option<Gang>),
    /// The local ranks of a gang that have had their share.
    Served(String, Option<Vec<u32>>),
    /// The devices that shared leases were given, the latest last.
    Turns(Vec<DeviceId>),
    /// The users who have had a turn, the latest last.
    Users(Vec<u32>),
    Standing(Standing),
    /// This lease or ticket was taken over from a user's own ledger.
    Adopted(String),
}

impl Change {
    pub(super) fn lease(lease: Lease) -> Self {
        Self::Lease(lease.id.clone(), Some(Arc::new(lease)))
    }

    pub(super) fn waiter(waiter: Waiter) -> Self {
        Self::Waiter(waiter.ticket.clone(), Some(Arc::new(waiter)))
    }
}

/// What a step has done to the ledger: the changes to save, and the events to publish.
#[derive(Debug, Default)]
#[must_use]
pub struct Outcome {
    pub changes: Vec<Change>,
    pub events: Vec<Event>,
    /// A new request has joined the queue. That frees no device, so the other waiters
    /// need not be tried again.
    pub only_enqueued: bool,
}
