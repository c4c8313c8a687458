//! A blocking client for the agent's socket. A launch pays for it, so it starts no runtime and makes one request a
//! connection.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, thread};

use backon::{BackoffBuilder, ExponentialBuilder};
use devagent_exporters::{Format, Output};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ureq_proto::http::Method;

use crate::base::beacon;
use crate::base::failure::{Code, Failure, Result};
use crate::client::http;
use crate::protocol::agent::{Feature, Status};
use crate::protocol::exports::ExportQuery;
use crate::protocol::history::{HistoryList, HistoryQuery};
use crate::protocol::leases::{GangRequest, Grant, HandOver, LeaseRequest, TakenOver};
use crate::protocol::recovery::Recovery;

/// How long an agent may be away, as it is during a restart.
const RETRY: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// Well below the time for which a new agent keeps a waiter's place.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const ANSWER: Duration = Duration::from_secs(15);
/// For a caller that can do without the agent.
const QUICK_ANSWER: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    retry: Duration,
    timeout: Duration,
    is_minimal: bool,
}

/// One segment of a path.
pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// The fields that differ from their defaults. An agent refuses a field that it does not know, so an older one must not
/// be sent those that are not in use.
fn changed_fields<T: Serialize + Default>(request: &T) -> Value {
    let defaults = json!(T::default());
    let mut fields = json!(request);
    if let Value::Object(fields) = &mut fields {
        fields.retain(|name, value| *value != defaults[name]);
    }
    fields
}

impl Client {
    pub(super) fn new(socket: PathBuf) -> Self {
        Self { socket, retry: RETRY, timeout: ANSWER, is_minimal: false }
    }

    pub fn impatient(&self) -> Self {
        Self { retry: Duration::ZERO, timeout: QUICK_ANSWER, ..self.clone() }
    }

    /// A client that has no use for holders, whose list can be long.
    pub fn minimal(&self) -> Self {
        Self { is_minimal: true, ..self.clone() }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.decode(&self.call(&Method::GET, path, None, || Value::Null)?)
    }

    /// A request whose answer has no content.
    pub fn send<T: Serialize + Default>(&self, method: &Method, path: &str, body: &T) -> Result<()> {
        self.call(method, path, None, || changed_fields(body)).map(drop)
    }

    pub fn query<Q: Serialize + Default, T: DeserializeOwned>(&self, path: &str, query: &Q) -> Result<T> {
        let query = serde_urlencoded::to_string(changed_fields(query)).map_err(|error| Code::Failed.because(error))?;
        self.get(&format!("{path}?{query}"))
    }

    pub(super) fn export(&self, format: Format, query: ExportQuery) -> Result<Output> {
        self.query(&format!("/v1/export/{format}"), &ExportQuery { details: true, ..query })
    }

    /// The request's token makes it safe to repeat.
    pub(super) fn lease(&self, request: &LeaseRequest, deadline: Option<Instant>) -> Result<Grant> {
        let body = || {
            let wait = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let request = LeaseRequest { wait_seconds: wait.map(|wait| wait.as_secs_f64()), ..request.clone() };
            changed_fields(&request)
        };
        match (self.call(&Method::POST, "/v1/leases", deadline, body), &request.gang) {
            // An older agent does not know the field, and the user never asked for it.
            (Err(Failure { code: Code::Usage, .. }), Some(gang))
                if !gang.rank_cpus.is_empty() && self.lacks(Feature::RankCpus) =>
            {
                let gang = Some(GangRequest { rank_cpus: Vec::new(), ..gang.clone() });
                self.lease(&LeaseRequest { gang, ..request.clone() }, deadline)
            }
            (answer, _) => self.decode(&answer?),
        }
    }

    pub(super) fn hand_over(&self, leases: &HandOver) -> Result<TakenOver> {
        let answer = self.call(&Method::POST, "/v1/hand-over", None, || json!(leases));
        self.decode(&self.needing(Feature::HandOver, answer)?)
    }

    pub(super) fn recover(&self) -> Result<Recovery> {
        let answer = self.call(&Method::POST, "/v1/recover", None, || Value::Null);
        self.decode(&self.needing(Feature::Recover, answer)?)
    }

    pub fn history(&self, query: &HistoryQuery) -> Result<HistoryList> {
        self.needing(Feature::History, self.query("/v1/history", query))
    }

    /// Whether the agent says that it lacks a feature. It is asked only after a refusal, so that a launch does not pay.
    fn lacks(&self, feature: Feature) -> bool {
        self.impatient().get::<Status>("/v1/status").is_ok_and(|status| !status.has(feature))
    }

    /// Names the cause, if an answer is a refusal from an agent that lacks the feature.
    fn needing<T>(&self, feature: Feature, answer: Result<T>) -> Result<T> {
        match answer {
            Err(failure) if failure.code != Code::Failed && self.lacks(feature) => Err(Code::Failed.because(format!(
                "the agent is of an older release, which lacks `{}`; upgrade it and restart it",
                feature.as_ref()
            ))),
            answer => answer,
        }
    }

    fn decode<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        serde_json::from_slice(body).map_err(|error| {
            Code::Failed.because(format!("cannot read the answer of the agent at {}: {error}", self.socket.display()))
        })
    }

    /// `body` gives each try's content. A request that waits until a `deadline` outlasts the agent's restarts until then.
    fn call(
        &self,
        method: &Method,
        path: &str,
        deadline: Option<Instant>,
        body: impl Fn() -> Value,
    ) -> Result<Vec<u8>> {
        let pauses = || {
            ExponentialBuilder::new()
                .with_min_delay(FIRST_PAUSE)
                .with_max_delay(LONGEST_PAUSE)
                .without_max_times()
                .with_jitter()
                .build()
        };
        let start = Instant::now();
        let mut last_contact = start;
        let mut next_pauses = pauses();
        loop {
            let wait = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())).unwrap_or_default();
            let mut has_connected = false;
            let answer = self.connect(wait).and_then(|mut stream| {
                has_connected = true;
                let content = Some(body()).filter(|content| !content.is_null()).map(|content| content.to_string());
                http::exchange(&mut stream, method, path, self.is_minimal, content.unwrap_or_default().as_bytes())
            });
            match &answer {
                Ok(answer) => {
                    tracing::debug!("the agent at {:?} answered {method} {path:?} with {}", self.socket, answer.status)
                }
                Err(error) => {
                    tracing::debug!("the agent at {:?} did not answer {method} {path:?}: {error}", self.socket)
                }
            }
            let error = match answer {
                Ok(answer) if answer.status.is_success() => return Ok(answer.body),
                Ok(answer) => return Err(self.decode::<Failure>(&answer.body)?),
                Err(error) => error,
            };
            // An agent that took the connection was running, so its restart gets the full time again.
            if has_connected {
                last_contact = Instant::now();
                next_pauses = pauses();
            }
            let is_waiting =
                deadline.is_some_and(|deadline| Instant::now() < deadline) && beacon::has_agent(&self.socket);
            let is_restarting =
                last_contact.elapsed() < self.retry && (deadline.is_some() || start.elapsed() < self.timeout);
            let is_final = matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::PermissionDenied);
            if is_final || !(is_waiting || is_restarting) {
                let why =
                    if error.kind() == io::ErrorKind::WouldBlock { io::ErrorKind::TimedOut.into() } else { error };
                return Err(
                    Code::Failed.because(format!("the agent at {} does not answer: {why}", self.socket.display()))
                );
            }
            thread::sleep(next_pauses.next().unwrap_or(LONGEST_PAUSE));
        }
    }

    /// `wait` is how long the agent may take on purpose.
    fn connect(&self, wait: Duration) -> io::Result<UnixStream> {
        let stream =
            UnixStream::from(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?);
        // The write timeout also bounds a connect to an agent whose backlog is full.
        stream.set_write_timeout(Some(self.timeout))?;
        stream.set_read_timeout(Some(self.timeout + wait))?;
        net::connect(&stream, &SocketAddrUnix::new(&self.socket)?)?;
        Ok(stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_from_the_defaults_is_sent() {
        let request =
            LeaseRequest { terms: vec!["gpu".to_owned()], within: Some(Vec::new()), ..LeaseRequest::default() };
        assert_eq!(changed_fields(&request), json!({"request": ["gpu"], "within": []}));
        assert_eq!(changed_fields(&()), Value::Null);
    }
}
