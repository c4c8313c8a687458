//! The thread that owns the ledger. It alone writes the ledger's files, checks holders and serves the queue.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::{DeviceId, Problem};
use rustix::event::{PollFd, PollFlags, poll};

use crate::base::time::Moment;
use crate::confine::guard::{Guard, GuardError};
use crate::daemon::problems::{Problems, Topic};
use crate::daemon::recorder;
use crate::daemon::state::{Agent, LeaseJob};
use crate::daemon::waiting_room::WaitingRoom;
use crate::leases::enforcement::Enforcer;
use crate::leases::exits::Depth;
use crate::leases::holdings::SampledProcesses;
use crate::leases::service::LeaseService;
use crate::protocol::events::Event;

/// How often holders that have no pidfd are looked for while someone waits.
const EAGER: Duration = Duration::from_millis(25);
/// How often they are otherwise, and the state folder is checked.
const LAZY: Duration = Duration::from_secs(1);

pub(super) struct LeaseThread {
    agent: Arc<Agent>,
    service: LeaseService,
    room: WaitingRoom,
    next_check: Instant,
    last_poll: Instant,
    /// How long that poll took.
    poll_cost: Duration,
    /// How many of the processes that the drivers list were there at the last check.
    processes: usize,
    /// The ledger's revisions that were last announced, and last copied for readers.
    announced: u64,
    copied: Option<u64>,
    /// The revision at which the watch on exits was last rid of former holders.
    tidied: u64,
    /// The sampled processes that the copy has, and those of all processes that trespass.
    copied_processes: SampledProcesses,
    trespassers: HashSet<(DeviceId, Option<u32>)>,
    /// Whether the recorder has been told which leases there are. It ends all others.
    has_listed_leases: bool,
}

/// Has the lease thread end a lease as soon as its process has exited, which makes `signal` readable.
pub(super) fn follow_exits(agent: &Agent, signal: &OwnedFd) {
    loop {
        if poll(&mut [PollFd::new(signal, PollFlags::IN)], None).is_err() {
            thread::sleep(EAGER);
        }
        let (done, wait) = mpsc::channel();
        agent.send_lease_job(move |service, _| drop(done.send(service.refresh(Depth::Quick))));
        if wait.recv().is_err() {
            return;
        }
    }
}

pub(super) fn enforcer(mut guard: Guard, problems: Arc<Problems>) -> Enforcer {
    Box::new(move |published, allowed_users| {
        let policy = &published.policy;
        let result = match policy.enforce {
            true => guard.apply(&published.inventory, allowed_users, &policy.exempt_uids),
            false => {
                guard.lift();
                Ok(())
            }
        };
        let problem =
            |error: &GuardError| Problem::of_agent(format!("leases are not enforced: {error}"), error.next_step());
        problems.replace(Topic::Enforcement, Vec::from_iter(result.as_ref().err().map(problem)));
        policy.enforce && result.is_ok()
    })
}

impl LeaseThread {
    /// Loads the ledger, so that its leases are known before anything is offered.
    pub fn new(agent: Arc<Agent>, mut service: LeaseService) -> Self {
        service.await_waiters();
        let now = Instant::now();
        let mut thread = Self {
            agent,
            service,
            room: WaitingRoom::default(),
            next_check: now,
            last_poll: now,
            poll_cost: Duration::ZERO,
            processes: 0,
            announced: 0,
            copied: None,
            tidied: 0,
            copied_processes: SampledProcesses::new(),
            trespassers: HashSet::new(),
            has_listed_leases: false,
        };
        thread.follow_inventory();
        thread.do_what_is_due();
        thread.announce();
        thread
    }

    pub fn run(mut self, jobs: &mpsc::Receiver<LeaseJob>) {
        loop {
            self.do_what_is_due();
            let is_busy = self.room.serve(&mut self.service);
            self.announce();
            let job = jobs.recv_timeout(if is_busy { Duration::ZERO } else { self.time_to_spare() });
            self.follow_inventory();
            if let Ok(job) = job {
                let could_write = self.can_write();
                job(&mut self.service, &mut self.room);
                if could_write != self.can_write() {
                    self.next_check = Instant::now();
                }
            }
        }
    }

    fn can_write(&self) -> bool {
        self.service.is_loaded() && self.service.store.write_error().is_none()
    }

    fn follow_inventory(&mut self) {
        let published = self.agent.published();
        if !Arc::ptr_eq(&published.inventory, &self.service.published.inventory) {
            let has_new_owners = published.generation() != self.service.published.generation();
            self.service.published = published;
            self.service.enforce();
            self.room.reconsider();
            // The copy tells which of the drivers' processes run under a lease.
            self.copied = None;
            if has_new_owners || self.agent.kubernetes.is_some() {
                self.copy();
                self.agent.events.publish(Event::LedgerFollowed);
            }
            // Before any newcomer, which would otherwise get a device that has just appeared.
            self.room.serve(&mut self.service);
        }
    }

    fn next_poll(&self) -> Option<Instant> {
        let wanted = if self.service.ledger().queue.is_empty() { LAZY } else { EAGER };
        // However many holders there are, looking for them takes a small part of the time.
        self.service.exits.needs_polling().then(|| self.last_poll + wanted.max(self.poll_cost * 50))
    }

    fn time_to_next_deadline(&self) -> Option<Duration> {
        self.service.ledger().next_deadline().map(|deadline| deadline.saturating_sub(Moment::now().uptime))
    }

    fn time_to_spare(&self) -> Duration {
        let timer = self.next_poll().map_or(self.next_check, |poll| poll.min(self.next_check));
        timer.saturating_duration_since(Instant::now()).min(self.time_to_next_deadline().unwrap_or(LAZY))
    }

    fn do_what_is_due(&mut self) {
        let start = Instant::now();
        if self.next_poll().is_some_and(|poll| poll <= start) || self.time_to_next_deadline() == Some(Duration::ZERO) {
            let _ = self.service.refresh(Depth::Thorough); // It fails only to load, which the check reports.
            self.poll_cost = start.elapsed();
            self.last_poll = Instant::now();
        }
        if self.next_check <= start {
            self.check();
            self.next_check = Instant::now() + LAZY;
        }
    }

    fn check(&mut self) {
        let problems = match self.service.load() {
            Ok(()) => self.service.store.check(self.service.published.file_mode()),
            Err(failure) => {
                vec![Problem::of_agent(failure.message, "requests for leases fail meanwhile")]
            }
        };
        self.agent.problems.replace(Topic::Ledger, problems);
        self.service.enforce();
        if self.copied != Some(self.service.revision) || self.copied_processes != self.service.sampled {
            self.copy();
        }
        if self.tidied != self.service.revision {
            self.service.forget_former_holders();
            self.tidied = self.service.revision;
        }
        // A process without a lease ends with no sign.
        let has_waiters = !self.service.ledger().queue.is_empty();
        let processes = if has_waiters { self.service.published.running_processes() } else { usize::MAX };
        if std::mem::replace(&mut self.processes, processes) != processes || self.room.awaits_disk {
            self.room.nudge();
        }
    }

    fn copy(&mut self) {
        let holdings = self.service.holdings();
        let known = std::mem::take(&mut self.trespassers);
        for (id, process) in holdings.trespassers() {
            let trespasser = (id.clone(), process.pid);
            if let Some(device) = self.service.published.inventory.device(id).filter(|_| !known.contains(&trespasser)) {
                self.service.events.push(Event::Trespass { device: id.clone(), name: device.name.clone(), process });
            }
            self.trespassers.insert(trespasser);
        }
        self.agent.publish_holdings(holdings);
        self.copied_processes.clone_from(&self.service.sampled);
        self.copied = Some(self.service.revision);
    }

    /// Readers ask for a copy of their own. Only the kubelet's side needs one after each change.
    fn announce(&mut self) {
        if self.announced != self.service.revision {
            if self.agent.kubernetes.is_some() {
                self.copy();
            }
            self.announced = self.service.revision;
            self.agent.events.publish(Event::LedgerChanged);
        }
        self.agent.events.publish_all(self.service.events.drain(..));
        // There are no counts while the ledger cannot be read.
        if !self.has_listed_leases && self.copied.is_some() && self.agent.holdings().counts().is_some() {
            let leases = self.service.ledger().current().map(|lease| lease.facts()).collect();
            self.agent.events.recorder.send(recorder::Input::Leases(leases));
            self.has_listed_leases = true;
        }
    }
}
