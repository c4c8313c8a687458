//! Reads and changes the user's own ledger, with the leases of its neighbours in view.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use devagent_catalog::DeviceId;
use itertools::Itertools;
use rustix::process::Uid;

use crate::base::failure::{Code, Result};
use crate::base::process;
use crate::client::local::{Answer, Local, presence};
use crate::client::notice::Notice;
use crate::client::other_users::OtherUsers;
use crate::client::own_ledger;
use crate::leases::binding::LayoutCache;
use crate::leases::credentials::Credentials;
use crate::leases::exits::ExitWatch;
use crate::leases::holdings::{Holdings, SampledProcesses};
use crate::leases::ledger::request::Caller;
use crate::leases::neighbours::Home;
use crate::leases::service::LeaseService;
use crate::leases::store::Store;
use crate::protocol::leases::LeaseRequest;

/// How often a request is tried while other users keep choosing the same devices at the same
/// moment.
const MAX_TRIES: u32 = 40;
/// The pause before another try is up to this, times the number of tries so far.
const BACK_OFF: Duration = Duration::from_millis(4);
/// Up to this many waiters, each is checked for life at every request. In a longer queue, only
/// those in front are.
const SHORT_QUEUE: usize = 32;

/// The user's ledger while this command has its lock.
pub(super) struct LockedLedger {
    pub service: LeaseService,
    /// A grant has yet to be counted in the user's standing.
    has_had_turn: bool,
    _lock: File,
}

impl LockedLedger {
    pub fn publish_standing(&mut self) {
        let has_had_turn = std::mem::take(&mut self.has_had_turn);
        self.service
            .publish_standing(process::own_uid(), has_had_turn);
    }

    /// Returns the service as it was left, or the failure of its last write.
    pub fn unlock(mut self) -> Result<LeaseService> {
        self.publish_standing();
        if let Some(failure) = self.service.store.write_error() {
            return Err(failure.clone());
        }
        Ok(self.service)
    }
}

impl Local {
    /// Who holds what. `sampled` are the processes that readings have found.
    pub fn holdings(&self, sampled: SampledProcesses) -> Holdings {
        match self.read_ledger() {
            Ok(mut service) => {
                service.sampled = sampled;
                service.holdings()
            }
            Err(failure) => Holdings::unknown(failure, &self.published),
        }
    }

    /// Answers a request that takes no place in the queue.
    pub(in crate::client) fn lease(
        &self,
        request: &LeaseRequest,
        caller: &Caller,
    ) -> Result<Answer> {
        if request.dry_run {
            let granted = self.read_ledger()?.lease(request, caller, None)?;
            return match self.new_agent() {
                Some(socket) => Ok(Answer::AskAgent(socket)),
                None => Ok(Answer::Granted(Box::new(granted.grant))),
            };
        }

        for tries in 1..=MAX_TRIES {
            let mut ledger = self.lock_ledger()?;
            let answer = self.try_lease(&mut ledger, request, caller, None);
            ledger.unlock()?;

            match answer? {
                Answer::Overtaken => back_off(tries),
                answer => return Ok(answer),
            }
        }
        Ok(Answer::Overtaken)
    }

    /// Takes a lease, and gives it back at once if an agent or another user may not have seen it.
    ///
    /// A starting agent announces itself before it reads the users' ledgers. So either it finds
    /// this lease, or it is found here. If both, the request's token gets the same lease from it.
    /// The ledger must be locked throughout, or another command could hand the lease to an agent
    /// that has given its devices away meanwhile.
    pub(super) fn try_lease(
        &self,
        ledger: &mut LockedLedger,
        request: &LeaseRequest,
        caller: &Caller,
        ticket: Option<&str>,
    ) -> Result<Answer> {
        let service = &mut ledger.service;
        let granted = service.lease(request, caller, ticket)?;
        let Some(id) = &granted.grant.lease else {
            return Ok(Answer::Granted(Box::new(granted.grant)));
        };

        if let Some(socket) = self.new_agent() {
            service.discard(id);
            return Ok(Answer::AskAgent(socket));
        }
        if let Some(failure) = service.store.copy_error().cloned() {
            service.discard(id);
            return Err(
                Code::Failed.because(format!("other users would not see the lease: {failure}"))
            );
        }
        if self.is_overtaken(service, &granted.new_devices) {
            service.discard(id);
            return Ok(Answer::Overtaken);
        }
        ledger.has_had_turn = granted.is_turn;
        Ok(Answer::Granted(Box::new(granted.grant)))
    }

    /// Whether another user has taken one of these devices since this command read that user's
    /// file.
    fn is_overtaken(&self, service: &LeaseService, devices: &[DeviceId]) -> bool {
        let inventory = &self.published.inventory;
        let dedicated: HashSet<&DeviceId> = devices
            .iter()
            .filter(|id| {
                inventory
                    .device(id)
                    .is_some_and(|device| device.policy.dedicated)
            })
            .collect();

        OtherUsers::find(&self.machine)
            .ledgers()
            .any(|(_, ledger)| service.neighbours().has_new_lease_on(&ledger, &dedicated))
    }

    pub fn renew(&self, id: &str, ttl_seconds: f64) -> Result<()> {
        let mut ledger = self.lock_ledger()?;
        let result = ledger.service.renew(Credentials::own(), id, ttl_seconds);
        let service = ledger.unlock()?;
        result?;

        match service.store.copy_error() {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    /// Ends a lease, or the wait that has this id.
    pub fn release(&self, id: &str) -> Result<()> {
        if process::own_uid() == 0 {
            self.become_user_of(id)?;
        }

        let mut ledger = self.lock_ledger()?;
        let result = ledger.service.release(Credentials::own(), id);
        let service = ledger.unlock()?;
        result?;

        if let Some(failure) = service.store.copy_error() {
            (self.notify)(Notice::Warning(format!(
                "other users still take its devices to be held: {failure}"
            )));
        }
        presence::remove(&self.folder()?, id);
        Ok(())
    }

    /// Root ends another user's lease as that user, since it is that user's files that change.
    fn become_user_of(&self, id: &str) -> Result<()> {
        let Some(Home::User(uid)) = self.read_ledger()?.neighbours().home_of(id) else {
            return Ok(());
        };
        let uid = Uid::from_raw(uid);
        rustix::thread::set_thread_res_uid(uid, uid, uid).map_err(|error| {
            Code::Failed.because(format!("cannot act as the user of lease {id}: {error}"))
        })
    }

    /// The folder of the user's ledger, which is made if need be.
    pub(super) fn folder(&self) -> Result<PathBuf> {
        own_ledger::make_folder(&self.machine.key)
    }

    /// A service that saves nothing. It leaves no folder behind for a user who has never taken a
    /// lease.
    fn read_ledger(&self) -> Result<LeaseService> {
        let folder = match own_ledger::find_folder(&self.machine.key) {
            Ok(folder) => folder,
            Err(failure) => {
                (self.notify)(Notice::Warning(failure.message));
                None
            }
        };

        let store = own_ledger::store(folder.as_deref().unwrap_or(Path::new("")), &self.machine);
        let mut service = self.new_service(store.read_only());
        match &folder {
            Some(folder) => {
                service.load()?;
                drop_absent_waiters(&mut service, folder, usize::MAX);
            }
            None => service.start_empty(),
        }
        self.add_neighbours(&mut service)?;
        Ok(service)
    }

    pub(super) fn lock_ledger(&self) -> Result<LockedLedger> {
        let folder = self.folder()?;
        let lock = own_ledger::lock(&folder, self.notify)?;

        let mut service = self.new_service(own_ledger::store(&folder, &self.machine));
        service.load()?;
        drop_absent_waiters(&mut service, &folder, SHORT_QUEUE);
        self.add_neighbours(&mut service)?;
        Ok(LockedLedger {
            service,
            has_had_turn: false,
            _lock: lock,
        })
    }

    fn new_service(&self, store: Store) -> LeaseService {
        let mut service = LeaseService::new(self.published.clone(), store, ExitWatch::default());
        service.layout = LayoutCache::new(self.machine.root.clone());
        service
    }

    /// Has a service reckon with the leases in every other ledger.
    fn add_neighbours(&self, service: &mut LeaseService) -> Result<()> {
        if let Some(agent) = &self.absent_agent {
            service.add_neighbour(Home::AbsentAgent, &agent.ledger()?);
        }
        for (uid, ledger) in OtherUsers::find(&self.machine).ledgers() {
            tracing::debug!("read the leases of uid {uid}");
            service.add_neighbour(Home::User(uid), &ledger);
        }
        Ok(())
    }
}

/// Takes the waiters that have gone out of the queue. Of a queue that is longer than
/// `most_checked`, only the front is checked.
fn drop_absent_waiters(service: &mut LeaseService, folder: &Path, most_checked: usize) {
    loop {
        let queue = &service.ledger().queue;
        let waiters = if queue.len() <= most_checked {
            queue.from(0).collect()
        } else {
            queue.leaders()
        };
        let absent = waiters
            .into_iter()
            .filter(|waiter| !presence::is_present(folder, waiter))
            .map(|waiter| waiter.ticket.clone())
            .collect_vec();
        if absent.is_empty() {
            return;
        }

        for ticket in &absent {
            service.leave_queue(ticket);
        }
    }
}

/// Pauses for a random time, so that two users who have both given way do not meet again.
pub(super) fn back_off(tries: u32) {
    thread::sleep((BACK_OFF * tries).mul_f64(fastrand::f64()));
}
