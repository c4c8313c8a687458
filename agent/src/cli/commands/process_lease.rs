//! `internal-lease`: takes a lease for a process that is already running, as the Python package
//! does. It reads one line of that process's [`Observations`], and prints the grant with every
//! variable that the process is to change.

use std::io;
use std::time::Duration;

use clap::Args;
use devagent_catalog::{Environment, Inventory, Preferences, Request};
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::process::{self, Variables};
use crate::base::time::parse_time;
use crate::caller::runtime::{Observations, Runtime};
use crate::caller::scope::{Leased, Scope, User};
use crate::cli::request::{self, Allocation, RequestOptions, Requester};
use crate::cli::{orphan, terminal};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::protocol::leases::{Grant, LEASE_VARIABLE, LeaseRequest};

#[derive(Debug, Args)]
pub struct ProcessLease {
    request: Vec<String>,
    /// Print a failure as JSON too
    #[arg(long)]
    json: bool,
    #[arg(long)]
    pid: u32,
    #[arg(long, value_parser = parse_time)]
    ttl: Option<Duration>,
    #[command(flatten)]
    options: RequestOptions,
}

/// A runtime that has started, and the variables that leave a process what it sees.
struct Started<'a> {
    runtime: Runtime<'a>,
    environment: Environment,
}

impl ProcessLease {
    pub fn execute(self, global: &Global) -> Result<()> {
        orphan::exit_with(self.pid)?;
        let observations = read_observations()?;
        let mut backend = Backend::for_leases(global, Purpose::Use, terminal::notify)?;
        let inherited = process::own_environment();

        // Most processes show no sign of a runtime, and are spared the inventory.
        let inventory;
        let mut started = Vec::new();
        if !observations.sightings.is_empty() || !observations.cuda.is_empty() {
            inventory = backend.devices_for(&self.request)?;
            started = self.find_runtimes(global, &inventory, &observations, &inherited)?;
        }

        let allocation = self.take(global, &mut backend, &started, inherited.clone())?;
        let lease = allocation.grant.lease.clone();
        let delivered = deliver(global, allocation, &started, &inherited);
        if delivered != Ok(true)
            && let Some(id) = lease
        {
            // Nobody has learnt of the lease, so nobody would release it.
            backend.release(&id)?;
        }
        delivered?;
        Ok(())
    }

    /// The runtimes that have started for the families that the request could be given.
    fn find_runtimes<'a>(
        &self,
        global: &Global,
        inventory: &'a Inventory,
        observations: &Observations,
        inherited: &Variables,
    ) -> Result<Vec<Started<'a>>> {
        let request = Request::parse(&self.request, inventory)?;
        let families = inventory
            .devices
            .iter()
            .filter(|device| {
                let mut terms = request.terms().iter();
                terms.any(|term| term.selector.matches(device))
            })
            .map(|device| device.family)
            .unique();

        let mut started = Vec::new();
        for family in families {
            let Some(runtime) = observations.runtime(family, inventory, inherited, |variables| {
                scope_under(global, inventory, variables).within
            }) else {
                continue;
            };

            let scope = scope_under(global, inventory, inherited);
            runtime.check_scope(&scope.within)?;
            let preferences =
                Preferences::of_caller(inventory, &|name| inherited.get(name).cloned());
            started.push(Started {
                environment: runtime.environment(&scope.hidden, &preferences),
                runtime,
            });
        }
        Ok(started)
    }

    /// Makes the request as a caller whose variables leave it what its runtimes see.
    fn take(
        &self,
        global: &Global,
        backend: &mut Backend,
        started: &[Started<'_>],
        mut variables: Variables,
    ) -> Result<Allocation> {
        for Started { environment, .. } in started {
            variables.retain(|name, _| !environment.unset.contains(name));
            variables.extend(environment.set.clone());
        }
        let config = backend.config(global, terminal::notify);
        let launcher = self.options.detect_launcher(&config, &variables)?;
        if launcher.launch().is_none() {
            for Started { runtime, .. } in started {
                runtime.check_count(&self.request)?;
            }
        }

        let requester = Requester {
            global,
            variables: &variables,
            launcher: &launcher,
            user: User::Caller,
            binds_cores: false,
        };
        let request = LeaseRequest {
            terms: self.request.clone(),
            ttl_seconds: self.ttl.map(|ttl| ttl.as_secs_f64()),
            pid: Some(self.pid),
            ..LeaseRequest::default()
        };
        let taken = request::take(backend, &requester, &self.options, request);
        match started.first() {
            Some(Started { runtime, .. }) => taken.map_err(|failure| runtime.explain(failure)),
            None => taken,
        }
    }
}

/// This does not wait for the end of the input, which a fork of the caller may keep open.
fn read_observations() -> Result<Observations> {
    let mut line = String::new();
    io::stdin()
        .read_line(&mut line)
        .map_err(|error| Code::Failed.because(format!("cannot read the input: {error}")))?;
    serde_json::from_str(&line).map_err(|error| Code::Usage.because(format!("bad input: {error}")))
}

fn scope_under(global: &Global, inventory: &Inventory, variables: &Variables) -> Scope {
    let leased = Leased::under(variables);
    Scope::of(global, inventory, variables, User::Caller, leased)
}

/// Prints the grant if it suits the runtimes, and returns whether there was a reader.
fn deliver(
    global: &Global,
    allocation: Allocation,
    started: &[Started<'_>],
    inherited: &Variables,
) -> Result<bool> {
    let mut grant = allocation.grant_under(inherited);
    if let Some(id) = &grant.lease {
        grant.env.insert(LEASE_VARIABLE.to_owned(), id.clone());
    }

    for one in started {
        let mut variables = inherited.clone();
        variables.retain(|name, _| !grant.unset.contains(name));
        variables.extend(grant.env.clone());
        let shown = scope_under(global, &allocation.inventory, &variables).within;
        one.runtime.check_grant(&grant.devices, &shown)?;

        if one.runtime.is_covered_by(&grant.devices) {
            follow_order_of(one, &mut grant);
        }
    }
    terminal::deliver(&terminal::json(&grant)?)
}

/// Lists the devices as the runtime numbers them, which the process's children then do too.
fn follow_order_of(started: &Started<'_>, grant: &mut Grant) {
    let Started {
        runtime,
        environment,
    } = started;
    let places = grant
        .devices
        .iter()
        .filter_map(|device| runtime.place_of(device));
    if !places.is_sorted() {
        grant
            .devices
            .sort_by_key(|device| runtime.place_of(device).unwrap_or(usize::MAX));
        grant.env.extend(environment.set.clone());
    }
}
