//! The `devagent` binary. Its layers, each of which imports only those before it:
//!
//! 1. `base`
//! 2. `protocol`
//! 3. `config`
//! 4. `occupancy`
//! 5. `slurm`
//! 6. `leases`, `health`, `machine`, `telemetry`, `history`, `caller`, `site_rules`, `confine` and
//!    `export_files`
//! 7. `daemon` and `client`
//! 8. `selftest`
//! 9. `cli`

mod base;
mod caller;
mod cli;
mod client;
mod config;
mod confine;
mod daemon;
mod export_files;
mod health;
mod history;
mod leases;
mod machine;
mod occupancy;
mod protocol;
mod selftest;
mod site_rules;
mod slurm;
mod telemetry;

fn main() -> std::process::ExitCode {
    cli::main()
}
