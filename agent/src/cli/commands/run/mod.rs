//! `run`: takes a lease for this process, and becomes the command. No process stays between the
//! command and its launcher, so the signals, the descriptors and the exit status are the command's
//! own. Only with `--summary` does `run` stay as the parent.

mod audit;
mod bind;
mod container;
mod environment;
mod jobserver;
mod parent;
mod report;
mod summary;

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use clap::Args;
use devagent_catalog::{CpuList, Device};
use devagent_exporters::HpcRuntime;

use self::bind::{BoundCores, Resource};
pub use self::container::restarts::await_container;
use self::container::{Containers, PlannedRequest, Runtime};
use self::environment::RankVariable;
use self::jobserver::Style;
use crate::base::failure::{Code, Result};
use crate::base::{executable, process};
use crate::caller::scope::User;
use crate::cli::request::{self, Allocation, RequestOptions, Requester};
use crate::cli::terminal;
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::config::keys::Config;
use crate::machine::scanner::Purpose;
use crate::protocol::leases::{Grant, LEASE_VARIABLE, LeaseRequest};

// These exit statuses are those of `env`, so that none is taken for the command's own.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Debug, Args)]
pub struct Run {
    /// What each rank gets, as in gpu:1 rdma:1. Without one, only the rank variables are set
    request: Vec<String>,
    #[command(flatten)]
    options: RequestOptions,
    /// Use the devices of this lease, and take no slot: for a debugger or tracer
    #[arg(
        long,
        value_name = "LEASE",
        conflicts_with_all = ["request", "shared", "memory", "wait"]
    )]
    join: Option<String>,
    /// Run on the CPUs that are local to the devices
    #[arg(long)]
    bind_cpus: bool,
    /// Give each rank its own cores near its devices. threads also pins OpenMP's threads, and
    /// memory prefers the cores' NUMA nodes
    #[arg(
        long,
        value_name = "cores[,threads][,memory]",
        value_delimiter = ',',
        hide_possible_values = true,
        conflicts_with = "bind_cpus"
    )]
    bind: Vec<Resource>,
    /// Take no lease, and give the command a make jobserver with a job for each time that the
    /// request fits
    #[arg(
        long,
        value_name = "STYLE",
        num_args = 0..=1,
        require_equals = true,
        requires = "request",
        conflicts_with_all = ["bind", "bind_cpus", "report"]
    )]
    jobserver: Option<Option<Style>>,
    /// Also set NAME to rank, size, local_rank, local_size or node_rank
    #[arg(long, value_name = "NAME=FIELD", value_parser = RankVariable::parse)]
    rank_env: Vec<RankVariable>,
    /// Print a line with this rank's binding, or with no request the launcher's own; the command is
    /// then optional
    #[arg(long)]
    report: bool,
    /// Stay as the command's parent, and print what it did with its devices when it ends
    #[arg(long, requires = "command", conflicts_with = "jobserver")]
    summary: bool,
    /// Run a shell script even if it starts a container that would not get the leased devices
    #[arg(long)]
    no_script_check: bool,
    /// The command. For docker, podman, apptainer and enroot, the devices' options are inserted
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// What `--bind` or `--bind-cpus` has done to this process.
#[derive(Default)]
struct AppliedBinding {
    /// The CPUs that the process has been moved to.
    cpus: Option<CpuList>,
    /// Set only by `--bind`.
    cores: Option<BoundCores>,
}

impl Run {
    pub fn execute(self, global: &Global) -> Result<ExitCode> {
        self.check_options()?;
        // A lease is named after its command, and a word that is no program may be a secret.
        if let Some(program) = self.command.first()
            && let Err(error) = executable::find(program, std::env::var_os("PATH").as_deref())
        {
            return Ok(cannot_run(program, &error));
        }

        let (mut backend, config) = self.open_backend(global)?;
        let variables = process::own_environment();
        let launcher = self.options.detect_launcher(&config, &variables)?;
        let mut containers = Containers::find(&self.command, &variables);
        let requester = Requester {
            global,
            variables: &variables,
            launcher: &launcher,
            user: self.user(&containers),
            binds_cores: self.binds_cores(),
        };

        let mut allocation = None;
        if let Some(backend) = &mut backend {
            if let Some(style) = self.jobserver {
                return self.start_with_jobserver(backend, &requester, style);
            }
            self.check_containers(&mut containers, backend, &config)?;
            allocation = Some(self.take_lease(backend, &requester, &containers)?);
        }
        let allocation = allocation.as_ref();

        let grant = allocation.map(|allocation| &allocation.grant);
        let applied = self.apply_binding(&requester, grant, &containers)?;
        if self.report {
            self.print_report(&requester, backend.as_ref(), allocation, &applied)?;
        }
        self.start(&requester, allocation, &containers, &applied)
    }

    fn wants_devices(&self) -> bool {
        !self.request.is_empty() || self.join.is_some()
    }

    fn binds_cores(&self) -> bool {
        !self.bind.is_empty()
    }

    /// With no devices and no cores to give it, a container's line is left as it is.
    fn edits_container_line(&self) -> bool {
        self.wants_devices() || self.binds_cores()
    }

    fn check_options(&self) -> Result<()> {
        if self.command.is_empty() && !self.report {
            return Err(Code::Usage.because(
                "no command was given; put it after --, as in: devagent run gpu:1 -- ./app",
            ));
        }
        if !self.wants_devices() && (self.options.need_devices() || self.bind_cpus) {
            return Err(Code::Usage.because(
                "--shared, --memory, --note, --wait, --visible, --indices and --bind-cpus need a \
                 request, such as gpu:1",
            ));
        }
        Ok(())
    }

    /// A run that asks for no devices needs only the config.
    fn open_backend(&self, global: &Global) -> Result<(Option<Backend>, Config)> {
        if !self.wants_devices() {
            return Ok((None, global.config_file().load()?));
        }
        let backend = Backend::for_leases(global, Purpose::Use, terminal::notify)?;
        let config = backend.config(global, terminal::notify);
        Ok((Some(backend), config))
    }

    fn user(&self, containers: &Containers) -> User {
        if self.edits_container_line() && containers.runtime() == Some(Runtime::Engine) {
            User::Container
        } else {
            User::Caller
        }
    }

    fn start_with_jobserver(
        &self,
        backend: &mut Backend,
        requester: &Requester<'_>,
        style: Option<Style>,
    ) -> Result<ExitCode> {
        let jobs = jobserver::count_jobs(backend, requester, &self.options, &self.request)?;
        let Some(mut command) = self.to_command() else {
            return Ok(ExitCode::SUCCESS);
        };
        let _pool = jobserver::offer(
            jobs,
            style,
            &self.command,
            requester.variables,
            &mut command,
        )?;
        Ok(become_command(&mut command))
    }

    fn check_containers(
        &self,
        containers: &mut Containers,
        backend: &Backend,
        config: &Config,
    ) -> Result<()> {
        let planned = PlannedRequest {
            terms: &self.request,
            join: self.join.as_deref(),
            driver_files: config.settings().containers.driver_files,
            checks_scripts: !self.no_script_check,
        };
        containers.check_request(backend, &planned)
    }

    fn take_lease(
        &self,
        backend: &mut Backend,
        requester: &Requester<'_>,
        containers: &Containers,
    ) -> Result<Allocation> {
        let hpc_runtime = match containers.runtime() {
            Some(Runtime::Hpc(runtime)) => Some(runtime),
            Some(Runtime::Engine) | None => None,
        };
        let request = LeaseRequest {
            terms: self.request.clone(),
            join: self.join.clone(),
            pid: Some(std::process::id()),
            container: containers.has_engine(),
            runtime: hpc_runtime,
            ..LeaseRequest::default()
        };
        let allocation = request::take(backend, requester, &self.options, request)?;

        if hpc_runtime.is_some() && leaves_out_all_accelerators(&allocation) {
            terminal::warn(
                "the container gets only the granted NICs; to keep your GPUs, add gpu:all to the \
                 request",
            );
        }
        Ok(allocation)
    }

    /// Applies `--bind` or `--bind-cpus`, which exclude each other.
    fn apply_binding(
        &self,
        requester: &Requester<'_>,
        grant: Option<&Grant>,
        containers: &Containers,
    ) -> Result<AppliedBinding> {
        if self.bind_cpus
            && let Some(grant) = grant
        {
            let cpus = bind::to_local_cpus(grant.cpus.as_ref());
            return Ok(AppliedBinding { cpus, cores: None });
        }
        if !self.binds_cores() {
            return Ok(AppliedBinding::default());
        }

        let binding = match grant {
            Some(grant) => grant.binding.clone().unwrap_or_default(),
            None => bind::plan_without_devices(requester)?,
        };
        if self.bind.contains(&Resource::Memory) && containers.runtime() == Some(Runtime::Engine) {
            terminal::warn(
                "an engine's container inherits no memory policy, so only its cores are bound",
            );
        }
        let cores = bind::to_cores(requester, &binding, &self.bind);
        let cpus = cores.as_ref().map(|cores| cores.cpus.clone());
        Ok(AppliedBinding { cpus, cores })
    }

    fn print_report(
        &self,
        requester: &Requester<'_>,
        backend: Option<&Backend>,
        allocation: Option<&Allocation>,
        applied: &AppliedBinding,
    ) -> Result<()> {
        let cores = applied.cores.as_ref();
        let (Some(backend), Some(allocation)) = (backend, allocation) else {
            return report::print_inherited(requester, cores);
        };

        report::print_granted(requester, backend, allocation, cores)?;
        if self.command.is_empty() {
            report::wait_for_peers(requester, backend, &allocation.grant)?;
        }
        Ok(())
    }

    /// Gives the command its devices and variables, and becomes the command if there is one.
    fn start(
        mut self,
        requester: &Requester<'_>,
        allocation: Option<&Allocation>,
        containers: &Containers,
        applied: &AppliedBinding,
    ) -> Result<ExitCode> {
        let grant = allocation.map(|allocation| &allocation.grant);
        let lease = grant.and_then(|grant| grant.lease.as_deref());
        let runtime = containers.runtime();

        let openmp_variables = match &applied.cores {
            Some(cores) => cores.openmp_variables(requester.variables, &self.bind),
            None => Vec::new(),
        };
        let mut own_variables =
            environment::rank_variables(&requester.launcher.ranks, &self.rank_env);
        if let Some(lease) = lease {
            own_variables.push((LEASE_VARIABLE.to_owned(), lease.to_owned()));
        }
        own_variables.extend_from_slice(&openmp_variables);

        if self.edits_container_line() {
            let passed = if runtime == Some(Runtime::Engine) {
                &openmp_variables
            } else {
                &own_variables
            };
            containers.complete(&mut self.command, grant, passed, applied.cpus.as_ref())?;
        }
        if let Some(lease) = lease {
            containers.keep_lease_over_restarts(lease)?;
        }

        let Some(mut command) = self.to_command() else {
            return Ok(ExitCode::SUCCESS);
        };
        environment::remove_rank_variables(&mut command);
        if let Some(allocation) = allocation {
            environment::set_devices(&mut command, allocation, runtime, requester.variables);
        }
        if containers.has_enroot_in_script() {
            command.env(HpcRuntime::RESTRICT_DEV, "y");
        }
        command.envs(own_variables);

        // The arguments are not logged, because they may hold a secret.
        tracing::debug!("starting {:?}", command.get_program());
        if self.summary {
            let status = summary::run(requester.global, grant, &mut command);
            return Ok(status.unwrap_or_else(|error| cannot_run(command.get_program(), &error)));
        }
        Ok(become_command(&mut command))
    }

    fn to_command(&self) -> Option<Command> {
        let (program, arguments) = self.command.split_first()?;
        let mut command = Command::new(program);
        command.args(arguments);
        Some(command)
    }
}

fn leaves_out_all_accelerators(allocation: &Allocation) -> bool {
    let has_only_nics = allocation.grant.devices.iter().all(Device::is_nic);
    has_only_nics && !allocation.inventory.devices.iter().all(Device::is_nic)
}

/// Returns only if the command cannot be started.
fn become_command(command: &mut Command) -> ExitCode {
    let error = command.exec();
    cannot_run(command.get_program(), &error)
}

fn cannot_run(program: &OsStr, error: &std::io::Error) -> ExitCode {
    terminal::error(format_args!("cannot run {}: {error}", program.display()));
    match error.kind() {
        ErrorKind::NotFound => ExitCode::from(NOT_FOUND),
        _ => ExitCode::from(CANNOT_EXECUTE),
    }
}
