//! When a GPU that could fall asleep is left alone, although someone is watching it.
//!
//! Each reading restarts the driver's wait for sleep, and a node that is scraped is always watched.
//! So a card that is found idle gets a pause in which to fall asleep.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// NVIDIA's driver suspends a GPU after two idle checks 5 s apart, and amdgpu after 5 s. The rest
/// is room for a health poll that falls into the pause.
const PAUSE: Duration = Duration::from_secs(30);
/// A card that has stayed awake through a pause, as one with a screen does, is read as usual for
/// this long before it gets another.
const TIME_BETWEEN_PAUSES: Duration = Duration::from_secs(120);

/// When each card's last pause began, by the card's directory.
#[derive(Debug, Default)]
pub(super) struct Pauses(HashMap<String, Instant>);

impl Pauses {
    pub fn is_paused(&self, card: &str, now: Instant) -> bool {
        self.has_begun_within(PAUSE, card, now)
    }

    /// Begins a pause for a card that is idle, unless it has just had one.
    pub fn offer(&mut self, card: &str, now: Instant) {
        if !self.has_begun_within(PAUSE + TIME_BETWEEN_PAUSES, card, now) {
            self.0.insert(card.to_owned(), now);
        }
    }

    /// The card is asleep or in use, so it gets a pause as soon as it is next found idle.
    pub fn forget(&mut self, card: &str) {
        self.0.remove(card);
    }

    fn has_begun_within(&self, time: Duration, card: &str, now: Instant) -> bool {
        self.0
            .get(card)
            .is_some_and(|&start| now.saturating_duration_since(start) < time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_that_stays_awake_is_read_again_between_its_pauses() {
        let start = Instant::now();
        let mut pauses = Pauses::default();
        let paused = [0, 29, 30, 149, 150].map(|seconds| {
            let now = start + Duration::from_secs(seconds);
            pauses.offer("card", now);
            pauses.is_paused("card", now)
        });
        assert_eq!(paused, [true, true, false, false, true]);
    }

    #[test]
    fn a_card_that_has_slept_gets_its_next_pause_at_once() {
        let start = Instant::now();
        let mut pauses = Pauses::default();
        pauses.offer("card", start);
        pauses.forget("card");
        assert!(!pauses.is_paused("card", start));

        pauses.offer("card", start + PAUSE);
        assert!(pauses.is_paused("card", start + PAUSE));
    }
}
