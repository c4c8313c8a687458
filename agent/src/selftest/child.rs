//! The process that loads a vendor's library for a test. It reads and prints one JSON message a
//! line.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

use devagent_catalog::{BuiltInTest, Device, Figures, TestLevel, TestRun, Tested};
use rustix::process::{Signal, getpid, kill_process};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::failure::{Code, Result};
use crate::confine::affinity;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// The first message to the child. The devices are of one family.
#[derive(Serialize, Deserialize)]
pub(super) struct Opening {
    pub devices: Vec<Device>,
    pub library: Option<PathBuf>,
}

/// Each later message. The devices are given by their places in the opening.
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub test: BuiltInTest,
    pub level: TestLevel,
    pub device: usize,
    pub peer: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Progress(f64),
    /// Ends the opening, or an order.
    Done(Tested),
}

/// Prints text on the standard output.
type Print = fn(&str) -> Result<()>;

/// Carries out orders until the standard input closes.
pub fn run(print: Print) -> Result<()> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        for line in io::stdin().lines().map_while(io::Result::ok) {
            // The other thread has ended only if the process is about to.
            let _ = sender.send(line);
        }
        // A plain exit would run the library's own exit handlers, which can hang.
        kill_process(getpid(), Signal::KILL)
    });

    let Opening { devices, library } = parse(&lines.recv().unwrap_or_default())?;
    let Some(first) = devices.first() else {
        return Err(Code::Usage.because("there is no device to test"));
    };
    // The memory that the test then takes is near the device too.
    if let Some(cpus) = &first.cpus
        && let Err(error) = affinity::run_on(cpus)
    {
        tracing::debug!("cannot run near {}: {error}", first.name);
    }

    let tester = match first.family.open_for_tests(&devices, library.as_deref()) {
        Ok(tester) => tester,
        Err(error) => return send(print, &Answer::Done(Err(error))),
    };
    send(print, &Answer::Done(Ok(Figures::new())))?;

    let last_sent = Cell::new(Instant::now());
    let progress = |share: f64| {
        if last_sent.get().elapsed() >= PROGRESS_INTERVAL {
            last_sent.set(Instant::now());
            // The answer at the end meets the same error.
            let _ = send(print, &Answer::Progress(share));
        }
    };
    for line in lines {
        let order: Order = parse(&line)?;
        let run = TestRun {
            level: order.level,
            progress: &progress,
        };
        let tested = tester.run(order.test, order.device, order.peer, &run);
        send(print, &Answer::Done(tested))?;
    }
    Ok(())
}

fn parse<T: DeserializeOwned>(line: &str) -> Result<T> {
    serde_json::from_str(line).map_err(|error| Code::Usage.because(error))
}

/// The message starts a new line, since the library may have printed half of one.
fn send(print: Print, answer: &Answer) -> Result<()> {
    let json = serde_json::to_string(answer).map_err(|error| Code::Failed.because(error))?;
    print(&format!("\n{json}\n"))
}
