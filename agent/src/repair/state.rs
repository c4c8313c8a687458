//! All that the node's repairs must remember across a kill or a reboot.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use devagent_catalog::{Device, DeviceId, Inventory, Remedy, ResetScope, TestLevel};
use serde::{Deserialize, Serialize};

use crate::base::time::Moment;
use crate::config::keys::Config;
use crate::config::period::DAY;
use crate::config::repair::Cure;
use crate::health::card::card_of;
use crate::health::saved::{Fence, Fences};
use crate::protocol::events::{Event, NamedDevice};
use crate::protocol::history::Actor;
use crate::protocol::repairs::{Outcome, RepairEntry, RepairProgress, Step};
use crate::repair::plan::{self, Bans, Card, Treatment};
use crate::repair::scheduler::Need;
use crate::repair::test_run::Verdict;

/// How often in a day the agent resets one card by itself, or reboots the node.
const MAX_A_DAY: usize = 3;
pub const ON_A_RECORDING: &str = "this is a recording, on which nothing is reset or rebooted";
pub const REBOOT_NOT_ALLOWED: &str = "a reboot needs `--reboot`, or \"reboot\" in repair.allow";

/// What the state machine is handed.
pub struct View<'a> {
    /// With all of its holders.
    pub inventory: &'a Inventory,
    pub config: &'a Config,
    pub now: Moment,
    pub is_recording: bool,
    /// Says which process has one of these devices open. It is costly, so it is asked last.
    pub find_opener: &'a dyn Fn(&[&Device]) -> Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Repairs {
    pub(super) boot: String,
    /// The open repairs, by card.
    pub(super) cases: BTreeMap<DeviceId, Case>,
    /// The tests that each card has failed, and must pass. A reset or a reboot ends the fault that
    /// names them.
    pub(super) failed_tests: BTreeMap<DeviceId, BTreeSet<String>>,
    /// The reset or the reboot that may be going on.
    pub(super) operation: Option<Operation>,
    /// Those of the last day.
    pub(super) attempts: Vec<Attempt>,
    pub(super) turn: Turn,
    /// A repair has failed, and the cluster has yet to count that.
    pub(super) owes_failure: bool,
    /// The scheduler has rebooted the node, and may not have taken it back.
    pub(super) owes_return: bool,
    /// Slurm may show no sign of itself just after a boot.
    pub is_under_slurm: bool,
    /// The earlier attempts are unknown, so the agent makes none until a person says so.
    pub has_lost_count: bool,
    /// How each card's last repair has ended.
    ended: BTreeMap<DeviceId, RepairEntry>,

    #[serde(skip)]
    pub is_under_kubernetes: bool,
    /// What the scheduler has just agreed to.
    #[serde(skip)]
    pub(super) agreed: Option<Need>,
    #[serde(skip)]
    pub(super) events: Vec<Event>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Case {
    pub name: String,
    pub stage: Stage,
    /// `None` if the agent has opened the case.
    pub asked: Option<Asked>,
    /// Each is added before it is made.
    pub steps: Vec<Step>,
    /// The card may have been reset or rebooted since its last test.
    pub owes_test: bool,
    /// A card that has failed a full test must pass one.
    pub level: TestLevel,
    /// How many tests have begun since the last cure.
    pub tests: u8,
    /// How often a cure was called off, because the card had got a user at the last moment.
    pub false_starts: u8,
    /// What last went wrong.
    pub trouble: Option<String>,
    #[serde(skip)]
    pub waits_for: Option<String>,
    /// The uptime before which a test that was incomplete is not made again.
    #[serde(skip)]
    pub retest_at: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Asked {
    pub by: Actor,
    pub may_reboot: bool,
    /// The card had its cordon when the person asked.
    pub overrules_cordon: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Stage {
    /// The card has a fault, and waits for its next cure.
    Faulty,
    /// The operation is for this card.
    Curing,
    /// The card's driver and its readings have had since this uptime to show that it is well.
    Settling(Duration),
    Testing,
    Tested(Verdict),
    Returning(Outcome),
    GivingUp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Operation {
    Reset {
        /// An order that is sent twice is carried out once.
        order: String,
        scope: ResetScope,
    },
    Reboot {
        order: String,
        /// An uptime.
        since: Duration,
        is_accepted: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Attempt {
    pub card: DeviceId,
    pub step: Step,
    #[serde(with = "humantime_serde")]
    pub time: SystemTime,
}

/// This node's place among the `repair.max_nodes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Turn {
    #[default]
    None,
    /// The node may have it.
    Asked,
    Held,
    /// The node has it, but cannot go on.
    Stalled,
}

impl Case {
    pub fn new(name: String, stage: Stage) -> Self {
        Self {
            name,
            stage,
            asked: None,
            steps: Vec::new(),
            owes_test: false,
            level: TestLevel::Quick,
            tests: 0,
            false_starts: 0,
            trouble: None,
            waits_for: None,
            retest_at: Duration::ZERO,
        }
    }

    pub fn has_tried_cure(&self) -> bool {
        self.steps.iter().any(|step| *step != Step::Test)
    }

    pub fn is_held_by_cordon(&self, card: &Card<'_>) -> bool {
        let is_overruled = self.asked.as_ref().is_some_and(|it| it.overrules_cordon);
        card.is_cordoned() && !is_overruled
    }

    pub fn entry(&self, card: &DeviceId, outcome: Outcome, reason: Option<String>) -> RepairEntry {
        RepairEntry {
            device: self.name.clone(),
            card: card.clone(),
            progress: RepairProgress {
                steps: self.steps.clone(),
                outcome,
            },
            reason,
        }
    }
}

impl Repairs {
    /// What is known once the saved state is lost. The node may still have its turn.
    pub(super) fn after_loss() -> Self {
        Self {
            has_lost_count: true,
            turn: Turn::Asked,
            ..Self::default()
        }
    }

    /// Whether there is nothing to do unless a device has a fault.
    pub fn is_idle(&self) -> bool {
        self.cases.is_empty()
            && self.operation.is_none()
            && self.turn == Turn::None
            && !self.owes_failure
            && !self.owes_return
    }

    /// Takes the saved state up in a new agent. Each card that is fenced until a test gets a case,
    /// as one does whose fault a reboot has cleared.
    pub fn start(&mut self, boot: &str, fences: &Fences, now: Moment) {
        if self.boot != boot {
            self.follow_boot(boot, now);
        }
        for (card, fence) in fences {
            if let Fence::Untested(level) = *fence
                && !self.cases.contains_key(card)
            {
                let mut case = Case::new(card.to_string(), Stage::Settling(now.uptime));
                case.owes_test = true;
                case.level = level;
                self.cases.insert(card.clone(), case);
            }
        }
    }

    /// Whoever has rebooted the node, each card may look well without being so.
    fn follow_boot(&mut self, boot: &str, now: Moment) {
        boot.clone_into(&mut self.boot);
        self.operation = None;
        for case in self.cases.values_mut() {
            if !matches!(case.stage, Stage::GivingUp | Stage::Returning(_)) {
                case.stage = Stage::Settling(now.uptime);
                case.owes_test = true;
            }
        }
    }

    /// Takes a person's request to repair a card.
    pub fn ask(&mut self, card: &Card<'_>, asked: Asked) {
        let name = card.main_device().name.clone();
        let case = self.cases.entry(card.id.clone());
        let case = case.or_insert_with(|| Case::new(name, Stage::Faulty));
        case.asked = Some(asked);

        // A card that was given up, and shows no other fault, needs only to pass a test.
        if card.faults(true).is_empty() && !card.faults(false).is_empty() {
            case.owes_test = true;
        }
    }

    pub fn entries(&self) -> Vec<RepairEntry> {
        let mut entries = self.ended.clone();
        for (card, case) in &self.cases {
            // A card that needs a person may owe a test for long. Its last repair says more.
            let is_dormant = case.stage == Stage::Faulty && case.owes_test && case.steps.is_empty();
            let needs_person = entries.get(card).is_some_and(|last| {
                matches!(last.progress.outcome, Outcome::Refused | Outcome::Failed)
            });
            if is_dormant && needs_person && case.asked.is_none() {
                continue;
            }

            let outcome = match (&case.stage, &self.operation) {
                (Stage::Curing, Some(Operation::Reset { .. })) => Outcome::Resetting,
                (Stage::Curing, Some(Operation::Reboot { is_accepted, .. })) if *is_accepted => {
                    Outcome::Rebooting
                }
                (Stage::Faulty | Stage::Settling(_), _) => Outcome::Waiting,
                _ if case.waits_for.is_some() => Outcome::Waiting,
                _ if case.steps.last() == Some(&Step::Test) => Outcome::Testing,
                _ => Outcome::Waiting,
            };
            let entry = case.entry(card, outcome, case.waits_for.clone());
            entries.insert(card.clone(), entry);
        }
        entries.into_values().collect()
    }

    /// What must be kept out of service.
    pub(super) fn fences(&self, view: &View<'_>) -> Fences {
        let mut treatments = Vec::new();
        match &self.operation {
            Some(Operation::Reset { scope, .. }) => {
                treatments.push(Treatment::Reset(scope.clone()));
            }
            Some(Operation::Reboot { .. }) => treatments.push(Treatment::Reboot),
            None => {}
        }
        treatments.extend(self.treatments(view).into_values());

        let mut fences = Fences::new();
        for treatment in treatments {
            let fence = match treatment {
                Treatment::Reset(_) => Fence::PeerReset,
                Treatment::Reboot => Fence::Reboot,
            };
            for device in treatment.hits(view.inventory) {
                fences.insert(card_of(device), fence);
            }
        }
        for (card, case) in &self.cases {
            fences.insert(card.clone(), Fence::Untested(case.level));
        }
        fences
    }

    /// The next cure of each card that waits for one.
    pub(super) fn treatments(&self, view: &View<'_>) -> BTreeMap<DeviceId, Treatment> {
        let mut treatments = BTreeMap::new();
        for (id, case) in &self.cases {
            if case.stage == Stage::Faulty
                && let Some(card) = Card::find(id, view.inventory)
                && !case.is_held_by_cordon(&card)
                && let Ok(treatment) = self.treatment(case, &card, view)
            {
                treatments.insert(id.clone(), treatment);
            }
        }
        treatments
    }

    /// What to try next for a card, or else why there is nothing.
    pub(super) fn treatment(
        &self,
        case: &Case,
        card: &Card<'_>,
        view: &View<'_>,
    ) -> Result<Treatment, String> {
        let faults = card.faults(case.asked.is_some());
        if faults.is_empty() {
            return Err("it has no fault".to_owned());
        }

        let remedy = if case.has_tried_cure() {
            // Whatever is left shows that the last cure has not worked.
            plan::remedy_of(&faults).max(Some(Remedy::Reset))
        } else {
            plan::remedy_of(&faults)
        };
        let bans = Bans {
            reset: self.ban(Cure::Reset, case, &card.id, view),
            reboot: self.ban(Cure::Reboot, case, &card.id, view),
        };
        card.treatment(remedy.unwrap_or(Remedy::Wait), bans, view.inventory)
    }

    /// Why a case may not use a cure.
    fn ban(&self, cure: Cure, case: &Case, card: &DeviceId, view: &View<'_>) -> Option<String> {
        let step = match cure {
            Cure::Reset => Step::Reset,
            Cure::Reboot => Step::Reboot,
        };
        if view.is_recording {
            return Some(ON_A_RECORDING.to_owned());
        }
        if case.steps.contains(&Step::Reboot) {
            return Some("a reboot has been tried".to_owned());
        }
        if case.steps.contains(&step) {
            return Some("a reset has been tried".to_owned());
        }

        let is_allowed = view.config.repair.allows(cure);
        if let Some(asked) = &case.asked {
            if cure == Cure::Reboot && !is_allowed && !asked.may_reboot {
                return Some(REBOOT_NOT_ALLOWED.to_owned());
            }
            return None;
        }
        if !is_allowed {
            return Some(format!("repair.allow does not list \"{cure}\""));
        }
        if self.has_lost_count {
            return Some("the count of earlier attempts is lost".to_owned());
        }

        let attempts = self.attempts.iter().filter(|attempt| {
            attempt.step == step && (cure == Cure::Reboot || attempt.card == *card)
        });
        if attempts.count() >= MAX_A_DAY {
            return Some(format!("there have been {MAX_A_DAY} {cure}s within a day"));
        }
        None
    }

    pub(super) fn forget_old_attempts(&mut self, now: SystemTime) {
        self.attempts
            .retain(|attempt| now.duration_since(attempt.time).unwrap_or_default() < DAY);
    }

    /// Tells the log and the history how a card's repair stands.
    pub(super) fn report(
        &mut self,
        id: &DeviceId,
        outcome: Outcome,
        reason: Option<String>,
        view: &View<'_>,
    ) {
        let Some(case) = self.cases.get(id) else {
            return;
        };
        let entry = case.entry(id, outcome, reason);
        if !outcome.is_under_way() {
            self.ended.insert(id.clone(), entry.clone());
        }

        let device = match Card::find(id, view.inventory) {
            Some(card) => NamedDevice::of(card.main_device()),
            None => NamedDevice {
                id: id.clone(),
                name: case.name.clone(),
                serial: None,
                uuid: None,
            },
        };
        self.events.push(Event::Repair {
            device,
            entry,
            by: case.asked.as_ref().map(|asked| asked.by.clone()),
        });
    }

    pub(super) fn close(
        &mut self,
        id: &DeviceId,
        outcome: Outcome,
        reason: Option<String>,
        view: &View<'_>,
    ) {
        self.report(id, outcome, reason, view);
        self.cases.remove(id);
    }
}
