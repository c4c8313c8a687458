//! How a command reaches the inventory and the ledger.

mod absent_agent;
pub mod agent;
pub mod backend;
pub mod fleet;
mod http;
pub mod job_parts;
mod local;
pub mod notice;
mod other_users;
pub mod own_ledger;
pub mod watcher;
