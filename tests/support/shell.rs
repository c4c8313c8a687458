//! Runs shell lines, as a user types them.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::check::assert_has;
use crate::wait::{LINE_TIMEOUT, wait_for_text};

/// What a line that has ended has printed, and its status.
#[derive(Debug)]
pub struct Output {
    pub line: String,
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A line that runs while the test goes on. It and its children are killed when it is dropped.
pub struct Background {
    child: Child,
    line: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    has_ended: bool,
}

/// A place where lines run, such as a node or a rig.
pub trait Shell {
    /// Returns a command that runs the arguments that are added to it, as `env` does.
    fn command(&self) -> Command;

    fn spawn(&self, line: &str) -> Background {
        let stdout = new_capture_file();
        let stderr = new_capture_file();
        let child = self
            .command()
            .args(["bash", "-euo", "pipefail", "-c", line])
            .stdin(Stdio::null())
            .stdout(stdout.as_file().try_clone().unwrap())
            .stderr(stderr.as_file().try_clone().unwrap())
            .process_group(0)
            .spawn()
            .unwrap();
        Background {
            child,
            line: line.to_owned(),
            stdout,
            stderr,
            has_ended: false,
        }
    }

    #[track_caller]
    fn run(&self, line: &str) -> Output {
        self.spawn(line).wait()
    }

    /// Runs a line that must succeed, and returns its output without the last line break.
    #[track_caller]
    fn ok(&self, line: &str) -> String {
        self.run(line).ok()
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        let text = self.ok(line);
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error}: {text}"))
    }

    /// Runs a line that must end with `status` and print all of `words` on stderr.
    #[track_caller]
    fn fails(&self, line: &str, status: i32, words: &[&str]) -> Output {
        let output = self.run(line);
        assert_eq!(output.status, status, "{output}");
        assert_has(&output.stderr, words);
        output
    }
}

impl Output {
    /// Asserts that the line succeeded, and returns its output without the last line break.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{self}");
        self.stdout.trim_end().to_owned()
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "\n$ {}\n{}{}[{}]",
            self.line, self.stdout, self.stderr, self.status
        )
    }
}

impl Background {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        read_capture_file(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read_capture_file(&self.stderr)
    }

    /// Waits until the line has printed `words` on either stream.
    #[track_caller]
    pub fn wait_to_say(&self, words: &str) -> &Self {
        wait_for_text(words, || self.stdout() + &self.stderr());
        self
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Counts the entries in one of the process's folders in `/proc`, such as `fd` or `task`.
    pub fn count(&self, folder: &str) -> usize {
        fs::read_dir(format!("/proc/{}/{folder}", self.pid()))
            .unwrap()
            .count()
    }

    pub fn resident_kib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let size = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:"))
            .unwrap();
        size.trim_end_matches("kB").trim().parse().unwrap()
    }

    #[track_caller]
    pub fn wait(self) -> Output {
        self.wait_within(LINE_TIMEOUT)
    }

    #[track_caller]
    pub fn wait_within(mut self, timeout: Duration) -> Output {
        let start = Instant::now();
        let status = loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                break status;
            }
            assert!(
                start.elapsed() < timeout,
                "this line did not end within {timeout:?}: {}",
                self.line
            );

            let pause = start.elapsed() / 20;
            thread::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(100)));
        };

        self.has_ended = true;
        Output {
            line: self.line.clone(),
            status: shell_status(status),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.has_ended {
            return;
        }
        if thread::panicking() {
            eprintln!("$ {}\n{}{}", self.line, self.stdout(), self.stderr());
        }
        kill_group_and_wait(&mut self.child);
    }
}

/// Kills the process group that `child` leads, and reaps `child`.
pub fn kill_group_and_wait(child: &mut Child) {
    // The group may have ended already.
    let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
    child.wait().unwrap();
}

fn new_capture_file() -> NamedTempFile {
    tempfile::Builder::new().append(true).tempfile().unwrap()
}

fn read_capture_file(file: &NamedTempFile) -> String {
    let bytes = fs::read(file.path()).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Returns the number that a shell would put in `$?`.
fn shell_status(status: ExitStatus) -> i32 {
    match status.code() {
        Some(code) => code,
        None => 128 + status.signal().unwrap(),
    }
}
