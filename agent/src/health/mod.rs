//! Health over time. A scan says how a device is now; the tracker adds what only memory can tell: since when, whether it
//! has been well for long enough, what an operator has said, and what is gone.

mod roster;
mod store;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use devagent_catalog::nvidia::XidClass;
use devagent_catalog::probes::nvml::XidEvent;
use devagent_catalog::{Device, DeviceId, Health, HealthState, Inventory, Numbering};
use serde::{Deserialize, Serialize};

use self::roster::Roster;
use self::store::Store;
use crate::config::HealthConfig;
use crate::desk::protocol::Transition;
use crate::failure::{Code, Result};

const HISTORY: usize = 20;
/// A fault within this time of a recovery doubles the wait for the next one.
const RELAPSE: Duration = Duration::from_secs(600);

/// All that outlives the agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Memory {
    boot: String,
    roster: Roster,
    cordons: BTreeMap<DeviceId, Health>,
    /// Of this boot only.
    records: BTreeMap<DeviceId, Record>,
    history: BTreeMap<DeviceId, VecDeque<Transition>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    /// Stands until the device has been well for long enough.
    fault: Option<Health>,
    /// Stands until it is acknowledged.
    latched: Option<Health>,
    /// The reason of a reading that an operator has acknowledged.
    acknowledged: Option<String>,
}

#[derive(Default)]
struct Clock {
    well_since: Option<Instant>,
    recovered: Option<Instant>,
}

#[derive(Clone, Debug)]
pub enum Order {
    Cordon(Option<String>),
    Uncordon,
    Forget,
}

pub struct Tracker {
    memory: Memory,
    clocks: HashMap<DeviceId, Clock>,
    store: Store,
}

fn now(health: Health) -> Health {
    let mut health = health;
    health.since = Some(SystemTime::now());
    health
}

impl Tracker {
    pub fn open(state_dir: &Path, boot: String) -> Result<Self> {
        let (store, mut memory) = Store::open(state_dir)?;
        if memory.boot != boot {
            memory.boot = boot;
            memory.records.clear();
            memory.roster.reboot();
        }
        Ok(Self { memory, clocks: HashMap::new(), store })
    }

    /// What is wrong with the state file, if anything.
    pub fn problems(&self) -> impl Iterator<Item = &String> {
        self.store.problems()
    }

    /// Whether time alone can change what [`Self::observe`] gives or saves.
    pub fn has_work(&self) -> bool {
        self.store.is_behind() || self.memory.records.values().any(|record| record.fault.is_some())
    }

    /// A scan as it is to be published. While `is_settling`, NVML has yet to say which GPUs there are.
    pub fn observe(&mut self, mut inventory: Inventory, config: &HealthConfig, is_settling: bool) -> Inventory {
        self.memory.roster.complete(&mut inventory, is_settling);
        for device in &mut inventory.devices {
            let health = self.judge(device, config.recovery.0);
            let is_passing = is_settling && health.state == HealthState::Incomplete;
            device.set_health(if is_passing { health } else { self.log(device, health) });
        }
        if !is_settling {
            let is_listed = |id: &DeviceId| inventory.device(id).is_some();
            self.memory.history.retain(|id, _| is_listed(id));
            self.memory
                .records
                .retain(|id, record| *record != Record::default() && (is_listed(id) || record.latched.is_some()));
            self.clocks.retain(|id, _| is_listed(id));
        }
        self.store.save_or_note(&self.memory);
        inventory
    }

    fn judge(&mut self, device: &Device, recovery: Duration) -> Health {
        let (record, clock) = (
            self.memory.records.entry(device.id.clone()).or_default(),
            self.clocks.entry(device.id.clone()).or_default(),
        );
        let mut reading = device.health().clone();
        if reading.state == HealthState::Healthy {
            record.acknowledged = None;
        }
        if reading.latched && record.acknowledged == reading.reason {
            reading = Health::healthy();
        }
        let wait = if clock.recovered.is_some_and(|recovered| recovered.elapsed() < RELAPSE) {
            recovery * 2
        } else {
            recovery
        };
        match reading.state {
            HealthState::Unhealthy => {
                let since = record.fault.as_ref().and_then(|fault| fault.since);
                record.fault.insert(reading.clone()).since = since.or(Some(SystemTime::now()));
                clock.well_since = None;
            }
            HealthState::Healthy if record.fault.is_some() => {
                if clock.well_since.get_or_insert_with(Instant::now).elapsed() >= wait {
                    (record.fault, *clock) = (None, Clock { well_since: None, recovered: Some(Instant::now()) });
                }
            }
            // A failed probe clears nothing.
            _ => clock.well_since = None,
        }
        let mut fault = record.latched.clone().or_else(|| record.fault.clone());
        if let Some(fault) =
            fault.as_mut().filter(|_| record.latched.is_none() && reading.state != HealthState::Unhealthy)
        {
            fault.clears = Some(format!("it has stayed well for {}", humantime::format_duration(wait)));
        }
        let cordon = self.memory.cordons.iter().find(|(id, _)| covers(id, device)).map(|(_, cordon)| cordon.clone());
        match reading.state {
            HealthState::Missing => reading,
            HealthState::Incomplete => cordon.or(record.latched.clone()).unwrap_or(reading),
            _ => cordon.or(fault).unwrap_or(reading),
        }
    }

    /// Adds a change to the device's history, and dates the state by it.
    fn log(&mut self, device: &Device, mut health: Health) -> Health {
        let history = self.memory.history.entry(device.id.clone()).or_default();
        let reason = health.reason.clone().filter(|_| health.state != HealthState::Healthy);
        let is_new = history
            .back()
            .map_or(health.state != HealthState::Healthy, |last| (last.state, &last.reason) != (health.state, &reason));
        if is_new {
            let why = reason.as_deref().map(|reason| format!(": {reason}")).unwrap_or_default();
            tracing::info!(
                "{}",
                devagent_catalog::text::printable(&format!("{} is {}{why}", device.name, health.state))
            );
            history.push_back(Transition { time: SystemTime::now(), state: health.state, reason });
            history.drain(..history.len().saturating_sub(HISTORY));
        }
        let entered = history.iter().rev().take_while(|past| past.state == health.state).last();
        health.since = health.since.or(entered.map(|entered| entered.time));
        health
    }

    pub fn history(&self) -> BTreeMap<DeviceId, VecDeque<Transition>> {
        self.memory.history.clone()
    }

    pub fn note_xid(&mut self, event: XidEvent, inventory: &Inventory, config: &HealthConfig) {
        let (usual, meaning) = XidClass::of(event.xid);
        let reason = format!("XID {}{}", event.xid, meaning.map(|meaning| format!(": {meaning}")).unwrap_or_default());
        let is_hit = |device: &&Device| {
            let instance = device.number(Numbering::GpuInstance);
            device.pci == Some(event.pci)
                && (event.gpu_instance.is_none() || instance.is_none() || instance == event.gpu_instance)
        };
        for device in inventory.devices.iter().filter(is_hit) {
            let record = self.memory.records.entry(device.id.clone()).or_default();
            match config.xid.get(&event.xid).copied().unwrap_or(usual) {
                XidClass::Ignore => {}
                XidClass::Latched => {
                    record.latched.get_or_insert_with(|| now(Health::latched(&reason, "the node reboots")));
                }
                _ => {
                    record.fault = Some(now(Health::unhealthy(&reason, "no error follows")));
                    self.clocks.entry(device.id.clone()).or_default().well_since = None;
                }
            }
        }
    }

    /// Carries out an order for a published device. `reading` is how the last scan found it. Nothing changes unless it
    /// can be saved.
    pub fn obey(
        &mut self,
        order: Order,
        device: &Device,
        inventory: &Inventory,
        reading: Option<&Health>,
    ) -> Result<()> {
        let card = device.card_id();
        let siblings =
            inventory.devices.iter().filter(|other| card.is_some() && other.card_id() == card && other.id != device.id);
        let mut memory = self.memory.clone();
        match order {
            Order::Cordon(reason) => {
                let cordon = Health::new(
                    HealthState::Cordoned,
                    reason.unwrap_or_else(|| "cordoned by an operator".to_owned()),
                    "`devagent uncordon` is run",
                );
                // With its last partition it is the card that is cordoned, however it is divided later.
                let is_whole = siblings.clone().all(|other| memory.cordons.keys().any(|id| covers(id, other)));
                let card = card.clone().filter(|_| is_whole);
                memory
                    .cordons
                    .retain(|id, _| card.is_none() || siblings.clone().chain([device]).all(|other| other.id != *id));
                memory.cordons.insert(card.unwrap_or_else(|| device.id.clone()), now(cordon));
            }
            Order::Uncordon => {
                if let Some(cordon) = card.as_ref().and_then(|card| memory.cordons.remove(card)) {
                    memory.cordons.extend(siblings.map(|other| (other.id.clone(), cordon.clone())));
                }
                memory.cordons.remove(&device.id);
            }
            Order::Forget => {
                let record = memory.records.entry(device.id.clone()).or_default();
                let standing =
                    reading.filter(|reading| !reading.is_usable() && !reading.latched && record.latched.is_none());
                if let Some(Health { reason: Some(reason), clears: Some(clears), .. }) = standing {
                    return Err(Code::Busy.because(format!(
                        "{} still has its fault ({reason}), which clears when {clears}",
                        device.name
                    )));
                }
                let acknowledged = reading.filter(|reading| reading.latched).and_then(|reading| reading.reason.clone());
                *record = Record { acknowledged, ..Record::default() };
                if device.health().state == HealthState::Missing {
                    memory.roster.forget(&device.id);
                    memory.cordons.remove(&device.id);
                }
            }
        }
        self.store.save(&memory)?;
        self.memory = memory;
        Ok(())
    }
}

/// A cordon of a card holds for the partitions that it is later divided into.
fn covers(cordoned: &DeviceId, device: &Device) -> bool {
    device.id == *cordoned || device.card_id().as_ref() == Some(cordoned)
}
