//! The `devagent` binary: the command line, the daemon, and all that changes over time.
#![forbid(unsafe_code)]

mod caller;
mod cli;
mod commands;
mod config;
mod daemon;
mod desk;
mod digest;
mod door;
mod failure;
mod files;
mod health;
mod launcher;
mod ledger;
mod machine;
mod nvidia_nodes;
mod nvml;
mod process;
mod slurm_tools;
mod table;
mod terminal;
mod versioned;

use std::process::ExitCode;

fn main() -> ExitCode {
    let cli = match cli::parse() {
        Ok(cli) => cli,
        Err(status) => return status,
    };
    let own_failure = matches!(cli.command, cli::Command::Run(_)).then_some(commands::run::OWN_FAILURE);
    commands::execute(cli).unwrap_or_else(|failure| {
        terminal::error(&failure.message);
        own_failure.unwrap_or(failure.code.exit_status()).into()
    })
}
