//! Decides what each client may see. The site's files are read only when someone asks, and never on
//! the runtime's thread.

use std::io;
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
    cache: Arc<Mutex<Cache>>,
}

/// What the last reading of the site's files has found.
struct Cache {
    hidden_from: HiddenFrom,
    /// Why that reading failed, if it did.
    problem: Option<String>,
    progress: Progress,
}

enum Progress {
    NeverRead,
    ReadingSince(Instant),
    ReadAt(Instant),
}

impl Privacy {
    pub fn new(root: Root) -> Self {
        Self {
            rules: Arc::new(tokio::sync::Mutex::new(SiteRules::new(root))),
            cache: Arc::new(Mutex::new(Cache::new())),
        }
    }

    /// `peer` is `None` for a client on the network.
    pub async fn viewer(
        &self,
        peer: Option<Credentials>,
        config: &Config,
        inventory: &Inventory,
    ) -> Viewer {
        let setting = config.privacy.hide_other_users;
        if setting == Some(false) || peer.is_some_and(Credentials::is_operator) {
            return Viewer::Everything;
        }

        let hints = SlurmHints::new(config, inventory);
        let site_hides = match self.hidden_from(hints).await {
            HiddenFrom::Nobody => false,
            HiddenFrom::AllButGroup(gid) => !is_member(peer, gid).await,
            HiddenFrom::All => true,
        };
        Viewer::new(peer.map(|peer| peer.uid), setting, site_hides)
    }

    /// The last answer stands while a reading is stuck.
    async fn hidden_from(&self, hints: SlurmHints) -> HiddenFrom {
        if !lock(&self.cache).is_usable(Instant::now()) {
            // The reading goes on by itself after the timeout.
            let _ = timeout(TIMEOUT, self.refresh(hints)).await;
        }
        lock(&self.cache).hidden_from
    }

    async fn refresh(&self, hints: SlurmHints) {
        let mut rules = self.rules.clone().lock_owned().await;
        // Another request may have had the files read while this one waited for the lock.
        if lock(&self.cache).is_usable(Instant::now()) {
            return;
        }
        lock(&self.cache).begin_reading(Instant::now());

        let cache = self.cache.clone();
        let reading = spawn_blocking(move || {
            let result = rules.read(&hints);
            lock(&cache).finish_reading(result, Instant::now());
        });
        if let Err(error) = reading.await {
            lock(&self.cache).finish_reading(Err(error.into()), Instant::now());
        }
    }
}

impl Cache {
    /// Users are hidden from each other for as long as the site's rules are unknown.
    fn new() -> Self {
        Self {
            hidden_from: HiddenFrom::All,
            problem: None,
            progress: Progress::NeverRead,
        }
    }

    /// Whether the answer is fresh, or the next one is overdue and not worth waiting for.
    fn is_usable(&self, now: Instant) -> bool {
        match self.progress {
            Progress::NeverRead => false,
            Progress::ReadingSince(start) => now.saturating_duration_since(start) > TIMEOUT,
            Progress::ReadAt(end) => now.saturating_duration_since(end) < MAX_AGE,
        }
    }

    fn begin_reading(&mut self, now: Instant) {
        self.progress = Progress::ReadingSince(now);
    }

    fn finish_reading(&mut self, result: io::Result<HiddenFrom>, now: Instant) {
        self.progress = Progress::ReadAt(now);
        match result {
            Ok(hidden_from) => {
                self.hidden_from = hidden_from;
                self.problem = None;
            }
            Err(error) => {
                let problem = text::printable(&error.to_string());
                if self.problem.as_ref() != Some(&problem) {
                    tracing::warn!(
                        "users are hidden from each other, since the site's own rules are \
                         unknown: {problem}"
                    );
                }
                self.hidden_from = HiddenFrom::All;
                self.problem = Some(problem);
            }
        }
    }
}

/// A client whose process cannot be looked at is no member.
async fn is_member(peer: Option<Credentials>, gid: u32) -> bool {
    let Some(Credentials {
        uid,
        pid: Some(pid),
    }) = peer
    else {
        return false;
    };
    // The uid is checked because the peer may have exited, and left its pid to another user.
    spawn_blocking(move || process::groups(pid).contains(&gid) && process::uids(pid).contains(&uid))
        .await
        .unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_counts_for_a_second() {
        let now = Instant::now();
        let mut cache = Cache::new();
        assert!(!cache.is_usable(now));

        cache.finish_reading(Ok(HiddenFrom::Nobody), now);
        assert!(cache.is_usable(now + MAX_AGE / 2));
        assert!(!cache.is_usable(now + MAX_AGE));
    }

    #[test]
    fn a_stuck_reading_is_not_waited_for_and_leaves_the_last_answer() {
        let now = Instant::now();
        let mut cache = Cache::new();
        cache.finish_reading(Ok(HiddenFrom::Nobody), now);
        cache.begin_reading(now);

        assert!(!cache.is_usable(now + TIMEOUT / 2));
        assert!(cache.is_usable(now + TIMEOUT * 100));
        assert_eq!(cache.hidden_from, HiddenFrom::Nobody);
    }

    #[test]
    fn rules_that_are_unknown_hide_everyone() {
        let mut cache = Cache::new();
        assert_eq!(cache.hidden_from, HiddenFrom::All);

        cache.finish_reading(Ok(HiddenFrom::Nobody), Instant::now());
        cache.finish_reading(Err(io::ErrorKind::PermissionDenied.into()), Instant::now());
        assert_eq!(cache.hidden_from, HiddenFrom::All);
    }
}
