//! The thread that runs one hook for each of its waiting events, and ends when none is left.

use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use devagent_catalog::text;

use crate::base::program::{self, GroupOutput, ProgramError};
use crate::base::sync::lock;
use crate::config::hooks::Hook;
use crate::daemon::hooks::queue::{Delivery, Queue};

/// What systemd has told the agent alone.
const SERVICE_VARIABLES: [&str; 6] = [
    "NOTIFY_SOCKET",
    "WATCHDOG_PID",
    "WATCHDOG_USEC",
    "LISTEN_PID",
    "LISTEN_FDS",
    "LISTEN_FDNAMES",
];

struct Run {
    name: String,
    hook: Hook,
    delivery: Delivery,
}

pub(super) fn run(queue: &Mutex<Queue>, cancel: &AtomicBool) {
    while let Some(run) = next_run(queue) {
        let result = run.execute(cancel);
        lock(queue).end_run(result);
    }
}

/// With `None`, the worker has signed off, under the same lock that found the queue empty.
fn next_run(queue: &Mutex<Queue>) -> Option<Run> {
    let mut queue = lock(queue);
    let Some(delivery) = queue.begin_run(Instant::now()) else {
        queue.has_worker = false;
        return None;
    };
    Some(Run {
        name: queue.name(),
        hook: queue.hook.clone(),
        delivery,
    })
}

impl Run {
    /// Any user may read the error, so the program's own words go only to the log.
    fn execute(&self, cancel: &AtomicBool) -> Result<(), String> {
        let name = text::printable(&self.name);
        let kind = self.delivery.kind;
        tracing::debug!("running {name} on a `{kind}` event");

        let input = self.delivery.line.as_bytes();
        let output = program::run_in_group(self.command(), input, self.hook.timeout.0, cancel);
        let (reason, stderr) = match &output {
            Ok(output) => (reason_of_failure(output), output.stderr_tail.as_slice()),
            Err(error) => (Some(format!("it cannot be started: {error}")), &[][..]),
        };
        let Some(reason) = reason else {
            return Ok(());
        };

        let failure = format!("has failed on a `{kind}` event: {reason}");
        match String::from_utf8_lossy(stderr).trim() {
            "" => tracing::warn!("{name} {failure}"),
            words => tracing::warn!("{name} {failure}; it said: {}", text::printable(words)),
        }
        Err(failure)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.hook.run.program);
        command.args(&self.hook.run.arguments);
        for variable in SERVICE_VARIABLES {
            command.env_remove(variable);
        }
        command
    }
}

fn reason_of_failure(output: &GroupOutput) -> Option<String> {
    match &output.status {
        Ok(status) if status.success() => None,
        Ok(status) => match status.code() {
            Some(code) => Some(format!("it exited with status {code}")),
            None => Some(format!("it was ended by {status}")),
        },
        Err(error @ ProgramError::TimedOut(_)) => Some(format!("{error}, and was killed")),
        Err(error) => Some(error.to_string()),
    }
}
