//! The HTTP API. One list makes both the routes and `/openapi.json`.

mod agent;
mod devices;
mod extract;
mod job_reports;
mod jobs;
mod leases;
mod recovery;
mod repairs;
mod usage;

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router, middleware};
use utoipa::openapi::{Info, Object, OpenApi, Paths, RefOr, Schema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::base::failure::{Code, Failure};
use crate::daemon::state::Agent;

fn routes() -> OpenApiRouter<Arc<Agent>> {
    let mut info = Info::new("devagent", env!("CARGO_PKG_VERSION"));
    let description =
        "Served on the agent's Unix socket. Clients must accept new fields, kinds and states.";
    info.description = Some(description.to_owned());

    OpenApiRouter::with_openapi(OpenApi::new(info, Paths::new()))
        .routes(routes!(devices::list))
        .routes(routes!(devices::show))
        .routes(routes!(devices::cordon, devices::uncordon))
        .routes(routes!(devices::forget))
        .routes(routes!(devices::tests))
        .routes(routes!(devices::export))
        .routes(routes!(leases::list, leases::take))
        .routes(routes!(leases::release, leases::renew))
        .routes(routes!(leases::hand_over))
        .routes(routes!(recovery::recover))
        .routes(routes!(repairs::list_repairs, repairs::repair))
        .routes(routes!(repairs::resume_repairs))
        .routes(routes!(usage::usage))
        .routes(routes!(usage::history))
        .routes(routes!(jobs::parts))
        .routes(routes!(jobs::close))
        .routes(routes!(job_reports::flush))
        .routes(routes!(agent::events))
        .routes(routes!(agent::status))
        .routes(routes!(agent::pause, agent::resume))
        .routes(routes!(agent::metrics))
        .routes(routes!(agent::healthz))
        .routes(routes!(openapi))
}

/// This description
#[utoipa::path(
    get, path = "/openapi.json",
    responses((status = 200, description = "Done", body = Object))
)]
async fn openapi() -> Json<OpenApi> {
    let mut description = routes().into_openapi();
    if let Some(components) = &mut description.components {
        for schema in components.schemas.values_mut() {
            merge_parts(schema);
        }
    }
    Json(description)
}

/// Describes a struct with flattened fields, such as a device, as the one object that its JSON is.
fn merge_parts(schema: &mut RefOr<Schema>) {
    if matches!(schema, RefOr::T(Schema::AllOf(_))) {
        let mut whole = Object::new();
        add_properties(&mut whole, schema);
        *schema = RefOr::T(Schema::Object(whole));
    }
}

/// A flattened field must be marked `#[schema(inline)]`, since a reference has no properties.
fn add_properties(whole: &mut Object, part: &RefOr<Schema>) {
    match part {
        RefOr::T(Schema::AllOf(all)) => {
            for part in &all.items {
                add_properties(whole, part);
            }
        }
        RefOr::T(Schema::Object(part)) => {
            whole.properties.extend(part.properties.clone());
            whole.required.extend_from_slice(&part.required);
        }
        _ => {}
    }
}

pub(super) fn router(agent: Arc<Agent>) -> Router {
    let (router, _description) = routes().split_for_parts();
    router
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(log_request))
        .with_state(agent)
}

async fn log_request(request: axum::extract::Request, next: middleware::Next) -> Response {
    let method = request.method().clone();
    let uri = request.uri().clone();
    let response = next.run(request).await;
    tracing::debug!(
        "answered {method} {:?} with {}",
        uri.path(),
        response.status()
    );
    response
}

/// The routes for clients on the network. They have no credentials, so they get nothing else.
pub(super) fn public_router(agent: Arc<Agent>) -> Router {
    Router::new()
        .route("/metrics", get(agent::metrics))
        .route("/healthz", get(agent::healthz))
        .fallback(no_route)
        .with_state(agent)
}

async fn no_route(uri: Uri) -> Failure {
    Code::Unknown.because(format!("there is no route {}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> (StatusCode, Failure) {
    let failure = Code::Usage.because(format!("{} does not take {method}", uri.path()));
    (StatusCode::METHOD_NOT_ALLOWED, failure)
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.code.http_status())
            .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, Json(self)).into_response()
    }
}
