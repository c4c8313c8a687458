//! What has happened on this node. `chronicle` turns events into records, `log` stores them, and
//! `query` finds them. `parts` finds what jobs did, and `report` joins that.

pub mod backlog;
pub mod chronicle;
pub mod class;
pub mod device_facts;
pub mod log;
pub mod open_holds;
pub mod parts;
pub mod query;
pub mod report;
mod rounding;
mod segments;
