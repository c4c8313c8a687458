//! What a node has: the device model, discovery, topology, selectors and placement.
//!
//! Nothing here knows a scheduler or uses async. All reads of the machine go through a [`Root`].
//! [`scan`] turns a root into an [`Inventory`], and everything else is a plain function of that
//! value.

pub mod demo;
mod expect;
mod family;
pub mod fleet;
mod kernel;
mod model;
pub mod place;
mod root;
mod sample;
mod scan;
mod select;
pub mod snapshot;
#[cfg(test)]
mod tests;
pub mod text;
pub mod topology;
mod visibility;

pub use expect::{Expectation, Versions};
pub use family::environment::{Environment, Preferences, Site, Visibility};
pub use family::log_reader::LogReader;
pub use family::nvidia;
pub use family::registry::{node_folders, udev_subsystems, vendor_labels};
pub use family::reset::{ResetMethod, ResetScope};
pub use family::selftest::{TestRun, Tester};
pub use kernel::lldp::LldpTable;
pub use kernel::log::record::{LogRecord, LogSplitter};
pub use kernel::pci::recovery::{RecoveryStep, RecoveryWatch};
pub use kernel::umad::{SwitchError, ask_switch};
pub use model::announcement::{Announcement, Subject, Verdict};
pub use model::condition::{Condition, FaultPolicy};
pub use model::cpu_layout::CpuLayout;
pub use model::cpu_list::CpuList;
pub use model::device::{Device, DeviceId, Link, LinkKind, Numbering, Partition, Peer};
pub use model::digest::Digest;
pub use model::family::{DeviceRole, Family, Grouping, Kind, Tenancy, Vendor};
pub use model::fault::{Cordon, Counts, Fault, FaultSource, Remedy};
pub use model::fault_code::FaultCode;
pub use model::form::DeviceForm;
pub use model::gpudirect;
pub use model::grade::Grade;
pub use model::health::{Health, HealthState};
pub use model::held::Held;
pub use model::holder::{DeviceOccupancy, Holder, HolderKind};
pub use model::identity::CardIdentity;
pub use model::inventory::{Inventory, Node, UnmetExpectation};
pub use model::mount::{Extras, Mount};
pub use model::neighbour::Neighbour;
pub use model::nic::{Fabric, LostLink, Nic, NicForm, Port};
pub use model::occupancy::{Doubt, Obstacle, Occupancy};
pub use model::owner::Owner;
pub use model::pci::{PciAddress, PciId};
pub use model::policy::DevicePolicy;
pub use model::problem::{Problem, ProblemCode, ProblemsAs};
pub use model::sample::{Effort, ProbedSample, ProcessUse, Sample, Throttle};
pub use model::selftest::{
    BuiltInTest, Figures, RATED_SPEED, SPEED, TestError, TestLevel, TestLibrary, TestSuite, Tested,
};
pub use model::startup::{Stage, Startup};
pub use model::vfio_group::VfioGroup;
pub use model::vitals::{PcieHop, Vitals};
pub use root::barrier::Barrier;
pub use root::tree::Tree;
pub use root::{Root, RootError};
pub use sample::{Probe, Sampler, Samples};
pub use scan::{poll, poll_links, read_settings, scan, scan_devices};
pub use select::request::{Count, Request, Term};
pub use select::selector::{SelectError, Selector};
pub use visibility::visible;
