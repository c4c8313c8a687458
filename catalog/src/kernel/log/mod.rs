//! The kernel's log: `/dev/kmsg` (`Documentation/ABI/testing/dev-kmsg`).
//!
//! Users choose parts of many lines, such as a process's name, and some lines even begin with one.
//! A pattern must therefore match from the start of a message, and take nothing from such a part.

pub(crate) mod counts;
pub(crate) mod line;
pub(crate) mod pcie;
pub(crate) mod record;
mod scrub;
