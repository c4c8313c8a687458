//! `/v1/repairs`.

use axum::Json;
use axum::http::StatusCode;
use itertools::Itertools;
use tokio::sync::oneshot;

use crate::base::failure::{Code, Failure, Result};
use crate::daemon::api::extract::{Body, Operator, State};
use crate::daemon::peer;
use crate::daemon::repair_desk::Request;
use crate::health::card::card_of;
use crate::protocol::repairs::{RepairList, RepairRequest};
use crate::repair::plan::Card;
use crate::repair::state::Asked;

/// The repairs that are under way, and each other card's last one
#[utoipa::path(
    get, path = "/v1/repairs",
    responses((status = 200, description = "Done", body = RepairList),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn list_repairs(agent: State, _: Operator) -> Json<RepairList> {
    Json(RepairList {
        schema: 1,
        repairs: agent.repairs.entries(),
    })
}

/// Has the agent repair these devices' cards, and answers at once
#[utoipa::path(
    post, path = "/v1/repairs",
    request_body = RepairRequest,
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn repair(
    agent: State,
    Operator(operator): Operator,
    Body(body): Body<RepairRequest>,
) -> Result<StatusCode> {
    let inventory = agent.published().inventory;
    let by = peer::actor(operator);

    let mut requests = Vec::new();
    for id in body.devices.iter().unique() {
        let Some(device) = inventory.device(id) else {
            return Err(Code::Unknown.because(format!("there is no device {id}")));
        };
        let card = card_of(device);
        let is_cordoned = Card::find(&card, &inventory).is_some_and(|card| card.is_cordoned());
        requests.push(Request {
            card,
            name: device.name.clone(),
            asked: Asked {
                by: by.clone(),
                may_reboot: body.reboot,
                overrules_cordon: is_cordoned,
            },
        });
    }
    agent.repairs.ask(requests);
    Ok(StatusCode::NO_CONTENT)
}

/// Forgets the cluster's failed repairs, so that the agents go on
#[utoipa::path(
    post, path = "/v1/repairs/resume",
    responses((status = 204, description = "Done"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn resume_repairs(agent: State, _: Operator) -> Result<StatusCode> {
    let (reply, answer) = oneshot::channel();
    agent.repairs.ask_to_resume(reply);
    answer
        .await
        .map_err(|_| Code::Failed.because("the agent has stopped repairing"))??;
    Ok(StatusCode::NO_CONTENT)
}
