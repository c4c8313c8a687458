//! What Slurm has on this node, and which of it the caller's job was given.

pub mod drain;
pub mod extra;
pub mod faults;
pub mod jobs;
pub mod node;
pub mod quiet_memo;
pub mod report;
pub mod share;
pub mod step;
pub mod tools;
pub mod watch;
