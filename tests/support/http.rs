//! A bare HTTP client for the agent's socket, which shares no code with the product's.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde_json::Value;

use crate::wait::TIMEOUT;

/// A client for the socket at this path.
#[derive(Clone)]
pub struct Http(pub PathBuf);

impl Http {
    /// Sends a request, and returns the connection with the answer unread.
    pub fn send(&self, method: &str, path: &str, body: &str) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(&self.0)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;

        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        // An agent that refuses may close before it has read everything.
        let _ = stream.write_all(request.as_bytes());
        Ok(stream)
    }

    /// Returns the status, and the body as JSON or else as a string. Returns `None` if no whole
    /// answer came.
    pub fn try_call(&self, method: &str, path: &str, body: &str) -> Option<(u16, Value)> {
        let mut stream = self.send(method, path, body).ok()?;
        let mut answer = Vec::new();
        // An agent that closes early resets the connection, but its answer may have arrived whole.
        let _ = stream.read_to_end(&mut answer);
        parse_answer(&answer)
    }

    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &str) -> (u16, Value) {
        self.try_call(method, path, body)
            .expect("the agent did not answer")
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let (status, body) = self.call("GET", path, "");
        assert_eq!(status, 200, "{body}");
        body
    }

    /// Returns the value of one series of `/metrics`.
    pub fn metric(&self, series: &str) -> u64 {
        let text = self.get("/metrics");
        let prefix = format!("{series} ");
        for line in text.as_str().unwrap().lines() {
            if let Some(value) = line.strip_prefix(&prefix) {
                return value.parse().unwrap();
            }
        }
        panic!("no {series} in {text}");
    }
}

fn parse_answer(answer: &[u8]) -> Option<(u16, Value)> {
    let answer = str::from_utf8(answer).ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    let status = head.split(' ').nth(1)?.parse().ok()?;
    let body = if head.contains("application/json") {
        serde_json::from_str(body).ok()?
    } else {
        Value::from(body)
    };
    Some((status, body))
}
