//! The benchmark. `tests/benchmark` builds and runs it.

mod agent;
mod commands;
mod fleet;
mod kernel_log;
mod ledger;
mod machines;
mod placement;
mod process;
mod python;
mod report;
mod reports;
mod slurm;
mod timing;
mod watching;

use std::{env, fs};

use crate::machines::Machines;

type Part = fn(&Machines);

/// Each part of the benchmark, with the name that selects it.
const PARTS: [(&str, Part); 17] = [
    ("scan", commands::scan),
    ("placement", placement::measure),
    ("launch", commands::launch),
    ("python", python::measure),
    ("leases", ledger::leases),
    ("waiters", ledger::waiters),
    ("slurm", slurm::hooks),
    ("drain", slurm::drain),
    ("changes", agent::changes),
    ("kernel-log", kernel_log::measure),
    ("sampling", watching::sampling),
    ("top", watching::top),
    ("history", watching::history),
    ("epilog", reports::epilog),
    ("reports", reports::many),
    ("fleet", fleet::measure),
    ("kubelet", agent::kubelet),
];

fn main() {
    let mut arguments = env::args().skip(1);
    let machines = match arguments.next().as_deref() {
        None | Some("demo") => Machines::Demos,
        Some(folder) => Machines::Trees(fs::canonicalize(folder).expect("the machines' folder")),
    };
    let chosen: Vec<String> = arguments.collect();

    report::header();
    for (name, part) in PARTS {
        if chosen.is_empty() || chosen.iter().any(|other| other == name) {
            part(&machines);
        }
    }
}
