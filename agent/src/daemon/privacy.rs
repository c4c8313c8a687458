//! Decides what each client may see. The site's files are read only when someone asks, and never on the runtime's thread.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use devagent_catalog::{Inventory, Root, text};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::base::process;
use crate::base::sync::lock;
use crate::config::keys::Config;
use crate::leases::credentials::Credentials;
use crate::protocol::privacy::Viewer;
use crate::site_rules::{HiddenFrom, SiteRules, SlurmHints};

/// How long one reading of the site's files counts.
const MAX_AGE: Duration = Duration::from_secs(1);
/// How long a request waits for a reading, which a dead file server can block.
const TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Privacy {
    /// Locked for as long as a reading takes, so that there is one at a time.
    rules: Arc<tokio::sync::Mutex<SiteRules>>,
    last: Arc<Mutex<Reading>>,
}

struct Reading {
    hidden: HiddenFrom,
    problem: Option<String>,
    /// When it was begun or, once it is done, when it was taken. `None` before the first.
    time: Option<Instant>,
    is_under_way: bool,
}

impl Privacy {
    pub fn new(root: Root) -> Self {
        let unknown = Reading { hidden: HiddenFrom::All, problem: None, time: None, is_under_way: false };
        Self { rules: Arc::new(SiteRules::new(root).into()), last: Arc::new(unknown.into()) }
    }

    /// `peer` is `None` for a client on the network.
    pub async fn viewer(&self, peer: Option<Credentials>, config: &Config, inventory: &Inventory) -> Viewer {
        let setting = config.privacy.hide_other_users;
        if setting == Some(false) || peer.is_some_and(Credentials::is_operator) {
            return Viewer::Everything;
        }
        let hints = SlurmHints::new(config, inventory);
        let is_hidden = match (self.hidden_from(hints).await, peer) {
            (HiddenFrom::Nobody, _) => false,
            (HiddenFrom::AllButGroup(gid), Some(peer)) => !is_member(peer, gid).await,
            _ => true,
        };
        Viewer::new(peer.map(|peer| peer.uid), setting, is_hidden)
    }

    /// The last answer stands while a reading is stuck.
    async fn hidden_from(&self, hints: SlurmHints) -> HiddenFrom {
        if !lock(&self.last).will_do() {
            // The reading goes on by itself if this stops waiting for it.
            let _ = timeout(TIMEOUT, self.refresh(hints)).await;
        }
        lock(&self.last).hidden
    }

    async fn refresh(&self, hints: SlurmHints) {
        let mut rules = self.rules.clone().lock_owned().await;
        if lock(&self.last).will_do() {
            return;
        }
        lock(&self.last).begin();

        let last = self.last.clone();
        let reading = spawn_blocking(move || {
            let result = rules.read(&hints);
            lock(&last).finish(result);
        });
        if let Err(error) = reading.await {
            lock(&self.last).finish(Err(error.into()));
        }
    }
}

impl Reading {
    /// Whether it is fresh, or the next one is overdue and not worth waiting for.
    fn will_do(&self) -> bool {
        match self.time {
            None => false,
            Some(time) if self.is_under_way => time.elapsed() > TIMEOUT,
            Some(time) => time.elapsed() < MAX_AGE,
        }
    }

    fn begin(&mut self) {
        self.time = Some(Instant::now());
        self.is_under_way = true;
    }

    fn finish(&mut self, result: std::io::Result<HiddenFrom>) {
        let (hidden, problem) = match result {
            Ok(hidden) => (hidden, None),
            Err(error) => (HiddenFrom::All, Some(text::printable(&error.to_string()))),
        };
        if let Some(problem) = problem.as_ref().filter(|&problem| Some(problem) != self.problem.as_ref()) {
            tracing::warn!("users are hidden from each other, since the site's own rules are unknown: {problem}");
        }
        *self = Self { hidden, problem, time: Some(Instant::now()), is_under_way: false };
    }
}

/// A peer that cannot be looked at is no member.
async fn is_member(peer: Credentials, gid: u32) -> bool {
    let Some(pid) = peer.pid else { return false };
    // The peer may have exited, and left its pid to another user's process.
    let look = move || process::groups(pid).contains(&gid) && process::uids(pid).contains(&peer.uid);
    spawn_blocking(look).await.unwrap_or(false)
}
