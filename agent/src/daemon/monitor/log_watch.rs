//! Joins the follower of the kernel's log to the config, the saved cursor and the agent's problems.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak, mpsc};
use std::time::Instant;

use devagent_catalog::{Announcement, FaultCode, Inventory, Root, Verdict};

use crate::daemon::input::Input;
use crate::daemon::monitor::health_keeper::HealthKeeper;
use crate::daemon::monitor::repeats::Repeats;
use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::health::saved::LogCursor;
use crate::leases::holdings::Holdings;
use crate::machine::kernel_log::kept::{self, KeptLine};
use crate::machine::kernel_log::{Age, KernelLog, LogState, Logged, Position};

const NEXT_STEP: &str = "give the agent CAP_SYSLOG, or in a pod a privileged container; \
                         health.kernel_log = false does without the log";

pub(super) struct LogWatch {
    agent: Arc<Agent>,
    root: Root,
    state_dir: PathBuf,
    monitor: mpsc::Sender<Input>,
    log: Option<KernelLog>,
    is_watched: bool,
    repeats: Repeats,
    /// What was published when `repeats` was last asked.
    inventory: Weak<Inventory>,
    holdings: Weak<Holdings>,
    /// The cursor has passed lines that called for no publication.
    pub has_unsaved_cursor: bool,
}

impl LogWatch {
    pub fn new(
        agent: Arc<Agent>,
        root: Root,
        state_dir: &Path,
        monitor: mpsc::Sender<Input>,
    ) -> Self {
        Self {
            agent,
            root,
            state_dir: state_dir.to_owned(),
            monitor,
            log: None,
            is_watched: false,
            repeats: Repeats::new(Instant::now()),
            inventory: Weak::new(),
            holdings: Weak::new(),
            has_unsaved_cursor: false,
        }
    }

    pub fn is_watched(&self) -> bool {
        self.is_watched
    }

    /// Starts or stops following the log. After a start, the next [`Self::take`] has the backlog.
    pub fn adjust(&mut self, is_wanted: bool, cursor: LogCursor) {
        if is_wanted == self.log.is_some() {
            return;
        }
        if !is_wanted {
            self.log = None;
            return self.set_state(LogState::Absent);
        }

        let position = match cursor {
            LogCursor::Never => Position::Unread,
            LogCursor::At(sequence) => Position::After(sequence),
        };
        let monitor = self.monitor.clone();
        self.log = Some(KernelLog::follow(&self.root, position, move || {
            // This fails only while the agent is stopping.
            let _ = monitor.send(Input::Wake);
        }));
    }

    /// Returns the announcements that are news, and moves the cursor past them.
    pub fn take(&mut self, reading: &Inventory, health: &mut HealthKeeper) -> Vec<Logged> {
        let Some(news) = self.log.as_ref().and_then(KernelLog::take_news) else {
            return Vec::new();
        };
        self.set_state(news.state);
        let mut logged = news.logged;
        logged.retain(|entry| {
            entry.age != Age::Live || self.has_subject(&entry.announcement, reading)
        });

        // A line about no device of ours may be read again, so it is not worth a write.
        if let Some(Position::After(sequence)) = news.position
            && (!logged.is_empty() || health.log_cursor() == LogCursor::Never)
        {
            health.advance_log_cursor(sequence);
            self.has_unsaved_cursor = true;
        }

        settle_backlog(&mut logged, reading);
        self.follow_changes();

        let now = Instant::now();
        logged
            .retain(|entry| entry.age != Age::Live || self.repeats.admit(&entry.announcement, now));

        let lines = logged.iter().filter_map(KeptLine::of).collect();
        if let Err(failure) = kept::keep(&self.state_dir, lines) {
            tracing::warn!("a ticket will lack some of the kernel's lines: {failure}");
        }
        logged
    }

    /// Most PCIe errors are about disks and the like. A card that has just left the reading is
    /// still published, and one that has just come may not have been scanned.
    fn has_subject(&self, announcement: &Announcement, reading: &Inventory) -> bool {
        let is_minor = matches!(
            announcement.verdict,
            Verdict::Notice | Verdict::Warning(_) | Verdict::IfConfirmed(_)
        );
        let published = self.agent.published().inventory;
        !is_minor
            || [reading, &published]
                .into_iter()
                .any(|inventory| !announcement.subject.devices(inventory).is_empty())
    }

    fn follow_changes(&mut self) {
        let inventory = Arc::downgrade(&self.agent.published().inventory);
        let holdings = Arc::downgrade(&self.agent.holdings());
        if !inventory.ptr_eq(&self.inventory) || !holdings.ptr_eq(&self.holdings) {
            self.repeats.clear();
            self.inventory = inventory;
            self.holdings = holdings;
        }
    }

    fn set_state(&mut self, state: LogState) {
        self.is_watched = state == LogState::Watched;
        match state {
            LogState::Failed(why) => self.agent.problems.set(Topic::KernelLog, NEXT_STEP, [why]),
            LogState::Absent | LogState::Watched => self.agent.problems.clear(Topic::KernelLog),
        }
    }
}

/// Says when each line of a backlog was written. A fault that is over by now becomes a notice.
fn settle_backlog(logged: &mut [Logged], reading: &Inventory) {
    for index in 0..logged.len() {
        let (earlier, later) = logged.split_at_mut(index + 1);
        let entry = &mut earlier[index];
        let announcement = &mut entry.announcement;
        if entry.age == Age::Live || announcement.verdict == Verdict::Recovered {
            continue;
        }

        if let Some(time) = entry.time {
            let time = humantime::format_rfc3339_seconds(time);
            announcement.reason = format!("{}, logged at {time}", announcement.reason);
        }
        // The counters keep a PCIe error, so the tracker must hear of both it and the recovery.
        if announcement.code != FaultCode::PcieFatal
            && later
                .iter()
                .any(|other| is_recovery_from(&other.announcement, announcement, reading))
        {
            announcement.verdict = Verdict::Notice;
        }
    }
}

fn is_recovery_from(recovery: &Announcement, fault: &Announcement, reading: &Inventory) -> bool {
    if recovery.verdict != Verdict::Recovered || recovery.code != fault.code {
        return false;
    }
    let recovered = recovery.subject.devices(reading);
    let faulty = fault.subject.devices(reading);
    !faulty.is_empty() && faulty.iter().all(|device| recovered.contains(device))
}
