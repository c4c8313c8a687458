//! Limits the writes that a flapping device, or a fight with another controller, can cause.

use std::time::Duration;

use tokio::time::Instant;

const BURST: u32 = 6;
const INTERVAL: Duration = Duration::from_secs(30);

/// A token bucket. It allows [`BURST`] writes at once, and then one for each [`INTERVAL`].
pub(super) struct RateLimiter {
    /// When the bucket will be full again.
    full_at: Instant,
}

impl RateLimiter {
    pub fn new(now: Instant) -> Self {
        Self { full_at: now }
    }

    /// How long the next write must wait.
    pub fn delay(&self, now: Instant) -> Duration {
        self.full_at
            .saturating_duration_since(now + INTERVAL * (BURST - 1))
    }

    pub fn record_write(&mut self, now: Instant) {
        self.full_at = self.full_at.max(now) + INTERVAL;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_every_second_gives_a_write_every_interval() {
        let start = Instant::now();
        let mut limiter = RateLimiter::new(start);
        let mut writes = 0;
        for second in 0..600 {
            let now = start + Duration::from_secs(second);
            if limiter.delay(now).is_zero() {
                limiter.record_write(now);
                writes += 1;
            }
        }
        assert_eq!(writes, 25);
    }
}
