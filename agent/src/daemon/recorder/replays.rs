//! Tells which records only repeat what the last agent has told the hooks.
//!
//! A starting agent records the holds that its history lacks, which are all of them if the history
//! is off, and the warnings that devices still have.

use crate::protocol::events::Event;
use crate::protocol::history::RecordKind;

pub(super) struct Replays {
    /// Whether another agent has run since the boot.
    is_restart: bool,
    phase: Phase,
}

/// How far the agent's start has come, by its last inventory.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    NoInventory,
    Settling,
    /// The first inventory for which all probes have answered.
    Settled,
    Running,
}

impl Replays {
    pub fn new(is_restart: bool) -> Self {
        Self {
            is_restart,
            phase: Phase::NoInventory,
        }
    }

    /// Takes each event in turn, and returns the kind of its records that are replays, if any are.
    pub fn observe(&mut self, event: &Event) -> Option<RecordKind> {
        match event {
            Event::DevicesChanged { is_settling, .. } => {
                let is_first = self.phase == Phase::NoInventory;
                self.phase = match self.phase {
                    Phase::NoInventory | Phase::Settling if *is_settling => Phase::Settling,
                    Phase::NoInventory | Phase::Settling => Phase::Settled,
                    Phase::Settled | Phase::Running => Phase::Running,
                };
                // Its jobs and pods are those that the last agent has seen.
                is_first.then_some(RecordKind::Held)
            }
            // A lease that has ended while no agent ran may be given its beginning too.
            Event::LeaseEnded(..) => Some(RecordKind::Held),
            Event::Degraded { .. } if self.is_restart && self.phase != Phase::Running => {
                Some(RecordKind::Notice)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use devagent_catalog::{Problem, ProblemCode};

    use super::*;
    use crate::base::testing::inventory_of;

    /// What is a replay of each of three inventories, and of a warning that follows it.
    fn replays_of_start(is_restart: bool) -> [[Option<RecordKind>; 2]; 3] {
        let inventory = Arc::new(inventory_of("goya"));
        let warning = Event::Degraded {
            device: inventory.devices[0].id.clone(),
            name: inventory.devices[0].name.clone(),
            warning: Problem::warning(ProblemCode::PcieLink, "x4"),
        };

        let mut replays = Replays::new(is_restart);
        [true, false, false].map(|is_settling| {
            let inventory = Event::DevicesChanged {
                inventory: inventory.clone(),
                is_settling,
            };
            [replays.observe(&inventory), replays.observe(&warning)]
        })
    }

    #[test]
    fn a_standing_warning_is_a_replay_after_a_restart_and_news_after_a_boot() {
        let held = Some(RecordKind::Held);
        let notice = Some(RecordKind::Notice);
        assert_eq!(
            replays_of_start(true),
            [[held, notice], [None, notice], [None, None]]
        );
        assert_eq!(
            replays_of_start(false),
            [[held, None], [None, None], [None, None]]
        );
    }
}
