//! Health over time. A scan says how a device is now, and the tracker adds what only the device's
//! past can tell.

mod card;
mod cordons;
mod known_devices;
mod links;
mod record;
pub mod saved;
pub mod store;
#[cfg(test)]
mod tests;
pub mod tracker;
