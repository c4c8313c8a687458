//! Commands for devagent's own use and its packages', which are no part of the public interface.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Subcommand;
use clap_complete::Shell;

use crate::base::failure::{Code, Result, cannot};
use crate::base::time::parse_time;
use crate::caller::device_cgroup;
use crate::cli::commands::process_lease::ProcessLease;
use crate::cli::commands::run;
use crate::cli::terminal;
use crate::config::global::{Global, STATE_DIR};
use crate::daemon::last_config;
use crate::machine::host::Machine;
use crate::machine::host_program;
use crate::machine::probe_process::{self, child};
use crate::protocol::leases::AWAIT_CONTAINER;
use crate::repair::{executor, order};
use crate::reports::worker::{self, Order};
use crate::selftest;

#[derive(Debug, Subcommand)]
pub enum Internal {
    #[command(name = probe_process::COMMAND, hide = true)]
    Nvml {
        #[arg(long, value_parser = parse_time)]
        every: Option<Duration>,
    },
    #[command(name = selftest::worker::COMMAND, hide = true)]
    Test,
    #[command(name = host_program::COMMAND, hide = true)]
    Chroot {
        folder: PathBuf,
        program: PathBuf,
        arguments: Vec<String>,
    },
    #[command(name = AWAIT_CONTAINER, hide = true)]
    AwaitContainer {
        command: u32,
        lease: String,
        #[arg(last = true)]
        engine: Vec<String>,
    },
    /// Takes one order to reset a card or to reboot, from the socket that is its standard input.
    #[command(name = order::COMMAND, hide = true)]
    Repair,
    #[command(name = device_cgroup::TRY_FILES, hide = true)]
    TryFiles { tasks: PathBuf, files: Vec<PathBuf> },
    /// Takes a lease for the Python package.
    #[command(name = "internal-lease", hide = true)]
    Lease(ProcessLease),
    #[command(name = worker::COMMAND, hide = true)]
    Reports { order: String },
    /// Lists the DeviceClasses that the Helm chart makes.
    #[command(name = "internal-device-classes", hide = true)]
    DeviceClasses,
    /// Fails unless the config turns enforcement on.
    #[command(name = "internal-enforces", hide = true)]
    Enforces,
    /// Writes the man pages and the shell completions into a folder.
    #[command(name = "internal-manuals", hide = true)]
    Manuals { folder: PathBuf },
}

impl Internal {
    /// `build_cli` builds the definition of the whole command line, for the manuals.
    pub fn execute(self, global: &Global, build_cli: fn() -> clap::Command) -> Result<()> {
        match self {
            Self::Nvml { every } => {
                child::run(global.nvml_library.as_deref(), every, terminal::print)
            }
            Self::Test => selftest::child::run(terminal::print),
            Self::Chroot {
                folder,
                program,
                arguments,
            } => Err(host_program::exec_in(&folder, &program, &arguments)),
            Self::AwaitContainer {
                command,
                lease,
                engine,
            } => {
                run::await_container(command, &lease, &engine);
                Ok(())
            }
            Self::Repair => executor::serve(&Machine::open(global)?.root, &global.socket_path()),
            Self::TryFiles { tasks, files } => {
                terminal::print(&device_cgroup::try_files_in(&tasks, &files)?)
            }
            Self::Lease(lease) => lease.execute(global),
            Self::Reports { order } => terminal::print_json(&Order::carry_out(&order)?),
            Self::DeviceClasses => {
                let classes = devagent_exporters::device_classes();
                terminal::print(&(classes.join("\n") + "\n"))
            }
            Self::Enforces => require_enforcement(global),
            Self::Manuals { folder } => {
                write_manuals(&build_cli(), &folder).map_err(cannot("write into", &folder))
            }
        }
    }
}

fn require_enforcement(global: &Global) -> Result<()> {
    let config = last_config::at_start(&global.config_file(), Path::new(STATE_DIR))?;
    if !config.leases.enforce {
        return Err(Code::Failed.because("leases.enforce is off"));
    }
    Ok(())
}

/// The hidden commands get no page and no completion.
fn write_manuals(cli: &clap::Command, folder: &Path) -> io::Result<()> {
    let public_commands = cli
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    let mut command = clap::Command::new("devagent")
        .version(env!("CARGO_PKG_VERSION"))
        .about(cli.get_about().cloned().unwrap_or_default())
        .args(cli.get_arguments())
        .subcommands(public_commands.cloned())
        .subcommand_required(true)
        .disable_help_subcommand(true);

    clap_mangen::generate_to(command.clone(), folder)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command, "devagent", folder)?;
    }
    Ok(())
}
