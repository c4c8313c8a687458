//! `run`: takes a lease for this process, and becomes the command. Nothing stays between it and its launcher, so
//! signals, descriptors and the exit status are its own.

mod audit;
mod bind;
mod container;
mod jobserver;
mod report;

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use clap::Args;
use devagent_catalog::{Device, text};
use devagent_exporters::HpcRuntime;
use itertools::Itertools;
use strum::IntoEnumIterator;

use self::bind::{Bound, Resource};
pub use self::container::restarts::await_container;
use self::container::{Asking, Containers, Runtime};
use self::jobserver::Style;
use crate::base::executable;
use crate::base::failure::{Code, Result};
use crate::base::process::{self, Variables};
use crate::caller::container::{apptainer, vendor_runtime};
use crate::caller::ctest::KOKKOS_TYPE;
use crate::caller::launcher::{DetectedLauncher, Field};
use crate::caller::scope::User;
use crate::cli::request::{Setting, Taken, Terms};
use crate::cli::terminal;
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::protocol::leases::LEASE_VARIABLE;
use crate::protocol::leases::{Grant, LeaseRequest};
use crate::protocol::limits::MOST_RANKS;

/// As `env` has them, so that none is taken for the command's own status.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Debug, Args)]
pub struct Run {
    /// What each rank gets, as in gpu:1 rdma:1. Without one, only the rank variables are set
    request: Vec<String>,
    #[command(flatten)]
    terms: Terms,
    /// Use the devices of this lease, and take no slot: for a debugger or tracer
    #[arg(long, value_name = "LEASE", conflicts_with_all = ["request", "shared", "memory", "wait"])]
    join: Option<String>,
    /// Run on the CPUs that are local to the devices
    #[arg(long)]
    bind_cpus: bool,
    /// Give each rank its own cores near its devices. threads also pins OpenMP's threads, and memory prefers the cores' NUMA nodes
    #[arg(
        long,
        value_name = "cores[,threads][,memory]",
        value_delimiter = ',',
        hide_possible_values = true,
        conflicts_with = "bind_cpus"
    )]
    bind: Vec<Resource>,
    /// Take no lease, and give the command a make jobserver with a job for each time that the request fits
    #[arg(long, value_name = "STYLE", num_args = 0..=1, require_equals = true, requires = "request", conflicts_with_all = ["bind", "bind_cpus", "report"])]
    jobserver: Option<Option<Style>>,
    /// Also set NAME to rank, size, local_rank, local_size or node_rank
    #[arg(long, value_name = "NAME=FIELD", value_parser = parse_rank_variable)]
    rank_env: Vec<(String, Field)>,
    /// Print a line with this rank's binding, or with no request the launcher's own; the command is then optional
    #[arg(long)]
    report: bool,
    /// Run a shell script even if it starts a container that would not get the leased devices
    #[arg(long)]
    no_script_check: bool,
    /// The command. For docker, podman, apptainer and enroot, the devices' options are inserted
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn parse_rank_variable(text: &str) -> Result<(String, Field)> {
    let (name, word) = text
        .split_once('=')
        .filter(|(name, _)| !name.is_empty())
        .ok_or_else(|| Code::Usage.because("give NAME=FIELD, as in SLURM_NTASKS=size"))?;
    let field = Field::iter().find(|field| field.to_string() == word.replace('-', "_"));
    let known = Field::iter().map(|field| field.to_string()).collect_vec();
    field
        .map(|field| (name.to_owned(), field))
        .ok_or_else(|| Code::Usage.because(text::unknown("field", word, known.iter().map(String::as_str))))
}

impl Run {
    pub fn execute(mut self, global: &Global) -> Result<ExitCode> {
        let wants_devices = !self.request.is_empty() || self.join.is_some();
        self.check(wants_devices)?;
        // A lease is named after its command, and a word that is no program may be a secret.
        if let Some(program) = self.command.first()
            && let Err(error) = executable::find(program, std::env::var_os("PATH").as_deref())
        {
            return Ok(cannot_run(program, &error));
        }
        let mut backend =
            wants_devices.then(|| Backend::for_leases(global, Purpose::Use, terminal::notify)).transpose()?;
        let config = backend
            .as_ref()
            .map_or_else(|| global.config_file().load(), |backend| Ok(backend.config(global, terminal::notify)))?;
        let variables = process::own_environment();
        let launcher = self.terms.launcher(&config, &variables)?;
        let binds_cores = !self.bind.is_empty();
        let mut containers = Containers::find(&self.command, &variables);
        let runtime = containers.runtime().filter(|_| wants_devices || binds_cores);
        let user = if runtime == Some(Runtime::Engine) { User::Container } else { User::Caller };
        let setting = Setting { global, variables: &variables, launcher: &launcher, user, binds_cores };
        if let (Some(style), Some(backend)) = (self.jobserver, &mut backend) {
            return self.serve_jobs(backend, &setting, style);
        }
        if let Some(backend) = &backend {
            containers.check_request(&Asking {
                backend,
                request: &self.request,
                join: self.join.as_deref(),
                driver_files: config.settings().containers.driver_files,
                checks_scripts: !self.no_script_check,
            })?;
        }

        let request = LeaseRequest {
            terms: self.request.clone(),
            join: self.join.clone(),
            pid: Some(std::process::id()),
            container: containers.has_engine() && !matches!(runtime, Some(Runtime::Hpc(_))),
            runtime: if let Some(Runtime::Hpc(runtime)) = runtime { Some(runtime) } else { None },
            ..LeaseRequest::default()
        };
        let taken = backend.as_mut().map(|backend| self.terms.take(backend, &setting, request)).transpose()?;
        let grant = taken.as_ref().map(|taken| &taken.grant);
        if matches!(runtime, Some(Runtime::Hpc(_))) && taken.as_ref().is_some_and(leaves_out_all_accelerators) {
            terminal::warn("the container gets only the granted NICs; to keep your GPUs, add gpu:all to the request");
        }
        let bound = self.bind_cores(&setting, grant, runtime)?;
        let local = grant.filter(|_| self.bind_cpus).and_then(|grant| bind::to_local_cpus(grant.cpus.as_ref()));
        if self.report {
            report::print(&setting, backend.as_ref().zip(taken.as_ref()), bound.as_ref(), self.command.is_empty())?;
        }
        let pins_threads = self.bind.contains(&Resource::Threads);
        let openmp = bound.as_ref().map(|bound| bound.openmp_variables(&variables, pins_threads)).unwrap_or_default();
        let lease = grant.and_then(|grant| Some((LEASE_VARIABLE.to_owned(), grant.lease.clone()?)));
        let own = [self.rank_variables(&launcher), Vec::from_iter(lease), openmp.clone()].concat();
        if wants_devices || binds_cores {
            let passed = if runtime == Some(Runtime::Engine) { &openmp } else { &own };
            let cpus = bound.map(|bound| bound.cpus).or(local);
            containers.complete(&mut self.command, grant, passed, cpus.as_ref())?;
        }
        if let Some(lease) = grant.and_then(|grant| grant.lease.as_deref()) {
            containers.await_restarts(lease)?;
        }
        let Some(mut command) = self.to_command() else { return Ok(ExitCode::SUCCESS) };
        // An unknown value must not leave an outer launcher's in place.
        for field in Field::iter() {
            command.env_remove(rank_variable(field));
        }
        if let Some(taken) = &taken {
            set_devices(&mut command, taken, runtime, &variables);
        }
        if containers.has_enroot_in_script() {
            command.env(HpcRuntime::RESTRICT_DEV, "y");
        }
        // Its arguments may have a secret.
        tracing::debug!("starting {:?}", command.get_program());
        Ok(become_command(command.envs(own)))
    }

    fn check(&self, wants_devices: bool) -> Result<()> {
        if self.command.is_empty() && !self.report {
            return Err(
                Code::Usage.because("no command was given; put it after --, as in: devagent run gpu:1 -- ./app")
            );
        }
        if !wants_devices && (self.terms.is_given() || self.bind_cpus) {
            let options = "--shared, --memory, --note, --wait, --visible, --indices and --bind-cpus";
            return Err(Code::Usage.because(format!("{options} need a request, such as gpu:1")));
        }
        Ok(())
    }

    fn to_command(&self) -> Option<Command> {
        let (program, arguments) = self.command.split_first()?;
        let mut command = Command::new(program);
        command.args(arguments);
        Some(command)
    }

    fn serve_jobs(&self, backend: &mut Backend, setting: &Setting<'_>, style: Option<Style>) -> Result<ExitCode> {
        let request =
            LeaseRequest { terms: self.request.clone(), dry_run: true, count_fits: true, ..LeaseRequest::default() };
        let jobs = match self.terms.take(backend, setting, request) {
            Ok(taken) => taken.grant.fits.unwrap_or(1).max(1),
            Err(busy) if busy.code == Code::Busy => {
                terminal::warn(format_args!("the jobs run one at a time, since no device is free now: {busy}"));
                1
            }
            Err(failure) => return Err(failure),
        };
        if jobs >= MOST_RANKS as usize {
            let why = format!(
                "this request fits {MOST_RANKS} times or more; ask for an accelerator, and share it only with --shared=N or --memory"
            );
            return Err(Code::Usage.because(why));
        }
        let Some(mut command) = self.to_command() else { return Ok(ExitCode::SUCCESS) };
        let _pool = jobserver::offer(jobs, style, &self.command, setting.variables, &mut command)?;
        Ok(become_command(&mut command))
    }

    fn bind_cores(
        &self,
        setting: &Setting<'_>,
        grant: Option<&Grant>,
        runtime: Option<Runtime>,
    ) -> Result<Option<Bound>> {
        let binding = match grant {
            _ if self.bind.is_empty() => return Ok(None),
            Some(grant) => grant.binding.clone().unwrap_or_default(),
            None => bind::without_devices(setting.global, setting.launcher, setting.variables)?,
        };
        let prefers_memory = self.bind.contains(&Resource::Memory);
        if prefers_memory && runtime == Some(Runtime::Engine) {
            terminal::warn("an engine's container inherits no memory policy, so only its cores are bound");
        }
        Ok(bind::to_cores(&binding, prefers_memory, &report::who(setting.launcher)))
    }

    fn rank_variables(&self, launcher: &DetectedLauncher) -> Vec<(String, String)> {
        for (name, field) in self.rank_env.iter().filter(|(_, field)| launcher.value(*field).is_none()) {
            terminal::warn(format_args!("{name} is left as it is: the {field} is unknown (see `devagent rank`)"));
        }
        let names = Field::iter().map(|field| (rank_variable(field), field)).chain(self.rank_env.clone());
        names.filter_map(|(name, field)| Some((name, launcher.value(field)?.to_string()))).collect()
    }
}

fn leaves_out_all_accelerators(Taken { grant, inventory, .. }: &Taken) -> bool {
    grant.devices.iter().all(Device::is_nic) && !inventory.devices.iter().all(Device::is_nic)
}

fn rank_variable(field: Field) -> String {
    format!("DEVAGENT_{}", field.to_string().to_ascii_uppercase())
}

fn set_devices(command: &mut Command, taken: &Taken, runtime: Option<Runtime>, variables: &Variables) {
    let Taken { grant, ctest, inventory } = taken;
    command.envs(vendor_runtime::narrowed(inventory, &grant.devices, variables));
    for name in &grant.unset {
        command.env_remove(name);
    }
    command.envs(&grant.env);
    if let Some(groups) = ctest {
        command.envs(groups.renumbered(&grant.devices)).env_remove(KOKKOS_TYPE);
    }
    if runtime == Some(Runtime::Hpc(HpcRuntime::Apptainer)) {
        let stale = grant.unset.iter().chain(grant.env.keys()).cartesian_product(["APPTAINERENV_", "SINGULARITYENV_"]);
        for name in stale.map(|(name, prefix)| format!("{prefix}{name}")).chain(apptainer::device_variables()) {
            command.env_remove(name);
        }
    }
}

/// Returns only if that fails.
fn become_command(command: &mut Command) -> ExitCode {
    let error = command.exec();
    cannot_run(command.get_program(), &error)
}

fn cannot_run(program: &OsStr, error: &std::io::Error) -> ExitCode {
    terminal::error(format_args!("cannot run {}: {error}", program.display()));
    if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }.into()
}
