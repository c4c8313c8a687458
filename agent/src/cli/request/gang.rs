//! The part of a request that concerns the other ranks on the node: their gang, and their CPUs.

use devagent_catalog::Inventory;
use itertools::Itertools;

use crate::caller::cpus::{CpuUse, RankCpus};
use crate::caller::limits::Limits;
use crate::cli::request::options::RequestOptions;
use crate::cli::request::requester::Requester;
use crate::protocol::leases::{BindRequest, GangRequest, LeaseRequest, Visible};

/// How the ranks on this node are granted their devices.
pub(super) struct Grouping {
    /// Whether each rank is granted alone. Otherwise the ranks form a gang, if their number is
    /// known.
    pub is_one_by_one: bool,
    /// What the ranks are meant to see. A launcher's default counts only for a gang.
    pub visible: Option<Visible>,
}

impl Grouping {
    pub fn choose(
        requester: &Requester<'_>,
        options: &RequestOptions,
        request: &LeaseRequest,
        limits: &Limits,
    ) -> Self {
        let launcher = requester.launcher;
        let is_one_by_one = options.no_gang
            || request.join.is_some()
            || request.count_fits
            || request.ranks.is_some()
            || launcher.binds_devices()
            || limits
                .ctest
                .as_ref()
                .is_some_and(|groups| groups.is_per_rank);
        let visible = if is_one_by_one {
            options.visible
        } else {
            options.visible.or(launcher.default_visible())
        };
        Self {
            is_one_by_one,
            visible,
        }
    }

    /// This may wait a moment for the other ranks, in order to learn their CPUs.
    pub fn add_to(
        &self,
        request: &mut LeaseRequest,
        requester: &Requester<'_>,
        inventory: &Inventory,
    ) {
        let launcher = requester.launcher;
        let launch = launcher.launch();
        let cpus = RankCpus::find(
            launcher,
            launch.as_ref(),
            self.cpu_use(requester, inventory),
        );

        if requester.binds_cores {
            request.bind = Some(cpus.bind_request(&launcher.ranks, launch.as_ref()));
        }
        if request.ranks.is_some() {
            request.visible = self.visible;
            request.bind = cpus.bound.clone().map(BindRequest::within);
        }
        request.near_cpus = cpus.bound;

        if !self.is_one_by_one
            && let Some(launch) = launch
        {
            request.gang = Some(GangRequest {
                key: launch.key,
                local_rank: launch.rank,
                local_size: launch.size,
                visible: self.visible,
                rank_cpus: cpus.of_ranks,
                launcher_rank: launcher.original_local_rank,
            });
        }
    }

    fn cpu_use(&self, requester: &Requester<'_>, inventory: &Inventory) -> CpuUse {
        let mut local_cpus = inventory.devices.iter().map(|device| &device.cpus);
        if requester.binds_cores {
            CpuUse::Divide
        } else if self.is_one_by_one || local_cpus.all_equal() {
            CpuUse::Ignore
        } else {
            CpuUse::Keep
        }
    }
}
