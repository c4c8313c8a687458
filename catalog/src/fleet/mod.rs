//! Compares many nodes: which are built alike, and which of those differ from the rest. It does no
//! I/O.

mod cards;
mod compare;
mod comparison;
mod design;
mod differences;
mod fact_table;
mod facts;
mod report;
#[cfg(test)]
mod tests;

pub use self::compare::compare;
pub use self::comparison::{Comparison, Difference, Fault, FaultState, Group, NodeWarning};
pub use self::facts::{Fact, Facts};
pub use self::report::{DeviceReport, FaultReport, Machine, Report};
