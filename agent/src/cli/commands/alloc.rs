//! `alloc`: takes a lease, and prints the grant.

use std::num::NonZeroU32;
use std::time::Duration;

use clap::Args;
use devagent_catalog::text;
use devagent_exporters::shell_quote;

use crate::base::failure::Result;
use crate::base::process;
use crate::base::time::parse_time;
use crate::caller::scope::User;
use crate::cli::request::{self, RequestOptions, Requester};
use crate::cli::values::{parse_count, parse_format, user_of};
use crate::cli::{orphan, terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::protocol::leases::{Grant, LeaseRequest, RankPlan};

#[derive(Debug, Args)]
pub struct Alloc {
    /// KIND[:MODEL][:COUNT] as in gpu:2 or habana:hl205:4, or a device's name
    #[arg(required = true)]
    request: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the grant in an export's format, and the lease's id on stderr
    #[arg(long, conflicts_with = "json")]
    format: Option<String>,
    /// Take one lease for N ranks, each with the request, and print each rank's part
    #[arg(
        long,
        value_name = "N",
        value_parser = parse_count,
        conflicts_with_all = ["format", "local_size", "no_gang"]
    )]
    ranks: Option<NonZeroU32>,
    /// Say what would be granted, and hold nothing
    #[arg(long)]
    dry_run: bool,
    /// End the lease after this long
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    ttl: Option<Duration>,
    /// End the lease with this process
    #[arg(long)]
    pid: Option<u32>,
    #[command(flatten)]
    options: RequestOptions,
}

impl Alloc {
    pub fn execute(self, global: &Global) -> Result<()> {
        if let Some(pid) = self.pid {
            orphan::exit_with(pid)?;
        }
        let format = self.format.as_deref().map(parse_format).transpose()?;
        let purpose = if self.dry_run {
            Purpose::Inspect
        } else {
            Purpose::Use
        };
        let mut backend = Backend::for_leases(global, purpose, terminal::notify)?;

        let variables = process::own_environment();
        let config = backend.config(global, terminal::notify);
        let launcher = self.options.detect_launcher(&config, &variables)?;
        let requester = Requester {
            global,
            variables: &variables,
            launcher: &launcher,
            user: format.map_or(User::Caller, user_of),
            binds_cores: false,
        };
        let request = LeaseRequest {
            terms: self.request.clone(),
            dry_run: self.dry_run,
            ttl_seconds: self.ttl.map(|ttl| ttl.as_secs_f64()),
            pid: self.pid,
            ranks: self.ranks,
            format,
            ..LeaseRequest::default()
        };
        let grant = request::take(&mut backend, &requester, &self.options, request)?.grant;

        let delivered = self.deliver(&grant);
        if let Some(id) = &grant.lease {
            if delivered != Ok(true) {
                // Nobody has learnt of the lease, so nobody would release it.
                backend.release(id)?;
            } else if format.is_some() {
                terminal::raw_note(id);
            }
        }
        delivered?;
        Ok(())
    }

    /// Prints the grant, and returns whether there was a reader.
    fn deliver(&self, grant: &Grant) -> Result<bool> {
        let text = if let Some(output) = &grant.output {
            for warning in &output.warnings {
                terminal::warn(warning);
            }
            output.body.clone().into_text()
        } else if self.json {
            terminal::json(grant)?
        } else {
            describe(grant)
        };
        terminal::deliver(&text)
    }
}

fn describe(grant: &Grant) -> String {
    let lease = grant.lease.as_deref().unwrap_or("none: this is a dry run");
    let devices = grant
        .devices
        .iter()
        .map(|device| (device.name.as_str(), grant.units.get(&device.id)));

    let mut rows = vec![
        ("lease", Some(lease.to_owned())),
        ("devices", Some(words::held(devices))),
        ("reason", Some(grant.reason.clone())),
    ];
    if !grant.ranks.is_empty() {
        return words::rows(rows) + &describe_ranks(&grant.ranks);
    }

    rows.extend([
        ("cpus", grant.cpus.as_ref().map(ToString::to_string)),
        ("nodes", Some(grant.nodes.join(" "))),
    ]);
    for (name, value) in &grant.env {
        rows.push(("env", Some(format!("{name}={}", shell_quote(value)))));
    }
    words::rows(rows)
}

/// A line for each rank with its devices and CPUs, and then one for each of its variables.
fn describe_ranks(ranks: &[RankPlan]) -> String {
    let mut text = String::new();
    for (number, rank) in ranks.iter().enumerate() {
        let devices = rank
            .devices
            .iter()
            .map(|device| (device.name.as_str(), rank.units.get(&device.id)));
        let mut line = format!("rank {number:<3} {}", words::held(devices));
        if let Some(cpus) = &rank.cpus {
            line += &format!(" on CPUs {cpus}");
        }
        text += &format!("{}\n", text::printable(&line));

        for (name, value) in &rank.env {
            let assignment = format!("{name}={}", shell_quote(value));
            text += &format!("         {}\n", text::printable(&assignment));
        }
    }
    text
}
