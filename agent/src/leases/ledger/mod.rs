//! The ledger records who holds which devices, and who waits. It does no I/O: its caller hands it
//! the time, new ids and the processes that have exited.
//!
//! A lease begins in `decide.rs`, and ends in `state.rs`.

pub mod adopt;
mod availability;
mod cap;
pub mod change;
mod competitors;
pub mod decide;
mod fairness;
mod gang;
pub mod job;
pub mod lease;
mod maintenance;
mod memory;
mod obstacles;
mod placement;
mod plan;
mod queue;
mod refusal;
pub mod request;
mod sanitize;
mod seating;
pub mod standing;
pub mod state;
pub mod table;
#[cfg(test)]
mod tests;
mod waiting;
