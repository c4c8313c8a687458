//! The `devagent` binary. Its layers, each of which imports only those before it:
//!
//! 1. `base`
//! 2. `protocol`
//! 3. `config`
//! 4. `occupancy`
//! 5. `slurm`
//! 6. `leases`, `health`, `machine`, `telemetry`, `history`, `caller`, `site_rules`, `confine`,
//!    `export_files` and `reports`
//! 7. `repair`
//! 8. `daemon` and `client`
//! 9. `selftest`
//! 10. `cli`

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
mod repair;
mod reports;
mod selftest;
mod site_rules;
mod slurm;
mod telemetry;

fn main() -> std::process::ExitCode {
    cli::main()
}
