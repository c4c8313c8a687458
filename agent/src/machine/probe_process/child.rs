//! The process that loads NVML. It prints one JSON message a line.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};
use std::{io, thread};

use devagent_catalog::PciAddress;
use devagent_catalog::nvidia::{NvmlLibrary, NvmlReport};
use rustix::process::{Signal, getpid, kill_process};

use crate::base::failure::Result;
use crate::base::sync::lock;
use crate::machine::probe_process::message::{Message, RestRequest, SampleRequest, to_line};

/// Prints text on the standard output.
type Print = fn(&str) -> Result<()>;

/// The cards that the parent last said to leave alone.
static RESTING: Mutex<BTreeSet<PciAddress>> = Mutex::new(BTreeSet::new());

/// Reports once. With an `interval` it reports for ever, sends the driver's errors in between, and
/// sends samples on request.
pub fn run(library: Option<&Path>, interval: Option<Duration>, print: Print) -> Result<()> {
    let (sender, requests) = mpsc::sync_channel(1);
    thread::spawn(move || {
        read_requests(&sender);
        // A plain exit would run the library's own exit handlers, which can hang as well.
        kill_process(getpid(), Signal::KILL)
    });

    let mut nvml = match NvmlLibrary::load(library) {
        Ok(nvml) => nvml,
        Err(status) => return send(print, &Message::Report(NvmlReport::empty(status))),
    };
    let Some(interval) = interval else {
        return send(print, &Message::Report(nvml.report()));
    };

    let make_sampler = nvml.sampler();
    thread::spawn(move || -> Result<()> {
        let mut sampler = make_sampler();
        for request in requests {
            let samples = sampler.take(&request.cards);
            send(print, &Message::Samples(request.number, samples))?;
        }
        Ok(())
    });

    loop {
        nvml.leave_alone(lock(&RESTING).clone());
        nvml.watch();
        send(print, &Message::Report(nvml.report()))?;
        for warning in nvml.take_warnings() {
            send(print, &Message::Warning(warning))?;
        }
        send_faults_until(Instant::now() + interval, &mut nvml, print)?;
    }
}

/// Passes the parent's requests on, and returns once the parent has gone.
fn read_requests(sender: &SyncSender<SampleRequest>) {
    for line in io::stdin().lines() {
        // An error, like the end of the input, means that the parent has gone.
        let Ok(line) = line else { return };
        if let Ok(RestRequest { resting }) = serde_json::from_str(&line) {
            *lock(&RESTING) = resting;
            continue;
        }
        if let Ok(request) = serde_json::from_str(&line) {
            // The request is dropped while another is still waiting for its turn.
            let _ = sender.try_send(request);
        }
    }
}

fn send_faults_until(deadline: Instant, nvml: &mut NvmlLibrary, print: Print) -> Result<()> {
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        if let Some(announcement) = nvml.next_event(left.max(Duration::from_millis(1))) {
            send(print, &Message::Announcement(announcement))?;
        }
    }
    Ok(())
}

fn send(print: Print, message: &Message) -> Result<()> {
    // The first newline ends any line that the library has left unfinished.
    print(&format!("\n{}", to_line(message)))
}
