//! The parts of a request, with every rejection in the API's own form.

use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use hyper::body::Bytes;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;

use crate::base::failure::{Code, Failure, Result};
use crate::config::file::with_suggestion;
use crate::daemon::account::{Connection, Turn};
use crate::daemon::conversation::STALL;
use crate::daemon::state::Agent;
use crate::leases::credentials::Credentials;
use crate::protocol::privacy::Viewer;

const BODY_LIMIT: usize = 256 << 10;
/// About what one entry of a list takes in memory, beyond its text.
const ENTRY_BYTES: usize = 64;
/// The most selectors in a query's `select`.
const MOST_SELECTORS: usize = 256;

/// JSON, whatever the content type says. No body is an empty object.
pub(super) struct Body<T>(pub T);

/// The same, counted against its user for as long as the second field is kept.
pub(super) struct CountedBody<T>(pub T, pub OwnedSemaphorePermit);

pub(super) struct Client(pub Arc<Connection>);

/// Whether the client has sent `Prefer: return=minimal`, because it has no use for holders. An older agent ignores a
/// header, where it would refuse a parameter.
pub(super) struct Minimal(pub bool);

pub(super) struct Segment(pub String);

pub(super) struct Parameters<T>(pub T);

/// A peer that is root or the agent's own user.
pub(super) struct Operator(pub Credentials);

impl<S: Sync, T: DeserializeOwned + Default> FromRequest<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        // These bodies are operators' alone, and a cordon must get through whatever else is pending.
        parse(&read(request.into_body()).await?).map(Self)
    }
}

async fn read(body: axum::body::Body) -> Result<Bytes> {
    let bytes = tokio::time::timeout(STALL, axum::body::to_bytes(body, BODY_LIMIT)).await;
    let bytes = bytes.map_err(|_| Code::Usage.because("the request's body did not arrive"))?;
    bytes.map_err(|_| Code::Limit.because(format!("a request may have {} KiB", BODY_LIMIT >> 10)))
}

fn parse<T: DeserializeOwned + Default>(bytes: &[u8]) -> Result<T> {
    let parsed = if bytes.is_empty() { Ok(T::default()) } else { serde_json::from_slice(bytes) };
    parsed.map_err(|error| Code::Usage.because(format!("bad request: {}", with_suggestion(&error.to_string()))))
}

impl<S: Sync, T: DeserializeOwned + Default> FromRequest<S> for CountedBody<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let (mut parts, body) = request.into_parts();
        let Client(client) = Client::from_request_parts(&mut parts, state).await?;
        let announced = body.size_hint().upper().and_then(|size| usize::try_from(size).ok()).unwrap_or(BODY_LIMIT);
        let mut memory = client.account.reserve(announced.min(BODY_LIMIT))?;
        let bytes = read(body).await?;
        memory.merge(client.account.reserve(ENTRY_BYTES * bytes.iter().filter(|&&byte| byte == b',').count())?);
        Ok(Self(parse(&bytes)?, memory))
    }
}

impl<S: Sync> FromRequestParts<S> for Client {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts
            .extensions
            .get()
            .cloned()
            .map(Self)
            .ok_or_else(|| Code::Failed.because("this request came over no connection"))
    }
}

impl<S: Sync> FromRequestParts<S> for Minimal {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self(parts.headers.get("prefer").is_some_and(|value| value == "return=minimal")))
    }
}

impl Client {
    /// The user's turn, for a small answer that `cordon` needs. An operator does not wait for one.
    pub async fn turn_unless_operator(&self) -> Result<Option<Turn>> {
        if self.0.peer.is_some_and(Credentials::is_operator) { Ok(None) } else { self.0.account.turn().await.map(Some) }
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Segment {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Path::from_request_parts(parts, state)
            .await
            .map(|Path(text)| Self(text))
            .map_err(|error| Code::Usage.because(error.body_text()))
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Parameters<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(query)| Self(query))
            .map_err(|error| Code::Usage.because(error.body_text()))
    }
}

impl<S: Sync> FromRequestParts<S> for Credentials {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Client::from_request_parts(parts, state)
            .await?
            .0
            .peer
            .ok_or_else(|| Code::Forbidden.because("this connection has no credentials"))
    }
}

impl<S: Sync> FromRequestParts<S> for Operator {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        match Credentials::from_request_parts(parts, state).await? {
            peer if peer.is_operator() => Ok(Self(peer)),
            Credentials { uid, .. } => Err(Code::Forbidden
                .because(format!("only root or the agent's user may do this, and the caller is uid {uid}"))),
        }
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
    let terms = select.unwrap_or_default().split(|letter: char| letter == ',' || letter.is_whitespace());
    if terms.filter(|term| !term.is_empty()).count() > MOST_SELECTORS {
        let why = format!("a query may have {MOST_SELECTORS} selectors; a range such as gpu0-63 counts as one");
        return Err(Code::Limit.because(why));
    }
    Ok(())
}

pub(super) type State = axum::extract::State<Arc<Agent>>;
