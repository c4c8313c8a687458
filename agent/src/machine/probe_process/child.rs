//! The process that loads NVML. It prints one JSON message a line.

use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

use devagent_catalog::nvidia::NvmlLibrary;
use devagent_catalog::nvidia::NvmlReport;
use rustix::process::{Signal, getpid, kill_process};

use crate::base::failure::Result;
use crate::machine::probe_process::message::{Message, SampleRequest, line_of};

/// Reports once or, with an `interval`, for ever, with the driver's errors in between and samples on request.
pub fn run(library: Option<&Path>, interval: Option<Duration>, write: fn(&str) -> Result<()>) -> Result<()> {
    let (sender, requests) = mpsc::sync_channel::<SampleRequest>(1);
    thread::spawn(move || {
        // An error, like the end, means that the parent has gone.
        for request in io::stdin().lines().map_while(io::Result::ok).filter_map(|line| serde_json::from_str(&line).ok())
        {
            let _ = sender.try_send(request); // The last request is stuck in the driver.
        }
        // A plain exit would run the library's own exit handlers, which can hang as well.
        kill_process(getpid(), Signal::KILL)
    });
    let send = move |message: Message| write(&format!("\n{}", line_of(&message)));
    let mut nvml = match NvmlLibrary::load(library) {
        Ok(nvml) => nvml,
        Err(status) => return send(Message::Report(NvmlReport::empty(status))),
    };
    let Some(interval) = interval else { return send(Message::Report(nvml.report())) };
    let sampler = nvml.sampler();
    thread::spawn(move || {
        let mut sampler = sampler();
        requests.iter().try_for_each(|request| send(Message::Samples(request.number, sampler.take(&request.cards))))
    });
    loop {
        nvml.watch();
        send(Message::Report(nvml.report()))?;
        let due = Instant::now() + interval;
        while let Some(left) = due.checked_duration_since(Instant::now()) {
            if let Some(fault) = nvml.next_event(left.max(Duration::from_millis(1))) {
                send(Message::Fault(fault))?;
            }
        }
    }
}
