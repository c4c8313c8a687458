//! Keeps file I/O off the runtime's one thread, which also answers the agent's clients.

use std::io;
use std::path::Path;

pub(super) async fn run<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// A path that cannot be looked up counts as absent.
pub(super) async fn exists(path: &Path) -> bool {
    match tokio::fs::try_exists(path).await {
        Ok(exists) => exists,
        Err(error) => {
            tracing::debug!("cannot look for {}: {error}", path.display());
            false
        }
    }
}
