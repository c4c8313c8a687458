//! Health over time. A scan says how a device is now, and the tracker adds what only the device's
//! past can tell.

mod announced;
pub mod card;
mod cards;
mod changes;
mod cordons;
pub mod fences;
mod known_devices;
mod links;
mod migration;
mod neighbours;
mod node_cordons;
mod past;
mod record;
pub mod round;
pub mod saved;
mod startups;
pub mod store;
mod tested;
#[cfg(test)]
mod tests;
pub mod tracker;
