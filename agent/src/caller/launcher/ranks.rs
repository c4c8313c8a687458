//! The numbers that a launcher gives a process.

use serde::Serialize;

use crate::base::process::Variables;
use crate::caller::launcher::flux;
use crate::config::launcher::Launcher;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Field {
    Rank,
    Size,
    LocalRank,
    LocalSize,
    NodeRank,
}

#[derive(Debug, Default, Serialize)]
pub struct Ranks {
    pub launcher: Option<String>,
    pub rank: Option<u32>,
    pub size: Option<u32>,
    pub local_rank: Option<u32>,
    pub local_size: Option<u32>,
    #[serde(skip)]
    node_rank: Option<u32>,
}

impl Ranks {
    pub(super) fn read(launcher: &Launcher, variables: &Variables) -> Self {
        Self {
            launcher: Some(launcher.name.clone()),
            rank: launcher.rank.number(variables),
            size: launcher.size.number(variables),
            local_rank: launcher.local_rank.number(variables),
            local_size: launcher
                .local_size(variables)
                .or_else(|| flux::local_size(launcher, variables)),
            node_rank: launcher.node_rank.number(variables),
        }
    }

    pub fn get(&self, field: Field) -> Option<u32> {
        match field {
            Field::Rank => self.rank,
            Field::Size => self.size,
            Field::LocalRank => self.local_rank,
            Field::LocalSize => self.local_size,
            Field::NodeRank => self.node_rank,
        }
    }

    /// Whether other ranks of the same job can be on this node.
    pub fn may_have_local_peers(&self) -> bool {
        if self.local_rank.is_some() {
            return true;
        }
        // A launcher that starts one process on each node gives it the node's rank.
        self.rank.is_some() && self.rank != self.node_rank && self.size != Some(1)
    }

    /// Whether another launcher describes the same ranks, in its own variables.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        self.local_rank.is_some()
            && self.local_rank == other.local_rank
            && are_equal_if_known(self.rank, other.rank)
            && are_equal_if_known(self.size, other.size)
    }
}

fn are_equal_if_known(one: Option<u32>, other: Option<u32>) -> bool {
    one.is_none() || other.is_none() || one == other
}
