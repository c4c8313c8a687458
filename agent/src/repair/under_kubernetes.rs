//! Repairs on a Kubernetes node. The kubelet gives a fenced device to no pod, so a test needs nothing
//! of the cluster.

use std::sync::Arc;

use devagent_catalog::{Device, HolderKind, Inventory, text};
use devagent_exporters::kubernetes::upkeep::{Answer, Request, Upkeep, UpkeepError};

use crate::base::failure::{Code, Result};
use crate::base::id::new_id;
use crate::base::runtime;
use crate::config::global::Global;
use crate::config::keys::Config;
use crate::config::repair::{Rebooter, RepairConfig};
use crate::protocol::repairs::Step;
use crate::repair::order::{self, Order, Receipt, Task};
use crate::repair::scheduler::{Need, Readiness, Scheduler};

pub struct UnderKubernetes<'a> {
    pub global: &'a Global,
    pub config: Arc<Config>,
    pub inventory: Arc<Inventory>,
}

impl UnderKubernetes<'_> {
    fn upkeep(&self) -> Upkeep {
        Upkeep::new(&self.inventory)
    }

    /// A cluster that allows no repair gives the agent no rights for one. It then has no count to
    /// keep, and the node's tests must not wait for that.
    fn keep_count(&self, call: impl Future<Output = Outcome<()>>) -> Result<()> {
        match runtime::block_on(call)? {
            Err(error @ UpkeepError::NoAccess(_)) if self.config.repair.allow.is_empty() => {
                tracing::debug!("{error}");
                Ok(())
            }
            outcome => outcome.map_err(|error| Code::Failed.because(error)),
        }
    }

    fn send(&self, id: String, task: Task) -> Receipt {
        order::send(self.global, &Order { id, task })
    }
}

type Outcome<T> = std::result::Result<T, UpkeepError>;

fn ask<T>(call: impl Future<Output = Outcome<T>>) -> Result<T> {
    runtime::block_on(call)?.map_err(|error| Code::Failed.because(error))
}

impl Scheduler for UnderKubernetes<'_> {
    fn prepare(
        &mut self,
        need: &Need,
        inventory: &Inventory,
        limits: &RepairConfig,
    ) -> Result<Readiness> {
        if need.step == Step::Test {
            return Ok(Readiness::Ready);
        }
        let may_evict = limits.evict && (need.is_asked || !may_be_applications(need, inventory));
        if !need.is_vacant && !may_evict {
            return Ok(Readiness::Wait("a device has a holder".to_owned()));
        }

        match ask(self.upkeep().prepare(request_for(need, inventory, limits)))? {
            Answer::Granted if need.is_vacant => Ok(Readiness::Ready),
            Answer::Granted => Ok(Readiness::Wait("its pods have yet to end".to_owned())),
            Answer::Wait(reason) => Ok(Readiness::Wait(reason)),
            Answer::Stalled(reason) => Ok(Readiness::Stalled(reason)),
        }
    }

    fn reboot(&mut self, order: &str) -> Receipt {
        match self.config.repair.reboot_by {
            Rebooter::Kured => self.send(order.to_owned(), Task::RaiseSentinel),
            Rebooter::Cloud => match ask(self.upkeep().request_reboot()) {
                Ok(()) => Receipt::Done,
                Err(failure) => Receipt::Failed(failure.message),
            },
        }
    }

    fn end_turn(&mut self) -> Result<()> {
        self.keep_count(self.upkeep().end_turn())
    }

    fn count_failure(&mut self) -> Result<()> {
        self.keep_count(self.upkeep().count_failure())
    }

    fn forget_failures(&mut self) -> Result<()> {
        ask(self.upkeep().forget_failures())
    }

    /// The reboot may never have come. A request to the cloud has ended with the turn.
    fn return_node(&mut self) -> Result<Readiness> {
        match self.send(new_id(), Task::LowerSentinel) {
            Receipt::Done => Ok(Readiness::Ready),
            Receipt::Busy(reason) | Receipt::Failed(reason) => Err(Code::Failed.because(reason)),
        }
    }
}

/// Whether a program can have caused all that calls for the cure.
fn may_be_applications(need: &Need, inventory: &Inventory) -> bool {
    let hits = need.hits.iter().filter_map(|id| inventory.device(id));
    let mut causes = hits
        .flat_map(Device::faults)
        .filter(|fault| fault.remedy.is_restart())
        .peekable();
    causes.peek().is_some() && causes.all(|fault| fault.code.may_be_applications())
}

fn request_for(need: &Need, inventory: &Inventory, config: &RepairConfig) -> Request {
    let mut request = Request {
        limits: config.limits(need.is_asked),
        pods: Vec::new(),
        obstacle: None,
        // Whoever has cordoned the Node may be at work on it.
        heeds_cordon: !need.is_asked && (need.step == Step::Reboot || !need.is_vacant),
    };

    for device in need.hits.iter().filter_map(|id| inventory.device(id)) {
        // No reset would follow the evictions.
        if need.step == Step::Reset && !need.is_asked && device.cordon.is_some() {
            request.obstacle = Some(format!("{} is cordoned", device.name));
        }
        for holder in &device.occupancy.holders {
            // A pod that is still starting has no name yet.
            if holder.kind != HolderKind::Pod || !holder.id.contains('/') {
                let id = text::printable(&holder.id);
                request.obstacle = Some(format!("{} {id} holds {}", holder.kind, device.name));
            } else if !request.pods.contains(&holder.id) {
                request.pods.push(holder.id.clone());
            }
        }
    }
    if !need.is_vacant && request.pods.is_empty() && request.obstacle.is_none() {
        request.obstacle = Some("no pod is what it waits for".to_owned());
    }
    request
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Fault, FaultCode, Remedy};

    use super::*;
    use crate::base::testing::inventory_of;

    #[test]
    fn one_fault_that_no_program_causes_is_a_reason_to_evict() {
        let mut inventory = inventory_of("h100");
        let need = Need {
            step: Step::Reset,
            cards: Vec::new(),
            hits: inventory.devices.iter().map(|it| it.id.clone()).collect(),
            is_vacant: false,
            is_asked: false,
        };
        for (index, xid, is_applications) in [(0, 109, true), (1, 48, false)] {
            let fault = Fault::new(FaultCode::Xid(xid), Remedy::Reset, "an XID", "it is reset");
            inventory.devices[index].add_fault(fault);
            assert_eq!(may_be_applications(&need, &inventory), is_applications);
        }
    }
}
