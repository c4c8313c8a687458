//! All that runs or watches Slurm: what it has on this node, which of that a job was given, and
//! when the node is drained.
//!
//! Processes, the time, device files and Slurm's programs are reached through [`host::Host`], so
//! the unit tests need neither Slurm nor a clock.

pub mod controller;
pub mod drain;
pub mod extra;
pub mod faults;
pub mod gres;
pub mod health_check;
pub mod host;
pub mod installed;
mod jobs;
pub mod node;
pub mod private_data;
mod quiet_memo;
mod report;
pub mod share;
mod slurmd;
pub mod step;
pub mod task_prolog;
#[cfg(test)]
mod testing;
pub mod tools;
pub mod tracker;
pub mod watch;
