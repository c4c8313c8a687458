//! The thread that watches the machine. It alone scans and judges health, so none of that needs a
//! lock.

mod debouncer;
mod health_keeper;
mod log_watch;
mod publisher;
mod repeats;
mod rescan_trigger;
mod schedule;
mod uevent;

use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use devagent_catalog::{Announcement, Inventory, Node, Verdict, nvidia};

use self::health_keeper::HealthKeeper;
use self::log_watch::LogWatch;
use self::publisher::{Publication, Publisher};
use self::rescan_trigger::RescanTrigger;
use self::schedule::{Round, Schedule};
use crate::base::failure::Result;
use crate::base::sync::lock;
use crate::config::file::ConfigFile;
use crate::config::keys::Config;
use crate::daemon::input::{Input, OperatorRequest, Reply};
use crate::daemon::last_config::{self, Cause, LastConfig};
use crate::daemon::last_holders::{LastHolders, Start};
use crate::daemon::problems::Topic;
use crate::daemon::slurm_thread;
use crate::daemon::state::Agent;
use crate::health::store::Store;
use crate::machine::host::Machine;
use crate::machine::kernel_log::Age;
use crate::machine::neighbours::NeighbourWatch;
use crate::machine::probe_process::message::Message;
use crate::machine::probe_process::sample_channel::SampleChannel;
use crate::machine::scanner::Scanner;
use crate::protocol::recovery;

/// The most inputs that are handled in a row, so that a flood of them cannot put off a poll.
const MAX_BATCH: usize = 1024;

pub(super) struct Monitor {
    agent: Arc<Agent>,
    last_config: LastConfig,
    config: Config,
    scanner: Scanner,
    trigger: RescanTrigger,
    log: LogWatch,
    neighbours: NeighbourWatch,
    schedule: Schedule,
    /// The last scan, with the last poll's health.
    reading: Inventory,
    health: HealthKeeper,
    publisher: Publisher,
    /// Answers that are held back until the effect of their requests has been published.
    answers: Vec<(Reply, Result<()>)>,
    /// No other agent has run since the boot.
    pub is_first_of_boot: bool,
    /// Another agent is known to have run since the boot.
    pub is_restart: bool,
}

impl Monitor {
    /// Publishes a first inventory. `sender` belongs to the channel that [`Self::run`] reads.
    pub fn new(
        agent: Arc<Agent>,
        machine: Machine,
        config_file: ConfigFile,
        state_dir: &Path,
        sender: mpsc::Sender<Input>,
        slurm_thread: mpsc::Sender<slurm_thread::Message>,
    ) -> Result<Self> {
        let config = last_config::at_start(&config_file, state_dir)?;
        let (store, saved) = Store::open(state_dir)?;
        let boot = machine.boot();
        let is_first_of_boot = Store::is_of_earlier_boot(&saved, &boot);
        let is_restart = Store::is_of_this_boot(&saved, &boot);

        let start = Start {
            boot: boot.clone(),
            machine: machine.key_for_users(),
            is_first_of_boot,
            is_restart,
            serves_kubernetes: agent.kubernetes.is_some(),
            config: &config,
        };
        let holders = LastHolders::load(state_dir, start);
        let health = HealthKeeper::new(agent.clone(), store, saved, boot);

        let trigger = RescanTrigger::new(&machine.root, config_file.path(), sender.clone());
        let log = LogWatch::new(
            agent.clone(),
            machine.root.clone(),
            state_dir,
            sender.clone(),
        );
        let scanner = Scanner::new(
            machine,
            &config,
            Arc::new(move |message| {
                // This fails only while the agent is stopping.
                let _ = sender.send(Input::Probe(message));
            }),
        );

        let mut monitor = Self {
            publisher: Publisher::new(agent.clone(), holders, slurm_thread),
            agent,
            last_config: LastConfig::new(config_file, state_dir),
            config,
            scanner,
            trigger,
            log,
            neighbours: NeighbourWatch::default(),
            schedule: Schedule::new(Instant::now()),
            reading: Inventory::new(Node::default(), Vec::new()),
            health,
            answers: Vec::new(),
            is_first_of_boot,
            is_restart,
        };
        monitor.do_what_is_due();
        Ok(monitor)
    }

    pub fn sample_channel(&self) -> Arc<SampleChannel> {
        self.scanner.sample_channel()
    }

    /// Acts on some inputs, publishes the result, and then answers them.
    pub fn handle_batch(&mut self, inputs: impl IntoIterator<Item = Input>) {
        for input in inputs {
            self.handle(input);
        }
        self.do_what_is_due();

        for (reply, result) in self.answers.drain(..) {
            // The client may have gone.
            let _ = reply.send(result);
        }
    }

    pub fn run(mut self, inputs: &mpsc::Receiver<Input>) {
        loop {
            let timeout = self.schedule.idle_time(Instant::now(), self.trigger.due());
            let first = inputs.recv_timeout(timeout).into_iter();
            self.handle_batch(first.chain(inputs.try_iter().take(MAX_BATCH)));
        }
    }

    fn handle(&mut self, input: Input) {
        match input {
            Input::Wake => {}
            Input::Reload => {
                self.reload_config(Cause::Signal);
                self.schedule.request_scan(Instant::now());
            }
            Input::Probe(message) => self.handle_probe_message(message),
            Input::Rouse(cards) => {
                self.scanner.rouse(&cards);
                self.let_cards_sleep();
            }
            Input::PcieRecovery(announcement) => {
                self.schedule.request_poll(Instant::now());
                self.handle_announcement(announcement, Age::Live);
            }
            Input::Pods(pods) => {
                self.publisher.set_pods(pods);
                self.schedule.mark_stale();
            }
            Input::Slurm(report) => {
                self.publisher.set_slurm_report(report);
                self.schedule.mark_stale();
            }
            Input::SiteHides(hides) => {
                tracing::debug!(hides, "read what the site hides from its users");
                self.publisher.site_hides_users = hides;
                self.schedule.mark_stale();
            }
            Input::NodeCordons(selectors) => {
                self.health.follow_node_cordons(selectors);
                self.schedule.mark_stale();
            }
            Input::NodeForget(request, reply) => {
                if request.is_some() {
                    self.schedule.request_poll(Instant::now());
                    self.do_what_is_due();
                }
                // The controller is gone only while the agent is stopping.
                let _ = reply.send(self.health.forget_for_node(request, &self.reading));
                self.schedule.mark_stale();
            }
            Input::Operator(request, reply) => {
                let result = self.apply(request);
                self.answers.push((reply, result));
            }
            Input::Repair(change, reply) => {
                // What the kernel has logged before a reset must not outlast it.
                self.schedule.request_poll(Instant::now());
                self.do_what_is_due();
                let result = self.health.apply_repair(change, &self.reading);
                self.schedule.mark_stale();
                self.answers.push((reply, result));
            }
            Input::Pause(time, reply) => {
                self.scanner.pause(Some(time));
                self.answer_after_scan(reply);
            }
            Input::Resume(reply) => {
                self.scanner.pause(None);
                self.answer_after_scan(reply);
            }
            Input::Resetting(is_resetting, reply) => {
                self.scanner.set_resetting(is_resetting);
                self.answer_after_scan(reply);
            }
            Input::DriverRequest(label) => {
                let now = Instant::now();
                if self.scanner.driver.maintenance.set_request(label, now) {
                    self.schedule.request_scan(now);
                }
            }
            Input::Recover(reply) => {
                let given_up = self.recover();
                self.do_what_is_due();
                // The client may have gone.
                let _ = reply.send(given_up);
            }
            Input::Ping(reply) => self.answers.push((reply, Ok(()))),
        }
    }

    fn handle_probe_message(&mut self, message: Message) {
        match message {
            Message::Report(report) => {
                if self.scanner.driver.take_report(report) {
                    self.schedule.request_scan(Instant::now());
                }
            }
            Message::Announcement(mut announcement) => {
                if self.log.is_watched() && nvidia::is_judged_by_log(&announcement) {
                    announcement.verdict = Verdict::Notice;
                }
                self.handle_announcement(announcement, Age::Live);
            }
            Message::Gaps(gaps) => self.scanner.driver.take_gaps(gaps),
            // The probe's supervisor hands these to the sampler.
            Message::Samples(..) => {}
        }
    }

    /// The announcement takes effect when the next inventory is judged.
    fn handle_announcement(&mut self, mut announcement: Announcement, age: Age) {
        self.scanner
            .driver
            .classify(&mut announcement, &self.config);
        announcement.verdict = age.weigh(announcement.verdict);
        // The lines of a backlog are older than the last round.
        if age == Age::Live && matches!(announcement.verdict, Verdict::IfConfirmed(_)) {
            self.schedule.request_poll(Instant::now());
        }

        *lock(&self.agent.vendor_facts) = self.scanner.vendor_facts();
        self.health.announce(announcement);
        self.schedule.mark_stale();
    }

    fn apply(&mut self, request: OperatorRequest) -> Result<()> {
        // An action is judged by the state that the device is in now.
        self.schedule.request_poll(Instant::now());
        self.do_what_is_due();

        self.health.apply(request, &self.reading)?;
        self.schedule.mark_stale();
        Ok(())
    }

    fn answer_after_scan(&mut self, reply: Reply) {
        self.schedule.request_scan(Instant::now());
        self.answers.push((reply, Ok(())));
    }

    /// Goes on without the cordons that cannot be read, and without the pods of a kubelet that is
    /// gone. Returns what was given up.
    fn recover(&mut self) -> Result<Vec<String>> {
        let mut given_up = Vec::new();
        if self.health.store.loss().is_some() {
            let kept_files = self.health.store.recover()?;
            given_up.push(recovery::of_health(&kept_files));
        }
        if self.publisher.dismiss_silent_kubelet() {
            given_up.push(recovery::OF_PODS.to_owned());
        }

        self.schedule.mark_stale();
        Ok(given_up)
    }

    fn do_what_is_due(&mut self) {
        let mut round = self.run_due_round();
        if self.schedule.has_reading() && self.handle_log() {
            // A line may need a fresh reading to confirm it.
            round = self.run_due_round().or(round);
        }

        let is_settling = self.scanner.is_settling(&self.reading);
        if round.is_some() && !is_settling && self.publisher.holders.settle(&self.agent.holdings())
        {
            self.schedule.mark_stale();
        }

        let must_publish = self.schedule.must_publish();
        if must_publish {
            self.publish(is_settling);
        }

        // A file that is written before the probe has answered would lose its devices for a moment.
        if (must_publish || round.is_some()) && !is_settling {
            self.publisher.exports.write();
        }

        // Requests wait for this, so it comes after the inventory that has the roused cards' state.
        self.agent
            .resting_cards
            .send_replace(self.scanner.resting_cards());
        self.agent
            .problems
            .replace(Topic::XidEvents, self.scanner.driver.xid_problems());
    }

    /// Takes what is new in the kernel's log. Returns whether that announces anything.
    fn handle_log(&mut self) -> bool {
        let cursor = self.health.log_cursor();
        self.log.adjust(self.config.health.kernel_log, cursor);
        let logged = self.log.take(&self.reading, &mut self.health);

        let has_any = !logged.is_empty();
        for entry in logged {
            self.handle_announcement(entry.announcement, entry.age);
        }
        has_any
    }

    fn run_due_round(&mut self) -> Option<Round> {
        let round = self
            .schedule
            .due_round(Instant::now(), self.trigger.due())?;
        self.run_round(round);
        Some(round)
    }

    fn run_round(&mut self, round: Round) {
        if !self.last_config.file.is_being_written() {
            self.reload_config(Cause::Poll);
        }

        let shortages_before = self.scanner.machine.root.descriptor_shortages();
        let reading = self.poll_or_scan(round);
        let interval = self.config.health.poll.0;

        if self.scanner.machine.root.descriptor_shortages() == shortages_before {
            self.agent.problems.clear(Topic::Scan);
            let root = &self.scanner.machine.root;
            if self.neighbours.update(root, &self.config, &reading) || reading != self.reading {
                self.schedule.mark_stale();
            }
            self.reading = reading;
            self.schedule
                .round_succeeded(round, Instant::now(), interval);
        } else {
            // A device whose files could not be opened is not missing, so the last reading stands.
            self.agent.problems.set(
                Topic::Scan,
                "raise the agent's limit of open files; the last scan stands meanwhile",
                ["the devices cannot be read, because no more files can be opened".to_owned()],
            );
            self.schedule.round_failed(round, Instant::now(), interval);
        }

        self.let_cards_sleep();
        if self.health.has_pending_work()
            || self.publisher.holders.needs_save()
            || self.log.has_unsaved_cursor
        {
            self.schedule.mark_stale();
        }
    }

    fn let_cards_sleep(&mut self) {
        let holdings = self.agent.holdings();
        let published = self.agent.published().inventory;
        let mut held = holdings.leased_devices();
        // A waiter may be granted a card at any moment.
        let has_waiters = holdings.counts().is_some_and(|(_, waiters)| waiters > 0);
        for device in &published.devices {
            if has_waiters || !device.occupancy.holders.is_empty() {
                held.insert(&device.id);
            }
        }
        self.scanner
            .let_cards_sleep(&self.config, &self.reading, &held);
    }

    fn reload_config(&mut self, cause: Cause) {
        let config = match self.last_config.reload(cause) {
            Ok(config) => config,
            Err(failure) => {
                let next_step = "mend the file; the last good config stays in force";
                self.agent
                    .problems
                    .set(Topic::Config, next_step, [failure.message]);
                return;
            }
        };

        self.agent.problems.clear(Topic::Config);
        if config != self.config {
            tracing::info!("read the changed config");
            self.config = config;
            self.schedule.mark_new_config();
        }
    }

    fn poll_or_scan(&mut self, round: Round) -> Inventory {
        if self.schedule.may_poll(round)
            && self.trigger.sees_new_files()
            && let Some(reading) = self.scanner.poll(&self.config, &self.reading)
        {
            return reading;
        }
        self.scan()
    }

    fn scan(&mut self) -> Inventory {
        let had_events = self.trigger.take_events();
        self.trigger.listen();
        self.agent.problems.set(
            Topic::Events,
            "changes are found on a timer meanwhile; see fs.inotify.max_user_instances",
            self.trigger.problems(),
        );

        self.agent.scans.fetch_add(1, Ordering::Relaxed);
        tracing::debug!(had_events, "scanning the node");
        let reading = self.scanner.scan(&self.config);

        match self.scanner.keep_links(&self.config, &reading) {
            Some(problem) => self.agent.problems.replace(Topic::Links, vec![problem]),
            None => self.agent.problems.clear(Topic::Links),
        }
        self.schedule
            .scanned(Instant::now(), had_events, self.config.health.rescan.0);
        reading
    }

    fn publish(&mut self, is_settling: bool) {
        let has_new_config = self.schedule.has_new_config();
        if has_new_config {
            self.agent.set_config(&self.config);
        }

        let mut inventory = self.reading.clone();
        self.neighbours.apply(&mut inventory);
        let events = self
            .health
            .judge(&mut inventory, &self.config.health, is_settling);
        self.log.has_unsaved_cursor = false;
        self.scanner
            .machine
            .configure(&mut inventory, &self.config, self.publisher.scheduler());
        inventory.node.enforces_leases = self.config.leases.enforce;

        let damage = self.health.store.loss().cloned();
        let published = self.publisher.add_holders(inventory, &self.config, damage);
        if has_new_config || !published.is_like(&self.agent.published()) {
            let publication = Publication {
                published,
                history: self.health.history(),
                vendor_facts: self.scanner.vendor_facts(),
                is_settling,
            };
            self.publisher.publish(publication, &self.config);
        }

        // Whoever hears of a fault, from the log or in a hook, finds the device withdrawn.
        self.agent.events.publish_all(events);
        self.schedule.published();
    }
}
