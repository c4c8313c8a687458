//! `/v1/recover`.

use axum::Json;

use crate::base::failure::{Failure, Result};
use crate::daemon::api::extract::{Operator, State};
use crate::daemon::input::Input;
use crate::protocol::recovery::{self, Recovery};

#[utoipa::path(
    post, path = "/v1/recover",
    summary = "Goes on without the saved state that cannot be read, and without the pods of a \
               kubelet that is gone",
    responses((status = 200, description = "Done", body = Recovery),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn recover(agent: State, _: Operator) -> Result<Json<Recovery>> {
    let mut given_up = agent.ask(Input::Recover).await?;
    let kept_files = agent.with_leases(|service| service.recover()).await?;
    if !kept_files.is_empty() {
        given_up.push(recovery::of_ledger(&kept_files));
    }

    for line in &given_up {
        tracing::warn!("recovered: {line}");
    }
    Ok(Json(Recovery { given_up }))
}
