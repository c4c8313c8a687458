//! The options that every command has, and the paths that they default to.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::{Args, ValueEnum};

use crate::base::program;
use crate::config::file::ConfigFile;

const DEFAULT_SOCKET: &str = "/run/devagent/agent.sock";
pub const STATE_DIR: &str = "/var/lib/devagent";

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Read the machine from this folder or snapshot
    #[arg(
        long,
        global = true,
        env = "DEVAGENT_ROOT",
        value_name = "DIR|SNAPSHOT"
    )]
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
    #[arg(
        long,
        global = true,
        env = "DEVAGENT_NVML_LIBRARY",
        value_name = "PATH"
    )]
    pub nvml_library: Option<PathBuf>,
    /// Log to stderr; `debug` tells what was read, run and decided [default: `info` for the agent,
    /// no log for other commands]
    #[arg(
        long,
        global = true,
        env = "DEVAGENT_LOG",
        value_name = "LEVEL",
        ignore_case = true
    )]
    log_level: Option<LogLevel>,
    /// The demo was named on the command line, and the socket only in a variable.
    #[arg(skip)]
    pub demo_overrides_socket: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum LogLevel {
    // An empty `DEVAGENT_LOG` is the same as none.
    #[value(name = "", hide = true)]
    Unset,
    Off,
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
    Trace,
}

impl Global {
    pub fn log_level(&self) -> Option<LogLevel> {
        self.log_level.filter(|&level| level != LogLevel::Unset)
    }

    /// The arguments that give another process of devagent's the same machine, config and agent.
    pub fn arguments(&self) -> Vec<OsString> {
        let mut arguments = Vec::new();
        if let Some(demo) = &self.demo {
            arguments.extend(["--demo".into(), demo.into()]);
        }
        for (option, path) in [
            ("--root", &self.root),
            ("--config", &self.config),
            ("--socket", &self.socket),
            ("--nvml-library", &self.nvml_library),
        ] {
            if let Some(path) = path {
                arguments.extend([option.into(), path.into()]);
            }
        }
        arguments
    }

    /// This very program, with those arguments.
    pub fn own_command(&self) -> Command {
        let mut command = program::own();
        command.args(self.arguments()).env_remove("NOTIFY_SOCKET");
        command
    }

    pub fn config_file(&self) -> ConfigFile {
        ConfigFile::new(self.config.clone())
    }

    /// The socket of the agent that a command is to use if there is one. With a root or a demo, the
    /// default socket is not used.
    pub fn agent_socket(&self) -> Option<PathBuf> {
        let reads_another_machine = self.root.is_some() || self.demo.is_some();
        if reads_another_machine && self.socket.is_none() {
            return None;
        }
        Some(self.socket_path())
    }

    /// The state folder of that agent, whether or not it runs.
    pub fn agent_state_dir(&self) -> Option<PathBuf> {
        match state_link(&self.agent_socket()?).canonicalize() {
            Ok(target) => Some(target),
            Err(_) if self.socket.is_none() => Some(STATE_DIR.into()),
            Err(_) => None,
        }
    }

    pub fn socket_path(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(|| DEFAULT_SOCKET.into())
    }
}

/// The link beside an agent's socket that leads to its state folder. Commands find the folder by
/// this link once the agent is gone.
pub fn state_link(socket: &Path) -> PathBuf {
    socket.with_added_extension("state")
}
