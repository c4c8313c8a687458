//! A vendor's library runs in a child process with a deadline, so that a hang or a crash in it
//! costs only its own facts.

pub mod child;
pub mod message;
pub mod parent;
pub mod sample_channel;

pub const COMMAND: &str = "internal-nvml";
