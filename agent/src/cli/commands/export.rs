//! `export`: devices in a consumer's format, on stdout or in its files.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use clap::Args;
use devagent_catalog::{
    Device, Holder, HolderKind, Inventory, Occupancy, Owner, Preferences, Selector, Visibility, place,
};
use devagent_exporters::{Body, Format, Output, kubernetes};
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::process::{self, Variables};
use crate::base::runtime;
use crate::caller::container::apptainer::ExportSupplement;
use crate::caller::container::vendor_runtime;
use crate::caller::scope::{Leased, Scope};
use crate::cli::terminal;
use crate::cli::values::{parse_count, parse_format, user_of};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::export_files::{self, Change};
use crate::leases::export;
use crate::machine::scanner::Purpose;
use crate::protocol::exports::ExportQuery;
use crate::protocol::leases::{BatchJob, LEASE_VARIABLE, container_mark};
use crate::slurm::tools::Tools;

#[derive(Debug, Args)]
pub struct Export {
    #[arg(help = format!("One of: {}", Format::names().join(", ")))]
    format: String,
    /// Only these devices
    #[arg(value_name = "SELECTOR")]
    selectors: Vec<String>,
    /// The devices of this lease, in place of the node's
    #[arg(long, value_name = "ID")]
    lease: Option<String>,
    /// Replace this file atomically, if it differs. For cdi, a folder
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,
    /// Write nothing; if PATH is stale, print the difference and fail
    #[arg(long, requires = "output")]
    check: bool,
    /// Write a gres.conf even if that drops a line, or shrinks, reorders or retypes its devices, and in the form of a new one
    #[arg(long, requires = "output", conflicts_with = "check")]
    force: bool,
    /// The node's name, in place of the host's
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// gres: start each line with NodeName=, so that many nodes' outputs concatenate
    #[arg(long)]
    prefix: bool,
    /// ctest: the tests that may share one GPU
    #[arg(long, value_name = "N", value_parser = parse_count)]
    slots: Option<NonZeroU32>,
    /// compose: the service that gets the devices [default: app]
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
}

impl Export {
    pub fn execute(self, global: &Global) -> Result<()> {
        let format = parse_format(&self.format)?;
        for (option, is_given, own) in [
            ("prefix", self.prefix, Format::Gres),
            ("slots", self.slots.is_some(), Format::Ctest),
            ("service", self.service.is_some(), Format::Compose),
        ] {
            if is_given && format != own {
                terminal::warn(format_args!("--{option} is for {own}, and has no effect on {format}"));
            }
        }
        let (backend, inventory) = match &self.lease {
            Some(_) => Backend::for_leases(global, Purpose::Look, terminal::notify)
                .and_then(|backend| backend.devices().map(|inventory| (backend, inventory)))?,
            None => Backend::for_reading(global, Purpose::Look, terminal::notify)?,
        };
        let mut query = ExportQuery {
            lease: self.lease.clone(),
            select: Some(self.selectors.join(",")).filter(|terms| !terms.is_empty()),
            node_name: self.node_name.clone(),
            prefix: self.prefix,
            slots: self.slots,
            service: self.service.clone(),
            ..ExportQuery::default()
        };
        if format.is_for_caller() {
            self.keep_to_caller(global, &inventory, format, &mut query)?;
        }
        if format == Format::Pod {
            match runtime::block_on(kubernetes::allocatable(&inventory))? {
                Ok(allocatable) => query.set_allocatable(allocatable),
                Err(error) => terminal::warn(format_args!("cannot ask what the kubelet leaves to pods: {error}")),
            }
        }
        let mut output = backend.export(format, query)?;
        if format == Format::Apptainer {
            ExportSupplement::find(&inventory, &process::own_environment())?.add_to(&mut output);
        }
        if format == Format::DockerArgs && self.lease.is_none() {
            mark_container(&mut output, &process::own_environment());
        }
        output.warnings.iter().for_each(terminal::warn);
        if let (Format::Gres | Format::SlurmNode | Format::SlurmDynamic, Body::Text(text)) = (format, &output.body)
            && let Some(gap) = Tools::default().isolation_gap(text)
        {
            terminal::warn(format_args!("{}. {}", gap.problem, gap.next_step));
            terminal::raw_note(&gap.config);
        }

        let Some(path) = &self.output else { return terminal::print(&output.body.into_text()) };
        if self.force {
            output.other_forms.clear();
        }
        if export_files::kept_form(path, &output)?.is_some() {
            terminal::note(format_args!(
                "{} keeps its form, which is not the one that slurm.prefer_groups gives a new file; \
                 to change it, drain the node and add --force",
                path.display()
            ));
        }
        if self.check {
            return check(path, format, output);
        }
        Change::all(path, format, output)?.iter().try_for_each(|change| change.apply(format, self.force))
    }

    fn keep_to_caller(
        &self,
        global: &Global,
        inventory: &Inventory,
        format: Format,
        query: &mut ExportQuery,
    ) -> Result<()> {
        let variables = process::own_environment();
        let mut scope = Scope::of(global, inventory, &variables, user_of(format), Leased::Hidden);
        query.hidden = Some(scope.hidden.iter().join(",")).filter(|ids| !ids.is_empty());
        let preferences = Preferences::of_caller(inventory, &|name| variables.get(name).cloned());
        query.preferences = (preferences != Preferences::default()).then(|| serde_json::json!(preferences).to_string());
        if let Some(lease) = &self.lease {
            if format == Format::Enroot {
                let is_its = |device: &&Device| device.occupancy.holders.iter().any(|holder| holder.id == *lease);
                let exported = inventory.devices.iter().filter(is_its).collect_vec();
                vendor_runtime::check_for_enroot(inventory, &exported, &scope.hidden, &variables)?;
            }
            return Ok(());
        }
        if let Some(lease) = variables.get(LEASE_VARIABLE) {
            let is_held = |device: &Device| {
                device.occupancy.holders.iter().any(|holder| holder.kind == HolderKind::Lease && holder.id == *lease)
            };
            if inventory.devices.iter().any(is_held) {
                scope.keep(&format!("not in lease {lease}"), |id| inventory.device(id).is_some_and(is_held));
            }
        }
        if format.is_for_launch() && self.selectors.is_empty() {
            leave_out_held(&mut scope, inventory, format, &variables)?;
        }
        let selectors = Selector::parse_all(&self.selectors, inventory)?;
        let is_selected =
            |device: &Device| selectors.is_empty() || selectors.iter().any(|selector| selector.matches(device));
        scope.require_unambiguous(inventory, is_selected)?;
        if format == Format::Enroot {
            let within = scope.within.iter().filter_map(|one| inventory.device(&one.device));
            let exported = within.filter(|device| is_selected(device)).collect_vec();
            vendor_runtime::check_for_enroot(inventory, &exported, &scope.hidden, &variables)?;
        }
        scope.explain(inventory, is_selected).iter().for_each(|why| terminal::note(format_args!("left out {why}")));

        let in_scope = scope.within.iter().filter_map(|one| inventory.device(&one.device));
        let selected = in_scope.filter(|device| is_selected(device)).collect_vec();
        // CTest is given no NICs.
        if format != Format::Ctest
            && let Some(why) = place::lost_fabric(&selected, &inventory.devices, 1)
        {
            return Err(Code::Busy.because(why));
        }

        let entry = |one: &Visibility| {
            [one.device.to_string()].into_iter().chain(one.units.iter().flatten().map(u32::to_string)).join(":")
        };
        query.within = Some(scope.within.iter().map(entry).join(","));
        Ok(())
    }
}

fn leave_out_held(scope: &mut Scope, inventory: &Inventory, format: Format, variables: &Variables) -> Result<()> {
    let lineage = process::lineage(std::process::id()).collect_vec();
    let job = scope.job.as_ref().map(BatchJob::id);
    let is_callers = |holder: &Holder| match holder.kind {
        HolderKind::Job => Some(holder.id.as_str()) == job,
        _ => {
            Some(&holder.id) == variables.get(LEASE_VARIABLE)
                || holder.pid.is_some_and(|pid| lineage.contains(&pid))
                || (job.is_some() && holder.job.as_deref() == job)
        }
    };

    let mut devices = scope.within.iter().filter_map(|one| inventory.device(&one.device)).collect_vec();
    // What Slurm has given to the caller's job is the caller's, whether or not the job is listed yet.
    devices.retain(|device| device.policy.owner != Owner::Slurm || !scope.job.as_ref().is_some_and(BatchJob::is_slurm));
    if devices.iter().all(|device| device.is_nic()) {
        return Ok(());
    }
    let held = export::held_by_others(&devices, &Occupancy::of_joined(inventory), format, is_callers)?;
    scope.keep(export::HELD_BY_OTHERS, |id| held.iter().all(|device| device.id != *id));
    Ok(())
}

/// A container that a script starts under a lease keeps that lease for as long as it runs.
fn mark_container(output: &mut Output, variables: &Variables) {
    if let (Body::Text(text), Some(lease)) = (&mut output.body, variables.get(LEASE_VARIABLE))
        && lease.bytes().all(|byte| byte.is_ascii_alphanumeric())
    {
        *text = format!("{} {}\n", text.trim_end(), container_mark(lease).join(" "));
    }
}

fn check(path: &Path, format: Format, output: Output) -> Result<()> {
    let changes = Change::all(path, format, output)?;
    terminal::print(&changes.iter().map(Change::difference).join(""))?;
    if changes.is_empty() { Ok(()) } else { Err(Code::Failed.because(format!("{} is stale", path.display()))) }
}
