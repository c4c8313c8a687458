//! Merges a burst of events into one scan. It does no I/O, and is handed the time.

use std::time::{Duration, Instant};

/// A burst has ended after this long without an event.
const QUIET: Duration = Duration::from_millis(10);
/// The longest that a burst may delay its scan. This doubles for as long as a storm of events
/// lasts, up to [`MAX_DELAY`].
const INITIAL_DELAY: Duration = Duration::from_millis(50);
const MAX_DELAY: Duration = Duration::from_secs(1);
/// Bursts that are too far apart to merge get one scan in this time, after the first few.
const SPACING: Duration = Duration::from_millis(200);
/// How many scans may be ahead of that spacing.
const FREE_SCANS: u32 = 10;

/// The events that no scan has followed yet.
#[derive(Clone, Copy)]
struct Burst {
    first: Instant,
    last: Instant,
}

pub(super) struct Debouncer {
    burst: Option<Burst>,
    /// The longest that the next burst may delay its scan.
    delay: Duration,
    /// When the scans so far would have ended, had they kept their spacing.
    spaced_until: Instant,
}

impl Debouncer {
    pub fn new(now: Instant) -> Self {
        Self {
            burst: None,
            delay: INITIAL_DELAY,
            spaced_until: now,
        }
    }

    /// Returns whether the event begins a burst.
    pub fn note_event(&mut self, now: Instant) -> bool {
        if let Some(burst) = &mut self.burst {
            burst.last = now;
            return false;
        }
        self.burst = Some(Burst {
            first: now,
            last: now,
        });
        true
    }

    /// When the events so far call for a scan. `None` if there are none.
    pub fn due(&self) -> Option<Instant> {
        let burst = self.burst?;
        let wanted = (burst.last + QUIET).min(burst.first + self.delay);
        let earliest = self
            .spaced_until
            .checked_sub(SPACING * FREE_SCANS)
            .unwrap_or(burst.first);
        Some(wanted.max(earliest))
    }

    /// Hands the events so far to a scan that begins now. Returns whether there were any.
    pub fn take_events(&mut self, now: Instant) -> bool {
        let Some(burst) = self.burst.take() else {
            return false;
        };

        let is_storm = now.saturating_duration_since(burst.last) < QUIET;
        self.delay = if is_storm {
            MAX_DELAY.min(self.delay * 2)
        } else {
            INITIAL_DELAY
        };
        self.spaced_until = self.spaced_until.max(now) + SPACING;
        true
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// The times of the scans that follow events at these times, all in milliseconds.
    fn scans_after(events: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let events = events.into_iter().collect_vec();
        let start = Instant::now();
        let mut debouncer = Debouncer::new(start);

        let mut scans = Vec::new();
        for time in 0..10_000 {
            let now = start + MILLISECOND * time;
            if events.binary_search(&time).is_ok() {
                debouncer.note_event(now);
            }
            if debouncer.due().is_some_and(|due| due <= now) {
                debouncer.take_events(now);
                scans.push(time);
            }
        }
        scans
    }

    fn gaps(times: &[u32]) -> Vec<u32> {
        times.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    #[test]
    fn only_the_first_event_since_a_scan_begins_a_burst() {
        let now = Instant::now();
        let mut debouncer = Debouncer::new(now);
        assert_eq!(debouncer.due(), None);
        assert!(!debouncer.take_events(now));

        assert!(debouncer.note_event(now));
        assert!(!debouncer.note_event(now));
        assert!(debouncer.take_events(now));
        assert!(debouncer.note_event(now));
    }

    #[test]
    fn a_burst_gets_one_scan_once_it_has_ended() {
        assert_eq!(scans_after([100]), [110]);
        assert_eq!(scans_after([100, 105, 112, 120]), [130]);
    }

    #[test]
    fn the_scans_in_a_storm_grow_rarer_down_to_one_a_second() {
        let scans = scans_after(0..4000);
        assert_eq!(scans[0], 50);
        // Each burst begins one millisecond after the scan before it.
        assert_eq!(gaps(&scans)[..6], [101, 201, 401, 801, 1001, 1001]);
    }

    #[test]
    fn a_storm_that_has_ended_does_not_delay_the_next_one() {
        let scans = scans_after((0..2000).chain(5000..6000));
        assert!(scans.contains(&5050), "{scans:?}");
    }

    #[test]
    fn separate_bursts_get_a_scan_each_at_first_and_are_then_spaced() {
        let gaps = gaps(&scans_after((0..3000).step_by(20)));
        assert_eq!(gaps[..10], [20; 10]);
        assert_eq!(gaps[13..18], [200; 5]);
    }
}
