//! Repairs on a Slurm node. A fence drains it as a fault does, and its end resumes it, so this only
//! checks the drain.

use std::sync::Arc;

use devagent_catalog::Inventory;

use crate::base::failure::Result;
use crate::base::process::Variables;
use crate::config::repair::RepairConfig;
use crate::protocol::agent::SlurmPolicy;
use crate::protocol::repairs::Step;
use crate::repair::order::Receipt;
use crate::repair::scheduler::{Need, Readiness, Scheduler};
use crate::slurm::node::SlurmNode;
use crate::slurm::{faults, maintenance, turns};

pub struct UnderSlurm {
    pub node: SlurmNode,
    pub inventory: Arc<Inventory>,
    pub policy: SlurmPolicy,
}

impl Scheduler for UnderSlurm {
    fn prepare(
        &mut self,
        need: &Need,
        inventory: &Inventory,
        limits: &RepairConfig,
    ) -> Result<Readiness> {
        let node = &self.node;
        if !need.is_vacant {
            return Ok(Readiness::Wait("a device has a holder".to_owned()));
        }

        let mut obstacle = match need.step {
            Step::Reboot => maintenance::why_no_reboot(node, need.is_asked)?,
            _ => maintenance::why_in_use(node, &need.hits, inventory)?,
        };
        if obstacle.is_none() && need.step != Step::Test {
            obstacle = turns::take(node, limits, need.is_asked)?;
        }
        match obstacle {
            Some(reason) => Ok(Readiness::Wait(reason)),
            None => Ok(Readiness::Ready),
        }
    }

    fn reboot(&mut self, _order: &str) -> Receipt {
        match maintenance::reboot(&self.node) {
            Ok(()) => Receipt::Done,
            Err(failure) => Receipt::Failed(failure.message),
        }
    }

    fn end_turn(&mut self) -> Result<()> {
        turns::end(&self.node)
    }

    fn count_failure(&mut self) -> Result<()> {
        turns::count_failure(&self.node)
    }

    fn forget_failures(&mut self) -> Result<()> {
        turns::forget_failures(&self.node)
    }

    fn return_node(&mut self) -> Result<Readiness> {
        // When a reboot times out, Slurm lifts the drain as it marks the node down.
        let faults = faults::all(&self.inventory, &self.node, &self.policy, &Variables::new());
        if faults.is_empty() && maintenance::resume_after_reboot(&self.node)? {
            return Ok(Readiness::Ready);
        }
        Ok(Readiness::Wait(
            "the node is still out of service".to_owned(),
        ))
    }
}
