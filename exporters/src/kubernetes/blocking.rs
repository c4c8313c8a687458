//! Keeps file I/O off the runtime's one thread, which also answers the agent's clients.

use std::io;

pub(super) async fn run<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
