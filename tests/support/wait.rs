//! The timeouts, and waiting for a condition.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// The timeout of a condition. It is far longer than any takes, so that a slow machine fails no
/// test.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// The timeout of an ordinary shell line.
pub const LINE_TIMEOUT: Duration = Duration::from_secs(900);

/// The timeout of a shell line that compiles or installs something, or boots a machine.
pub const BUILD_TIMEOUT: Duration = Duration::from_secs(3600);

/// Waits until `probe` returns `wanted`.
#[track_caller]
pub fn wait_for<T: PartialEq<W> + Debug, W: Debug>(wanted: W, mut probe: impl FnMut() -> T) {
    let start = Instant::now();
    loop {
        let found = probe();
        if found == wanted {
            return;
        }
        assert!(
            start.elapsed() < TIMEOUT,
            "waited for {wanted:?}, and last found {found:?}"
        );

        let pause = start.elapsed() / 10;
        thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(250)));
    }
}

/// Waits until `probe` returns a text that contains `words`. A timeout shows the last text.
#[track_caller]
pub fn wait_for_text(words: &str, mut probe: impl FnMut() -> String) {
    wait_for(words, || {
        let text = probe();
        if text.contains(words) {
            words.to_owned()
        } else {
            text
        }
    });
}
