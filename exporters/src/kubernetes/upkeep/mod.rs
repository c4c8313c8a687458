//! What the repair of a card asks of the cluster: a turn, a taint, evictions and a reboot.
//!
//! Nothing here runs while no repair is under way.

mod evictions;
mod leases;
mod marks;

use std::fmt;

use devagent_catalog::Inventory;

use self::evictions::Evictions;
use self::leases::Leases;
pub(super) use self::leases::remove_leases;
use crate::kubernetes::api_server::{ApiError, ApiServer};
use crate::shared::turns::{Decision, Limits};

/// What a node needs before a reset or a reboot.
#[derive(Debug)]
pub struct Request {
    pub limits: Limits,
    /// The pods to evict, as `namespace/name`.
    pub pods: Vec<String>,
    /// Something other than those pods is in the way.
    pub obstacle: Option<String>,
    /// Nothing may be done to a Node that has been cordoned.
    pub heeds_cordon: bool,
}

#[derive(Debug, PartialEq)]
pub enum Answer {
    /// The node has its turn and its taint, and the pods have been told to go.
    Granted,
    Wait(String),
    /// The node has a turn that it cannot use.
    Stalled(String),
}

#[derive(Debug, thiserror::Error)]
pub enum UpkeepError {
    /// The agent has no token, or lacks a right.
    #[error("the agent lacks the cluster's rights for repairs: {0}")]
    NoAccess(String),
    #[error("{0}")]
    Api(String),
    /// It takes a person to let the repair go on.
    #[error("{0}")]
    Blocked(String),
}

impl From<ApiError> for UpkeepError {
    fn from(error: ApiError) -> Self {
        match error {
            ApiError::NotConfigured | ApiError::InCluster(_) | ApiError::Forbidden(_) => {
                Self::NoAccess(error.to_string())
            }
            _ => Self::Api(error.to_string()),
        }
    }
}

/// Its connection belongs to the runtime that first uses it.
pub struct Upkeep {
    api: ApiServer,
}

impl fmt::Debug for Upkeep {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Upkeep({})", self.api.node_name)
    }
}

impl Upkeep {
    pub fn new(inventory: &Inventory) -> Self {
        Self {
            api: ApiServer::new(inventory).without_retries(),
        }
    }

    /// Evictions take a turn too, so that one bad driver does not end the pods of every node.
    pub async fn prepare(self, request: Request) -> Result<Answer, UpkeepError> {
        let leases = Leases::new(&self.api).await?;
        let free_turn = match leases.decide(request.limits).await? {
            Decision::Go => None,
            Decision::Take(name) => Some(name),
            Decision::Wait(reason) => return Ok(Answer::Wait(reason)),
            Decision::Stop(reason) => return Err(UpkeepError::Blocked(reason)),
        };
        let has_turn = free_turn.is_none();

        let node = self.api.get_own_node().await?;
        let is_cordoned = node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true);
        let mut obstacle = request.obstacle;
        if is_cordoned && request.heeds_cordon {
            obstacle = Some("the Node is cordoned".to_owned());
        }
        match obstacle {
            Some(reason) if has_turn => return Ok(Answer::Stalled(reason)),
            Some(reason) => return Ok(Answer::Wait(reason)),
            None => {}
        }

        // No pod is ended in vain, and no budget holds up the other nodes' repairs.
        let evictions = Evictions::plan(&self.api, &request.pods).await?;
        match evictions.rehearse().await? {
            None => {}
            Some(_) if has_turn && evictions.has_leaving_pod => return Ok(Answer::Granted),
            Some(reason) if has_turn => return Ok(Answer::Stalled(reason)),
            Some(reason) => return Err(UpkeepError::Blocked(reason)),
        }

        if let Some(name) = free_turn
            && let Some(reason) = leases.take(&name, &node, request.limits).await?
        {
            return Ok(Answer::Wait(reason));
        }
        marks::taint(&self.api, node).await?;
        evictions.carry_out().await?;
        Ok(Answer::Granted)
    }

    /// Has the Node's conditions ask for a reboot.
    pub async fn request_reboot(self) -> Result<(), UpkeepError> {
        Ok(marks::request_reboot(&self.api).await?)
    }

    pub async fn end_turn(self) -> Result<(), UpkeepError> {
        let leases = Leases::new(&self.api).await?;
        let cleared = marks::clear(&self.api).await;
        leases.end_turn().await?;
        Ok(cleared?)
    }

    pub async fn count_failure(self) -> Result<(), UpkeepError> {
        Ok(Leases::new(&self.api).await?.count_failure().await?)
    }

    pub async fn forget_failures(self) -> Result<(), UpkeepError> {
        Ok(Leases::new(&self.api).await?.forget_failures().await?)
    }
}
