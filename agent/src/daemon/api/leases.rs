//! `/v1/leases`.

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use crate::base::failure::{Code, Failure, Result};
use crate::base::time::Moment;
use crate::caller::job;
use crate::daemon::api::extract::{Client, CountedBody, Segment, State};
use crate::daemon::state::Agent;
use crate::daemon::waiting_room::{self, Reply, WaitingRoom};
use crate::daemon::{peer, peer_limits, rousing};
use crate::leases::credentials::Credentials;
use crate::leases::service::{Granted, LeaseService};
use crate::protocol::leases::{
    Grant, HandOver, LIMITS_GIVEN, LIMITS_HEADER, LeaseList, LeaseRequest, RenewRequest, TakenOver,
};
use crate::protocol::limits::seconds;
use crate::protocol::privacy::Viewer;

/// A request on its way to the lease thread.
struct Submission {
    request: LeaseRequest,
    peer: Credentials,
    viewer: Viewer,
    /// `None` for a request that does not wait.
    ticket: Option<String>,
    reply: Reply,
}

impl Submission {
    /// Runs on the lease thread, which answers the request or parks it.
    fn try_first(self, service: &mut LeaseService, room: &mut WaitingRoom) {
        let Self {
            mut request,
            peer,
            viewer,
            ticket,
            reply,
        } = self;
        let caller = peer::caller(peer, &mut request, viewer);
        if reply.is_closed() {
            return;
        }

        match (caller, ticket) {
            (Ok(caller), Some(ticket)) => room.enter(service, ticket, request, caller, reply),
            (Ok(caller), None) => {
                let result = service.lease(&request, &caller, None);
                waiting_room::answer(service, reply, result);
            }
            (Err(failure), _) => waiting_room::answer(service, reply, Err(failure)),
        }
    }
}

/// A request that the lease thread has been given. If the client goes away, dropping this takes
/// back whatever the request has got by then: a place in the queue, or a lease.
struct Pending<'a> {
    agent: &'a Agent,
    /// `None` for a request that does not wait.
    ticket: Option<String>,
    /// `None` once the answer has been received.
    answer: Option<oneshot::Receiver<Result<Granted>>>,
}

impl Pending<'_> {
    /// A request that is still waiting at the deadline gets a last try.
    async fn answer_by(&mut self, deadline: Instant) -> Result<Granted> {
        if let Some(ticket) = self.ticket.clone() {
            if let Ok(answer) = timeout_at(deadline, self.answer()).await {
                return answer;
            }
            self.agent
                .send_lease_job(move |service, room| room.time_out(service, &ticket));
        }
        self.answer().await
    }

    async fn answer(&mut self) -> Result<Granted> {
        if let Some(receiver) = &mut self.answer {
            let received = receiver.await;
            self.answer = None;
            if let Ok(answer) = received {
                return answer;
            }
        }
        // The waiting room drops a request unanswered when another one comes with its ticket.
        Err(Code::Busy.because("a later request with the same token has taken this one's place"))
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let Some(mut answer) = self.answer.take() else {
            return;
        };
        answer.close();

        let ticket = self.ticket.take();
        self.agent.send_lease_job(move |service, room| {
            if let Ok(Ok(granted)) = answer.try_recv()
                && let Some(lease) = granted.new_lease
            {
                service.withdraw(&lease);
            } else if let Some(ticket) = ticket {
                room.leave(service, &ticket);
            }
        });
    }
}

/// Takes a lease's owner out of a refusal, if the peer may not know who that is.
async fn hide_owner(failure: Failure, agent: &Agent, peer: Credentials, id: &str) -> Failure {
    agent.viewer(Some(peer)).await.redact_refusal(failure, id)
}

/// The leases, and the requests that wait
#[utoipa::path(
    get, path = "/v1/leases", operation_id = "list_leases",
    responses((status = 200, description = "Done", body = LeaseList),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn list(agent: State, viewer: Viewer, Client(client): Client) -> Result<Response> {
    let _turn = client.account.turn().await?;
    let holdings = agent.fresh_holdings().await;
    let mut list = holdings.list(&agent.published().inventory, Moment::now())?;
    viewer.hide_in_leases(&mut list);
    Ok(Json(list).into_response())
}

/// Takes a lease, or with `dry_run` says what it would hold
#[utoipa::path(
    post, path = "/v1/leases",
    request_body = LeaseRequest,
    responses((status = 200, description = "Done", body = Grant),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn take(
    agent: State,
    peer: Credentials,
    viewer: Viewer,
    Client(client): Client,
    headers: HeaderMap,
    CountedBody(mut request, _memory): CountedBody<LeaseRequest>,
) -> Result<Json<Grant>> {
    let wait = seconds("wait_seconds", request.wait_seconds)?.unwrap_or_default();
    let deadline = Instant::now() + wait;
    if let Some(excess) = client.excess
        && !excess.allows_lease(wait)
    {
        return Err(excess.refusal());
    }

    let mut limits = None;
    if !has_its_limits(&request, &headers) {
        let (completed, found) =
            peer_limits::complete(&agent, &client.account, peer, request).await?;
        request = completed;
        limits = Some(found);
    }

    let unanswered = rousing::rouse_for(&agent, &request).await;
    let turn = client.account.turn().await?;
    let format = request.format;
    let ticket = if wait.is_zero() {
        None
    } else {
        Some(peer.ticket(&request))
    };
    let (reply, answer) = oneshot::channel();
    let mut pending = Pending {
        agent: &agent,
        ticket: ticket.clone(),
        answer: Some(answer),
    };
    let submission = Submission {
        request,
        peer,
        viewer,
        ticket,
        reply,
    };
    submit(&agent, submission).await;

    // A request that waits in the queue must not keep its user's other requests waiting.
    drop(turn);
    let Granted {
        mut grant,
        new_lease,
        ..
    } = match (pending.answer_by(deadline).await, limits) {
        (Err(failure), Some(limits)) => {
            return Err(limits.explain(failure, &agent.published().inventory));
        }
        (answer, _) => answer?,
    };

    rousing::warn_of(&agent, &unanswered, &mut grant);
    if let Err(error) = viewer.hide_in_grant(&mut grant, format) {
        if let Some(lease) = new_lease {
            agent.send_lease_job(move |service, _| service.withdraw(&lease));
        }
        return Err(Code::Failed.because(format!("cannot render the grant: {error}")));
    }
    client.set_unsent_lease(new_lease);
    Ok(Json(grant))
}

fn has_its_limits(request: &LeaseRequest, headers: &HeaderMap) -> bool {
    let has_header = headers
        .get(LIMITS_HEADER)
        .is_some_and(|value| value == LIMITS_GIVEN);
    request.variables.is_none() && (request.within.is_some() || has_header)
}

/// Returns once the lease thread has tried a request for the first time.
async fn submit(agent: &Agent, submission: Submission) {
    let (done, tried) = oneshot::channel::<()>();
    agent.send_lease_job(move |service, room| {
        submission.try_first(service, room);
        drop(done);
    });
    // Nothing is ever sent: the wait ends when the sender is dropped.
    let _ = tried.await;
}

/// Takes over leases that the caller took while there was no agent
#[utoipa::path(
    post, path = "/v1/hand-over",
    request_body = HandOver,
    responses((status = 200, description = "Done", body = TakenOver),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn hand_over(
    agent: State,
    peer: Credentials,
    Client(client): Client,
    CountedBody(body, _memory): CountedBody<HandOver>,
) -> Result<Json<TakenOver>> {
    let _turn = client.account.turn().await?;
    let records = if body.machine == agent.machine_key {
        body.leases
    } else {
        Vec::new()
    };
    let taken_over = agent
        .with_leases(move |service| service.take_over(peer.uid, records, job::of_process))
        .await?;
    Ok(Json(taken_over))
}

/// Ends a lease, or the wait that has this id
#[utoipa::path(
    delete, path = "/v1/leases/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn release(
    agent: State,
    peer: Credentials,
    Segment(id): Segment,
) -> Result<StatusCode> {
    let lease = id.clone();
    if let Err(failure) = agent
        .with_leases(move |service| service.release(peer, &lease))
        .await
    {
        return Err(hide_owner(failure, &agent, peer, &id).await);
    }

    // If the id is that of a wait, its client is still waiting for an answer.
    agent.send_lease_job(move |_, room| room.dismiss(&id, peer.uid));
    Ok(StatusCode::NO_CONTENT)
}

/// Gives a lease a new TTL, counted from now
#[utoipa::path(
    patch, path = "/v1/leases/{id}",
    params(("id" = String, Path)),
    request_body = RenewRequest,
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn renew(
    agent: State,
    peer: Credentials,
    Segment(id): Segment,
    CountedBody(body, _memory): CountedBody<RenewRequest>,
) -> Result<StatusCode> {
    let lease = id.clone();
    let renewal = agent.with_leases(move |service| service.renew(peer, &lease, body.ttl_seconds));
    if let Err(failure) = renewal.await {
        return Err(hide_owner(failure, &agent, peer, &id).await);
    }
    Ok(StatusCode::NO_CONTENT)
}
