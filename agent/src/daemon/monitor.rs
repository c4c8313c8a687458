//! The thread that watches the machine. It alone scans and judges health, so none of that needs a lock.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use devagent_catalog::{Device, DeviceId, Fault, Inventory, Node, Owner};
use devagent_exporters::kubernetes::Mode;

use crate::base::failure::{Code, Result};
use crate::base::sync::lock;
use crate::base::time::Moment;
use crate::config::file::ConfigFile;
use crate::config::keys::Config;
use crate::daemon::export_threads::ExportThreads;
use crate::daemon::input::{Input, Reply};
use crate::daemon::last_config::{self, LastConfig};
use crate::daemon::last_holders::{LastHolders, Start};
use crate::daemon::problems::Topic;
use crate::daemon::rescan_trigger::RescanTrigger;
use crate::daemon::state::Agent;
use crate::daemon::{peer, slurm_thread};
use crate::health::store::Store;
use crate::health::tracker::{OperatorAction, Round, Tracker};
use crate::leases::credentials::Credentials;
use crate::leases::published::PublishedInventory;
use crate::machine::host::Machine;
use crate::machine::probe_process::message::Message;
use crate::machine::probe_process::sample_line::SampleLine;
use crate::machine::scanner::Scanner;
use crate::protocol::events::Event;
use crate::protocol::history::RecordKind;
use crate::protocol::recovery;

/// A driver makes its attributes after the event that announces it, and udev sets a device file's group later still.
const SECOND_LOOK: Duration = Duration::from_secs(1);
/// So that a flood of inputs cannot put off a poll.
const MOST_INPUTS_AT_ONCE: usize = 1024;

pub(super) struct Monitor {
    agent: Arc<Agent>,
    scanner: Scanner,
    last_config: LastConfig,
    config: Config,
    trigger: RescanTrigger,
    tracker: Tracker,
    store: Store,
    exports: ExportThreads,
    holders: LastHolders,
    site_hides: bool,
    slurm_thread: mpsc::Sender<slurm_thread::Message>,
    /// No agent has run since the boot.
    pub is_first_of_boot: bool,
    /// The last scan, with the last poll's health.
    reading: Inventory,
    has_reading: bool,
    next_poll: Instant,
    next_scan: Instant,
    /// Something has changed since the last publication.
    is_stale: bool,
    /// The config has changed, so even an equal inventory must be published.
    has_new_config: bool,
}

impl Monitor {
    /// Publishes a first inventory. `sender` leads to the inputs that [`Self::run`] is given.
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
        let is_first_of_boot = Store::is_of_earlier_boot(&saved, &machine.boot());
        let start = Start {
            boot: machine.boot(),
            machine: machine.key_for_users(),
            is_first_of_boot,
            is_restart: Store::is_of_this_boot(&saved, &machine.boot()),
            serves_kubernetes: agent.kubernetes.is_some(),
            config: &config,
        };
        let holders = LastHolders::load(state_dir, start);
        let mut tracker = Tracker::new(saved, machine.boot());
        if agent.kubernetes.is_none() {
            // No device is listed yet, so there is nothing to tell.
            let _ = tracker.follow_node(Vec::new(), &agent.published().inventory);
        }
        let trigger = RescanTrigger::new(&machine.root, config_file.path(), sender.clone());
        let deliver = move |message| {
            let _ = sender.send(Input::Probe(message)); // The agent is stopping.
        };
        let mut monitor = Self {
            scanner: Scanner::new(machine, &config, Arc::new(deliver)),
            exports: ExportThreads::new(agent.problems.clone()),
            agent,
            last_config: LastConfig::new(config_file, state_dir),
            config,
            trigger,
            tracker,
            store,
            holders,
            site_hides: true,
            slurm_thread,
            is_first_of_boot,
            reading: Inventory::new(Node::default(), Vec::new()),
            has_reading: false,
            next_poll: Instant::now(),
            next_scan: Instant::now(),
            is_stale: true,
            has_new_config: true,
        };
        monitor.do_what_is_due();
        Ok(monitor)
    }

    /// Takes what must be known before any device is handed out.
    pub fn start_with(&mut self, inputs: Vec<Input>) {
        for input in inputs {
            self.take(input);
        }
        self.do_what_is_due();
    }

    pub fn run(mut self, inputs: &mpsc::Receiver<Input>) {
        loop {
            let timer = self.next_poll.min(self.next_scan);
            let due = self.trigger.due().map_or(timer, |due| due.min(timer));
            let first = inputs.recv_timeout(due.saturating_duration_since(Instant::now())).ok();
            let batch = first.into_iter().chain(inputs.try_iter().take(MOST_INPUTS_AT_ONCE));
            let replies: Vec<_> = batch.filter_map(|input| self.take(input)).collect();
            self.do_what_is_due();
            for (reply, result) in replies {
                let _ = reply.send(result); // The client has gone.
            }
        }
    }

    /// Acts on an input. Its answer, if it has one, is sent once the result is published.
    fn take(&mut self, input: Input) -> Option<(Reply, Result<()>)> {
        match input {
            Input::Wake => {}
            Input::Reload => {
                self.reload_config();
                self.next_scan = Instant::now();
            }
            Input::Probe(message) => self.handle_message(message),
            Input::Pods(pods) => {
                tracing::debug!(is_stale = pods.is_stale, "the kubelet's pods hold {:?}", pods.holds);
                self.holders.sightings_mut().pods = Some(pods);
                self.is_stale = true;
            }
            Input::Slurm(report) => {
                tracing::debug!(listed = ?report.listed, undrained = report.undrained, "Slurm has {} jobs here", report.jobs.len());
                self.holders.sightings_mut().slurm = report;
                self.is_stale = true;
            }
            Input::SiteHides(hides) => {
                tracing::debug!(hides, "read what the site hides from its users");
                self.site_hides = hides;
                self.is_stale = true;
            }
            Input::NodeCordons(selectors) => {
                let events = self.tracker.follow_node(selectors, &self.agent.published().inventory);
                self.agent.events.publish_all(events);
                self.is_stale = true;
            }
            Input::Action(action, id, peer, reply) => return Some((reply, self.apply(action, &id, peer))),
            Input::Pause(time, reply) => {
                self.scanner.pause(time);
                self.next_scan = Instant::now();
                return Some((reply, Ok(())));
            }
            Input::Recover(reply) => {
                let given_up = self.recover();
                self.do_what_is_due();
                let _ = reply.send(given_up); // The client has gone.
            }
            Input::Ping(reply) => return Some((reply, Ok(()))),
        }
        None
    }

    fn handle_message(&mut self, message: Message) {
        match message {
            Message::Report(report) => {
                if self.scanner.driver.take_report(report) {
                    self.next_scan = Instant::now();
                }
            }
            Message::Fault(fault) => self.take_fault(fault),
            // The probe's supervisor hands these to the sampler.
            Message::Samples(..) => {}
        }
    }

    /// Takes an error that a driver has announced.
    fn take_fault(&mut self, mut fault: Fault) {
        self.scanner.driver.classify(&mut fault, &self.config);
        let is_notice = fault.remedy.is_none();
        if !is_notice {
            // The fault may follow facts that have not been scanned yet.
            self.do_what_is_due();
            self.is_stale = true;
        }
        *lock(&self.agent.vendor_facts) = self.scanner.vendor_facts();
        let inventory = self.agent.published().inventory;
        self.tracker.note_fault(&fault, &inventory, Moment::now());

        // A fault of a usable device gets its event when it changes that device's health.
        let unchanged =
            inventory.devices.iter().filter(|device| fault.concerns(device) && (is_notice || !device.usable()));
        let devices: Vec<DeviceId> = unchanged.map(|device| device.id.clone()).collect();
        if !devices.is_empty() {
            self.agent.events.publish(Event::Reported { devices, fault });
        }
    }

    pub fn sample_line(&self) -> Arc<SampleLine> {
        self.scanner.sample_line()
    }

    /// Nothing changes unless it can be saved.
    fn apply(&mut self, action: OperatorAction, id: &DeviceId, peer: Credentials) -> Result<()> {
        // An action is judged by how the device is now.
        self.next_poll = Instant::now();
        self.do_what_is_due();
        let inventory = self.agent.published().inventory;
        let device = inventory.device(id).ok_or_else(|| Code::Unknown.because(format!("there is no device {id}")))?;
        let mut tracker = self.tracker.clone();
        tracker.apply(
            action.clone(),
            device,
            &inventory,
            self.reading.device(id).map(Device::health),
            Moment::now(),
        )?;
        self.store.save(tracker.saved())?;
        if tracker.saved() != self.tracker.saved() {
            let (kind, reason) = match action {
                OperatorAction::Cordon(reason) => (RecordKind::Cordoned, reason),
                OperatorAction::Uncordon => (RecordKind::Uncordoned, None),
                OperatorAction::Forget => (RecordKind::Forgotten, None),
            };
            self.agent.events.publish(Event::OperatorActed {
                kind,
                device: id.clone(),
                name: device.name.clone(),
                reason,
                by: Some(peer::actor(peer)),
            });
        }
        self.tracker = tracker;
        self.is_stale = true;
        Ok(())
    }

    /// Goes on without the cordons that cannot be read, and without the pods of a kubelet that is gone.
    fn recover(&mut self) -> Result<Vec<String>> {
        let mut given_up = Vec::new();
        if self.store.loss().is_some() {
            given_up.push(recovery::of_health(&self.store.recover()?));
        }
        let sightings = self.holders.sightings_mut();
        let is_silent = sightings.pods.as_ref().is_none_or(|pods| pods.is_stale);
        if self.agent.kubernetes.is_none() && is_silent && sightings.owners.awaits(Owner::Kubernetes) {
            sightings.owners.dismiss(Owner::Kubernetes);
            given_up.push(recovery::OF_PODS.to_owned());
        }
        self.is_stale = true;
        Ok(given_up)
    }

    fn do_what_is_due(&mut self) {
        let now = Instant::now();
        let is_scan = self.next_scan <= now || self.trigger.due().is_some_and(|due| due <= now);
        let is_round = is_scan || self.next_poll <= now;
        if is_round {
            if !self.last_config.file.is_being_written() {
                self.reload_config();
            }
            let failed_opens = self.scanner.machine.root.descriptor_shortages();
            let may_poll = !is_scan && !self.has_new_config && !self.trigger.has_no_watcher();
            let polled = if may_poll { self.scanner.poll(&self.config, &self.reading) } else { None };
            let mut reading = polled.unwrap_or_else(|| self.scan());
            // What a scan could not open is not missing, so the last one stands.
            let is_blind = self.scanner.machine.root.descriptor_shortages() != failed_opens;
            let problem =
                is_blind.then(|| "the devices cannot be read, because no more files can be opened".to_owned());
            self.agent.problems.set(
                Topic::Scan,
                "raise the agent's limit of open files; the last scan stands meanwhile",
                problem,
            );
            self.has_reading |= !is_blind;
            if is_blind {
                reading = self.reading.clone();
                self.next_scan = Instant::now() + self.config.health.poll.0;
            }
            self.is_stale |= is_scan
                || reading != self.reading
                || self.tracker.awaits_recovery()
                || self.store.is_behind()
                || self.holders.is_behind();
            self.reading = reading;
            self.next_poll = Instant::now() + self.config.health.poll.0;
        }
        let is_settling = self.scanner.is_settling(&self.reading);
        if is_round && !is_settling {
            self.is_stale |= self.holders.settle(&self.agent.holdings());
        }
        // Before a first whole scan, every device that was ever seen would count as missing.
        let must_publish = self.has_reading && (self.is_stale || self.has_new_config);
        if must_publish {
            self.publish(is_settling);
        }
        // Until the probe has answered, a file would lose its devices for a moment.
        if (must_publish || is_round) && !is_settling {
            self.exports.write();
        }
    }

    fn reload_config(&mut self) {
        let result = self.last_config.reload();
        let problem = result.as_ref().err().map(ToString::to_string);
        self.agent.problems.set(Topic::Config, "mend the file; the last good config stays in force", problem);
        if let Ok(config) = result
            && config != self.config
        {
            tracing::info!("read the changed config");
            self.config = config;
            self.has_new_config = true;
        }
    }

    fn scan(&mut self) -> Inventory {
        let had_events = self.trigger.take_events();
        self.trigger.listen();
        let next_step = "changes are found on a timer meanwhile; see fs.inotify.max_user_instances";
        self.agent.problems.set(Topic::Events, next_step, self.trigger.problems());
        self.agent.scans.fetch_add(1, Ordering::Relaxed);
        tracing::debug!(had_events, "scanning the node");
        let reading = self.scanner.scan(&self.config);
        self.agent.problems.replace(Topic::Links, Vec::from_iter(self.scanner.keep_links(&self.config, &reading)));
        self.next_scan = Instant::now() + if had_events { SECOND_LOOK } else { self.config.health.rescan.0 };
        reading
    }

    fn publish(&mut self, is_settling: bool) {
        if self.has_new_config {
            self.agent.set_config(&self.config);
        }
        let mut inventory = self.reading.clone();
        let round = Round { now: Moment::now(), recovery: self.config.health.recovery.0, is_settling };
        self.agent.events.publish_all(self.tracker.observe(&mut inventory, round));
        self.store.save_or_note(self.tracker.saved());
        self.agent.problems.set(Topic::State, "check the state folder", self.store.problem().cloned());
        self.scanner.machine.configure(&mut inventory, &self.config, self.scheduler());
        inventory.node.enforces_leases = self.config.leases.enforce;
        let published = self.with_holders(inventory);
        let before = self.agent.published();
        if self.has_new_config || !published.is_like(&before) {
            let warnings = Event::new_warnings(&before.inventory, &published.inventory);
            self.agent.publish(published.clone(), self.tracker.history(), is_settling);
            *lock(&self.agent.vendor_facts) = self.scanner.vendor_facts();
            self.agent.events.publish_all(warnings);
            let listen = self.config.metrics.listen;
            self.agent.metrics_address.send_if_modified(|address| std::mem::replace(address, listen) != listen);
            let progress = self.exports.render(self.config.exports(), &published);
            *lock(&self.agent.exports) = progress;
            if published.generation() != before.generation() {
                self.wake_slurm_thread();
            }
        }
        self.is_stale = false;
        self.has_new_config = false;
    }

    /// The default owner, where only the agent knows it.
    fn scheduler(&self) -> Option<Owner> {
        if self.agent.kubernetes.is_some() {
            return Some(Owner::Kubernetes);
        }
        self.holders.sightings().slurm.has_gres_conf.then_some(Owner::Slurm)
    }

    /// Saves the owners before anyone acts on them.
    fn with_holders(&mut self, mut inventory: Inventory) -> PublishedInventory {
        self.holders.follow(&inventory);
        let sightings = self.holders.sightings_mut();
        sightings.damage = self.store.loss().cloned();
        // Without the kubelet's side, pods count only until those from before have ended.
        if self.agent.kubernetes.is_none() && !sightings.owners.awaits(Owner::Kubernetes) {
            sightings.pods = None;
        }
        for (id, why) in sightings.pods.iter().flat_map(|pods| &pods.withheld) {
            if let Some(device) = inventory.devices.iter_mut().find(|device| device.id == *id) {
                device.occupancy.withheld.get_or_insert_with(|| why.clone());
            }
        }

        let mut settings = self.config.settings();
        settings.kubernetes.is_dra = self.agent.kubernetes == Some(Mode::Dra);
        let sightings = self.holders.sightings().clone();
        let mut published = PublishedInventory::with_sightings(inventory, Arc::new(settings), sightings)
            .with_policy(self.config.lease_policy());
        published.hides_users = self.config.privacy.hide_other_users.unwrap_or(self.site_hides);
        let failure = self.holders.save(published.file_mode()).err().map(|failure| failure.message);
        self.agent.problems.set(Topic::Holders, "check the state folder", failure);
        published
    }

    /// It needs the leases too, so the lease thread passes the word on once it follows the new owners.
    fn wake_slurm_thread(&self) {
        let slurm_thread = self.slurm_thread.clone();
        self.agent.send_lease_job(move |_, _| {
            let _ = slurm_thread.send(slurm_thread::Message::Wake); // The agent is stopping.
        });
    }
}
