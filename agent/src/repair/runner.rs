//! Drives the state machine. It alone fixes the order of looking, saving and acting.

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::{Device, DeviceId, Inventory, ResetScope, TestLevel};

use crate::base::failure::Result;
use crate::base::time::Moment;
use crate::config::keys::Config;
use crate::health::fences::RepairChange;
use crate::protocol::events::Event;
use crate::protocol::selftest::TestResult;
use crate::repair::acts::Act;
use crate::repair::order::Receipt;
use crate::repair::scheduler::{Readiness, Scheduler};
use crate::repair::state::{Repairs, Turn, View};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The node at one moment.
pub struct Sight {
    /// With all of its holders, and with every change of health that has been made.
    pub inventory: Inventory,
    pub config: Arc<Config>,
    pub is_recording: bool,
}

/// All that a repair does outside the state machine.
pub trait Node {
    fn now(&self) -> Moment;
    /// `None` while a driver's library has yet to say which devices there are.
    fn look(&self) -> Result<Option<Sight>>;
    fn find_opener(&self, devices: &[&Device], inventory: &Inventory) -> Option<String>;
    /// Returns once the state would survive a loss of power.
    fn save(&mut self, repairs: &Repairs) -> Result<()>;
    fn publish(&mut self, event: Event);
    fn change_health(&mut self, change: RepairChange) -> Result<()>;
    fn reset(&mut self, order: &str, scope: &ResetScope) -> Result<Receipt>;
    fn test(&mut self, names: &[String], level: TestLevel) -> Result<Vec<TestResult>>;
    /// A card is about to be given up. This may be called twice for it, after a kill.
    fn before_giving_up(&mut self, card: &DeviceId);
    fn scheduler(&mut self) -> Box<dyn Scheduler + '_>;
}

pub struct Runner {
    pub repairs: Repairs,
    retry: Option<Retry>,
}

/// An act that has got nowhere, and when to try it again.
struct Retry {
    act: Act,
    pause: Duration,
    /// An uptime.
    due: Duration,
    /// What the last try has given.
    progress: Result<bool>,
}

impl Runner {
    pub fn new(repairs: Repairs) -> Self {
        Self {
            repairs,
            retry: None,
        }
    }

    /// Makes one act, if there is one. Returns whether another may follow at once.
    pub fn step(&mut self, node: &mut dyn Node) -> Result<bool> {
        let Some(sight) = node.look()? else {
            return Ok(false);
        };
        let fences = with_view(&sight, node, |view| {
            self.repairs.follow(view);
            self.repairs.fences(view)
        });
        self.commit(node)?;
        node.change_health(RepairChange::Fence(fences))?;

        // Whoever has got a device before its fence went up is in this second look.
        let Some(sight) = node.look()? else {
            return Ok(false);
        };
        let act = with_view(&sight, node, |view| self.repairs.next_act(view));
        self.commit(node)?;
        let Some(act) = act else {
            return Ok(false);
        };
        // A test is counted by now, so it is never put off.
        if let Some(retry) = &self.retry
            && !matches!(act, Act::Test { .. })
            && retry.act == act
            && node.now().uptime < retry.due
        {
            return retry.progress.clone();
        }

        let progress = self.perform(act.clone(), &sight, node);
        if progress == Ok(true) {
            self.retry = None;
        } else {
            self.pause(act, progress.clone(), node.now());
        }
        self.commit(node)?;
        progress
    }

    fn commit(&mut self, node: &mut dyn Node) -> Result<()> {
        node.save(&self.repairs)?;
        for event in self.repairs.events.drain(..) {
            node.publish(event);
        }
        Ok(())
    }

    /// The nodes of a cluster may all be waiting for the same thing, so they are spread out.
    fn pause(&mut self, act: Act, progress: Result<bool>, now: Moment) {
        let pause = match &self.retry {
            Some(retry) if retry.act == act => LONGEST_PAUSE.min(retry.pause * 5 / 4),
            _ => FIRST_PAUSE,
        };
        let due = now.uptime + pause.mul_f64(0.5 + fastrand::f64());
        self.retry = Some(Retry {
            act,
            pause,
            due,
            progress,
        });
    }

    /// Returns whether the act has moved a repair on.
    fn perform(&mut self, act: Act, sight: &Sight, node: &mut dyn Node) -> Result<bool> {
        let repairs = &mut self.repairs;
        match act {
            Act::Prepare(need) => {
                let limits = &sight.config.repair;
                let readiness = node.scheduler().prepare(&need, &sight.inventory, limits);
                let is_ready = repairs.take_readiness(need, readiness.clone());
                readiness?;
                return Ok(is_ready);
            }
            Act::Reset {
                order,
                scope,
                cards,
            } => {
                let receipt = node.reset(&order, &scope)?;
                if receipt == Receipt::Done {
                    node.change_health(RepairChange::Reset(cards))?;
                }
                with_view(sight, node, |view| {
                    repairs.take_reset_receipt(receipt, view);
                });
            }
            Act::Reboot { order } => {
                let receipt = node.scheduler().reboot(&order);
                let is_accepted = receipt == Receipt::Done;
                repairs.take_reboot_receipt(receipt, node.now().uptime);
                return Ok(is_accepted);
            }
            Act::Test {
                cards,
                names,
                level,
            } => {
                let results = node.test(&names, level);
                with_view(sight, node, |view| {
                    repairs.take_test_results(&cards, &results, view);
                });
                results?;
            }
            Act::Acquit(card) => {
                node.change_health(RepairChange::Acquit(card.clone()))?;
                end_case(repairs, &card, sight, node)?;
            }
            Act::GiveUp(card, reason) => {
                node.change_health(RepairChange::GiveUp(card.clone(), reason))?;
                node.before_giving_up(&card);
                end_case(repairs, &card, sight, node)?;
            }
            Act::CountFailure => {
                node.scheduler().count_failure()?;
                repairs.owes_failure = false;
            }
            Act::EndTurn => {
                node.scheduler().end_turn()?;
                repairs.turn = Turn::None;
            }
            Act::ReturnNode => {
                if node.scheduler().return_node()? != Readiness::Ready {
                    return Ok(false);
                }
                repairs.owes_return = false;
            }
        }
        Ok(true)
    }
}

/// The fence is lifted before the end is saved, so that whoever hears of it finds the card back.
fn end_case(
    repairs: &mut Repairs,
    card: &DeviceId,
    sight: &Sight,
    node: &mut dyn Node,
) -> Result<()> {
    let fences = with_view(sight, node, |view| {
        repairs.end_case(card, view);
        repairs.fences(view)
    });
    node.change_health(RepairChange::Fence(fences))
}

fn with_view<T>(sight: &Sight, node: &dyn Node, work: impl FnOnce(&View<'_>) -> T) -> T {
    work(&View {
        inventory: &sight.inventory,
        config: &sight.config,
        now: node.now(),
        is_recording: sight.is_recording,
        find_opener: &|devices| node.find_opener(devices, &sight.inventory),
    })
}
