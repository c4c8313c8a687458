//! The thread that owns the ledger. It alone writes the ledger's files, checks holders and serves
//! the queue.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::{DeviceId, Problem};
use rustix::event::{PollFd, PollFlags, poll};

use crate::base::time::Moment;
use crate::confine::guard::Guard;
use crate::daemon::lease_schedule::{FAST_POLL, LeaseSchedule, Workload};
use crate::daemon::problems::{Problems, Topic};
use crate::daemon::state::{Agent, LeaseJob};
use crate::daemon::waiting_room::WaitingRoom;
use crate::leases::enforcement::Enforcer;
use crate::leases::exits::Depth;
use crate::leases::holdings::{Holdings, SampledProcesses};
use crate::leases::service::LeaseService;
use crate::protocol::events::Event;

pub(super) struct LeaseThread {
    agent: Arc<Agent>,
    service: LeaseService,
    room: WaitingRoom,
    schedule: LeaseSchedule,
    /// How many of the processes that the drivers list were running at the last check. They are
    /// counted only while a request waits.
    running_processes: Option<usize>,
    /// The last revision of the ledger that was announced as an event.
    announced_revision: u64,
    /// The revision at which the watch on exits was last rid of former holders.
    pruned_revision: u64,
    /// What the readers' copy of the holdings was made from. `None` if it has to be made anew.
    last_copy: Option<CopySource>,
    /// The trespassers in that copy, each of which has had its event.
    trespassers: HashSet<Trespasser>,
    /// The recorder has been sent the leases that this agent found at its start.
    has_aligned_history: bool,
}

struct CopySource {
    revision: u64,
    sampled: SampledProcesses,
}

#[derive(PartialEq, Eq, Hash)]
struct Trespasser {
    device: DeviceId,
    pid: Option<u32>,
}

/// Has the lease thread end a lease as soon as its process has exited, which makes `signal`
/// readable.
pub(super) fn follow_exits(agent: &Agent, signal: &OwnedFd) {
    loop {
        if poll(&mut [PollFd::new(signal, PollFlags::IN)], None).is_err() {
            thread::sleep(FAST_POLL);
        }

        // The signal stays readable until the lease thread has taken the exits, so wait for that.
        let (done, refreshed) = mpsc::channel();
        agent.send_lease_job(move |service, _| {
            let _ = done.send(service.refresh(Depth::Quick));
        });
        if refreshed.recv().is_err() {
            return;
        }
    }
}

pub(super) fn enforcer(mut guard: Guard, problems: Arc<Problems>) -> Enforcer {
    Box::new(move |published, allowed_users| {
        let policy = &published.policy;
        if !policy.enforce {
            guard.lift();
            problems.clear(Topic::Enforcement);
            return false;
        }

        if let Err(error) = guard.apply(&published.inventory, allowed_users, &policy.exempt_uids) {
            let message = format!("leases are not enforced: {error}");
            problems.set(Topic::Enforcement, error.next_step(), [message]);
            return false;
        }
        problems.clear(Topic::Enforcement);
        true
    })
}

impl LeaseThread {
    /// Loads the ledger, so that its leases are known before anything is offered.
    pub fn new(agent: Arc<Agent>, mut service: LeaseService) -> Self {
        service.await_waiters();
        let mut thread = Self {
            agent,
            service,
            room: WaitingRoom::default(),
            schedule: LeaseSchedule::new(Instant::now()),
            running_processes: Some(0),
            announced_revision: 0,
            pruned_revision: 0,
            last_copy: None,
            trespassers: HashSet::new(),
            has_aligned_history: false,
        };

        thread.follow_inventory();
        thread.do_what_is_due();
        thread.announce();
        thread
    }

    pub fn run(mut self, jobs: &mpsc::Receiver<LeaseJob>) {
        loop {
            self.do_what_is_due();
            let has_more_waiters = self.room.serve(&mut self.service);
            self.announce();

            let timeout = if has_more_waiters {
                Duration::ZERO
            } else {
                self.schedule.idle_time(Instant::now(), self.workload())
            };
            let job = jobs.recv_timeout(timeout);

            self.follow_inventory();
            if let Ok(job) = job {
                self.run_job(job);
            }
        }
    }

    fn run_job(&mut self, job: LeaseJob) {
        let could_write = self.can_write();
        job(&mut self.service, &mut self.room);

        // The check reports a new problem with the ledger's files, or the end of one.
        if could_write != self.can_write() {
            self.schedule.request_check(Instant::now());
        }
    }

    fn can_write(&self) -> bool {
        self.service.is_loaded() && self.service.store.write_error().is_none()
    }

    fn has_waiters(&self) -> bool {
        !self.service.ledger().queue.is_empty()
    }

    fn workload(&self) -> Workload {
        let deadline = self.service.ledger().next_deadline();
        Workload {
            needs_polling: self.service.exits.needs_polling(),
            has_waiters: self.has_waiters(),
            time_to_deadline: deadline.map(|uptime| uptime.saturating_sub(Moment::now().uptime)),
        }
    }

    fn follow_inventory(&mut self) {
        let published = self.agent.published();
        if Arc::ptr_eq(&published.inventory, &self.service.published.inventory) {
            return;
        }

        let has_new_owners = published.generation() != self.service.published.generation();
        self.service.published = published;
        self.service.enforce();
        self.room.retry_all();

        // The copy says which of the drivers' processes run under a lease, so it is out of date.
        self.last_copy = None;
        if has_new_owners || self.agent.kubernetes.is_some() {
            self.publish_copy();
            self.agent.events.publish(Event::LedgerCaughtUp);
        }

        // The waiters go first, or a new request would get a device that has just appeared.
        self.room.serve(&mut self.service);
    }

    fn do_what_is_due(&mut self) {
        let start = Instant::now();
        if self.schedule.is_poll_due(start, self.workload()) {
            // This fails only if the ledger cannot be loaded, which the check reports.
            let _ = self.service.refresh(Depth::Thorough);
            self.schedule.polled(start, Instant::now());
        }

        if self.schedule.is_check_due(start) {
            self.check();
            self.schedule.checked(Instant::now());
        }
    }

    fn check(&mut self) {
        let problems = match self.service.load() {
            Ok(()) => self.service.store.check(self.service.published.file_mode()),
            Err(failure) => {
                vec![Problem::of_agent(
                    failure.message,
                    "requests for leases fail meanwhile",
                )]
            }
        };
        self.agent.problems.replace(Topic::Ledger, problems);
        self.service.enforce();

        if !self.is_copy_current() {
            self.publish_copy();
        }
        if self.pruned_revision != self.service.revision {
            self.service.forget_former_holders();
            self.pruned_revision = self.service.revision;
        }

        // Nothing announces the end of a process that has no lease, so these are counted.
        let running_processes = self.count_running_processes();
        if running_processes != self.running_processes || self.room.awaits_disk() {
            self.room.retry_unblocked();
        }
        self.running_processes = running_processes;
    }

    fn count_running_processes(&self) -> Option<usize> {
        if !self.has_waiters() {
            return None;
        }
        Some(self.service.published.running_processes())
    }

    fn is_copy_current(&self) -> bool {
        let Some(copy) = &self.last_copy else {
            return false;
        };
        copy.revision == self.service.revision && copy.sampled == self.service.sampled
    }

    /// Gives the other threads a new copy of who holds what.
    fn publish_copy(&mut self) {
        let holdings = self.service.holdings();
        self.report_new_trespassers(&holdings);
        self.agent.publish_holdings(holdings);
        self.last_copy = Some(CopySource {
            revision: self.service.revision,
            sampled: self.service.sampled.clone(),
        });
    }

    fn report_new_trespassers(&mut self, holdings: &Holdings) {
        let known = std::mem::take(&mut self.trespassers);
        for (id, process) in holdings.trespassers() {
            let trespasser = Trespasser {
                device: id.clone(),
                pid: process.pid,
            };
            if !known.contains(&trespasser)
                && let Some(device) = self.service.published.inventory.device(id)
            {
                let name = device.name.clone();
                self.service.events.push(Event::Trespass {
                    device: id.clone(),
                    name,
                    process,
                });
            }
            self.trespassers.insert(trespasser);
        }
    }

    /// Publishes what has happened to the ledger since the last call.
    fn announce(&mut self) {
        if self.announced_revision != self.service.revision {
            // Only the kubelet's side needs a copy after each change. Readers ask for their own.
            if self.agent.kubernetes.is_some() {
                self.publish_copy();
            }
            self.announced_revision = self.service.revision;
            self.agent.events.publish(Event::LedgerChanged);
        }
        self.agent.events.publish_all(self.service.events.drain(..));

        if !self.has_aligned_history && self.has_copy_of_readable_ledger() {
            let leases = self
                .service
                .ledger()
                .current()
                .map(|lease| lease.facts())
                .collect();
            self.agent.events.recorder.align_leases(leases);
            self.has_aligned_history = true;
        }
    }

    fn has_copy_of_readable_ledger(&self) -> bool {
        // The holdings have no counts while the ledger cannot be read.
        self.last_copy.is_some() && self.agent.holdings().counts().is_some()
    }
}
