//! `ticket`: one archive with the evidence that a vendor asks for. It names no user and no user's
//! program, so each part takes only the facts that are known to be free of those.

mod summary;
mod vendor;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::Args;
use devagent_catalog::{Device, Inventory, Root, Selector, snapshot};
use itertools::Itertools;

use self::summary::Summary;
use crate::base::failure::{Result, cannot};
use crate::base::files::{self, Durability};
use crate::base::time::parse_time;
use crate::cli::commands::history;
use crate::cli::terminal;
use crate::cli::values::open_machine;
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::host::Machine;
use crate::machine::kernel_log::kept::{self, KeptLine};
use crate::machine::kernel_log::{KernelLog, LogState, Position};
use crate::machine::scanner::{Purpose, scan_once};
use crate::protocol::history::{HistoryQuery, Record, RecordKind};

/// The events that are about the card, and not about its users.
const EVENTS: &[RecordKind] = &[
    RecordKind::Fault,
    RecordKind::Recovered,
    RecordKind::Notice,
    RecordKind::Tested,
    RecordKind::Repair,
    RecordKind::Forgotten,
    RecordKind::Added,
    RecordKind::Removed,
];

#[derive(Debug, Args)]
pub struct Ticket {
    /// A name, an id, a UUID or a PCI address
    device: String,
    /// The .tar.gz to write
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Add the vendor's own report, which may name users and their programs, and give it this long
    /// [default: 5m]
    #[arg(
        long,
        value_name = "TIME",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "5m",
        value_parser = parse_time
    )]
    vendor_report: Option<Duration>,
}

/// A file's name and its content.
type File = (String, Vec<u8>);

impl Ticket {
    pub fn execute(self, global: &Global) -> Result<()> {
        let (_, inventory) = Backend::for_reading(global, Purpose::List, terminal::notify)?;
        let device = Selector::one(&self.device, &inventory)?;
        let machine = open_machine(global)?;

        // A node with a dead card may fail in any of these, and the rest is still worth sending.
        let mut gaps = Vec::new();
        let events = events(global, device, &mut gaps);
        let lines = kernel_lines(global, &machine.root, device, &inventory, &mut gaps);
        let mut files = Vec::new();
        match self.snapshot(global, &machine, &inventory) {
            Ok(archive) => files.push(("snapshot.tar.gz".to_owned(), archive)),
            Err(failure) => gaps.push(format!("the snapshot: {failure}")),
        }
        if let Some(timeout) = self.vendor_report {
            files.extend(vendor::report(device, timeout, &mut gaps));
        }

        let now = SystemTime::now();
        let summary = Summary::new(device, &inventory, now);
        let text = summary.render(&history::render(&events), &lines, &gaps);
        let json = serde_json::json!({"schema": 1, "device": summary, "events": events});
        files.insert(0, ("summary.txt".to_owned(), text.into_bytes()));
        files.insert(1, ("ticket.json".to_owned(), terminal::json(&json)?.into()));
        self.write(device, files, now)?;

        for gap in &gaps {
            terminal::warn(format_args!("the ticket lacks {gap}"));
        }
        terminal::note(format_args!(
            "saved the ticket of {} as {}; its summary.txt says what is in it",
            device.name,
            self.output.display()
        ));
        Ok(())
    }

    fn snapshot(&self, global: &Global, machine: &Machine, known: &Inventory) -> Result<Vec<u8>> {
        let config = global.config_file().load()?;
        let (_, probe_report) = scan_once(machine, &config, Purpose::Inspect)?;
        let mut tree = snapshot::capture(&machine.root, probe_report.as_ref(), known, &[]);
        snapshot::remove_processes(&mut tree);
        snapshot::pack(&tree).map_err(cannot("pack", &self.output))
    }

    fn write(&self, device: &Device, mut files: Vec<File>, now: SystemTime) -> Result<()> {
        for (name, _) in &mut files {
            *name = format!("ticket-{}/{name}", device.id);
        }
        let time = now.duration_since(SystemTime::UNIX_EPOCH);
        let archive = snapshot::pack_files(&files, time.unwrap_or_default().as_secs())
            .map_err(cannot("pack", &self.output))?;
        files::replace(&self.output, &archive, 0o600, Durability::Power)
    }
}

/// What has happened to the card. The slot's earlier cards are left out.
fn events(global: &Global, device: &Device, gaps: &mut Vec<String>) -> Vec<Record> {
    let query = HistoryQuery {
        select: Some(device.id.to_string()),
        types: Some(EVENTS.iter().join(",")),
        ..HistoryQuery::default()
    };
    let mut events = match history::ask_agent(global, &query) {
        Ok(list) => list.events,
        Err(failure) => {
            gaps.push(format!("the history: {failure}"));
            return Vec::new();
        }
    };

    events.retain(|event| {
        event.serial.is_none() || device.serial.is_none() || event.serial == device.serial
    });
    for event in &mut events {
        event.holders.clear();
        event.by = None;
    }
    events
}

/// The lines that the agent has kept, and those that the kernel still has.
fn kernel_lines(
    global: &Global,
    root: &Root,
    device: &Device,
    inventory: &Inventory,
    gaps: &mut Vec<String>,
) -> Vec<KeptLine> {
    let mut lines = Vec::new();
    if let Some(state_dir) = global.agent_state_dir() {
        match kept::load(&state_dir) {
            Ok(kept) => lines = kept,
            Err(failure) => gaps.push(format!("the kernel's earlier lines: {failure}")),
        }
    }

    if let Some(news) = KernelLog::follow(root, Position::Unread, || {}).take_news() {
        if let LogState::Failed(why) = news.state {
            gaps.push(format!("the kernel's present log: {why}"));
        }
        lines.extend(news.logged.iter().filter_map(KeptLine::of));
    }

    lines
        .into_iter()
        .filter(|line| line.subject.devices(inventory).contains(&device))
        .unique_by(|line| line.text.clone())
        .sorted_by_key(|line| line.time)
        .collect()
}
