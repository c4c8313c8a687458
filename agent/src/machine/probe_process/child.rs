//! The process that loads NVML. It prints one JSON message a line.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use devagent_catalog::PciAddress;
use devagent_catalog::nvidia::{NvmlEvents, NvmlLibrary, NvmlReport};
use rustix::process::{Signal, getpid, kill_process};

use crate::base::failure::Result;
use crate::base::sync::lock;
use crate::machine::probe_process::message::{Gaps, Message, RestRequest, SampleRequest, to_line};

/// Prints text on the standard output.
type Print = fn(&str) -> Result<()>;

/// The cards that the parent last said to leave alone.
static RESTING: Mutex<BTreeSet<PciAddress>> = Mutex::new(BTreeSet::new());

/// Reports once. With an `interval` it reports for ever, sends the driver's errors in between, and
/// sends samples on request.
pub fn run(library: Option<&Path>, interval: Option<Duration>, print: Print) -> Result<()> {
    let (sender, requests) = mpsc::sync_channel(1);
    let (rouse, rousings) = mpsc::sync_channel(1);
    thread::spawn(move || {
        read_requests(&sender, &rouse);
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

    let mut events = nvml.events();
    let reporter = Arc::new(Mutex::new(Reporter {
        nvml,
        print,
        gaps: Gaps::default(),
        sent_gaps: None,
    }));

    // A wait for events cannot be cut short, so the reports that are due at once have a thread.
    let shared = reporter.clone();
    thread::spawn(move || -> Result<()> {
        for () in rousings {
            lock(&shared).report(None)?;
        }
        Ok(())
    });

    loop {
        lock(&reporter).report(Some(&mut events))?;
        send_announcements_until(Instant::now() + interval, &mut events, print)?;
    }
}

struct Reporter {
    nvml: NvmlLibrary,
    print: Print,
    gaps: Gaps,
    sent_gaps: Option<Gaps>,
}

impl Reporter {
    /// With `events`, this first subscribes to the GPUs that are not watched yet.
    fn report(&mut self, events: Option<&mut NvmlEvents>) -> Result<()> {
        self.gaps.resting.clone_from(&lock(&RESTING));
        self.nvml.leave_alone(self.gaps.resting.clone());
        if let Some(events) = events {
            self.nvml.watch(events);
            self.gaps.xid_failures = events.failures();
        }

        send(self.print, &Message::Report(self.nvml.report()))?;
        if self.sent_gaps.as_ref() != Some(&self.gaps) {
            send(self.print, &Message::Gaps(self.gaps.clone()))?;
            self.sent_gaps = Some(self.gaps.clone());
        }
        Ok(())
    }
}

/// Passes the parent's requests on, and returns once the parent has gone. A request is dropped
/// while another of its kind is still waiting for its turn.
fn read_requests(samples: &SyncSender<SampleRequest>, rouse: &SyncSender<()>) {
    for line in io::stdin().lines() {
        // An error, like the end of the input, means that the parent has gone.
        let Ok(line) = line else { return };
        if let Ok(RestRequest { resting }) = serde_json::from_str(&line) {
            let earlier = std::mem::replace(&mut *lock(&RESTING), resting.clone());
            if !earlier.is_subset(&resting) {
                let _ = rouse.try_send(());
            }
        } else if let Ok(request) = serde_json::from_str(&line) {
            let _ = samples.try_send(request);
        }
    }
}

fn send_announcements_until(
    deadline: Instant,
    events: &mut NvmlEvents,
    print: Print,
) -> Result<()> {
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        if let Some(announcement) = events.wait(left.max(Duration::from_millis(1))) {
            send(print, &Message::Announcement(announcement))?;
        }
    }
    Ok(())
}

fn send(print: Print, message: &Message) -> Result<()> {
    // The first newline ends any line that the library has left unfinished.
    print(&format!("\n{}", to_line(message)))
}
