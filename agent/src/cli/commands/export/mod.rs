//! `export`: devices in a consumer's format, on stdout or in its files.

mod caller_scope;
mod readings;

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use clap::Args;
use devagent_catalog::Inventory;
use devagent_exporters::{Body, Format, Output, kubernetes};
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::process::{self, Variables};
use crate::base::runtime;
use crate::caller::container::apptainer::ExportSupplement;
use crate::cli::values::{parse_count, parse_format};
use crate::cli::{terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::export_files::{self, Change};
use crate::machine::scanner::Purpose;
use crate::protocol::exports::ExportQuery;
use crate::protocol::leases::{LEASE_VARIABLE, container_mark};
use crate::slurm::installed::InstalledGres;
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
    /// Write a gres.conf even if that drops a line, or shrinks, reorders or retypes its devices,
    /// and give Slurm's formats the form and the types of a new one
    #[arg(long, conflicts_with = "check")]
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
    /// report: watch the devices for 2 s, so that `fleet` can name a job's straggler
    #[arg(long, conflicts_with_all = ["check", "lease"])]
    readings: bool,
}

impl Export {
    pub fn execute(self, global: &Global) -> Result<()> {
        let format = parse_format(&self.format)?;
        if self.force && self.output.is_none() && !format.is_for_slurm() {
            return Err(Code::Usage.because("--force needs --output, except for Slurm's formats"));
        }
        self.warn_of_ignored_options(format);

        let (backend, inventory) = self.open_backend(global, format)?;
        let query = self.query(global, &inventory, format)?;
        let mut output = backend.export(format, query)?;
        if output.earlier_types.is_some() && !self.force {
            let config = backend.config(global, terminal::notify);
            let installed = InstalledGres::new(global.root.as_deref(), &config, &inventory);
            self.keep_types(&installed, format, &mut output);
        }
        Tools::default().add_topology(&mut output);
        if format == Format::Apptainer {
            ExportSupplement::find(&inventory, &process::own_environment())?.add_to(&mut output);
        }
        if format == Format::DockerArgs && self.lease.is_none() {
            mark_container(&mut output, &process::own_environment());
        }
        if format == Format::Report && self.readings {
            readings::add(&mut output, global, &inventory, &self.selectors)?;
        }
        print_warnings(format, &output);

        match &self.output {
            Some(path) => self.write_or_check(path, format, output),
            None => terminal::print(&output.body.into_text()),
        }
    }

    fn warn_of_ignored_options(&self, format: Format) {
        let options = [
            ("prefix", self.prefix, Format::Gres),
            ("slots", self.slots.is_some(), Format::Ctest),
            ("service", self.service.is_some(), Format::Compose),
            ("readings", self.readings, Format::Report),
        ];
        for (option, is_given, own_format) in options {
            if is_given && format != own_format {
                terminal::warn(format_args!(
                    "--{option} is for {own_format}, and has no effect on {format}"
                ));
            }
        }
    }

    fn open_backend(&self, global: &Global, format: Format) -> Result<(Backend, Inventory)> {
        if self.lease.is_none() {
            let purpose = match format {
                Format::Report | Format::SlurmDynamic | Format::Labels => Purpose::Survey,
                _ => Purpose::Inspect,
            };
            return Backend::for_reading(global, purpose, terminal::notify);
        }
        let backend = Backend::for_leases(global, Purpose::Inspect, terminal::notify)?;
        let inventory = backend.devices()?;
        Ok((backend, inventory))
    }

    fn query(&self, global: &Global, inventory: &Inventory, format: Format) -> Result<ExportQuery> {
        let mut query = ExportQuery {
            lease: self.lease.clone(),
            select: words::non_empty(self.selectors.join(",")),
            node_name: self.node_name.clone(),
            prefix: self.prefix,
            slots: self.slots,
            service: self.service.clone(),
            ..ExportQuery::default()
        };

        if format.is_for_caller() {
            caller_scope::narrow(&mut query, global, inventory, format, &self.selectors)?;
        }
        if format == Format::Pod {
            match runtime::block_on(kubernetes::allocatable(inventory))? {
                Ok(allocatable) => query.set_allocatable(allocatable),
                Err(error) => terminal::warn(format_args!(
                    "cannot ask what the kubelet leaves to pods: {error}"
                )),
            }
        }
        Ok(query)
    }

    fn keep_types(&self, installed: &InstalledGres, format: Format, output: &mut Output) {
        let target = self.output.as_deref();
        if let Some(path) = installed.keep_types(output, format, target, self.node_name.as_deref())
        {
            terminal::note(format_args!(
                "the types stay as they were beside {}, and a new file would get others; to \
                 change them, drain the node and add --force",
                path.display()
            ));
        }
    }

    fn write_or_check(&self, path: &Path, format: Format, mut output: Output) -> Result<()> {
        if self.force {
            output.other_forms.clear();
        }
        if export_files::kept_form(path, &output)?.is_some() {
            terminal::note(format_args!(
                "{} keeps its form, which is not the one that slurm.prefer_groups gives a new \
                 file; to change it, drain the node and add --force",
                path.display()
            ));
        }

        let changes = Change::all(path, format, output)?;
        if self.check {
            return report_stale(path, &changes);
        }
        for change in &changes {
            change.apply(format, self.force)?;
        }
        Ok(())
    }
}

/// Marks a container that a script starts under a lease, so that the lease lasts for as long as the
/// container runs.
fn mark_container(output: &mut Output, variables: &Variables) {
    if let Body::Text(text) = &mut output.body
        && let Some(lease) = variables.get(LEASE_VARIABLE)
        && lease.bytes().all(|byte| byte.is_ascii_alphanumeric())
    {
        *text = format!("{} {}\n", text.trim_end(), container_mark(lease).join(" "));
    }
}

fn print_warnings(format: Format, output: &Output) {
    for warning in &output.warnings {
        terminal::warn(warning);
    }

    if format.is_for_slurm()
        && let Body::Text(text) = &output.body
        && let Some(gap) = Tools::default().isolation_gap(text)
    {
        terminal::warn(format_args!("{}. {}", gap.problem, gap.next_step));
        terminal::raw_note(&gap.config);
    }
}

/// Prints the difference that each change would make, and fails if there is any.
fn report_stale(path: &Path, changes: &[Change]) -> Result<()> {
    terminal::print(&changes.iter().map(Change::difference).join(""))?;
    if !changes.is_empty() {
        return Err(Code::Failed.because(format!("{} is stale", path.display())));
    }
    Ok(())
}
