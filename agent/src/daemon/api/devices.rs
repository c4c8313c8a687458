//! `/v1/devices` and `/v1/export`.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use devagent_catalog::{Device, Inventory, Selector};
use devagent_exporters::{Format, Output, kubernetes};

use crate::base::failure::{Code, Failure, Result};
use crate::daemon::api::extract::{
    Body, Client, Minimal, Operator, Parameters, Segment, State, check_select,
};
use crate::daemon::input::{Input, OperatorRequest};
use crate::daemon::state::Agent;
use crate::health::tracker::OperatorAction;
use crate::leases::credentials::Credentials;
use crate::leases::export::{needs_holdings, render};
use crate::protocol::devices::{CordonRequest, DeviceQuery, DeviceReport};
use crate::protocol::exports::ExportQuery;
use crate::protocol::privacy::Viewer;
use crate::protocol::selftest::TestReport;

const MAX_TEST_RESULTS: usize = 64;
const MAX_REASON_BYTES: usize = 512;

fn find<'a>(inventory: &'a Inventory, term: &str) -> Result<&'a Device> {
    Selector::one(term, inventory).map_err(|error| Code::Unknown.because(error))
}

async fn inventory_with_holders(agent: &Agent) -> Inventory {
    agent
        .fresh_holdings()
        .await
        .devices(&agent.published().inventory)
}

async fn apply(
    agent: &Agent,
    operator: Credentials,
    term: &str,
    action: OperatorAction,
) -> Result<StatusCode> {
    let device = find(&agent.published().inventory, term)?.id.clone();
    let request = OperatorRequest {
        action,
        device,
        operator,
    };
    agent.ask(|reply| Input::Operator(request, reply)).await?;

    // The flush keeps an acknowledged action in the history after any kill. If the disk fails, that
    // is reported as a problem of the agent.
    tokio::join!(agent.events.recorder.flush(), agent.wait_for_exports());
    Ok(StatusCode::NO_CONTENT)
}

/// The inventory, with health and holders
#[utoipa::path(
    get, path = "/v1/devices", operation_id = "list_devices",
    params(DeviceQuery),
    responses((status = 200, description = "Done", body = Inventory),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn list(
    agent: State,
    viewer: Viewer,
    client: Client,
    Minimal(is_minimal): Minimal,
    Parameters(query): Parameters<DeviceQuery>,
) -> Result<Json<Inventory>> {
    check_select(query.select.as_deref())?;
    let _turn = if is_minimal {
        client.turn_unless_operator().await?
    } else {
        Some(client.turn().await?)
    };

    let mut inventory = if is_minimal {
        Inventory::clone(&agent.published().inventory)
    } else {
        inventory_with_holders(&agent).await
    };
    Selector::narrow(query.select.as_slice(), &mut inventory)?;
    viewer.hide_in_inventory(&mut inventory);
    Ok(Json(inventory))
}

/// One device, with the history of its health
#[utoipa::path(
    get, path = "/v1/devices/{id}",
    params(("id" = String, Path, description = "An id or a name")),
    responses((status = 200, description = "Done", body = DeviceReport),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn show(
    agent: State,
    viewer: Viewer,
    client: Client,
    Segment(term): Segment,
) -> Result<Json<DeviceReport>> {
    let _turn = client.turn_unless_operator().await?;
    let inventory = inventory_with_holders(&agent).await;
    let mut device = find(&inventory, &term)?.clone();
    viewer.hide_in_holders(&mut device.occupancy.holders);

    let history = agent.health_history(&device.id);
    Ok(Json(DeviceReport { history, device }))
}

/// Withdraws a device from every consumer
#[utoipa::path(
    put, path = "/v1/devices/{id}/cordon",
    params(("id" = String, Path)),
    request_body = Option<CordonRequest>,
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn cordon(
    agent: State,
    Operator(peer): Operator,
    Segment(term): Segment,
    Body(body): Body<CordonRequest>,
) -> Result<StatusCode> {
    if body
        .reason
        .as_ref()
        .is_some_and(|reason| reason.len() > MAX_REASON_BYTES)
    {
        return Err(Code::Usage.because(format!("a reason may have {MAX_REASON_BYTES} bytes")));
    }

    let reason = body.reason.filter(|reason| !reason.is_empty());
    apply(&agent, peer, &term, OperatorAction::Cordon(reason)).await
}

/// Offers a cordoned device again
#[utoipa::path(
    delete, path = "/v1/devices/{id}/cordon",
    params(("id" = String, Path)),
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn uncordon(
    agent: State,
    Operator(peer): Operator,
    Segment(term): Segment,
) -> Result<StatusCode> {
    apply(&agent, peer, &term, OperatorAction::Uncordon).await
}

/// Acknowledges a missing device or a latched fault
#[utoipa::path(
    post, path = "/v1/devices/{id}/forget",
    params(("id" = String, Path)),
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn forget(
    agent: State,
    Operator(peer): Operator,
    Segment(term): Segment,
) -> Result<StatusCode> {
    apply(&agent, peer, &term, OperatorAction::Forget).await
}

/// Takes the results of a device's tests, and judges its health by them
#[utoipa::path(
    post, path = "/v1/devices/{id}/tests",
    params(("id" = String, Path)),
    request_body = TestReport,
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn tests(
    agent: State,
    Operator(peer): Operator,
    Segment(term): Segment,
    Body(report): Body<TestReport>,
) -> Result<StatusCode> {
    if report.results.is_empty() || report.results.len() > MAX_TEST_RESULTS {
        return Err(Code::Usage.because(format!("give 1 to {MAX_TEST_RESULTS} results")));
    }
    apply(&agent, peer, &term, OperatorAction::Tested(report)).await
}

/// The node's devices, or one lease's, in a consumer's format
#[utoipa::path(
    get, path = "/v1/export/{format}",
    params(("format" = Format, Path), ExportQuery),
    responses((status = 200, description = "Done",
               content((String = "text/plain"), (Output = "application/json"))),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn export(
    agent: State,
    viewer: Viewer,
    Client(client): Client,
    Segment(format): Segment,
    Parameters(mut query): Parameters<ExportQuery>,
) -> Result<Response> {
    check_select(query.select.as_deref())?;
    let format: Format = format.parse().map_err(|error| Code::Usage.because(error))?;
    if format == Format::Pod && query.allocatable_bytes.is_none() && agent.kubernetes.is_some() {
        add_allocatable(&agent, &mut query).await;
    }

    let _turn = client.account.turn().await?;
    let holdings = if needs_holdings(format, &query) {
        agent.fresh_holdings().await
    } else {
        agent.holdings()
    };
    let output = render(&agent.published(), &holdings, format, &query, viewer)?;

    if query.details {
        Ok(Json(output).into_response())
    } else {
        Ok(output.body.into_text().into_response())
    }
}

/// Asks the API server what the Node has for pods.
async fn add_allocatable(agent: &Agent, query: &mut ExportQuery) {
    match kubernetes::allocatable(&agent.published().inventory).await {
        Ok(allocatable) => query.set_allocatable(allocatable),
        Err(error) => {
            tracing::warn!("a pod's export lacks the Node's allocatable resources: {error}")
        }
    }
}
