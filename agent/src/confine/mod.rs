//! Keeps processes to what they were granted: their cores, their memory and, where leases are
//! enforced, their devices.

pub mod affinity;
mod bpf;
pub mod guard;
mod program;
mod rules;
