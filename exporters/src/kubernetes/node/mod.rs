//! What the agent keeps on its own Node: labels, annotations, conditions, a taint and Events.

pub(crate) mod census;
pub(crate) mod cluster;
mod conditions;
pub(crate) mod controller;
mod cordons;
pub(super) mod desired;
mod event_log;
mod events;
mod forget;
mod gpu_operator;
pub(crate) mod pod_remarks;
mod problems;
mod rate_limiter;
pub(super) mod reboot;
mod repair;
pub(crate) mod uninstall;
