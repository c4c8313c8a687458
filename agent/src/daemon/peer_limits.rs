//! Has the limits of an API's caller found, on the runtime's pool for blocking work. That reads
//! `/proc` and the caller's own mounts, and may ask Slurm's controller, so it must hold up neither
//! the runtime nor the ledger.

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::Inventory;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::base::failure::{Code, Failure, Result};
use crate::caller::limits::Limits;
use crate::caller::peer::Peer;
use crate::daemon::account::Account;
use crate::daemon::state::Agent;
use crate::leases::check::check;
use crate::leases::credentials::Credentials;
use crate::protocol::leases::LeaseRequest;

const TIMEOUT: Duration = Duration::from_secs(10);

/// What is needed to name the limits that have caused a refusal.
pub(super) struct FoundLimits {
    limits: Limits,
    terms: Vec<String>,
}

impl FoundLimits {
    pub fn explain(&self, failure: Failure, inventory: &Inventory) -> Failure {
        self.limits.explain(failure, &self.terms, inventory)
    }
}

/// Returns the request with its caller's limits in it.
pub(super) async fn complete(
    agent: &Agent,
    account: &Arc<Account>,
    credentials: Credentials,
    mut request: LeaseRequest,
) -> Result<(LeaseRequest, FoundLimits)> {
    check(&request)?;
    let inventory = agent.published().inventory;
    let config = agent.config();
    let root = agent.root_folder.clone();

    let work = async {
        // One at a time keeps a user's requests in order, and lets a user block only one thread.
        let turn = account.inspection_turn().await?;
        let search = spawn_blocking(move || {
            let peer = Peer {
                uid: credentials.uid,
                pid: credentials.pid,
                is_trusted: credentials.is_operator(),
                inventory: &inventory,
                root: root.as_deref(),
                gres_conf: config.slurm.gres_conf.as_deref(),
            };
            let limits = peer.complete(&mut request);
            (request, limits, turn)
        });

        let (request, limits, _turn) = search.await.map_err(|error| Code::Failed.because(error))?;
        let found = FoundLimits {
            limits: limits?,
            terms: request.terms.clone(),
        };
        Ok((request, found))
    };
    match timeout(TIMEOUT, work).await {
        Ok(result) => result,
        Err(_) => Err(Code::Failed.because(format!(
            "the caller's limits were not found within {}; try again, or send the ids of its \
             devices as `within`",
            humantime::format_duration(TIMEOUT)
        ))),
    }
}
