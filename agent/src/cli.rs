//! The command line. Each command's own options are beside its code, in [`crate::commands`].

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::{
    alloc, cordon, demo, doctor, export, internal, leases, ls, nvml, rank, run, show, slurm, snapshot, topo,
};
use crate::config::ConfigFile;
use crate::daemon;

const DEFAULT_SOCKET: &str = "/run/devagent/agent.sock";

/// Finds a node's accelerators and RDMA NICs, publishes them to Kubernetes, Slurm and Docker, and leases them to launchers
#[derive(Debug, Parser)]
#[command(
    name = "devagent",
    version,
    max_term_width = 110,
    after_help = "To try it without the hardware: devagent --demo h100 ls"
)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Read the machine from this folder or snapshot
    #[arg(long, global = true, env = "DEVAGENT_ROOT", value_name = "DIR|SNAPSHOT")]
    pub root: Option<PathBuf>,
    /// Read a built-in machine; `devagent demo` lists them
    #[arg(long, global = true, env = "DEVAGENT_DEMO", value_name = "NAME")]
    pub demo: Option<String>,
    /// The config [default: /etc/devagent/config.toml, if it exists]
    #[arg(long, global = true, env = "DEVAGENT_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The agent's socket [default: /run/devagent/agent.sock]
    #[arg(long, global = true, env = "DEVAGENT_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Load this in place of the driver's libnvidia-ml.so.1
    #[arg(long, global = true, env = "DEVAGENT_NVML_LIBRARY", value_name = "PATH")]
    pub nvml_library: Option<PathBuf>,
}

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the devices, with their health and holders
    Ls(ls::Ls),
    /// Show all about one device
    Show(show::Show),
    /// Show how the devices are connected, as a tree, a matrix or a picture
    Topo(topo::Topo),
    /// Write the devices in a consumer's format
    Export(export::Export),
    /// Take a lease on devices
    Alloc(alloc::Alloc),
    /// List the leases, and the requests that wait
    Leases(leases::Leases),
    /// End a lease
    Release(leases::Release),
    /// Take a lease for this process, then become a command
    Run(run::Run),
    /// Say which launcher started this process, and its ranks
    Rank(rank::Rank),
    /// Withdraw a device from every consumer
    Cordon(cordon::Cordon),
    /// Offer a cordoned device again
    Uncordon(cordon::Target),
    /// Acknowledge a missing device or a latched fault
    Forget(cordon::Target),
    /// Check the set-up, and say what to do about each finding
    Doctor(doctor::Doctor),
    /// Save the machine as one file, which --root replays
    Snapshot(snapshot::Snapshot),
    /// Run the agent
    Serve(daemon::Serve),
    /// Exit 0 if the agent answers and is watching the devices
    Ping,
    /// Hooks for slurm.conf and slurmd's unit
    #[command(subcommand)]
    Slurm(slurm::Hook),
    /// Have the agent let go of NVIDIA's driver, or take it again
    #[command(subcommand)]
    Nvml(nvml::Nvml),
    /// List the built-in machines, or write one into a folder
    Demo(demo::Demo),
    #[command(flatten)]
    Internal(internal::Internal),
}

impl Global {
    pub fn config_file(&self) -> ConfigFile {
        ConfigFile::new(self.config.clone())
    }

    pub fn socket_path(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(|| DEFAULT_SOCKET.into())
    }
}

/// Fails with the exit status, once the error or the help has been printed.
pub fn parse() -> Result<Cli, ExitCode> {
    try_parse().map_err(|error| {
        error.print().unwrap_or_default();
        let is_run = || {
            let matches = Cli::command().ignore_errors(true).try_get_matches();
            matches.is_ok_and(|matches| matches.subcommand_name() == Some("run"))
        };
        match error.exit_code() {
            0 => ExitCode::SUCCESS,
            _ if is_run() => run::OWN_FAILURE.into(),
            _ => crate::failure::Code::Usage.exit_status().into(),
        }
    })
}

fn try_parse() -> Result<Cli, clap::Error> {
    let matches = Cli::command().try_get_matches()?;
    let mut cli = Cli::from_arg_matches(&matches)?;
    // A flag overrides the other one's variable.
    match ["root", "demo"].map(|name| matches.value_source(name)) {
        [None, _] | [_, None] => {}
        [Some(ValueSource::CommandLine), Some(ValueSource::EnvVariable)] => cli.global.demo = None,
        [Some(ValueSource::EnvVariable), Some(ValueSource::CommandLine)] => cli.global.root = None,
        _ => {
            return Err(clap::Error::raw(
                clap::error::ErrorKind::ArgumentConflict,
                "give --root or --demo, not both\n",
            ));
        }
    }
    Ok(cli)
}

pub fn parse_count(text: &str) -> Result<NonZeroU32, String> {
    text.parse().map_err(|_| format!("{text:?} is not a whole number of 1 or more"))
}
