//! Remembers that the node is well and that devagent has not drained it, so that most health checks
//! ask the controller nothing.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::base::digest;
use crate::base::failure::Result;
use crate::base::files::{self, Durability};
use crate::base::process::Process;
use crate::slurm::host::Host;
use crate::slurm::node::SlurmNode;
use crate::slurm::slurmd;

/// A memo is valid for this long and up to as long again, so that nodes which started together do
/// not ask together.
const LIFETIME: Duration = Duration::from_secs(1800);

/// The file has two values: the slurmd under which it was written, and the uptime at which it
/// expires.
pub(super) struct QuietMemo<'a> {
    host: &'a dyn Host,
    path: PathBuf,
    /// The slurmd that has started this check. A new one may find the node as the controller had
    /// saved it, so the memo of an earlier one does not count.
    slurmd: Option<Process>,
}

impl<'a> QuietMemo<'a> {
    /// `None` where there is no folder for the memo. Every check then asks.
    pub fn new(node: &'a SlurmNode) -> Option<Self> {
        let host = node.host();
        let folder = match host.cache_folder() {
            Ok(folder) => folder,
            Err(failure) => {
                tracing::debug!("cannot remember that the node is well: {failure}");
                return None;
            }
        };

        let path = folder.join(format!("well-{}", digest::of(&node.name)));
        let slurmd = slurmd::ancestors(host)
            .last()
            .and_then(|pid| host.process(pid));
        Some(Self { host, path, slurmd })
    }

    pub fn is_valid(&self) -> bool {
        let Ok(bytes) = fs::read(&self.path) else {
            return false;
        };
        let Ok((writer, expiry)) = serde_json::from_slice::<(Option<Process>, Duration)>(&bytes)
        else {
            return false;
        };

        let has_new_slurmd = self.slurmd.is_some() && self.slurmd != writer;
        self.host.now().uptime < expiry
            && !has_new_slurmd
            && writer.is_none_or(|slurmd| self.host.is_alive(slurmd))
    }

    /// If this fails, the next check asks the controller again.
    pub fn renew(&self) {
        let expiry = self.host.now().uptime + LIFETIME.mul_f64(1.0 + fastrand::f64());
        let memo = serde_json::json!([self.slurmd, expiry]).to_string();
        if let Err(failure) =
            files::replace(&self.path, memo.as_bytes(), 0o600, Durability::Process)
        {
            tracing::debug!("cannot remember that the node is well: {failure}");
        }
    }

    /// This must succeed before a drain, or the drain would not be undone in time.
    pub fn forget(&self) -> Result<()> {
        files::remove(&self.path)
    }

    /// Has the next health check ask, after a drain that it has not made itself. The agent undoes
    /// such a drain in any case, so a failure here does little harm.
    pub fn discard(node: &'a SlurmNode) {
        if let Some(memo) = Self::new(node)
            && let Err(failure) = memo.forget()
        {
            tracing::debug!("the health check may still take the node for well: {failure}");
        }
    }
}
