//! All that runs or watches Slurm: what it has on this node, which of that a job was given,
//! when the node is drained, and what becomes of a job whose device has a fault.
//!
//! Processes, the time, device files and Slurm's programs are reached through [`host::Host`], so
//! the unit tests need neither Slurm nor a clock.

pub mod controller;
pub mod drain;
pub mod extra;
pub mod faults;
pub mod gres;
mod harm;
pub mod health_check;
pub mod host;
pub mod installed;
mod job_control;
mod job_output;
mod jobs;
mod lost_links;
pub mod maintenance;
pub mod node;
pub mod private_data;
pub mod prolog;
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
pub mod turns;
mod victims;
pub mod watch;
