//! Fairness among users who have no agent, and so a ledger and a queue each.
//!
//! Each user's public file has that user's standing. All compute one order of users from those, and
//! leave alone the devices for which an earlier user waits. The order uses nothing else, or two
//! users could each give way to the other.

use std::time::SystemTime;

use devagent_catalog::DeviceId;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::process::Process;
use crate::leases::ledger::job::Job;
use crate::leases::ledger::queue::{MAX_PASSES, Queue};

/// The most waiters that a standing names.
const MAX_LEADERS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
    /// How much the user holds.
    held: u64,
    /// When the user's last turns were, the latest first.
    turns: Vec<SystemTime>,
    /// The waiters that are the user's first to want some device, the oldest first.
    pub leaders: Vec<Leader>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leader {
    pub process: Process,
    since: SystemTime,
    wanted: Vec<DeviceId>,
}

/// The lower of two turns comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Overdue {
        since: SystemTime,
    },
    Fair {
        held: u64,
        last_turn: Option<SystemTime>,
        since: SystemTime,
    },
}

impl Standing {
    /// Cuts another user's standing to the size that an honest one has.
    pub fn within_limits(mut self) -> Self {
        self.turns.truncate(MAX_PASSES as usize);
        self.leaders.truncate(MAX_LEADERS);
        self
    }

    pub fn with_turn_at(mut self, now: SystemTime) -> Self {
        self.turns.insert(0, now);
        self.within_limits()
    }

    /// `all_turns` are those of every user.
    fn turn(&self, all_turns: &[SystemTime], now: SystemTime) -> Turn {
        let last_turn = self.turns.first().copied();
        let since = self.leaders.first().map_or(now, |leader| leader.since);

        let unserved_since = last_turn.map_or(since, |turn| turn.max(since));
        let passes = all_turns.iter().filter(|turn| **turn > unserved_since);
        if !self.leaders.is_empty() && passes.count() >= MAX_PASSES as usize {
            return Turn::Overdue { since };
        }
        Turn::Fair {
            held: self.held,
            last_turn,
            since,
        }
    }

    /// This standing, brought up to date with its user's queue and with how much that user holds.
    pub(super) fn updated(&self, queue: &Queue, held: u64) -> Self {
        let mut leaders = Vec::new();
        for waiter in queue.leaders() {
            if let Some(process) = waiter.process
                && waiter.parent.is_none()
                && waiter.audience == Job::None
            {
                leaders.push(Leader {
                    process,
                    since: waiter.since,
                    wanted: waiter.wanted.clone(),
                });
            }
        }

        let standing = Self {
            held,
            turns: self.turns.clone(),
            leaders,
        };
        standing.within_limits()
    }

    /// The devices that the user who has this standing must leave to the `others`, who are given
    /// with their uids.
    pub fn devices_to_yield(
        &self,
        uid: u32,
        others: &[(u32, Self)],
        now: SystemTime,
    ) -> Vec<DeviceId> {
        let others_turns = others.iter().flat_map(|(_, standing)| &standing.turns);
        let all_turns = others_turns.chain(&self.turns).copied().collect_vec();
        let own_turn = (self.turn(&all_turns, now), uid);

        others
            .iter()
            .filter(|(other, standing)| (standing.turn(&all_turns, now), *other) < own_turn)
            .flat_map(|(_, standing)| &standing.leaders)
            .flat_map(|leader| &leader.wanted)
            .unique()
            .cloned()
            .collect()
    }
}
