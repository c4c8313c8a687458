//! Finds the switch at the other end of each link of a live machine. A recording has its own
//! answers.

mod lldpd;
mod query;
mod watch;

pub use query::ask_once;
pub use watch::NeighbourWatch;
