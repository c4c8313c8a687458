//! The config file, and the options that every command has.

pub mod extras;
pub mod file;
pub mod global;
pub mod gres_conf;
pub mod hooks;
pub mod jobs;
pub mod keys;
pub mod launcher;
pub mod leases;
mod network;
mod nvidia;
pub mod period;
pub mod repair;
pub mod site_tests;
