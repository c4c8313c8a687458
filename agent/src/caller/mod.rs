//! What a command inherits from the process, the launcher and the job that started it.

pub mod container;
pub mod cpus;
pub mod ctest;
mod htcondor;
pub mod job;
pub mod launcher;
pub mod roll_call;
pub mod scope;
