//! Runs one of the site's own tests on a device.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use devagent_catalog::{TestError, Tested, text};

use crate::base::program::{self, ProgramError};
use crate::config::site_tests::SiteTest;
use crate::protocol::selftest::BEFORE_OUTPUT;
use crate::selftest::worker::interrupted;

/// By this status a test says that it could not be made, as under Automake and Meson.
const SKIPPED: i32 = 77;
/// The statuses of a shell or the loader for a program or a library that is not there.
const NOT_STARTED: [i32; 2] = [126, 127];
const MAX_LINE_CHARS: usize = 160;

/// `command` is the test's, with the device's variables.
pub(super) fn run(test: &SiteTest, command: Command, cancel: &AtomicBool) -> Tested {
    let start = Instant::now();
    let output = match program::run_in_group(command, &[], test.timeout.0, cancel) {
        Ok(output) => output,
        Err(error) => {
            let program = test.run.program.display();
            return Err(TestError::Skipped(format!("cannot run {program}: {error}")));
        }
    };

    let remark = last_line(&output.stderr_tail);
    match output.status {
        Ok(status) if status.success() => {
            Ok([("seconds".to_owned(), start.elapsed().as_secs_f64())].into())
        }
        Ok(status) if is_skip(status) => Err(TestError::Skipped(format!("{status}{remark}"))),
        Ok(status) => Err(TestError::Failed(format!("{status}{remark}"))),
        Err(error @ ProgramError::TimedOut(_)) => {
            Err(TestError::Failed(format!("{error}{remark}")))
        }
        Err(ProgramError::Cancelled) => Err(interrupted()),
        Err(error) => Err(TestError::Skipped(error.to_string())),
    }
}

/// A test that was told to end, by a person or by the kernel for lack of memory, has no result.
fn is_skip(status: ExitStatus) -> bool {
    let is_ended = matches!(
        status.signal(),
        Some(libc::SIGKILL | libc::SIGTERM | libc::SIGINT | libc::SIGHUP)
    );
    let code = status.code();
    is_ended || code.is_some_and(|code| code == SKIPPED || NOT_STARTED.contains(&code))
}

/// The end of a reason, or nothing if the test has printed nothing.
fn last_line(stderr: &[u8]) -> String {
    let stderr = String::from_utf8_lossy(stderr);
    let Some(line) = stderr.trim_end().lines().next_back() else {
        return String::new();
    };
    let line: String = line.trim().chars().take(MAX_LINE_CHARS).collect();
    format!("{BEFORE_OUTPUT}{}", text::printable(&line))
}
