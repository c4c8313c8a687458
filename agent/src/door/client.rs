//! A blocking client for the agent's socket. A launch pays for it, so it starts no runtime and makes one request a
//! connection.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use itertools::Itertools;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::desk::protocol::{Grant, LeaseRequest};
use crate::failure::{Code, Failure, Result};

/// How long an agent may be away, as it is during a restart.
const RETRY: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(25);
const ANSWER: Duration = Duration::from_secs(15);
/// For a caller that can do without the agent.
const QUICK_ANSWER: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    retry: Duration,
    timeout: Duration,
}

#[derive(Clone, Copy, Debug, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Method {
    Get,
    Post,
    Put,
    Delete,
}

/// One segment of a path, or one value of a query.
pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub(super) fn query(fields: &impl Serialize) -> String {
    let pair = |(name, value): (&String, &Value)| match value {
        Value::Null => None,
        Value::String(text) => Some(format!("{name}={}", encode(text))),
        other => Some(format!("{name}={other}")),
    };
    serde_json::json!(fields).as_object().into_iter().flatten().filter_map(pair).join("&")
}

impl Client {
    pub(super) fn new(socket: PathBuf) -> Self {
        Self { socket, retry: RETRY, timeout: ANSWER }
    }

    pub fn impatient(&self) -> Self {
        Self { socket: self.socket.clone(), retry: Duration::ZERO, timeout: QUICK_ANSWER }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.decode(&self.call(Method::Get, path, || (Value::Null, Duration::ZERO))?)
    }

    /// A request whose answer has no content.
    pub fn order(&self, method: Method, path: &str, body: &impl Serialize) -> Result<()> {
        self.call(method, path, || (serde_json::json!(body), Duration::ZERO)).map(drop)
    }

    /// The request's token makes it safe to repeat.
    pub(super) fn lease(&self, request: &LeaseRequest, deadline: Option<Instant>) -> Result<Grant> {
        let body = || {
            let wait = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let request = LeaseRequest { wait_seconds: wait.map(|wait| wait.as_secs_f64()), ..request.clone() };
            (serde_json::json!(request), wait.unwrap_or_default())
        };
        self.decode(&self.call(Method::Post, "/v1/leases", body)?)
    }

    fn decode<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        serde_json::from_slice(body).map_err(|error| {
            Code::Failed.because(format!("cannot read the answer of the agent at {}: {error}", self.socket.display()))
        })
    }

    /// `body` gives each try's content, and how long the agent may take on purpose.
    fn call(&self, method: Method, path: &str, body: impl Fn() -> (Value, Duration)) -> Result<Vec<u8>> {
        let mut give_up = None;
        loop {
            let ((content, wait), start) = (body(), Instant::now());
            let error = match self.exchange(method, path, &content, wait) {
                Ok((200..300, answer)) => return Ok(answer),
                Ok((_, answer)) => return Err(self.decode::<Failure>(&answer)?),
                Err(error) => error,
            };
            // A connection that lasted was to an agent that ran, so its restart gets the full time again.
            if start.elapsed() > self.retry {
                give_up = None;
            }
            let is_final = matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::PermissionDenied);
            if is_final || *give_up.get_or_insert_with(|| Instant::now() + self.retry) <= Instant::now() {
                let why =
                    if error.kind() == io::ErrorKind::WouldBlock { io::ErrorKind::TimedOut.into() } else { error };
                return Err(
                    Code::Failed.because(format!("the agent at {} does not answer: {why}", self.socket.display()))
                );
            }
            thread::sleep(RETRY_PAUSE);
        }
    }

    fn exchange(&self, method: Method, path: &str, content: &Value, wait: Duration) -> io::Result<(u16, Vec<u8>)> {
        let mut stream =
            UnixStream::from(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?);
        // The write timeout also bounds a connect to an agent whose backlog is full.
        stream.set_write_timeout(Some(self.timeout))?;
        stream.set_read_timeout(Some(self.timeout + wait))?;
        net::connect(&stream, &SocketAddrUnix::new(&self.socket)?)?;
        let content = if content.is_null() { String::new() } else { content.to_string() };
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: devagent\r\nConnection: close\r\nContent-Length: {}",
            content.len()
        );
        // An agent that refuses a connection answers without reading, so an answer counts even after an error.
        let sent = stream.write_all(format!("{head}\r\n\r\n{content}").as_bytes());
        let mut answer = Vec::with_capacity(1 << 16);
        let received = stream.read_to_end(&mut answer);
        parse(answer).ok_or_else(|| sent.and(received).err().unwrap_or_else(|| io::ErrorKind::UnexpectedEof.into()))
    }
}

/// The status and body of a whole answer.
fn parse(mut answer: Vec<u8>) -> Option<(u16, Vec<u8>)> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head) = response.parse(&answer).ok()? else { return None };
    let length = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length: usize = length.map_or(Some(0), |header| str::from_utf8(header.value).ok()?.parse().ok())?;
    let status = response.code?;
    answer.drain(..head);
    (answer.len() == length).then_some((status, answer))
}
