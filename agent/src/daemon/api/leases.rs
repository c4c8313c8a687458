//! `/v1/leases`.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use crate::base::failure::{Code, Failure, Result};
use crate::base::time::Moment;
use crate::caller::job;
use crate::daemon::account::Excess;
use crate::daemon::api::extract::{Client, CountedBody, Segment, State};
use crate::daemon::state::Agent;
use crate::daemon::{peer, waiting_room};
use crate::leases::credentials::Credentials;
use crate::leases::service::Granted;
use crate::protocol::leases::{Grant, HandOver, LeaseList, LeaseRequest, RenewRequest, TakenOver};
use crate::protocol::limits::seconds;
use crate::protocol::privacy::Viewer;

/// A request that the lease thread has been given. If the client goes away, dropping this takes back whatever the
/// request has got by then: a place in the queue, or a lease.
struct Pending<'a> {
    agent: &'a Agent,
    ticket: Option<String>,
    answer: Option<oneshot::Receiver<Result<Granted>>>,
}

impl Pending<'_> {
    async fn answer(&mut self) -> Result<Granted> {
        let replaced = || Code::Busy.because("a later request with the same token has taken this one's place");
        let answer = self.answer.as_mut().ok_or_else(replaced)?.await;
        self.answer = None;
        answer.unwrap_or_else(|_| Err(replaced()))
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let Some(mut answer) = self.answer.take() else { return };
        answer.close();
        let ticket = self.ticket.take();
        self.agent.send_lease_job(move |service, room| match (answer.try_recv(), ticket) {
            (Ok(Ok(Granted { new_lease: Some(lease), .. })), _) => service.withdraw(&lease),
            (_, Some(ticket)) => room.leave(service, &ticket),
            _ => {}
        });
    }
}

async fn without_owner(failure: Failure, agent: &Agent, peer: Credentials, id: &str) -> Failure {
    agent.viewer(Some(peer)).await.of_refusal(failure, id)
}

/// The leases, and the requests that wait
#[utoipa::path(
    get, path = "/v1/leases", operation_id = "list_leases",
    responses((status = 200, description = "Done", body = LeaseList),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn list(agent: State, viewer: Viewer, Client(client): Client) -> Result<Response> {
    let _turn = client.account.turn().await?;
    let mut list = agent.fresh_holdings().await.list(&agent.published().inventory, Moment::now())?;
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
    CountedBody(mut request, _memory): CountedBody<LeaseRequest>,
) -> Result<Json<Grant>> {
    let wait = seconds("wait_seconds", request.wait_seconds)?.unwrap_or_default();
    let deadline = Instant::now() + wait;
    if let Some(excess) = client.excess.filter(|excess| !wait.is_zero() || matches!(excess, Excess::OfUser(_))) {
        return Err(excess.refusal());
    }
    let turn = client.account.turn().await?;
    let ticket = (!wait.is_zero()).then(|| peer.ticket(&request));
    let format = request.format;
    let (reply, answer) = oneshot::channel();
    let (trying, tried) = oneshot::channel::<()>();
    let mut pending = Pending { agent: &agent, ticket: ticket.clone(), answer: Some(answer) };
    agent.send_lease_job(move |service, room| {
        let _trying = trying;
        match (peer::caller(peer, &mut request, viewer), ticket) {
            _ if reply.is_closed() => {}
            (Ok(caller), Some(ticket)) => room.enter(service, ticket, request, caller, reply),
            (caller, _) => {
                let result = caller.and_then(|caller| service.lease(&request, &caller, None));
                waiting_room::answer(service, reply, result);
            }
        }
    });
    let _ = tried.await; // The sender is dropped once the first try is over.
    drop(turn);
    let mut granted = match pending.ticket.clone() {
        None => pending.answer().await,
        Some(ticket) => match timeout_at(deadline, pending.answer()).await {
            Ok(answer) => answer,
            Err(_) => {
                agent.send_lease_job(move |service, room| room.time_out(service, &ticket));
                pending.answer().await
            }
        },
    }?;
    if let Err(error) = viewer.hide_in_grant(&mut granted.grant, format) {
        if let Some(lease) = granted.new_lease {
            agent.send_lease_job(move |service, _| service.withdraw(&lease));
        }
        return Err(Code::Failed.because(format!("cannot render the grant: {error}")));
    }
    client.will_tell_of(granted.new_lease);
    Ok(Json(granted.grant))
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
    let records = if body.machine == agent.machine { body.leases } else { Vec::new() };
    agent.with_leases(move |service| service.take_over(peer.uid, records, job::of_process)).await.map(Json)
}

/// Ends a lease, or the wait that has this id
#[utoipa::path(
    delete, path = "/v1/leases/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn release(agent: State, peer: Credentials, Segment(id): Segment) -> Result<StatusCode> {
    let ticket = id.clone();
    if let Err(failure) = agent.with_leases(move |service| service.release(peer, &id)).await {
        return Err(without_owner(failure, &agent, peer, &ticket).await);
    }
    agent.send_lease_job(move |_, room| room.dismiss(&ticket, peer.uid));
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
    if let Err(failure) = agent.with_leases(move |service| service.renew(peer, &lease, body.ttl_seconds)).await {
        return Err(without_owner(failure, &agent, peer, &id).await);
    }
    Ok(StatusCode::NO_CONTENT)
}
