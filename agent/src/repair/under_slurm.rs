//! Repairs on a Slurm node. A fence drains it as a fault does, and its end resumes it, so this only
//! checks the drain.

use devagent_catalog::Inventory;

use crate::base::failure::Result;
use crate::config::repair::RepairConfig;
use crate::protocol::repairs::Step;
use crate::repair::order::Receipt;
use crate::repair::scheduler::{Need, Readiness, Scheduler};
use crate::slurm::node::SlurmNode;
use crate::slurm::{maintenance, turns};

pub struct UnderSlurm(pub SlurmNode);

impl Scheduler for UnderSlurm {
    fn prepare(
        &mut self,
        need: &Need,
        inventory: &Inventory,
        limits: &RepairConfig,
    ) -> Result<Readiness> {
        let node = &self.0;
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
        match maintenance::reboot(&self.0) {
            Ok(()) => Receipt::Done,
            Err(failure) => Receipt::Failed(failure.message),
        }
    }

    fn end_turn(&mut self) -> Result<()> {
        turns::end(&self.0)
    }

    fn count_failure(&mut self) -> Result<()> {
        turns::count_failure(&self.0)
    }

    fn forget_failures(&mut self) -> Result<()> {
        turns::forget_failures(&self.0)
    }

    fn return_node(&mut self) -> Result<Readiness> {
        if maintenance::resume_after_reboot(&self.0)? {
            return Ok(Readiness::Ready);
        }
        Ok(Readiness::Wait("the node is still drained".to_owned()))
    }
}
