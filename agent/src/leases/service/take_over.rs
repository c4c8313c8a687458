//! Brings the leases of another ledger into this one. The agent takes over those that were taken
//! without it. A command with no agent only copies its neighbours' leases while it decides.

use devagent_catalog::text;

use crate::base::failure::{Code, Result};
use crate::base::process::{self, Process};
use crate::base::time::Moment;
use crate::leases::heirs::Heirs;
use crate::leases::ledger::adopt::{Adopted, Adoption, Occasion, ProcessFacts, Transfer};
use crate::leases::ledger::change::Change;
use crate::leases::ledger::decide::LEASES_PER_USER;
use crate::leases::ledger::lease::Lease;
use crate::leases::ledger::state::Ledger;
use crate::leases::neighbours::Home;
use crate::leases::published::PublishedInventory;
use crate::leases::service::{LeaseService, is_users_own};
use crate::protocol::leases::{BatchJob, TakenOver};

/// How many of a user's leases may be bound to processes of another PID namespace. Finding such a
/// process takes a walk of all of `/proc`, at each check.
const MAX_FOREIGN_PROCESSES: usize = 16;
const MAX_WAITERS: usize = 1024;

/// Gives the batch job that a process runs in.
pub type JobOf = fn(u32) -> Option<BatchJob>;

impl LeaseService {
    /// Takes over a user's ledger, for an agent that is starting.
    pub fn take_over_ledger(&mut self, uid: u32, ledger: &Ledger, job_of: JobOf) -> Result<()> {
        self.load()?;
        let published = self.published.clone();
        let adoption = adoption(&published, uid, Occasion::Start);
        self.adopt_leases(&adoption, &ledger.transfers(), job_of);

        for waiter in ledger.queue.from(0).take(MAX_WAITERS) {
            if waiter
                .process
                .is_some_and(|process| process.is_in_own_namespace() && process.is_alive())
            {
                let outcome = self.ledger.adopt_waiter(&adoption, waiter);
                self.commit(outcome);
            }
        }
        Ok(())
    }

    /// This ledger's leases, as records for the agent's [`Self::take_over`].
    pub fn records_to_hand_over(&self) -> Vec<serde_json::Value> {
        self.ledger
            .transfers()
            .iter()
            .map(|transfer| serde_json::json!(transfer))
            .collect()
    }

    /// Takes over the leases that a user sends.
    pub fn take_over(
        &mut self,
        uid: u32,
        records: Vec<serde_json::Value>,
        job_of: JobOf,
    ) -> Result<TakenOver> {
        self.load()?;
        let transfers: Vec<Transfer> = serde_json::from_value(records.into())
            .map_err(|error| Code::Usage.because(format!("bad lease: {error}")))?;

        let published = self.published.clone();
        let adoption = adoption(&published, uid, Occasion::HandOver);
        let warnings = self.adopt_leases(&adoption, &transfers, job_of);
        if let Some(failure) = self.store.write_error() {
            return Err(failure.clone());
        }

        let leases = transfers
            .into_iter()
            .map(|transfer| transfer.lease.id)
            .filter(|id| self.ledger.knows(id))
            .collect();
        Ok(TakenOver { leases, warnings })
    }

    /// Returns a warning for the user about each lease that has lost a device.
    fn adopt_leases(
        &mut self,
        adoption: &Adoption<'_>,
        transfers: &[Transfer],
        job_of: JobOf,
    ) -> Vec<String> {
        let uid = adoption.uid;
        let mut foreign_count = self
            .ledger
            .current()
            .filter(|lease| lease.uid == uid && has_foreign_process(lease))
            .count();

        let mut warnings = Vec::new();
        for transfer in transfers {
            let lease = &transfer.lease;
            if has_foreign_process(lease) {
                foreign_count += 1;
                if foreign_count > MAX_FOREIGN_PROCESSES {
                    continue;
                }
            }
            if self.ledger.knows(&lease.id) || !self.has_holder(lease) {
                continue;
            }

            let facts = process_facts(lease, uid, job_of);
            let Adopted { outcome, lost } = self.ledger.adopt(adoption, transfer, &facts);
            if !outcome.events.is_empty() {
                tracing::info!(
                    "took over lease {} of uid {uid}, which was taken without an agent",
                    lease.id
                );
            }
            self.commit(outcome);

            if !lost.is_empty() {
                let loss = describe_loss(lease, &lost);
                tracing::warn!("uid {uid}: {}", text::printable(&loss));
                warnings.push(format!("{loss}; end any program of yours that runs there"));
            }
        }
        warnings
    }

    /// Copies a neighbour's leases into this ledger, without saving them.
    pub fn add_neighbour(&mut self, home: Home, ledger: &Ledger) {
        self.neighbours.mark_seen(ledger);
        match home {
            Home::User(uid) => {
                self.add_users_leases(uid, ledger);
                self.neighbours.add_standing(uid, &ledger.standing);
            }
            Home::AbsentAgent => self.add_agents_leases(ledger),
        }
    }

    /// A user's file is that user's word alone. So all of its leases count as that user's, whatever
    /// they say, and the limits for a user apply.
    fn add_users_leases(&mut self, uid: u32, ledger: &Ledger) {
        let mut foreign_count = 0;
        for transfer in ledger.transfers().iter().take(LEASES_PER_USER) {
            if has_foreign_process(&transfer.lease) {
                foreign_count += 1;
                if foreign_count > MAX_FOREIGN_PROCESSES {
                    continue;
                }
            }
            self.add_neighbours_lease(Home::User(uid), uid, transfer);
        }
    }

    fn add_agents_leases(&mut self, ledger: &Ledger) {
        // The agent may have taken over some of this ledger's leases, which are then no longer its.
        for id in ledger.adopted_ids() {
            self.discard(id);
        }

        for transfer in &ledger.transfers() {
            self.add_neighbours_lease(Home::AbsentAgent, transfer.lease.uid, transfer);
        }

        // What the agent has taken over from a user is the agent's to end, though that user's file
        // may still have it.
        for id in ledger.adopted_ids() {
            self.ledger.apply(Change::Adopted(id.clone()));
        }
    }

    fn add_neighbours_lease(&mut self, home: Home, uid: u32, transfer: &Transfer) {
        let lease = &transfer.lease;
        if !self.has_holder(lease) {
            return;
        }

        let adoption = adoption(&self.published, uid, Occasion::ReadOnly);
        let adopted = self
            .ledger
            .adopt(&adoption, transfer, &ProcessFacts::default());
        if adopted.outcome.changes.is_empty() {
            return;
        }
        if let Some(process) = lease.process {
            self.exits.add(process);
        }
        self.neighbours.add_lease(lease.id.clone(), home);
    }

    /// Whether another ledger's lease is still held. If its process has ended, it may have passed
    /// to an heir, which that ledger has yet to find out.
    fn has_holder(&self, lease: &Lease) -> bool {
        if lease.process.is_none_or(Process::is_alive) {
            return true;
        }

        // Only root can read another user's environment, and only a container shows without that.
        let own_uid = process::own_uid();
        let can_find_heir = lease.follows_container || own_uid == 0 || own_uid == lease.uid;
        can_find_heir && Heirs::new(&self.published.inventory).of(lease).is_some()
    }
}

fn adoption(published: &PublishedInventory, uid: u32, occasion: Occasion) -> Adoption<'_> {
    Adoption {
        uid,
        inventory: &published.inventory,
        occupancy: &published.occupancy,
        owners: &published.sightings.owners,
        policy: &published.policy,
        now: Moment::now(),
        occasion,
    }
}

fn has_foreign_process(lease: &Lease) -> bool {
    lease
        .process
        .is_some_and(|process| !process.is_in_own_namespace())
}

fn process_facts(lease: &Lease, uid: u32, job_of: JobOf) -> ProcessFacts {
    if has_foreign_process(lease) {
        return ProcessFacts {
            job: None,
            is_own: true,
        };
    }
    ProcessFacts {
        job: lease.process.and_then(|process| job_of(process.pid)),
        is_own: lease.follows_container || is_users_own(lease.process, uid),
    }
}

fn describe_loss(lease: &Lease, lost: &[String]) -> String {
    format!(
        "lease {} was taken without the agent, and has lost {} to another holder",
        lease.id,
        text::folded(lost.iter().map(String::as_str))
    )
}
