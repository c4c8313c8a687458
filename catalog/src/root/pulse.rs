//! Counters that move for as long as a device's firmware lives, followed from one read to the next.

mod growth;
mod memory;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A counter has stopped if it keeps one value for this long. Firmware counts several times a
/// second.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Heartbeat {
    Moving,
    Stopped,
    /// The counter has not been watched for long enough to tell.
    Undecided,
    /// The counter is a recording's, and has never moved, so it is not expected to.
    Recorded,
}

#[derive(Debug)]
struct Pulse {
    count: u64,
    /// When that count was first read.
    since: Instant,
    has_moved: bool,
}

#[derive(Debug, Default)]
pub(super) struct Pulses {
    /// The last count of each heartbeat's file.
    heartbeats: Mutex<HashMap<String, Pulse>>,
    /// The last count of each counter whose growth is asked for.
    last_counts: Mutex<HashMap<String, u64>>,
    /// Each file that has once shown no outage, with the start of its present one.
    outages: Mutex<HashMap<String, Option<Instant>>>,
    remembered: Mutex<BTreeSet<String>>,
}

impl Pulses {
    pub fn observe(&self, path: &str, count: u64, is_live: bool, now: Instant) -> Heartbeat {
        let mut pulses = self
            .heartbeats
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let pulse = pulses.entry(path.to_owned()).or_insert(Pulse {
            count,
            since: now,
            has_moved: false,
        });
        if pulse.count != count {
            *pulse = Pulse {
                count,
                since: now,
                has_moved: true,
            };
        }

        if !pulse.has_moved && !is_live {
            Heartbeat::Recorded
        } else if now - pulse.since >= STALL_TIMEOUT {
            Heartbeat::Stopped
        } else if pulse.has_moved {
            Heartbeat::Moving
        } else {
            Heartbeat::Undecided
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Heartbeat::*;
    use super::*;

    #[test]
    fn only_a_counter_that_should_move_can_stall() {
        let start = Instant::now();
        let pulses = Pulses::default();
        let readings = [(7, 0), (7, 60), (8, 61), (8, 62), (8, 66), (9, 67)];
        let beats = readings.map(|(count, second)| {
            pulses.observe(
                "recorded",
                count,
                false,
                start + Duration::from_secs(second),
            )
        });
        assert_eq!(beats, [Recorded, Recorded, Moving, Moving, Stopped, Moving]);

        let beats = [0, 5]
            .map(|second| pulses.observe("live", 7, true, start + Duration::from_secs(second)));
        assert_eq!(beats, [Undecided, Stopped]);
    }
}
