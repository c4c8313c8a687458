//! Runs one call to the agent or to Kubernetes for a command, which has no async runtime of its
//! own.

use crate::base::failure::{Code, Result};

pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Code::Failed.because(error))?;
    Ok(runtime.block_on(future))
}
