//! NVML runs in a child process with a deadline, so that a hang or a crash in it costs only its own facts.

pub mod child;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use devagent_catalog::probes::nvml::{NvmlReport, NvmlStatus, XidEvent};
use serde::{Deserialize, Serialize};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(20);

/// One line of the child's output.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Message {
    Report(NvmlReport),
    Xid(XidEvent),
}

enum Input {
    Message(Message),
    /// The output of the child with this id has ended.
    End(u32),
    Stop,
}

fn failed(why: impl Into<String>) -> NvmlReport {
    NvmlReport::empty(NvmlStatus::Failed(why.into()))
}

/// Starts a child whose messages go to `inputs`. It ends when its standard input closes, so it never outlives us.
fn start(library: Option<&Path>, interval: Option<Duration>, inputs: Sender<Input>) -> Result<Child, NvmlReport> {
    let mut command = Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut command, "devagent")
        .arg("internal-nvml")
        .env_remove("DEVAGENT_NVML_LIBRARY");
    if let Some(library) = library {
        command.arg("--nvml-library").arg(library);
    }
    command.args(interval.map(|interval| format!("--every={}", interval.as_secs_f64())));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| failed(format!("cannot start its process: {error}")))?;
    let (output, id) = (child.stdout.take(), child.id());
    thread::spawn(move || {
        // The library may print too.
        let lines = output.into_iter().flat_map(|output| BufReader::new(output).split(b'\n')).map_while(Result::ok);
        let messages = lines.filter_map(|line| serde_json::from_slice(&line).ok()).map(Input::Message);
        messages.chain([Input::End(id)]).try_for_each(|input| inputs.send(input))
    });
    Ok(child)
}

/// The child's next message, or a report of why there is none. `None` once told to stop.
fn next(child: &mut Child, inputs: &Receiver<Input>, timeout: Duration) -> Option<Message> {
    loop {
        return Some(match inputs.recv_timeout(timeout) {
            Ok(Input::Message(message)) => message,
            Ok(Input::End(id)) if id != child.id() => continue,
            Ok(Input::End(_)) => {
                let status = end(child).map(|status| format!(" ({status})")).unwrap_or_default();
                Message::Report(failed(format!("its process ended{status}")))
            }
            Err(RecvTimeoutError::Timeout) => {
                Message::Report(failed(format!("no answer within {}", humantime::format_duration(timeout))))
            }
            Ok(Input::Stop) | Err(RecvTimeoutError::Disconnected) => return None,
        });
    }
}

/// Kills the child. `None` if it is stuck in the driver.
fn end(child: &mut Child) -> Option<std::process::ExitStatus> {
    child.kill().unwrap_or_default();
    let deadline = Instant::now() + Duration::from_secs(1);
    loop {
        match child.try_wait() {
            Ok(None) if Instant::now() < deadline => thread::sleep(Duration::from_millis(1)),
            status => return status.ok().flatten(),
        }
    }
}

pub fn ask_once(library: Option<&Path>, timeout: Duration) -> NvmlReport {
    let (sender, inputs) = mpsc::channel();
    let ask = |mut child: Child| {
        let message = next(&mut child, &inputs, timeout);
        end(&mut child);
        if let Some(Message::Report(report)) = message { report } else { failed("it gave no report") }
    };
    start(library, None, sender).map_or_else(|report| report, ask)
}

/// Keeps a child running, and replaces one that fails. Dropping it lets go of the driver.
pub struct Follower {
    stop: Sender<Input>,
    thread: Option<JoinHandle<Option<()>>>,
}

impl Follower {
    pub fn start(
        library: Option<PathBuf>,
        interval: Duration,
        timeout: Duration,
        deliver: impl Fn(Message) + Send + 'static,
    ) -> Self {
        let (stop, inputs) = mpsc::channel();
        let sender = stop.clone();
        let follow = move || {
            let mut retry = FIRST_RETRY;
            loop {
                let mut child = start(library.as_deref(), Some(interval), sender.clone())
                    .map_err(|report| deliver(Message::Report(report)))
                    .ok();
                let mut patience = timeout;
                while let Some(running) = &mut child {
                    let message = next(running, &inputs, patience);
                    let is_well = match &message {
                        Some(Message::Report(report)) => report.status == NvmlStatus::Answered,
                        other => other.is_some(),
                    };
                    if !is_well {
                        end(running);
                        deliver(message?);
                        break;
                    }
                    deliver(message?);
                    (retry, patience) = (FIRST_RETRY, timeout + interval);
                }
                // A child that is stuck in the driver gets no successors to pile up behind it.
                let mut resume = Instant::now() + retry;
                while Instant::now() < resume {
                    if let Ok(Input::Stop) = inputs.recv_timeout(resume.saturating_duration_since(Instant::now())) {
                        return None;
                    }
                    if child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None))) {
                        resume = Instant::now() + retry;
                    }
                }
                retry = LAST_RETRY.min(retry * 2);
            }
        };
        Self { stop, thread: Some(thread::spawn(follow)) }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.stop.send(Input::Stop).unwrap_or_default();
        self.thread.take().map(JoinHandle::join);
    }
}
