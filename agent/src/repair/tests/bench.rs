//! A made-up node around the real health tracker. Only what it has saved outlives a kill.

use std::collections::BTreeMap;
use std::sync::Arc;

use devagent_catalog::{
    Announcement, Device, DeviceId, FaultCode, FaultSource, Figures, Holder, HolderKind, Inventory,
    Remedy, ResetScope, Subject, TestError, TestLevel, Verdict,
};
use serde_json::{Value, json};

use crate::base::failure::{Code, Result};
use crate::base::testing::inventory_of;
use crate::base::time::Moment;
use crate::config::keys::Config;
use crate::config::repair::{Cure, RepairConfig};
use crate::health::fences::RepairChange;
use crate::health::round::Round;
use crate::health::saved::SavedHealth;
use crate::health::tracker::{OperatorAction, Tracker};
use crate::protocol::events::Event;
use crate::protocol::history::Actor;
use crate::protocol::repairs::Step;
use crate::protocol::selftest::{TestReport, TestResult};
use crate::repair::order::Receipt;
use crate::repair::plan::Card;
use crate::repair::runner::{Node, Runner, Sight};
use crate::repair::scheduler::{Need, Readiness, Scheduler};
use crate::repair::state::{Asked, Repairs};

/// What it takes for a card to pass its test again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    CuredByReset,
    CuredByReboot,
    Lasting,
}

pub struct World {
    pub config: Config,
    scan: Inventory,
    tracker: Tracker,
    pub published: Inventory,
    seconds: u64,
    boots: u32,
    saved: Value,
    pub damage: BTreeMap<String, Damage>,
    /// The devices that a job holds.
    pub held: Vec<&'static str>,
    pub opener: Option<String>,
    pub has_tests: bool,
    /// Why the tests cannot be made for now.
    pub test_error: Option<TestError>,
    pub is_recording: bool,
    /// What the privileged process answers in place of a reset.
    pub reset_refusal: Option<Receipt>,
    pub cluster_wait: Option<&'static str>,
    last_order: Option<String>,
    is_rebooting: bool,
    pub has_turn: bool,
    pub has_counted_failure: bool,
    /// Each reset, reboot and test.
    pub acts: Vec<Step>,
    pub last_level: TestLevel,
    pub events: Vec<String>,
    /// The agent is killed in this many halves of a call: before its effect, or after it.
    pub life: Option<usize>,
}

pub struct Bench {
    pub world: World,
    pub runner: Runner,
}

fn root() -> Actor {
    Actor {
        uid: 0,
        user: None,
        login: None,
    }
}

impl Bench {
    pub fn new(machine: &str, allow: &[Cure]) -> Self {
        let scan = inventory_of(machine);
        let mut config = Config::default();
        config.repair.allow = allow.to_vec();
        config.health.repeats = 0;
        let mut world = World {
            config,
            published: scan.clone(),
            scan,
            tracker: Tracker::new(SavedHealth::default(), "0".to_owned()),
            seconds: 0,
            boots: 0,
            saved: json!({}),
            damage: BTreeMap::new(),
            held: Vec::new(),
            opener: None,
            has_tests: true,
            test_error: None,
            is_recording: false,
            reset_refusal: None,
            cluster_wait: None,
            last_order: None,
            is_rebooting: false,
            has_turn: false,
            has_counted_failure: false,
            acts: Vec::new(),
            last_level: TestLevel::Quick,
            events: Vec::new(),
            life: None,
        };
        world.observe();
        let mut bench = Self {
            world,
            runner: Runner::new(Repairs::default()),
        };
        bench.restart();
        bench
    }

    pub fn restart(&mut self) {
        let mut repairs: Repairs = serde_json::from_value(self.world.saved.clone()).unwrap();
        let (boot, now) = (self.world.boots.to_string(), self.world.now());
        repairs.start(&boot, &self.world.tracker.saved().fences, now);
        self.runner = Runner::new(repairs);
        self.world.life = None;
    }

    pub fn reboot(&mut self) {
        let world = &mut self.world;
        world.boots += 1;
        world.is_rebooting = false;
        world.damage.retain(|_, damage| *damage == Damage::Lasting);
        world.tracker = Tracker::new(world.tracker.saved().clone(), world.boots.to_string());
        world.observe();
        self.restart();
    }

    /// Lets this many seconds pass, with one step in each. Returns early after a kill.
    pub fn run(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.world.seconds += 1;
            let result = self.runner.step(&mut self.world);
            if self.world.life == Some(0) {
                return;
            }
            result.unwrap();
            if self.world.is_rebooting {
                let life = self.world.life;
                self.reboot();
                self.world.life = life;
            }
        }
    }

    pub fn ask(&mut self, name: &str, may_reboot: bool) {
        let card = Card::find(&self.world.device(name).id, &self.world.published).unwrap();
        let asked = Asked {
            by: root(),
            may_reboot,
            overrules_cordon: card.is_cordoned(),
        };
        self.runner.repairs.ask(&card, asked);
    }

    /// What `devagent repair` would say of the first card that has an entry.
    pub fn status(&self) -> String {
        let entries = self.runner.repairs.entries();
        entries.first().map(|it| it.describe()).unwrap_or_default()
    }
}

impl World {
    pub fn device(&self, name: &str) -> &Device {
        let mut devices = self.published.devices.iter();
        devices.find(|device| device.name == name).unwrap()
    }

    pub fn unusable(&self) -> String {
        let unusable = self.published.devices.iter().filter(|it| !it.usable());
        devagent_catalog::text::folded(unusable.map(|device| device.name.as_str()))
    }

    pub fn fail(&mut self, name: &str, remedy: Remedy, damage: Damage) {
        self.damage.insert(name.to_owned(), damage);
        self.announce(name, FaultCode::Xid(48), remedy);
    }

    pub fn announce(&mut self, name: &str, code: FaultCode, remedy: Remedy) {
        self.tracker.announce(Announcement {
            subject: Subject::Card(self.device(name).pci.unwrap()),
            code,
            source: FaultSource::Kernel,
            reason: "it broke".to_owned(),
            verdict: Verdict::Fault(remedy),
        });
        self.observe();
    }

    pub fn operate(&mut self, action: OperatorAction, name: &str) {
        let device = self.device(name).clone();
        let now = self.now();
        self.tracker
            .apply(action, &root(), &device, &self.published, None, now)
            .unwrap();
        self.observe();
    }

    fn observe(&mut self) {
        self.published = self.scan.clone();
        let round = Round {
            now: Moment::at(self.seconds),
            config: &self.config.health,
            is_settling: false,
            holders_of: &|_| Vec::new(),
        };
        let _events = self.tracker.observe(&mut self.published, round);
        for name in self.damage.keys() {
            let may_be_back = !self.has_tests || !self.device(name).usable();
            assert!(may_be_back, "{name} is in service, but broken");
        }
    }

    fn breathe(&mut self) -> Result<()> {
        if let Some(life) = &mut self.life {
            *life = life.saturating_sub(1);
        }
        if self.life == Some(0) {
            return Err(Code::Failed.because("killed"));
        }
        Ok(())
    }

    /// Checks the rules that hold for every act that changes a device.
    fn check_cure(&self, order: &str, hits: &[&Device]) {
        assert!(self.has_turn);
        assert!(self.saved["operation"].to_string().contains(order));
        for device in hits {
            assert!(!device.usable() && !self.held.contains(&device.name.as_str()));
        }
    }
}

impl Node for World {
    fn now(&self) -> Moment {
        Moment::at(self.seconds)
    }

    fn look(&self) -> Result<Option<Sight>> {
        let mut inventory = self.published.clone();
        for device in &mut inventory.devices {
            if self.held.contains(&device.name.as_str()) {
                let job = Holder::new(HolderKind::Job, "7".to_owned());
                device.occupancy.holders.push(job);
            }
        }
        Ok(Some(Sight {
            inventory,
            config: Arc::new(self.config.clone()),
            is_recording: self.is_recording,
        }))
    }

    fn find_opener(&self, _: &[&Device], _: &Inventory) -> Option<String> {
        self.opener.clone()
    }

    fn save(&mut self, repairs: &Repairs) -> Result<()> {
        let state = json!(repairs);
        if state == self.saved {
            return Ok(());
        }
        self.breathe()?;
        self.saved = state;
        self.breathe()
    }

    fn publish(&mut self, event: Event) {
        if let Event::Repair { entry, .. } = event {
            let outcome = entry.progress.outcome;
            self.events.push(format!("{} {outcome}", entry.device));
        }
    }

    fn change_health(&mut self, change: RepairChange) -> Result<()> {
        if change == RepairChange::Fence(self.tracker.saved().fences.clone()) {
            return Ok(());
        }
        self.breathe()?;
        let now = self.now();
        self.tracker.apply_repair(change, &self.scan, now);
        self.observe();
        self.breathe()
    }

    fn reset(&mut self, order: &str, scope: &ResetScope) -> Result<Receipt> {
        self.breathe()?;
        if let Some(refusal) = &self.reset_refusal {
            return Ok(refusal.clone());
        }
        if self.last_order.as_deref() != Some(order) {
            self.last_order = Some(order.to_owned());
            let hits = scope.devices(&self.published);
            self.check_cure(order, &hits);
            self.damage.retain(|name, damage| {
                *damage != Damage::CuredByReset || hits.iter().all(|it| it.name != *name)
            });
            self.acts.push(Step::Reset);
        }
        self.breathe()?;
        Ok(Receipt::Done)
    }

    fn test(&mut self, names: &[String], level: TestLevel) -> Result<Vec<TestResult>> {
        self.breathe()?;
        self.acts.push(Step::Test);
        self.last_level = level;
        let mut all = Vec::new();
        for name in names {
            assert!(!self.held.contains(&name.as_str()));
            let tested = if !self.has_tests {
                Err(TestError::Skipped("no library".to_owned()))
            } else if let Some(error) = &self.test_error {
                Err(error.clone())
            } else if self.damage.contains_key(name) {
                Err(TestError::Failed("a wrong bit".to_owned()))
            } else {
                Ok(Figures::new())
            };
            let results = vec![TestResult::new(name, "memory", tested)];
            all.extend(results.clone());
            self.operate(OperatorAction::Tested(TestReport { level, results }), name);
        }
        self.breathe()?;
        Ok(all)
    }

    fn before_giving_up(&mut self, _: &DeviceId) {}

    fn scheduler(&mut self) -> Box<dyn Scheduler + '_> {
        Box::new(Cluster(self))
    }
}

struct Cluster<'a>(&'a mut World);

impl Scheduler for Cluster<'_> {
    fn prepare(&mut self, need: &Need, _: &Inventory, _: &RepairConfig) -> Result<Readiness> {
        if need.step == Step::Test || !need.is_vacant {
            return Ok(Readiness::Ready);
        }
        if let Some(reason) = self.0.cluster_wait {
            return Ok(Readiness::Wait(reason.to_owned()));
        }
        self.0.breathe()?;
        self.0.has_turn = true;
        self.0.breathe()?;
        Ok(Readiness::Ready)
    }

    fn reboot(&mut self, order: &str) -> Receipt {
        let world = &mut *self.0;
        if world.breathe().is_ok() && !world.is_rebooting {
            world.check_cure(order, &Vec::from_iter(&world.published.devices));
            world.is_rebooting = true;
            world.acts.push(Step::Reboot);
        }
        match world.breathe() {
            Ok(()) => Receipt::Done,
            Err(killed) => Receipt::Failed(killed.message),
        }
    }

    fn end_turn(&mut self) -> Result<()> {
        self.0.breathe()?;
        self.0.has_turn = false;
        self.0.breathe()
    }

    fn count_failure(&mut self) -> Result<()> {
        self.0.breathe()?;
        self.0.has_counted_failure = true;
        self.0.breathe()
    }

    fn forget_failures(&mut self) -> Result<()> {
        self.0.has_counted_failure = false;
        Ok(())
    }

    fn return_node(&mut self) -> Result<Readiness> {
        Ok(Readiness::Ready)
    }
}
