//! A node's report in at most 512 bytes, with no space or quote in it, for Slurm's `Extra` and a
//! Node's annotation.
//!
//! Sections are separated by `;`, and their fields by `,`. The first is
//! `1,PRODUCT,CPUS,GIB,FACT=VALUE…`, where 1 is the version. The others are:
//!
//! - `s,KIND,DESIGN,COUNT,LABEL,FACT=VALUE…` for a sort of device, with the facts that most such
//!   devices have;
//! - `d,SORT,NAME/NAME…,STATE,REASON,CODE/CODE…,FAULT…,FACT=VALUE…` for the devices that deviate
//!   from their sort, or have warnings. A fault is `CODE/REMEDY/REASON`, or `CODE/REMEDY` if its
//!   reason is the device's;
//! - `u,SELECTOR,MESSAGE` for an unmet expectation.
//!
//! A reader skips the sections that it does not know, and the fields that are no fault or fact.

mod fields;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub use fields::LIMIT;
pub use read::{SummaryError, decode};
pub use write::encode;
