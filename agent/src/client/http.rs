//! One HTTP exchange with the agent.
//!
//! It runs on the calling thread, in a runtime that ends with it. `run` later becomes its command,
//! which thus inherits no thread, signal handler or descriptor from here.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::io::AsyncWrite;
use tokio::net::unix::WriteHalf;
use tokio::time;

use crate::base::runtime;
use crate::protocol::leases::{LIMITS_GIVEN, LIMITS_HEADER};

/// How long the socket is still watched once a timeout has passed.
const LAST_LOOK: Duration = Duration::from_millis(10);

pub(super) struct Answer {
    pub status: StatusCode,
    pub body: Vec<u8>,
}

/// Connects to the agent. While its backlog is full, this blocks for up to `timeout`.
pub(super) fn connect(socket: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let descriptor = net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let stream = UnixStream::from(descriptor);
    // The kernel applies the write timeout to a connect.
    stream.set_write_timeout(Some(timeout))?;

    match net::connect(&stream, &SocketAddrUnix::new(socket)?) {
        Ok(()) => Ok(stream),
        Err(Errno::AGAIN) => Err(ErrorKind::TimedOut.into()),
        Err(error) => Err(error.into()),
    }
}

/// `is_minimal` asks the agent to leave the holders out of its answer.
pub(super) fn request(
    method: &Method,
    path: &str,
    is_minimal: bool,
    body: String,
) -> io::Result<Request<String>> {
    let mut request = Request::builder()
        .method(method)
        .uri(path)
        .header(header::HOST, "devagent")
        .header(header::CONNECTION, "close")
        .header(LIMITS_HEADER, LIMITS_GIVEN);
    if is_minimal {
        request = request.header("prefer", "return=minimal");
    }
    if !body.is_empty() || [Method::POST, Method::PUT].contains(method) {
        request = request.header(header::CONTENT_LENGTH, body.len());
    }
    request.body(body).map_err(io::Error::other)
}

/// Sends a request and reads the whole answer. The error is `TimedOut` if the agent is silent for
/// `timeout`, and `UnexpectedEof` if it closes the connection before the answer is whole.
pub(super) fn exchange(
    stream: UnixStream,
    request: Request<String>,
    timeout: Duration,
) -> io::Result<Answer> {
    stream.set_nonblocking(true)?;
    runtime::block_on(send(stream, request, timeout)).map_err(io::Error::other)?
}

async fn send(
    stream: UnixStream,
    request: Request<String>,
    timeout: Duration,
) -> io::Result<Answer> {
    let mut stream = tokio::net::UnixStream::from_std(stream)?;
    let (reader, writer) = stream.split();
    let mut writer = DeferringWriter {
        writer,
        error: None,
    };

    let io = TokioIo::new(tokio::io::join(reader, &mut writer));
    let (mut sender, connection) = http1::handshake(io).await.map_err(to_io_error)?;
    let response = sender.send_request(request);
    let answer = tokio::select! {
        answer = receive(response, timeout) => answer,
        answer = drive(connection) => answer,
    };

    answer.map_err(|error| writer.error.unwrap_or(error))
}

/// Does a connection's reads and writes. This never ends, since the response reports the result.
async fn drive<T>(connection: impl Future<Output = hyper::Result<()>>) -> T {
    if let Err(error) = connection.await {
        tracing::debug!("the connection to the agent has failed: {error}");
    }
    std::future::pending().await
}

async fn receive(
    response: impl Future<Output = hyper::Result<Response<Incoming>>>,
    timeout: Duration,
) -> io::Result<Answer> {
    let mut response = within(timeout, response).await?.map_err(to_io_error)?;

    let mut body = Vec::new();
    while let Some(frame) = within(timeout, response.frame()).await? {
        if let Some(data) = frame.map_err(to_io_error)?.data_ref() {
            body.extend_from_slice(data);
        }
    }
    Ok(Answer {
        status: response.status(),
        body,
    })
}

async fn within<T>(timeout: Duration, future: impl Future<Output = T>) -> io::Result<T> {
    let mut future = pin!(future);
    if let Ok(output) = time::timeout(timeout, &mut future).await {
        return Ok(output);
    }
    // When a suspended command resumes, its timer fires before it has seen what came meanwhile.
    Ok(time::timeout(LAST_LOOK, future).await?)
}

/// The error of the socket that lies behind an error of hyper's, if there is one.
fn to_io_error(error: hyper::Error) -> io::Error {
    if let Some(cause) = error
        .source()
        .and_then(|cause| cause.downcast_ref::<io::Error>())
    {
        return match cause.raw_os_error() {
            Some(code) => io::Error::from_raw_os_error(code),
            None => cause.kind().into(),
        };
    }
    if error.is_incomplete_message() || error.is_canceled() {
        return ErrorKind::UnexpectedEof.into();
    }
    io::Error::other(error)
}

/// Keeps the error of a write from hyper, which would stop reading. An agent that refuses a request
/// answers without reading all of it, so an answer counts even after such an error.
struct DeferringWriter<'a> {
    writer: WriteHalf<'a>,
    error: Option<io::Error>,
}

impl AsyncWrite for DeferringWriter<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match ready!(Pin::new(&mut self.writer).poll_write(context, bytes)) {
            Ok(count) => Poll::Ready(Ok(count)),
            Err(error) => {
                self.error = Some(error);
                Poll::Ready(Ok(bytes.len()))
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::Shutdown;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn post(client: UnixStream, timeout: Duration) -> io::Result<Vec<u8>> {
        let request = request(&Method::POST, "/", false, "{}".to_owned())?;
        Ok(exchange(client, request, timeout)?.body)
    }

    /// The client's and the agent's end of a connection on which the agent has sent an answer.
    fn answered(answer: &str) -> (UnixStream, UnixStream) {
        let (client, mut agent) = UnixStream::pair().unwrap();
        write!(agent, "HTTP/1.1 200 OK\r\n{answer}").unwrap();
        (client, agent)
    }

    fn body_of(answer: &str) -> io::Result<Vec<u8>> {
        let (client, agent) = answered(answer);
        agent.shutdown(Shutdown::Write)?;
        post(client, LONG)
    }

    #[test]
    fn an_answer_is_read_whole_or_not_at_all() {
        let chunked = "transfer-encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n";
        assert_eq!(body_of("content-length: 3\r\n\r\nabc").unwrap(), b"abc");
        assert_eq!(body_of(chunked).unwrap(), b"abc");
        for cut in ["content-length: 4\r\n\r\nabc", "content-le"] {
            assert_eq!(
                body_of(cut).unwrap_err().to_string(),
                "unexpected end of file"
            );
        }
    }

    #[test]
    fn an_agent_that_falls_silent_times_out() {
        for start in ["", "content-length: 4\r\n\r\nabc"] {
            let (client, _agent) = answered(start);
            let error = post(client, Duration::from_millis(20)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            assert_eq!(error.to_string(), "timed out");
        }
    }

    #[test]
    fn an_answer_counts_though_the_request_cannot_be_sent() {
        let (client, agent) = answered("content-length: 3\r\n\r\nabc");
        drop(agent);
        assert_eq!(post(client, LONG).unwrap(), b"abc");

        let (client, agent) = answered("");
        agent.shutdown(Shutdown::Both).unwrap();
        assert_eq!(
            post(client, LONG).unwrap_err().kind(),
            ErrorKind::BrokenPipe
        );
    }
}
