//! Decides when the lease thread looks for leases that are over, and when it checks its files. It
//! does no I/O, and is handed the time.

use std::time::{Duration, Instant};

/// How often the holders that have no pidfd are looked for while a request waits.
pub(super) const FAST_POLL: Duration = Duration::from_millis(25);
/// How often they are looked for otherwise.
const SLOW_POLL: Duration = Duration::from_secs(1);
/// The pause after a poll is at least this many times as long as the poll took. However many
/// holders there are, looking for them thus takes a small part of the time.
const PAUSE_FACTOR: u32 = 50;
/// How often the state folder is checked.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What the schedule needs to know of the ledger.
#[derive(Clone, Copy, Default)]
pub(super) struct Workload {
    /// Some holder's exit can be noticed only by looking for it.
    pub needs_polling: bool,
    pub has_waiters: bool,
    /// How long it is until time alone ends a lease or a wait.
    pub time_to_deadline: Option<Duration>,
}

pub(super) struct LeaseSchedule {
    next_check: Instant,
    last_poll_end: Instant,
    last_poll_duration: Duration,
}

impl LeaseSchedule {
    pub fn new(now: Instant) -> Self {
        Self {
            next_check: now,
            last_poll_end: now,
            last_poll_duration: Duration::ZERO,
        }
    }

    fn next_poll(&self, workload: Workload) -> Option<Instant> {
        if !workload.needs_polling {
            return None;
        }
        let interval = if workload.has_waiters {
            FAST_POLL
        } else {
            SLOW_POLL
        };
        Some(self.last_poll_end + interval.max(self.last_poll_duration * PAUSE_FACTOR))
    }

    pub fn is_poll_due(&self, now: Instant, workload: Workload) -> bool {
        workload.time_to_deadline == Some(Duration::ZERO)
            || self.next_poll(workload).is_some_and(|poll| poll <= now)
    }

    pub fn is_check_due(&self, now: Instant) -> bool {
        self.next_check <= now
    }

    /// How long the thread may wait for a job before something is due.
    pub fn idle_time(&self, now: Instant, workload: Workload) -> Duration {
        let mut idle_time = self.next_check.saturating_duration_since(now);
        if let Some(poll) = self.next_poll(workload) {
            idle_time = idle_time.min(poll.saturating_duration_since(now));
        }
        if let Some(time_to_deadline) = workload.time_to_deadline {
            idle_time = idle_time.min(time_to_deadline);
        }
        idle_time
    }

    pub fn polled(&mut self, start: Instant, end: Instant) {
        self.last_poll_end = end;
        self.last_poll_duration = end.saturating_duration_since(start);
    }

    pub fn checked(&mut self, now: Instant) {
        self.next_check = now + CHECK_INTERVAL;
    }

    pub fn request_check(&mut self, now: Instant) {
        self.next_check = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);
    const CONTENDED: Workload = Workload {
        needs_polling: true,
        has_waiters: true,
        time_to_deadline: None,
    };

    fn just_checked(now: Instant) -> LeaseSchedule {
        let mut schedule = LeaseSchedule::new(now);
        schedule.checked(now);
        schedule
    }

    #[test]
    fn the_files_are_checked_at_the_start_then_each_second_and_on_request() {
        let start = Instant::now();
        assert!(LeaseSchedule::new(start).is_check_due(start));

        let mut schedule = just_checked(start);
        assert!(!schedule.is_check_due(start + CHECK_INTERVAL - MILLISECOND));
        assert!(schedule.is_check_due(start + CHECK_INTERVAL));

        schedule.request_check(start);
        assert_eq!(
            schedule.idle_time(start, Workload::default()),
            Duration::ZERO
        );
    }

    #[test]
    fn holders_that_have_pidfds_are_never_polled() {
        let start = Instant::now();
        let schedule = just_checked(start);
        let workload = Workload {
            needs_polling: false,
            ..CONTENDED
        };
        assert!(!schedule.is_poll_due(start + SLOW_POLL * 100, workload));
        assert_eq!(schedule.idle_time(start, workload), CHECK_INTERVAL);
    }

    #[test]
    fn the_others_are_polled_often_only_while_a_request_waits() {
        let start = Instant::now();
        let schedule = just_checked(start);
        assert_eq!(schedule.idle_time(start, CONTENDED), FAST_POLL);
        assert!(schedule.is_poll_due(start + FAST_POLL, CONTENDED));

        let calm = Workload {
            has_waiters: false,
            ..CONTENDED
        };
        assert!(!schedule.is_poll_due(start + FAST_POLL, calm));
        assert!(schedule.is_poll_due(start + SLOW_POLL, calm));
    }

    #[test]
    fn a_costly_poll_puts_off_the_next_one() {
        let start = Instant::now();
        let end = start + MILLISECOND * 10;
        let mut schedule = just_checked(start);
        schedule.polled(start, end);

        assert!(!schedule.is_poll_due(end + MILLISECOND * 499, CONTENDED));
        assert!(schedule.is_poll_due(end + MILLISECOND * 500, CONTENDED));
    }

    #[test]
    fn a_deadline_wakes_the_thread_and_causes_a_poll() {
        let start = Instant::now();
        let schedule = just_checked(start);
        let mut workload = Workload {
            time_to_deadline: Some(MILLISECOND),
            ..Workload::default()
        };
        assert_eq!(schedule.idle_time(start, workload), MILLISECOND);
        assert!(!schedule.is_poll_due(start, workload));

        workload.time_to_deadline = Some(Duration::ZERO);
        assert!(schedule.is_poll_due(start, workload));
    }
}
