//! One module for each driver. A family says how its devices are found, checked, grouped and made
//! visible.
//!
//! `rules.rs` says what a family must provide, and `registry.rs` lists the families.

mod accel;
mod amd;
pub(crate) mod environment;
pub(crate) mod habana;
mod intel;
pub(crate) mod log_reader;
pub(crate) mod neuron;
pub mod nvidia;
pub(crate) mod registry;
pub(crate) mod reset;
pub(crate) mod rules;
pub(crate) mod selftest;
pub(crate) mod serial;
mod slingshot;
mod tenstorrent;
mod tpu;
mod unrecognised;
mod verbs;
