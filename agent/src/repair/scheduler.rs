//! What a repair needs of whatever starts jobs on the node, and of the cluster around it.

use devagent_catalog::{DeviceId, Inventory};

use crate::base::failure::Result;
use crate::config::repair::RepairConfig;
use crate::protocol::repairs::Step;
use crate::repair::order::Receipt;

/// A step that some cards wait for.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    pub step: Step,
    pub cards: Vec<DeviceId>,
    /// The devices that must be unused. The agent has fenced them.
    pub hits: Vec<DeviceId>,
    /// The agent knows of nobody who uses them.
    pub is_vacant: bool,
    /// A person has asked for it.
    pub is_asked: bool,
}

impl Need {
    /// A scheduler that evicts the holders takes the node's turn for that.
    pub(super) fn takes_turn(&self, may_evict: bool) -> bool {
        self.step != Step::Test && (self.is_vacant || may_evict)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Readiness {
    Ready,
    Wait(String),
    /// As `Wait`, and the node has a turn that others could use meanwhile.
    Stalled(String),
}

/// Each method may be called again after a kill, and must then do no harm. A method that fails or
/// says to wait is called again, after a pause that grows.
pub trait Scheduler {
    /// Makes sure that the scheduler has given none of the need's devices to a job, and will not.
    /// For a reset or a reboot it then takes this node's turn among the `max_nodes`, unless the node
    /// has it. It fails once `max_failures` is reached, unless a person asks.
    ///
    /// It is also called while the devices have holders, for a scheduler that can move those.
    fn prepare(
        &mut self,
        need: &Need,
        inventory: &Inventory,
        limits: &RepairConfig,
    ) -> Result<Readiness>;

    /// Has the node rebooted. `order` is the same in each call for one reboot.
    fn reboot(&mut self, order: &str) -> Receipt;

    /// Gives up this node's turn, if it has one.
    fn end_turn(&mut self) -> Result<()>;

    /// Counts this node, once, toward `max_failures`.
    fn count_failure(&mut self) -> Result<()>;

    /// Forgets the cluster's failures, because a person says so.
    fn forget_failures(&mut self) -> Result<()>;

    /// Undoes what [`Self::reboot`] has left behind, once the tests are over.
    fn return_node(&mut self) -> Result<Readiness>;
}
