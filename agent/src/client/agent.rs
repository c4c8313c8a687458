//! A blocking client for the agent's socket. It makes one request on each connection, and tries
//! again while the agent restarts.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, thread};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use devagent_catalog::DeviceId;
use devagent_exporters::{Format, Output};
use hyper::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::base::beacon;
use crate::base::failure::{Code, Failure, Result};
use crate::client::http::{self, Answer};
use crate::protocol::agent::{Feature, Status};
use crate::protocol::exports::ExportQuery;
use crate::protocol::history::{HistoryList, HistoryQuery};
use crate::protocol::job_report::{JobPart, PartList, PartsQuery};
use crate::protocol::leases::{Grant, HandOver, LeaseRequest, TakenOver};
use crate::protocol::recovery::Recovery;
use crate::protocol::selftest::TestReport;

/// How long an agent may be away, as it is during a restart.
const RESTART_TIMEOUT: Duration = Duration::from_secs(3);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// The timeout of a caller that can do without the agent.
const SHORT_ANSWER_TIMEOUT: Duration = Duration::from_millis(1500);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// This is well below the time for which a new agent keeps a waiter's place.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    restart_timeout: Duration,
    answer_timeout: Duration,
    is_minimal: bool,
}

/// What is sent to the agent, once or several times.
struct Call<'a> {
    method: &'a Method,
    path: &'a str,
    /// `Null` for a request with no body.
    body: Value,
    /// Until when the agent may keep the request waiting in its queue.
    deadline: Option<Instant>,
}

impl<'a> Call<'a> {
    fn new(method: &'a Method, path: &'a str, body: Value) -> Self {
        Self {
            method,
            path,
            body,
            deadline: None,
        }
    }

    fn time_left(&self) -> Duration {
        match self.deadline {
            Some(deadline) => deadline.saturating_duration_since(Instant::now()),
            None => Duration::ZERO,
        }
    }

    /// The body of the next try, which asks to wait only for the time that is left.
    fn next_body(&self) -> String {
        if self.body.is_null() {
            return String::new();
        }
        if self.deadline.is_none() {
            return self.body.to_string();
        }
        let mut body = self.body.clone();
        body["wait_seconds"] = json!(self.time_left().as_secs_f64());
        body.to_string()
    }
}

impl Client {
    pub(super) fn new(socket: PathBuf) -> Self {
        Self {
            socket,
            restart_timeout: RESTART_TIMEOUT,
            answer_timeout: ANSWER_TIMEOUT,
            is_minimal: false,
        }
    }

    /// A client for a caller that can do without the agent. It gives up early.
    pub fn impatient(&self) -> Self {
        Self {
            restart_timeout: Duration::ZERO,
            answer_timeout: SHORT_ANSWER_TIMEOUT,
            ..self.clone()
        }
    }

    /// A client that has no use for holders, whose list can be long.
    pub fn minimal(&self) -> Self {
        Self {
            is_minimal: true,
            ..self.clone()
        }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.decode(&self.call(&Call::new(&Method::GET, path, Value::Null))?)
    }

    /// Makes a request whose answer has no content.
    pub fn send<T: Serialize + Default>(
        &self,
        method: &Method,
        path: &str,
        body: &T,
    ) -> Result<()> {
        self.call(&Call::new(method, path, changed_fields(body)))?;
        Ok(())
    }

    pub fn query<Q: Serialize + Default, T: DeserializeOwned>(
        &self,
        path: &str,
        query: &Q,
    ) -> Result<T> {
        let query = serde_urlencoded::to_string(changed_fields(query))
            .map_err(|error| Code::Failed.because(error))?;
        self.get(&format!("{path}?{query}"))
    }

    /// The agent's status, if it answers quickly.
    pub(super) fn status(&self) -> Result<Status> {
        self.impatient().get("/v1/status")
    }

    pub(super) fn export(&self, format: Format, query: ExportQuery) -> Result<Output> {
        self.query(
            &format!("/v1/export/{format}"),
            &ExportQuery {
                details: true,
                ..query
            },
        )
    }

    /// Asks for a lease, and waits for it until `deadline`. The request's token makes it safe to
    /// repeat.
    pub(super) fn lease(&self, request: &LeaseRequest, deadline: Option<Instant>) -> Result<Grant> {
        let call = Call {
            method: &Method::POST,
            path: "/v1/leases",
            body: changed_fields(request),
            deadline,
        };
        let failure = match self.call(&call) {
            Ok(body) => return self.decode(&body),
            Err(failure) => failure,
        };

        // An older agent does not know `rank_cpus`, and the user never asked for that field.
        if failure.code == Code::Usage
            && let Some(request) = without_rank_cpus(request)
            && self.is_without(Feature::RankCpus)
        {
            return self.lease(&request, deadline);
        }
        if failure.code == Code::Usage && request.ranks.is_some() {
            return Err(self.explain(failure, Feature::Ranks));
        }
        Err(failure)
    }

    pub(super) fn hand_over(&self, leases: &HandOver) -> Result<TakenOver> {
        let body = self
            .call(&Call::new(&Method::POST, "/v1/hand-over", json!(leases)))
            .map_err(|failure| self.explain(failure, Feature::HandOver))?;
        self.decode(&body)
    }

    pub fn report_tests(&self, device: &DeviceId, report: &TestReport) -> Result<()> {
        self.send(
            &Method::POST,
            &format!("/v1/devices/{device}/tests"),
            report,
        )
        .map_err(|failure| self.explain(failure, Feature::Tests))
    }

    pub(super) fn recover(&self) -> Result<Recovery> {
        let body = self
            .call(&Call::new(&Method::POST, "/v1/recover", Value::Null))
            .map_err(|failure| self.explain(failure, Feature::Recover))?;
        self.decode(&body)
    }

    pub fn ask_for_repair<T: Serialize + Default>(&self, path: &str, body: &T) -> Result<()> {
        self.send(&Method::POST, path, body)
            .map_err(|failure| self.explain(failure, Feature::Repair))
    }

    pub fn history(&self, query: &HistoryQuery) -> Result<HistoryList> {
        let feature = match query.types {
            Some(_) => Feature::HistoryType,
            None => Feature::History,
        };
        self.query("/v1/history", query)
            .map_err(|failure| self.explain(failure, feature))
    }

    pub(super) fn job_parts(&self, query: &PartsQuery) -> Result<PartList> {
        self.query("/v1/jobs", query)
            .map_err(|failure| self.explain(failure, Feature::Jobs))
    }

    /// Has the agent end a Slurm job's hold now, and returns the parts of the job's last run.
    pub fn close_job(&self, number: u64) -> Result<Vec<JobPart>> {
        let path = format!("/v1/jobs/{number}/close");
        let body = self
            .call(&Call::new(&Method::POST, &path, Value::Null))
            .map_err(|failure| self.explain(failure, Feature::Jobs))?;
        Ok(self.decode::<PartList>(&body)?.parts)
    }

    /// Whether the agent says that it lacks a feature. It is asked only after a refusal, so that a
    /// launch does not pay for the question.
    fn is_without(&self, feature: Feature) -> bool {
        self.status().is_ok_and(|status| !status.has(feature))
    }

    /// Names the cause, if a failure is a refusal from an agent that lacks the feature.
    fn explain(&self, failure: Failure, feature: Feature) -> Failure {
        if failure.code == Code::Failed || !self.is_without(feature) {
            return failure;
        }
        Code::Failed.because(format!(
            "the agent is of an older release, which lacks `{}`; upgrade it and restart it",
            feature.as_ref()
        ))
    }

    fn decode<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        serde_json::from_slice(body).map_err(|error| {
            let socket = self.socket.display();
            Code::Failed.because(format!(
                "cannot read the answer of the agent at {socket}: {error}"
            ))
        })
    }

    /// Returns the body of a successful answer.
    fn call(&self, call: &Call<'_>) -> Result<Vec<u8>> {
        let answer = self.retry_until_answered(call).map_err(|error| {
            let socket = self.socket.display();
            let mut message = format!("the agent at {socket} does not answer: {error}");
            if error.kind() == io::ErrorKind::ConnectionRefused {
                message += "; start it, or remove that socket if it is gone for good";
            }
            Code::Failed.because(message)
        })?;

        if !answer.status.is_success() {
            return Err(self.decode::<Failure>(&answer.body)?);
        }
        Ok(answer.body)
    }

    /// A request that waits in the queue outlasts the agent's restarts until its deadline. Any
    /// other allows for a short restart.
    fn retry_until_answered(&self, call: &Call<'_>) -> io::Result<Answer> {
        let Call { method, path, .. } = call;
        let socket = &self.socket;
        let start = Instant::now();
        let mut last_contact = start;
        let mut pauses = new_pauses();

        loop {
            let error = match http::connect(socket, self.answer_timeout) {
                Ok(stream) => match self.exchange(stream, call) {
                    Ok(answer) => return Ok(answer),
                    Err(error) => {
                        // The agent took the connection and so was running. Its restart gets the
                        // full time again.
                        last_contact = Instant::now();
                        pauses = new_pauses();
                        error
                    }
                },
                Err(error) => error,
            };
            tracing::debug!("the agent at {socket:?} did not answer {method} {path:?}: {error}");

            let is_waiting = !call.time_left().is_zero() && beacon::has_agent(socket);
            let is_restarting = last_contact.elapsed() < self.restart_timeout
                && (call.deadline.is_some() || start.elapsed() < self.answer_timeout);
            if is_final(&error) || !(is_waiting || is_restarting) {
                return Err(error);
            }
            thread::sleep(pauses.next().unwrap_or(LONGEST_PAUSE));
        }
    }

    fn exchange(&self, stream: UnixStream, call: &Call<'_>) -> io::Result<Answer> {
        let Call { method, path, .. } = call;
        let request = http::request(method, path, self.is_minimal, call.next_body())?;
        let answer = http::exchange(stream, request, self.answer_timeout + call.time_left())?;
        tracing::debug!(
            "the agent at {:?} answered {method} {path:?} with {}",
            self.socket,
            answer.status
        );
        Ok(answer)
    }
}

/// An agent that is silent, or whose socket is closed to this user, is not one that restarts.
fn is_final(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::TimedOut | io::ErrorKind::PermissionDenied
    )
}

fn new_pauses() -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(FIRST_PAUSE)
        .with_max_delay(LONGEST_PAUSE)
        .without_max_times()
        .with_jitter()
        .build()
}

/// `None` if the request has no `rank_cpus` to leave out.
fn without_rank_cpus(request: &LeaseRequest) -> Option<LeaseRequest> {
    let mut request = request.clone();
    let gang = request.gang.as_mut()?;
    if gang.rank_cpus.is_empty() {
        return None;
    }
    gang.rank_cpus.clear();
    Some(request)
}

/// Encodes text as one segment of a path.
pub(super) fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// The fields that differ from their defaults. An agent refuses a field that it does not know, so
/// an older one must not be sent those that are not in use.
fn changed_fields<T: Serialize + Default>(request: &T) -> Value {
    let defaults = json!(T::default());
    let mut fields = json!(request);
    if let Value::Object(fields) = &mut fields {
        fields.retain(|name, value| *value != defaults[name]);
    }
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_from_the_defaults_is_sent() {
        let request = LeaseRequest {
            terms: vec!["gpu".to_owned()],
            within: Some(Vec::new()),
            ..LeaseRequest::default()
        };
        assert_eq!(
            changed_fields(&request),
            json!({"request": ["gpu"], "within": []})
        );
        assert_eq!(changed_fields(&()), Value::Null);
    }
}
