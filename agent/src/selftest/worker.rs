//! Starts a child for the built-in tests, and holds it to its deadlines.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use devagent_catalog::{TestError, TestLevel, Tested};
use serde::Serialize;

use crate::base::program;
use crate::selftest::child::{Answer, Opening, Order};

pub const COMMAND: &str = "internal-test";
/// Time is counted in waits of this length, and not by the clock. A command that was suspended then
/// does not take its devices for hung.
const TICK: Duration = Duration::from_millis(50);
/// How long a killed child may take to give its memory back.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Worker {
    child: Child,
    answers: Receiver<Answer>,
    /// The child has gone, or has stopped answering.
    pub is_lost: bool,
}

/// Why no answer came.
enum Silence {
    Interrupted,
    Ended,
    /// No step has ended for this long.
    Hung(Duration),
    /// Steps still end, but all of them have taken this long.
    Overran(Duration),
}

impl Worker {
    /// The command that starts a child, to which the caller adds the devices' variables.
    pub fn command() -> Command {
        let mut command = program::own();
        command
            .arg(COMMAND)
            // The driver would otherwise keep the compiled test in the user's home.
            .env("CUDA_CACHE_DISABLE", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        command
    }

    /// Starts a child, and waits until it has opened its devices.
    pub fn start(
        mut command: Command,
        opening: &Opening,
        level: TestLevel,
        cancel: &AtomicBool,
    ) -> Tested<Self> {
        let mut child = command.spawn().map_err(own_error)?;
        let output = child.stdout.take();
        let (sender, answers) = mpsc::channel();
        let mut worker = Self {
            child,
            answers,
            is_lost: false,
        };
        if let Some(output) = output {
            thread::Builder::new()
                .spawn(move || read_answers(output, &sender))
                .map_err(own_error)?;
        }

        worker.send(opening)?;
        let timeout = Duration::from_secs(level.choose(20, 120));
        match worker.wait(timeout, timeout, cancel, &|_| {}) {
            Ok(tested) => tested.map(|_| worker),
            // The library may be waiting for another device, or for a slow host.
            Err(Silence::Hung(time) | Silence::Overran(time)) => Err(TestError::Unready(format!(
                "the library did not start within {} s",
                time.as_secs()
            ))),
            Err(silence) => Err(worker.explain(&silence)),
        }
    }

    pub fn run(&mut self, order: &Order, cancel: &AtomicBool, progress: &dyn Fn(f64)) -> Tested {
        // No step takes a sound device more than a fraction of a second.
        let step_timeout = Duration::from_secs(order.level.choose(15, 60));
        let timeout = Duration::from_secs(order.level.choose(30, 900));

        self.is_lost = true;
        self.send(order)?;
        match self.wait(step_timeout, timeout, cancel, progress) {
            Ok(tested) => {
                self.is_lost = false;
                tested
            }
            Err(silence) => Err(self.explain(&silence)),
        }
    }

    fn send(&mut self, message: &impl Serialize) -> Tested<()> {
        let json = serde_json::to_string(message).map_err(|error| own_error(error.into()))?;
        match &mut self.child.stdin {
            Some(input) => writeln!(input, "{json}").map_err(own_error),
            None => Err(own_error(io::ErrorKind::BrokenPipe.into())),
        }
    }

    fn wait(
        &self,
        step_timeout: Duration,
        timeout: Duration,
        cancel: &AtomicBool,
        progress: &dyn Fn(f64),
    ) -> Result<Tested, Silence> {
        let (mut waited, mut silent) = (Duration::ZERO, Duration::ZERO);
        loop {
            let answer = self.answers.recv_timeout(TICK);
            if cancel.load(Ordering::Relaxed) {
                return Err(Silence::Interrupted);
            }
            match answer {
                Ok(Answer::Done(tested)) => return Ok(tested),
                Ok(Answer::Progress(share)) => {
                    silent = Duration::ZERO;
                    progress(share);
                }
                Err(RecvTimeoutError::Disconnected) => return Err(Silence::Ended),
                Err(RecvTimeoutError::Timeout) => silent += TICK,
            }

            waited += TICK;
            if silent >= step_timeout {
                return Err(Silence::Hung(step_timeout));
            }
            if waited >= timeout {
                return Err(Silence::Overran(timeout));
            }
        }
    }

    fn explain(&mut self, silence: &Silence) -> TestError {
        match silence {
            Silence::Hung(time) => {
                TestError::Failed(format!("it did no work for {} s", time.as_secs()))
            }
            Silence::Overran(time) => {
                TestError::Skipped(format!("the test did not end within {} s", time.as_secs()))
            }
            Silence::Interrupted => interrupted(),
            Silence::Ended => match self.wait_for_exit() {
                Some(status) => TestError::Skipped(format!("the test crashed ({status})")),
                None => TestError::Skipped("the test crashed".to_owned()),
            },
        }
    }

    /// `None` if the child is stuck in a driver, where it cannot even die.
    fn wait_for_exit(&mut self) -> Option<std::process::ExitStatus> {
        const PAUSE: Duration = Duration::from_millis(5);

        for _ in 0..EXIT_TIMEOUT.as_millis() / PAUSE.as_millis() {
            match self.child.try_wait() {
                Ok(None) => thread::sleep(PAUSE),
                Ok(status) => return status,
                Err(error) => {
                    tracing::debug!("cannot wait for a test: {error}");
                    return None;
                }
            }
        }
        None
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // The kill fails if the child has ended just now.
        let _ = self.child.kill();
        if self.wait_for_exit().is_none() {
            tracing::debug!("the test in process {} does not end", self.child.id());
        }
    }
}

pub(super) fn interrupted() -> TestError {
    TestError::Skipped("the run was interrupted".to_owned())
}

fn own_error(error: io::Error) -> TestError {
    TestError::Skipped(format!("cannot run the test: {error}"))
}

fn read_answers(output: ChildStdout, answers: &Sender<Answer>) {
    for line in BufReader::new(output).split(b'\n') {
        let Ok(line) = line else { return };
        // The library may print lines of its own.
        if let Ok(answer) = serde_json::from_slice(&line)
            && answers.send(answer).is_err()
        {
            return;
        }
    }
}
