//! Remembers that the node is well and that devagent has not drained it, so that most health checks ask the controller nothing.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use crate::base::failure::{Result, cannot};
use crate::base::files::{self, Durability};
use crate::base::process::{self, Process};
use crate::base::{digest, private_folder};

/// A memo holds for this long and up to as long again, so that nodes which started together do not ask together.
const LIFE: Duration = Duration::from_secs(1800);

pub struct QuietMemo {
    path: PathBuf,
    /// A new slurmd may find the node as the controller had saved it.
    slurmd: Option<Process>,
}

impl QuietMemo {
    /// `None` where there is no folder for it. Every check then asks.
    pub fn new(node: &str) -> Option<Self> {
        let slurmd =
            process::lineage(std::process::id()).filter(|&pid| process::name(pid).as_deref() == Some("slurmd")).last();
        let path = private_folder::make("slurm").ok()?.join(format!("well-{}", digest::of(node)));
        Some(Self { path, slurmd: slurmd.and_then(Process::of) })
    }

    pub fn holds(&self) -> bool {
        let memo = fs::read(&self.path)
            .ok()
            .and_then(|bytes| serde_json::from_slice::<(Option<Process>, Duration)>(&bytes).ok());
        memo.is_some_and(|(slurmd, until)| {
            process::uptime() < until
                && self.slurmd.is_none_or(|own| slurmd == Some(own))
                && slurmd.is_none_or(Process::is_alive)
        })
    }

    pub fn renew(&self) {
        let memo = serde_json::json!([self.slurmd, process::uptime() + LIFE.mul_f64(1.0 + fastrand::f64())]);
        let _ = files::replace(&self.path, memo.to_string().as_bytes(), 0o600, Durability::Process); // The next check then asks again.
    }

    /// This must succeed before a drain, or the drain would not be undone in time.
    pub fn forget(&self) -> Result<()> {
        fs::remove_file(&self.path)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
            .map_err(cannot("remove", &self.path))
    }
}
