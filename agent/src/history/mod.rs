//! What has happened on this node. `chronicle` turns events into records, `log` stores them, and
//! `query` finds them.

pub mod backlog;
pub mod chronicle;
pub mod class;
pub mod log;
pub mod query;
mod segments;
