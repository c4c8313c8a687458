//! Joins the health tracker to the clock, its files and the agent's events.

use std::cell::LazyCell;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use devagent_catalog::{Announcement, Device, DeviceId, Holder, Inventory, Selector};
use devagent_exporters::kubernetes::ForgetRequest;
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::sync::lock;
use crate::base::time::Moment;
use crate::config::keys::HealthConfig;
use crate::daemon::input::OperatorRequest;
use crate::daemon::peer;
use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::health::fences::RepairChange;
use crate::health::round::Round;
use crate::health::saved::{History, LogCursor, SavedHealth};
use crate::health::store::Store;
use crate::health::tracker::{OperatorAction, Tracker};
use crate::protocol::events::{Event, NamedDevice};
use crate::protocol::history::{Actor, RecordKind};

/// How long a new fault waits for the lease thread to say who holds the device.
const HOLDERS_TIMEOUT: Duration = Duration::from_millis(25);
const NODE_FORGET_REASON: &str = "the Node's annotation devagent.io/forget named it";

pub(super) struct HealthKeeper {
    agent: Arc<Agent>,
    tracker: Tracker,
    pub store: Store,
}

impl HealthKeeper {
    pub fn new(agent: Arc<Agent>, store: Store, saved: SavedHealth, boot: String) -> Self {
        let mut tracker = Tracker::new(saved, boot);
        if agent.kubernetes.is_none() {
            // An agent that follows no Node lifts the cordons that a Node has set. No device is
            // listed yet, so there are no events to publish.
            let _ = tracker.follow_node(Vec::new(), &agent.published().inventory);
        }
        lock(&agent.repairs.fences).clone_from(&tracker.saved().fences);
        Self {
            agent,
            tracker,
            store,
        }
    }

    /// Whether an unchanged reading must still be judged: a device waits to recover, a grace time
    /// has ended, or the files have to be saved again.
    pub fn has_pending_work(&self) -> bool {
        self.tracker.awaits_recovery()
            || self.tracker.has_grace_ended(Moment::now())
            || self.store.needs_save()
    }

    pub fn history(&self) -> History {
        self.tracker.history()
    }

    /// Gives the devices of a reading their health over time, and saves that. Returns the
    /// changes.
    pub fn judge(
        &mut self,
        inventory: &mut Inventory,
        config: &HealthConfig,
        is_settling: bool,
    ) -> Vec<Event> {
        // Only a new fault needs the holders.
        let held = LazyCell::new(|| held_devices(&self.agent));
        let holders_of = |id: &DeviceId| first_holders(&held, id);

        let round = Round {
            now: Moment::now(),
            config,
            is_settling,
            holders_of: &holders_of,
        };
        let events = self.tracker.observe(inventory, round);

        self.store.save_or_note(self.tracker.saved());
        let problem = self.store.problem().cloned();
        self.agent
            .problems
            .set(Topic::State, "check the state folder", problem);
        events
    }

    pub fn follow_node_cordons(&mut self, selectors: Vec<String>) {
        let events = self
            .tracker
            .follow_node(selectors, &self.agent.published().inventory);
        self.agent.events.publish_all(events);
    }

    /// Carries out the Node's forget annotation, unless that has been done. `None` says that the
    /// Node has none. Returns why any device was not forgotten.
    pub fn forget_for_node(
        &mut self,
        request: Option<ForgetRequest>,
        reading: &Inventory,
    ) -> Vec<String> {
        let Some(request) = request else {
            self.tracker.note_node_forget(None);
            return Vec::new();
        };
        let mut tracker = self.tracker.clone();
        if !tracker.note_node_forget(Some(request.text)) {
            return Vec::new();
        }

        let inventory = self.agent.published().inventory;
        let (devices, mut refusals) = select(&request.selectors, &inventory);
        let mut events = Vec::new();
        for device in devices {
            let polled_health = reading.device(&device.id).map(Device::reading);
            match tracker.forget(device, polled_health.as_ref()) {
                Ok(()) => events.push(Event::OperatorActed {
                    kind: RecordKind::Forgotten,
                    device: device.id.clone(),
                    name: device.name.clone(),
                    reason: Some(NODE_FORGET_REASON.to_owned()),
                    by: None,
                }),
                Err(failure) => refusals.push(failure.message),
            }
        }

        // One write has both the effect and the request, so that no restart repeats or loses it.
        if let Err(failure) = self.store.save(tracker.saved()) {
            return vec![failure.message];
        }
        self.tracker = tracker;
        self.agent.events.publish_all(events);
        refusals
    }

    /// The announcement takes effect in the next [`Self::judge`].
    pub fn announce(&mut self, announcement: Announcement) {
        self.tracker.announce(announcement);
    }

    pub fn log_cursor(&self) -> LogCursor {
        self.tracker.saved().log_cursor
    }

    /// The cursor is saved in the next [`Self::judge`], in one write with the faults.
    pub fn advance_log_cursor(&mut self, sequence: Option<u64>) {
        self.tracker.advance_log_cursor(sequence);
    }

    /// Nothing changes unless it can be saved.
    pub fn apply_repair(&mut self, change: RepairChange, reading: &Inventory) -> Result<()> {
        let mut tracker = self.tracker.clone();
        tracker.apply_repair(change, reading, Moment::now());
        self.store.save(tracker.saved())?;
        lock(&self.agent.repairs.fences).clone_from(&tracker.saved().fences);
        self.tracker = tracker;
        Ok(())
    }

    /// Carries out an operator's action. Nothing changes unless it can be saved. `reading` has the
    /// health that the last poll found.
    pub fn apply(&mut self, request: OperatorRequest, reading: &Inventory) -> Result<()> {
        let inventory = self.agent.published().inventory;
        let id = &request.device;
        let Some(device) = inventory.device(id) else {
            return Err(Code::Unknown.because(format!("there is no device {id}")));
        };

        let mut tracker = self.tracker.clone();
        let polled_health = reading.device(id).map(Device::reading);
        let actor = peer::actor(request.operator);
        tracker.apply(
            request.action.clone(),
            &actor,
            device,
            &inventory,
            polled_health.as_ref(),
            Moment::now(),
        )?;
        self.store.save(tracker.saved())?;

        let is_test = matches!(request.action, OperatorAction::Tested(_));
        if is_test || tracker.saved() != self.tracker.saved() {
            self.agent
                .events
                .publish(operator_event(request, actor, device));
        }
        self.tracker = tracker;
        Ok(())
    }
}

/// The devices that the terms select, and what is wrong with each term that selects none.
fn select<'a>(terms: &[String], inventory: &'a Inventory) -> (Vec<&'a Device>, Vec<String>) {
    let mut selectors = Vec::new();
    let mut errors = Vec::new();
    for term in terms {
        match Selector::parse(term, inventory) {
            Ok(selector)
                if inventory
                    .devices
                    .iter()
                    .any(|device| selector.matches(device)) =>
            {
                selectors.push(selector);
            }
            Ok(_) => errors.push(format!("no device matches {term:?}")),
            Err(error) => errors.push(error.to_string()),
        }
    }

    let devices = inventory
        .devices
        .iter()
        .filter(|device| selectors.iter().any(|selector| selector.matches(device)))
        .collect_vec();
    (devices, errors)
}

/// The devices with their holders: as they are now, and as they were a moment ago, before a fault
/// may have killed one.
fn held_devices(agent: &Agent) -> Vec<Inventory> {
    let earlier = agent.holdings();
    let (reply, answer) = mpsc::channel();
    agent.send_lease_job(move |service, _| {
        // The monitor may have stopped waiting.
        let _ = reply.send(service.holdings());
    });

    let published = agent.published().inventory;
    let mut held = Vec::new();
    if let Ok(present) = answer.recv_timeout(HOLDERS_TIMEOUT) {
        held.push(present.devices(&published));
    }
    held.push(earlier.devices(&published));
    held
}

/// A device's holders in the first of these inventories in which it has any.
fn first_holders(inventories: &[Inventory], id: &DeviceId) -> Vec<Holder> {
    for inventory in inventories {
        if let Some(device) = inventory.device(id)
            && !device.occupancy.holders.is_empty()
        {
            return device.occupancy.holders.clone();
        }
    }
    Vec::new()
}

fn operator_event(request: OperatorRequest, actor: Actor, device: &Device) -> Event {
    let (kind, reason) = match request.action {
        OperatorAction::Cordon(reason) => (RecordKind::Cordoned, reason),
        OperatorAction::Uncordon => (RecordKind::Uncordoned, None),
        OperatorAction::Forget => (RecordKind::Forgotten, None),
        OperatorAction::Tested(report) => {
            return Event::Tested {
                device: NamedDevice::of(device),
                report,
                by: actor,
            };
        }
    };
    Event::OperatorActed {
        kind,
        device: request.device,
        name: device.name.clone(),
        reason,
        by: Some(actor),
    }
}
