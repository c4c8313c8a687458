//! The routes about the agent itself.

use std::time::Duration;

use axum::Json;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use strum::IntoEnumIterator;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;

use crate::base::failure::{Code, Failure, Result};
use crate::base::sync::lock;
use crate::daemon::api::extract::{Body, Client, Operator, State};
use crate::daemon::input::Input;
use crate::daemon::metrics::{self as exposition, CounterTypes};
use crate::protocol::agent::{
    ChangeKind, ChangeNotice, Feature, PauseRequest, Status, own_instance,
};
use crate::protocol::limits::{FOREVER, seconds};
use crate::protocol::privacy::Viewer;

/// How long `/healthz` waits for the threads. This is shorter than a command waits for an answer.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);

/// Server-sent events that say when to fetch again
///
/// The first comes at once. Changes that a client is too slow to read merge into one event.
#[utoipa::path(
    get, path = "/v1/events",
    responses((status = 200, description = "Done", body = ChangeNotice,
               content_type = "text/event-stream"))
)]
pub(super) async fn events(agent: State, Client(client): Client) -> Result<impl IntoResponse> {
    if let Some(excess) = client.excess {
        return Err(excess.refusal());
    }

    let devices = WatchStream::new(agent.events.device_changes()).map(|()| ChangeKind::Devices);
    let leases =
        WatchStream::from_changes(agent.events.lease_changes()).map(|()| ChangeKind::Leases);
    let events = devices.merge(leases).map(move |kind| {
        let notice = ChangeNotice {
            kind,
            generation: agent.events.generation(),
        };
        sse::Event::default().json_data(notice)
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()))
}

/// The agent's version, and what keeps it from part of its work
#[utoipa::path(
    get, path = "/v1/status",
    responses((status = 200, description = "Done", body = Status))
)]
pub(super) async fn status(agent: State) -> Json<Status> {
    Json(Status {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        demo: agent.demo.clone(),
        problems: agent.all_problems(),
        features: Feature::iter()
            .map(|feature| feature.as_ref().to_owned())
            .collect(),
        takes_readings: true,
        awaits: lock(&agent.awaited).iter().cloned().collect(),
        instance: own_instance(),
        slurm: Some(agent.config().slurm_policy()),
    })
}

/// Lets go of the driver that NVML holds open, and answers once it has
#[utoipa::path(
    put, path = "/v1/nvml/pause",
    request_body = Option<PauseRequest>,
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn pause(
    agent: State,
    _: Operator,
    Body(body): Body<PauseRequest>,
) -> Result<StatusCode> {
    let time = seconds("seconds", body.seconds)?.unwrap_or(FOREVER);
    agent.ask(|reply| Input::Pause(time, reply)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Follows NVML again
#[utoipa::path(
    delete, path = "/v1/nvml/pause",
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn resume(agent: State, _: Operator) -> Result<StatusCode> {
    agent.ask(Input::Resume).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Metrics for Prometheus
#[utoipa::path(
    get, path = "/metrics",
    responses((status = 200, description = "Done", body = String,
               content_type = "application/openmetrics-text"))
)]
pub(super) async fn metrics(
    agent: State,
    Client(client): Client,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let is_on_network = client.peer.is_none();
    let viewer = if is_on_network && agent.config().metrics.name_holders {
        Viewer::Everything
    } else if is_on_network && agent.kubernetes.is_some() {
        Viewer::WithoutPods
    } else {
        agent.viewer(client.peer).await
    };

    let _turn = client.account.turn().await?;
    let holdings = agent.fresh_holdings().await;
    let counter_types = match headers.get(ACCEPT).map(HeaderValue::to_str) {
        Some(Ok(accepted)) if accepted.contains("openmetrics") => CounterTypes::Stated,
        _ => CounterTypes::LeftOut,
    };
    let text = exposition::render(&agent, &holdings, viewer, counter_types)?;
    Ok(([(CONTENT_TYPE, exposition::CONTENT_TYPE)], text))
}

/// Answers while the agent is watching the devices and keeping leases, whatever the devices' health
#[utoipa::path(
    get, path = "/healthz",
    responses((status = 200, description = "Done", body = String),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn healthz(agent: State) -> Result<&'static str> {
    let Ok(answer) = tokio::time::timeout(HEALTH_TIMEOUT, agent.ping()).await else {
        let why = "the agent's thread for the devices or that for the leases is stuck";
        return Err(Code::Failed.because(why));
    };
    answer?;
    Ok("ok\n")
}
