//! `leases` and `release`.

use std::time::SystemTime;

use clap::Args;

use super::words;
use crate::cli::Global;
use crate::desk::protocol::LeaseEntry;
use crate::door::Door;
use crate::failure::Result;
use crate::ledger::Role;
use crate::machine::Purpose;
use crate::table::{self, Column, Fit};
use crate::terminal;

#[derive(Debug, Args)]
pub struct Leases {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Args)]
pub struct Release {
    /// The lease's id, as `alloc` and `leases` print it
    lease: String,
}

fn age(since: SystemTime) -> String {
    terminal::span(since.elapsed().unwrap_or_default())
}

impl Leases {
    pub fn execute(self, global: &Global) -> Result<()> {
        let list = Door::lease(global, Purpose::Look)?.leases()?;
        if self.json {
            return terminal::print_json(&list);
        }
        let leases = &list.leases;
        let devices = |lease: &LeaseEntry| {
            Some(words::held(
                lease.names.iter().zip(&lease.devices).map(|(name, id)| (name.as_str(), lease.units.get(id))),
            ))
        };
        let mode = |lease: &LeaseEntry| match lease.state {
            Role::Held => Some(if lease.shared { "shared" } else { "exclusive" }.to_owned()),
            other => Some(other.to_string()),
        };
        let mut columns = vec![
            Column::new("LEASE", Fit::Left, leases, |lease| Some(lease.id.clone())),
            Column::new("DEVICES", Fit::Cut, leases, devices),
            Column::new("MODE", Fit::Left, leases, mode),
            Column::new("UID", Fit::Right, leases, |lease| Some(lease.uid)),
            Column::new("PID", Fit::Right, leases, |lease| lease.pid),
            Column::new("AGE", Fit::Right, leases, |lease| Some(age(lease.since))),
            Column::new("ENDS IN", Fit::Right, leases, |lease| {
                Some(terminal::span(lease.expires?.duration_since(SystemTime::now()).ok()?))
            }),
            Column::new("PARENT", Fit::Left, leases, |lease| lease.parent.clone()),
            Column::new("JOB", Fit::Cut, leases, |lease| lease.job.clone()),
        ];
        columns.retain(|column| !column.is_empty());
        let mut text = if leases.is_empty() {
            "No leases.\n".to_owned()
        } else {
            table::render(&columns, Some(terminal::width()))
        };
        for waiter in &list.waiting {
            text += &terminal::wrapped(
                "waiting: ",
                2,
                &format!("{} (uid {}, for {})", waiter.request, waiter.uid, age(waiter.since)),
            );
        }
        terminal::print_styled(&text)
    }
}

impl Release {
    pub fn execute(self, global: &Global) -> Result<()> {
        Door::lease(global, Purpose::Look)?.release(&self.lease)
    }
}
