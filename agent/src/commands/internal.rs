//! Commands for devagent's own use and its packages', which are no part of the public interface.

use std::path::PathBuf;
use std::time::Duration;

use clap::{CommandFactory, Subcommand};
use clap_complete::Shell;

use crate::cli::{Cli, Global};
use crate::config::parse_time;
use crate::failure::{Result, cannot};
use crate::{nvidia_nodes, nvml};

#[derive(Debug, Subcommand)]
pub enum Internal {
    #[command(name = "internal-nvml", hide = true)]
    Nvml {
        #[arg(long, value_parser = parse_time)]
        every: Option<Duration>,
    },
    #[command(name = "internal-chroot", hide = true)]
    Chroot { folder: PathBuf, program: PathBuf, arguments: Vec<String> },
    /// Writes the man pages and the shell completions into a folder.
    #[command(name = "internal-manuals", hide = true)]
    Manuals { folder: PathBuf },
}

impl Internal {
    pub fn execute(self, global: &Global) -> Result<()> {
        match self {
            Self::Nvml { every } => nvml::child::run(global.nvml_library.as_deref(), every),
            Self::Chroot { folder, program, arguments } => Err(nvidia_nodes::exec_in(&folder, &program, &arguments)),
            Self::Manuals { folder } => {
                let public: Vec<clap::Command> =
                    Cli::command().get_subcommands().filter(|command| !command.is_hide_set()).cloned().collect();
                let all = Cli::command();
                let command = clap::Command::new("devagent")
                    .version(env!("CARGO_PKG_VERSION"))
                    .about(all.get_about().cloned().unwrap_or_default());
                let mut command = command
                    .args(all.get_arguments())
                    .subcommands(public)
                    .subcommand_required(true)
                    .disable_help_subcommand(true);
                clap_mangen::generate_to(command.clone(), &folder).map_err(cannot("write into", &folder))?;
                let complete =
                    |shell: Shell| clap_complete::generate_to(shell, &mut command, "devagent", &folder).map(drop);
                [Shell::Bash, Shell::Zsh, Shell::Fish]
                    .into_iter()
                    .try_for_each(complete)
                    .map_err(cannot("write into", &folder))
            }
        }
    }
}
