//! Chooses the next act, and takes its result. Whatever changes a device is in the state before it
//! is handed out, so the caller must save the state first.

use std::time::Duration;

use devagent_catalog::{Device, DeviceId, ResetScope, TestLevel, text};
use itertools::Itertools;

use crate::base::failure::Result;
use crate::protocol::repairs::{Outcome, Step};
use crate::protocol::selftest::TestResult;
use crate::repair::order::Receipt;
use crate::repair::plan::{self, Card, Treatment};
use crate::repair::scheduler::{Need, Readiness};
use crate::repair::stages::MAX_TESTS;
use crate::repair::state::{Attempt, Case, Operation, Repairs, Stage, Turn, View};
use crate::repair::test_run::Verdict;

/// How often an order may be turned down before its cards are given up.
const MAX_REFUSALS: u8 = 3;
/// How long a request for a reboot may fail. The reboot itself may be what has cut off its answer.
const REBOOT_RETRY_TIME: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Act {
    Prepare(Need),
    Reset {
        order: String,
        scope: ResetScope,
        /// The cards whose faults it is to cure.
        cards: Vec<DeviceId>,
    },
    Reboot {
        order: String,
    },
    Test {
        cards: Vec<DeviceId>,
        names: Vec<String>,
        level: TestLevel,
    },
    /// Ends a repair that has worked.
    Acquit(DeviceId),
    /// Gives the card a fault with this reason.
    GiveUp(DeviceId, String),
    CountFailure,
    EndTurn,
    ReturnNode,
}

impl Repairs {
    pub(super) fn next_act(&mut self, view: &View<'_>) -> Option<Act> {
        let agreed = self.agreed.take();
        for (id, case) in &self.cases {
            match case.stage {
                Stage::Returning(_) => return Some(Act::Acquit(id.clone())),
                Stage::GivingUp => return Some(Act::GiveUp(id.clone(), why_given_up(case))),
                _ => {}
            }
        }
        if self.operation.is_some() {
            return self.act_of_operation(view);
        }
        // The next node must see the failure when it gets the turn.
        if self.owes_failure {
            return Some(Act::CountFailure);
        }

        let needs = self.needs(view);
        let may_evict = self.is_under_kubernetes && view.config.repair.evict;
        let can_cure = needs.iter().any(|it| it.takes_turn(may_evict));
        let is_turn_useless = self.turn == Turn::Stalled || (self.turn != Turn::None && !can_cure);
        if is_turn_useless && !self.is_proving_cure(view) {
            return Some(Act::EndTurn);
        }

        let Some(need) = needs.into_iter().find_or_first(|need| need.is_vacant) else {
            if self.owes_return && !self.is_proving_cure(view) {
                return Some(Act::ReturnNode);
            }
            return None;
        };
        if need.is_vacant && agreed.as_ref() == Some(&need) {
            return self.begin(&need, view);
        }
        if need.takes_turn(may_evict) && self.turn == Turn::None {
            self.turn = Turn::Asked;
        }
        Some(Act::Prepare(need))
    }

    /// Whether a cure has been applied, and it is not yet known whether it has worked.
    fn is_proving_cure(&self, view: &View<'_>) -> bool {
        self.cases.iter().any(|(id, case)| {
            let card = Card::find(id, view.inventory);
            case.has_tried_cure()
                && case.stage != Stage::Faulty
                && !card.is_some_and(|card| case.is_held_by_cordon(&card))
        })
    }

    /// An order is sent again after a kill. Its id keeps it from being carried out twice.
    fn act_of_operation(&self, view: &View<'_>) -> Option<Act> {
        let (act, treatment) = match self.operation.clone()? {
            Operation::Reboot {
                is_accepted: true, ..
            } => return None,
            Operation::Reboot { order, .. } => (Act::Reboot { order }, Treatment::Reboot),
            Operation::Reset { order, scope } => {
                let curing = self.cases.iter();
                let curing = curing.filter(|(_, case)| case.stage == Stage::Curing);
                let act = Act::Reset {
                    order,
                    scope: scope.clone(),
                    cards: curing.map(|(id, _)| id.clone()).collect(),
                };
                (act, Treatment::Reset(scope))
            }
        };
        if plan::first_holder(&treatment.hits(view.inventory)).is_some() {
            return None;
        }
        Some(act)
    }

    /// What the cases wait for: tests first, and the reboot last. Notes what is in each one's way.
    fn needs(&mut self, view: &View<'_>) -> Vec<Need> {
        let mut needs = Vec::new();
        for id in self.cases.keys().cloned().collect_vec() {
            if let Some(card) = Card::find(&id, view.inventory)
                && self.cases.get(&id).is_some_and(|case| {
                    case.stage == Stage::Testing && !case.is_held_by_cordon(&card)
                })
            {
                let obstacle = plan::first_holder(&card.devices);
                self.add_need(&mut needs, id, Step::Test, &card.devices, obstacle);
            }
        }

        let treatments = self.treatments(view).into_iter();
        for (id, treatment) in treatments.sorted_by_key(|(_, it)| *it == Treatment::Reboot) {
            let hits = treatment.hits(view.inventory);
            let obstacle = self.obstacle(&id, &treatment, &hits, view);
            self.add_need(&mut needs, id, treatment.step(), &hits, obstacle);
        }
        needs
    }

    /// Cards that can be tested at once share a need, and so do those that one cure serves.
    fn add_need(
        &mut self,
        needs: &mut Vec<Need>,
        card: DeviceId,
        step: Step,
        hits: &[&Device],
        obstacle: Option<String>,
    ) {
        let Some(case) = self.cases.get_mut(&card) else {
            return;
        };
        let is_vacant = obstacle.is_none();
        if !is_vacant {
            case.waits_for = obstacle;
        }
        let is_asked = case.asked.is_some();
        let hits = hits.iter().map(|device| device.id.clone()).collect_vec();

        let shared = needs.iter_mut().find(|need| {
            need.step == step
                && need.is_vacant == is_vacant
                && (step == Step::Test || need.hits == hits)
        });
        let Some(need) = shared else {
            needs.push(Need {
                step,
                cards: vec![card],
                hits,
                is_vacant,
                is_asked,
            });
            return;
        };
        need.cards.push(card);
        need.is_asked |= is_asked;
        if step == Step::Test {
            need.hits.extend(hits);
        }
    }

    /// Why a cure cannot begin, as far as the node itself can tell.
    fn obstacle(
        &self,
        card: &DeviceId,
        treatment: &Treatment,
        hits: &[&Device],
        view: &View<'_>,
    ) -> Option<String> {
        if let Some(holder) = plan::first_holder(hits) {
            return Some(holder);
        }
        if let Some(device) = hits.iter().find(|device| device.usable()) {
            return Some(format!("{} is not fenced yet", device.name));
        }

        let is_asked = self.cases.get(card).is_some_and(|it| it.asked.is_some());
        if *treatment == Treatment::Reboot {
            if self.is_proving_cure(view) {
                return Some("another card's repair comes first".to_owned());
            }
        } else if !is_asked && let Some(peer) = hits.iter().find(|it| it.cordon.is_some()) {
            return Some(format!(
                "a reset would hit {}, which is cordoned",
                peer.name
            ));
        }
        (view.find_opener)(hits)
    }

    /// Writes the step down for each of the need's cards.
    fn begin(&mut self, need: &Need, view: &View<'_>) -> Option<Act> {
        if need.step == Step::Test {
            return Some(self.begin_test(need, view));
        }

        let mut treatments = self.treatments(view);
        let planned = need.cards.iter().filter_map(|id| treatments.remove(id));
        // Of two resets that hit the same cards, that of the switches does more.
        let treatment =
            planned.max_by_key(|it| matches!(it, Treatment::Reset(scope) if scope.has_switches))?;
        let order = format!("{} {}", self.boot, view.now.uptime.as_nanos());
        let (operation, outcome) = match treatment {
            Treatment::Reset(scope) => (Operation::Reset { order, scope }, Outcome::Resetting),
            Treatment::Reboot => {
                let reboot = Operation::Reboot {
                    order,
                    since: view.now.uptime,
                    is_accepted: false,
                };
                self.owes_return = true;
                (reboot, Outcome::Rebooting)
            }
        };
        self.operation = Some(operation);

        for (index, id) in need.cards.iter().enumerate() {
            let case = self.cases.get_mut(id)?;
            case.stage = Stage::Curing;
            case.steps.push(need.step);
            case.owes_test = true;
            case.tests = 0;
            case.waits_for = None;
            let trouble = case.trouble.take();
            if need.step == Step::Reset || index == 0 {
                self.attempts.push(Attempt {
                    card: id.clone(),
                    step: need.step,
                    time: view.now.time,
                });
            }
            self.report(id, outcome, trouble, view);
        }
        self.act_of_operation(view)
    }

    fn begin_test(&mut self, need: &Need, view: &View<'_>) -> Act {
        let mut level = TestLevel::Quick;
        for id in &need.cards {
            if let Some(case) = self.cases.get_mut(id) {
                if case.steps.last() != Some(&Step::Test) {
                    case.steps.push(Step::Test);
                }
                case.tests += 1;
                level = level.max(case.level);
                case.waits_for = None;
            }
        }
        let devices = need.hits.iter().filter_map(|id| view.inventory.device(id));
        Act::Test {
            cards: need.cards.clone(),
            names: devices.map(|device| device.name.clone()).collect(),
            level,
        }
    }

    /// Returns whether the step may begin.
    pub(super) fn take_readiness(&mut self, need: Need, readiness: Result<Readiness>) -> bool {
        let reason = match readiness {
            Ok(Readiness::Stalled(reason)) => {
                self.turn = Turn::Stalled;
                reason
            }
            // The holders are what the cards wait for.
            Ok(_) if !need.is_vacant => return false,
            Ok(Readiness::Ready) => {
                if need.step != Step::Test {
                    self.turn = Turn::Held;
                }
                self.agreed = Some(need);
                return true;
            }
            Ok(Readiness::Wait(reason)) => reason,
            Err(failure) => failure.message,
        };

        if need.step != Step::Test && self.turn == Turn::Held {
            self.turn = Turn::Stalled;
        }
        for id in &need.cards {
            if let Some(case) = self.cases.get_mut(id) {
                case.waits_for = Some(reason.clone());
            }
        }
        false
    }

    pub(super) fn take_reset_receipt(&mut self, receipt: Receipt, view: &View<'_>) {
        match receipt {
            Receipt::Done => self.end_operation(Stage::Settling(view.now.uptime), None),
            Receipt::Busy(reason) => self.call_off(&reason),
            Receipt::Failed(reason) => {
                let trouble = format!("the reset has failed: {reason}");
                self.end_operation(Stage::Faulty, Some(&trouble));
            }
        }
    }

    pub(super) fn take_reboot_receipt(&mut self, receipt: Receipt, uptime: Duration) {
        let Some(Operation::Reboot {
            since, is_accepted, ..
        }) = &mut self.operation
        else {
            return;
        };
        let mut trouble = None;
        match receipt {
            Receipt::Done => *is_accepted = true,
            Receipt::Busy(reason) => self.call_off(&reason),
            Receipt::Failed(reason) => {
                let reason = format!("the node cannot be rebooted: {reason}");
                if uptime > *since + REBOOT_RETRY_TIME {
                    self.end_operation(Stage::GivingUp, Some(&reason));
                }
                trouble = Some(reason);
            }
        }

        for case in self.cases.values_mut() {
            if case.stage == Stage::Curing {
                case.waits_for.clone_from(&trouble);
            }
        }
    }

    /// Nothing was done, since somebody has come at the last moment. The cure may be tried again. It
    /// never counts as failed, or a user could turn a reset into a reboot.
    fn call_off(&mut self, reason: &str) {
        let mut stage = Stage::Faulty;
        for (id, case) in &mut self.cases {
            if case.stage != Stage::Curing {
                continue;
            }
            let step = case.steps.pop();
            let mut attempts = self.attempts.iter();
            if let Some(last) = attempts.rposition(|it| it.card == *id && Some(it.step) == step) {
                self.attempts.remove(last);
            }

            case.false_starts += 1;
            if case.false_starts >= MAX_REFUSALS {
                stage = Stage::GivingUp;
            }
        }
        self.end_operation(stage, Some(reason));
    }

    pub(super) fn take_test_results(
        &mut self,
        cards: &[DeviceId],
        results: &Result<Vec<TestResult>>,
        view: &View<'_>,
    ) {
        for id in cards {
            let (Some(case), Some(card)) = (self.cases.get_mut(id), Card::find(id, view.inventory))
            else {
                continue;
            };
            let verdict = match results {
                Ok(results) => Verdict::of(&card.devices, results, self.failed_tests.get(id)),
                Err(_) if case.tests < MAX_TESTS => continue,
                Err(failure) => Verdict::NotRun(failure.message.clone()),
            };
            case.stage = Stage::Tested(verdict);
            case.owes_test = false;
            case.trouble = None;
        }
    }

    /// Ends a case whose card has been acquitted or given up.
    pub(super) fn end_case(&mut self, id: &DeviceId, view: &View<'_>) {
        let Some(case) = self.cases.get(id) else {
            return;
        };
        let (outcome, reason) = match case.stage {
            Stage::Returning(Outcome::Repaired) => (Outcome::Repaired, None),
            Stage::Returning(outcome) => (outcome, case.trouble.clone()),
            _ => (Outcome::Failed, case.trouble.clone()),
        };
        self.owes_failure |= outcome == Outcome::Failed && case.has_tried_cure();
        self.close(id, outcome, reason, view);
    }
}

/// The reason of the fault `repair-failed`. It has no text from a program or a test.
fn why_given_up(case: &Case) -> String {
    let cures = case.steps.iter().filter(|step| **step != Step::Test);
    let cures = cures.map(|step| format!("a {step}")).collect_vec();
    if cures.is_empty() {
        return "the agent has given up on it, and a person is needed".to_owned();
    }
    let cures = text::listed(cures, "and");
    format!("not cured by {cures}, and a person is needed")
}
