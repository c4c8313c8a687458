//! `leases`, `renew` and `release`.

use std::time::{Duration, SystemTime};

use clap::Args;

use crate::base::failure::Result;
use crate::base::time::parse_time;
use crate::cli::table::{self, Column, Fit};
use crate::cli::{terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::protocol::leases::{LeaseEntry, LeaseState, WaitEntry};

#[derive(Debug, Args)]
pub struct Leases {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Args)]
pub struct Release {
    /// The id of a lease or of a waiting request, as `leases` prints it
    lease: String,
}

#[derive(Debug, Args)]
pub struct Renew {
    /// The id of a lease, as `leases` prints it
    lease: String,
    /// End the lease this long from now
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    ttl: Duration,
}

impl Leases {
    pub fn execute(self, global: &Global) -> Result<()> {
        let list = Backend::for_leases(global, Purpose::Inspect, terminal::notify)?.leases()?;
        if self.json {
            return terminal::print_json(&list);
        }

        let mut text = if list.leases.is_empty() {
            "No leases.\n".to_owned()
        } else {
            lease_table(&list.leases)
        };
        for waiter in &list.waiting {
            text += &terminal::wrapped("waiting: ", 2, &describe_waiter(waiter));
        }
        terminal::print_styled(&text)
    }
}

impl Renew {
    pub fn execute(self, global: &Global) -> Result<()> {
        Backend::for_leases(global, Purpose::Inspect, terminal::notify)?
            .renew(&self.lease, self.ttl)
    }
}

impl Release {
    pub fn execute(self, global: &Global) -> Result<()> {
        Backend::for_leases(global, Purpose::Inspect, terminal::notify)?.release(&self.lease)
    }
}

fn lease_table(leases: &[LeaseEntry]) -> String {
    let mut columns = vec![
        Column::new("LEASE", Fit::Left, leases, |lease| Some(lease.id.clone())),
        Column::new("DEVICES", Fit::Cut, leases, |lease| Some(devices(lease))),
        Column::new("MODE", Fit::Left, leases, |lease| Some(mode(lease))),
        Column::new("MEMORY", Fit::Right, leases, |lease| {
            lease.memory_bytes.map(terminal::fine_size)
        }),
        Column::new("USER", Fit::Cut, leases, |lease| lease.user.clone()),
        Column::new("UID", Fit::Right, leases, |lease| Some(lease.uid)),
        Column::new("PID", Fit::Right, leases, |lease| lease.pid),
        Column::new("AGE", Fit::Right, leases, |lease| {
            Some(words::age(lease.since))
        }),
        Column::new("ENDS IN", Fit::Right, leases, time_left),
        Column::new("PARENT", Fit::Left, leases, |lease| lease.parent.clone()),
        Column::new("JOB", Fit::Cut, leases, |lease| {
            lease.job.clone().map(|job| job.0)
        }),
        Column::new("NOTE", Fit::Cut, leases, |lease| lease.note.clone()),
    ];
    columns.retain(|column| !column.is_empty());
    table::render(&columns, Some(terminal::width()))
}

fn devices(lease: &LeaseEntry) -> String {
    let names = lease.names.iter().map(String::as_str);
    let units = lease.devices.iter().map(|id| lease.units.get(id));
    words::held(names.zip(units))
}

fn mode(lease: &LeaseEntry) -> String {
    match lease.state {
        LeaseState::Held if lease.shared => "shared".to_owned(),
        LeaseState::Held => "exclusive".to_owned(),
        other => other.to_string(),
    }
}

/// `None` for a lease that has no time limit, or is past it.
fn time_left(lease: &LeaseEntry) -> Option<String> {
    let left = lease.expires?.duration_since(SystemTime::now()).ok()?;
    Some(terminal::duration(left))
}

/// `gpu:2 (alice, uid 1000, pid 77, for 5m)`
fn describe_waiter(waiter: &WaitEntry) -> String {
    let mut facts = Vec::new();
    if let Some(user) = &waiter.user {
        facts.push(user.clone());
    }
    facts.push(format!("uid {}", waiter.uid));
    if let Some(pid) = waiter.pid {
        facts.push(format!("pid {pid}"));
    }
    if let Some(job) = &waiter.job {
        facts.push(format!("job {}", job.0));
    }
    facts.push(format!("for {}", words::age(waiter.since)));
    if let Some(id) = &waiter.id {
        facts.push(format!("id {id}"));
    }
    format!("{} ({})", waiter.request, facts.join(", "))
}
