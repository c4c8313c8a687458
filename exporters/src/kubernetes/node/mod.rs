//! What the agent keeps on its own Node: labels, annotations, a condition, a taint and Events.

pub(crate) mod cluster;
pub(crate) mod controller;
mod cordons;
mod desired;
mod events;
mod gpu_operator;
mod problems;
mod rate_limiter;
pub(crate) mod uninstall;
