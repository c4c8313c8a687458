//! `run --summary`: stays as the command's parent, and prints its report when it has ended. The
//! report goes to stderr, since stdout is the command's.

use std::process::{Command, ExitCode, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use devagent_catalog::{Holder, HolderKind};

use crate::base::failure::{Code, Result};
use crate::base::time::Moment;
use crate::base::{process, users};
use crate::cli::commands::job::{self, view};
use crate::cli::commands::run::parent::{self, Parent};
use crate::cli::terminal;
use crate::client::backend;
use crate::client::watcher::OwnWatch;
use crate::config::global::Global;
use crate::history::chronicle::{Chronicle, Saved};
use crate::history::report::{self, Report};
use crate::protocol::events::{Event, LeaseFacts};
use crate::protocol::leases::Grant;

/// How often the devices are read where no agent does that.
const OWN_INTERVAL: Duration = Duration::from_secs(1);

/// Fails only if the command cannot be started. A report that cannot be made changes no exit status.
pub(super) fn run(
    global: &Global,
    grant: Option<&Grant>,
    command: &mut Command,
) -> io::Result<ExitCode> {
    let parent = Parent::start(command)?;
    let lease = grant.and_then(|grant| grant.lease.as_deref());

    let (status, report) = match (grant, lease, backend::find_agent(global)) {
        (Some(grant), Some(lease), Ok(None)) => {
            watch_without_agent(global, facts(grant, lease), parent)
        }
        _ => (parent.wait(), job::report_of(global, lease)),
    };

    match report {
        Ok(mut report) => {
            report.running &= !report.is_of_lease;
            let text = view::render(&report);
            terminal::raw_note(anstream::adapter::strip_str(&text).to_string().trim_end());
        }
        Err(failure) => terminal::warn(format_args!("there is no summary: {failure}")),
    }
    Ok(parent::end_like(status?))
}

fn facts(grant: &Grant, lease: &str) -> LeaseFacts {
    let uid = process::own_uid();
    let mut holder = Holder::new(HolderKind::Lease, lease.to_owned());
    holder.uid = Some(uid);
    holder.user = users::name(uid);
    holder.command = process::program(std::process::id());
    LeaseFacts {
        holder,
        devices: grant
            .devices
            .iter()
            .map(|device| device.id.clone())
            .collect(),
        request: String::new(),
        is_reservation: false,
        parent: None,
        scheduler: None,
    }
}

fn watch_without_agent(
    global: &Global,
    lease: LeaseFacts,
    parent: Parent,
) -> (io::Result<ExitStatus>, Result<Report>) {
    let (ended, end) = mpsc::channel();
    thread::scope(|scope| {
        let sampler = scope.spawn(move || sample_until(global, lease, &end));
        let status = parent.wait();
        // The sampler has ended already if it has failed.
        let _ = ended.send(Moment::now());

        let report = sampler.join();
        (
            status,
            report.unwrap_or_else(|_| Err(Code::Failed.because("the readings have failed"))),
        )
    })
}

/// Records one lease as an agent would, until the time of its end comes through the channel.
fn sample_until(global: &Global, lease: LeaseFacts, end: &Receiver<Moment>) -> Result<Report> {
    let id = lease.holder.id.clone();
    let (mut chronicle, _) = Chronicle::new(Saved::default(), String::new(), Moment::now());
    chronicle.on_event(Event::LeaseBegan(lease), Moment::now());

    // What the scan has to say, the request has said already.
    let mut watch = OwnWatch::start(global, drop)?;
    let ended = loop {
        let (inventory, mut interval) = watch.take_round();
        interval.period = OWN_INTERVAL;
        let devices = Event::DevicesChanged {
            inventory: Arc::new(inventory),
            is_settling: false,
        };
        chronicle.on_event(devices, Moment::now());
        chronicle.on_event(Event::Sampled(interval), Moment::now());

        match end.recv_timeout(OWN_INTERVAL) {
            Ok(ended) => break ended,
            Err(RecvTimeoutError::Disconnected) => break Moment::now(),
            Err(RecvTimeoutError::Timeout) => {}
        }
    };

    report::join(&id, chronicle.running_parts(Some(&id), ended), None)
        .ok_or_else(|| Code::Failed.because("the lease has no device"))
}
