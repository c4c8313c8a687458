//! The backend of a command that has no agent: its own scan, and the user's own ledger under a lock.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use devagent_catalog::{Inventory, Node, Owner};
use itertools::Itertools;
use rustix::process::Uid;

use crate::base::failure::{Code, Result};
use crate::base::{beacon, process};
use crate::client::absent_agent::AbsentAgent;
use crate::client::notice::{Notice, Notify};
use crate::client::other_users::OtherUsers;
use crate::client::own_ledger;
use crate::client::presence::{self, Watch};
use crate::config::file::ConfigFile;
use crate::config::global::Global;
use crate::config::keys::Config;
use crate::leases::binding::LayoutCache;
use crate::leases::credentials::Credentials;
use crate::leases::exits::ExitWatch;
use crate::leases::holdings::{Holdings, SampledProcesses};
use crate::leases::ledger::request::Caller;
use crate::leases::published::PublishedInventory;
use crate::leases::service::{Home, LeaseService};
use crate::leases::store::Store;
use crate::machine::host::Machine;
use crate::machine::scanner::{Purpose, read_once};
use crate::occupancy::owners::Owners;
use crate::occupancy::sightings::Sightings;
use crate::occupancy::slurm_report::SlurmReport;
use crate::protocol::leases::Grant;
use crate::protocol::leases::LeaseRequest;
use crate::protocol::privacy::Viewer;
use crate::site_rules;
use crate::slurm::drain::NodeState;
use crate::slurm::faults;
use crate::slurm::watch::SlurmWatch;

/// How often a request is tried while other users keep choosing the same devices at the same moment.
const MOST_TRIES: u32 = 40;
/// The pause before another try is up to this, times the number of tries so far.
const BACK_OFF: Duration = Duration::from_millis(4);
/// Up to this many waiters, each is checked for life at every request. Beyond, only those in front are.
const SHORT_QUEUE: usize = 32;

pub struct Local {
    pub(super) machine: Machine,
    config_file: ConfigFile,
    pub config: Config,
    pub published: PublishedInventory,
    /// Where an agent for this machine may yet appear.
    socket: Option<PathBuf>,
    notify: Notify,
    purpose: Purpose,
    absent_agent: Option<AbsentAgent>,
    slurm: Option<SlurmWatch>,
}

pub(super) enum Answer {
    Granted(Box<Grant>),
    /// An agent has started meanwhile, and must be asked instead.
    AskAgent(PathBuf),
    /// Another user has taken the same devices at the same moment, so the request is to be tried again.
    Overtaken,
}

/// Takes out of the queue the waiters that have gone. Unless `checks_all`, a long queue is checked only from its front.
fn drop_absent_waiters(service: &mut LeaseService, folder: &Path, checks_all: bool) {
    loop {
        let queue = &service.ledger().queue;
        let waiters = if checks_all || queue.len() <= SHORT_QUEUE { queue.from(0).collect() } else { queue.leaders() };
        let tickets = waiters.into_iter().map(|waiter| &waiter.ticket);
        let absent = tickets.filter(|ticket| Watch::new(folder, ticket).is_none()).cloned().collect_vec();
        if absent.is_empty() {
            return;
        }
        absent.iter().for_each(|ticket| service.leave_queue(ticket));
    }
}

impl Local {
    pub fn open(global: &Global, config: Config, purpose: Purpose, notify: Notify) -> Result<Self> {
        let machine = Machine::open(global)?;
        machine.warning().map(Notice::Warning).into_iter().for_each(notify);
        let socket = global.agent_socket().filter(|_| !global.demo_overrides_socket);
        let mut local = Self {
            published: PublishedInventory::new(Inventory::new(Node::default(), Vec::new()), Arc::default()),
            absent_agent: AbsentAgent::find(global, &machine),
            machine,
            config_file: global.config_file(),
            config,
            socket,
            notify,
            purpose,
            slurm: None,
        };
        tracing::debug!(
            config = ?local.config_file.path(),
            has_config = local.config_file.path().exists(),
            has_state_of_agent = local.absent_agent.is_some(),
            "using no agent"
        );
        local.scan()?;
        Ok(local)
    }

    fn scan(&mut self) -> Result<()> {
        let (inventory, _) = read_once(&self.machine, &self.config, self.purpose)?;
        self.publish(inventory);
        Ok(())
    }

    /// A config that has turned invalid leaves the last one in force, as it does for the agent.
    pub(super) fn rescan(&mut self) -> Result<()> {
        if let Some(config) = self.config_file.load().ok().filter(|_| !self.config_file.is_being_written()) {
            self.config = config;
        }
        self.scan()
    }

    /// Completes a scan with the config, with what an agent has left, and with Slurm's jobs.
    pub(super) fn publish(&mut self, mut inventory: Inventory) {
        let mut sightings = match &self.absent_agent {
            Some(agent) => agent.recall(&mut inventory, &self.config),
            None => Sightings::default(),
        };
        self.machine.configure(&mut inventory, &self.config, None);
        sightings.owners.follow(&inventory, &[]);
        sightings.slurm = self.look_at_slurm(&inventory, &sightings.owners, &sightings.slurm);
        let settings = Arc::new(self.config.settings());
        self.published =
            PublishedInventory::with_sightings(inventory, settings, sightings).with_policy(self.config.lease_policy());
    }

    /// Finds the jobs whose tasks this user may look at. Only an agent asks the controller about the others.
    fn look_at_slurm(&mut self, inventory: &Inventory, owners: &Owners, last: &SlurmReport) -> SlurmReport {
        let watch = self.slurm.get_or_insert_with(|| SlurmWatch::new(self.machine.root.clone(), last));
        let is_all_slurms =
            inventory.devices.iter().all(|device| !device.policy.dedicated || device.policy.owner == Owner::Slurm);
        // A launch in a job need not know the other jobs.
        if (self.purpose == Purpose::Use && is_all_slurms) || !watch.is_called_for(inventory, owners, &self.config) {
            return SlurmReport { generation: owners.generation(), ..SlurmReport::default() };
        }

        let mut report = watch.look(inventory, owners, &self.config);
        let node = watch.node(inventory, &self.config);
        if watch.has_slurmd() && !faults::given_away(inventory, &node).is_empty() {
            report.undrained = match NodeState::ask(&node) {
                Ok(state) if state.is_out() && !state.has_jobs() => None,
                Ok(_) => Some("no agent is running, and the node is not drained of jobs".to_owned()),
                Err(failure) => Some(failure.message),
            };
        }
        report
    }

    pub(super) fn viewer(&self) -> Viewer {
        site_rules::own_viewer(&self.machine.root, &self.config)
    }

    pub(super) fn folder(&self) -> Result<PathBuf> {
        own_ledger::make(&self.machine.key)
    }

    pub(super) fn new_agent(&self) -> Option<Answer> {
        self.socket.clone().filter(|socket| beacon::has_agent(socket)).map(Answer::AskAgent)
    }

    fn service(&self, store: Store) -> LeaseService {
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

    /// A service that saves nothing. It leaves no folder behind for a user who has never taken a lease.
    fn read(&self) -> Result<LeaseService> {
        let folder = own_ledger::find(&self.machine.key).unwrap_or_else(|failure| {
            (self.notify)(Notice::Warning(failure.message));
            None
        });
        let store = own_ledger::store(folder.as_deref().unwrap_or(Path::new("")), &self.machine);
        let mut service = self.service(store.read_only());
        match &folder {
            Some(folder) => {
                service.load()?;
                drop_absent_waiters(&mut service, folder, true);
            }
            None => service.start_empty(),
        }
        self.add_neighbours(&mut service)?;
        Ok(service)
    }

    /// Who holds what. `sampled` are the processes that readings have found.
    pub fn holdings(&self, sampled: SampledProcesses) -> Holdings {
        match self.read() {
            Ok(mut service) => {
                service.sampled = sampled;
                service.holdings()
            }
            Err(failure) => Holdings::unknown(failure, &self.published),
        }
    }

    /// Changes the ledger, under its lock. Returns the service too, as it was left.
    pub(super) fn write<T>(&self, work: impl FnOnce(&mut LeaseService) -> T) -> Result<(T, LeaseService)> {
        let folder = self.folder()?;
        let _lock = own_ledger::lock(&folder, self.notify)?;
        let mut service = self.service(own_ledger::store(&folder, &self.machine));
        service.load()?;
        drop_absent_waiters(&mut service, &folder, false);
        self.add_neighbours(&mut service)?;
        let result = work(&mut service);
        if let Some(error) = service.store.write_error() {
            return Err(error.clone());
        }
        Ok((result, service))
    }

    /// Gives up what an agent has left.
    pub fn recover(&self) -> Result<Vec<String>> {
        self.absent_agent.as_ref().map_or(Ok(Vec::new()), AbsentAgent::recover)
    }

    /// Root ends another user's lease as that user, since it is that user's files that change.
    pub fn release(&self, id: &str) -> Result<()> {
        if process::own_uid() == 0
            && let Some(Home::User(uid)) = self.read()?.home_of(id)
        {
            let uid = Uid::from_raw(uid);
            rustix::thread::set_thread_res_uid(uid, uid, uid)
                .map_err(|error| Code::Failed.because(format!("cannot act as the user of lease {id}: {error}")))?;
        }
        let (result, service) = self.write(|service| service.release(Credentials::own(), id))?;
        result?;
        if let Some(failure) = service.store.copy_error() {
            (self.notify)(Notice::Warning(format!("other users still take its devices to be held: {failure}")));
        }
        self.folder().map(|folder| presence::dismiss(&folder, id))
    }

    pub fn renew(&self, id: &str, ttl_seconds: f64) -> Result<()> {
        let (result, service) = self.write(|service| service.renew(Credentials::own(), id, ttl_seconds))?;
        result?;
        service.store.copy_error().cloned().map_or(Ok(()), Err)
    }

    /// One try, with no place in the queue.
    pub(super) fn lease(&self, request: &LeaseRequest, caller: &Caller) -> Result<Answer> {
        if request.dry_run {
            let granted = self.read()?.lease(request, caller, None)?;
            return Ok(self.new_agent().unwrap_or(Answer::Granted(Box::new(granted.grant))));
        }
        for tries in 1..=MOST_TRIES {
            match self.write(|service| self.grant(service, request, caller, None))?.0? {
                Answer::Overtaken => back_off(tries),
                answer => return Ok(answer),
            }
        }
        Ok(Answer::Overtaken)
    }

    /// A starting agent announces itself before it reads the users' ledgers. So either it finds this lease, or it is
    /// found here. If both, the request's token gets the same lease from it. The ledger must be locked throughout, or
    /// another command could hand the lease to an agent that has given its devices away meanwhile.
    pub(super) fn grant(
        &self,
        service: &mut LeaseService,
        request: &LeaseRequest,
        caller: &Caller,
        ticket: Option<&str>,
    ) -> Result<Answer> {
        let grant = service.lease(request, caller, ticket)?.grant;
        let Some(lease) = grant.lease.clone() else { return Ok(Answer::Granted(Box::new(grant))) };
        let answer = match (self.new_agent(), service.store.copy_error()) {
            (Some(answer), _) => Ok(answer),
            (None, Some(failure)) => {
                Err(Code::Failed.because(format!("other users would not see the lease: {failure}")))
            }
            (None, None) if self.is_overtaken(service) => Ok(Answer::Overtaken),
            (None, None) => return Ok(Answer::Granted(Box::new(grant))),
        };
        service.let_go(&lease);
        answer
    }

    /// Whether another user has taken one of the devices of the last grant since this command read that user's file.
    fn is_overtaken(&self, service: &LeaseService) -> bool {
        let is_dedicated = |id: &&_| self.published.inventory.device(id).is_some_and(|device| device.policy.dedicated);
        let devices: HashSet<_> = service.newly_held.iter().filter(is_dedicated).collect();
        OtherUsers::find(&self.machine).ledgers().any(|(_, ledger)| service.is_overtaken_by(&ledger, &devices))
    }
}

/// Pauses for a random time, so that two users who have both given way do not meet again.
pub(super) fn back_off(tries: u32) {
    thread::sleep((BACK_OFF * tries).mul_f64(fastrand::f64()));
}
