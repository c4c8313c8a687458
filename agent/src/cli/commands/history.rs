//! `history`: what has happened on this node.

use std::collections::HashSet;
use std::fs;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use clap::Args;
use devagent_catalog::text;
use itertools::Itertools;

use crate::base::failure::{Code, Result, cannot};
use crate::base::time::parse_past;
use crate::cli::{terminal, words};
use crate::client::backend::{self, Backend};
use crate::client::job_parts::agent_state_dir;
use crate::config::global::Global;
use crate::history::log;
use crate::history::query::Reader;
use crate::machine::scanner::Purpose;
use crate::protocol::events::TRESPASS_PREFIX;
use crate::protocol::history::{
    Actor, HistoryList, HistoryQuery, HoldUsage, Record, RecordKind, stamp,
};
use crate::protocol::privacy::Viewer;

const TIME_FORMAT: &str = "%Y-%m-%d %H:%M:%S";
const JOULES_PER_WH: f64 = 3600.0;
const JOULES_PER_KWH: f64 = 1000.0 * JOULES_PER_WH;

#[derive(Debug, Args)]
pub struct History {
    /// Only these devices. One that is gone is found by its kind, name, id or PCI address
    #[arg(value_name = "SELECTOR")]
    selectors: Vec<String>,
    /// From this time on: 2h, 2026-12-24 or "2026-12-24 18:00"
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    since: Option<SystemTime>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    until: Option<SystemTime>,
    /// Only this user's, by name or uid
    #[arg(long)]
    user: Option<String>,
    /// Only this job's, or a pod's as NAMESPACE/NAME
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Only these events: held, released, fault, recovered, notice, cordoned, uncordoned,
    /// forgotten, tested, repair, trespass, idle, added, removed
    #[arg(
        long = "type",
        value_name = "TYPE[,TYPE]",
        value_delimiter = ',',
        value_parser = RecordKind::parse
    )]
    kinds: Vec<RecordKind>,
    /// Only the newest N events [default: 10000 each of holds, notices, faults and operators' acts]
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<usize>,
    /// Read this state folder, and ask no agent
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// A date is parsed here and not by the agent, which may be in another time zone.
pub(super) fn parse_moment(text: &str) -> Result<SystemTime> {
    parse_past(text, SystemTime::now()).map_err(|error| Code::Usage.because(error))
}

impl History {
    pub fn execute(self, global: &Global) -> Result<()> {
        if let (Some(since), Some(until)) = (self.since, self.until)
            && since > until
        {
            return Err(Code::Usage.because("--since is later than --until"));
        }

        let list = match &self.state_dir {
            Some(state_dir) => search_named_folder(global, &self.query(), state_dir)?,
            None => ask_agent(global, &self.query())?,
        };

        for warning in &list.warnings {
            terminal::warn(warning);
        }
        let is_cut_as_asked = self.limit == Some(list.events.len());
        if list.truncated && !is_cut_as_asked {
            note_omitted_events(&list);
        }

        if self.json {
            terminal::print_json(&list)
        } else {
            terminal::print(&render(&list.events))
        }
    }

    fn query(&self) -> HistoryQuery {
        HistoryQuery {
            select: non_empty(self.selectors.join(",")),
            since: self.since.map(stamp),
            until: self.until.map(stamp),
            user: self.user.clone(),
            job: self
                .job
                .as_ref()
                .map(|job| job.trim_start_matches("slurm:").to_owned()),
            types: non_empty(self.kinds.iter().join(",")),
            limit: self.limit,
        }
    }
}

fn non_empty(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

/// If the agent cannot answer, its state folder is read instead.
pub(super) fn ask_agent(global: &Global, query: &HistoryQuery) -> Result<HistoryList> {
    let fallback = agent_state_dir(global);
    let answer = backend::need_agent(global, "history").and_then(|agent| agent.history(query));

    if let Err(failure) = &answer
        && failure.code == Code::Failed
        && let Some(state_dir) = fallback
    {
        terminal::note(format_args!(
            "{failure}; reading {} instead",
            state_dir.display()
        ));
        return search_folder(global, query, &state_dir);
    }
    answer
}

/// Searches the folder that `--state-dir` names, which may not be a state folder at all.
fn search_named_folder(
    global: &Global,
    query: &HistoryQuery,
    state_dir: &Path,
) -> Result<HistoryList> {
    fs::read_dir(state_dir).map_err(cannot("read", state_dir))?;
    if !log::folder_in(state_dir).exists() {
        terminal::warn(format_args!(
            "{} has no folder named history; is it a state folder?",
            state_dir.display()
        ));
    }

    search_folder(global, query, state_dir)
}

fn search_folder(global: &Global, query: &HistoryQuery, state_dir: &Path) -> Result<HistoryList> {
    let (_, inventory) = Backend::for_reading(global, Purpose::List, drop)?;
    let reader = Reader::new(log::folder_in(state_dir));
    reader.search(query, &inventory, Viewer::Everything, &|| false)
}

fn note_omitted_events(list: &HistoryList) {
    let option = match list.omitted_until {
        Some(time) => format!("--until {}", stamp(time)),
        // An older agent does not say up to when it has left events out.
        None => "--until".to_owned(),
    };
    terminal::note(format_args!(
        "some older events are left out; {option} reaches them"
    ));
}

/// A terminal gets lines that fit its width, and `grep` gets one line for each event.
pub(super) fn render(events: &[Record]) -> String {
    if events.is_empty() {
        return "No events.\n".to_owned();
    }

    let is_terminal = io::stdout().is_terminal();
    let reused = reused_names(events);
    let mut output = String::new();
    for event in events {
        let time = terminal::local_time(event.time, TIME_FORMAT);
        let head = format!("{time}  {:10}  ", event.kind.to_string());

        let mut body = describe_devices(event, &reused);
        let details = details(event).join("; ");
        if !details.is_empty() {
            body += &format!(": {details}");
        }

        if is_terminal {
            output += &terminal::wrapped(&head, head.len(), &body);
        } else {
            output += &format!("{head}{}\n", text::printable(&body));
        }
    }
    output
}

/// The names that have meant several devices, as happens once a card is gone and the others move
/// up.
fn reused_names(events: &[Record]) -> HashSet<&String> {
    events
        .iter()
        .flat_map(|event| event.names.iter().zip(&event.devices))
        .unique()
        .map(|(name, _)| name)
        .duplicates()
        .collect()
}

/// The devices' names, followed by the ids of those whose names are ambiguous.
fn describe_devices(event: &Record, reused: &HashSet<&String>) -> String {
    let names = text::folded(event.names.iter().map(String::as_str));
    let ids = event
        .names
        .iter()
        .zip(&event.devices)
        .filter(|(name, _)| reused.contains(name))
        .map(|(_, id)| id)
        .join(", ");

    if ids.is_empty() {
        names
    } else {
        format!("{names} ({ids})")
    }
}

fn details(event: &Record) -> Vec<String> {
    let holders = event.holders.iter().map(words::holder_in_full).join(", ");

    let mut details = Vec::new();
    match event.kind {
        RecordKind::Held => {
            details.push(holders);
            if let Some(request) = &event.reason {
                details.push(format!("for {request}"));
            }
        }
        RecordKind::Released => {
            details.push(holders);
            if let (Some(cause), Some(usage)) = (event.cause, &event.usage) {
                details.push(format!("{cause} after {}", describe_usage(usage)));
            }
        }
        RecordKind::Trespass => {
            if let Some(reason) = &event.reason {
                details.push(reason.trim_start_matches(TRESPASS_PREFIX).to_owned());
            }
        }
        _ => {
            if let Some(reason) = &event.reason {
                details.push(with_code(reason, event));
            }
            if let Some(serial) = &event.serial {
                details.push(format!("serial {serial}"));
            }
            if let Some(actor) = &event.by {
                details.push(describe_actor(actor));
            }
            if !holders.is_empty() {
                details.push(format!("held by {holders}"));
            }
        }
    }
    details
}

/// The reason of a fault or a notice, with what the record has of its code and its remedy.
fn with_code(reason: &str, event: &Record) -> String {
    match (&event.code, event.remedy) {
        (Some(code), Some(remedy)) => format!("{reason} {}", words::code_and_remedy(code, remedy)),
        (Some(code), None) => format!("{reason} ({code})"),
        (None, _) => reason.to_owned(),
    }
}

/// `by root`, or `by alice as root` for someone who has used `sudo`.
fn describe_actor(actor: &Actor) -> String {
    let user = match &actor.user {
        Some(user) => user.clone(),
        None => format!("uid {}", actor.uid),
    };

    match &actor.login {
        Some(login) => format!("by {login} as {user}"),
        None => format!("by {user}"),
    }
}

/// `2h 5m, 87% busy, peak 40 GiB, 1.20 kWh`
fn describe_usage(usage: &HoldUsage) -> String {
    let duration = Duration::try_from_secs_f64(usage.seconds).unwrap_or_default();

    let mut parts = vec![terminal::duration(duration)];
    if let Some(busy) = usage.mean_busy {
        parts.push(format!("{} busy", terminal::percent(busy)));
    }
    if let Some(bytes) = usage.peak_memory_bytes {
        parts.push(format!("peak {}", terminal::fine_size(bytes)));
    }
    if let Some(joules) = usage.energy_joules {
        parts.push(describe_energy(joules));
    }
    if usage.nested {
        parts.push("counted in the hold around it".to_owned());
    }
    parts.join(", ")
}

pub(super) fn describe_energy(joules: f64) -> String {
    if joules < JOULES_PER_KWH {
        format!("{:.1} Wh", joules / JOULES_PER_WH)
    } else {
        format!("{:.2} kWh", joules / JOULES_PER_KWH)
    }
}
