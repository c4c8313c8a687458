//! Who uses each device. `sightings.rs` builds the one [`devagent_catalog::Occupancy`] that every
//! consumer asks.

pub mod owners;
pub mod sightings;
pub mod slurm_report;
pub mod store;
