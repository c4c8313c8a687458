//! `/v1/leases`.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use tokio::time::{Instant, timeout_at};

use super::State;
use super::extract::{Body, Segment};
use crate::daemon::shared::Agent;
use crate::desk::protocol::{Grant, LeaseList, LeaseRequest};
use crate::desk::{self, Desk, Peer, Ticket};
use crate::failure::{Code, Failure, Result};
use crate::{caller, ledger, process};

/// A process without a lease can end with no sign, so a waiter also looks this often.
const UNPROMPTED: Duration = Duration::from_secs(1);

/// Leaves the queue when dropped, as it is when the client disconnects.
struct Place<'a> {
    agent: &'a Agent,
    ticket: Ticket,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.agent.at_desk(|desk| desk.leave_queue(&self.ticket)).unwrap_or_default();
    }
}

/// The leases, and the requests that wait
#[utoipa::path(
    get, path = "/v1/leases", operation_id = "list_leases",
    responses((status = 200, description = "Done", body = LeaseList),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn list(agent: State) -> Result<Json<LeaseList>> {
    agent.at_desk(Desk::leases).map(Json)
}

/// Takes a lease, or with `dry_run` says what it would hold
#[utoipa::path(
    post, path = "/v1/leases",
    request_body = LeaseRequest,
    responses((status = 200, description = "Done", body = Grant),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn take(agent: State, peer: Peer, Body(mut request): Body<LeaseRequest>) -> Result<Json<Grant>> {
    request.job = request.job.or_else(|| caller::job(&process::environment(peer.pid?)));
    let deadline = Instant::now() + desk::seconds("wait_seconds", request.wait_seconds)?.unwrap_or_default();
    let place = (deadline > Instant::now())
        .then(|| Place { agent: &agent, ticket: Ticket { id: ledger::new_id(), process: None } });
    let mut changes = agent.changes.subscribe();
    let mut is_fresh = false;
    loop {
        let answer = agent.at_desk(|desk| {
            // While there are waiters, holders are checked for all of them at once.
            if !is_fresh {
                desk.refresh()?;
            }
            desk.lease(peer, &request, place.as_ref().map(|place| &place.ticket))
        });
        match answer {
            Err(failure) if failure.code == Code::Busy && Instant::now() < deadline => changes.mark_unchanged(),
            Err(failure) if failure.code == Code::Busy && is_fresh => {
                is_fresh = false;
                continue;
            }
            answer => return answer.map(Json),
        }
        timeout_at(deadline.min(Instant::now() + UNPROMPTED), changes.changed()).await.ok();
        is_fresh = true;
    }
}

/// Ends a lease
#[utoipa::path(
    delete, path = "/v1/leases/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn release(agent: State, peer: Peer, Segment(id): Segment) -> Result<StatusCode> {
    agent.at_desk(|desk| desk.release(peer, &id)).map(|()| StatusCode::NO_CONTENT)
}
