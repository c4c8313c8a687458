//! The folder of job reports that a cluster's nodes share, and the sums over them.
//!
//! The agent puts each finished part into a spool on the node's own disk. A short-lived process
//! moves it from there to the shared folder, so that no thread of the agent or of Slurm's epilog
//! ever waits for a file server.

mod acl;
mod file;
pub mod find;
mod folder;
mod layout;
mod reader;
mod removal;
pub mod reuse;
pub mod scan;
pub mod spool;
pub mod tally;
#[cfg(test)]
mod tests;
pub mod worker;
mod writer;

pub use self::reader::Omissions;
