//! How long a waiter with no agent sleeps between two polls.
//!
//! The pause grows with the waiter's place in its line, and for as long as that line stands still,
//! so that hundreds of waiters cost next to nothing. It shrinks while the line moves, so that each
//! waiter is awake when its turn comes.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::client::local::presence;

/// No line moves faster than by one place in this time.
const SHORTEST_PER_PLACE: Duration = Duration::from_millis(5);
/// The first waiter's longest pause.
const LONGEST_OF_FIRST: Duration = Duration::from_millis(200);
/// Each place further back adds this to the longest pause.
const LONGEST_PER_PLACE: Duration = Duration::from_millis(50);
/// A waiter's pause and that of the waiter before it must together stay below
/// [`presence::TIMEOUT`].
const LONGEST: Duration = Duration::from_millis(4500);
/// Up to this share of each pause is left out, so that waiters that began together drift apart.
const JITTER: f64 = 0.1;

pub(super) struct Pace {
    folder: PathBuf,
    /// The tickets of the waiters that are still ahead in the line, from its front.
    ahead: Vec<String>,
    /// When the folder had last changed, at the time when it was last listed.
    folder_stamp: Option<SystemTime>,
    pause: Duration,
}

impl Pace {
    pub fn new(folder: &Path, ahead: Vec<String>) -> Self {
        Self {
            folder: folder.to_owned(),
            ahead,
            folder_stamp: None,
            pause: Duration::ZERO,
        }
    }

    pub fn next_pause(&mut self) -> Duration {
        let last_place = self.ahead.len();
        self.forget_departed();

        let place = self.ahead.len();
        self.pause = pause_after(self.pause, place, last_place - place);
        self.pause.mul_f64(1.0 - JITTER * fastrand::f64())
    }

    /// Goes by the waiters' files, since the ledger of a long queue takes far longer to read.
    fn forget_departed(&mut self) {
        if self.ahead.is_empty() {
            return;
        }
        let stamp = self
            .folder
            .metadata()
            .and_then(|folder| folder.modified())
            .ok();
        if stamp == self.folder_stamp {
            return;
        }

        self.folder_stamp = stamp;
        match presence::tickets(&self.folder) {
            Ok(tickets) => self.ahead.retain(|ticket| tickets.contains(ticket)),
            Err(error) => tracing::debug!("cannot list the waiters in {:?}: {error}", self.folder),
        }

        // A suspended waiter keeps its file, but loses its place.
        let suspended = self
            .ahead
            .iter()
            .take_while(|ticket| !presence::is_polling(&self.folder, ticket))
            .count();
        self.ahead.drain(..suspended);
    }
}

/// The pause of a waiter that has `place` others ahead of it, and has moved up by `moved` places
/// during its `last` pause.
fn pause_after(last: Duration, place: usize, moved: usize) -> Duration {
    let pause = if moved > 0 {
        // A quarter of the time that the line, at this speed, needs to reach the waiter.
        last.mul_f64(place as f64 / moved as f64 / 4.0)
    } else if place > 1 {
        last.mul_f64(1.5)
    } else {
        // A waiter whose turn is next is late by at most a tenth of the time that it has waited.
        last.mul_f64(1.1)
    };

    let shortest = SHORTEST_PER_PLACE.mul_f64(place.max(1) as f64);
    let longest = LONGEST_OF_FIRST + LONGEST_PER_PLACE.mul_f64(place as f64);
    pause.clamp(shortest, longest).min(LONGEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled_pause(place: usize) -> Duration {
        (0..100).fold(Duration::ZERO, |pause, _| pause_after(pause, place, 0))
    }

    #[test]
    fn a_line_that_stands_still_is_polled_rarely_but_for_its_front() {
        assert_eq!(settled_pause(0), LONGEST_OF_FIRST);
        assert!(2 * settled_pause(100_000) < presence::TIMEOUT);

        let polls_a_second: f64 = (0..500)
            .map(|place| 1.0 / settled_pause(place).as_secs_f64())
            .sum();
        assert!(polls_a_second < 170.0, "{polls_a_second}");
    }

    #[test]
    fn a_waiter_in_a_moving_line_wakes_before_its_turn() {
        let time_per_place = LONGEST / 300;
        for place in [1, 10, 200] {
            assert!(pause_after(LONGEST, place, 300) < time_per_place.mul_f64(place as f64));
        }
    }
}
