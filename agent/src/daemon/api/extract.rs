//! The parts of a request, with every rejection in the API's own form.

use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use hyper::body::Bytes;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::base::failure::{Code, Failure, Result};
use crate::config::file::with_suggestion;
use crate::daemon::account::Turn;
use crate::daemon::connection::Connection;
use crate::daemon::conversation::CLIENT_TIMEOUT;
use crate::daemon::state::Agent;
use crate::leases::credentials::Credentials;
use crate::protocol::privacy::Viewer;

const MAX_BODY_BYTES: usize = 256 << 10;
/// About what one entry of a list takes in memory, beyond its text.
const ENTRY_BYTES: usize = 64;
/// The most selectors in a query's `select`.
const MAX_SELECTORS: usize = 256;

pub(super) type State = axum::extract::State<Arc<Agent>>;

/// A body of JSON, whatever the content type says. No body is an empty object.
///
/// It is not counted against its user: only operators send these bodies, and a cordon must get
/// through whatever else is pending.
pub(super) struct Body<T>(pub T);

impl<S: Sync, T: DeserializeOwned + Default> FromRequest<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes = read(request.into_body()).await?;
        Ok(Self(parse(&bytes)?))
    }
}

/// As [`Body`], but its memory counts against its user for as long as the second field is kept.
pub(super) struct CountedBody<T>(pub T, pub OwnedSemaphorePermit);

impl<S: Sync, T: DeserializeOwned + Default> FromRequest<S> for CountedBody<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let (mut parts, body) = request.into_parts();
        let Client(client) = Client::from_request_parts(&mut parts, state).await?;

        let mut memory = client.account.reserve(expected_size(&body))?;
        let bytes = read(body).await?;

        let entries = bytes.iter().filter(|&&byte| byte == b',').count();
        memory.merge(client.account.reserve(ENTRY_BYTES * entries)?);
        Ok(Self(parse(&bytes)?, memory))
    }
}

/// The most bytes that reading a body can take.
fn expected_size(body: &axum::body::Body) -> usize {
    let announced = body.size_hint().upper().unwrap_or(u64::MAX);
    usize::try_from(announced)
        .unwrap_or(usize::MAX)
        .min(MAX_BODY_BYTES)
}

async fn read(body: axum::body::Body) -> Result<Bytes> {
    match timeout(CLIENT_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(_)) => {
            Err(Code::Limit.because(format!("a request may have {} KiB", MAX_BODY_BYTES >> 10)))
        }
        Err(_) => Err(Code::Usage.because("the request's body did not arrive")),
    }
}

fn parse<T: DeserializeOwned + Default>(bytes: &[u8]) -> Result<T> {
    if bytes.is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(bytes).map_err(|error| {
        Code::Usage.because(format!(
            "bad request: {}",
            with_suggestion(&error.to_string())
        ))
    })
}

pub(super) struct Client(pub Arc<Connection>);

impl<S: Sync> FromRequestParts<S> for Client {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        match parts.extensions.get::<Arc<Connection>>() {
            Some(connection) => Ok(Self(connection.clone())),
            None => Err(Code::Failed.because("this request came over no connection")),
        }
    }
}

impl Client {
    pub async fn turn(&self) -> Result<Turn> {
        self.0.account.turn().await
    }

    /// The user's turn, for a small answer that `cordon` needs. An operator does not wait for one.
    pub async fn turn_unless_operator(&self) -> Result<Option<Turn>> {
        if self.0.peer.is_some_and(Credentials::is_operator) {
            return Ok(None);
        }
        Ok(Some(self.turn().await?))
    }
}

/// Whether the client has sent `Prefer: return=minimal`, because it has no use for holders. This is
/// a header because an older agent ignores those, where it would refuse a parameter.
pub(super) struct Minimal(pub bool);

impl<S: Sync> FromRequestParts<S> for Minimal {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self(
            parts
                .headers
                .get("prefer")
                .is_some_and(|value| value == "return=minimal"),
        ))
    }
}

/// The one variable segment of a route's path.
pub(super) struct Segment(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Segment {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        match Path::from_request_parts(parts, state).await {
            Ok(Path(text)) => Ok(Self(text)),
            Err(rejection) => Err(Code::Usage.because(rejection.body_text())),
        }
    }
}

/// The query string.
pub(super) struct Parameters<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Parameters<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        match Query::try_from_uri(&parts.uri) {
            Ok(Query(query)) => Ok(Self(query)),
            Err(rejection) => Err(Code::Usage.because(rejection.body_text())),
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Credentials {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Client(client) = Client::from_request_parts(parts, state).await?;
        client
            .peer
            .ok_or_else(|| Code::Forbidden.because("this connection has no credentials"))
    }
}

/// A peer that is root or the agent's own user.
pub(super) struct Operator(pub Credentials);

impl<S: Sync> FromRequestParts<S> for Operator {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let peer = Credentials::from_request_parts(parts, state).await?;
        if !peer.is_operator() {
            return Err(Code::Forbidden.because(format!(
                "only root or the agent's user may do this, and the caller is uid {}",
                peer.uid
            )));
        }
        Ok(Self(peer))
    }
}

impl FromRequestParts<Arc<Agent>> for Viewer {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, agent: &Arc<Agent>) -> Result<Self> {
        let Client(client) = Client::from_request_parts(parts, agent).await?;
        Ok(agent.viewer(client.peer).await)
    }
}

pub(super) fn check_select(select: Option<&str>) -> Result<()> {
    let Some(select) = select else { return Ok(()) };
    let selectors = select
        .split(|letter: char| letter == ',' || letter.is_whitespace())
        .filter(|selector| !selector.is_empty());

    if selectors.count() > MAX_SELECTORS {
        return Err(Code::Limit.because(format!(
            "a query may have {MAX_SELECTORS} selectors; a range such as gpu0-63 counts as one"
        )));
    }
    Ok(())
}
