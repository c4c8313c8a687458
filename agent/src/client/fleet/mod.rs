//! Gathers many nodes' reports: from files and pipes, or from the summaries that a scheduler keeps.
//!
//! An input passes through `unpack`, `lines`, `fan_out` and `collector`, in that order, and ends up
//! in `gathered`. Then `roll_call` works out which nodes have answered.

mod array;
mod collector;
mod documents;
mod fan_out;
pub mod files;
mod framing;
pub mod gathered;
mod limits;
mod lines;
mod multiline;
mod naming;
mod nesting;
mod pieces;
pub mod roll_call;
pub mod schedulers;
mod silent;
#[cfg(test)]
mod tests;
mod unpack;
