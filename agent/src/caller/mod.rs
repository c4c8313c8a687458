//! What a command inherits from the process, the launcher and the job that started it.

pub mod container;
pub mod cpus;
pub mod ctest;
pub mod device_cgroup;
mod htcondor;
pub mod job;
pub mod launcher;
pub mod limits;
pub mod peer;
pub mod roll_call;
pub mod runtime;
pub mod scope;
