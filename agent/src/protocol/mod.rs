//! What goes over the socket, with a file for each resource. The same types serve a command that
//! has no agent.

pub mod agent;
pub mod devices;
pub mod events;
pub mod exports;
pub mod history;
pub mod job_report;
pub mod leases;
pub mod limits;
pub mod privacy;
pub mod recovery;
pub mod repairs;
pub mod selftest;
pub mod usage;
