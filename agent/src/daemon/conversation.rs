//! One connection, from its first request until it is known whether the client has read its last
//! answer.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::response::Response;
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Sleep, sleep};

use crate::daemon::connection::Connection;

/// How long a client may take over a request's head, over its body, and before it reads more of an
/// answer.
pub(super) const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// A stream that gives up on a client that does not read, and remembers whether it has failed.
struct WatchedStream<'a, S> {
    stream: S,
    connection: &'a Connection,
    /// It runs while a write cannot go on.
    write_timer: Option<Pin<Box<Sleep>>>,
    has_failed: bool,
}

impl<S: AsyncRead + Unpin> AsyncRead for WatchedStream<'_, S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.has_failed |= result.is_err();
        Poll::Ready(result)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WatchedStream<'_, S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = match Pin::new(&mut self.stream).poll_write_vectored(context, parts) {
            Poll::Ready(result) => result,
            Poll::Pending => {
                let timer = self
                    .write_timer
                    .get_or_insert_with(|| Box::pin(sleep(CLIENT_TIMEOUT)));
                ready!(timer.as_mut().poll(context));
                Err(io::ErrorKind::TimedOut.into())
            }
        };

        self.write_timer = None;
        self.has_failed |= result.is_err();
        self.connection.note_write();
        Poll::Ready(result)
    }

    /// Without this, hyper would copy an answer, which then would no longer count as unread.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> WatchedStream<'_, S> {
    /// Waits for the client to close the connection, and returns whether it has read all that was
    /// written. The kernel resets the connection of a client that leaves part of it unread.
    async fn was_read_to_the_end(&mut self) -> bool {
        if !self.has_failed && self.shutdown().await.is_ok() {
            let mut discarded = [0; 256];
            while self.read(&mut discarded).await.is_ok_and(|count| count > 0) {}
        }
        !self.has_failed
    }
}

/// Has a whole answer count against its user until it is written. An event stream is not counted,
/// since it holds only one event at a time.
async fn count_until_read(response: Response, connection: &Connection) -> Response {
    if matches!(response.body().size_hint().exact(), None | Some(0)) {
        return response;
    }

    let (head, body) = response.into_parts();
    let body = match axum::body::to_bytes(body, usize::MAX).await {
        Ok(bytes) => Body::from(connection.account.count_until_read(bytes)),
        Err(error) => {
            tracing::debug!("cannot collect an answer: {error}");
            Body::empty()
        }
    };
    Response::from_parts(head, body)
}

/// Answers a client's requests. Returns the lease that the client was granted and never read of.
pub(super) async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    router: Router,
    connection: Arc<Connection>,
) -> Option<String> {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<Incoming>| {
        connection.note_request();
        request.extensions_mut().insert(connection.clone());
        let response = router.call(request);
        let connection = connection.clone();
        async move { Ok::<_, Infallible>(count_until_read(response.await?, &connection).await) }
    });

    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(CLIENT_TIMEOUT)
        .max_buf_size(MAX_BUFFER_BYTES)
        .auto_date_header(false)
        .keep_alive(connection.excess.is_none());

    let mut stream = WatchedStream {
        stream,
        connection: &connection,
        write_timer: None,
        has_failed: false,
    };
    if let Err(error) = http
        .serve_connection(TokioIo::new(&mut stream), service)
        .await
    {
        tracing::debug!("a client's connection has ended: {error}");
    }

    if let Some(lease) = connection.take_unsent_lease() {
        return Some(lease);
    }
    let lease = connection.take_sent_lease()?;
    if stream.was_read_to_the_end().await {
        None
    } else {
        Some(lease)
    }
}
