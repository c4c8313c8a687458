//! The ledger: who holds what, and who waits. It does no I/O: it is handed the time, new ids and the processes that have exited.
//!
//! A lease begins in `decide.rs`, and ends in `state.rs`.

pub mod adopt;
mod availability;
mod cap;
pub mod change;
pub mod decide;
mod gang;
pub mod job;
pub mod lease;
mod memory;
mod obstacles;
mod queue;
pub mod request;
mod rivals;
mod seating;
pub mod state;
pub mod table;
#[cfg(test)]
mod tests;
mod waiting;
