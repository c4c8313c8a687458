//! The ledger's content, and every way in which a lease ends.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::DeviceId;
use itertools::Itertools;

use crate::base::process::Process;
use crate::base::time::Moment;
use crate::leases::ledger::change::{Change, Outcome};
use crate::leases::ledger::lease::{Gang, Heir, Lease, earliest};
use crate::leases::ledger::queue::Queue;
use crate::leases::ledger::standing::Standing;
use crate::leases::ledger::table::{Key, LeaseTable};
use crate::protocol::events::Event;
use crate::protocol::history::EndCause;
use crate::protocol::leases::LeaseState;

#[derive(Debug, Default)]
pub struct Ledger {
    pub leases: LeaseTable,
    pub queue: Queue,
    pub(super) gangs: HashMap<String, Gang>,
    /// The local ranks of each gang that have had their share.
    pub(super) served: HashMap<String, Vec<u32>>,
    /// The devices that shared leases were given since the node last had no such lease, the latest
    /// last. Devices take turns in this order, or else the first would win every tie.
    pub(super) turns: Vec<DeviceId>,
    /// The leases and tickets that were taken over from users' own ledgers. They are remembered so
    /// that one that has ended is not taken over again.
    pub(super) adopted: HashSet<String>,
    /// What a user's own ledger tells the other users. An agent's ledger has the default.
    pub standing: Standing,
    /// The devices for which a user waits who has another ledger, and whose turn comes before that
    /// of this ledger's user. They are never saved.
    pub yielded: Vec<DeviceId>,
}

impl Ledger {
    pub fn live(&self, id: &str) -> Option<&Arc<Lease>> {
        self.leases.get(id).filter(|lease| lease.is_live())
    }

    /// The leases that have not ended, reservations included.
    pub fn current(&self) -> impl Iterator<Item = &Arc<Lease>> {
        self.leases
            .iter()
            .filter(|lease| lease.role != LeaseState::Ended)
    }

    /// The leases that were taken over from users' own ledgers, whether or not they have ended
    /// since.
    pub fn adopted_ids(&self) -> impl Iterator<Item = &String> {
        self.adopted.iter()
    }

    /// The uptime at which time alone next ends a lease or a wait.
    pub fn next_deadline(&self) -> Option<Duration> {
        earliest(self.leases.next_deadline(), self.queue.next_deadline())
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Lease(id, lease) => {
                self.leases.remove(&id);
                if let Some(lease) = lease {
                    self.leases.insert(lease);
                }
            }
            Change::Waiter(ticket, waiter) => {
                self.queue.remove(&ticket);
                if let Some(waiter) = waiter {
                    self.queue.insert(waiter);
                }
            }
            Change::Gang(key, gang) => set_or_remove(&mut self.gangs, key, gang),
            Change::Served(key, ranks) => set_or_remove(&mut self.served, key, ranks),
            Change::Turns(turns) => self.turns = turns,
            Change::Users(users) => self.queue.set_served(users),
            Change::Standing(standing) => self.standing = standing,
            Change::Adopted(id) => {
                self.adopted.insert(id);
            }
        }
    }

    /// Applies a change, and adds it to those that must be saved.
    pub(super) fn record(&mut self, change: Change, outcome: &mut Outcome) {
        self.apply(change.clone());
        outcome.changes.push(change);
    }

    /// Ends every lease of a ledger that is from an earlier boot.
    pub fn end_by_reboot(self) -> Vec<Event> {
        self.current()
            .map(|lease| Event::LeaseEnded(lease.facts(), EndCause::Rebooted))
            .collect()
    }

    /// The change that gives a lease another deadline. The caller saves the change before applying
    /// it.
    pub fn renewal(lease: &Lease, deadline: Option<Duration>) -> Change {
        Change::lease(Lease {
            deadline,
            ..lease.clone()
        })
    }

    /// Ends one lease, and with it the reservations that only it was keeping.
    pub fn end(&mut self, id: &str, cause: EndCause) -> Outcome {
        let mut outcome = Outcome::default();
        self.end_lease(id, cause, &mut outcome);
        outcome
    }

    /// Ends the leases and waits whose time is up. The leases of the processes that have exited end
    /// too, unless they have an heir.
    pub fn reap(
        &mut self,
        now: Moment,
        exited: &[Process],
        heir_of: &dyn Fn(&Lease) -> Option<Heir>,
    ) -> Outcome {
        let mut outcome = Outcome::default();

        while let Some(lease) = self.leases.first_due(now.uptime).cloned() {
            if lease
                .deadline
                .is_some_and(|deadline| deadline <= now.uptime)
            {
                self.end_lease(&lease.id, EndCause::Expired, &mut outcome);
            } else {
                // The time that the lease's heir had to open a device is up.
                self.pass_to_heir(&lease, heir_of(&lease), now, &mut outcome);
            }
        }

        while let Some(waiter) = self.queue.first_due(now.uptime) {
            self.record(Change::Waiter(waiter.ticket.clone(), None), &mut outcome);
        }

        let orphans = exited
            .iter()
            .flat_map(|process| self.leases.with(&Key::Process(*process)))
            .cloned()
            .collect_vec();
        for lease in orphans {
            self.pass_to_heir(&lease, heir_of(&lease), now, &mut outcome);
        }
        outcome
    }

    /// Binds a lease to its heir. The lease ends if there is no heir, or if the heir is too late to
    /// open a device.
    fn pass_to_heir(
        &mut self,
        lease: &Lease,
        heir: Option<Heir>,
        now: Moment,
        outcome: &mut Outcome,
    ) {
        let Some(heir) = heir else {
            self.end_lease(&lease.id, EndCause::Exited, outcome);
            return;
        };

        // A later heir keeps the deadline of the first, so that a chain of heirs gains no time.
        let open_by = heir.open_by.map(|own| lease.open_by.unwrap_or(own));
        if open_by.is_some_and(|deadline| deadline <= now.uptime) {
            self.end_lease(&lease.id, EndCause::Exited, outcome);
            return;
        }

        let inherited = Lease {
            process: Some(heir.process),
            open_by,
            ..lease.clone()
        };
        self.record(Change::lease(inherited), outcome);
    }

    fn end_lease(&mut self, id: &str, cause: EndCause, outcome: &mut Outcome) {
        let Some(lease) = self.leases.get(id).cloned() else {
            return;
        };
        if lease.role == LeaseState::Ended {
            return;
        }

        outcome.events.push(Event::LeaseEnded(lease.facts(), cause));
        let ended = Lease {
            role: LeaseState::Ended,
            contested: Vec::new(),
            ..Lease::clone(&lease)
        };
        self.keep_for_children(ended, outcome);

        if lease.is_live()
            && let Some(seat) = &lease.seat
        {
            self.end_gang_if_empty(&seat.gang, outcome);
        }

        // The turns are forgotten when the last shared lease ends, so that an idle node answers a
        // request the same way each time.
        if !self.turns.is_empty() && self.leases.count(&Key::Shared) == 0 {
            self.record(Change::Turns(Vec::new()), outcome);
        }
    }

    /// An ended lease keeps only the devices that its children hold, and is removed with the last
    /// child. The same then goes for each of its ended ancestors.
    fn keep_for_children(&mut self, ended: Lease, outcome: &mut Outcome) {
        let mut next = Some(ended);
        while let Some(mut lease) = next {
            next = self.ended_parent_of(&lease.id).cloned();

            if self.leases.count(&Key::Parent(lease.id.clone())) == 0 {
                self.record(Change::Lease(lease.id, None), outcome);
                continue;
            }
            lease
                .holds
                .retain(|hold| self.leases.has_child_on(&lease.id, &hold.device));
            if self
                .leases
                .get(&lease.id)
                .is_some_and(|recorded| **recorded != lease)
            {
                self.record(Change::lease(lease), outcome);
            }
        }
    }

    fn ended_parent_of(&self, id: &str) -> Option<&Lease> {
        let parent = self.leases.lineage(Some(id)).nth(1);
        parent.filter(|parent| parent.role == LeaseState::Ended)
    }

    /// A gang lasts for as long as one of its ranks has a live lease.
    fn end_gang_if_empty(&mut self, gang: &str, outcome: &mut Outcome) {
        let key = Key::Gang(gang.to_owned());
        if self.leases.with(&key).any(|lease| lease.is_live()) {
            return;
        }

        self.record(Change::Gang(gang.to_owned(), None), outcome);
        self.record(Change::Served(gang.to_owned(), None), outcome);

        let reservations = self
            .leases
            .with(&key)
            .filter(|lease| lease.role == LeaseState::Reserved)
            .cloned()
            .collect_vec();
        for reservation in reservations {
            self.end_lease(&reservation.id, EndCause::Unclaimed, outcome);
        }
    }
}

fn set_or_remove<T>(records: &mut HashMap<String, T>, key: String, record: Option<T>) {
    match record {
        Some(record) => records.insert(key, record),
        None => records.remove(&key),
    };
}
