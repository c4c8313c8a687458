//! `/v1/reports/flush`.

use axum::http::StatusCode;

use crate::base::failure::{Code, Failure, Result};
use crate::daemon::api::extract::{Operator, State};

/// Waits up to a second for the finished jobs' reports to reach `jobs.reports`
#[utoipa::path(
    post, path = "/v1/reports/flush",
    responses((status = 204, description = "Done, or no folder is set"),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn flush(agent: State, _: Operator) -> Result<StatusCode> {
    if agent.config().jobs.reports.is_some() && !agent.reports.deliver().await {
        return Err(Code::Busy.because(
            "the shared folder has not taken the report yet; the agent will write it later",
        ));
    }
    Ok(StatusCode::NO_CONTENT)
}
