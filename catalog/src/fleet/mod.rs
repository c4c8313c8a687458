//! Compares many nodes: which are built alike, and which of those differ from the rest. It does no
//! I/O.

mod cabling;
mod cards;
mod compare;
mod comparison;
mod definition;
mod design;
mod differences;
mod fact_table;
mod facts;
mod leaves;
mod network;
mod reading;
mod report;
mod slots;
mod stragglers;
#[cfg(test)]
mod tests;
mod versions;

pub use self::cabling::{Cable, Cabling};
pub use self::compare::compare;
pub use self::comparison::{Comparison, Difference, Fault, FaultState, Group, NodeWarning};
pub use self::definition::Definition;
pub use self::facts::{Fact, Facts};
pub use self::network::{Leaf, LeafGroup, Miscabling, Network, NvlinkDomain};
pub use self::reading::Reading;
pub use self::report::{DeviceReport, FaultReport, Machine, Report};
pub use self::stragglers::{Deviation, Measure, Straggler};
pub use self::versions::VersionGroup;
