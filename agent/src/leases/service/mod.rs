//! Joins the ledger to the clock, `/proc` and its files.
//!
//! This file loads the ledger, applies its changes and keeps it current. Each of the files beside
//! it has one kind of request.

mod amend;
mod grant;
mod take_over;

use std::collections::HashSet;
use std::path::PathBuf;

use devagent_catalog::DeviceId;

use crate::base::failure::Result;
use crate::base::process::{self, Process};
use crate::base::time::Moment;
use crate::leases::binding::LayoutCache;
use crate::leases::enforcement::{Enforcement, Enforcer};
use crate::leases::exits::{Depth, ExitWatch};
use crate::leases::heirs::Heirs;
use crate::leases::holdings::{Holdings, SampledProcesses};
use crate::leases::ledger::change::{Change, Outcome};
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::table::Key;
use crate::leases::neighbours::Neighbours;
use crate::leases::published::PublishedInventory;
use crate::leases::store::Store;
use crate::protocol::events::Event;
use crate::protocol::leases::{Grant, LeaseState};

pub struct LeaseService {
    pub published: PublishedInventory,
    pub store: Store,
    pub exits: ExitWatch,
    /// Counts the changes of the ledger.
    pub revision: u64,
    /// Counts the changes that may let a waiter in.
    pub queue_generation: u64,
    /// What has happened since these events were last taken.
    pub events: Vec<Event>,
    pub sampled: SampledProcesses,
    pub layout: LayoutCache,
    /// Only an agent has an enforcer.
    pub enforcer: Option<Enforcer>,
    enforcement: Enforcement,
    /// The ledger is empty until it is loaded.
    ledger: Ledger,
    is_loaded: bool,
    neighbours: Neighbours,
    /// The ids of the leases that were the answer to more than one try.
    repeated: HashSet<String>,
}

pub struct Granted {
    pub grant: Grant,
    /// The id of the lease, if this answer is the first to name it.
    pub new_lease: Option<String>,
    /// The devices that the grant has added to the ledger, reservations included.
    pub new_devices: Vec<DeviceId>,
    /// The grant counts as a turn of its user's.
    pub is_turn: bool,
}

/// Whether a lease that is bound to this process ends with a program of its user, as under `run`.
fn is_users_own(process: Option<Process>, uid: u32) -> bool {
    process.is_some_and(|process| process::uids(process.pid).contains(&uid))
}

impl LeaseService {
    pub fn new(published: PublishedInventory, store: Store, exits: ExitWatch) -> Self {
        Self {
            published,
            store,
            exits,
            revision: 0,
            queue_generation: 0,
            events: Vec::new(),
            sampled: SampledProcesses::new(),
            layout: LayoutCache::default(),
            enforcer: None,
            enforcement: Enforcement::default(),
            ledger: Ledger::default(),
            is_loaded: false,
            neighbours: Neighbours::default(),
            repeated: HashSet::new(),
        }
    }

    /// The ledger as it was last seen.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn neighbours(&self) -> &Neighbours {
        &self.neighbours
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded
    }

    /// Reads the files on first use, and again for as long as that fails.
    pub fn load(&mut self) -> Result<()> {
        if self.is_loaded {
            return Ok(());
        }

        let (ledger, events) = self.store.load()?;
        for process in ledger.current().filter_map(|lease| lease.process) {
            self.exits.add(process);
        }
        self.ledger = ledger;
        self.is_loaded = true;
        self.revision += 1;
        self.events.extend(events);
        Ok(())
    }

    /// Goes on with no lease, for a user who has no ledger and takes none now.
    pub fn start_empty(&mut self) {
        self.is_loaded = true;
    }

    /// Gives up a ledger that cannot be read. Returns the names under which its files are kept.
    pub fn recover(&mut self) -> Result<Vec<PathBuf>> {
        if self.load().is_ok() {
            return Ok(Vec::new());
        }

        let kept = self.store.abandon()?;
        self.load()?;
        self.enforce();
        Ok(kept)
    }

    /// Follows up on what the ledger has already done, which stays in force whether or not it can
    /// be saved. Returns whether anything has changed.
    fn commit(&mut self, outcome: Outcome) -> bool {
        self.events.extend(outcome.events);
        if outcome.changes.is_empty() {
            return false;
        }

        self.store
            .save_or_defer(&self.neighbours.own_changes(&outcome.changes));
        self.track(&outcome.changes);
        if !outcome.only_enqueued {
            self.queue_generation += 1;
        }
        self.enforce();
        true
    }

    /// Makes changes that take effect only if they can be saved.
    fn save_and_apply(&mut self, changes: Vec<Change>) -> Result<()> {
        self.store.save(&changes)?;
        self.track(&changes);
        for change in changes {
            self.ledger.apply(change);
        }
        Ok(())
    }

    /// Watches new holders for their exit, and counts the revision.
    fn track(&mut self, changes: &[Change]) {
        for change in changes {
            match change {
                Change::Lease(_, Some(lease)) if lease.role != LeaseState::Ended => {
                    if let Some(process) = lease.process {
                        self.exits.add(process);
                    }
                }
                Change::Lease(id, None) => {
                    self.repeated.remove(id);
                }
                _ => {}
            }
        }
        if !changes.is_empty() {
            self.revision += 1;
        }
    }

    /// Has the kernel follow the ledger. Returns false if it should and does not.
    pub fn enforce(&mut self) -> bool {
        match &mut self.enforcer {
            Some(enforcer) if self.is_loaded => {
                self.enforcement
                    .update(enforcer, &self.ledger, &self.published)
            }
            _ => true,
        }
    }

    /// Ends the leases whose time or process is over. Returns whether there were any.
    pub fn refresh(&mut self, depth: Depth) -> Result<bool> {
        self.load()?;
        let exited = self.exits.take_exited(depth);
        let heirs = Heirs::new(&self.published.inventory);
        let outcome = self
            .ledger
            .reap(Moment::now(), &exited, &|lease| heirs.of(lease));
        Ok(self.commit(outcome))
    }

    /// Whether [`Self::refresh`] on a newly loaded ledger would end something. If so, this service
    /// has consumed those exits and is of no further use.
    pub fn is_outdated(&mut self) -> bool {
        let has_expiry = self
            .ledger
            .next_deadline()
            .is_some_and(|deadline| deadline <= Moment::now().uptime);
        has_expiry || !self.exits.take_exited(Depth::Thorough).is_empty()
    }

    /// Stops watching the processes that hold nothing any more.
    pub fn forget_former_holders(&mut self) {
        self.exits
            .retain(|process| self.ledger.leases.count(&Key::Process(process)) > 0);
    }

    /// A copy for readers, with every holder checked for life.
    pub fn holdings(&mut self) -> Holdings {
        if let Err(failure) = self.refresh(Depth::Thorough) {
            return Holdings::unknown(failure, &self.published);
        }
        Holdings::new(
            self.ledger.current().cloned().collect(),
            self.ledger.waiters_in_turn(),
            &self.published,
            &self.sampled,
        )
    }
}
