//! `/v1/usage` and `/v1/history`.

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use devagent_catalog::Selector;
use tokio::sync::oneshot;

use crate::base::failure::{Code, Failure, Result};
use crate::base::heap;
use crate::base::time::Moment;
use crate::daemon::api::extract::{Client, Parameters, State, check_select};
use crate::daemon::state::Agent;
use crate::protocol::history::{HistoryList, HistoryQuery};
use crate::protocol::limits::seconds;
use crate::protocol::privacy::Viewer;
use crate::protocol::usage::{Usage, UsageQuery};

/// What the devices are doing
#[utoipa::path(
    get, path = "/v1/usage",
    params(UsageQuery),
    responses((status = 200, description = "Done", body = Usage),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn usage(
    agent: State,
    viewer: Viewer,
    Client(client): Client,
    Parameters(query): Parameters<UsageQuery>,
) -> Result<Json<Usage>> {
    check_select(query.select.as_deref())?;
    let interval = agent.config().telemetry.interval.0;
    let max_age = seconds("max_age_seconds", query.max_age_seconds)?.unwrap_or(interval);
    let readings = agent.demand.recent(max_age, interval).await;

    let _turn = client.account.turn().await?;
    let holdings = agent.fresh_holdings().await;
    let mut inventory = holdings.devices(&agent.published().inventory);
    Selector::narrow(query.select.as_slice(), &mut inventory)?;

    let is_demo = agent.demo.is_some();
    let mut usage = readings.usage(
        inventory,
        |device| holdings.processes(device),
        is_demo,
        Moment::now(),
    );
    for device in &mut usage.devices {
        viewer.hide_in_usage(device);
    }
    Ok(Json(usage))
}

/// What has happened, oldest first
#[utoipa::path(
    get, path = "/v1/history",
    params(HistoryQuery),
    responses((status = 200, description = "Done", body = HistoryList),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn history(
    agent: State,
    viewer: Viewer,
    Client(client): Client,
    Parameters(query): Parameters<HistoryQuery>,
) -> Result<impl IntoResponse> {
    check_select(query.select.as_deref())?;
    let turn = client.account.turn().await?;
    let is_flushed = agent.flush_history().await;

    // A client that leaves drops the receiver. The turn goes to the search, so that it lasts until
    // the search has noticed that and stopped.
    let (reply, answer) = oneshot::channel();
    let agent = agent.0.clone();
    tokio::task::spawn_blocking(move || {
        let body = search(&agent, &query, viewer, is_flushed, &|| reply.is_closed());
        heap::release_unused();
        let _ = reply.send((body, turn));
    });

    let (body, _turn) = answer
        .await
        .map_err(|_| Code::Failed.because("the search has failed"))?;
    Ok(([(CONTENT_TYPE, "application/json")], body?))
}

/// Returns the answer as JSON, since writing that would take too long on the runtime's thread.
fn search(
    agent: &Agent,
    query: &HistoryQuery,
    viewer: Viewer,
    is_flushed: bool,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Vec<u8>> {
    let recorder = &agent.events.recorder;
    let inventory = agent.published().inventory;
    let mut list = recorder
        .reader
        .search(query, &inventory, viewer, is_abandoned)?;

    if agent.config().history.max_mib == 0 {
        // Files that could not be removed are not served either.
        list = HistoryList {
            schema: list.schema,
            events: Vec::new(),
            truncated: false,
            omitted_until: None,
            warnings: vec!["no history is kept, because history.max_mib is 0".to_owned()],
        };
    }

    list.warnings.extend(recorder.warnings());
    if !is_flushed {
        let warning = "this list may lack the newest events, because the agent is behind with them";
        list.warnings.push(warning.to_owned());
    }
    serde_json::to_vec(&list).map_err(|error| Code::Failed.because(error))
}
