//! The last readings, and the demand for newer or fuller ones.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::base::sync::lock;
use crate::base::time::Moment;
use crate::telemetry::readings::Readings;

/// How long after a scrape or a `top` the costly readings are still taken. Scrapes may be two
/// minutes apart.
const WATCH_TIME: Duration = Duration::from_secs(300);
/// Readings of this age are good enough for any reader, so none can have the drivers asked more
/// often.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// How long a reader waits for a new round.
const TIMEOUT: Duration = Duration::from_secs(3);
/// Readings count as none once the next round is this late.
const MAX_DELAY: Duration = Duration::from_secs(20);

#[derive(Clone, Default)]
struct Round {
    readings: Arc<Readings>,
    /// The round has the costly readings too.
    is_full: bool,
}

impl Round {
    /// `None` before the first round.
    fn age(&self, now: Moment) -> Option<Duration> {
        Some(now.uptime.saturating_sub(self.readings.taken?.uptime))
    }

    fn is_current(&self, interval: Duration, now: Moment) -> bool {
        self.age(now).is_some_and(|age| age < interval + MAX_DELAY)
    }

    /// Whether a reader that wants full readings of at most this age can take these.
    fn satisfies(&self, max_age: Duration, now: Moment) -> bool {
        self.is_full
            && self
                .age(now)
                .is_some_and(|age| age <= max_age.max(MIN_INTERVAL))
    }
}

#[derive(Default)]
struct Readers {
    last_seen: Option<Instant>,
    /// One of them wants a round now, ahead of the timer.
    wants_round: bool,
}

impl Readers {
    fn are_watching(&self, now: Instant) -> bool {
        self.last_seen
            .is_some_and(|seen| now.saturating_duration_since(seen) < WATCH_TIME)
    }
}

#[derive(Default)]
pub(super) struct Demand {
    last_round: watch::Sender<Round>,
    readers: Mutex<Readers>,
    round_wanted: Condvar,
}

impl Demand {
    fn note_reader(&self) {
        lock(&self.readers).last_seen = Some(Instant::now());
    }

    fn request_full_round(&self) {
        *lock(&self.readers) = Readers {
            last_seen: Some(Instant::now()),
            wants_round: true,
        };
        self.round_wanted.notify_one();
    }

    /// The last readings, at once. The next ones will be full.
    pub fn last(&self, interval: Duration) -> Arc<Readings> {
        let round = self.last_round.borrow().clone();
        if round.is_full {
            self.note_reader();
        } else {
            self.request_full_round();
        }

        if round.is_current(interval, Moment::now()) {
            round.readings
        } else {
            Arc::default()
        }
    }

    /// Full readings that are at most `max_age` old, if they can be had in time.
    pub async fn recent(&self, max_age: Duration, interval: Duration) -> Arc<Readings> {
        let mut rounds = self.last_round.subscribe();
        let last = rounds.borrow_and_update().clone();
        if !last.satisfies(max_age, Moment::now()) {
            self.request_full_round();
            let next_full_round =
                rounds.wait_for(|new| new.is_full && !Arc::ptr_eq(&new.readings, &last.readings));
            // After the timeout, the last readings must do.
            let _ = tokio::time::timeout(TIMEOUT, next_full_round).await;
        }
        self.last(interval)
    }

    /// Has the sampling thread wait until `due`, or until a reader wants a round. Returns whether
    /// that round is to be full.
    pub fn wait(&self, due: Instant) -> bool {
        let timeout = due.saturating_duration_since(Instant::now());
        let (mut readers, _) = self
            .round_wanted
            .wait_timeout_while(lock(&self.readers), timeout, |readers| !readers.wants_round)
            .unwrap_or_else(PoisonError::into_inner);

        readers.wants_round = false;
        readers.are_watching(Instant::now())
    }

    pub fn publish(&self, readings: Readings, is_full: bool) {
        if is_full {
            // A full round also serves the readers that asked while it was being taken.
            lock(&self.readers).wants_round = false;
        }
        self.last_round.send_replace(Round {
            readings: Arc::new(readings),
            is_full,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(10);

    fn taken_at(moment: Moment) -> Readings {
        let mut readings = Readings::default();
        readings.taken = Some(moment);
        readings
    }

    fn full_round_at(seconds: u64) -> Round {
        Round {
            readings: Arc::new(taken_at(Moment::at(seconds))),
            is_full: true,
        }
    }

    #[test]
    fn a_reader_takes_only_a_full_round_that_is_young_enough() {
        let round = full_round_at(100);
        assert!(round.satisfies(INTERVAL, Moment::at(110)));
        assert!(!round.satisfies(INTERVAL, Moment::at(111)));

        let cheap = Round {
            is_full: false,
            ..round
        };
        assert!(!cheap.satisfies(INTERVAL, Moment::at(100)));
    }

    #[test]
    fn no_reader_can_have_the_drivers_asked_without_pause() {
        let mut now = Moment::at(100);
        now.uptime += MIN_INTERVAL;
        assert!(full_round_at(100).satisfies(Duration::ZERO, now));
        assert!(!full_round_at(100).satisfies(Duration::ZERO, Moment::at(101)));
    }

    #[test]
    fn the_readings_of_a_stuck_sampler_count_as_none() {
        assert!(full_round_at(100).is_current(INTERVAL, Moment::at(129)));
        assert!(!full_round_at(100).is_current(INTERVAL, Moment::at(130)));
        assert!(!Round::default().is_current(INTERVAL, Moment::at(0)));
    }

    #[test]
    fn rounds_are_full_only_for_a_while_after_a_reader() {
        let now = Instant::now();
        assert!(!Readers::default().are_watching(now));

        let readers = Readers {
            last_seen: Some(now),
            wants_round: false,
        };
        assert!(readers.are_watching(now + WATCH_TIME / 2));
        assert!(!readers.are_watching(now + WATCH_TIME));
    }

    #[test]
    fn a_reader_of_cheap_readings_asks_for_a_round_until_a_full_one_has_come() {
        let demand = Demand::default();
        assert!(!demand.wait(Instant::now()));

        demand.last(INTERVAL);
        demand.publish(taken_at(Moment::now()), false);
        assert!(lock(&demand.readers).wants_round);

        demand.publish(taken_at(Moment::now()), true);
        assert!(demand.last(INTERVAL).taken.is_some());
        assert!(!lock(&demand.readers).wants_round);
        assert!(demand.wait(Instant::now()));
    }
}
