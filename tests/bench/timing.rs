//! Measures wall-clock time.

use std::process::Command;
use std::time::{Duration, Instant};

const RACE_ROUNDS: usize = 300;

pub fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Times `work` again and again.
pub fn time_repeatedly(count: usize, work: impl Fn()) -> Vec<Duration> {
    (0..count).map(|_| time(&work)).collect()
}

/// Times a command that must succeed.
pub fn time_command(command: &mut Command) -> Duration {
    time(|| assert!(command.status().unwrap().success(), "{command:?} failed"))
}

pub fn percentile(mut times: Vec<Duration>, percent: usize) -> Duration {
    times.sort();
    times[(times.len() * percent).div_ceil(100) - 1]
}

/// Returns the median time of each command. The commands take turns, so that noise hits them alike.
pub fn race<const N: usize>(mut commands: [Command; N]) -> [Duration; N] {
    let mut times = [const { Vec::new() }; N];
    for _ in 0..RACE_ROUNDS {
        for (command, times) in commands.iter_mut().zip(&mut times) {
            times.push(time_command(command));
        }
    }
    times.map(|times| percentile(times, 50))
}
