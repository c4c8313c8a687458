//! One module for each command, with its options.

pub mod alloc;
pub mod cordon;
pub mod demo;
pub mod doctor;
pub mod export;
pub mod fleet;
pub mod history;
pub mod internal;
pub mod kubernetes;
pub mod leases;
pub mod ls;
pub mod nvml;
pub mod ping;
pub mod process_lease;
pub mod rank;
pub mod recover;
pub mod repair;
pub mod run;
pub mod serve;
pub mod show;
pub mod slurm;
pub mod snapshot;
pub mod test;
pub mod ticket;
pub mod top;
pub mod topo;
