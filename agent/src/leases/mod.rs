//! Leases. `ledger/` decides who holds what, and `service/` joins it to the clock, `/proc` and its
//! files.
//!
//! The daemon runs one service for every user of the node. A command with no agent runs one in its
//! own process.

mod attribution;
pub mod binding;
pub mod check;
pub mod copy;
pub mod credentials;
pub mod enforcement;
pub mod exits;
pub mod export;
mod format;
mod grant;
mod heirs;
pub mod holdings;
pub mod ledger;
pub mod neighbours;
pub mod published;
pub mod service;
pub mod store;
