//! The CPUs that a rank and its peers run on.

use std::num::NonZeroU32;

use devagent_catalog::CpuList;

use crate::base::process::{self, Process};
use crate::caller::job::bound_cpus;
use crate::caller::launcher::{DetectedLauncher, Launch, Ranks};
use crate::caller::roll_call::{self, RollCall};
use crate::protocol::leases::BindRequest;

/// What a rank is about to do with its CPUs.
#[derive(Clone, Copy, PartialEq)]
pub enum CpuUse {
    /// The CPUs of the other ranks cannot change the choice of devices.
    Ignore,
    /// The rank stays on its CPUs, and gets devices near them.
    Keep,
    /// The ranks divide the CPUs among themselves.
    Divide,
}

pub struct RankCpus {
    /// The CPUs that this rank may use.
    allowed: CpuList,
    /// The same CPUs, if they are fewer than all.
    pub bound: Option<CpuList>,
    /// The CPUs of each rank of the launch, if the launcher has bound the ranks one by one.
    /// Otherwise the list is empty.
    pub of_ranks: Vec<CpuList>,
}

impl RankCpus {
    pub fn find(launcher: &DetectedLauncher<'_>, launch: Option<&Launch>, cpu_use: CpuUse) -> Self {
        let mut own = Self::of_process(std::process::id());
        if own.bound.is_none() || cpu_use == CpuUse::Ignore {
            return own;
        }
        let Some(daemon) = launcher.daemon() else {
            return own;
        };

        let job = Self::of_process(daemon.pid);
        if cpu_use == CpuUse::Divide && launcher.allows_rebinding() && !job.allowed.is_empty() {
            return job;
        }

        if let Some(launch) = launch
            && launch.size.get() > 1
            && job.allowed != own.allowed
        {
            own.of_ranks = exchange_cpus(daemon, launch, &own.allowed).unwrap_or_default();
        }
        own
    }

    fn of_process(pid: u32) -> Self {
        Self {
            allowed: process::affinity(pid).unwrap_or_default(),
            bound: bound_cpus(pid),
            of_ranks: Vec::new(),
        }
    }

    /// This rank's CPUs, and its place among the ranks that have the same CPUs.
    pub fn bind_request(&self, ranks: &Ranks, launch: Option<&Launch>) -> BindRequest {
        let cpus = self.allowed.clone();
        let Some(launch) = launch else {
            if ranks.may_have_local_peers() {
                return BindRequest {
                    cpus,
                    rank: ranks.local_rank,
                    size: None,
                };
            }
            return BindRequest {
                cpus,
                rank: Some(0),
                size: Some(NonZeroU32::MIN),
            };
        };
        if self.of_ranks.is_empty() {
            return BindRequest {
                cpus,
                rank: Some(launch.rank),
                size: Some(launch.size),
            };
        }

        let earlier_ranks = self.of_ranks.get(..launch.rank as usize);
        BindRequest {
            cpus,
            rank: earlier_ranks.map(|earlier| self.count_same_cpus(earlier)),
            size: NonZeroU32::new(self.count_same_cpus(&self.of_ranks)),
        }
    }

    /// How many of these ranks have the same CPUs as this one.
    fn count_same_cpus(&self, ranks: &[CpuList]) -> u32 {
        let count = ranks.iter().filter(|cpus| **cpus == self.allowed).count();
        u32::try_from(count).unwrap_or(u32::MAX)
    }
}

/// Publishes this rank's CPUs, and returns those of every rank of the launch.
fn exchange_cpus(daemon: Process, launch: &Launch, own: &CpuList) -> Option<Vec<CpuList>> {
    let roll_call = RollCall {
        starter: daemon,
        subject: launch.key.clone(),
        rank: launch.rank,
        size: launch.size,
    };
    let lines = roll_call.exchange(&own.to_string(), roll_call::TIMEOUT)?;
    lines.values().map(|line| line.parse().ok()).collect()
}
