//! `alloc`: takes a lease, and prints the grant.

use std::time::Duration;

use clap::Args;
use devagent_exporters::shell_quote;

use crate::base::failure::Result;
use crate::base::process;
use crate::base::time::parse_time;
use crate::caller::scope::User;
use crate::cli::request::{Setting, Terms};
use crate::cli::values::{parse_format, user_of};
use crate::cli::{terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::protocol::leases::{Grant, LeaseRequest};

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
    terms: Terms,
}

impl Alloc {
    pub fn execute(self, global: &Global) -> Result<()> {
        let format = self.format.as_deref().map(parse_format).transpose()?;
        let mut backend =
            Backend::for_leases(global, if self.dry_run { Purpose::Look } else { Purpose::Use }, terminal::notify)?;
        let variables = process::own_environment();
        let launcher = self.terms.launcher(&backend.config(global, terminal::notify), &variables)?;
        let setting = Setting {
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
            format,
            ..LeaseRequest::default()
        };
        let grant = self.terms.take(&mut backend, &setting, request)?.grant;
        let delivered = self.text(&grant).and_then(|text| terminal::deliver(&text));
        match &grant.lease {
            // Nobody has learnt of the lease, so nobody would release it.
            Some(id) if delivered != Ok(true) => backend.release(id)?,
            Some(id) if format.is_some() => terminal::raw_note(id),
            _ => {}
        }
        delivered.map(drop)
    }

    fn text(&self, grant: &Grant) -> Result<String> {
        if let Some(output) = &grant.output {
            output.warnings.iter().for_each(terminal::warn);
            return Ok(output.body.clone().into_text());
        }
        if self.json {
            return terminal::json(grant);
        }
        let mut rows = vec![
            ("lease", Some(grant.lease.clone().unwrap_or_else(|| "none: this is a dry run".to_owned()))),
            (
                "devices",
                Some(words::held(
                    grant.devices.iter().map(|device| (device.name.as_str(), grant.units.get(&device.id))),
                )),
            ),
            ("reason", Some(grant.reason.clone())),
            ("cpus", grant.cpus.as_ref().map(ToString::to_string)),
            ("nodes", Some(grant.nodes.join(" "))),
        ];
        rows.extend(grant.env.iter().map(|(name, value)| ("env", Some(format!("{name}={}", shell_quote(value))))));
        Ok(words::rows(rows))
    }
}
