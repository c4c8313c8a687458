//! Joins the health tracker to the clock, its files and the agent's events.

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::{Device, DeviceId, Fault, FaultCode, Inventory};

use crate::base::failure::{Code, Result};
use crate::base::sync::lock;
use crate::base::time::Moment;
use crate::daemon::input::OperatorRequest;
use crate::daemon::peer;
use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::health::saved::{History, SavedHealth};
use crate::health::store::Store;
use crate::health::tracker::{OperatorAction, Round, Tracker};
use crate::machine::nvidia::dcgm::FaultXids;
use crate::protocol::events::Event;
use crate::protocol::history::RecordKind;

pub(super) struct HealthKeeper {
    agent: Arc<Agent>,
    tracker: Tracker,
    pub store: Store,
    fault_xids: FaultXids,
}

impl HealthKeeper {
    pub fn new(agent: Arc<Agent>, store: Store, saved: SavedHealth, boot: String) -> Self {
        let mut tracker = Tracker::new(saved, boot);
        if agent.kubernetes.is_none() {
            // An agent that follows no Node lifts the cordons that a Node has set. No device is
            // listed yet, so there are no events to publish.
            let _ = tracker.follow_node(Vec::new(), &agent.published().inventory);
        }
        Self {
            agent,
            tracker,
            store,
            fault_xids: FaultXids::new(),
        }
    }

    /// Whether an unchanged reading must still be judged: a device waits to recover, or the files
    /// have to be saved again.
    pub fn has_pending_work(&self) -> bool {
        self.tracker.awaits_recovery() || self.store.needs_save()
    }

    pub fn history(&self) -> History {
        self.tracker.history()
    }

    /// Gives the devices of a reading their health over time, and saves that.
    pub fn judge(&mut self, inventory: &mut Inventory, recovery: Duration, is_settling: bool) {
        let round = Round {
            now: Moment::now(),
            recovery,
            is_settling,
        };
        let events = self.tracker.observe(inventory, round);
        self.agent.events.publish_all(events);
        self.follow_xids(inventory);

        self.store.save_or_note(self.tracker.saved());
        let problem = self.store.problem().cloned();
        self.agent
            .problems
            .set(Topic::State, "check the state folder", problem);
    }

    /// A device keeps its XID for as long as it has a fault, even if a poll then names the fault
    /// differently.
    fn follow_xids(&mut self, inventory: &Inventory) {
        let before = std::mem::take(&mut self.fault_xids);
        for device in &inventory.devices {
            let faults = self.tracker.saved().faults_of(device);
            if faults.is_empty() {
                continue;
            }
            let named = faults.into_iter().find_map(|fault| fault.xid);
            if let Some(xid) = named.or(before.get(&device.id).copied()) {
                self.fault_xids.insert(device.id.clone(), xid);
            }
        }
        lock(&self.agent.fault_xids).clone_from(&self.fault_xids);
    }

    pub fn follow_node_cordons(&mut self, selectors: Vec<String>) {
        let events = self
            .tracker
            .follow_node(selectors, &self.agent.published().inventory);
        self.agent.events.publish_all(events);
    }

    pub fn note_fault(&mut self, fault: Fault) {
        let inventory = self.agent.published().inventory;
        self.tracker.note_fault(&fault, &inventory, Moment::now());

        let FaultCode::Xid(xid) = fault.code;
        for device in &inventory.devices {
            if fault.remedy.is_some() && fault.concerns(device) {
                self.fault_xids.entry(device.id.clone()).or_insert(xid);
            }
        }

        let devices = devices_with_unchanged_health(&fault, &inventory);
        if !devices.is_empty() {
            self.agent
                .events
                .publish(Event::FaultReported { devices, fault });
        }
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
        let polled_health = reading.device(id).map(Device::health);
        tracker.apply(
            request.action.clone(),
            device,
            &inventory,
            polled_health,
            Moment::now(),
        )?;
        self.store.save(tracker.saved())?;

        if tracker.saved() != self.tracker.saved() {
            self.agent.events.publish(operator_event(request, device));
        }
        self.tracker = tracker;
        Ok(())
    }
}

/// The devices for which a fault needs an event of its own. The others that it concerns get one
/// when their health changes.
fn devices_with_unchanged_health(fault: &Fault, inventory: &Inventory) -> Vec<DeviceId> {
    let is_notice = fault.remedy.is_none();
    inventory
        .devices
        .iter()
        .filter(|device| fault.concerns(device) && (is_notice || !device.usable()))
        .map(|device| device.id.clone())
        .collect()
}

fn operator_event(request: OperatorRequest, device: &Device) -> Event {
    let (kind, reason) = match request.action {
        OperatorAction::Cordon(reason) => (RecordKind::Cordoned, reason),
        OperatorAction::Uncordon => (RecordKind::Uncordoned, None),
        OperatorAction::Forget => (RecordKind::Forgotten, None),
    };
    Event::OperatorActed {
        kind,
        device: request.device,
        name: device.name.clone(),
        reason,
        by: Some(peer::actor(request.operator)),
    }
}
