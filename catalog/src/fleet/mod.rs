//! Compares many nodes: which are built alike, and which of those differ from the rest. It does no
//! I/O.

mod cards;
mod compare;
mod comparison;
mod design;
mod differences;
mod fact_table;
mod facts;
mod nic_names;
mod reading;
mod report;
mod stragglers;
#[cfg(test)]
mod tests;
mod versions;

pub use self::compare::compare;
pub use self::comparison::{Comparison, Difference, Fault, FaultState, Group, NodeWarning};
pub use self::facts::{Fact, Facts};
pub use self::reading::Reading;
pub use self::report::{DeviceReport, FaultReport, Machine, Report};
pub use self::stragglers::{Deviation, Measure, Straggler};
pub use self::versions::VersionGroup;
