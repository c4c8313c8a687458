//! Moves each case on by what the devices show, and opens those that the config allows.

use std::time::Duration;

use devagent_catalog::{DeviceId, Fault, FaultCode, HealthState, Remedy};
use itertools::Itertools;

use crate::config::repair::Cure;
use crate::health::card::level_to_pass;
use crate::protocol::repairs::Outcome;
use crate::repair::plan::{self, Bans, Card};
use crate::repair::state::{Case, Operation, Repairs, Stage, View};
use crate::repair::test_run::Verdict;

/// How long a cured card may go on showing a fault, beyond the wait that any recovery takes.
const SETTLE_TIME: Duration = Duration::from_secs(60);
/// How long a node may stay up once its reboot has been asked for.
const REBOOT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// kured looks only once an hour, and then drains the node.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(3 * 3600);
/// A test that brings the node down must not do so for ever.
pub(super) const MAX_TESTS: u8 = 3;
/// The wait before a second test, as for a Fabric Manager that is still starting. That before a third
/// is four times as long.
const RETEST_PAUSE: Duration = Duration::from_secs(60);

/// What becomes of a case.
enum Next {
    Stay,
    Wait(String),
    Enter(Stage),
    /// As `Enter`, with what has gone wrong.
    Fail(Stage, String),
    /// The test was incomplete for this reason.
    Retest(String),
    Close(Outcome, String),
    /// A person's request cannot be met, but the card is still to be tested.
    Refuse(String),
}

impl Repairs {
    pub(super) fn follow(&mut self, view: &View<'_>) {
        let timeout = match view.config.repair.reboot_timeout {
            Some(period) => period.0,
            None if self.is_under_kubernetes => HAND_OVER_TIMEOUT,
            None => REBOOT_TIMEOUT,
        };
        if let Some(Operation::Reboot { since, .. }) = self.operation
            && view.now.uptime > since + timeout
        {
            self.end_operation(Stage::GivingUp, Some("the node has not rebooted"));
        }

        self.forget_old_attempts(view.now.time);
        self.follow_failed_tests(view);
        self.open_cases(view);
        for id in self.cases.keys().cloned().collect_vec() {
            while self.advance(&id, view) {}
        }
    }

    /// Moves the cases that the operation was for to this stage.
    pub(super) fn end_operation(&mut self, stage: Stage, trouble: Option<&str>) {
        self.operation = None;
        for case in self.cases.values_mut() {
            if case.stage == Stage::Curing {
                case.stage = stage.clone();
                case.trouble = trouble.map(str::to_owned);
            }
        }
    }

    fn follow_failed_tests(&mut self, view: &View<'_>) {
        for card in plan::cards(view.inventory) {
            let mut faults = card.faults(false);
            faults.retain(|fault| fault.code == FaultCode::TestFailed);
            if !faults.is_empty() {
                let tests = faults.iter().flat_map(|fault| fault.counts.keys().cloned());
                self.failed_tests.entry(card.id).or_default().extend(tests);
            } else if !self.cases.contains_key(&card.id) {
                self.failed_tests.remove(&card.id);
            }
        }
    }

    fn open_cases(&mut self, view: &View<'_>) {
        if view.is_recording || self.has_lost_count {
            return;
        }
        for card in plan::cards(view.inventory) {
            if !self.cases.contains_key(&card.id) && calls_for_repair(&card, view) {
                let name = card.main_device().name.clone();
                self.cases.insert(card.id, Case::new(name, Stage::Faulty));
            }
        }
    }

    /// Returns whether the case has entered another stage.
    fn advance(&mut self, id: &DeviceId, view: &View<'_>) -> bool {
        let Some(case) = self.cases.get(id) else {
            return false;
        };
        let card = Card::find(id, view.inventory);
        let next = match &card {
            Some(card) => self.next_for_card(case, card, view),
            None => next_for_absent_card(case, view),
        };

        let Some(case) = self.cases.get_mut(id) else {
            return false;
        };
        if let Some(card) = card {
            case.level = case.level.max(level_to_pass(card.faults(false)));
            if case.steps.is_empty() {
                case.name.clone_from(&card.main_device().name);
            }
        }
        match next {
            Next::Stay => {}
            Next::Wait(reason) => case.waits_for = Some(reason),
            Next::Enter(stage) => {
                case.owes_test |= matches!(stage, Stage::Settling(_));
                case.stage = stage;
                case.waits_for = None;
                return true;
            }
            Next::Retest(trouble) => {
                let now = view.now.uptime;
                if case.tests < MAX_TESTS {
                    case.retest_at = now + RETEST_PAUSE * u32::from(case.tests).pow(2);
                }
                case.owes_test = true;
                case.stage = Stage::Settling(now);
                case.trouble = Some(trouble);
                return true;
            }
            Next::Fail(stage, trouble) => {
                case.stage = stage;
                case.trouble = Some(trouble);
                case.waits_for = None;
                return true;
            }
            Next::Close(outcome, reason) => self.close(id, outcome, Some(reason), view),
            Next::Refuse(reason) => {
                case.asked = None;
                self.report(id, Outcome::Refused, Some(reason), view);
            }
        }
        false
    }

    fn next_for_card(&self, case: &Case, card: &Card<'_>, view: &View<'_>) -> Next {
        match &case.stage {
            Stage::Curing | Stage::Returning(_) | Stage::GivingUp => Next::Stay,
            Stage::Tested(verdict) => after_test(verdict, case, card, view),
            _ if case.is_held_by_cordon(card) && case.owes_test => {
                Next::Wait("it is cordoned".to_owned())
            }
            _ if case.is_held_by_cordon(card) => {
                Next::Close(Outcome::Withdrawn, "it is cordoned".to_owned())
            }
            Stage::Faulty => self.next_for_faulty(case, card, view),
            Stage::Settling(since) => while_settling(*since, case, card, view),
            Stage::Testing if case.tests >= MAX_TESTS => {
                let mut trouble = format!("none of {MAX_TESTS} tests has found it well");
                if let Some(last) = &case.trouble {
                    trouble += &format!("; {last}");
                }
                Next::Fail(Stage::GivingUp, trouble)
            }
            Stage::Testing => Next::Stay,
        }
    }

    fn next_for_faulty(&self, case: &Case, card: &Card<'_>, view: &View<'_>) -> Next {
        if card.faults(case.asked.is_some()).is_empty() {
            if case.owes_test {
                return Next::Enter(Stage::Settling(view.now.uptime));
            }
            return Next::Close(Outcome::Withdrawn, "it has no fault".to_owned());
        }
        let Err(refusal) = self.treatment(case, card, view) else {
            return Next::Stay;
        };

        let trouble = match &case.trouble {
            Some(trouble) => format!("{trouble}; {refusal}"),
            None => refusal,
        };
        // The agent's own bounds are all that can stand between such a card and its cure.
        let is_relapse =
            case.asked.is_none() && !self.has_lost_count && calls_for_repair(card, view);
        if case.has_tried_cure() || is_relapse {
            return Next::Fail(Stage::GivingUp, trouble);
        }
        match (&case.asked, case.owes_test) {
            (Some(_), true) => Next::Refuse(trouble),
            (None, true) => Next::Wait(trouble),
            _ if !case.steps.is_empty() => Next::Close(Outcome::Failed, trouble),
            (Some(_), false) => Next::Close(Outcome::Refused, trouble),
            (None, false) => Next::Close(Outcome::Withdrawn, trouble),
        }
    }
}

/// Whether the config has the agent repair this card by itself.
fn calls_for_repair(card: &Card<'_>, view: &View<'_>) -> bool {
    let faults = card.faults(false);
    let Some(remedy) = plan::remedy_of(&faults) else {
        return false;
    };
    let device = card.main_device();
    if view.is_recording || card.is_cordoned() || device.is_set_aside() {
        return false;
    }
    if !faults
        .iter()
        .any(|it| it.remedy.is_restart() && is_lasting(it, view))
    {
        return false;
    }

    let mut bans = Bans::default();
    if !view.config.repair.allows(Cure::Reset) {
        bans.reset = Some(String::new());
    }
    if !view.config.repair.allows(Cure::Reboot) {
        bans.reboot = Some(String::new());
    }
    card.treatment(remedy, bans, view.inventory).is_ok()
}

/// A fault that one reading has shown is gone after the wait for a recovery, which may be doubled.
fn is_lasting(fault: &Fault, view: &View<'_>) -> bool {
    let health = &view.config.health;
    let Some(since) = fault.since else {
        return fault.latched;
    };
    let age = view.now.time.duration_since(since).unwrap_or_default();
    fault.latched || age > (health.recovery.0 + health.poll.0) * 2
}

/// A card may be listed under another id until its driver has loaded.
fn next_for_absent_card(case: &Case, view: &View<'_>) -> Next {
    let grace = view.config.health.startup_grace.0;
    match case.stage {
        Stage::Curing => Next::Stay,
        Stage::Settling(since) if view.now.uptime < since + grace => {
            Next::Wait("it is not listed".to_owned())
        }
        _ => Next::Close(Outcome::Withdrawn, "it is no longer listed".to_owned()),
    }
}

fn while_settling(since: Duration, case: &Case, card: &Card<'_>, view: &View<'_>) -> Next {
    let faults = card.faults(case.asked.is_some());
    let health = &view.config.health;
    let waited = view.now.uptime.saturating_sub(since);

    let Some(worst) = faults.iter().max_by_key(|fault| fault.remedy) else {
        if view.now.uptime < case.retest_at {
            return Next::Wait(case.trouble.clone().unwrap_or_default());
        }

        let mut devices = card.devices.iter();
        if devices.all(|it| it.health().state != HealthState::Incomplete)
            || waited > health.startup_grace.0
        {
            return Next::Enter(Stage::Testing);
        }
        return Next::Wait("its driver is not ready".to_owned());
    };

    let mut timeout = health.startup_grace.0;
    for fault in &faults {
        if fault.remedy == Remedy::Wait || fault.code == FaultCode::Incomplete {
            continue;
        }
        timeout = if fault.latched {
            Duration::ZERO
        } else {
            timeout.min(SETTLE_TIME + health.recovery.0 * 2)
        };
    }
    if waited >= timeout {
        return Next::Fail(Stage::Faulty, format!("it has the fault {}", worst.code));
    }
    Next::Wait(format!("its fault {} has yet to clear", worst.code))
}

fn after_test(verdict: &Verdict, case: &Case, card: &Card<'_>, view: &View<'_>) -> Next {
    let faults = card.faults(case.asked.is_some());
    match verdict {
        // Nothing else would keep the card out.
        Verdict::Failed(reason) if faults.is_empty() => Next::Fail(Stage::GivingUp, reason.clone()),
        Verdict::Failed(reason) => Next::Fail(Stage::Faulty, reason.clone()),
        Verdict::Passed if faults.is_empty() => Next::Enter(Stage::Returning(Outcome::Repaired)),
        Verdict::NotRun(reason) if faults.is_empty() => {
            Next::Fail(Stage::Returning(Outcome::Untested), reason.clone())
        }
        Verdict::Incomplete(reason) => Next::Retest(reason.clone()),
        // A fault has begun during the test.
        _ => Next::Enter(Stage::Settling(view.now.uptime)),
    }
}
