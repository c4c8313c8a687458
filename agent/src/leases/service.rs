//! Joins the ledger to the clock, `/proc` and its files.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use devagent_catalog::DeviceId;
use devagent_catalog::text;
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::id::new_id;
use crate::base::process::{self, Process};
use crate::base::time::Moment;
use crate::base::users;
use crate::leases::binding::{self, LayoutCache};
use crate::leases::check::check_ttl;
use crate::leases::credentials::Credentials;
use crate::leases::enforcement::{self, AllowedUsers, Enforcer};
use crate::leases::exits::{Depth, ExitWatch};
use crate::leases::grant;
use crate::leases::heirs::Heirs;
use crate::leases::holdings::{Holdings, SampledProcesses, no_such_lease};
use crate::leases::ledger::change::{Change, Outcome};
use crate::leases::ledger::lease::{Lease, Sharing};
use crate::leases::ledger::request::{Caller, Decision, RequestContext};
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::table::Key;
use crate::leases::published::PublishedInventory;
use crate::leases::store::Store;
use crate::protocol::events::Event;
use crate::protocol::history::EndCause;
use crate::protocol::leases::{Grant, LeaseRequest, LeaseState};
use crate::protocol::limits::seconds;

/// How many of a device's leases a grant lists, so that its size does not grow with their number.
const LEASES_IN_A_GRANT: usize = 16;

pub struct LeaseService {
    pub published: PublishedInventory,
    pub store: Store,
    pub exits: ExitWatch,
    /// Empty until it is loaded.
    pub(super) ledger: Ledger,
    is_loaded: bool,
    /// Those of its leases that are another ledger's.
    pub(super) neighbours: HashMap<String, Home>,
    /// Every lease that those other ledgers had, ended or not.
    pub(super) glanced: HashSet<String>,
    /// The devices that the last grant has added to the ledger, reservations included.
    pub newly_held: Vec<DeviceId>,
    /// The leases that were the answer to more than one try.
    repeated: HashSet<String>,
    /// Counts the changes of the ledger.
    pub revision: u64,
    /// Counts those of them that may let a waiter in.
    pub queue_generation: u64,
    /// What has happened since these were last taken.
    pub events: Vec<Event>,
    /// The processes that the last samples found on each device.
    pub sampled: SampledProcesses,
    pub layout: LayoutCache,
    /// Only an agent has one.
    pub enforcer: Option<Enforcer>,
    /// What is in force. It is empty where leases are not enforced.
    allowed_users: AllowedUsers,
}

/// Whose ledger a lease is in, if not this one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Home {
    User(u32),
    AbsentAgent,
}

pub struct Granted {
    pub grant: Grant,
    /// The lease, if this answer is the first to tell of it.
    pub new_lease: Option<String>,
}

/// Whether a lease that is bound to this process ends with a program of its user, as under `run`.
pub(super) fn is_users_own(process: Option<Process>, uid: u32) -> bool {
    process.is_some_and(|process| process::uids(process.pid).contains(&uid))
}

impl LeaseService {
    pub fn new(published: PublishedInventory, store: Store, exits: ExitWatch) -> Self {
        Self {
            published,
            store,
            exits,
            ledger: Ledger::default(),
            is_loaded: false,
            neighbours: HashMap::new(),
            glanced: HashSet::new(),
            newly_held: Vec::new(),
            repeated: HashSet::new(),
            revision: 0,
            queue_generation: 0,
            events: Vec::new(),
            sampled: SampledProcesses::new(),
            layout: LayoutCache::default(),
            enforcer: None,
            allowed_users: AllowedUsers::new(),
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded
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

    /// The ledger as it was last seen.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Reads the files on first use, and again for as long as that fails.
    pub fn load(&mut self) -> Result<()> {
        if !self.is_loaded {
            let (ledger, events) = self.store.load()?;
            ledger.current().filter_map(|lease| lease.process).for_each(|process| self.exits.add(process));
            self.ledger = ledger;
            self.is_loaded = true;
            self.revision += 1;
            self.events.extend(events);
        }
        Ok(())
    }

    /// Takes a step that is in force whether or not it can be saved. Returns whether it changed anything.
    pub(super) fn step(&mut self, step: impl FnOnce(&mut Ledger) -> Outcome) -> bool {
        let Outcome { changes, events, only_queues } = step(&mut self.ledger);
        let is_own = |change: &&Change| !matches!(change, Change::Lease(id, _) if self.neighbours.contains_key(id));
        self.store.save_or_defer(&changes.iter().filter(is_own).cloned().collect_vec());
        self.follow(&changes);
        self.events.extend(events);
        if !changes.is_empty() && !only_queues {
            self.queue_generation += 1;
        }
        if !changes.is_empty() {
            self.enforce();
        }
        !changes.is_empty()
    }

    /// Has the kernel follow the ledger. Returns false if it should and does not.
    pub fn enforce(&mut self) -> bool {
        let Some(enforcer) = self.enforcer.as_mut().filter(|_| self.is_loaded) else { return true };
        let is_wanted = self.published.policy.enforce;
        let allowed_users = if is_wanted {
            enforcement::allowed_users(&self.ledger, &self.published.inventory)
        } else {
            AllowedUsers::new()
        };
        let is_in_force = enforcer(&self.published, &allowed_users);
        self.allowed_users = if is_in_force { allowed_users } else { AllowedUsers::new() };
        is_in_force == is_wanted
    }

    /// The devices that a user will not be able to open once it has this lease.
    fn closed_to(&self, decision: &Decision) -> Vec<DeviceId> {
        let lease = &decision.lease;
        let is_exempt = lease.uid == 0 || self.published.policy.exempt_uids.contains(&lease.uid);
        let is_granted =
            |id: &DeviceId| lease.holds.iter().chain(decision.shares.iter().flatten()).any(|hold| hold.device == *id);
        let closed =
            self.allowed_users.iter().filter(|(id, uids)| !is_exempt && !uids.contains(&lease.uid) && !is_granted(id));
        closed.map(|(id, _)| id.clone()).collect()
    }

    fn follow(&mut self, changes: &[Change]) {
        for change in changes {
            match change {
                Change::Lease(_, Some(lease)) if lease.role != LeaseState::Ended => {
                    lease.process.into_iter().for_each(|process| self.exits.add(process))
                }
                Change::Lease(id, None) => drop(self.repeated.remove(id)),
                _ => {}
            }
        }
        self.revision += u64::from(!changes.is_empty());
    }

    /// Ends the leases whose time or process is over. Returns whether there were any.
    pub fn refresh(&mut self, depth: Depth) -> Result<bool> {
        self.load()?;
        let exited = self.exits.take_exited(depth);
        let inventory = self.published.inventory.clone();
        let heirs = Heirs::new(&inventory);
        Ok(self.step(|ledger| ledger.reap(Moment::now(), &exited, &|lease| heirs.of(lease))))
    }

    /// Whether another ledger's lease, whose process has ended, lives on.
    pub(super) fn has_heir(&self, lease: &Lease) -> bool {
        // Only root can read another user's environment, and only a container shows without that.
        let may_be_found = lease.follows_container || [0, lease.uid].contains(&process::own_uid());
        may_be_found && Heirs::new(&self.published.inventory).of(lease).is_some()
    }

    /// Whether [`Self::refresh`] on a newly loaded ledger would end something. This one is then of no further use.
    pub fn has_news(&mut self) -> bool {
        self.ledger.next_deadline().is_some_and(|deadline| deadline <= Moment::now().uptime)
            || !self.exits.take_exited(Depth::Thorough).is_empty()
    }

    /// Stops watching the processes that hold nothing any more.
    pub fn forget_former_holders(&mut self) {
        self.exits.retain(|process| self.ledger.leases.count(&Key::Process(process)) > 0);
    }

    /// A copy for readers, with every holder checked for life.
    pub fn holdings(&mut self) -> Holdings {
        if let Err(failure) = self.refresh(Depth::Thorough) {
            return Holdings::unknown(failure, &self.published);
        }
        Holdings::new(
            self.ledger.current().cloned().collect(),
            self.ledger.queue.from(0).cloned().collect(),
            &self.published,
            &self.sampled,
        )
    }

    /// Grants a request or refuses it. A busy one with a ticket keeps its place in the queue.
    pub fn lease(&mut self, request: &LeaseRequest, caller: &Caller, ticket: Option<&str>) -> Result<Granted> {
        self.refresh(Depth::Quick)?;
        let published = self.published.clone();
        if let Some(damage) = &published.sightings.damage {
            return Err(Code::Failed.because(damage));
        }
        let uid = caller.uid;
        if ticket.and_then(|ticket| self.ledger.queue.get(ticket)).is_some_and(|waiter| waiter.uid != uid) {
            return Err(Code::Usage.because("this token stands for another user's place in the queue; choose another"));
        }
        let wanted_ttl = seconds("ttl_seconds", request.ttl_seconds)?;
        let is_unbound =
            published.policy.max_ttl.is_some() && !request.count_fits && !is_users_own(caller.process, uid);
        let context = RequestContext {
            inventory: &published.inventory,
            occupancy: &published.occupancy,
            policy: &published.policy,
            request,
            caller,
            newest_pid: caller.process.and_then(|_| process::newest()),
            sharing: Sharing::of(request),
            ttl: if is_unbound { published.policy.unbound_ttl(wanted_ttl)? } else { wanted_ttl },
            ticket,
            now: Moment::now(),
            new_id: &new_id,
            is_running: &|pid| published.is_running(pid),
            user_name: &users::name,
        };
        let mut answer = self.ledger.decide(&context);
        // No request is refused for the sake of a holder that has exited.
        if answer.is_err() && self.exits.is_sampled() && self.refresh(Depth::Thorough)? {
            answer = self.ledger.decide(&context);
        }
        let decision = match answer {
            Ok(decision) => decision,
            Err(refused) => {
                tracing::debug!(uid, request = ?request.terms, "refused: {}", text::printable(&refused.failure.message));
                if let Some(ticket) = ticket.filter(|_| refused.failure.code == Code::Busy) {
                    let process = caller.pid.and_then(Process::of);
                    self.step(|ledger| ledger.enqueue(&context, ticket, process, &refused));
                }
                return Err(refused.failure);
            }
        };
        let mut grant = grant::of(&published, request, &decision, self.closed_to(&decision))?;
        tracing::debug!(
            uid,
            request = ?request.terms,
            lease = grant.lease,
            reason = grant.reason,
            "chose {}",
            text::printable(&text::folded(grant.devices.iter().map(|device| device.name.as_str())))
        );
        if let Some(bind) = &request.bind {
            let layout = self.layout.get(&published.inventory);
            grant.binding = Some(binding::choose(&layout, &published.inventory, request, bind, &decision));
        }
        if let Some(ttl) = context.ttl.filter(|_| wanted_ttl.is_none()).map(humantime::format_duration) {
            grant
                .warnings
                .push(format!("this lease ends in {ttl}, as leases.max_ttl says; `devagent renew` extends it"));
        }
        if !request.dry_run {
            let changes = self.ledger.changes_for(&decision, ticket);
            self.store.save(&changes)?;
            self.newly_held = decision.new_devices();
            self.follow(&changes);
            self.queue_generation += u64::from(ticket.is_some() || decision.lease.seat.is_some());
            changes.into_iter().for_each(|change| self.ledger.apply(change));
            if !self.enforce() {
                grant.warnings.push(
                    "other users can open these devices: the agent cannot enforce leases (see `devagent doctor`)"
                        .to_owned(),
                );
            }
            self.events.extend((!decision.is_repeat).then(|| Event::LeaseBegan(decision.lease.facts())));
            for id in &decision.evicts {
                self.step(|ledger| ledger.end(id, EndCause::Evicted));
            }
        }
        if decision.is_repeat {
            self.repeated.insert(decision.lease.id.clone());
        }
        self.add_holders(&mut grant);
        Ok(Granted { new_lease: grant.lease.clone().filter(|_| !decision.is_repeat), grant })
    }

    fn add_holders(&self, grant: &mut Grant) {
        for device in &mut grant.devices {
            let newest = self.ledger.leases.with(&Key::Device(device.id.clone())).rev().take(LEASES_IN_A_GRANT);
            let mut leases = newest.map(Arc::clone).collect_vec();
            leases.reverse();
            Holdings::add_only(&leases, device, &self.published);
        }
    }

    /// Ends a lease whose client went away without reading it, unless another try has been told of it.
    pub fn withdraw(&mut self, id: &str) {
        if !self.repeated.contains(id) {
            self.step(|ledger| ledger.end(id, EndCause::Undelivered));
        }
    }

    pub fn leave_queue(&mut self, ticket: &str) {
        self.step(|ledger| ledger.leave_queue(ticket));
    }

    /// Keeps the places of the last agent's waiters until they have had time to ask again.
    pub fn await_waiters(&mut self) {
        let _ = self.load(); // A ledger that cannot be read has no waiters, and is reported when it is context.
        self.step(|ledger| ledger.await_waiters(Moment::now(), &Process::is_alive));
    }

    /// Has a lease end `ttl_seconds` from now.
    pub fn renew(&mut self, caller: Credentials, id: &str, ttl_seconds: f64) -> Result<()> {
        self.refresh(Depth::Quick)?;
        let lease = self.ledger.live(id).cloned().ok_or_else(|| no_such_lease(id))?;
        if caller.uid != lease.uid && caller.uid != 0 {
            return Err(Code::Forbidden
                .because(format!("lease {id} belongs to uid {}; only that user or root may renew it", lease.uid)));
        }
        self.check_is_own(id)?;
        check_ttl(Some(ttl_seconds))?;
        let ttl = seconds("ttl_seconds", Some(ttl_seconds))?;
        let is_exempt = lease.follows_container || is_users_own(lease.process, lease.uid);
        let ttl = if is_exempt { ttl } else { self.published.policy.unbound_ttl(ttl)? };
        let renewal = [Ledger::renewal(&lease, ttl.map(|ttl| Moment::now().uptime + ttl))];
        self.store.save(&renewal)?;
        self.follow(&renewal);
        renewal.into_iter().for_each(|change| self.ledger.apply(change));
        Ok(())
    }

    fn check_is_own(&self, id: &str) -> Result<()> {
        let why = match self.home_of(id) {
            None => return Ok(()),
            Some(Home::User(uid)) => format!("lease {id} is kept by uid {uid}, and only that user can change it"),
            Some(Home::AbsentAgent) => format!(
                "lease {id} is kept by an agent that is not running; start it, or root can end all of its leases with `devagent recover`"
            ),
        };
        Err(Code::Forbidden.because(why))
    }

    /// Ends a lease, or the wait that has this id.
    pub fn release(&mut self, caller: Credentials, id: &str) -> Result<()> {
        self.refresh(Depth::Quick)?;
        let holder = self.ledger.leases.get(id).filter(|lease| lease.role != LeaseState::Ended).map(|lease| lease.uid);
        let owner =
            holder.or_else(|| self.ledger.queue.get(id).map(|waiter| waiter.uid)).ok_or_else(|| no_such_lease(id))?;
        if caller.uid != owner && caller.uid != 0 {
            return Err(Code::Forbidden
                .because(format!("lease {id} belongs to uid {owner}; only that user or root may release it")));
        }
        self.check_is_own(id)?;
        self.step(|ledger| if holder.is_some() { ledger.end(id, EndCause::Released) } else { ledger.leave_queue(id) });
        Ok(())
    }
}
