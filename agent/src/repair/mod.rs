//! Repairs faulty cards: fences each, waits until it is unused, resets it or reboots the node, tests
//! it, and returns it or gives it up.
//!
//! [`state::Repairs`] is a state machine with no I/O, and [`runner`] saves it before each act. The
//! machine is reached through [`runner::Node`], and the cluster through [`scheduler::Scheduler`].

mod acts;
pub mod executor;
pub mod order;
pub mod plain_node;
pub mod plan;
pub mod runner;
pub mod scheduler;
mod sentinel;
mod stages;
pub mod state;
pub mod store;
pub mod test_run;
#[cfg(test)]
mod tests;
pub mod ticket;
pub mod under_kubernetes;
pub mod under_slurm;
pub mod users;
mod vendor_program;
