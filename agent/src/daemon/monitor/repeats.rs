//! Spares the monitor a flood of lines that say nothing new. It is handed the time.

use std::time::{Duration, Instant};

use devagent_catalog::{Announcement, Verdict};

/// How long a repeat is no news.
const WINDOW: Duration = Duration::from_secs(1);
/// The most polls in a window for lines that need to be confirmed. A user can write such lines, and
/// the regular poll finds whatever would have confirmed the others.
const MAX_POLLS: u32 = 10;

pub(super) struct Repeats {
    window_start: Instant,
    handled: Vec<Announcement>,
    polls: u32,
}

impl Repeats {
    pub fn new(now: Instant) -> Self {
        Self {
            window_start: now,
            handled: Vec::new(),
            polls: 0,
        }
    }

    /// Call this when the devices or their holders have changed, since a repeat then matters.
    pub fn clear(&mut self) {
        self.handled.clear();
    }

    /// Whether an announcement is to be handled. If so, it is remembered.
    pub fn admit(&mut self, announcement: &Announcement, now: Instant) -> bool {
        if now.duration_since(self.window_start) >= WINDOW {
            *self = Self::new(now);
        }
        if self.handled.contains(announcement) {
            return false;
        }

        if matches!(announcement.verdict, Verdict::IfConfirmed(_)) {
            if self.polls >= MAX_POLLS {
                return false;
            }
            self.polls += 1;
        }

        self.handled
            .retain(|other| !undo_each_other(other, announcement));
        self.handled.push(announcement.clone());
        true
    }
}

/// Whether one is a recovery from the other.
fn undo_each_other(a: &Announcement, b: &Announcement) -> bool {
    a.code == b.code && (a.verdict == Verdict::Recovered) != (b.verdict == Verdict::Recovered)
}

#[cfg(test)]
mod tests {
    use devagent_catalog::Remedy;

    use super::*;
    use crate::base::testing::xid;

    const FAULT: Verdict = Verdict::Fault(Remedy::Reset);

    #[test]
    fn a_repeat_is_news_after_a_while_or_a_change() {
        let start = Instant::now();
        let mut repeats = Repeats::new(start);
        let notice = xid(13, Verdict::Notice);
        assert!(repeats.admit(&notice, start));
        assert!(!repeats.admit(&notice, start + WINDOW / 2));
        assert!(repeats.admit(&xid(48, FAULT), start + WINDOW / 2));
        assert!(repeats.admit(&notice, start + WINDOW));

        repeats.clear();
        assert!(repeats.admit(&notice, start + WINDOW));
    }

    #[test]
    fn a_relapse_and_a_second_recovery_are_news() {
        let now = Instant::now();
        let mut repeats = Repeats::new(now);
        for verdict in [FAULT, Verdict::Recovered, FAULT, Verdict::Recovered] {
            assert!(repeats.admit(&xid(154, verdict), now));
            assert!(!repeats.admit(&xid(154, verdict), now));
        }
    }

    #[test]
    fn a_user_can_cause_only_so_many_polls() {
        let now = Instant::now();
        let mut repeats = Repeats::new(now);
        let lines = (0..100).map(|number| xid(number, Verdict::IfConfirmed(Remedy::Reboot)));
        let admitted = lines.filter(|line| repeats.admit(line, now)).count();
        assert_eq!(admitted, MAX_POLLS as usize);
        assert!(repeats.admit(&xid(48, FAULT), now));
    }
}
