//! The pauses between the tries of a task that never gives up.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// The shortest pause before a request that the API server has forbidden is tried again.
pub(super) const FORBIDDEN_RETRY: Duration = Duration::from_secs(900);

/// Adds up to a quarter at random, so that the nodes of a cluster do not act in step.
pub(super) fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(1.0 + fastrand::f64() / 4.0)
}

/// Exponential backoff. Its jitter keeps the nodes of a cluster from trying all at once.
pub(super) struct Backoff {
    policy: ExponentialBuilder,
    pauses: ExponentialBackoff,
}

impl Backoff {
    pub fn new(min_pause: Duration, max_pause: Duration) -> Self {
        let policy = ExponentialBuilder::new()
            .with_min_delay(min_pause)
            .with_max_delay(max_pause)
            .without_max_times()
            .with_jitter();
        Self {
            policy,
            pauses: policy.build(),
        }
    }

    pub fn for_api_server() -> Self {
        Self::new(Duration::from_millis(250), Duration::from_secs(10))
    }

    pub fn next_pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or_default()
    }

    pub fn reset(&mut self) {
        self.pauses = self.policy.build();
    }
}
