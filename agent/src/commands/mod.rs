//! One module for each command, with its options.

pub mod alloc;
pub mod cordon;
pub mod demo;
pub mod doctor;
pub mod export;
pub mod internal;
pub mod leases;
pub mod ls;
pub mod nvml;
mod ping;
pub mod rank;
mod request;
pub mod run;
pub mod show;
pub mod slurm;
pub mod snapshot;
pub mod topo;
mod words;

use crate::cli::{Cli, Command};
use crate::daemon;
use crate::failure::Result;

pub fn execute(Cli { global, command }: Cli) -> Result<std::process::ExitCode> {
    let done = match command {
        Command::Ls(options) => options.execute(&global),
        Command::Show(options) => options.execute(&global),
        Command::Topo(options) => options.execute(&global),
        Command::Export(options) => options.execute(&global),
        Command::Alloc(options) => options.execute(&global),
        Command::Leases(options) => options.execute(&global),
        Command::Release(options) => options.execute(&global),
        Command::Run(options) => return options.execute(&global),
        Command::Rank(options) => options.execute(&global),
        Command::Cordon(options) => options.execute(&global),
        Command::Uncordon(target) => target.uncordon(&global),
        Command::Forget(target) => target.forget(&global),
        Command::Doctor(options) => return options.execute(&global),
        Command::Snapshot(options) => options.execute(&global),
        Command::Serve(options) => daemon::serve(&global, options),
        Command::Ping => ping::execute(&global),
        Command::Slurm(hook) => hook.execute(&global),
        Command::Nvml(order) => order.execute(&global),
        Command::Demo(options) => options.execute(),
        Command::Internal(command) => command.execute(&global),
    };
    done.map(|()| std::process::ExitCode::SUCCESS)
}
