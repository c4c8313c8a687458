//! Gives `top` one answer after another: from the agent, or from samples of its own.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use devagent_catalog::{Effort, Inventory, Selector};

use crate::base::failure::Result;
use crate::base::time::Moment;
use crate::client::agent::Client;
use crate::client::backend;
use crate::client::local::Local;
use crate::client::notice::{Notice, Notify};
use crate::config::global::Global;
use crate::machine::probe_process::message::Message;
use crate::machine::scanner::{Purpose, Scanner};
use crate::protocol::agent::{Feature, Status};
use crate::protocol::usage::{Usage, UsageQuery};
use crate::telemetry::readings::Readings;
use crate::telemetry::source::SampleSource;

pub enum Watcher {
    Agent(Client),
    Own(Box<OwnWatch>),
}

pub struct OwnWatch {
    local: Local,
    scanner: Scanner,
    messages: mpsc::Receiver<Message>,
    inventory: Inventory,
    scanned: Instant,
    source: SampleSource,
    readings: Readings,
    is_demo: bool,
}

impl Watcher {
    pub fn open(global: &Global, notify: Notify) -> Result<Self> {
        if let Some(client) = backend::find_agent(global)? {
            let why = match client.impatient().get::<Status>("/v1/status") {
                Ok(status) if status.has(Feature::Usage) => return Ok(Self::Agent(client)),
                Ok(_) => "the agent is of a release that takes no readings".to_owned(),
                Err(failure) => failure.message,
            };
            notify(Notice::Warning(format!("{why}; sampling instead, without its leases")));
        }
        OwnWatch::start(global, notify).map(Box::new).map(Self::Own)
    }

    /// `max_age` is how old the agent's readings may be.
    pub fn usage(&mut self, selectors: &[String], max_age: Duration) -> Result<Usage> {
        match self {
            Self::Agent(client) => {
                let select = Some(selectors.join(",")).filter(|terms| !terms.is_empty());
                client.query("/v1/usage", &UsageQuery { select, max_age_seconds: Some(max_age.as_secs_f64()) })
            }
            Self::Own(watch) => watch.usage(selectors),
        }
    }
}

impl OwnWatch {
    fn start(global: &Global, notify: Notify) -> Result<Self> {
        let mut local = Local::open(global, global.config_file().load()?, Purpose::Watch, notify)?;
        // Watching changes nothing, so it makes no device files either.
        local.config.leave_machine_alone();
        let (sender, messages) = mpsc::channel();
        let deliver = move |message| drop(sender.send(message));
        let mut scanner = Scanner::new(local.machine.clone(), &local.config, Arc::new(deliver));
        let is_demo = global.demo.is_some();
        let mut watch = Self {
            inventory: scanner.scan(&local.config),
            scanned: Instant::now(),
            source: SampleSource::new(local.machine.root.clone(), is_demo),
            local,
            scanner,
            messages,
            readings: Readings::default(),
            is_demo,
        };
        // The probe's own deadline ends this wait.
        while let Some(message) =
            watch.scanner.is_settling(&watch.inventory).then(|| watch.messages.recv().ok()).flatten()
        {
            if let Message::Report(report) = message {
                watch.scanner.driver.take_report(report);
            }
            watch.inventory = watch.scanner.scan(&watch.local.config);
        }
        Ok(watch)
    }

    fn usage(&mut self, selectors: &[String]) -> Result<Usage> {
        let config = &self.local.config;
        let mut has_new_facts = false;
        for message in self.messages.try_iter() {
            if let Message::Report(report) = message {
                has_new_facts |= self.scanner.driver.take_report(report);
            }
        }
        if has_new_facts || self.scanned.elapsed() > config.health.poll.0 {
            let polled = if has_new_facts { None } else { self.scanner.poll(config, &self.inventory) };
            self.inventory = polled.unwrap_or_else(|| self.scanner.scan(config));
            self.scanned = Instant::now();
        }
        self.local.publish(self.inventory.clone());
        let inventory = self.local.published.inventory.clone();
        let line = self.scanner.sample_line();
        let samples = self.source.take(&inventory, &|_| Effort::Full, &|cards| line.ask(cards));
        self.readings.add(&inventory, samples, Moment::now());
        let holdings = self.local.holdings(self.readings.processes());
        let mut inventory = holdings.devices(&self.local.published.inventory);
        Selector::narrow(selectors, &mut inventory)?;
        let mut usage =
            self.readings.usage(inventory, |device| holdings.processes(device), self.is_demo, Moment::now());
        let viewer = self.local.viewer();
        for device in &mut usage.devices {
            viewer.hide_in_usage(device);
        }
        Ok(usage)
    }
}
