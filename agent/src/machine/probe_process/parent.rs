//! The agent's side: starts the child, gives each answer a deadline, and replaces a child that
//! fails.

use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use devagent_catalog::nvidia::{NvmlReport, NvmlStatus};

use crate::base::program;
use crate::machine::probe_process::COMMAND;
use crate::machine::probe_process::message::{Deliver, Message};
use crate::machine::probe_process::sample_channel::SampleChannel;

const MIN_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(20);
/// A child that is still there this long after its kill is stuck in the driver.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

/// What wakes the thread that waits for a child.
enum Input {
    Message(Message),
    /// The output of the child with this id has ended.
    EndOfOutput(u32),
    Stop,
}

/// Starts a child for one report, and kills it afterwards.
pub fn ask_once(library: Option<&Path>, timeout: Duration) -> NvmlReport {
    let (sender, inputs) = mpsc::channel();
    let mut child = match start_child(library, None, sender) {
        Ok(child) => child,
        Err(report) => return report,
    };

    let message = next_message(&mut child, &inputs, timeout, Instant::now());
    kill(&mut child);
    match message {
        Some(Message::Report(report)) => report,
        _ => failure_report("it gave no report"),
    }
}

#[derive(Clone, PartialEq)]
pub struct FollowerSettings {
    pub library: Option<PathBuf>,
    /// The time between two reports.
    pub interval: Duration,
    pub timeout: Duration,
}

/// Keeps a child running, and replaces one that fails. Dropping the follower lets go of the driver.
pub struct Follower {
    pub settings: FollowerSettings,
    sender: Sender<Input>,
    thread: Option<JoinHandle<ControlFlow<()>>>,
}

impl Follower {
    pub fn start(
        settings: FollowerSettings,
        deliver: Deliver,
        sample_channel: Arc<SampleChannel>,
    ) -> Self {
        let (sender, inputs) = mpsc::channel();
        let supervisor = Supervisor {
            settings: settings.clone(),
            sender: sender.clone(),
            inputs,
            deliver,
            sample_channel,
            retry_delays: retry_delays(),
        };
        let thread = thread::spawn(move || supervisor.run());
        Self {
            settings,
            sender,
            thread: Some(thread),
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        if self.sender.send(Input::Stop).is_ok()
            && let Some(thread) = self.thread.take()
        {
            // A panic of the thread has been reported already.
            let _ = thread.join();
        }
    }
}

/// The state of the follower's own thread. Its methods return `Break` once it has to stop.
struct Supervisor {
    settings: FollowerSettings,
    sender: Sender<Input>,
    inputs: Receiver<Input>,
    deliver: Deliver,
    sample_channel: Arc<SampleChannel>,
    retry_delays: ExponentialBackoff,
}

impl Supervisor {
    fn run(mut self) -> ControlFlow<()> {
        loop {
            let library = self.settings.library.as_deref();
            match start_child(library, Some(self.settings.interval), self.sender.clone()) {
                Ok(child) => self.supervise(child)?,
                Err(report) => {
                    (self.deliver)(Message::Report(report));
                    let delay = self.next_retry_delay();
                    self.wait(delay)?;
                }
            }
        }
    }

    /// Follows one child, and returns when the next may be started.
    fn supervise(&mut self, mut child: Child) -> ControlFlow<()> {
        self.sample_channel.connect(child.stdin.take());
        self.forward_messages(&mut child)?;

        let delay = self.next_retry_delay();
        self.wait(delay)?;
        // While a child is stuck in the driver, more children would only pile up behind it.
        while matches!(child.try_wait(), Ok(None)) {
            self.wait(delay)?;
        }
        ControlFlow::Continue(())
    }

    /// Passes the child's messages on until it fails, and then kills it.
    fn forward_messages(&mut self, child: &mut Child) -> ControlFlow<()> {
        let mut timeout = self.settings.timeout;
        let mut last_heard = Instant::now();
        loop {
            let Some(message) = next_message(child, &self.inputs, timeout, last_heard) else {
                kill(child);
                return ControlFlow::Break(());
            };

            match message {
                // Samples do not restart the timeout, since the reports may have stopped even so.
                Message::Samples(number, samples) => {
                    self.sample_channel.set_answer(number, samples)
                }
                Message::Report(report) if report.status != NvmlStatus::Answered => {
                    kill(child);
                    (self.deliver)(Message::Report(report));
                    return ControlFlow::Continue(());
                }
                message => {
                    last_heard = Instant::now();
                    (self.deliver)(message);
                    self.retry_delays = retry_delays();
                    timeout = self.settings.timeout + self.settings.interval;
                }
            }
        }
    }

    fn next_retry_delay(&mut self) -> Duration {
        self.retry_delays.next().unwrap_or(MAX_RETRY_DELAY)
    }

    /// Waits, and meanwhile discards the last messages of a dead child.
    fn wait(&self, delay: Duration) -> ControlFlow<()> {
        let deadline = Instant::now() + delay;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if let Ok(Input::Stop) = self.inputs.recv_timeout(left) {
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }
}

fn retry_delays() -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(MIN_RETRY_DELAY)
        .with_max_delay(MAX_RETRY_DELAY)
        .without_max_times()
        .build()
}

fn failure_report(reason: impl Into<String>) -> NvmlReport {
    let reason = reason.into();
    tracing::debug!("NVML has failed: {reason:?}");
    NvmlReport::empty(NvmlStatus::Failed(reason))
}

/// Starts a child whose messages go to `inputs`. The child ends when its standard input closes, so
/// it never outlives this process.
fn start_child(
    library: Option<&Path>,
    interval: Option<Duration>,
    inputs: Sender<Input>,
) -> Result<Child, NvmlReport> {
    let mut child = match child_command(library, interval).spawn() {
        Ok(child) => child,
        Err(error) => return Err(failure_report(format!("cannot start its process: {error}"))),
    };
    let id = child.id();
    tracing::debug!(?library, "started process {id} to ask NVML");

    let output = child.stdout.take();
    thread::spawn(move || {
        if let Some(output) = output {
            read_messages(output, &inputs);
        }
        inputs.send(Input::EndOfOutput(id))
    });
    Ok(child)
}

fn child_command(library: Option<&Path>, interval: Option<Duration>) -> Command {
    let mut command = program::own();
    command.arg(COMMAND).env_remove("DEVAGENT_NVML_LIBRARY");
    if let Some(library) = library {
        command.arg("--nvml-library").arg(library);
    }
    if let Some(interval) = interval {
        command.arg(format!("--every={}", interval.as_secs_f64()));
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

/// Passes a child's messages on until its output ends, or until nobody receives them.
fn read_messages(output: ChildStdout, inputs: &Sender<Input>) {
    for line in BufReader::new(output).split(b'\n') {
        let Ok(line) = line else { return };
        // The library may print lines of its own.
        let Ok(message) = serde_json::from_slice(&line) else {
            continue;
        };
        if inputs.send(Input::Message(message)).is_err() {
            return;
        }
    }
}

/// The child's next message, or a report of why there is none. The timeout counts from `since`.
/// `None` means that the thread has to stop.
fn next_message(
    child: &mut Child,
    inputs: &Receiver<Input>,
    timeout: Duration,
    since: Instant,
) -> Option<Message> {
    let reason = loop {
        match inputs.recv_timeout(timeout.saturating_sub(since.elapsed())) {
            Ok(Input::Message(message)) => return Some(message),
            Ok(Input::Stop) | Err(RecvTimeoutError::Disconnected) => return None,
            // The end of an earlier child says nothing about this one.
            Ok(Input::EndOfOutput(id)) if id != child.id() => {}
            Ok(Input::EndOfOutput(_)) => match kill(child) {
                Some(status) => break format!("its process ended ({status})"),
                None => break "its process ended".to_owned(),
            },
            Err(RecvTimeoutError::Timeout) => {
                break format!("no answer within {}", humantime::format_duration(timeout));
            }
        }
    };
    Some(Message::Report(failure_report(reason)))
}

/// Kills the child, and returns how it ended. `None` if it is stuck in the driver.
fn kill(child: &mut Child) -> Option<ExitStatus> {
    // The child may have ended by itself.
    let _ = child.kill();

    let deadline = Instant::now() + KILL_TIMEOUT;
    loop {
        match child.try_wait() {
            Ok(Some(status)) => return Some(status),
            Ok(None) if Instant::now() < deadline => thread::sleep(Duration::from_millis(1)),
            Ok(None) => return None,
            Err(error) => {
                tracing::debug!("cannot wait for process {}: {error}", child.id());
                return None;
            }
        }
    }
}
