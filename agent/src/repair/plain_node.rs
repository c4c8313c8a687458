//! Repairs on a node that has no scheduler, and so no cluster.

use devagent_catalog::{Inventory, Root};

use crate::base::failure::Result;
use crate::config::global::Global;
use crate::config::repair::RepairConfig;
use crate::protocol::repairs::Step;
use crate::repair::order::{self, Order, Receipt, Task};
use crate::repair::scheduler::{Need, Readiness, Scheduler};
use crate::repair::users;

pub struct PlainNode<'a> {
    pub root: &'a Root,
    pub global: &'a Global,
    /// The node is in a cluster whose repairs cannot be counted, so only tests may run.
    pub is_in_cluster: bool,
}

impl Scheduler for PlainNode<'_> {
    fn prepare(&mut self, need: &Need, _: &Inventory, _: &RepairConfig) -> Result<Readiness> {
        if need.step == Step::Test || !need.is_vacant {
            return Ok(Readiness::Ready);
        }
        if self.is_in_cluster {
            let reason = "the cluster's other repairs cannot be counted";
            return Ok(Readiness::Wait(reason.to_owned()));
        }
        if need.step == Step::Reboot
            && let Some(reason) = users::why_no_reboot(self.root)
        {
            return Ok(Readiness::Wait(reason));
        }
        Ok(Readiness::Ready)
    }

    fn reboot(&mut self, order: &str) -> Receipt {
        let order = Order {
            id: order.to_owned(),
            task: Task::Reboot,
        };
        order::send(self.global, &order)
    }

    fn end_turn(&mut self) -> Result<()> {
        Ok(())
    }

    fn count_failure(&mut self) -> Result<()> {
        Ok(())
    }

    fn forget_failures(&mut self) -> Result<()> {
        Ok(())
    }

    fn return_node(&mut self) -> Result<Readiness> {
        Ok(Readiness::Ready)
    }
}
