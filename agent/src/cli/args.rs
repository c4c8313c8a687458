//! The command line. Each command's own options are beside its code, in [`crate::cli::commands`].

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use itertools::Itertools;

use crate::base::failure::Code;
use crate::cli::commands::{
    alloc, cordon, demo, doctor, export, fleet, history, internal, job, kubernetes, leases, ls,
    nvml, ping, rank, recover, repair, run, serve, show, slurm, snapshot, test, ticket, top, topo,
    usage,
};
use crate::cli::terminal;
use crate::config::global::Global;

/// Finds a node's accelerators and RDMA NICs, publishes them to Kubernetes, Slurm and Docker, and
/// leases them to launchers
#[derive(Debug, Parser)]
#[command(
    name = "devagent",
    version = env!("DEVAGENT_VERSION"),
    max_term_width = 110,
    after_help = "To try it without the hardware: devagent --demo h100 ls"
)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the devices, with their health and holders
    #[command(after_help = examples(&["ls", "ls gpu:h100 --wide"]))]
    Ls(ls::Ls),
    /// Show all about one device
    #[command(after_help = examples(&["show gpu0", "show 0000:18:00.0 --json"]))]
    Show(show::Show),
    /// Watch what the devices are doing, and for whom
    #[command(after_help = examples(&["top", "top --idle 30m --once"]))]
    Top(top::Top),
    /// List what has happened: holds, faults and cordons
    #[command(after_help = examples(&["history gpu3 --since 12h", "history --job 4711"]))]
    History(history::History),
    /// Show what a job did with each of its devices
    #[command(after_help = examples(&["job 4711", "job 4711_3 --json"]))]
    Job(job::Job),
    /// Sum the device hours that were held, busy and idle
    #[command(after_help = examples(&[
        "usage --since 7d",
        "usage /shared/devagent --by account --csv",
    ]))]
    Usage(usage::Usage),
    /// Show how the devices are connected, as a tree, a matrix or a picture
    #[command(after_help = examples(&["topo --matrix gpu", "topo -o node.svg"]))]
    Topo(topo::Topo),
    /// Write the devices in a consumer's format
    #[command(after_help = examples(&[
        "export gres -o /etc/slurm/gres.conf",
        "export docker-args gpu0 rdma",
    ]))]
    Export(export::Export),
    /// Take a lease on devices
    #[command(after_help = examples(&[
        "alloc gpu:2 rdma:2 --ttl 1h",
        "alloc gpu:1 --dry-run --json",
        "alloc --ranks 8 gpu:1 rdma:1 --json",
    ]))]
    Alloc(alloc::Alloc),
    /// List the leases, and the requests that wait
    #[command(after_help = examples(&["leases"]))]
    Leases(leases::Leases),
    /// Give a lease more time, or less
    #[command(after_help = examples(&["renew 301c7fcd0d --ttl 2h"]))]
    Renew(leases::Renew),
    /// End a lease
    #[command(after_help = examples(&["release 301c7fcd0d"]))]
    Release(leases::Release),
    /// Take a lease for this process, then become a command
    #[command(after_help = examples(&[
        "run gpu:1 --wait -- python train.py",
        "run gpu:2 -- docker run --rm IMAGE",
        "run --jobserver gpu:1 -- make check",
    ]))]
    Run(run::Run),
    /// Say which launcher started this process, and its ranks
    #[command(after_help = examples(&["rank --json"]))]
    Rank(rank::Rank),
    /// Withdraw devices from every consumer
    #[command(after_help = examples(&["cordon gpu3 --reason overheating"]))]
    Cordon(cordon::Cordon),
    /// Offer cordoned devices again
    #[command(after_help = examples(&["uncordon gpu3"]))]
    Uncordon(cordon::Target),
    /// Acknowledge a missing device or a latched fault
    #[command(after_help = examples(&["forget gpu3"]))]
    Forget(cordon::Target),
    /// Test devices under load
    #[command(after_help = examples(&["test", "test gpu3 --level full"]))]
    Test(test::Test),
    /// Save the evidence that a device's vendor asks for, as one archive
    #[command(after_help = examples(&["ticket gpu3 -o gpu3.tar.gz --vendor-report"]))]
    Ticket(ticket::Ticket),
    /// Reset or reboot for each faulty device, test it, and return it to service
    #[command(after_help = examples(&["repair --dry-run", "repair gpu3"]))]
    Repair(repair::Repair),
    /// Go on without saved state that cannot be read, or that an agent has left for good
    #[command(after_help = examples(&["recover"]))]
    Recover(recover::Recover),
    /// Check the set-up, and say what to do about each finding
    #[command(after_help = examples(&["doctor --strict", "doctor --expect"]))]
    Doctor(doctor::Doctor),
    /// Group like nodes, and name the odd ones
    #[command(after_help = examples(&[
        "fleet reports/ --nodes n[001-200]",
        "fleet --slurm -o fleet.html",
    ]))]
    Fleet(fleet::Fleet),
    /// Save the machine as one file, which --root replays
    #[command(after_help = examples(&["snapshot --anonymise node.tar.gz"]))]
    Snapshot(snapshot::Snapshot),
    /// Run the agent
    #[command(after_help = examples(&[
        "serve --kubernetes plugin",
        "serve --demo h100 --socket /tmp/demo.sock",
    ]))]
    Serve(serve::Serve),
    /// Exit 0 if the agent answers and is watching the devices
    #[command(after_help = examples(&["ping"]))]
    Ping(ping::Ping),
    /// Tidy up a Kubernetes cluster
    #[command(subcommand)]
    #[command(after_help = examples(&["kubernetes clean"]))]
    Kubernetes(kubernetes::Kubernetes),
    /// Hooks for slurm.conf and slurmd's unit
    #[command(subcommand)]
    #[command(after_help = examples(&["slurm health-check --dry-run", "slurm wait --timeout 5m"]))]
    Slurm(slurm::Hook),
    /// Have the agent let go of the driver that NVML holds open, or take it again
    #[command(subcommand)]
    #[command(after_help = examples(&["nvml release --for 10m", "nvml resume"]))]
    Nvml(nvml::Nvml),
    /// List the built-in machines, or write one into a folder
    #[command(after_help = examples(&["demo", "demo gaudi2 machine"]))]
    Demo(demo::Demo),
    #[command(flatten)]
    Internal(internal::Internal),
}

/// The examples that end a command's help.
fn examples(lines: &[&str]) -> String {
    let title = if lines.len() == 1 {
        "Example"
    } else {
        "Examples"
    };
    let mut help = format!("{title}:");
    for line in lines {
        help += &format!("\n  devagent {line}");
    }
    help
}

/// Parses this process's arguments. If there is no command to execute, this prints the error or the
/// help, and returns the exit status.
pub fn parse() -> Result<Cli, ExitCode> {
    let error = match try_parse() {
        Ok(cli) => return Ok(cli),
        Err(error) => error,
    };

    // A failure to print has nowhere else to be reported.
    let _ = error.print();
    if error.exit_code() == 0 {
        return Err(ExitCode::SUCCESS);
    }

    if asks_for_json() {
        terminal::print_json_failure(&Code::Usage.because(summary_of(&error)));
    }
    if is_run_command() {
        Err(run::OWN_FAILURE.into())
    } else {
        Err(Code::Usage.exit_status().into())
    }
}

/// Whether devagent's own arguments have `--json`, whatever else is wrong with them.
pub fn asks_for_json() -> bool {
    let mut own = std::env::args_os().take_while(|argument| argument != "--");
    own.any(|argument| argument == "--json")
}

/// The first paragraph of an error as one line. The others have hints and the usage.
fn summary_of(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let lines = text.trim_start_matches("error: ").lines().map(str::trim);
    lines.take_while(|line| !line.is_empty()).join(" ")
}

/// Whether the arguments name the command `run`, whatever else is wrong with them.
fn is_run_command() -> bool {
    let matches = Cli::command().ignore_errors(true).try_get_matches();
    matches.is_ok_and(|matches| matches.subcommand_name() == Some("run"))
}

fn try_parse() -> Result<Cli, clap::Error> {
    use ValueSource::{CommandLine, EnvVariable};

    let matches = Cli::command().try_get_matches()?;
    let mut cli = Cli::from_arg_matches(&matches)?;
    let root = matches.value_source("root");
    let demo = matches.value_source("demo");
    let socket = matches.value_source("socket");

    // Of --root and --demo, the one on the command line overrides the other's variable.
    match (root, demo) {
        (None, _) | (_, None) => {}
        (Some(CommandLine), Some(EnvVariable)) => cli.global.demo = None,
        (Some(EnvVariable), Some(CommandLine)) => cli.global.root = None,
        _ => {
            let message = "give --root or --demo, not both\n";
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message));
        }
    }

    cli.global.demo_overrides_socket = demo == Some(CommandLine) && socket == Some(EnvVariable);
    Ok(cli)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses() {
        for command in Cli::command().get_subcommands() {
            if command.is_hide_set() {
                continue;
            }
            let Some(help) = command.get_after_help() else {
                panic!("{command} has no example");
            };

            for line in help.to_string().lines().skip(1) {
                let matches = Cli::command()
                    .try_get_matches_from(line.split_whitespace())
                    .unwrap();
                assert_eq!(matches.subcommand_name(), Some(command.get_name()));
            }
        }
    }
}
