//! Decides when the monitor scans, polls and publishes. It does no I/O, and is handed the time.

use std::time::{Duration, Instant};

/// How soon a scan that an event caused is repeated. A driver makes its attributes after the event
/// that announces it, and udev sets a device file's group later still.
const FOLLOW_UP_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Round {
    /// Finds all devices anew.
    Scan,
    /// Reads only the health of the devices that are known.
    Poll,
}

pub(super) struct Schedule {
    next_poll: Instant,
    next_scan: Instant,
    /// Some round has read the whole machine.
    has_reading: bool,
    /// Something may have changed since the last publication.
    is_stale: bool,
    /// The config has changed, so even an equal inventory must be published.
    has_new_config: bool,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self {
            next_poll: now,
            next_scan: now,
            has_reading: false,
            is_stale: true,
            has_new_config: true,
        }
    }

    /// `triggered` is when the events of udev and inotify call for a scan, if there are any.
    fn scan_time(&self, triggered: Option<Instant>) -> Instant {
        match triggered {
            Some(triggered) => triggered.min(self.next_scan),
            None => self.next_scan,
        }
    }

    /// How long the monitor may wait for an input before a round is due.
    pub fn idle_time(&self, now: Instant, triggered: Option<Instant>) -> Duration {
        self.scan_time(triggered)
            .min(self.next_poll)
            .saturating_duration_since(now)
    }

    pub fn due_round(&self, now: Instant, triggered: Option<Instant>) -> Option<Round> {
        if self.scan_time(triggered) <= now {
            Some(Round::Scan)
        } else if self.next_poll <= now {
            Some(Round::Poll)
        } else {
            None
        }
    }

    /// Whether a poll is enough for this round. A new config always needs a scan.
    pub fn may_poll(&self, round: Round) -> bool {
        round == Round::Poll && !self.has_new_config
    }

    pub fn request_scan(&mut self, now: Instant) {
        self.next_scan = now;
    }

    pub fn request_poll(&mut self, now: Instant) {
        self.next_poll = now;
    }

    pub fn scanned(&mut self, now: Instant, had_events: bool, scan_interval: Duration) {
        let delay = if had_events {
            FOLLOW_UP_DELAY
        } else {
            scan_interval
        };
        self.next_scan = now + delay;
    }

    pub fn round_succeeded(&mut self, round: Round, now: Instant, poll_interval: Duration) {
        self.has_reading = true;
        self.end_round(round, now, poll_interval);
    }

    /// The round could not read the whole machine, so the next one is a scan.
    pub fn round_failed(&mut self, round: Round, now: Instant, poll_interval: Duration) {
        self.next_scan = now + poll_interval;
        self.end_round(round, now, poll_interval);
    }

    fn end_round(&mut self, round: Round, now: Instant, poll_interval: Duration) {
        self.next_poll = now + poll_interval;
        if round == Round::Scan {
            self.mark_stale();
        }
    }

    pub fn has_reading(&self) -> bool {
        self.has_reading
    }

    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    pub fn mark_new_config(&mut self) {
        self.has_new_config = true;
    }

    pub fn has_new_config(&self) -> bool {
        self.has_new_config
    }

    /// Nothing is published before a first whole scan, since every device that was ever seen would
    /// count as missing.
    pub fn must_publish(&self) -> bool {
        self.has_reading && (self.is_stale || self.has_new_config)
    }

    pub fn published(&mut self) {
        self.is_stale = false;
        self.has_new_config = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const POLL: Duration = Duration::from_secs(5);
    const RESCAN: Duration = Duration::from_secs(60);

    fn after_first_publication(start: Instant) -> Schedule {
        let mut schedule = Schedule::new(start);
        schedule.scanned(start, false, RESCAN);
        schedule.round_succeeded(Round::Scan, start, POLL);
        schedule.published();
        schedule
    }

    #[test]
    fn the_first_round_is_a_scan_and_is_published() {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        assert_eq!(schedule.due_round(start, None), Some(Round::Scan));
        assert!(!schedule.must_publish());

        schedule.round_succeeded(Round::Scan, start, POLL);
        assert!(schedule.must_publish());
    }

    #[test]
    fn polls_and_scans_each_keep_their_interval() {
        let start = Instant::now();
        let mut schedule = after_first_publication(start);
        assert_eq!(schedule.idle_time(start + SECOND, None), POLL - SECOND);
        assert_eq!(schedule.due_round(start + POLL - SECOND, None), None);
        assert_eq!(schedule.due_round(start + POLL, None), Some(Round::Poll));

        schedule.round_succeeded(Round::Poll, start + POLL, POLL);
        assert_eq!(schedule.due_round(start + POLL, None), None);
        assert_eq!(
            schedule.due_round(start + POLL * 2, None),
            Some(Round::Poll)
        );
        assert_eq!(schedule.due_round(start + RESCAN, None), Some(Round::Scan));
        assert_eq!(schedule.idle_time(start + RESCAN * 2, None), Duration::ZERO);
    }

    #[test]
    fn an_event_brings_a_scan_forward_and_that_scan_is_repeated_once() {
        let start = Instant::now();
        let mut schedule = after_first_publication(start);
        let triggered = start + SECOND;
        assert_eq!(schedule.idle_time(start, Some(triggered)), SECOND);
        assert_eq!(schedule.due_round(start, Some(triggered)), None);
        assert_eq!(
            schedule.due_round(triggered, Some(triggered)),
            Some(Round::Scan)
        );

        let follow_up = triggered + FOLLOW_UP_DELAY;
        schedule.scanned(triggered, true, RESCAN);
        assert_eq!(schedule.due_round(follow_up, None), Some(Round::Scan));

        schedule.scanned(follow_up, false, RESCAN);
        assert_eq!(schedule.due_round(follow_up + FOLLOW_UP_DELAY, None), None);
    }

    #[test]
    fn a_requested_round_is_due_at_once() {
        let start = Instant::now();
        let mut schedule = after_first_publication(start);

        schedule.request_poll(start);
        assert_eq!(schedule.due_round(start, None), Some(Round::Poll));

        schedule.request_scan(start);
        assert_eq!(schedule.due_round(start, None), Some(Round::Scan));
    }

    #[test]
    fn a_scan_is_always_published_and_a_poll_only_after_a_change() {
        let start = Instant::now();
        let mut schedule = after_first_publication(start);

        schedule.round_succeeded(Round::Poll, start, POLL);
        assert!(!schedule.must_publish());
        schedule.mark_stale();
        assert!(schedule.must_publish());

        schedule.published();
        schedule.round_succeeded(Round::Scan, start, POLL);
        assert!(schedule.must_publish());
    }

    #[test]
    fn a_new_config_turns_a_poll_into_a_scan_until_it_is_published() {
        let mut schedule = after_first_publication(Instant::now());
        assert!(schedule.may_poll(Round::Poll));
        assert!(!schedule.may_poll(Round::Scan));

        schedule.mark_new_config();
        assert!(!schedule.may_poll(Round::Poll));
        assert!(schedule.must_publish());

        schedule.published();
        assert!(schedule.may_poll(Round::Poll));
    }

    #[test]
    fn a_failed_first_scan_is_not_published_and_is_repeated_in_place_of_the_next_poll() {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        schedule.scanned(start, false, RESCAN);
        schedule.round_failed(Round::Scan, start, POLL);

        assert!(!schedule.must_publish());
        assert_eq!(schedule.due_round(start + SECOND, None), None);
        assert_eq!(schedule.due_round(start + POLL, None), Some(Round::Scan));
    }
}
