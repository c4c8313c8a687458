//! The command line. Only this layer prints.

mod args;
mod commands;
mod cut;
mod direct_paths;
mod log;
mod orphan;
mod request;
mod table;
mod terminal;
mod values;
mod words;

use std::process::ExitCode;

use clap::CommandFactory;
use devagent_catalog::demo;

use self::args::{Cli, Command};
use self::commands::run::OWN_FAILURE;
use self::values::open_machine;
use crate::base::failure::Result;

pub fn main() -> ExitCode {
    log::report_panics();
    let cli = match args::parse() {
        Ok(cli) => cli,
        Err(status) => return status,
    };

    let is_run = matches!(cli.command, Command::Run(_));
    match execute(cli) {
        Ok(status) => status,
        Err(failure) => {
            terminal::error(&failure.message);
            if args::asks_for_json() {
                terminal::print_json_failure(&failure);
            }
            let status = if is_run {
                OWN_FAILURE
            } else {
                failure.code.exit_status()
            };
            ExitCode::from(status)
        }
    }
}

fn execute(Cli { global, command }: Cli) -> Result<ExitCode> {
    // The agent starts a log of its own.
    if let Some(level) = global.log_level()
        && !matches!(command, Command::Serve(_))
    {
        log::start_for_command(level);
        tracing::debug!("devagent {}", env!("DEVAGENT_VERSION"));
    }

    // A misspelt demo is an error even for a command that reads no machine. Opening it gives the
    // error.
    if let Some(name) = &global.demo
        && !demo::all().iter().any(|demo| demo.name == name)
    {
        open_machine(&global)?;
    }

    let result = match command {
        Command::Ls(options) => options.execute(&global),
        Command::Show(options) => options.execute(&global),
        Command::Top(options) => options.execute(&global),
        Command::History(options) => options.execute(&global),
        Command::Job(options) => options.execute(&global),
        Command::Usage(options) => options.execute(&global),
        Command::Topo(options) => options.execute(&global),
        Command::Export(options) => options.execute(&global),
        Command::Alloc(options) => options.execute(&global),
        Command::Leases(options) => options.execute(&global),
        Command::Renew(options) => options.execute(&global),
        Command::Release(options) => options.execute(&global),
        Command::Run(options) => return options.execute(&global),
        Command::Rank(options) => options.execute(&global),
        Command::Cordon(options) => options.execute(&global),
        Command::Uncordon(target) => target.uncordon(&global),
        Command::Forget(target) => target.forget(&global),
        Command::Test(options) => return options.execute(&global),
        Command::Ticket(options) => options.execute(&global),
        Command::Repair(options) => return options.execute(&global),
        Command::Recover(options) => options.execute(&global),
        Command::Doctor(options) => return options.execute(&global),
        Command::Fleet(options) => return options.execute(),
        Command::Snapshot(options) => options.execute(&global),
        Command::Serve(options) => options.execute(&global),
        Command::Ping(options) => options.execute(&global),
        Command::Kubernetes(options) => options.execute(),
        Command::Slurm(hook) => hook.execute(&global),
        Command::Nvml(options) => options.execute(&global),
        Command::Demo(options) => options.execute(),
        Command::Internal(command) => command.execute(&global, Cli::command),
    };
    result.map(|()| ExitCode::SUCCESS)
}
