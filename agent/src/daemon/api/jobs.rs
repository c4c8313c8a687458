//! `/v1/jobs`: what jobs did with their devices.

use std::time::Duration;

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use tokio::sync::oneshot;

use crate::base::failure::{Code, Failure, Result};
use crate::base::heap;
use crate::daemon::api::extract::{Client, Operator, Parameters, Segment, State};
use crate::daemon::state::Agent;
use crate::history::parts::{PartSearch, Snapshot};
use crate::protocol::job_report::{JobPart, PartList, PartsQuery};
use crate::protocol::privacy::Viewer;

/// What jobs, pods and leases did with their devices, a page at a time
#[utoipa::path(
    get, path = "/v1/jobs",
    params(PartsQuery),
    responses((status = 200, description = "Done", body = PartList),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn parts(
    agent: State,
    viewer: Viewer,
    Client(client): Client,
    Parameters(query): Parameters<PartsQuery>,
) -> Result<impl IntoResponse> {
    let turn = client.account.turn().await?;
    let snapshot = take_snapshot(&agent, &query).await?;

    // A client that leaves drops the receiver. The turn lasts until the search has noticed that.
    let (reply, answer) = oneshot::channel();
    let agent = agent.0.clone();
    tokio::task::spawn_blocking(move || {
        let body = search(&agent, &query, viewer, snapshot, &|| reply.is_closed());
        heap::release_unused();
        let _ = reply.send((body, turn));
    });

    let (body, _turn) = answer
        .await
        .map_err(|_| Code::Failed.because("the search has failed"))?;
    Ok(([(CONTENT_TYPE, "application/json")], body?))
}

/// End a Slurm job's hold now, and return the parts of its last run
#[utoipa::path(
    post, path = "/v1/jobs/{number}/close",
    params(("number" = u64, Path, description = "The job's SLURM_JOB_ID")),
    responses((status = 200, description = "Done", body = PartList),
              (status = "default", description = "A refusal", body = Failure))
)]
pub(super) async fn close(
    agent: State,
    _: Operator,
    Segment(number): Segment,
) -> Result<Json<PartList>> {
    let Ok(number) = number.parse() else {
        return Err(Code::Usage.because(format!("{number:?} is not a job's number")));
    };

    agent.collect_lease_events().await;
    Ok(Json(PartList {
        schema: 1,
        parts: agent.events.recorder.close_job(number).await?,
        ..PartList::default()
    }))
}

/// A job that is younger than the last round of readings has one taken for it.
async fn take_snapshot(agent: &Agent, query: &PartsQuery) -> Result<Snapshot> {
    let recorder = &agent.events.recorder;
    agent.collect_lease_events().await;
    let snapshot = recorder.snapshot(query.job.clone()).await?;
    if query.job.is_none() || !snapshot.parts.iter().any(awaits_first_round) {
        return Ok(snapshot);
    }

    let interval = agent.config().telemetry.interval.0;
    agent.demand.recent(Duration::ZERO, interval).await;
    recorder.snapshot(query.job.clone()).await
}

fn awaits_first_round(part: &JobPart) -> bool {
    part.running && part.devices.iter().all(|device| device.readings == 0)
}

/// Returns the answer as JSON, since writing that would take too long on the runtime's thread.
fn search(
    agent: &Agent,
    query: &PartsQuery,
    viewer: Viewer,
    snapshot: Snapshot,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Vec<u8>> {
    let folder = &agent.events.recorder.reader.folder;
    let mut list = PartSearch::new(query, viewer)?.run(folder, snapshot, is_abandoned)?;

    if agent.config().history.max_mib == 0 {
        // Files that could not be removed are not served either.
        list.parts.retain(|part| part.running);
        let warning = "jobs that have ended are not kept, because history.max_mib is 0";
        list.warnings.push(warning.to_owned());
    }
    if query.page.is_none() {
        list.warnings.extend(agent.events.recorder.loss());
    }
    serde_json::to_vec(&list).map_err(|error| Code::Failed.because(error))
}
