//! Gives `top` one answer after another: from the agent, or from samples of its own.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use devagent_catalog::{Effort, Inventory, Problem, Selector, text};

use crate::base::failure::Result;
use crate::base::time::Moment;
use crate::client::agent::Client;
use crate::client::backend;
use crate::client::local::Local;
use crate::client::notice::{Notice, Notify};
use crate::config::global::Global;
use crate::machine::probe_process::message::Message;
use crate::machine::scanner::{Purpose, Scanner};
use crate::protocol::agent::Feature;
use crate::protocol::usage::{Interval, Usage, UsageQuery};
use crate::telemetry::overdue::Overdue;
use crate::telemetry::readings::Readings;
use crate::telemetry::source::SampleSource;

pub enum Watcher {
    Agent(Client),
    Own(Box<OwnWatch>),
}

/// Scans and samples the node in this process.
pub struct OwnWatch {
    local: Local,
    scanner: Scanner,
    /// What the scanner's probe process sends.
    messages: mpsc::Receiver<Message>,
    inventory: Inventory,
    last_scan: Instant,
    source: SampleSource,
    readings: Readings,
    overdue: Overdue,
    /// The problems of the last round, of which the user has been told.
    problems: Vec<Problem>,
    notify: Notify,
    is_demo: bool,
}

impl Watcher {
    pub fn open(global: &Global, notify: Notify) -> Result<Self> {
        if let Some(client) = backend::find_agent(global)? {
            let why = match client.status() {
                Ok(status) if status.has(Feature::Usage) => return Ok(Self::Agent(client)),
                Ok(_) => "the agent is of a release that takes no readings".to_owned(),
                Err(failure) => failure.message,
            };
            notify(Notice::Warning(format!(
                "{why}; sampling instead, without its leases"
            )));
        }
        Ok(Self::Own(Box::new(OwnWatch::start(global, notify)?)))
    }

    /// `max_age` is how old the agent's readings may be.
    pub fn usage(&mut self, selectors: &[String], max_age: Duration) -> Result<Usage> {
        match self {
            Self::Agent(client) => {
                let terms = selectors.join(",");
                let query = UsageQuery {
                    select: if terms.is_empty() { None } else { Some(terms) },
                    max_age_seconds: Some(max_age.as_secs_f64()),
                };
                client.query("/v1/usage", &query)
            }
            Self::Own(watch) => watch.usage(selectors),
        }
    }
}

impl OwnWatch {
    pub fn start(global: &Global, notify: Notify) -> Result<Self> {
        let mut local = Local::open(global, global.config_file().load()?, Purpose::Watch, notify)?;
        // Watching changes nothing, so it makes no device files either.
        local.config.leave_machine_alone();

        let (sender, messages) = mpsc::channel();
        // A send fails only once the watch has ended.
        let deliver = Arc::new(move |message| drop(sender.send(message)));
        let mut scanner = Scanner::new(local.machine.clone(), &local.config, deliver);

        let is_demo = global.demo.is_some();
        let mut watch = Self {
            inventory: scanner.scan(&local.config),
            last_scan: Instant::now(),
            source: SampleSource::new(local.machine.root.clone(), is_demo),
            local,
            scanner,
            messages,
            readings: Readings::default(),
            overdue: Overdue::default(),
            problems: Vec::new(),
            notify,
            is_demo,
        };
        watch.wait_for_probe();
        Ok(watch)
    }

    /// Waits for the probe's first answer. The probe's own deadline ends this wait.
    fn wait_for_probe(&mut self) {
        while self.scanner.is_settling(&self.inventory) {
            let Ok(message) = self.messages.recv() else {
                return;
            };
            if let Message::Report(report) = message {
                self.scanner.driver.take_report(report);
            }
            self.inventory = self.scanner.scan(&self.local.config);
        }
    }

    /// Takes a round of readings, and returns the devices with what they did since the last one.
    pub fn take_round(&mut self) -> (Inventory, Interval) {
        self.update_inventory();
        self.local.publish(self.inventory.clone());
        (self.inventory.clone(), self.take_samples())
    }

    fn usage(&mut self, selectors: &[String]) -> Result<Usage> {
        self.update_inventory();
        self.local.publish(self.inventory.clone());
        self.take_samples();

        let holdings = self.local.holdings(self.readings.processes());
        self.source.set_leased(&holdings.leased_devices());
        let mut inventory = holdings.devices(&self.local.published.inventory);
        Selector::narrow(selectors, &mut inventory)?;

        let mut usage = self.readings.usage(
            inventory,
            |device| holdings.processes(device),
            self.is_demo,
            Moment::now(),
        );
        let viewer = self.local.viewer();
        for device in &mut usage.devices {
            viewer.hide_in_usage(device);
        }
        Ok(usage)
    }

    /// Scans if the probe has sent new facts, and otherwise polls when that is due.
    fn update_inventory(&mut self) {
        let mut has_new_facts = false;
        for message in self.messages.try_iter() {
            if let Message::Report(report) = message {
                has_new_facts |= self.scanner.driver.take_report(report);
            }
        }

        let config = &self.local.config;
        if has_new_facts {
            self.inventory = self.scanner.scan(config);
        } else if self.last_scan.elapsed() > config.health.poll.0 {
            let polled = self.scanner.poll(config, &self.inventory);
            self.inventory = polled.unwrap_or_else(|| self.scanner.scan(config));
        } else {
            return;
        }
        self.last_scan = Instant::now();
    }

    fn take_samples(&mut self) -> Interval {
        let inventory = &self.local.published.inventory;
        let line = self.scanner.sample_channel();
        let samples = self
            .source
            .take(inventory, &|_| Effort::Full, &|cards| line.ask(cards));

        let problems = self.overdue.follow(inventory, &samples);
        for problem in &problems {
            if !self.problems.contains(problem) {
                (self.notify)(Notice::Warning(text::printable(&problem.message)));
            }
        }
        self.problems = problems;
        self.readings.add(inventory, samples, Moment::now())
    }
}
